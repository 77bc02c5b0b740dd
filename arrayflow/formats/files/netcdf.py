"""NetCDF variables, as they are stored: nothing is unpacked or masked. Version 4 is read through h5netcdf."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import GroupError, NotFoundError, require
from arrayflow.formats.documents import Document
from arrayflow.formats.files import classic
from arrayflow.formats.files.hdf5 import check_readable, opened
from arrayflow.formats.files.reader import FileReader, RawReader
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame, Index, Ranges
from arrayflow.stores.reading import ObjectFile

_MOST_LISTED = 20


@dataclass(frozen=True, slots=True)
class Contents:
    attributes: Document
    variables: list[str]
    groups: list[str]


def contents(file: ObjectFile, path: str = "") -> Contents:
    """What a group of the file holds. Any HDF5 file will do."""
    if classic.is_classic(file):
        if path:
            raise NotFoundError(f"{file.store.url} is a classic NetCDF file, which has no group {path!r}")
        header = classic.Header(file)
        return Contents(header.attributes, list(header.variables), [])
    with _opened(file) as (root, _):
        group = root[path] if path else root
        return Contents(_attributes(group.attrs), list(group.variables), list(group.groups))


def open_netcdf(file: ObjectFile, path: str = "") -> FileReader:
    if classic.is_classic(file):
        variables = classic.Header(file).variables
        if path not in variables:
            raise _no_variable(file, path, list(variables), is_group=not path)
        own = variables[path]
        rows = RawReader.of("netcdf", own.shape, own.dtype, _frame(own.dims), own.offset, "C")
        return replace(rows, first_stride=own.record_size, attributes=own.attributes)
    with _opened(file) as (root, plain):
        try:
            variable = root[path] if path else root
        except KeyError:
            raise _no_variable(file, path, list(root.variables), is_group=False) from None
        if hasattr(variable, "variables"):
            raise _no_variable(file, path, [*variable.variables, *variable.groups], is_group=True)
        if path in plain:  # One that is named like a dimension, and is not its coordinate, has another name in HDF5.
            check_readable(plain[path], plain, file.store.locate(path))
        dtype = np.dtypes.StringDType() if variable.dtype is str or variable.dtype.hasobject else variable.dtype
        shape, frame = tuple(variable.shape), _frame(variable.dimensions)
        spec = RawReader.of("netcdf", shape, dtype, frame, 0, "C").spec
        spec = replace(spec, chunks=variable.chunks, keeps_chunks=True) if variable.chunks else spec
        return NetcdfReader(spec, path, _attributes(variable.attrs))


@dataclass(frozen=True, slots=True)
class NetcdfReader:
    spec: Spec
    path: str
    attributes: Document

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], lanes: int) -> int:
        with _opened(file) as (root, _):
            out[...] = root[self.path][tuple(slice(r.start, r.stop, r.step) for r in ranges)]
        return out.nbytes


@contextmanager
def _opened(file: ObjectFile) -> Iterator[tuple[Any, Any]]:
    """The file as h5netcdf and as h5py see it."""
    h5netcdf = require("h5netcdf", "files", "Reading NetCDF")
    with opened(file) as plain, h5netcdf.File(plain, "r", decode_vlen_strings=True, phony_dims="access") as root:
        yield root, plain


def _frame(dims: tuple[str, ...] | Index) -> Frame:
    """A dimension that is used twice names only the first of its axes."""
    names = [None if dim in dims[:axis] else str(dim) for axis, dim in enumerate(dims)]
    return replace(Frame.plain(len(dims)), dims=tuple(names))


def _attributes(stored: Mapping[str, Any]) -> Document:
    def text(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
            return [text(item) for item in value.tolist()]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {name: text(value) for name, value in stored.items()}


def _no_variable(file: ObjectFile, path: str, names: list[str], is_group: bool) -> NotFoundError:
    listed = ", ".join(names[:_MOST_LISTED]) or "it has none"
    message = f"{file.store.locate(path)} is no variable; add one to the file's path: {listed}"
    return GroupError(message, file.store, path) if is_group else NotFoundError(message)
