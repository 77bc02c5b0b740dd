"""A store in this process's memory, at `memory://name`."""

from __future__ import annotations

import itertools
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from arrayflow.errors import ConflictError, StoreError
from arrayflow.stores.base import NOTHING, Buffer, Entry, Store, Version
from arrayflow.system import on_fork

_objects: dict[str, Entry] = {}
_writes = itertools.count(1)
_lock = threading.Lock()
_process = uuid.uuid4().hex

on_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class MemoryStore(Store):
    walks_all = True

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._home = (_process, os.getpid())

    def get(self, key: str, span: slice | None = None) -> Entry:
        entry = _objects.get(self._path(key), NOTHING)
        return Entry(entry.version, entry.size, None, entry.data[span or slice(None)])

    def head(self, key: str) -> Entry:
        return _objects.get(self._path(key), NOTHING)._replace(data=b"")

    @contextmanager
    def editing(self, key: str) -> Iterator[Entry]:
        yield _objects.get(self._path(key), NOTHING)

    def put(self, key: str, data: Buffer, *, expect: Version, tag: str | None = None) -> Version:
        payload = bytes(data)
        with _lock:
            version = f"{_process[:8]}-{next(_writes)}"
            _objects[self._checked(key, expect)] = Entry(version, len(payload), tag, payload)
        return version

    def delete(self, key: str, *, expect: Version) -> None:
        with _lock:
            _objects.pop(self._checked(key, expect), None)

    def walk(self, folder: str = "") -> Iterator[tuple[str, Version]]:
        prefix = self._path(folder) + "/"
        for path, entry in _objects.copy().items():
            if f"{path}/".startswith(prefix):
                yield path[len(self.url) + 1 :], entry.version

    def names(self, folder: str = "") -> list[str]:
        return sorted({key.partition("/")[0] for key, _ in self.child(folder).walk() if key})

    def clear(self, folder: str = "") -> None:
        with _lock:
            for key, _ in self.walk(folder):
                del _objects[self._path(key, writing=True)]

    def child(self, path: str, *, durable: bool | None = None) -> Store:
        return self._at(self.locate(path))

    def parent(self) -> Store | None:
        folder = self.url.rpartition("/")[0]
        return self._at(folder) if "://" in folder else None

    def _at(self, url: str) -> Store:
        store = MemoryStore(url)
        store._home = self._home
        return store

    def _checked(self, key: str, expect: Version) -> str:
        path = self._path(key, writing=True)
        if _objects.get(path, NOTHING).version != expect:
            raise ConflictError(f"{path} was changed by another writer")
        return path

    def _path(self, key: str, writing: bool = False) -> str:
        # A forked child has a copy of the objects. It may read that copy, but its writes would be lost.
        if self._home[0] != _process or (writing and self._home[1] != os.getpid()):
            raise StoreError(f"{self.url} is in the memory of another process; use a path that all can reach")
        return self.locate(key)
