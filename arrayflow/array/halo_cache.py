"""Lets neighbouring blocks share decoded chunks, so that a halo does not decode each of them several times.

A block with a halo needs a thin slab of each chunk around it. If it decodes such a chunk before the block that the
chunk belongs to, it leaves the whole chunk here. A block leaves the outer slabs of its own chunks here as well.

Every task still fetches each chunk, and values are only reused if the fetched bytes have the same checksum. So
nothing here can be stale, and receipts are the same with and without it.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow import buffers
from arrayflow.array.patches import as_slices
from arrayflow.geometry import Index, Ranges
from arrayflow.identity.encoding import checksum
from arrayflow.stores import Buffer
from arrayflow.system import on_fork

MOST_BYTES = 2**27
LEAST_CHUNK_BYTES = 2**16  # A smaller chunk is decoded about as quickly as it is looked up and copied.


class _Entry(NamedTuple):
    checksum: str  # of the encoded chunk
    slabs: list[tuple[Ranges, NDArray[Any]]]  # each with its indices in the chunk
    size: int


class _Cache:
    """The entries of this process, oldest first."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self.entries, self._size = OrderedDict(), 0

    def put(self, key: Hashable, entry: _Entry | None, most: int) -> None:
        with self._lock:
            if old := self.entries.pop(key, None):
                self._size -= old.size
            if entry:
                self.entries[key] = entry
                self._size += entry.size
            while self._size > most:
                self._size -= self.entries.popitem(last=False)[1].size


_cache = _Cache()
buffers.on_release(_cache.clear)
on_fork(after_in_child=_cache.reset)


class HaloCache:
    """The cache, as one read of a block with its halo uses it.

    Args:
        volume: Identifies the array and its codecs.
        ranges: What is read, in the order of axes of the stored chunks.
        chunk: The shape of a chunk.
        shape: The shape of the array.
        most: How many bytes the cache of this process may hold.
    """

    def __init__(self, volume: Hashable, ranges: Ranges, chunk: Index, shape: Index, most: int) -> None:
        self._volume, self._chunk, self._most = volume, chunk, most
        self._whole = tuple(map(range, chunk))
        self._cut: list[set[int]] = []  # for each axis, the positions of the chunks that are read only in part
        self._slabs: list[dict[int, list[range]]] = []  # for each axis and position, what a neighbour will want
        for indices, size, length in zip(ranges, chunk, shape, strict=True):
            (low, skipped), (high, taken) = divmod(indices.start, size), divmod(indices.stop, size)
            self._cut.append(cut := set())
            self._slabs.append(slabs := dict[int, list[range]]())
            # The neighbour's halo reaches as far into this block as this block's halo reaches into the neighbour.
            if skipped:
                cut.add(low)
                slabs.setdefault(low + 1, []).append(range(size - skipped))
            if taken and indices.stop < length:
                cut.add(high)
                slabs.setdefault(high - 1, []).append(range(size - taken, size))

    def find(self, cell: Index, wanted: Ranges, encoded: Buffer | None) -> NDArray[Any] | None:
        """The values at those indices of the chunk, if they are here."""
        if encoded is None or not (entry := _cache.entries.get((self._volume, cell))):
            return None
        for held, values in entry.slabs:
            if all(a.start <= b.start and b.stop <= a.stop for a, b in zip(held, wanted, strict=True)):
                if checksum(encoded) != entry.checksum:
                    return None
                if held == self._whole and not self._is_cut(cell):
                    self._keep_slabs(cell, values, entry.checksum)
                moved = (range(b.start - a.start, b.stop - a.start) for a, b in zip(held, wanted, strict=True))
                return np.asarray(values[as_slices(moved)])
        return None

    def offer(self, cell: Index, values: NDArray[Any], encoded: Buffer) -> None:
        """Keep what the neighbours will want of a whole chunk that has just been decoded."""
        if self._is_cut(cell):
            entry = _Entry(checksum(encoded), [(self._whole, values.copy())], values.nbytes)
            _cache.put((self._volume, cell), entry, self._most)
        elif any(map(dict.__contains__, self._slabs, cell)):
            self._keep_slabs(cell, values, checksum(encoded))

    def _is_cut(self, cell: Index) -> bool:
        return any(map(set.__contains__, self._cut, cell))

    def _keep_slabs(self, cell: Index, values: NDArray[Any], of_encoded: str) -> None:
        parts = [
            (*self._whole[:axis], indices, *self._whole[axis + 1 :])
            for axis, at in enumerate(cell)
            for indices in self._slabs[axis].get(at, ())
        ]
        slabs = [(part, values[as_slices(part)].copy()) for part in parts]
        entry = _Entry(of_encoded, slabs, sum(slab.nbytes for _, slab in slabs)) if slabs else None
        _cache.put((self._volume, cell), entry, self._most)
