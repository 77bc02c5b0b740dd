"""The cache of decoded chunks, in memory and optionally on a local disk, and the reads that go through it."""

from __future__ import annotations

import math
import numbers
import os
import threading
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.access_log import CHANGED
from arrayflow.array.io_context import IOContext
from arrayflow.array.patches import as_slices
from arrayflow.array.spill import Spill
from arrayflow.array.strips import Piece, pieces
from arrayflow.errors import ConfigError, ConflictError
from arrayflow.geometry import Box, Grid, Index, Ranges
from arrayflow.geometry.sizes import format_bytes, parse_bytes
from arrayflow.identity.encoding import digest
from arrayflow.stores import Version, retry
from arrayflow.stores.concurrency import for_each
from arrayflow.system import clock, on_fork

if TYPE_CHECKING:
    from arrayflow.array.volume import Volume

_ENTRY_BYTES, _LEAST_BYTES = 512, 2**18
_caches: weakref.WeakValueDictionary[str, Cache] = weakref.WeakValueDictionary()


class Kept(NamedTuple):
    """A cached chunk, with the version of the stored object that it came from."""

    values: NDArray[Any]
    version: Version
    checked: float  # the version was confirmed at or after this time
    checksum: str = ""  # noted by the read that gave the values; empty if they came from the cache on disk

    @property
    def size(self) -> int:
        dtype, values = self.values.dtype, self.values
        text = sum(len(item) for item in values.flat if isinstance(item, str | bytes)) if dtype.kind in "OT" else 0
        return _ENTRY_BYTES + text + (values.nbytes if any(values.strides) else 0)


class Cache:
    """A cache of decoded chunks, to pass as `cache=` to `af.open`, `af.create` or `af.samples.open`.

    Arrays that are given the same Cache share it. Each worker process has a copy of its own.

    Args:
        size: The most memory that it takes, in bytes or as text such as "1GiB". The least recently used chunks are
            dropped first.
        staleness: For how many seconds a chunk is used without asking the store whether it has changed.
        disk: A local folder in which to keep the chunks of remote stores. Other processes can use it too.
        disk_size: The most space that the folder takes.

    Example:
        >>> af.create("a.zarr", 4, dtype="uint8")[...] = 7
        >>> cache = af.Cache("64MiB", staleness=60)
        >>> a = af.open("a.zarr", cache=cache)
        >>> a[:2].read().tolist(), a[2:].read().tolist()  # The second read finds the chunk in the cache.
        ([7, 7], [7, 7])
    """

    _size: int
    _held: int
    _staleness: float
    _spill: Spill | None
    _name: str  # unique, so that all unpickled copies in one process become the same Cache

    def __init__(
        self,
        size: int | str,
        *,
        staleness: float = 0,
        disk: str | os.PathLike[str] | None = None,
        disk_size: int | str = "10GiB",
    ) -> None:
        if not isinstance(staleness, numbers.Real) or not float(staleness) >= 0:
            raise ConfigError(f"staleness={staleness!r} must be a number of seconds, from 0 up")
        self._size, self._staleness = parse_bytes("cache", size), float(staleness)
        self._spill = None if disk is None else Spill.at(disk, parse_bytes("disk_size", disk_size))
        self._name = uuid.uuid4().hex
        self._empty()

    def __repr__(self) -> str:
        return f"<Cache holding {format_bytes(self._held)} of {format_bytes(self._size)}>"

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self._name, self._size, self._staleness, self._spill)

    def _doubt(self, volume: Volume) -> None:
        """Make the next read of each of the array's chunks check its version, whatever `staleness` allows."""
        self._doubted[volume.identity] = clock()

    def _trusted_since(self, volume: Volume) -> float:
        return max(clock() - self._staleness, self._doubted.get(volume.identity, -1.0))

    def _get(self, name: Hashable) -> Kept | None:
        with self._lock:
            if name in self._entries:
                self._entries.move_to_end(name)
                return self._entries[name][0]
        return None

    def _put(self, name: Hashable, kept: Kept) -> None:
        size = kept.size
        with self._lock:
            self._held -= self._entries.pop(name, (kept, 0))[1]
            if size <= self._size:
                self._entries[name], self._held = (kept, size), self._held + size
            while self._held > self._size:
                self._held -= self._entries.popitem(last=False)[1][1]

    @contextmanager
    def _turn(self, name: Hashable) -> Iterator[list[Kept]]:
        """Let one thread at a time read a chunk.

        The thread puts the chunk in the yielded list, so that those who wait get it even if it is too large to cache.
        """
        with self._lock:
            turn = self._turns.setdefault(name, _Turn())
        with turn.lock:
            yield turn.found

    def _empty(self) -> None:
        self._lock, self._held = threading.Lock(), 0
        self._entries: OrderedDict[Hashable, tuple[Kept, int]] = OrderedDict()
        self._turns: weakref.WeakValueDictionary[Hashable, _Turn] = weakref.WeakValueDictionary()
        self._doubted: dict[str, float] = {}
        _caches[self._name] = self


class _Turn:
    def __init__(self) -> None:
        self.lock, self.found = threading.Lock(), list[Kept]()


def as_cache(value: Cache | int | str | None) -> Cache | None:
    return value if value is None or isinstance(value, Cache) else Cache(value)


def read_cached(volume: Volume, cache: Cache, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
    for attempt in retry.attempts():
        since = clock() if attempt or ctx.needs_latest else cache._trusted_since(volume)
        seen = _Read(volume, cache, ctx, since).run(ranges, out)
        if CHANGED not in seen.seen[volume.identity].values():  # If not, a shard was seen at two versions.
            return ctx.take(seen)
    raise ConflictError(f"{volume.url} kept changing while it was read; read it when writers pause")


class _Read:
    def __init__(self, volume: Volume, cache: Cache, ctx: IOContext, since: float) -> None:
        self._volume, self._cache, self._ctx, self._since = volume, cache, ctx, since
        store = volume.store
        self._concurrency = store.read_concurrency if store else 1
        self._grid = Grid.over(Box.of(volume.spec.shape), _cell(volume))
        self._array = volume.identity, store and store.service, volume.encoding, str(volume.spec.dtype)
        self._spill = cache._spill if self._concurrency > 1 and volume.spec.dtype.kind not in "OT" else None
        self._versions: dict[str, Version] = {}  # the objects' versions, looked up at `_started` or later
        self._started = clock()

    def run(self, ranges: Ranges, out: NDArray[Any]) -> IOContext:
        volume, seen = self._volume, self._ctx.helper()
        parts = []
        for piece in pieces(ranges, self._grid.cell)[1]:
            box = self._grid.box(piece.cell)
            own = tuple(map(range, box.start, box.stop))
            parts.append((piece, own, next(iter(volume.keys(own)))))
        found = ((key, self._cache._get((self._array, own))) for _, own, key in parts)
        if doubtful := {key for key, kept in found if kept and kept.checked < self._since}:
            volume.confirm(ranges, self._ctx)
            self._versions = volume.versions(doubtful)

        def read(part: tuple[Piece, Ranges, str]) -> None:
            piece, own, key = part
            with self._cache._turn((self._array, own)) as handed:
                handed[:] = [kept := self._current(own, key, ranges, handed)]
            out[piece.places] = kept.values[as_slices(piece.ranges)]
            seen.saw(volume.identity, {key: kept.version}, {key: kept.checksum} if seen.takes_checksums else {})

        for_each(read, parts, self._ctx.concurrency(self._concurrency, len(parts), volume.read_overhead))
        return seen

    def _current(self, own: Ranges, key: str, wanted: Ranges, handed: list[Kept]) -> Kept:
        name = self._array, own
        kept = self._cache._get(name) or next(iter(handed), None) or self._from_disk(own)
        if kept and kept.checked >= self._since:
            return kept
        if kept and key not in self._versions:
            self._volume.confirm(wanted, self._ctx)
            self._versions |= self._volume.versions([key])
        if kept and kept.version == self._versions[key]:
            kept = kept._replace(checked=self._started)
        else:
            self._volume.confirm(wanted, self._ctx)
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
        volume, ctx, started = self._volume, IOContext(threads=1), clock()
        ctx.aliases = {}  # A task may come to use this chunk, and need its checksum.
        self._ctx.check()
        # The wanted elements are known to be inside the array, though the chunk may reach past its end.
        ctx.shapes[volume] = volume.spec.shape
        volume.load(own, values := np.empty(tuple(map(len, own)), volume.spec.dtype, volume.order), ctx)
        self._ctx.count("bytes_read", ctx.counts["bytes_read"])
        version, noted = ctx.seen[volume.identity][key], ctx.checksums[volume.identity].get(key, "")
        return Kept(values if version else volume.spec.all_fill(values.shape), version, started, noted)


def _cell(volume: Volume) -> Index:
    """The shape of one cache entry: a chunk, or several chunks of a source file whose chunks are only rows."""
    spec, cell = volume.spec, list(volume.spec.chunks)
    for axis in volume.axes_in_a_file:
        fitting = _LEAST_BYTES // (math.prod(cell) * spec.dtype.itemsize)
        cell[axis] *= max(min(fitting, -(-spec.shape[axis] // cell[axis])), 1)
    return tuple(cell)


def _restore(name: str, size: int, staleness: float, spill: Spill | None) -> Cache:
    if (cache := _caches.get(name)) is None:
        cache = object.__new__(Cache)
        cache._name, cache._size, cache._staleness, cache._spill = name, size, staleness, spill
        cache._empty()
    return cache


def _after_fork() -> None:
    for cache in list(_caches.values()):
        cache._empty()  # Another thread may have held a lock.


on_fork(after_in_child=_after_fork)
