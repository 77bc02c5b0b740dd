"""The levels of multiscale images: OME-Zarr, N5 and precomputed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from arrayflow.array.stored import StoredVolume
from arrayflow.errors import CorruptDataError, GroupError, NoBucketError, NotFoundError, StoreError, TransientError
from arrayflow.formats import ome, positions
from arrayflow.formats.conventions import FILL, are_categories
from arrayflow.formats.documents import Document
from arrayflow.formats.layout import Layout, parsing
from arrayflow.formats.n5 import coordinates
from arrayflow.formats.nodes import Node, read_node
from arrayflow.formats.spec import ZARR_FORMATS, Spec
from arrayflow.formats.zarr import fills
from arrayflow.geometry import Frame
from arrayflow.stores import Store

MOST_LEVELS = 32


class Opened(NamedTuple):
    store: Store
    layout: Layout
    spec: Spec  # with the coordinates that its group gives it
    attributes: Document  # the attributes that the array inherits from its group

    def volume(self, *, writable: bool = False, strict: bool = False) -> StoredVolume:
        volume = StoredVolume(self.store, self.layout, writable=writable, strict=strict, spec=self.spec)
        volume.attributes = self.attributes
        return volume


@contextmanager
def if_readable() -> Iterator[None]:
    """Ignore damaged or forbidden metadata while looking around an array, which is usable without it.

    An outage still raises, since it must not change how the array is read.
    """
    try:
        yield
    except (TransientError, NoBucketError):
        raise
    except (CorruptDataError, StoreError):
        pass


def level_paths(group: Store, node: Node) -> list[str]:
    """The paths of a group's levels, finest first. The list is empty if the group is not a multiscale image."""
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
    return _placed(store, own, group, node, path)


def open_alone(store: Store, node: Node) -> Opened:
    """Open an array by its own path. If it is a level of an image, it still gets its coordinates from the group."""
    parent, around = store.parent(), None
    with if_readable():
        group = read_node(parent, node.format) if parent else None
        if group and group.format in ZARR_FORMATS:
            ome.read_levels(group.attributes, store.url)  # If the group does not parse, the array opens without it.
        around = group if group and group.is_group else None
    return _placed(store, node, parent, around, store.name)


def _placed(store: Store, node: Node, folder: Store | None, group: Node | None, path: str) -> Opened:
    layout, inherited = node.layout(store.url), Document()
    spec = layout.spec
    if group and node.format == "n5":
        with parsing(store.url):
            spec = replace(spec, frame=coordinates.placement(node.document, group.document, path).frame)
    elif group and folder and node.format in ZARR_FORMATS:
        levels = ome.read_levels(group.attributes, folder.url)
        if level := next((level for level in levels if level.path == path), None):
            holder, spec = ome.holder_of(group.attributes), level.place(spec)
            inherited = {name: holder[name] for name in ome.OF_IMAGE if name in holder}
            if spec.kind != "labels" and (ome.OF_LABELS in holder or _is_listed_as_labels(folder)):
                spec = replace(spec, kind="labels", is_revised=True)
        else:  # It may be a variable of xarray's, or of GeoZarr.
            inherited = positions.placing(group.attributes | node.attributes)
            if FILL in (own := fills.from_zarr(spec, node.attributes)) and FILL not in node.attributes:
                inherited[FILL] = own[FILL].item()
    is_unplaced = spec.frame == replace(Frame.plain(len(spec.shape)), dims=spec.frame.dims) and not any(spec.origin)
    if is_unplaced and (frame := positions.on_grid(spec.frame, inherited | node.attributes)) != spec.frame:
        spec = replace(spec, frame=frame, is_revised=True)
    is_flags = spec.kind == "labels" and are_categories(node.attributes)
    return Opened(store, layout, replace(spec, is_revised=True) if is_flags else spec, inherited)


def label_names(image: Store, *formats: str) -> list[Any]:
    """The label images that an OME-Zarr image lists in its group `labels`."""
    with if_readable():
        node = read_node(image.child(ome.LABELS), *formats or ZARR_FORMATS)
        return list(ome.holder_of(node.attributes).get(ome.LABELS) or ()) if node else []
    return []


def _is_listed_as_labels(image: Store) -> bool:
    """Whether the image's parent lists it as labels. The field that says so in the image itself is optional."""
    folder = image.parent()
    owner = folder.parent() if folder and folder.name == ome.LABELS else None
    return bool(owner and image.name in label_names(owner))


def _inside(path: str) -> str:
    if {"", ".", ".."} & set(path.replace("\\", "/").split("/")) or "\0" in path:
        raise ValueError(f"the path {path!r} of a level is not inside its folder")
    return path
