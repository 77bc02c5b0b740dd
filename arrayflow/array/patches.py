"""Writes that are kept for later, or that set only some elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.geometry import Index, Ranges


class Patch(NamedTuple):
    """Values to write, with a mask of the elements to set.

    `make` builds both only when they are needed, since two scattered points can span a whole chunk.
    """

    make: Callable[[], tuple[NDArray[Any], NDArray[np.bool_] | None]]
    is_dense: bool  # whether every element is set, so that there is no mask

    @classmethod
    def of(cls, values: NDArray[Any]) -> Patch:
        return cls(lambda: (values, None), True)

    def seen(self, view: Callable[[NDArray[Any]], NDArray[Any]]) -> Patch:
        def make() -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
            values, mask = self.make()
            return view(values), None if mask is None else view(mask)

        return Patch(make, self.is_dense)

    def part(self, index: tuple[Any, ...]) -> Patch:
        return self.seen(lambda whole: whole[index])

    def paint(self, out: NDArray[Any]) -> None:
        values, mask = self.make()
        np.copyto(out, values, where=True if mask is None else mask)


class Edit(NamedTuple):
    """A change to one chunk, with the axes in the chunk's own order."""

    cell: Index
    ranges: Ranges
    apply: Callable[[NDArray[Any]], None]  # changes the chunk's values at `ranges` in place
    is_dense: bool = False  # whether it sets every element at `ranges`, regardless of the old values
    replaces: bool = False  # whether it overwrites the whole chunk


def as_slices(ranges: Iterable[range]) -> tuple[Any, ...]:
    return (*(slice(r.start, r.stop, r.step) for r in ranges), ...)
