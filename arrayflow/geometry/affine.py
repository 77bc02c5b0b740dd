"""An affine map from the indices of a result to coordinates in its source, and what a box of the result maps to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from arrayflow.geometry.box import Box, Index
from arrayflow.geometry.grid import Grid

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Affine:
    matrix: Floats
    offset: Floats
    form: Literal["matrix", "diagonal", "zoom"] = "matrix"
    """How it was given. SciPy has other arithmetic for each, which rounds differently."""
    resized: Index = ()
    """The axes along which the result has another length than the source."""

    @cached_property
    def moving(self) -> Index:
        """The axes that it does not leave as they are."""
        differs = self.matrix != np.eye(len(self.offset))
        return tuple(
            sorted({*np.flatnonzero(differs.any(0) | differs.any(1) | (self.offset != 0)).tolist(), *self.resized})
        )

    @property
    def is_upright(self) -> bool:
        """Whether boxes map to boxes."""
        return bool(np.count_nonzero(self.matrix) == len(self.offset))

    def terms(self, box: Box) -> list[Floats]:
        """For each moving axis of the box: what each of its indices adds to each moving coordinate."""
        axes, found = list(self.moving), []
        for number, axis in enumerate(axes):
            indices = np.arange(box.start[axis], box.stop[axis], dtype=float)
            scale, shift = self.matrix[axis, axis], self.offset[axis]
            found.append(own := self.matrix[axes, axis][:, None] * indices)
            if self.form != "matrix":
                own[number] = (
                    (indices + 0.5) * scale - 0.5 if self.form == "zoom" else (indices + shift / scale) * scale
                )
            elif not number:
                own += self.offset[axes][:, None]
        return found

    def extent(self, box: Box) -> tuple[Floats, Floats]:
        """The least and the greatest coordinate of the box's elements. They are rounded as the elements' own are."""
        low, high, terms = np.array(box.start, float), np.array(box.stop, float) - 1, self.terms(box)
        low[list(self.moving)] = sum(each.min(1) for each in terms)
        high[list(self.moving)] = sum(each.max(1) for each in terms)
        return low, high

    def touched(self, box: Box, cells: Grid, source: Index, reach: float) -> list[Box]:
        """As few boxes as cover those of the cells that lie within `reach` of what the box maps to.

        What maps to beyond the edge of the `source` shape counts for the cells at that edge.
        """
        (low, high), edges, middles, halves = self.extent(box), [], [], []
        for axis, (first, last) in enumerate(zip(cells.bounds.start, cells.bounds.stop, strict=True)):
            cell, margin = cells.cell[axis], reach * (axis in self.moving)
            edges.append(own := np.unique(np.arange(cells.corner[axis], last + cell, cell).clip(first, last)))
            starts, stops = own[:-1] - margin, own[1:] - 1 + margin
            starts = np.where(starts <= 0, np.minimum(starts, low[axis]), starts)
            stops = np.where(stops >= source[axis] - 1, np.maximum(stops, high[axis]), stops)
            middles.append((starts + stops) / 2 - self.offset[axis])
            halves.append((stops - starts) / 2)
        is_touched = np.ones([len(each) for each in middles], bool)
        for row, start, stop in zip(np.linalg.inv(self.matrix), box.start, box.stop, strict=True):
            middle = sum(weight * each for weight, each in zip(row, np.ix_(*middles), strict=True))
            half = sum(abs(weight) * each for weight, each in zip(row, np.ix_(*halves), strict=True)) + 1e-3
            is_touched &= (middle + half >= start) & (middle - half <= stop - 1)
        return [Box(*zip(*spans, strict=True)) for spans in _runs(is_touched, edges)]


def _runs(mask: NDArray[np.bool_], edges: list[NDArray[Any]]) -> Iterator[tuple[tuple[int, int], ...]]:
    """Boxes that cover the true cells, each as its ends along every axis."""
    if not edges:
        yield from [()] * bool(mask)
        return
    changes = np.flatnonzero((mask[1:] != mask[:-1]).reshape(len(mask) - 1, mask[0].size).any(1)) + 1
    for start, stop in zip([0, *changes], [*changes, len(mask)], strict=True):
        yield from (((int(edges[0][start]), int(edges[0][stop])), *rest) for rest in _runs(mask[start], edges[1:]))
