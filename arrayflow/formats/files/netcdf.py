"""NetCDF variables, as they are stored: nothing is unpacked or masked. Version 4 is HDF5."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import ConfigError, GroupError, NotFoundError, UnsupportedError, require
from arrayflow.formats.documents import Document
from arrayflow.formats.files import classic
from arrayflow.formats.files.hdf5 import as_text, check_readable, described, opened, read_dataset
from arrayflow.formats.files.reader import Entry, FileReader, RawReader
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame, Index, Ranges
from arrayflow.stores.reading import ObjectFile

Axes = tuple[tuple[str, ...], Index]
"""A variable's dimensions, and its shape."""

_MOST_LISTED, _MOST_KEPT = 20, 16
_NOT_A_COORDINATE = "_nc4_non_coord_"  # before the name in HDF5 of a variable that is named like a dimension
_UNREAD = {"REFERENCE_LIST", "_Netcdf4Dimid", "_Netcdf4Coordinates", "_nc3_strict", "_NCProperties"}


@dataclass(frozen=True, slots=True)
class Contents:
    attributes: Document
    variables: dict[str, Entry]
    groups: list[str]


_kept: dict[tuple[str, ...], Contents] = {}
_lock = threading.Lock()


def contents(file: ObjectFile, path: str = "") -> Contents:
    """What a group of the file holds. Any HDF5 file will do. It is parsed once for all of its variables."""
    key = file.store.identity, file.store.service, file.version, path
    if (found := _kept.get(key)) is None:
        found = _classic(file, path) if classic.is_classic(file) else _group(file, path)
        with _lock:
            if len(_kept) >= _MOST_KEPT:
                del _kept[next(iter(_kept))]
            _kept[key] = found
    return found


def open_netcdf(file: ObjectFile, path: str = "") -> FileReader:
    group, _, name = path.rpartition("/")
    found = contents(file, group)
    if name in found.variables:
        return described(reader_of(found.variables[name]), dict(found.variables[name].attrs))
    is_group = not path or name in found.groups
    inside = contents(file, path) if is_group else found
    listed = ", ".join([*inside.variables, *inside.groups][:_MOST_LISTED]) or "it has none"
    message = f"{file.store.locate(path)} is no variable; add one to the file's path: {listed}"
    raise GroupError(message, file.store, path) if is_group else NotFoundError(message)


def reader_of(entry: Entry) -> FileReader:
    """It reads the variable without parsing the file's metadata again."""
    if entry.fault:
        raise UnsupportedError(f"its variable {entry.path} cannot be read, since {entry.fault}")
    # A dimension that is used twice names only the first of its axes.
    dims = tuple(None if dim in entry.dims[:axis] else dim for axis, dim in enumerate(entry.dims))
    rows = RawReader.of("netcdf", entry.shape, entry.dtype, replace(Frame.plain(len(dims)), dims=dims), 0, "C")
    if entry.offset is not None:
        return replace(rows, offset=entry.offset, first_stride=entry.record_size)
    spec = replace(rows.spec, chunks=entry.chunks, keeps_chunks=True) if entry.chunks else rows.spec
    return NetcdfReader(spec, entry.path, entry.is_plain)


@dataclass(frozen=True, slots=True)
class NetcdfReader:
    spec: Spec
    path: str
    is_plain: bool

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], concurrency: int) -> int:
        if self.is_plain:
            return read_dataset(file, self.path, ranges, out)
        with _opened(file) as root:
            out[...] = root[self.path][tuple(slice(r.start, r.stop, r.step) for r in ranges)]
        return out.nbytes


def _classic(file: ObjectFile, path: str) -> Contents:
    if path:
        raise NotFoundError(f"{file.store.url} is a classic NetCDF file, which has no group {path!r}")
    header = classic.Header(file)
    return Contents(header.attributes, header.variables, [])


def _group(file: ObjectFile, path: str) -> Contents:
    with opened(file) as root:
        if (group := root.get(path or "/")) is None:
            raise NotFoundError(f"{file.store.url} has no group {path!r}; check the path")
        if hasattr(group, "dtype"):
            raise NotFoundError(f"{file.store.locate(path)} is a variable, and no group; choose it with variables=")
        members = dict(group.items())
        datasets = {name: each for name, each in members.items() if hasattr(each, "shape")}
        attrs = {name: _attributes(each) for name, each in datasets.items()}
        variables, entries = _usual_axes(datasets, attrs), {}
        variables = _any_axes(file, path) if variables is None else variables
        for name, axes in variables.items():
            own = name if name in datasets and not _is_only_a_dimension(attrs[name]) else _NOT_A_COORDINATE + name
            entries[name] = _entry(datasets[own], root, f"{path}/{name}".lstrip("/"), axes, _visible(attrs[own]))
        groups = [name for name, each in members.items() if hasattr(each, "keys")]
        return Contents(_visible(_attributes(group)), entries, groups)


def _usual_axes(datasets: dict[str, Any], attrs: dict[str, Document]) -> dict[str, Axes] | None:
    """Each variable's dimensions and shape, if all dimensions are the group's own.

    h5netcdf takes four times as long over this, which tells in an archive of thousands of files.
    """
    scales = {each.id: name for name, each in datasets.items() if attrs[name].get("CLASS") == "DIMENSION_SCALE"}
    h5r, dims_of, sizes = require("h5py", "files", "Reading NetCDF").h5r, dict[str, Any](), dict[str, int]()
    for name, dataset in datasets.items():
        references = attrs[name].get("DIMENSION_LIST", ())
        found = [scales.get(h5r.dereference(each[-1], dataset.id)) for each in references if len(each)]
        dims = (name,) if dataset.id in scales else tuple(found)
        if None in dims or dataset.shape is None or len(dims) != len(dataset.shape):
            return None
        if not _is_only_a_dimension(attrs[name]):
            dims_of[name.removeprefix(_NOT_A_COORDINATE)] = dims
        # Along an unlimited dimension, a variable is stored only as far as it has been written.
        sizes |= {str(dim): max(size, sizes.get(str(dim), 0)) for dim, size in zip(dims, dataset.shape, strict=True)}
    return {name: (dims, tuple(sizes[dim] for dim in dims)) for name, dims in dims_of.items()}


def _any_axes(file: ObjectFile, path: str) -> dict[str, Axes]:
    """Like `_usual_axes`, for any HDF5 file. Where there are no dimensions, h5netcdf makes some up."""
    with _opened(file) as root:
        found, sizes = {}, dict[str, int]()
        for name, variable in (root[path] if path else root).variables.items():
            # To measure an unlimited dimension, h5netcdf looks at every variable.
            if not sizes.keys() >= set(dims := tuple(variable.dimensions)):
                sizes.update(zip(dims, variable.shape or (), strict=True))
            found[name] = dims, tuple(sizes[dim] for dim in dims)
        return found


def _entry(dataset: Any, root: Any, path: str, axes: Axes, attrs: Document) -> Entry:
    try:
        check_readable(dataset, root, "it")
    except ConfigError as error:  # The other variables can be read all the same.
        return Entry(*axes, dataset.dtype, attrs, path=path, fault=str(error))
    dtype = np.dtypes.StringDType() if dataset.dtype.hasobject else dataset.dtype
    is_plain = dtype.kind in "iuf" and dataset.shape == axes[1] and dataset.name == f"/{path}"
    offset = dataset.id.get_offset() if is_plain and not root.userblock_size else None
    return Entry(*axes, dtype, attrs, offset, None, dataset.chunks, path, is_plain)


def _is_only_a_dimension(attrs: Document) -> bool:
    return str(attrs.get("NAME")).startswith("This is a netCDF dimension but not a netCDF variable")


def _attributes(node: Any) -> Document:
    """As NetCDF's libraries give them: a list of one is its item, and text is no bytes."""
    found: Document = {}
    for name in (name for name in node.attrs if name not in _UNREAD):
        value = node.attrs[name]
        if name != "DIMENSION_LIST":
            if getattr(value, "shape", ()) is None:  # h5py.Empty
                value = "" if value.dtype.kind in "SO" else np.array([], value.dtype)
            value = as_text(value[0] if np.ndim(value) and len(value) == 1 else value)
        found[name] = value
    return found


def _visible(attrs: Document) -> Document:
    return {name: value for name, value in attrs.items() if name not in ("CLASS", "NAME", "DIMENSION_LIST")}


@contextmanager
def _opened(file: ObjectFile) -> Iterator[Any]:
    h5netcdf = require("h5netcdf", "files", "Reading NetCDF")
    with opened(file) as plain, h5netcdf.File(plain, "r", decode_vlen_strings=True, phony_dims="access") as root:
        yield root
