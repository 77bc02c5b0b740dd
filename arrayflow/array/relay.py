"""Hands chunks from a read to a write as they are, where both arrays would encode them alike."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field

from arrayflow.geometry import Index


@dataclass(frozen=True, slots=True)
class Relay:
    """Good for one read, and one write of the values that it gave."""

    source: str  # the identities of the volumes
    target: str
    shift: Index  # from a source's cell to the target's
    _chunks: dict[Index, bytes] = field(default_factory=dict)

    def offer(self, volume: str, cell: Index, encoded: bytes) -> None:
        if volume == self.source:
            self._chunks[tuple(map(operator.add, cell, self.shift))] = encoded

    def take(self, volume: str, cell: Index) -> bytes | None:
        return self._chunks.pop(cell, None) if volume == self.target else None
