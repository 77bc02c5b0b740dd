"""Where the patches lie, and how much each counts. Neither depends on anything but the array's box."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.geometry import Box, Index


@dataclass(frozen=True, slots=True)
class Windows:
    """The last patch on an axis is moved back to end with it. Only an axis shorter than a patch is padded."""

    bounds: Box
    patch: Index
    overlap: Index

    def starts(self, box: Box) -> list[list[int]]:
        """Along each axis, of the patches that touch `box`."""
        found = []
        for axis, (size, overlap) in enumerate(zip(self.patch, self.overlap, strict=True)):
            origin, step = self.bounds.start[axis], size - overlap
            last = max(self.bounds.stop[axis] - size, origin)
            first = origin + max((box.start[axis] - origin - size) // step + 1, 0) * step
            regular = range(first, min(box.stop[axis], last), step)
            found.append([*regular, *([last] if last < box.stop[axis] and box.size else [])])
        return found

    def touching(self, box: Box) -> list[Box]:
        return [Box.of(self.patch, start) for start in itertools.product(*self.starts(box))]

    def hull(self, box: Box) -> Box:
        """Of the patches that touch `box`."""
        if not box.size:
            return box
        low = [each[0] for each in self.starts(Box.of((1,) * box.ndim, box.start))]
        high = [each[-1] for each in self.starts(Box((n - 1 for n in box.stop), box.stop))]
        return Box(low, map(int.__add__, high, self.patch))

    def weights(self, patch: Box, part: Box, axes: tuple[int | None, ...]) -> NDArray[Any]:
        """Of a patch in a part of it, with those axes. On each element, those of all patches sum to one."""
        along = []
        for axis, starts in enumerate(self.starts(part)):
            at, size, overlap = np.arange(part.start[axis], part.stop[axis]), self.patch[axis], self.overlap[axis]
            total = sum(_window(at - start, size, overlap) for start in starts)
            along.append(_window(at - patch.start[axis], size, overlap) / total)
        return functools.reduce(np.multiply.outer, [np.ones(1) if a is None else along[a] for a in axes], np.ones(()))

    def most(self, shape: Index) -> Index:
        """How many patches can start in a box of that shape, along each axis."""
        sides = zip(shape, self.bounds.shape, self.patch, self.overlap, strict=True)
        return tuple(min(-(-n // (p - o)) + 1, -(-max(whole - p, 0) // (p - o)) + 1) for n, whole, p, o in sides)


def _window(at: NDArray[Any], size: int, overlap: int) -> NDArray[Any]:
    """It rises as a smoothstep over the overlap, at both ends. That needs no library, so all machines agree."""
    rise = np.minimum((np.minimum(at, size - 1 - at) + 0.5) / (overlap or 0.5), 1)
    return np.where(rise > 0, rise * rise * (3 - 2 * rise), 0)
