"""`af.open`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from arrayflow.array.attributes import writable
from arrayflow.array.files import FileVolume
from arrayflow.array.handle import Array
from arrayflow.array.specs import checked_dims
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.array.volume import Volume
from arrayflow.errors import ConfigError, CorruptDataError, NotFoundError, StoreError, suggest
from arrayflow.formats import ome
from arrayflow.formats.files import OPENERS
from arrayflow.formats.nodes import Node, read_node
from arrayflow.formats.spec import WRITABLE_FORMATS
from arrayflow.geometry.axes import is_whole
from arrayflow.stores import Location, Store, open_store
from arrayflow.stores.local import LocalStore


def open(
    url: Location,
    mode: Literal["r", "r+"] = "r",
    *,
    format: str | None = None,
    level: int | None = None,
    dims: Sequence[str] | None = None,
    missing: Literal["fill", "error"] = "fill",
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Array:
    """Open a Zarr array, a level of an OME-Zarr image, a TIFF stack or a .npy file. Only metadata is read.

    Args:
        mode: "r+" to write.
        format: "zarr3", "zarr2", "tiff" or "npy". By default it is detected.
        level: the level of a multiscale image; 0 by default.
        dims: names for the axes, in place of the stored ones.
        missing: whether an absent chunk reads as the fill value or is an error.
        durable: whether a write is synced to disk before it returns.
    """
    for name, value, choices in (
        ("mode", mode, ("r", "r+")),
        ("missing", missing, ("fill", "error")),
        ("format", format or "zarr3", (*WRITABLE_FORMATS, *OPENERS)),
    ):
        if value not in choices:
            raise ConfigError(f"{name}={value!r} is not known to af.open; choose from {', '.join(choices)}")
    store = open_store(url, durable=durable, options=storage_options)
    volume: Volume
    if isinstance(store, LocalStore) and os.path.isfile(store.url):
        _single_level(store, level)
        volume = FileVolume(store, format)
    else:
        volume = _open_stored(store, format, level, mode == "r+", missing == "error")
    if mode == "r+":
        writable(volume)
    if dims is not None:
        frame = replace(volume.spec.frame, dims=checked_dims(dims, len(volume.spec.shape)))
        volume.spec = replace(volume.spec, frame=frame)
    return Array(View.of(volume))


def levels_around(store: Store, format: str) -> tuple[Store, list[ome.Level], int] | None:
    """The multiscale image that the array in `store` belongs to: its group, its levels, and which one this is."""
    group = store.parent()
    node = read_node(group, format) if group else None
    if group is None or node is None or not node.is_group:
        return None
    levels = ome.read_levels(node.attributes, group.url)
    paths = [level.path for level in levels]
    return (group, levels, paths.index(store.name)) if store.name in paths else None


def _open_stored(store: Store, format: str | None, level: int | None, write: bool, strict: bool) -> StoredVolume:
    node = _existing(store, format)
    chosen: ome.Level | None
    if node.is_group:
        chosen = _choose_level(store, node, 0 if level is None else level)
        store = store.child(chosen.path)
        node = _existing(store, node.format)
    else:
        _single_level(store, level)
        try:
            image = levels_around(store, node.format)
        except (CorruptDataError, StoreError):
            image = None  # The array is whole without the folder around it.
        chosen = image[1][image[2]] if image else None
    layout = node.layout(store.url)
    spec = chosen.place(layout.spec) if chosen else None
    return StoredVolume(store, layout, writable=write, strict=strict, spec=spec)


def _existing(store: Store, format: str | None) -> Node:
    node = read_node(store, format)
    if node is not None:
        return node
    if store.names():
        raise NotFoundError(f"{store.url} holds no {format or 'Zarr'} metadata; give the folder of an array")
    parent = store.parent()
    nearest = suggest(store.name, parent.names()[:1000]) if parent else ""
    raise NotFoundError(f"{store.url} does not exist; {nearest if nearest.startswith('did') else 'check the path'}")


def _choose_level(store: Store, node: Node, level: int) -> ome.Level:
    levels = ome.read_levels(node.attributes, store.url)
    if not levels:
        members = [name for name in store.names() if not name.startswith(".") and name != "zarr.json"]
        raise NotFoundError(
            f"{store.url} is a group, not an array; add a member's name to the path: "
            f"{', '.join(members[:20]) or 'it has none'}"
        )
    if not is_whole(level) or not -len(levels) <= level < len(levels):
        raise NotFoundError(f"{store.url} has no level {level!r}; choose from 0 to {len(levels) - 1}")
    return levels[level]


def _single_level(store: Store, level: int | None) -> None:
    if level not in (None, 0):
        raise NotFoundError(f"{store.url} is one array and has no level {level!r}; open the image's group")
