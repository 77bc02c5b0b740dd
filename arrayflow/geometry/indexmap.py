"""Views as maps from their own indices to stored ones. A view of a view is one map."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.geometry.box import Box, Index
from arrayflow.geometry.frame import Frame
from arrayflow.geometry.grid import Grid

Ranges = tuple[range, ...]


@dataclass(frozen=True, slots=True)
class IndexMap:
    """Element `i` of view axis `a` is stored index `start[s] + i * step[s]` of stored axis `s = axes[a]`.

    A stored axis that no view axis names stays at its `start`. A view axis that names None is new.
    """

    box: Box
    axes: tuple[int | None, ...]
    start: Index
    step: Index

    @classmethod
    def identity(cls, box: Box) -> IndexMap:
        return cls(box, tuple(range(box.ndim)), (0,) * box.ndim, (1,) * box.ndim)

    @property
    def steps(self) -> Index:
        """The step of each view axis."""
        return tuple(1 if stored is None else self.step[stored] for stored in self.axes)

    def index(self, key: tuple[Any, ...]) -> IndexMap:
        """The view that NumPy gives for ints, slices, None and one ellipsis at most."""
        at = key.index(...) if ... in key else len(key)
        rest = self.box.ndim - sum(item is not None and item is not ... for item in key)
        start, step = list(self.start), list(self.step)
        kept: list[tuple[int | None, int, int]] = []
        axis = -1
        for item in (*key[:at], *[slice(None)] * rest, *key[at + 1 :]):
            if item is None:
                kept.append((None, 0, 1))
                continue
            axis += 1
            stored, size = self.axes[axis], self.box.shape[axis]
            if isinstance(item, slice):
                taken = range(size)[item]
                first, stride = max(taken.start, 0), taken.step
                kept.append((stored, (self.box.start[axis] + first) // stride, len(taken)))
            elif -size <= item < size:
                first, stride = item % size, 1
            else:
                raise IndexError(f"index {item} is out of bounds for axis {axis} with size {size}")
            if stored is not None:
                start[stored] += first * step[stored]
                step[stored] *= stride
        box = Box.of(tuple(k[2] for k in kept), tuple(k[1] for k in kept))
        return IndexMap(box, tuple(k[0] for k in kept), tuple(start), tuple(step))

    def crop(self, box: Box) -> IndexMap:
        """The view of an absolute box that lies inside this one."""
        start = list(self.start)
        for stored, new, old in zip(self.axes, box.start, self.box.start, strict=True):
            if stored is not None:
                start[stored] += (new - old) * self.step[stored]
        return IndexMap(box, self.axes, tuple(start), self.step)

    def transpose(self, order: Index) -> IndexMap:
        return replace(self, box=self.box.take(order), axes=tuple(self.axes[a] for a in order))

    def move_to(self, origin: Index) -> IndexMap:
        return replace(self, box=Box.of(self.box.shape, origin))

    def ranges(self) -> Ranges:
        """The stored indices that the view selects, ascending."""
        counts = dict(zip(self.axes, self.box.shape, strict=True))
        ranges = []
        for stored, (start, step) in enumerate(zip(self.start, self.step, strict=True)):
            indices = range(start, start + counts.get(stored, 1) * step, step)
            ranges.append(indices if step > 0 else indices[::-1])
        return tuple(ranges)

    def stored_box(self) -> Box:
        """The smallest box of stored indices that holds the view."""
        if not self.box.size:
            return Box(self.start, self.start)
        ranges = self.ranges()
        return Box((r[0] for r in ranges), (r[-1] + 1 for r in ranges))

    def from_stored(self, box: Box) -> Box:
        """The part of this view, whose steps are all 1, that lies in a box of stored indices."""
        found = self.box
        for axis, stored in enumerate(self.axes):
            if stored is not None:
                shift = self.box.start[axis] - self.start[stored]
                found = found.with_axis(axis, box.start[stored] + shift, box.stop[stored] + shift)
        return found.intersect(self.box)

    def as_stored(self, data: NDArray[Any]) -> NDArray[Any]:
        """A NumPy view of `data`, which has this view's shape, laid out like `ranges()`."""
        pairs = zip(self.axes, self.steps, strict=True)
        flips: tuple[Any, ...] = tuple(0 if a is None else slice(None, None, 1 if s > 0 else -1) for a, s in pairs)
        data = data[(*flips, ...)].transpose(np.argsort([a for a in self.axes if a is not None]))
        spread: tuple[Any, ...] = tuple(slice(None) if a in self.axes else None for a in range(len(self.start)))
        return data[(*spread, ...)]

    def grid(self, cell: Index, corner: Index | None = None) -> Grid:
        """A stored grid with a cell at `corner`, or at zero, as the view sees it. It is exact where the step is 1."""
        cells, anchor = [], []
        start = self.start if corner is None else tuple(map(int.__sub__, self.start, corner))
        for stored, origin, step in zip(self.axes, self.box.start, self.steps, strict=True):
            cells.append(1 if stored is None else -(-cell[stored] // abs(step)))
            anchor.append(origin if stored is None or step != 1 else origin - start[stored] % cell[stored])
        return Grid(self.box, tuple(cells), tuple(anchor))

    def frame(self, stored_frame: Frame, stored_origin: Index) -> Frame:
        """The frame in which every element of the view keeps its physical position."""
        offsets = [
            0 if stored is None else stored_origin[stored] + self.start[stored] - origin * step
            for stored, origin, step in zip(self.axes, self.box.start, self.steps, strict=True)
        ]
        return stored_frame.take(self.axes).resample(self.steps, offsets)
