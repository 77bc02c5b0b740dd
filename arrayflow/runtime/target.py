"""The arrays that an operation writes, and the checks that keep it off other people's data."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from arrayflow.array.attributes import edit_attributes
from arrayflow.array.commit import edit_document
from arrayflow.array.creating import erase, is_file, write_metadata
from arrayflow.array.digest import digest
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.errors import CorruptDataError, ExistsError, TargetExistsError
from arrayflow.formats.documents import Document
from arrayflow.formats.layout import PRIVATE
from arrayflow.formats.nodes import read_node
from arrayflow.geometry import Index
from arrayflow.stores import Store

MARK = f"{PRIVATE}/output.json"
"""Says that a plan created the array, so that a later plan may write it."""


@dataclass(frozen=True, slots=True, eq=False)
class Target:
    view: View  # in the operation's coordinates
    origin: Index  # of the view, in the array's own coordinates
    documents: dict[str, bytes] | None = None  # the metadata to create; None for an array that the user opened
    attributes: dict[str, Any] = field(default_factory=dict)
    overwrite: bool = False

    @property
    def volume(self) -> StoredVolume:
        assert isinstance(self.view.volume, StoredVolume)
        return self.view.volume

    @property
    def store(self) -> Store:
        return self.volume.store

    def obstacle(self) -> str | None:
        """What is in the target's place, if it is neither free nor an output that this one continues."""
        # The listing comes first: a run that is creating the array writes the mark before anything else.
        names = set(self.store.names())
        if self.documents is None or names == {PRIVATE} or not (names or is_file(self.store)):
            return None
        if not (mark := self.store.get(MARK)).version:
            return "data that no arrayflow plan created"
        try:
            node = read_node(self.store)
            if node is None or node.is_group:
                ours = names <= {PRIVATE, *self.documents} or self._encoding.encode() in mark.data
                return None if ours and not node else "an output with no metadata"
            found = node.layout(self.store.url).spec
        except CorruptDataError:
            return "an output with damaged metadata"
        wanted = self.volume.spec
        if len(found.shape) != len(wanted.shape) or any(map(int.__gt__, found.shape, wanted.shape)):
            return f"an earlier output of shape {found.shape}, not {wanted.shape}"
        theirs, mine = found.facts(), self.volume.layout.spec.facts()
        changes = [f"{name} {theirs[name]}, not {mine[name]}" for name in mine if theirs[name] != mine[name]]
        return f"an earlier output with {'; '.join(changes)}" if changes else None

    def check(self) -> bool:
        """Refuse a place that is taken, or with `overwrite` say that it has to be cleared."""
        return refuse(self.store, self.obstacle(), self.overwrite)

    def prepare(self) -> None:
        """Create the array, or grow the one that is there. Any number of runs may do this at once."""
        if self.documents is not None:
            if self.check():
                erase(self.store)
            edit_document(self.store, MARK, lambda mark: mark.update(version=1, encoding=self._encoding))
            if read_node(self.store) is None:
                with suppress(ExistsError):
                    write_metadata(self.store, self.volume.spec.format, self.documents)
                refuse(self.store, self.obstacle(), overwrite=False)
            edit_document(self.store, self.volume.layout.metadata_key, self._grow)
            if self.attributes:
                edit_attributes(self.store, self.volume.spec.format, lambda stored: stored.update(self.attributes))
        self.volume.confirm()

    @property
    def _encoding(self) -> str:
        """The mark has it, so that lost metadata is written again only over chunks that it describes."""
        return digest(self.volume.layout.encoding)

    def _grow(self, metadata: Document) -> None:
        if "shape" in metadata:
            metadata["shape"] = list(map(max, metadata["shape"], self.volume.spec.shape))


def refuse(store: Store, obstacle: str | None, overwrite: bool) -> bool:
    if obstacle and not overwrite:
        raise TargetExistsError(
            f"the target {store.url} holds {obstacle}; choose another target, or pass overwrite=True to delete it"
        )
    return obstacle is not None
