"""NIfTI-1 and NIfTI-2 in one file, through nibabel. Axes are in the file's order, and values are scaled."""

from __future__ import annotations

import gzip
import io
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import UnsupportedError, require
from arrayflow.formats.files.reader import Described, FileReader, RawReader
from arrayflow.formats.positions import AFFINE, AFFINE_AXES
from arrayflow.formats.spec import MAX_CHUNK_BYTES, Spec
from arrayflow.geometry import Frame, Ranges
from arrayflow.stores.reading import ObjectFile

_UNITS = {1: "meter", 2: "millimeter", 3: "micrometer", 8: "second", 16: "millisecond", 24: "microsecond"}
_LABEL_INTENTS = (1002, 1003)  # LABEL and NEURONAME
_SLAB_BYTES = 2**24


def open_nifti(file: ObjectFile) -> FileReader:
    nibabel, is_gzipped = require("nibabel", "files", "Reading NIfTI"), file.read_at(0, 2) == b"\x1f\x8b"
    start = (gzip.GzipFile(fileobj=file.buffered()) if is_gzipped else file.buffered()).read(540)
    kind = nibabel.Nifti2Header if start[4:7] == b"n+2" else nibabel.Nifti1Header
    header = kind(start[: kind.sizeof_hdr], check=False)
    if header["magic"] != kind.single_magic:
        if header["magic"] == kind.pair_magic:
            raise UnsupportedError("it is the header of a NIfTI pair; save both as one .nii file with nibabel")
        raise ValueError("it has no header of a NIfTI file that holds its own values")
    shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
    offset = max(header.get_data_offset(), kind.single_vox_offset)
    if min(shape) < 0 or not dtype.itemsize:
        raise ValueError(f"its header gives the shape {shape} and the type {dtype}")
    if offset + math.prod(shape) * dtype.itemsize > file.size * (1032 if is_gzipped else 1):  # the most that gzip does
        raise ValueError("it is shorter than its array")
    affine = _affine(header)
    raw = RawReader.of("nifti", shape, dtype, _frame(header, affine, len(shape)), offset, "F")
    reader: FileReader = GzipReader.of(raw) if is_gzipped else raw
    slope, intercept = header.get_slope_inter()
    if slope not in (None, 1) or intercept:
        scaled = np.result_type(dtype, np.float64)
        spec = replace(reader.spec, dtype=scaled, fill_value=scaled.type(0))
        reader = ScaledReader(spec, reader, slope, intercept or 0)
    axes = [*reader.spec.frame.dims[:3], None, None][:3]
    attributes = {} if affine is None else {AFFINE: affine.tolist(), AFFINE_AXES: axes}
    is_labels, is_flipped = int(header["intent_code"]) in _LABEL_INTENTS, min(reader.spec.frame.voxel_size) < 0
    spec = replace(reader.spec, kind="labels" if is_labels else "image", is_revised=is_labels or is_flipped)
    return Described(spec, reader, attributes)


@dataclass(frozen=True, slots=True)
class ScaledReader:
    spec: Spec
    stored: FileReader
    slope: float
    intercept: float

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], concurrency: int) -> int:
        size = self.stored.read(file, ranges, out, concurrency)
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
            raise UnsupportedError("its planes are over the limit of 2 GB; unpack it with gunzip")
        chunks = (*shape[:2], *(min(n, _SLAB_BYTES // max(plane, 1)) for n in shape[2:3]), *[1] * (len(shape) - 3))
        return cls(replace(raw.spec, chunks=tuple(max(n, 1) for n in chunks)), raw)

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], concurrency: int) -> int:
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


def _affine(header: Any) -> NDArray[np.float64] | None:
    """The sform, or else the qform. A header with neither places nothing."""
    affine = header.get_best_affine() if header["sform_code"] or header["qform_code"] else None
    return affine if affine is not None and np.isfinite(affine).all() else None


def _frame(header: Any, affine: NDArray[np.float64] | None, ndim: int) -> Frame:
    space, time = int(header["xyzt_units"]) & 0x07, int(header["xyzt_units"]) & 0x38
    sizes = [float(str(size)) if np.isfinite(size) and size else 1.0 for size in header.get_zooms()]
    units = (*[_UNITS.get(space)] * 3, _UNITS.get(time), None, None, None)[:ndim]
    shifts, count = [0.0] * ndim, min(ndim, 3)
    # A frame can flip an axis but not rotate it, so for a rotation only the attribute gives the position.
    block = np.zeros((count, count)) if affine is None else affine[:count, :count]
    steps = block.diagonal()
    if affine is not None and steps.all() and np.allclose(block, np.diag(steps), atol=1e-6 * np.abs(steps).min()):
        shifts[:count] = affine[:count, 3].tolist()
        for axis, step in enumerate(steps):
            is_same = math.isclose(abs(step), sizes[axis], rel_tol=1e-5)
            sizes[axis] = math.copysign(sizes[axis], step) if is_same else float(str(np.float32(step)))
    if ndim > 3 and np.isfinite(header["toffset"]):
        shifts[3] = float(str(header["toffset"]))
    return Frame(("x", "y", "z", "t", None, None, None)[:ndim], tuple(sizes), units, tuple(shifts))
