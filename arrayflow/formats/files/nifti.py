"""NIfTI-1 and NIfTI-2 in one file, through nibabel. Axes are in the file's order, and values are scaled."""

from __future__ import annotations

import gzip
import io
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import require
from arrayflow.formats.files.reader import FileReader, RawReader
from arrayflow.formats.spec import MAX_CHUNK_BYTES, Spec
from arrayflow.geometry import Frame, Ranges
from arrayflow.stores.reading import ObjectFile

_UNITS = {1: "meter", 2: "millimeter", 3: "micrometer", 8: "second", 16: "millisecond", 24: "microsecond"}
_SLAB_BYTES = 2**24


def open_nifti(file: ObjectFile) -> FileReader:
    nibabel, is_gzipped = require("nibabel", "files", "Reading NIfTI"), file.read_at(0, 2) == b"\x1f\x8b"
    start = (gzip.GzipFile(fileobj=file.buffered()) if is_gzipped else file.buffered()).read(540)
    kind = nibabel.Nifti2Header if start[4:7] == b"n+2" else nibabel.Nifti1Header
    header = kind(start[: kind.sizeof_hdr], check=False)
    if header["magic"] != kind.single_magic:
        raise ValueError("it has no header of a NIfTI file that holds its own values")
    shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
    offset = max(header.get_data_offset(), kind.single_vox_offset)
    if min(shape) < 0 or not dtype.itemsize:
        raise ValueError(f"its header gives the shape {shape} and the type {dtype}")
    if offset + math.prod(shape) * dtype.itemsize > file.size * (1032 if is_gzipped else 1):  # the most that gzip does
        raise ValueError("it is shorter than its array")
    raw = RawReader.of("nifti", shape, dtype, _frame(header, len(shape)), offset, "F")
    reader: FileReader = GzipReader.of(raw) if is_gzipped else raw
    slope, intercept = header.get_slope_inter()
    if slope in (None, 1) and not intercept:
        return reader
    scaled = np.result_type(dtype, np.float64)
    return ScaledReader(replace(reader.spec, dtype=scaled, fill_value=scaled.type(0)), reader, slope, intercept or 0)


@dataclass(frozen=True, slots=True)
class ScaledReader:
    spec: Spec
    stored: FileReader
    slope: float
    intercept: float

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], lanes: int) -> int:
        size = self.stored.read(file, ranges, out, lanes)
        out *= self.slope
        out += self.intercept
        return size


@dataclass(frozen=True, slots=True)
class GzipReader:
    """gzip cannot be entered in the middle, so each read inflates all that comes before it. Large slabs make few."""

    spec: Spec
    raw: RawReader

    @classmethod
    def of(cls, raw: RawReader) -> GzipReader:
        shape = raw.spec.shape
        plane = math.prod(shape[:2]) * raw.dtype.itemsize
        if plane > MAX_CHUNK_BYTES:
            raise ValueError("its planes are over the limit of 2 GB")
        chunks = (*shape[:2], *(min(n, _SLAB_BYTES // max(plane, 1)) for n in shape[2:3]), *[1] * (len(shape) - 3))
        return cls(replace(raw.spec, chunks=tuple(max(n, 1) for n in chunks)), raw)

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], lanes: int) -> int:
        shape, dtype = self.spec.shape, self.raw.dtype
        plane, index = math.prod(shape[:2]) * dtype.itemsize, tuple(slice(r.start, r.stop, r.step) for r in ranges[:2])
        with io.BufferedReader(file.buffered(), 2**20) as source, gzip.GzipFile(fileobj=source) as stream:
            for backwards in np.ndindex(out.shape[:1:-1]):
                place = backwards[::-1]
                number = sum(ranges[axis][at] * math.prod(shape[2:axis]) for axis, at in enumerate(place, 2))
                stream.seek(self.raw.offset + number * plane)
                out[(..., *place)] = np.frombuffer(stream.read(plane), dtype).reshape(shape[:2], order="F")[index]
            stream.read(1)  # At the end of the values, this checks the checksum.
            return source.tell()


def _frame(header: Any, ndim: int) -> Frame:
    space, time = int(header["xyzt_units"]) & 0x07, int(header["xyzt_units"]) & 0x38
    sizes = [float(str(size)) if np.isfinite(size) and size else 1.0 for size in header.get_zooms()]
    units = (*[_UNITS.get(space)] * 3, _UNITS.get(time), None, None, None)[:ndim]
    # A frame has no rotation or flip, so only an affine without them gives a position.
    affine = header.get_best_affine() if header["sform_code"] or header["qform_code"] else np.zeros((4, 4))
    is_upright = np.allclose(affine[:3, :3][:ndim, :ndim], np.diag(sizes[:3])) and np.isfinite(affine).all()
    shifts = (*(affine[:3, 3].tolist() if is_upright else [0.0] * 3), 0.0, 0.0, 0.0, 0.0)[:ndim]
    return Frame(("x", "y", "z", "t", None, None, None)[:ndim], tuple(sizes), units, shifts)
