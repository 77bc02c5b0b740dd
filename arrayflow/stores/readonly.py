"""What the stores that can only be read have in common."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import NoReturn, Self

from arrayflow.errors import UnwritableError
from arrayflow.stores.base import Buffer, Store, Version
from arrayflow.stores.concurrency import each_result


class RefusesWrites(Store):
    """Every write raises the error of `check_writable`."""

    def check_writable(self) -> NoReturn:
        raise UnwritableError(f"{self.url} can only be read; write to a path, gs:// or s3://")

    def put(self, key: str, data: Buffer, *, expect: Version, tag: str | None = None) -> Version:
        self.check_writable()

    def delete(self, key: str, *, expect: Version) -> None:
        self.check_writable()

    def clear(self, folder: str = "") -> None:
        self.check_writable()


class ReadOnlyStore(RefusesWrites):
    """The base of the stores that stand for another library's objects."""

    conditional = deletes_conditionally = False
    read_concurrency = 16

    def __init__(self, root: str) -> None:
        self.url, self._root, self._path = root, root, ""

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        keys = list(keys)
        return dict(
            zip(keys, each_result(lambda key: self.head(key).version, keys, self.read_concurrency), strict=True)
        )

    def walk(self, folder: str = "") -> Iterator[tuple[str, Version]]:
        if version := self.head(folder).version:
            yield folder, version
        for name in () if version else self.names(folder):
            yield from self.walk(f"{folder}/{name}".lstrip("/"))

    def child(self, path: str, *, durable: bool | None = None) -> Self:
        return self._at(self._name(path))

    def parent(self) -> Self | None:
        return self._at(self._path.rpartition("/")[0]) if self._path else None

    def _name(self, key: str) -> str:
        """The path of a key, from the root."""
        return f"{self._path}/{key}".strip("/")

    def _at(self, path: str) -> Self:
        made = copy.copy(self)
        made._path, made.url = path, f"{self._root}/{path}" if path else self._root
        return made
