"""Chooses the shape of the tree in which parts merge.

A box's table has two kinds of rows. To count finished objects, it has one for each stretch of its elements that is
consecutive in the domain's C order. That number is known, and is kept within the budget. It also has rows for the long
objects that cross the box's faces. That number depends on the data, so boxes grow in the way that keeps their faces
small.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from arrayflow.geometry import Grid, Index
from arrayflow.geometry.grid import SparseGrid

FAN_IN = 32
_ROW_BYTES = 160  # the memory that a merge takes for each row of its children's tables


@dataclass(frozen=True, slots=True)
class Shaping:
    domain: Index
    joined: tuple[bool, ...]
    stable: bool
    budget: int
    face_elements: int = 128  # a guess at how many elements on a face there are for each row of a long object

    def tree(self, parts: Grid) -> list[Grid]:
        """The grid of boxes at each level, from the parts at the bottom to a single box at the top."""
        tree = [Grid(parts.bounds, parts.cell, parts.anchor)]
        while len(tree) == 1 or tree[-1].count > 1:
            grid, fan = tree[-1], 1
            most = min(max(self.budget // (_ROW_BYTES * self._rows(grid.cell)), 2), FAN_IN)
            while 2 * fan <= most and grid.count > 1:
                larger = [_doubled(grid.cell, axis) for axis, end in enumerate(grid.cells.stop) if end > 1]
                grid, fan = replace(grid, cell=min(reversed(larger), key=self._cost)), 2 * fan
            tree.append(grid)
        if isinstance(parts, SparseGrid):
            for level in range(len(tree)):
                tree[level] = SparseGrid.around(tree[level], tree[level - 1]) if level else parts
        return tree

    def _cost(self, cell: Index) -> tuple[int, int]:
        return max(4 * _ROW_BYTES * self._stretches(cell), self.budget), self._rows(cell)

    def _rows(self, cell: Index) -> int:
        shape = tuple(map(min, cell, self.domain))
        cut = (size for size, whole, free in zip(shape, self.domain, self.joined, strict=True) if free and size < whole)
        return self._stretches(cell) + sum(2 * math.prod(shape) // size for size in cut) // self.face_elements

    def _stretches(self, cell: Index) -> int:
        last = max((axis for axis, size in enumerate(cell) if size < self.domain[axis]), default=0)
        return 1 if self.stable else max(math.prod(map(min, cell[:last], self.domain)), 1)


def _doubled(cell: Index, axis: int) -> Index:
    return (*cell[:axis], 2 * cell[axis], *cell[axis + 1 :])
