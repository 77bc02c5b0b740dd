"""The folder of meshes that a plan writes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from arrayflow.array.commit import edit_document
from arrayflow.array.creating import erase, is_file
from arrayflow.formats.documents import Document, read_document
from arrayflow.formats.layout import MARK, PRIVATE
from arrayflow.formats.precomputed.meshes import SHARD, Meshes
from arrayflow.formats.precomputed.morton import checked_hashing
from arrayflow.formats.spec import Hashing
from arrayflow.runtime.table import TableTarget
from arrayflow.stores import Store

FOLDER = "mesh"
"""Where the meshes lie in a precomputed volume."""


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class MeshTarget(TableTarget):
    info: Document
    volume: Store | None = None  # the precomputed volume whose meshes these are

    @property
    def hashing(self) -> Hashing:
        return checked_hashing(self.info["sharding"])

    def key(self, shard: int) -> str:
        return f"{shard:0{-(-self.hashing.shard_bits // 4)}x}.shard"

    def keys(self) -> Iterable[str]:
        return filter(SHARD.fullmatch, self.store.names())

    @property
    def description(self) -> str:
        return "Neuroglancer meshes"

    def read(self) -> Meshes:
        return Meshes(self.store)

    def lost_metadata(self) -> str | None:
        is_lost = not self.store.head("info").version and self.store.head(MARK).version
        return self.store.locate("info") if is_lost else None

    def obstacle(self) -> str | None:
        names = set(self.store.names()) - {PRIVATE}
        if is_file(self.store):
            return "a file"
        if (mark := read_document(self.store, MARK)) is None:
            return "data that no arrayflow plan created" if names else None
        if (bits := mark.get("mesh_shard_bits")) is None:
            return "an array or a table"
        return None if bits == self.hashing.shard_bits else f"meshes with shard_bits={bits}"

    def prepare(self) -> None:
        if self.check():
            erase(self.store)
        edit_document(self.store, MARK, lambda mark: mark.update(version=1, mesh_shard_bits=self.hashing.shard_bits))
        edit_document(self.store, "info", lambda info: info.update(self.info))

    def publish(self) -> None:
        """Called once all shards are there."""
        self.store.sweep()
        if self.volume:
            edit_document(self.volume, "info", lambda info: info.update(mesh=FOLDER))


def stored_shard_bits(store: Store) -> int | None:
    """Those of the meshes that an earlier run has put there."""
    return None if is_file(store) else (read_document(store, MARK) or {}).get("mesh_shard_bits")
