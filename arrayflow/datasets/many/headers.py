"""What each of many NetCDF files holds. A cache on disk spares opening a file again while it keeps its version."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow import system
from arrayflow.array.commit import commit
from arrayflow.array.files import explained
from arrayflow.array.io_context import IOContext
from arrayflow.datasets.dataset import MOST_HELD, counts_time
from arrayflow.datasets.links import BOUNDS, named_by
from arrayflow.errors import ArrayflowError, NotFoundError
from arrayflow.formats.documents import Document
from arrayflow.formats.files import netcdf
from arrayflow.formats.files.reader import Entry
from arrayflow.identity.arrays import array_checksum
from arrayflow.identity.encoding import digest
from arrayflow.stores import Store, Version, open_store
from arrayflow.stores.concurrency import each_result, for_each
from arrayflow.stores.reading import ObjectFile

VERSION = 1
_MOST_KEPT = 2**16  # elements of a variable of times or text, in one file
_PART_BYTES = 2**26


@dataclass(frozen=True, slots=True, eq=False)
class Header:
    name: str
    version: Version
    attrs: Document
    groups: list[str]
    entries: dict[str, Entry]
    values: dict[str, NDArray[Any]]  # of the dimensions' coordinates, of scalars, and of times and text
    checksums: dict[str, str]  # of other variables, as they come to be needed


class Headers:
    """Those of the group at `path` in some files of one folder."""

    def __init__(self, folder: Store, path: str) -> None:
        self.folder, self._path, self._is_changed = folder, path, False
        self._cache = open_store(f"{system.cache_folder()}/headers", durable=False)
        self._key, self._known = f"{digest(folder.identity, folder.service, path)}.json", dict[str, Header]()
        with suppress(ArrayflowError, ValueError, LookupError, TypeError):  # It only saves time.
            self._known = _parsed(json.loads(self._cache.get(self._key).data))

    def of(self, names: Sequence[str]) -> list[Header]:
        versions = self.folder.versions(names)
        for name in (name for name in names if not versions[name]):
            raise NotFoundError(f"{self.folder.locate(name)} does not exist; check the path")
        new = [name for name in names if name not in self._known or self._known[name].version != versions[name]]
        self._is_changed |= bool(new)
        for_each(lambda name: self._known.update({name: self._read(name)}), new, self.folder.read_concurrency)
        return [self._known[name] for name in names]

    def checksums(self, headers: Sequence[Header], variable: str) -> list[str]:
        """Of the variable's stored numbers, in each of the files."""

        def checksum(header: Header) -> str:
            if variable in header.values:
                return digest(header.values[variable].tolist())
            if variable not in header.checksums:
                header.checksums[variable], self._is_changed = self._checksum(header, variable), True
            return header.checksums[variable]

        return list(each_result(checksum, headers, self.folder.read_concurrency))

    def save(self) -> None:
        if self._is_changed:
            with suppress(ArrayflowError, TypeError):
                text = json.dumps(_dumped(self._known.values()), separators=(",", ":"))
                commit(self._cache, self._key, text.encode(), IOContext(threads=1))

    def _read(self, name: str) -> Header:
        store = self.folder.child(name)
        with explained(store):
            file = ObjectFile(store)
            found = netcdf.contents(file, self._path)
            entries = found.variables
            times = {key for key, entry in entries.items() if counts_time(entry.attrs, entry.dtype)}
            times |= {other for key in times for other in named_by(entries[key].attrs, *BOUNDS)}
            values = {}
            for key, entry in entries.items():
                is_small = not entry.shape or key in times or entry.dtype.kind in "SUT"
                most = MOST_HELD if entry.dims == (key,) else _MOST_KEPT * is_small
                if math.prod(entry.shape) <= most and most and not entry.fault and entry.dtype.kind != "V":
                    values[key] = _values(file, entry, tuple(map(range, entry.shape)))
        return Header(name, file.version, found.attributes, found.groups, entries, values, {})

    def _checksum(self, header: Header, variable: str) -> str:
        entry, store = header.entries[variable], self.folder.child(header.name)
        whole = tuple(map(range, entry.shape))
        rows = max(_PART_BYTES // max(math.prod(entry.shape[1:]) * entry.dtype.itemsize, 1), 1)
        parts = [(whole[0][at : at + rows], *whole[1:]) for at in range(0, entry.shape[0], rows)] if whole else [()]
        with explained(store):
            (file := ObjectFile(store)).check(header.version)
            arrays = (_values(file, entry, part) for part in parts)
            return digest([each.tolist() if each.dtype.hasobject else array_checksum(each) for each in arrays])


def _values(file: ObjectFile, entry: Entry, ranges: tuple[range, ...]) -> NDArray[Any]:
    reader = netcdf.reader_of(entry)
    values = np.empty(tuple(map(len, ranges)), reader.spec.dtype)
    if values.size:
        reader.read(file, ranges, values, 1)
    return values


def _dumped(headers: Iterable[Header]) -> Document:
    """Most of what files say is the same in all, so each distinct part is stored once, as a JSON text."""
    parts: dict[str, int] = {}
    numbers: dict[int, int] = {}  # by id, since the headers that came from the cache share their parts

    def part(value: object) -> int:
        if id(value) not in numbers:
            numbers[id(value)] = parts.setdefault(json.dumps(value, default=_tagged), len(parts))
        return numbers[id(value)]

    def entry(own: Entry) -> list[object]:
        fields = (
            own.dims,
            own.shape,
            _spelled(own.dtype),
            own.record_size,
            own.chunks,
            own.path,
            own.is_plain,
            own.fault,
        )
        return [parts.setdefault(json.dumps(fields), len(parts)), part(own.attrs), own.offset]

    files = {
        each.name: [
            each.version,
            part(each.attrs),
            each.groups,
            {name: entry(own) for name, own in each.entries.items()},
            {name: part(values) for name, values in each.values.items()},
            each.checksums,
        ]
        for each in headers
    }
    return {"version": VERSION, "parts": list(parts), "files": files}


def _parsed(document: Document) -> dict[str, Header]:
    if document["version"] != VERSION:
        return {}
    parts, entries = [json.loads(text, object_hook=_untagged) for text in document["parts"]], dict[Any, Entry]()

    def entry(fields: int, attrs: int, offset: int | None) -> Entry:
        if (fields, attrs) not in entries:
            dims, shape, dtype, record_size, chunks, *rest = parts[fields]
            entries[fields, attrs] = Entry(
                tuple(dims),
                tuple(shape),
                np.dtype(dtype),
                parts[attrs],
                None,
                record_size,
                chunks and tuple(chunks),
                *rest,
            )
        return replace(entries[fields, attrs], offset=offset)

    return {
        name: Header(
            name,
            version,
            parts[attrs],
            groups,
            {key: entry(*each) for key, each in variables.items()},
            {key: parts[each] for key, each in values.items()},
            checksums,
        )
        for name, (version, attrs, groups, variables, values, checksums) in document["files"].items()
    }


def _spelled(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "VO":
        raise TypeError("files with compound types are not cached")
    return "T" if dtype.kind == "T" else dtype.str


def _tagged(value: object) -> Document:
    """NumPy's values keep their type, which for a scale factor decides that of the unpacked values."""
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{type(value).__name__} is not cached")
    data = value.ravel().tolist() if value.dtype.kind == "T" else base64.b64encode(value.tobytes()).decode()
    return {"": [_spelled(value.dtype), value.shape, data, isinstance(value, np.generic)]}


def _untagged(document: Document) -> object:
    if "" not in document:
        return document
    dtype, shape, data, is_scalar = document[""]
    values = (np.array(data, dtype) if dtype == "T" else np.frombuffer(base64.b64decode(data), dtype)).reshape(shape)
    return values[()] if is_scalar else values
