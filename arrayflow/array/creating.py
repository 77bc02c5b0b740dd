"""`af.create`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

from arrayflow.array.attributes import checked_attributes
from arrayflow.array.handle import Array, view_of
from arrayflow.array.opening import if_readable, open
from arrayflow.array.specs import SpecOptions, check_keywords, checked_dtype, derive_spec
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, ConflictError, ExistsError
from arrayflow.formats.documents import Document, dump_document
from arrayflow.formats.nodes import METADATA_KEYS, Node, new_array, new_group, read_node
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame
from arrayflow.geometry.axes import is_sequence, whole_numbers
from arrayflow.stores import ABSENT, Location, Store, open_store
from arrayflow.stores.local import LocalStore
from arrayflow.stores.urls import shared_options


def create(
    url: Location,
    shape: int | Sequence[int] | None = None,
    *,
    like: Array | Location | None = None,
    attrs: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **options: Unpack[SpecOptions],
) -> Array:
    """Create an array that holds only its fill value, and open it for writing.

    Args:
        like: an array whose shape, dtype, storage and coordinates are the defaults.
        overwrite: whether to delete whatever is at `url`.
        durable: whether a write is synced to disk before it returns.
        options: dtype, chunks, shards, format, compression, fill_value, dims, origin, voxel_size, units,
            translation and kind.
    """
    known = [*SpecOptions.__annotations__, "shape", "like", "attrs", "overwrite", "durable", "storage_options"]
    check_keywords("af.create", options, known)
    store = open_store(url, durable=durable, options=storage_options)
    store.check_writable()
    if like is not None and not isinstance(like, Array):
        like = open(like, storage_options=shared_options(storage_options, url, like)(like))
    spec = derive_spec(_model(shape, like, options.get("dtype")), with_group_format(store, options))
    layout, documents = new_array(spec, checked_attributes(attrs or {}), store.url)
    encoded = {key: dump_document(document) for key, document in documents.items()}
    missing_groups(store, spec.format)
    if is_occupied(store):
        if not overwrite:
            raise ExistsError(f"{store.url} already exists; open it with mode='r+', or pass overwrite=True")
        erase(store)
    write_metadata(store, spec.format, encoded)
    return Array(View.of(StoredVolume(store, layout, writable=True)))


def erase(store: Store) -> None:
    """Delete an array or an image. Metadata goes first, or a kill would leave an array whose holes read as fill."""
    store.check_removable()
    names = store.names()
    is_group = False
    with if_readable():
        is_group = bool(names and (node := read_node(store)) and node.is_group)
    for folder in (store, *(map(store.child, names) if is_group else ())):
        # What lies behind a link is not ours to delete.
        if not (isinstance(folder, LocalStore) and os.path.islink(folder.url)):
            for key in METADATA_KEYS:
                folder.clear(key)
    store.clear()


def is_occupied(store: Store) -> bool:
    """Whether there is a file at the store's path, or a folder with anything in it."""
    return bool(store.names()) or is_file(store)


def is_file(store: Store) -> bool:
    return bool(store.head("").version)


def with_group_format(store: Store, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The options, with the format of the group around `store` unless they name one."""
    around = _enclosing(store)[1]
    return {**options, "format": around.format} if around and not options.get("format") else options


def missing_groups(store: Store, format: str) -> list[Store]:
    """The groups to create above a new array: those inside another group or a folder named *.zarr."""
    folders, around = _enclosing(store)
    if around is None:
        roots = [i for i, folder in enumerate(folders) if folder.name.endswith(".zarr")]
        return folders[roots[0] :: -1] if roots else []
    holder = folders.pop()
    if not around.is_group:
        raise ConfigError(f"{store.url} is inside the array {holder.url}; choose a place outside it")
    if around.format != format:
        raise ConfigError(f"{holder.url} is a {around.format} group; pass format={around.format!r}, or go outside it")
    return folders[::-1]


def write_metadata(store: Store, format: str, documents: Mapping[str, bytes]) -> None:
    """Create an array's or group's documents, and the groups above it. The last document decides a race."""
    for group in missing_groups(store, format):
        for key, document in encoded_group(format).items():
            with suppress(ConflictError):
                group.put(key, document, expect=ABSENT)
    for number, (key, document) in enumerate(documents.items(), 1):
        try:
            store.put(key, document, expect=ABSENT)
        except ConflictError:
            if number == len(documents) or store.get(key).data != document:
                raise ExistsError(f"another writer has just created {store.url}; open it with mode='r+'") from None


def encoded_group(format: str) -> dict[str, bytes]:
    documents: dict[str, Document] = new_group(format)
    return {key: dump_document(document) for key, document in documents.items()}


def _enclosing(store: Store) -> tuple[list[Store], Node | None]:
    """The folders above `store`, nearest first, up to the first one that is a Zarr array or group."""
    folders = []
    folder = store.parent()
    while folder is not None:
        folders.append(folder)
        with if_readable():  # What we may not read is not ours to join.
            if node := read_node(folder):
                return folders, node
        folder = folder.parent()
    return folders, None


def _model(shape: Any, like: Array | None, dtype: Any) -> Spec:
    if shape is not None:
        shape = whole_numbers("shape", shape if is_sequence(shape) else (shape,), 0)
    if like is None:
        if shape is None or dtype is None:
            raise ConfigError("af.create needs shape= and dtype=, or like= an array to take them from")
        return Spec.plain("new", shape, checked_dtype(dtype), shape, Frame.plain(len(shape)))
    model = view_of(like).spec
    if shape is not None and len(shape) != len(model.shape):
        raise ConfigError(f"shape={shape} and like= of shape {model.shape} must have the same number of axes")
    return model if shape is None else replace(model, shape=shape)
