"""A volume that is read from one source file, such as a TIFF. The file's version stands for all of its values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.io_context import IOContext
from arrayflow.array.limits import Cancelled
from arrayflow.array.volume import Order, Volume
from arrayflow.errors import (
    ArrayflowError,
    ConflictError,
    CorruptDataError,
    NotFoundError,
    StoreError,
    UnsupportedError,
)
from arrayflow.formats.files import NESTED, OPENERS, Choice, FileReader, detect_file
from arrayflow.formats.files.foreign import foreign_format
from arrayflow.formats.files.ome_tiff import Planes
from arrayflow.formats.files.reader import REQUEST_BYTES, Described
from arrayflow.formats.files.tiff import LinkedReader
from arrayflow.geometry import Index, Ranges
from arrayflow.identity.arrays import array_checksum
from arrayflow.identity.encoding import digest
from arrayflow.stores import Store, Version
from arrayflow.stores.reading import ObjectFile

_MOST_READERS = 64
_readers: dict[tuple[object, ...], FileReader] = {}
WHOLE = Choice()


class FileVolume(Volume):
    store: Store
    planes: Planes | None
    """Set for an OME-TIFF image that lies in several files, which only a `LinkedVolume` reads."""

    def __init__(self, store: Store, format: str | None, choice: Choice = WHOLE) -> None:
        self.store, self.url, self.choice = store, store.locate(choice.path), choice
        part = (choice.series or 0, choice.level) if choice.series or choice.level else None
        self.identity = digest(store.identity, *filter(None, [choice.path, part]))
        with explained(store):
            file = ObjectFile(store)
            format = format or detect_file(file)
            if format not in OPENERS:
                _refuse_foreign(store)
                raise NotFoundError(
                    f"{store.url} is not a TIFF, HDF5, NetCDF, NIfTI, PNG, JPEG or .npy file; for Zarr, N5 or "
                    "precomputed, give the array's folder"
                )
            reader = _reader(format, file, choice)
        self.spec, self.planes = reader.spec, None
        if isinstance(reader, Described):
            self.attributes, self.notes = reader.attributes, [f"{self.url} {note}" for note in reader.notes]
            self.planes = reader.values.planes if isinstance(reader.values, LinkedReader) else None

    @property
    def read_overhead(self) -> int:
        return super().read_overhead + (REQUEST_BYTES if self.store.read_concurrency > 1 else 0)

    @property
    def order(self) -> Order:
        return "F" if self.spec.format == "nifti" else "C"

    @property
    def axes_in_a_file(self) -> Sequence[int]:
        return range(len(self.spec.shape))[:: 1 if self.order == "F" else -1]

    def load(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        ctx.check()
        with explained(self.store):
            file = ObjectFile(self.store)
            reader = _reader(self.spec.format, file, self.choice)
            if (reader.spec.shape, reader.spec.dtype) != (self.spec.shape, self.spec.dtype):
                raise ConflictError(f"{self.url} has another shape or dtype than when it was opened; open it again")
            concurrency = ctx.concurrency(self.store.read_concurrency, self.store.read_concurrency, self.read_overhead)
            ctx.count("bytes_read", reader.read(file, ranges, out, concurrency))
        ctx.saw(
            self.identity,
            {"": file.version},
            {"": values_checksum(ranges, out, self.order)} if ctx.takes_checksums else {},
        )

    def reread(self, key: str, noted: str, ctx: IOContext) -> bool:
        return reread_values(self, noted, ctx)

    def present_shape(self) -> Index:
        return FileVolume(self.store, self.spec.format, self.choice).spec.shape

    def keys(self, ranges: Ranges) -> Iterable[str]:
        return ("",)

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return self.store.versions(keys)


def values_checksum(ranges: Ranges, values: NDArray[Any], order: Order) -> str:
    """A file may be far larger than what a task reads of it, so the checksum is of the values that were read."""
    values = values.T if order == "F" else values  # This is usually their order in memory, which spares a copy.
    content = digest(values.tolist()) if values.dtype.hasobject else array_checksum(values)
    return f"{','.join(f'{r.start}:{r.stop}:{r.step}' for r in ranges)}={digest(str(values.dtype), content)}"


def reread_values(volume: Volume, noted: str, ctx: IOContext) -> bool:
    """`Volume.reread`, for a volume whose reads note a `values_checksum`."""
    ranges = tuple(range(*map(int, axis.split(":"))) for axis in noted.partition("=")[0].split(",") if axis)
    shape = volume.spec.shape
    if len(ranges) != len(shape) or any(indices[-1] >= size for indices, size in zip(ranges, shape, strict=True)):
        return False
    volume.load(ranges, np.empty(tuple(map(len, ranges)), volume.spec.dtype, volume.order), own := ctx.helper())
    ctx.count("bytes_read", own.counts["bytes_read"])
    ctx.take(own)
    return list(own.checksums[volume.identity].values()) == [noted]


@contextmanager
def explained(store: Store) -> Iterator[None]:
    """Turns what a library raises for a file into our errors."""
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot read {store.url}: {error}") from error.__cause__
    except (ArrayflowError, Cancelled, MemoryError):
        raise
    except FileNotFoundError as error:
        raise NotFoundError(f"{store.url} does not exist here; every worker must be able to reach it") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # Pillow, h5py and gzip raise it with none for bad data.
            raise StoreError(f"cannot read {store.url}: {error.strerror or error}") from error
        _refuse_foreign(store)
        if isinstance(error, NotImplementedError | ImportError):
            raise UnsupportedError(f"cannot read {store.url}: {error}; save it in a more usual way") from error
        raise CorruptDataError(f"cannot read {store.url}: {error}; copy or export the file again") from error


def _refuse_foreign(store: Store) -> None:
    if found := foreign_format(ObjectFile(store)):
        raise NotFoundError(f"{store.url} is {found}") from None


def _reader(format: str, file: ObjectFile, choice: Choice) -> FileReader:
    """The reader for a file. Each process parses each version of a file only once."""
    key = format, file.store.identity, file.store.service, file.version, choice
    if (reader := _readers.get(key)) is None:
        if len(_readers) >= _MOST_READERS:
            _readers.clear()
        if choice.path and format not in NESTED:
            raise NotFoundError(f"{file.store.url} is a file with no {choice.path!r} inside; give the file's own path")
        if format != "tiff" and (choice.series or choice.level):
            name, number = ("series", choice.series) if choice.series else ("level", choice.level)
            raise NotFoundError(f"{file.store.url} is read as one array, and has no {name} {number!r}; leave that out")
        reader = OPENERS[format](file, choice)
        # A LinkedReader depends on other files too, so this file's version cannot vouch for it.
        if not (isinstance(reader, Described) and isinstance(reader.values, LinkedReader)):
            _readers[key] = reader
    return reader
