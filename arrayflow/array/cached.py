"""A read through a cache."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.cache import Cache, Kept
from arrayflow.array.patches import as_slices
from arrayflow.array.strips import Piece, pieces
from arrayflow.array.trace import CHANGED, Trace
from arrayflow.errors import ConflictError
from arrayflow.geometry import Box, Grid, Index, Ranges
from arrayflow.identity.encoding import digest
from arrayflow.stores import Version, retry
from arrayflow.stores.lanes import for_each
from arrayflow.system import clock

if TYPE_CHECKING:
    from arrayflow.array.volume import Volume

_LEAST_BYTES = 2**18


def read_cached(volume: Volume, cache: Cache, ranges: Ranges, out: NDArray[Any], trace: Trace) -> None:
    for attempt in retry.attempts():
        since = clock() if attempt or trace.needs_latest else cache._trusted_since(volume)
        seen = _Read(volume, cache, trace, since).run(ranges, out)
        if CHANGED not in seen.seen[volume.identity].values():  # Otherwise, a shard's chunks are of two versions.
            return trace.take(seen)
    raise ConflictError(f"{volume.url} kept changing while it was read; read it when writers pause")


class _Read:
    def __init__(self, volume: Volume, cache: Cache, trace: Trace, since: float) -> None:
        self._volume, self._cache, self._trace, self._since = volume, cache, trace, since
        store = volume.store
        self._lanes = store.read_lanes if store else 1
        self._grid = Grid.over(Box.of(volume.spec.shape), _cell(volume))
        self._array = volume.identity, store and store.service, volume.encoding, str(volume.spec.dtype)
        self._spill = cache._spill if self._lanes > 1 and volume.spec.dtype.kind not in "OT" else None
        self._versions: dict[str, Version] = {}  # as they were at `_started` or later
        self._started = clock()

    def run(self, ranges: Ranges, out: NDArray[Any]) -> Trace:
        volume, seen = self._volume, self._trace.helper()
        parts = []
        for piece in pieces(ranges, self._grid.cell)[1]:
            box = self._grid.box(piece.cell)
            own = tuple(map(range, box.start, box.stop))
            parts.append((piece, own, next(iter(volume.keys(own)))))
        found = ((key, self._cache._get((self._array, own))) for _, own, key in parts)
        if doubtful := {key for key, kept in found if kept and kept.checked < self._since}:
            volume.confirm(ranges, self._trace)
            self._versions = volume.versions(doubtful)

        def read(part: tuple[Piece, Ranges, str]) -> None:
            piece, own, key = part
            with self._cache._turn((self._array, own)) as handed:
                handed[:] = [kept := self._current(own, key, ranges, handed)]
            out[piece.places] = kept.values[as_slices(piece.ranges)]
            seen.saw(volume.identity, {key: kept.version}, {key: kept.checksum} if seen.takes_checksums else {})

        for_each(read, parts, self._trace.lanes(self._lanes, len(parts), volume.read_overhead))
        return seen

    def _current(self, own: Ranges, key: str, wanted: Ranges, handed: list[Kept]) -> Kept:
        name = self._array, own
        kept = self._cache._get(name) or next(iter(handed), None) or self._from_disk(own)
        if kept and kept.checked >= self._since:
            return kept
        if kept and key not in self._versions:
            self._volume.confirm(wanted, self._trace)
            self._versions |= self._volume.versions([key])
        if kept and kept.version == self._versions[key]:
            kept = kept._replace(checked=self._started)
        else:
            self._volume.confirm(wanted, self._trace)
            kept = self._load(own, key)
            if self._spill and kept.version:
                self._spill.put(digest(name), kept.version, kept.values.tobytes(self._volume.order))
        self._cache._put(name, kept)
        return kept

    def _from_disk(self, own: Ranges) -> Kept | None:
        if not self._spill or not (found := self._spill.get(digest((self._array, own)))):
            return None
        values = np.frombuffer(found[1], self._volume.spec.dtype).reshape(
            tuple(map(len, own)), order=self._volume.order
        )
        return Kept(values, found[0], -math.inf)

    def _load(self, own: Ranges, key: str) -> Kept:
        volume, trace, started = self._volume, Trace(threads=1), clock()
        trace.aliases = {}  # A task may come to use this chunk, and need its checksum.
        self._trace.check()
        trace.shapes[volume] = (
            volume.spec.shape
        )  # What is wanted is confirmed, though the chunk may reach past the end.
        volume.load(own, values := np.empty(tuple(map(len, own)), volume.spec.dtype, volume.order), trace)
        self._trace.count("bytes_read", trace.counts["bytes_read"])
        version, noted = trace.seen[volume.identity][key], trace.checksums[volume.identity].get(key, "")
        return Kept(values if version else volume.spec.all_fill(values.shape), version, started, noted)


def _cell(volume: Volume) -> Index:
    """A chunk, or several of a file whose chunks are only rows."""
    spec, cell = volume.spec, list(volume.spec.chunks)
    for axis in volume.axes_in_a_file:
        fitting = _LEAST_BYTES // (math.prod(cell) * spec.dtype.itemsize)
        cell[axis] *= max(min(fitting, -(-spec.shape[axis] // cell[axis])), 1)
    return tuple(cell)
