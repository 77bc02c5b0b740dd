"""Reads and writes a table's stored objects. Only branches ever change, so a cached object is never out of date."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.access_log import Stamp
from arrayflow.array.cache import Cache, Kept
from arrayflow.array.commit import commit
from arrayflow.array.io_context import IOContext
from arrayflow.identity.encoding import digest
from arrayflow.samples import chunks
from arrayflow.stores import ABSENT, Store

_FIRST_BYTES = 2**12  # the first read of a chunk, which usually covers its whole header


@dataclass(frozen=True, slots=True)
class Objects:
    store: Store
    cache: Cache | None = None  # the user's cache, which holds whole chunks
    ctx: IOContext | None = None  # of a task that writes
    _tables: Cache = field(default_factory=lambda: Cache("64MiB"))  # headers, and pages of indexes

    def put(self, key: str, data: bytes) -> None:
        stamp = commit(self.store, key, data, self.ctx or IOContext(threads=1), pinned=Stamp(ABSENT))
        if self.ctx:
            self.ctx.wrote(self.store.identity, {key: stamp})

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        if self.cache is None:
            return self._fetch(key, slice(start, stop))
        return _kept(self.cache, (self.store.identity, key), lambda: self._whole(key))[start:stop].tobytes()

    def header(self, key: str) -> chunks.Header:
        def load() -> chunks.Header:
            data, url = self.read(key, 0, _FIRST_BYTES), self.store.locate(key)
            if (size := chunks.header_size(data, url)) > len(data):
                data += self.read(key, len(data), size)
            return chunks.parse_header(data, url)

        return self.table(key, load)

    def table(self, key: str, load: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        return _kept(self._tables, key, load)

    def _whole(self, key: str) -> NDArray[Any]:
        spill = self.cache._spill if self.cache and self.store.read_concurrency > 1 else None
        if not (found := spill and spill.get(name := digest(self.store.identity, key))):
            found = "", self._fetch(key, slice(None))
            if spill:
                spill.put(name, *found)
        return np.frombuffer(found[1], np.uint8)

    def _fetch(self, key: str, span: slice) -> bytes:
        entry = self.store.get(key, None if span == slice(None) else span)
        if not entry.version:
            raise chunks.damaged(self.store.locate(key))
        return entry.data


def _kept(cache: Cache, name: Any, load: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    if (kept := cache._get(name)) is None:
        with cache._turn(name) as handed:
            if not handed:
                handed.append(cache._get(name) or Kept(load(), "", 0))
                cache._put(name, handed[0])
            kept = handed[0]
    return kept.values
