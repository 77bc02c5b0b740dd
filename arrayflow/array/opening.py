"""`af.open`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

from arrayflow.array.attributes import writable
from arrayflow.array.files import FileVolume
from arrayflow.array.handle import Array
from arrayflow.array.specs import checked_dims
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.array.volume import Volume
from arrayflow.errors import (
    ConfigError,
    CorruptDataError,
    NoBucketError,
    NotFoundError,
    StoreError,
    TransientError,
    suggest,
)
from arrayflow.formats import ome
from arrayflow.formats.files import OPENERS, SUFFIXES
from arrayflow.formats.nodes import Node, read_node
from arrayflow.formats.spec import WRITABLE_FORMATS
from arrayflow.geometry.axes import is_whole
from arrayflow.stores import Location, Store, open_store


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
        storage_options: keywords for the fsspec file system of a remote URL, such as its credentials.
    """
    for name, value, choices in (
        ("mode", mode, ("r", "r+")),
        ("missing", missing, ("fill", "error")),
        ("format", format or "zarr3", (*WRITABLE_FORMATS, *OPENERS)),
    ):
        if value not in choices:
            raise ConfigError(f"{name}={value!r} is not known to af.open; choose from {', '.join(choices)}")
    store = open_store(url, durable=durable, options=storage_options)
    if mode == "r+":
        store.check_writable()
    # A server may refuse a request for what is not there, so the likelier kind is asked for first.
    likely_file = format in OPENERS or store.name.lower().endswith(SUFFIXES)
    node = None if likely_file and store.head("").version else read_node(store, format)
    volume: Volume
    if node is not None:
        volume = _open_stored(store, node, level, mode == "r+", missing == "error")
    elif store.head("").version:
        _single_level(store, level)
        volume = FileVolume(store, format)
    else:
        raise _not_found(store, format)
    if mode == "r+":
        writable(volume)
    if dims is not None:
        frame = replace(volume.spec.frame, dims=checked_dims(dims, len(volume.spec.shape)))
        volume.spec = replace(volume.spec, frame=frame)
    return Array(View.of(volume))


@contextmanager
def if_readable() -> Iterator[None]:
    """For a look around an array, which is whole without it. An outage must not change what is seen, though."""
    try:
        yield
    except (TransientError, NoBucketError):
        raise
    except (CorruptDataError, StoreError):
        pass


def levels_around(store: Store, format: str) -> tuple[Store, list[ome.Level], int] | None:
    """The multiscale image that the array in `store` belongs to: its group, its levels, and which one this is."""
    group = store.parent()
    node = read_node(group, format) if group else None
    if group is None or node is None or not node.is_group:
        return None
    levels = ome.read_levels(node.attributes, group.url)
    paths = [level.path for level in levels]
    return (group, levels, paths.index(store.name)) if store.name in paths else None


def _open_stored(store: Store, node: Node, level: int | None, write: bool, strict: bool) -> StoredVolume:
    chosen: ome.Level | None = None
    if node.is_group:
        chosen = _choose_level(store, node, 0 if level is None else level)
        store = store.child(chosen.path)
        if (inner := read_node(store, node.format)) is None:
            raise _not_found(store, node.format)
        node = inner
    else:
        _single_level(store, level)
        with if_readable():
            if image := levels_around(store, node.format):
                chosen = image[1][image[2]]
    layout = node.layout(store.url)
    spec = chosen.place(layout.spec) if chosen else None
    return StoredVolume(store, layout, writable=write, strict=strict, spec=spec)


def _not_found(store: Store, format: str | None) -> NotFoundError:
    with if_readable():
        if not store.names():
            parent = store.parent()
            nearest = suggest(store.name, parent.names()[:1000]) if parent else ""
            advice = nearest if nearest.startswith("did") else "check the path"
            return NotFoundError(f"{store.url} does not exist; {advice}")
    return NotFoundError(
        f"{store.url} holds no {format or 'Zarr'} metadata; check the path, and give an array's folder"
    )


def _choose_level(store: Store, node: Node, level: int) -> ome.Level:
    levels = ome.read_levels(node.attributes, store.url)
    if not levels:
        members = "its members cannot be listed"
        with if_readable():
            names = [name for name in store.names() if not name.startswith(".") and name != "zarr.json"]
            members = ", ".join(names[:20]) or "it has none"
        raise NotFoundError(f"{store.url} is a group, not an array; add a member's name to the path: {members}")
    if not is_whole(level) or not -len(levels) <= level < len(levels):
        raise NotFoundError(f"{store.url} has no level {level!r}; choose from 0 to {len(levels) - 1}")
    return levels[level]


def _single_level(store: Store, level: int | None) -> None:
    if level not in (None, 0):
        raise NotFoundError(f"{store.url} is one array and has no level {level!r}; open the image's group")
