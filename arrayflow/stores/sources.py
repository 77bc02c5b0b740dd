"""The store of a source, which may also be an object of zarr-python, Icechunk or kerchunk."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

from arrayflow.stores.base import Store
from arrayflow.stores.urls import StorageOptions, open_store, shared_options

_THEIRS = {"zarr": ("Array", "Group"), "zarr.abc.store": ("Store",), "icechunk": ("Session",)}
_METADATA = ("zarr.json", "attributes.json")


def is_stored(value: object) -> bool:
    """Whether `source_store` takes it."""
    theirs = [
        getattr(sys.modules[module], name) for module in _THEIRS if module in sys.modules for name in _THEIRS[module]
    ]
    return isinstance(value, (str, os.PathLike, *theirs)) or _are_references(value)


def source_store(value: Any, *, durable: bool = True, options: StorageOptions | None = None) -> Store:
    if isinstance(value, Store):
        return value
    if isinstance(value, str | os.PathLike) or not is_stored(value):
        name = str(value).partition("?")[0].rstrip("/").lower()
        if not name.endswith((".json", ".parq", ".parquet")):
            return open_store(value, durable=durable, options=options)
        store = open_store(value, durable=durable, options=_options_for(options, value, value))
        is_index = store.head("").version if name.endswith(".json") else store.head(".zmetadata").version
        return _references(store, options, value) if is_index and store.name not in _METADATA else store
    if _are_references(value):
        return _references(value, options, None)
    from arrayflow.stores.zarr_stores import adapted

    if hasattr(value, "store_path"):
        return adapted(value.store).child(value.path) if value.path else adapted(value.store)
    return adapted(value.store if hasattr(value, "snapshot_id") else value)


def _are_references(value: object) -> bool:
    return isinstance(value, dict) and bool({"refs", ".zgroup"} & value.keys())


def _references(source: Store | Mapping[str, Any], options: StorageOptions | None, url: object) -> Store:
    from arrayflow.stores.references import ReferenceStore

    return ReferenceStore(source, functools.partial(_options_for, options, url))


def _options_for(options: StorageOptions | None, index: object, url: object) -> StorageOptions | None:
    """Options that are not keyed by scheme are for the references if those are remote, or else for the files."""
    return shared_options(options, index, url)(url)
