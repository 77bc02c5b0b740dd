"""Gives each object one id over the whole domain, from the pieces that each part finds.

A **piece** is what one part sees of an object. A piece is **open** if a neighbouring part sees it too, so that it may
have to be joined with pieces there.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.geometry import Box, Index
from arrayflow.identity.encoding import checksum
from arrayflow.ops.labelling import faces
from arrayflow.ops.labelling.blockwise import BlockwiseLabelling
from arrayflow.ops.labelling.merging import Merging, scratch_name
from arrayflow.ops.labelling.tables import Column, Numbering, SourceChangedError, Table
from arrayflow.ops.labelling.tree import Shaping
from arrayflow.runtime.stage import Stage, TaskIO

if TYPE_CHECKING:
    from arrayflow.kernels.components import Components, Painted

OBJECT_BYTES = 84  # for each piece: its run, and its row in each table and temporary array
_PIECE_BYTES, _OWN_PIECE_BYTES = 32, 300  # for a piece on a face while it is stitched, as measured
_SLACK = 2**21  # bytes left out of the merge's estimate, as too few to refuse a small budget for


class Found(NamedTuple):
    """The pieces of one part, and what its neighbours need to know about them."""

    pieces: Components | Painted
    border: faces.Border


@dataclass(eq=False, kw_only=True)
class GlobalIds(BlockwiseLabelling):
    """A labelling in three steps: find each part's pieces, merge them into objects, and write the objects' ids."""

    connectivity: int
    min_size: int
    stable: bool

    @abstractmethod
    def _find(self, position: Index, io: TaskIO) -> Found:
        """Label one part. It also saves a scratch object of each kind in `_kinds`."""

    @abstractmethod
    def _find_again(self, position: Index, saved: Table, io: TaskIO) -> Components | Painted:
        """Recover the pieces that `_find` gave, in order to write them. `saved` is the part's table from that time."""

    @property
    def _kinds(self) -> tuple[str, ...]:
        """The kinds of scratch that `_find` saves for each part."""
        return ()

    @property
    def _pieces_touch(self) -> bool:
        """Whether two different objects can touch, with no background between them."""
        return True

    @property
    def numbering(self) -> Numbering:
        return Numbering(self.region, self.min_size, self.stable)

    def _labelling(self, region: Box, reads: tuple[bool, bool], scratch: int) -> list[Stage]:
        """The stages that label, merge and write. `reads` says whether `_find` and `_find_again` read the source."""
        merging = self._merging(self.numbering)
        surface = sum(2 * self.region.size // n for n, free in zip(self.parts.cell, self.joined, strict=True) if free)
        return [
            self._over_parts("label", self._label, ("table", *self._kinds), reads[0], 4 * surface + scratch),
            *merging.stages(),
            self._writing(region, partial(self._paint, merging), reads[1]),
        ]

    def _merging(self, numbering: Numbering, prefix: str = "") -> Merging:
        tree = Shaping(self.region.shape, self.joined, numbering.stable, self.budget).tree(self.parts)
        return Merging(tree, numbering, self.joined, self.connectivity, self._pairs, prefix)

    def _pairs(self, own: faces.Side, other: faces.Side, direction: Index, offsets: list[Index]) -> faces.Pairs:
        return faces.touching(own, other, direction, offsets)

    def _label(self, position: Index, io: TaskIO) -> None:
        part, (pieces, border) = self.parts.box(position), self._find(position, io)
        rows, groups = self._rows(pieces, border.open, part)
        table = {**self.numbering.summary(rows, groups), **border.arrays, "pieces": rows["first"][border.open]}
        io.save(scratch_name("table", 0, part), {**table, "content": content_of(pieces)})

    def _paint(self, merging: Merging, position: Index, wanted: Box, io: TaskIO) -> NDArray[Any]:
        part = self.parts.box(position)
        table = io.load(scratch_name("table", 0, part))
        pieces = self._find_again(position, table, io)
        if not np.array_equal(table["content"], content_of(pieces)):
            raise SourceChangedError
        rows, groups = self._rows(pieces, table["pieces"], part)
        ids = self.numbering.ids(rows, groups, merging.ids(position, table["open"], io))
        return pieces.paint(ids.astype(self.main.dtype), wanted)

    def _rows(self, pieces: Components | Painted, open: Column, part: Box) -> tuple[Table, Column]:
        """A table with a row for each piece, and for each piece the row of the part's summary that it goes into.

        `open` is either a flag for each piece, or the flat indices of the open pieces' first elements.
        """
        first = self.numbering.flat(pieces.first, part)
        if open.dtype != bool:
            chosen, open = np.searchsorted(first, open), np.zeros(len(first), bool)
            open[chosen] = True
        rows = {"first": first, "count": ~open & (pieces.sizes >= self.min_size), "size": pieces.sizes, "open": open}
        return rows, self.numbering.groups(first, open, part)

    def _merge_memory(self, part: Index) -> int:
        """The peak memory of merging, for the worst data. A task holds the pieces on all its neighbours' faces."""
        sides = zip(part, self.region.shape, self.joined, strict=True)
        around = math.prod(min(-(-whole // max(n, 1)), 3) for n, whole, free in sides if free)
        surface = min(faces.surface(part, self.region.shape, self.joined), math.prod(part))
        pieces = surface if self._pieces_touch else surface // 2
        each = _PIECE_BYTES * (2 if self._pieces_touch and self.connectivity > 1 else 1)
        return pieces * (around * each + _OWN_PIECE_BYTES) - _SLACK


def content_of(pieces: Components | Painted) -> Column:
    """A hash of the pieces, to tell whether a second labelling of a part saw the same source as the first."""
    parts = "".join(checksum(np.ascontiguousarray(part).reshape(-1).data) for part in pieces.content)
    return np.frombuffer(checksum(parts.encode()).encode(), np.uint8)
