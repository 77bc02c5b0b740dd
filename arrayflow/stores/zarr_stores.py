"""A store of zarr-python's, such as an Icechunk session's, as one of ours."""

from __future__ import annotations

import pickle
from typing import Any

import xxhash
import zarr.storage
from zarr.abc.store import RangeByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

from arrayflow.errors import StoreError
from arrayflow.stores.base import NOTHING, Entry, Store
from arrayflow.stores.readonly import ReadOnlyStore
from arrayflow.stores.urls import open_store

_BY_URL = {"file", "gs", "s3", "http"}


def adapted(store: Any) -> Store:
    """Our own store for the same place if there is one, since that has versions which cost no read."""
    if type(store) is zarr.storage.LocalStore:
        return open_store(store.root)
    if type(store) is zarr.storage.FsspecStore:
        system = getattr(store.fs, "sync_fs", store.fs)
        if _BY_URL & set([system.protocol] if isinstance(system.protocol, str) else system.protocol):
            url = system.unstrip_protocol(store.path)
            options = {name: value for name, value in system.storage_options.items() if name != "asynchronous"}
            return open_store(store.path) if url.startswith("file:") else open_store(url, options=options)
    return ZarrStore(store)


class ZarrStore(ReadOnlyStore):
    """zarr's interface has no versions, so an object's is its checksum. In an Icechunk snapshot nothing can change."""

    def __init__(self, store: Any) -> None:
        session: Any = getattr(store, "session", None)
        self._store, self._snapshot = store, session.snapshot_id if getattr(session, "read_only", False) else ""
        super().__init__(f"icechunk://{self._snapshot}" if self._snapshot else f"zarr://{_name_of(store)}")

    def get(self, key: str, span: slice | None = None) -> Entry:
        if self._snapshot and span:
            size = (found := self.head(key)).size
            start, stop, _ = span.indices(size)
            return (
                found._replace(data=self._bytes(key, RangeByteRequest(start, stop)) or b"") if start < stop else found
            )
        if (data := self._bytes(key)) is None:
            return NOTHING
        return Entry(self._snapshot or xxhash.xxh3_128_hexdigest(data), len(data), None, data[span or slice(None)])

    def head(self, key: str) -> Entry:
        if not self._snapshot:
            return self.get(key)._replace(data=b"")
        if not self._is_key(key) or not self._done(key, self._store.exists(self._name(key))):
            return NOTHING
        return Entry(self._snapshot, self._done(key, self._store.getsize(self._name(key))))

    def names(self, folder: str = "") -> list[str]:
        async def listed() -> list[str]:
            return sorted({name async for name in self._store.list_dir(self._name(folder))})

        found: list[str] = self._done(folder, listed())
        return found

    def _bytes(self, key: str, span: RangeByteRequest | None = None) -> bytes | None:
        if not self._is_key(key):
            return None
        found = self._done(key, self._store.get(self._name(key), default_buffer_prototype(), span))
        return None if found is None else bytes(found.to_bytes())

    def _is_key(self, key: str) -> bool:
        """Icechunk raises an error for a key that Zarr 3 does not have."""
        parts = self._name(key).split("/")
        return bool(parts[-1]) and (not hasattr(self._store, "session") or parts[-1] == "zarr.json" or _is_chunk(parts))

    def _done(self, key: str, request: Any) -> Any:
        try:
            return sync(request)
        except Exception as error:
            raise StoreError(f"cannot read {self.locate(key)}: {type(error).__name__}: {error}") from error


def _is_chunk(parts: list[str]) -> bool:
    return "c" in parts and all(part.isdigit() for part in parts[len(parts) - parts[::-1].index("c") :])


def _name_of(store: Any) -> str:
    """The same in every process for a store that says where its data is, and else only for this object."""
    if isinstance(store, zarr.storage.ObjectStore | zarr.storage.ZipStore):
        place = store.store if isinstance(store, zarr.storage.ObjectStore) else store.path.resolve()
        return f"{type(store).__name__}-{xxhash.xxh3_64_hexdigest(pickle.dumps(place))}"
    return f"{type(store).__name__}-{id(store):x}"
