"""The group around a pyramid's levels: an OME-Zarr image, an N5 group or a precomputed volume."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from arrayflow.array.attributes import edit_attributes
from arrayflow.array.commit import edit_document
from arrayflow.array.consolidation import refresh
from arrayflow.array.creating import encoded_group, erase, write_metadata
from arrayflow.array.fitting import Arrangement, arrangement
from arrayflow.array.levels import level_paths
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, ExistsError
from arrayflow.formats import ome
from arrayflow.formats.attributes import attributes_key
from arrayflow.formats.documents import Document
from arrayflow.formats.layout import MARK, parsing
from arrayflow.formats.n5 import coordinates
from arrayflow.formats.nodes import read_node
from arrayflow.formats.precomputed import rules
from arrayflow.formats.precomputed.new_metadata import drop_scale
from arrayflow.formats.spec import ZARR_FORMATS, Spec
from arrayflow.geometry.axes import real_numbers
from arrayflow.runtime.target import Target
from arrayflow.stores import Store


@dataclass(frozen=True, slots=True)
class Image:
    store: Store
    paths: tuple[str, ...]
    specs: tuple[Spec, ...]  # with the axes of the source
    axes: Arrangement
    method: str
    base: Target | None  # level 0, unless that is the source
    carried: Mapping[str, Any]  # the source's channels, and the colours of its labels

    def check(self) -> bool:
        """Refuse a folder that holds other data. With `overwrite`, return whether it has to be cleared."""
        return self.base is not None and self.base.check()

    def prepare(self) -> None:
        if self.base and self.check():
            erase(self.base.folder)
        if (documents := encoded_group(self.specs[0].format)) and read_node(self.store) is None:
            with suppress(ExistsError):
                write_metadata(self.store, self.specs[0].format, documents)

    def publish(self) -> None:
        """List the levels. This comes last, so that no viewer shows one that is not written yet.

        A precomputed scale is listed from the start, since that entry is its metadata.
        """
        format, specs = self.specs[0].format, [spec.take(self.axes) for spec in self.specs]
        if format in ZARR_FORMATS:
            edit_attributes(self.store, format, functools.partial(self._describe, specs))
            if specs[0].kind == "labels" and (folder := self.store.parent()) and folder.name == ome.LABELS:
                self._register(folder, format)
        elif format == "n5":
            own = zip(self.paths, specs, strict=True)
            changes = [(path, coordinates.level_fields(specs[0], spec)) for path, spec in own][self.base is None :]
            for path, fields in (*changes, ("", coordinates.group_fields(specs))):
                edit_document(self.store.child(path), attributes_key(format), methodcaller("update", fields))
        else:
            edit_document(self.store, attributes_key(format), self._drop_old_scales)
        refresh(self.store, format, self.paths, complete=False)

    def _describe(self, specs: list[Spec], attributes: Document) -> None:
        ome.write_levels(attributes, self.paths, specs, self.method)
        ome.describe_image(attributes, specs[0], self.carried)

    def _register(self, folder: Store, format: str) -> None:
        """As labels of the image around `folder`, if there is one."""
        node = (image := folder.parent()) and read_node(image, format)
        if node and node.is_group and ome.read_levels(node.attributes, folder.url):
            edit_attributes(self.store, format, lambda attrs: ome.describe_labels(attrs, format))
            edit_attributes(folder, format, lambda attrs: ome.list_labels(attrs, format, self.store.name))
            refresh(folder, format)

    def _drop_old_scales(self, info: Document) -> None:
        """Levels that an earlier plan made would show old values, so they go. Other writers' levels stay."""
        for key in {scale["key"] for scale in info["scales"]} - set(self.paths):
            if self.store.head(f"{key}/{MARK}").version:
                drop_scale(info, key)


def image_axes(base: Spec, source: Spec) -> Arrangement:
    """Where another format has its axes in an order that OME-Zarr does not allow, they get the usual one."""
    if base.format in ZARR_FORMATS and source.format not in (*ZARR_FORMATS, "numpy"):
        try:
            ome.axis_types(base.frame)
        except ConfigError:
            return ome.usual_order(base.frame)
    return arrangement(base)


def fixed_axes(base: Spec, axes: Arrangement) -> list[int]:
    """The axes that are not spatial."""
    frame = base.frame.take(axes)
    if base.format in ZARR_FORMATS:
        roles = ome.axis_types(frame)
    else:
        roles = ["channel" if (base.format, n) == ("precomputed", 3) else frame.role(n) for n in range(len(axes))]
    return [axis for axis, role in zip(axes, roles, strict=True) if axis is not None and role != "space"]


def new_paths(group: Store, listed: list[str], specs: list[Spec]) -> list[str]:
    """The path of each level, which is one that the group lists where that stands for the same level."""
    if specs[0].format == "precomputed":
        node = read_node(group, "precomputed") if listed else None
        scales = reversed(node.document["scales"] if node else ())
        with parsing(group.locate("info")):
            keys = {real_numbers("resolution", scale["resolution"]): scale["key"] for scale in scales}
        frames = [spec.frame for spec in specs]
        return [keys.get(tuple(rules.resolution(frame))) or rules.scale_key(frame) for frame in frames]
    prefix = "s" if specs[0].format == "n5" else ""
    return [*listed[: len(specs)], *(f"{prefix}{level}" for level in range(len(listed), len(specs)))]


def image_around(view: View) -> tuple[Store, list[str]]:
    """The group that `view` is level 0 of, and the paths of the levels that it lists."""
    volume, spec = view.volume, view.volume.spec
    if isinstance(volume, StoredVolume) and view.map == view.map.identity(spec.box) and not view.casts:
        path = volume.layout.path or volume.store.name
        group = volume.home if volume.layout.path else volume.store.parent()
        node = read_node(group, spec.format) if group else None
        paths = level_paths(group, node) if group and node and node.is_group else []
        if group and node and paths[:1] == [path]:
            if spec.format in ZARR_FORMATS and ome.has_named_systems(node.attributes):
                raise ConfigError(f"{group.url} is OME-Zarr 0.6, which we only read; give pyramid a target")
            return group, paths
        if group and path not in paths and path == ("s0" if spec.format == "n5" else "0"):
            if spec.format == "zarr3" and not all(spec.frame.dims):
                raise ConfigError(f"OME-Zarr 0.5 needs names on the axes of {volume.url}; create it with dims=")
            return group, [path]
    raise ConfigError(
        f"{view.volume.url} is not the whole of level 0 of a multiscale image, so there is none to add levels to; "
        "give pyramid a target"
    )
