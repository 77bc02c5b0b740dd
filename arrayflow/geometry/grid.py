"""Regular tilings, counted and indexed without being listed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import xxhash

from arrayflow.geometry.box import Box, Index


@dataclass(frozen=True, slots=True)
class Grid:
    """The cells of shape `cell`, one of which starts at `anchor`, cut to `bounds`."""

    bounds: Box
    cell: Index
    anchor: Index

    HASHED_AS = "Grid(bounds={bounds}, cell={cell}, anchor={anchor})"

    @classmethod
    def over(cls, bounds: Box, cell: Index) -> Grid:
        """The grid whose first cell starts where `bounds` does."""
        return cls(bounds, cell, bounds.start)

    @property
    def cells(self) -> Box:
        """The positions of the cells. The cell at `anchor` is at zero."""
        return self.bounds.shift(-a for a in self.anchor).coarsen(self.cell)

    @property
    def count(self) -> int:
        return self.cells.size

    @property
    def corner(self) -> Index:
        """Where the first cell starts, before it is cut to the bounds."""
        return self.cells.scale(self.cell).shift(self.anchor).start

    def restrict(self, box: Box) -> Grid:
        return Grid(self.bounds.intersect(box), self.cell, self.anchor)

    def position(self, index: int) -> Index:
        """The position of the `index`-th cell, in C order."""
        cells = self.cells
        if not 0 <= index < cells.size:
            raise IndexError(f"cell {index} is outside a grid of {cells.size}")
        position = []
        for first, count in zip(reversed(cells.start), reversed(cells.shape), strict=True):
            index, rest = divmod(index, count)
            position.append(first + rest)
        return tuple(reversed(position))

    def positions(self) -> Iterator[Index]:
        cells = self.cells
        return itertools.product(*map(range, cells.start, cells.stop))

    def box(self, position: Index) -> Box:
        start = tuple(a + p * c for a, p, c in zip(self.anchor, position, self.cell, strict=True))
        return Box.of(self.cell, start).intersect(self.bounds)

    def neighbour(self, position: Index, offset: Index) -> Box:
        return self.box(tuple(map(int.__add__, position, offset)))

    def __getitem__(self, index: int) -> Box:
        return self.box(self.position(index))

    def __iter__(self) -> Iterator[Box]:
        return map(self.box, self.positions())

    def touched_by(self, blocks: Grid, halo: Index | None = None) -> int:
        """About how many cells the cells of `blocks` touch in all, each grown by `halo`."""
        total, cells = 1.0, blocks.cells
        for axis, count in enumerate(cells.shape):
            size, anchor, margin = self.cell[axis], self.anchor[axis], halo[axis] if halo else 0
            # The pattern repeats, so the first blocks of a long axis stand for the rest.
            sample, found = min(count, 32), 0
            for number in range(cells.start[axis], cells.start[axis] + sample):
                first = blocks.anchor[axis] + number * blocks.cell[axis]
                start = max(max(first, blocks.bounds.start[axis]) - margin, self.bounds.start[axis])
                stop = min(min(first + blocks.cell[axis], blocks.bounds.stop[axis]) + margin, self.bounds.stop[axis])
                found += max((stop - 1 - anchor) // size - (start - anchor) // size + 1, 0)
            total *= found * count / max(sample, 1)
        return math.ceil(total)


@dataclass(frozen=True)
class SparseGrid(Grid):
    """A grid of which only the cells at the `kept` positions exist."""

    kept: frozenset[Index]

    HASHED_AS = "SparseGrid(bounds={bounds}, cell={cell}, anchor={anchor}, kept={summary})"

    @classmethod
    def around(cls, grid: Grid, boxes: Iterable[Box]) -> SparseGrid:
        """The cells of `grid` that these boxes touch."""
        kept = frozenset(position for box in boxes for position in grid.restrict(box).positions())
        return cls(grid.bounds, grid.cell, grid.anchor, kept)

    @cached_property
    def summary(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr(self._ordered).encode())

    @cached_property
    def _ordered(self) -> list[Index]:
        return sorted(self.kept)

    @property
    def count(self) -> int:
        return len(self.kept)

    def restrict(self, box: Box) -> SparseGrid:
        dense = Grid.restrict(self, box)
        cells = dense.cells
        if cells.size < len(self.kept):
            kept = self.kept.intersection(dense.positions())
        else:
            kept = frozenset(each for each in self.kept if cells.contains(Box.of((1,) * len(each), each)))
        return SparseGrid(dense.bounds, self.cell, self.anchor, kept)

    def position(self, index: int) -> Index:
        return self._ordered[index]

    def positions(self) -> Iterator[Index]:
        return iter(self._ordered)

    def box(self, position: Index) -> Box:
        return Grid.box(self, position) if position in self.kept else Box(self.bounds.start, self.bounds.start)


def round_up(shape: Index, unit: Index) -> Index:
    """The smallest multiple of `unit`, one at least, that holds `shape`."""
    return tuple(max(1, -(-n // u)) * u for n, u in zip(shape, unit, strict=True))


def split_range(indices: range, cell: int) -> list[tuple[int, range, slice]]:
    """Cut ascending `indices` at multiples of `cell`.

    Each piece is its cell's number, its indices inside the cell, and its place in `indices`.
    """
    pieces = []
    done, count, step = 0, len(indices), indices.step
    while done < count:
        number, first = divmod(indices[done], cell)
        taken = min(count - done, -(-(cell - first) // step))
        pieces.append((number, range(first, first + (taken - 1) * step + 1, step), slice(done, done + taken)))
        done += taken
    return pieces
