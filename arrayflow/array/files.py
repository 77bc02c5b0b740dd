"""A volume that is one file, with one version."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from arrayflow.array.digest import digest
from arrayflow.array.trace import Trace
from arrayflow.array.volume import Volume
from arrayflow.errors import ArrayflowError, ConflictError, CorruptDataError, NotFoundError, StoreError
from arrayflow.formats.files import OPENERS, FileReader, detect_file
from arrayflow.geometry import Ranges
from arrayflow.stores import Version
from arrayflow.stores.local import LocalStore, file_version


class FileVolume(Volume):
    store: LocalStore

    def __init__(self, store: LocalStore, format: str | None) -> None:
        self.store, self.url, self.identity = store, store.url, digest(store.url)
        with self._explained():
            format = format or detect_file(self.url)
            if format not in OPENERS:
                raise NotFoundError(f"{self.url} is not a TIFF or .npy file; for Zarr, give the array's folder")
            self.spec = _reader(format, self.url, store.head("").version).spec

    def read(self, ranges: Ranges, out: NDArray[Any], trace: Trace) -> None:
        trace.check()
        with self._explained(), open(self.url, "rb", buffering=0) as file:
            version = file_version(os.fstat(file.fileno()))
            reader = _reader(self.spec.format, self.url, version)
            if (reader.spec.shape, reader.spec.dtype) != (self.spec.shape, self.spec.dtype):
                raise ConflictError(f"{self.url} has another shape or dtype than when it was opened; open it again")
            trace.count("bytes_read", reader.read(file.fileno(), ranges, out))
        trace.saw(self.identity, {"": version})

    def keys(self, ranges: Ranges) -> Iterable[str]:
        return ("",)

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return self.store.versions(keys)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (ArrayflowError, MemoryError):
            raise
        except FileNotFoundError as error:
            raise NotFoundError(f"{self.url} does not exist here; every worker must be able to reach it") from error
        except OSError as error:
            raise StoreError(f"cannot read {self.url}: {error.strerror or error}") from error
        except Exception as error:
            raise CorruptDataError(f"cannot read {self.url}: {error}; copy or export the file again") from error


@functools.lru_cache(maxsize=16)
def _reader(format: str, path: str, version: Version) -> FileReader:
    """Parsed once in each process, for each version of the file."""
    return OPENERS[format](path)
