"""Passes encoded chunks from a read to a write without encoding them again, if both arrays encode alike."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field

from arrayflow.geometry import Index
from arrayflow.stores import Buffer


@dataclass(frozen=True, slots=True)
class Relay:
    """The encoded chunks of one read. They are valid only for one write of the unchanged values of that read."""

    source: str  # the identities of the volumes
    target: str
    shift: Index  # added to a chunk's position in the source to get its position in the target
    _chunks: dict[Index, Buffer | None] = field(default_factory=dict)

    def offer(self, volume: str, cells: list[Index], encoded: list[Buffer | None]) -> None:
        if volume == self.source:
            moved = (tuple(map(operator.add, cell, self.shift)) for cell in cells) if any(self.shift) else cells
            self._chunks.update(zip(moved, encoded, strict=True))

    def get(self, volume: str, cell: Index) -> Buffer | None:
        return self._chunks.get(cell) if volume == self.target else None
