"""kerchunk's references: a Zarr group whose chunks are byte ranges of other files. VirtualiZarr writes them too."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import xxhash

from arrayflow.errors import ConfigError, StoreError, require
from arrayflow.stores.base import ABSENT, NOTHING, Entry, Store, Version
from arrayflow.stores.concurrency import each_result
from arrayflow.stores.readonly import ReadOnlyStore
from arrayflow.stores.urls import StorageOptions, open_store

Reference = bytes | tuple[str, int, int | None]
"""The bytes themselves, or else a file's URL, an offset, and a length unless it is the whole file."""


class ReferenceStore(ReadOnlyStore):
    """A chunk's version is made from its range and the version of its file, so a check reads no data."""

    def __init__(self, source: Store | Mapping[str, Any], options_for: Callable[[str], StorageOptions | None]) -> None:
        """`source` is a JSON file, a folder of Parquet files, or what such a JSON file holds."""
        super().__init__(source.url if isinstance(source, Store) else f"references://{_digest(dict(source))}")
        self._table, self._options_for = _Table(source), options_for
        self.variant = source.head("").version if isinstance(source, Store) else ""

    def get(self, key: str, span: slice | None = None) -> Entry:
        reference = self._table.find(self._name(key))
        if not isinstance(reference, tuple):
            return self._entry(reference)._replace(data=(reference or b"")[span or slice(None)])
        url, offset, length = reference
        if length is None:
            return self._entry(reference, self._file(url).get("", span))
        start, stop, _ = (span or slice(None)).indices(length)
        return self._entry(reference, self._file(url).get("", slice(offset + start, offset + stop)))

    def head(self, key: str) -> Entry:
        reference = self._table.find(self._name(key))
        return self._entry(reference, self._file(reference[0]).head("") if isinstance(reference, tuple) else NOTHING)

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        found = {key: self._table.find(self._name(key)) for key in keys}
        urls = list({each[0] for each in found.values() if isinstance(each, tuple)})
        heads = dict(
            zip(urls, each_result(lambda url: self._file(url).head(""), urls, self.read_concurrency), strict=True)
        )
        return {
            key: self._entry(each, heads[each[0]] if isinstance(each, tuple) else NOTHING).version
            for key, each in found.items()
        }

    def names(self, folder: str = "") -> list[str]:
        return self._table.names(self._name(folder))

    def _file(self, url: str) -> Store:
        """The files of one folder share a connection."""
        folder, _, name = url.rpartition("/")
        if "://" not in folder or "?" in url or "%" in url:
            return open_store(url, options=self._options_for(url))
        if folder not in self._table.folders:
            self._table.folders[folder] = open_store(folder, options=self._options_for(url))
        return self._table.folders[folder].child(name)

    def _entry(self, reference: Reference | None, file: Entry = NOTHING) -> Entry:
        if not isinstance(reference, tuple):
            return NOTHING if reference is None else Entry(xxhash.xxh3_128_hexdigest(reference), len(reference))
        url, offset, length = reference
        if file.version == ABSENT or file.size < offset + (length or 0):
            problem = "does not exist" if file.version == ABSENT else "is shorter than they say"
            raise StoreError(
                f"the references {self._root} lead to {self._file(url).url}, which {problem}; make them again"
            )
        return Entry(_digest([reference, file.version]), file.size if length is None else length, None, file.data)


class _Table:
    """The references, parsed by fsspec. Each process reads them from their file, so a pickle stays small."""

    def __init__(self, source: Store | Mapping[str, Any]) -> None:
        self._source, self.folders = source, dict[str, Store]()

    def find(self, key: str) -> Reference | None:
        try:
            found = self._system.references[key]
        except (KeyError, FileNotFoundError):
            return None
        if isinstance(found, list | tuple):
            return (found[0], int(found[1]), int(found[2])) if found[1:] else (found[0], 0, None)
        found = json.dumps(found) if isinstance(found, dict) else found
        data: bytes = found.encode() if isinstance(found, str) else found
        return base64.b64decode(data[7:]) if data.startswith(b"base64:") else data

    def names(self, folder: str) -> list[str]:
        try:
            return sorted({each.rpartition("/")[2] for each in self._system.ls(folder, detail=False) if each != folder})
        except FileNotFoundError:
            return []

    @cached_property
    def _system(self) -> Any:
        from fsspec.implementations.reference import LazyReferenceMapper, ReferenceFileSystem

        source = self._source
        try:
            if isinstance(source, Store) and not (entry := source.get("")).version:
                require("pyarrow", "tables", "A folder of references")
                system = ReferenceFileSystem({}, fs={}, skip_instance_cache=True)
                system.references = LazyReferenceMapper("", _Folder(source), engine="pyarrow")
                return system
            document = json.loads(entry.data) if isinstance(source, Store) else dict(source)
            # With `fs`, it makes no clients of its own for the files.
            system = ReferenceFileSystem(document, fs={}, skip_instance_cache=True)
            if not {".zgroup", ".zarray", "zarr.json"} & system.references.keys():
                raise ValueError("no .zgroup")
        except (ValueError, TypeError, AttributeError, AssertionError) as error:
            name = source.url if isinstance(source, Store) else "this dict"
            raise ConfigError(f"{name} holds no kerchunk references ({error}); check the source") from None
        return system

    def __reduce__(self) -> tuple[object, ...]:
        return _Table, (self._source,)


class _Folder:
    """The little of a file system that fsspec's reader of Parquet references uses."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def unstrip_protocol(self, path: str) -> str:
        return path

    def cat_file(self, path: str) -> bytes:
        if not (entry := self._store.get(path.lstrip("/"))).version:
            raise FileNotFoundError(path)
        return entry.data


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(value).encode())
