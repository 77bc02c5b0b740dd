"""HDF5 datasets, through h5py. A read opens the file anew, so nothing is held that a fork or a pickle would break."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import deflate
import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import ConfigError, GroupError, NotFoundError, UnsupportedError, require
from arrayflow.formats.conventions import ABOUT_VALUES, are_categories
from arrayflow.formats.documents import Document
from arrayflow.formats.files.reader import Described, FileReader, RawReader
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame, Ranges
from arrayflow.geometry.axes import real_numbers
from arrayflow.geometry.grid import split_range
from arrayflow.stores.local import LocalStore
from arrayflow.stores.reading import ObjectFile

_MOST_LISTED = 20
_DEFLATE, _SHUFFLE = 1, 2  # HDF5's filters
_WORTH_INFLATING = 2**14


def open_hdf5(file: ObjectFile, path: str = "") -> FileReader:
    """With no path, the file's only dataset."""
    h5py = require("h5py", "files", "Reading HDF5")
    with opened(file) as root:
        dataset = root.get(path or "/")
        if not isinstance(dataset, h5py.Dataset):
            names = _datasets(dataset or root)
            if path or len(names) != 1:
                listed = ", ".join(names) or "it has none"
                message = f"{file.store.locate(path)} is no dataset; add one to the file's path: {listed}"
                raise NotFoundError(message) if dataset is None else GroupError(message, file.store, path)
            dataset = root[names[0]]
        if dataset.shape is None or dataset.dtype.hasobject:
            raise ConfigError(f"{file.store.locate(path)} has no values of a fixed size; choose another dataset")
        check_readable(dataset, root, file.store.locate(path))
        shape, frame = tuple(dataset.shape), _frame(dataset)
        rows = RawReader.of("hdf5", shape, dataset.dtype, frame, 0, "C").spec
        reader = Hdf5Reader(replace(rows, chunks=tuple(dataset.chunks or rows.chunks)), dataset.name)
        attributes = {name: as_text(dataset.attrs[name]) for name in ABOUT_VALUES if name in dataset.attrs}
        return described(reader, {name: np.squeeze(each).tolist() for name, each in attributes.items()})


def described(reader: FileReader, attributes: Document) -> Described:
    """With CF's attributes, whose flags make labels of it."""
    is_labels = are_categories(attributes)
    return Described(
        replace(reader.spec, kind="labels", is_revised=True) if is_labels else reader.spec, reader, attributes
    )


def as_text(value: Any) -> Any:
    """An attribute's value, with text in place of bytes."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
        return as_text(value.item()) if not value.ndim else [as_text(item) for item in value.tolist()]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def check_readable(dataset: Any, root: Any, url: str) -> None:
    # Our versions would miss a change to the other files, and HDF5 reads one that is absent as fill.
    if dataset.is_virtual or dataset.external or dataset.file != root:
        raise ConfigError(f"{url} has its values in other files; open those instead")
    settings = dataset.id.get_create_plist()
    for code, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if not require("h5py", "files", "Reading HDF5").h5z.filter_avail(code):
            raise UnsupportedError(f"it needs the HDF5 filter {code} {name.decode()!r}, which HDF5_PLUGIN_PATH lacks")


@dataclass(frozen=True, slots=True)
class Hdf5Reader:
    spec: Spec
    path: str

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], concurrency: int) -> int:
        return read_dataset(file, self.path, ranges, out)


def read_dataset(file: ObjectFile, path: str, ranges: Ranges, out: NDArray[Any]) -> int:
    with opened(file) as root:
        dataset, index = root[path], tuple(slice(r.start, r.stop, r.step) for r in ranges)
        if not _inflate(dataset, ranges, out):
            if out.flags.c_contiguous:
                dataset.read_direct(out, index or None)
            else:
                out[...] = dataset[index]
    return out.nbytes


def _inflate(dataset: Any, ranges: Ranges, out: NDArray[Any]) -> bool:
    """Read chunks of the usual compression, and say whether that worked.

    HDF5 would inflate them under its one lock, so that threads could not read side by side.
    """
    settings, dtype, chunks = dataset.id.get_create_plist(), dataset.dtype, dataset.chunks
    filters = tuple(settings.get_filter(n)[0] for n in range(settings.get_nfilters()))
    size = math.prod(chunks or ()) * dtype.itemsize
    if filters not in ((_DEFLATE,), (_SHUFFLE, _DEFLATE)) or dtype.kind not in "iuf" or size < _WORTH_INFLATING:
        return False
    for piece in itertools.product(*map(split_range, ranges, chunks)):
        cell, inner, places = zip(*piece, strict=True)
        try:
            skipped, data = dataset.id.read_direct_chunk(tuple(map(int.__mul__, cell, chunks)))
            if skipped or len(raw := np.frombuffer(deflate.zlib_decompress(data, size), np.uint8)) != size:
                return False
        except (RuntimeError, OSError, deflate.DeflateError):  # HDF5 fills an absent chunk, and names any damage.
            return False
        if _SHUFFLE in filters:  # NumPy is twice as quick at this as numcodecs, and lets go of the GIL.
            raw = np.stack(list(raw.reshape(dtype.itemsize, -1)), axis=1)
        out[places] = raw.view(dtype).reshape(chunks)[tuple(slice(r.start, r.stop, r.step) for r in inner)]
    return True


@contextmanager
def opened(file: ObjectFile) -> Iterator[Any]:
    h5py, is_local = require("h5py", "files", "Reading HDF5"), isinstance(file.store, LocalStore)
    with h5py.File(file.store.url if is_local else file.buffered(), "r") as root:
        yield root
    if is_local:
        file.check(file.store.head("").version)


def _datasets(group: Any) -> list[str]:
    found: list[str] = []

    def note(_: str, item: Any) -> bool | None:
        if hasattr(item, "dtype") and hasattr(item, "shape"):
            found.append(item.name.lstrip("/"))
        return len(found) >= _MOST_LISTED or None

    group.visititems(note)
    return found


def _frame(dataset: Any) -> Frame:
    """From the attributes of HDF5 itself, netCDF, ilastik, Fiji's plugin and CREMI."""
    ndim, attributes = len(dataset.shape), dataset.attrs
    frame = Frame.plain(ndim)
    with suppress(ValueError, LookupError, TypeError, RuntimeError):
        dims = [axis.label or (axis[0].name.rpartition("/")[2] if len(axis) else None) for axis in dataset.dims]
        if "axistags" in attributes:
            dims = [axis["key"] for axis in json.loads(attributes["axistags"])["axes"]]
        if len(dims) == ndim and all(dims.count(dim) == 1 for dim in dims if dim):
            frame = replace(frame, dims=tuple(dims))
    spaces = [axis for axis in range(ndim) if frame.role(axis) == "space"]
    for name, unit in (("element_size_um", "micrometer"), ("resolution", None), ("voxel_size", None)):
        with suppress(ValueError, LookupError, TypeError):
            sizes = real_numbers(name, np.asarray(attributes[name]).tolist())
            if all(sizes):
                axes = range(ndim)[::-1] if len(sizes) == ndim else spaces[::-1]
                shifts = real_numbers("offset", np.asarray(attributes.get("offset", ())).tolist())
                # The tools that write these have x last.
                names = () if any(frame.dims) else "xyz"
                return Frame(
                    _placed(frame.dims, axes, names),
                    _placed(frame.voxel_size, axes, sizes[::-1]),
                    _placed(frame.units, axes, [unit] * len(sizes)),
                    _placed(frame.translation, axes, shifts[::-1]),
                )
    return frame


def _placed(usual: tuple[Any, ...], axes: Iterable[int], values: Iterable[Any]) -> tuple[Any, ...]:
    given = dict(zip(axes, values, strict=False))
    return tuple(given.get(axis, value) for axis, value in enumerate(usual))
