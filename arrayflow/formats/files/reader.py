"""What every file format gives, and the reader for files that are one uncompressed block."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame, Index, Ranges
from arrayflow.stores.concurrency import for_each
from arrayflow.stores.file_versions import file_version
from arrayflow.stores.local import LocalStore
from arrayflow.stores.reading import ObjectFile

REQUEST_BYTES = 2**22
"""The most that one request takes of a remote file."""

_GAP = 2**16  # bytes that are cheaper to pass over than another request is


class FileReader(Protocol):
    @property
    def spec(self) -> Spec: ...

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], concurrency: int) -> int:
        """Fill `out` with up to `concurrency` requests in flight, and say how many bytes that read."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A variable, as a NetCDF file's metadata describes it."""

    dims: tuple[str, ...]
    shape: Index
    dtype: np.dtype[Any]
    attrs: Mapping[str, Any]
    offset: int | None = None  # of its values in the file, if they lie there as they are
    record_size: int | None = None  # from one index of the unlimited dimension to the next, in a classic file
    chunks: Index | None = None
    path: str = ""  # in an HDF5 file
    is_plain: bool = False  # whether h5py alone reads it
    fault: str = ""  # why it cannot be read


class Choice(NamedTuple):
    """Which of a file's arrays is meant."""

    path: str = ""  # in HDF5 or NetCDF
    series: int | None = None  # in TIFF
    level: int = 0
    is_pages: bool = False  # all the pages of a TIFF file as one stack, whatever its description says


@dataclass(frozen=True, slots=True)
class Described:
    """A reader of values, with what the file says of them."""

    spec: Spec
    values: FileReader
    attributes: Mapping[str, Any]
    notes: Sequence[str] = ()
    """What is left out, for a warning. Each continues a sentence that starts with the file's name."""

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], concurrency: int) -> int:
        return self.values.read(file, ranges, out, concurrency)


@dataclass(frozen=True, slots=True)
class RawReader:
    spec: Spec
    dtype: np.dtype[Any]  # with the stored byte order
    offset: int
    order: Literal["C", "F"]
    first_stride: int | None = None  # where other data lies between the indices of the first axis

    @classmethod
    def of(
        cls, format: str, shape: Index, dtype: np.dtype[Any], frame: Frame, offset: int, order: Literal["C", "F"]
    ) -> RawReader:
        # The smallest read is about a page of one row.
        row = len(shape) - 1 if order == "C" else 0
        chunks = tuple(min(n, 4096 // dtype.itemsize) if axis == row else 1 for axis, n in enumerate(shape))
        return cls(Spec.plain(format, shape, dtype, chunks, frame), dtype, offset, order)

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], concurrency: int) -> int:
        shape, sizes = self.spec.shape, list[int]()
        if self.order == "F":
            shape, ranges, out = shape[::-1], ranges[::-1], out.T
        strides = [math.prod(shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(shape))]
        if self.first_stride:
            strides[0] = self.first_stride
        if isinstance(file.store, LocalStore):
            with open(file.store.url, "rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                file.check(file_version(file.store.url, os.fstat(raw.fileno())))
                index: tuple[Any, ...] = tuple(slice(r.start, r.stop, r.step) for r in ranges)
                out[...] = np.ndarray(shape, self.dtype, mapped, self.offset, strides)[index]
            return out.nbytes
        steps = [r.step * stride for r, stride in zip(ranges, strides, strict=True)]

        def fetch(part: tuple[int, NDArray[Any]]) -> None:
            start, window = part
            data = file.read_at(start, _extent(window, steps))
            window[...] = np.ndarray(window.shape, self.dtype, data, strides=steps)
            sizes.append(len(data))

        first = self.offset + sum(r.start * stride for r, stride in zip(ranges, strides, strict=True))
        for_each(fetch, _parts(first, out, steps), concurrency)
        return sum(sizes)


def _extent(window: NDArray[Any], steps: list[int]) -> int:
    """The bytes in the file from a window's first element to the end of its last."""
    return window.itemsize + sum((n - 1) * step for n, step in zip(window.shape, steps, strict=True))


def _parts(start: int, window: NDArray[Any], steps: list[int]) -> Iterator[tuple[int, NDArray[Any]]]:
    """The window in parts that are each worth one request, with where they start in the file."""
    extent = _extent(window, steps)
    if window.size == 1 or (extent <= REQUEST_BYTES and extent - window.nbytes <= max(_GAP, 4 * window.nbytes)):
        yield start, window
        return
    axis = next(axis for axis, n in enumerate(window.shape) if n > 1)
    half = window.shape[axis] // 2
    for offset, part in zip((0, half * steps[axis]), np.split(window, [half], axis), strict=True):
        yield from _parts(start + offset, part, steps)
