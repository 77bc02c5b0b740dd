"""The levels of multiscale images: OME-Zarr, N5 and precomputed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from arrayflow.errors import CorruptDataError, GroupError, NoBucketError, NotFoundError, StoreError, TransientError
from arrayflow.formats import ome
from arrayflow.formats.layout import Layout, parsing
from arrayflow.formats.n5 import coordinates
from arrayflow.formats.nodes import Node, read_node
from arrayflow.formats.spec import ZARR_FORMATS, Spec
from arrayflow.stores import Store

MOST_LEVELS = 32


class Opened(NamedTuple):
    store: Store
    layout: Layout
    spec: Spec  # with the coordinates that its group gives it


@contextmanager
def if_readable() -> Iterator[None]:
    """For a look around an array, which is whole without it. An outage must not change what is seen, though."""
    try:
        yield
    except (TransientError, NoBucketError):
        raise
    except (CorruptDataError, StoreError):
        pass


def level_paths(group: Store, node: Node) -> list[str]:
    """Finest first; none if the group is no image."""
    if node.format in ZARR_FORMATS:
        return [level.path for level in ome.read_levels(node.attributes, group.url)]
    with parsing(group.locate("info" if node.format == "precomputed" else "attributes.json")):
        if node.format == "precomputed":
            return [_inside(scale["key"]) for scale in node.document["scales"]]
        paths = [_inside(path) for path in itertools.islice(coordinates.level_paths(node.document), MOST_LEVELS)]
    return list(itertools.takewhile(lambda path: group.head(f"{path}/attributes.json").version, paths))


def open_level(group: Store, node: Node, path: str) -> Opened:
    store = group.child(path)
    own = replace(node, is_group=False, path=path) if node.format == "precomputed" else read_node(store, node.format)
    if own is not None and own.is_group:
        raise GroupError(f"the level {store.url} is a dataset, not an array; add a variable's name to it", store, None)
    if own is None:
        raise NotFoundError(f"{group.url} lists the level {path!r}, but has no array there; restore it")
    return _placed(store, own, node, path)


def open_alone(store: Store, node: Node) -> Opened:
    """An array that is opened by its own path, which may be a level all the same."""
    around = None
    with if_readable():
        parent = store.parent()
        around = read_node(parent, node.format) if parent else None
        if around and around.format in ZARR_FORMATS and store.name not in level_paths(store, around):
            around = None
    return _placed(store, node, around if around and around.is_group else None, store.name)


def _placed(store: Store, node: Node, group: Node | None, path: str) -> Opened:
    layout = node.layout(store.url)
    spec = layout.spec
    if group and node.format == "n5":
        with parsing(store.url):
            spec = replace(spec, frame=coordinates.placement(node.document, group.document, path).frame)
    elif group and node.format in ZARR_FORMATS:
        spec = next(level for level in ome.read_levels(group.attributes, store.url) if level.path == path).place(spec)
    return Opened(store, layout, spec)


def _inside(path: str) -> str:
    if {"", ".", ".."} & set(path.replace("\\", "/").split("/")) or "\0" in path:
        raise ValueError(f"the path {path!r} of a level is not inside its folder")
    return path
