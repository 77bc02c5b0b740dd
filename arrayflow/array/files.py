"""A volume that is one file, with one version."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from arrayflow.array.digest import digest
from arrayflow.array.trace import Cancelled, Trace
from arrayflow.array.volume import Volume
from arrayflow.errors import ArrayflowError, ConflictError, CorruptDataError, NotFoundError, StoreError
from arrayflow.formats.files import OPENERS, FileReader, detect_file
from arrayflow.formats.files.reader import REQUEST_BYTES
from arrayflow.geometry import Ranges
from arrayflow.stores import Store, Version
from arrayflow.stores.reading import ObjectFile

_MOST_READERS = 16
_readers: dict[tuple[str, ...], FileReader] = {}


class FileVolume(Volume):
    store: Store

    def __init__(self, store: Store, format: str | None) -> None:
        self.store, self.url, self.identity = store, store.url, digest(store.identity)
        with self._explained():
            file = ObjectFile(store)
            format = format or detect_file(file)
            if format not in OPENERS:
                raise NotFoundError(f"{self.url} is not a TIFF or .npy file; for Zarr, give the array's folder")
            self.spec = _reader(format, file).spec

    @property
    def read_overhead(self) -> int:
        return super().read_overhead + (REQUEST_BYTES if self.store.read_lanes > 1 else 0)

    def read(self, ranges: Ranges, out: NDArray[Any], trace: Trace) -> None:
        trace.check()
        with self._explained():
            file = ObjectFile(self.store)
            reader = _reader(self.spec.format, file)
            if (reader.spec.shape, reader.spec.dtype) != (self.spec.shape, self.spec.dtype):
                raise ConflictError(f"{self.url} has another shape or dtype than when it was opened; open it again")
            lanes = trace.lanes(self.store.read_lanes, self.store.read_lanes, self.read_overhead)
            trace.count("bytes_read", reader.read(file, ranges, out, lanes))
        trace.saw(self.identity, {"": file.version})

    def keys(self, ranges: Ranges) -> Iterable[str]:
        return ("",)

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return self.store.versions(keys)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (ArrayflowError, Cancelled, MemoryError):
            raise
        except FileNotFoundError as error:
            raise NotFoundError(f"{self.url} does not exist here; every worker must be able to reach it") from error
        except OSError as error:
            raise StoreError(f"cannot read {self.url}: {error.strerror or error}") from error
        except Exception as error:
            raise CorruptDataError(f"cannot read {self.url}: {error}; copy or export the file again") from error


def _reader(format: str, file: ObjectFile) -> FileReader:
    """Parsed once in each process, for each version of the file."""
    key = format, file.store.identity, file.store.service, file.version
    if (reader := _readers.get(key)) is None:
        if len(_readers) >= _MOST_READERS:
            _readers.clear()
        reader = _readers[key] = OPENERS[format](file)
    return reader
