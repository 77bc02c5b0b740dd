"""Creates and erases stored arrays, and the groups around them."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from arrayflow.array.levels import if_readable
from arrayflow.array.specs import checked_dtype
from arrayflow.errors import ConfigError, ConflictError, ExistsError
from arrayflow.formats.documents import Document, dump_document
from arrayflow.formats.files import SUFFIXES
from arrayflow.formats.nodes import METADATA_KEYS, Node, new_group, read_node
from arrayflow.formats.spec import ZARR_FORMATS, Spec
from arrayflow.geometry import Frame, Index
from arrayflow.geometry.axes import is_sequence, whole_numbers
from arrayflow.stores import ABSENT, Store
from arrayflow.stores.local import LocalStore


def erase(store: Store) -> None:
    """Delete an array or an image.

    The metadata goes first. Otherwise a kill could leave an array whose deleted chunks read as fill.
    """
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


def with_place_format(store: Store, options: Mapping[str, Any], inherited: str) -> Mapping[str, Any]:
    """The options, with the format of the group around `store` or of its name, unless they give one."""
    if options.get("format"):
        return options
    if store.name.lower().endswith(SUFFIXES):
        raise ConfigError(
            f"{store.url} is named like a file that arrayflow only reads; give a folder, such as out.zarr"
        )
    folders, around = _enclosing(store)
    for name in (store.name.lower(), *(folder.name for folder in folders)) if around is None else ():
        if name.endswith(".zarr"):
            return options if inherited in ZARR_FORMATS else {**options, "format": "zarr3"}
        if name.endswith(".n5") or (name.endswith(".precomputed") and name == store.name.lower()):
            return {**options, "format": name.rpartition(".")[2]}
    return {**options, "format": around.format} if around else options


def missing_groups(store: Store, format: str) -> list[Store]:
    """The groups to create above a new array: those inside another group or a folder named *.zarr, or an N5 root."""
    folders, around = _enclosing(store)
    _check_outside(store, folders)
    if around is None and format not in ZARR_FORMATS:
        return [folder for folder in folders if folder.name.endswith(".n5")][:1]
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
    """Create an array's or group's documents, and the groups above it."""
    create_groups(store, format)
    put_documents(store, documents)


def create_groups(store: Store, format: str) -> None:
    for group in missing_groups(store, format):
        for key, document in encoded_group(format).items():
            with suppress(ConflictError):
                group.put(key, document, expect=ABSENT)


def put_documents(store: Store, documents: Mapping[str, bytes]) -> None:
    """Create the metadata documents in order. Of two racing writers, the one that creates the last document wins."""
    for number, (key, document) in enumerate(documents.items(), 1):
        try:
            store.put(key, document, expect=ABSENT)
        except ConflictError:
            if number == len(documents) or store.get(key).data != document:
                raise ExistsError(f"another writer has just created {store.url}; open it with mode='r+'") from None


def encoded_group(format: str) -> dict[str, bytes]:
    documents: dict[str, Document] = new_group(format)
    return {key: dump_document(document) for key, document in documents.items()}


def _check_outside(store: Store, folders: list[Store]) -> None:
    """Refuse a place among the chunks of an N5 dataset or a precomputed volume, whose folders are named by numbers."""
    for inner, folder in itertools.pairwise([store, *folders]):
        node = None
        with if_readable():
            if inner is store or re.fullmatch(r"[0-9._]+", inner.name):
                node = read_node(folder, "n5", "precomputed")
        if node and node.format == "n5" and not node.is_group:
            raise ConfigError(f"{store.url} is inside the array {folder.url}; choose a place outside it")
        keys = [scale.get("key") for scale in node.document["scales"]] if node and node.format == "precomputed" else []
        if keys and (inner.name in keys or re.fullmatch(r"[0-9._]+", inner.name)):
            raise ConfigError(
                f"{store.url} is the place of a scale of {folder.url}; add scales with pyramid, or write to one as "
                "af.open(url, 'r+', level=...) gives it"
            )


def _enclosing(store: Store) -> tuple[list[Store], Node | None]:
    """The folders above `store`, nearest first, up to the first one that is a Zarr array or group."""
    folders = []
    folder = store.parent()
    while folder is not None:
        folders.append(folder)
        with if_readable():  # A group that we may not read is not one that the new array should join.
            if node := read_node(folder, *ZARR_FORMATS):
                return folders, node
        folder = folder.parent()
    return folders, None


def blank_spec(shape: Any, dtype: Any) -> Spec:
    """The spec to start from for an array that inherits from no other."""
    shape = checked_shape(shape)
    return Spec.plain("new", shape, checked_dtype(dtype), shape, Frame.plain(len(shape)))


def checked_shape(shape: Any) -> Index:
    return whole_numbers("shape", shape if is_sequence(shape) else (shape,), 0)
