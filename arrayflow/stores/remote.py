"""The base of all stores that are reached through a Connection."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Iterable
from typing import Self

from arrayflow.errors import ConfigError, StoreError
from arrayflow.stores import retry
from arrayflow.stores.base import NOTHING, Entry, Store, Version
from arrayflow.stores.concurrency import for_each
from arrayflow.stores.connection import IN_FLIGHT, Connection
from arrayflow.stores.ranges import UNSATISFIABLE, is_empty


class RemoteStore(Store):
    read_concurrency = write_concurrency = IN_FLIGHT

    def __init__(self, connection: Connection, root: str, path: str) -> None:
        """`root` is the URL of the bucket or host, and `path` the folder under it."""
        self._connection, self._root = connection, root
        parts = [part for part in path.split("/") if part]
        self._move("/".join(parts))
        if {".", ".."} & set(parts):
            raise ConfigError(f"{self.url} has '.' or '..' in its path, which servers read differently; spell it out")

    @abstractmethod
    def _download(self, key: str, span: slice | None) -> Entry | int:
        """Read an object or a span of it. Returns its entry, or the status 404 or UNSATISFIABLE."""

    def get(self, key: str, span: slice | None = None) -> Entry:
        return self._fetch(key, span)._replace(tag=None)

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        found = dict.fromkeys(keys, NOTHING.version)
        for_each(
            lambda key: found.update({key: self._version(key)}), list(found), min(self.read_concurrency, len(found))
        )
        return found

    def child(self, path: str, *, durable: bool | None = None) -> Self:
        return copy.copy(self)._move(self._name(path))

    def parent(self) -> Self | None:
        return copy.copy(self)._move(self._path.rpartition("/")[0]) if self._path else None

    def _version(self, key: str) -> Version:
        """An object's version alone, which some stores can get more cheaply than a whole `head`."""
        return self.head(key).version

    def _name(self, key: str) -> str:
        """The path of a key, from the root of the bucket or host."""
        return f"{self._path}/{key}" if self._path and key else self._path or key

    def _move(self, path: str) -> Self:
        self._path, self.url = path, f"{self._root}/{path}" if path else self._root
        return self

    def _fetch(self, key: str, span: slice | None) -> Entry:
        for _ in retry.attempts():
            found = UNSATISFIABLE if is_empty(span) else self._download(key, span)
            if found != UNSATISFIABLE:
                return NOTHING if isinstance(found, int) else found
            # UNSATISFIABLE comes without a version, so ask for one. The span lies past the object's end, unless the
            # object has changed meanwhile.
            found = self.head(key)
            if not range(found.size)[span or slice(None)]:
                return found
        raise StoreError(f"cannot read {self.locate(key)}: the server refuses ranges that lie inside it")
