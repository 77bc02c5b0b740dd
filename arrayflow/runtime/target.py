"""The arrays that an operation writes, and the checks that keep it off other people's data."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from arrayflow.array.attributes import edit_attributes
from arrayflow.array.commit import edit_document
from arrayflow.array.consolidation import refresh
from arrayflow.array.creating import create_groups, erase, is_file, put_documents
from arrayflow.array.levels import level_paths
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.errors import CorruptDataError, ExistsError
from arrayflow.formats.documents import Document, dump_document
from arrayflow.formats.layout import MARK, PRIVATE
from arrayflow.formats.nodes import METADATA_KEYS, new_array, read_node, redescribe, stored_node
from arrayflow.formats.precomputed.new_metadata import add_scale, drop_scale
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Index
from arrayflow.geometry.sizes import counted, format_shape
from arrayflow.identity.encoding import digest
from arrayflow.runtime.output import Output, refuse
from arrayflow.stores import Store, Version

COORDINATES = frozenset({"dims", "voxel_size", "units", "translation", "kind"})
"""The facts about an array that its chunks do not depend on."""


@dataclass(frozen=True, slots=True, eq=False)
class Target(Output):
    view: View  # in the operation's coordinates
    origin: Index  # of the view, in the array's own coordinates
    documents: dict[str, bytes] | None = None  # the metadata to create; None for an array that the user opened
    attributes: dict[str, Any] = field(default_factory=dict)
    overwrite: bool = False
    group: Store | None = None  # a precomputed volume or an image, if this is its first level and the plan makes it
    is_member: bool = False  # of a dataset, whose plan writes the metadata of the group
    wholes: dict[str, list[int | None]] = field(default_factory=dict)  # what -1 in chunks= and shards= came to
    image: Store | None = None  # the group that it is a level of
    lineage: str = ""  # names its source in the mark, where a later plan has to know its own output
    default_fill: Any = None  # NetCDF's, which the mark keeps, since as an attribute it would change what xarray reads
    redescribes: bool = False  # whether an earlier output with other coordinates gets these

    @property
    def volume(self) -> StoredVolume:
        assert isinstance(self.view.volume, StoredVolume)
        return self.view.volume

    @property
    def store(self) -> Store:
        return self.volume.store

    @property
    def folder(self) -> Store:
        return self.group or self.store

    @property
    def objects(self) -> Store:
        return self.volume.objects

    @property
    def url(self) -> str:
        return self.volume.url

    @property
    def identity(self) -> str:
        return self.volume.identity

    @property
    def box(self) -> Box:
        return self.view.box

    @property
    def placement(self) -> tuple[object, ...]:
        return self.view.placement

    @property
    def is_whole(self) -> bool:
        return self.view.map == self.view.map.identity(self.volume.spec.box).move_to(self.box.start)

    @property
    def object_bytes(self) -> int:
        return self.volume.spec.object_bytes

    def meaning(self) -> tuple[object, ...]:
        return *self.volume.meaning({self.identity}), self.placement

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return self.volume.versions(keys)

    def stored_box(self, region: Box) -> Box:
        return self.view.stored_box(region)

    def whole_objects(self, stored: Box) -> Box:
        spec = self.volume.spec
        return Box.of(spec.shape) if spec.hashing else stored.coarsen(spec.object_shape).scale(spec.object_shape)

    @property
    def description(self) -> str:
        view = self.view
        counts = f"{counted(view.chunks.count, 'chunk')} of {format_shape(view.chunks.cell)}"
        if view.volume.spec.shards:
            counts += f" in {counted(view.objects.count, 'shard')} of {format_shape(view.objects.cell)}"
        return f"{format_shape(view.box.shape)} {view.dtype}, {counts}"

    def lost_metadata(self) -> str | None:
        key = self.volume.layout.metadata_key
        is_lost = not self.volume.home.head(key).version and self.store.head(MARK).version
        return self.volume.home.locate(key) if is_lost else None

    def obstacle(self) -> str | None:
        if self.group and (taken := self._group_obstacle(self.group)):
            return taken
        # The listing comes first: a run that is creating the array writes the mark before anything else.
        names, layout = set(self.store.names()), self.volume.layout
        if self.documents is None or (not layout.path and names == {PRIVATE}) or not (names or is_file(self.store)):
            return None
        if not (mark := self.store.get(MARK)).version:
            return None if names == {PRIVATE} else "data that no arrayflow plan created"
        try:
            node = stored_node(self.store, layout)
            if node is None or node.is_group:
                ours = names <= {PRIVATE, *self.documents} or self._encoding.encode() in mark.data
                return None if ours and not node else "an output with no metadata"
            changes = self._differences(node.layout(self.store.url).spec)
        except CorruptDataError:
            return "an output with damaged metadata"
        if "shape" in changes:
            return f"an earlier output of {changes['shape']}"
        if self.redescribes and changes.keys() <= COORDINATES:
            return None
        return f"an earlier output with {'; '.join(changes.values())}" if changes else None

    def differences(self) -> dict[str, str]:
        """How the array that is there differs from this one, with a phrase for each fact."""
        node = stored_node(self.store, self.volume.layout)
        return self._differences(node.layout(self.store.url).spec) if node and not node.is_group else {}

    def grows(self) -> bool:
        """Whether the array that is there has another shape."""
        node = stored_node(self.store, self.volume.layout)
        return bool(node and not node.is_group and node.layout(self.store.url).spec.shape != self.volume.spec.shape)

    def _differences(self, found: Spec) -> dict[str, str]:
        layout, wanted = self.volume.layout, self.volume.spec
        differs = int.__gt__ if layout.resizable else int.__ne__
        theirs, mine = found.facts(), layout.spec.facts()
        changes = {name: f"{name} {theirs[name]}, not {mine[name]}" for name in mine if theirs[name] != mine[name]}
        if len(found.shape) != len(wanted.shape) or any(map(differs, found.shape, wanted.shape)):
            return {"shape": f"shape {found.shape}, not {wanted.shape}"}
        return changes

    def prepare(self) -> None:
        """Create the array, or grow the one that is there. Any number of runs may do this at once."""
        volume, layout = self.volume, self.volume.layout
        if self.documents is not None:
            if self.check():
                if layout.path and not self.group:
                    edit_document(volume.home, layout.metadata_key, lambda info: drop_scale(info, layout.path))
                erase(self.folder)
            if layout.path and not self.group and not self.store.names():
                self._describe(self.documents)  # An entry for a scale that has no chunks gives way.
            carried = edit_document(self.store, MARK, self._mark).get("attributes")
            if stored_node(self.store, layout) is None:
                self._describe(self.documents)
                refuse(self.folder, self.obstacle(), overwrite=False)
            if self.redescribes:
                for key, encoded in self.documents.items():
                    edit_document(self.store, key, functools.partial(redescribe, key, json.loads(encoded)))
            if layout.resizable:
                edit_document(self.store, layout.metadata_key, self._grow)
            if carried:
                edit_attributes(volume.home, volume.spec.format, functools.partial(self._carry, carried))
            if not self.is_member:
                refresh(self.store, volume.spec.format)
        volume.confirm()

    def _mark(self, mark: Document) -> None:
        names = sorted({*mark.get("attributes", ()), *self.attributes})
        mark.update(version=1, encoding=self._encoding, attributes=names, wholes=self.wholes, lineage=self.lineage)
        mark["default_fill"] = self.default_fill

    def _carry(self, names: list[str], stored: Document) -> None:
        """One that an earlier run carried and the source has since lost, such as a scale factor, goes too."""
        for name in set(names) - set(self.attributes):
            stored.pop(name, None)
        stored.update(self.attributes)

    def _describe(self, documents: dict[str, bytes]) -> None:
        layout = self.volume.layout
        if layout.path:
            own = json.loads(documents[layout.metadata_key])
            edit_document(self.volume.home, layout.metadata_key, lambda info: add_scale(info, own))
        else:
            with suppress(ExistsError):
                if not self.is_member:
                    create_groups(self.store, layout.spec.format)
                put_documents(self.store, documents)

    def _group_obstacle(self, group: Store) -> str | None:
        # One listing, before all else: what a run adds after it can only show that the place is ours.
        names, format = set(group.names()), self.volume.spec.format
        if not names:
            return "a file" if is_file(group) else None
        try:
            node = read_node(group)
        except CorruptDataError:
            return "damaged metadata"
        if node is None and format == "precomputed" and (names == {self.store.name} or self.store.head(MARK).version):
            return None  # A scale's folder comes before the `info`, and has its own check.
        members = names - set(METADATA_KEYS)
        if node is None or not node.is_group or (members and self.store.name not in members):
            return "data that no arrayflow plan like this one created"
        if node.format == format == "precomputed" and (not members or level_paths(group, node)[0] != self.store.name):
            return "another volume"
        return f"a {node.format} group" if node.format != format else None

    @property
    def _encoding(self) -> str:
        """The mark has it, so that lost metadata is written again only over chunks that it describes."""
        return digest(self.volume.layout.encoding)

    def _grow(self, metadata: Document) -> None:
        if stored := metadata.get("shape") or metadata.get("dimensions"):
            self.volume.layout.reshape(metadata, tuple(map(max, stored, self.volume.spec.shape)))


def new_target(spec: Spec, store: Store) -> Target:
    """The target for a new Zarr array with no attributes."""
    layout, documents = new_array(spec, {}, store.url)
    encoded = {key: dump_document(document) for key, document in documents.items()}
    return Target(View.of(StoredVolume(store, layout, writable=True)), spec.origin, encoded)
