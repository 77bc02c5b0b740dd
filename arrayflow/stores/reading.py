"""One version of one object, as a file to seek and read in."""

from __future__ import annotations

import io
import os
from typing import Any

from arrayflow.errors import ConflictError, NotFoundError
from arrayflow.stores.base import Store, Version


class ObjectFile:
    """The object at the store's own path, at its present version. A read after it has been replaced is an error."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.version, self.size, _, _ = store.head("")
        if not self.version:
            raise NotFoundError(f"{store.url} does not exist here; every worker must be able to reach it")

    def read_at(self, offset: int, length: int) -> bytes:
        """Read `length` bytes from `offset`. Any number of threads may call this at once."""
        entry = self.store.get("", slice(offset, offset + length))
        self.check(entry.version)
        return entry.data

    def check(self, version: Version) -> None:
        if version != self.version:
            raise ConflictError(f"{self.store.url} changed while it was read; read it when its writer is done")

    def buffered(self) -> io.BufferedReader:
        """The file from its start, for a parser that makes many small reads."""
        return io.BufferedReader(_Cursor(self), 2**16 if self.store.read_concurrency > 1 else 2**12)


class _Cursor(io.RawIOBase):
    def __init__(self, file: ObjectFile) -> None:
        self.name, self._file, self._position = file.store.name, file, 0

    def readinto(self, buffer: Any) -> int:
        window = memoryview(buffer).cast("B")
        data = self._file.read_at(self._position, len(window))
        window[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
