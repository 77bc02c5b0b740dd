"""Commits any set of edits, with one write for each stored object."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping

from arrayflow.array.access_log import Stamp
from arrayflow.array.commit import commit, require_conditions
from arrayflow.array.io_context import IOContext
from arrayflow.array.objects import Chunks, Mapper, StoredObject
from arrayflow.array.patches import Edit
from arrayflow.array.strips import Piece
from arrayflow.formats.layout import Layout
from arrayflow.geometry import Box, Index
from arrayflow.stores import Store, Version
from arrayflow.stores.concurrency import for_each


def object_cell(layout: Layout, chunk: Index) -> Index:
    spec = layout.inner
    return tuple(at * size // whole for at, size, whole in zip(chunk, spec.chunks, spec.object_shape, strict=True))


class Editing:
    """Groups edits by the stored object that they change, so that each object is committed once.

    Args:
        token: Makes the edits take effect only once.
        complete: For hash-sharded precomputed, where a shard holds chunks from all over the volume: whether the edits
            replace every chunk of their shards.
        read: The versions of the objects that the edits were made from. If an object has another version by now, the
            commit raises ConflictError.
    """

    def __init__(
        self,
        store: Store,
        identity: str,
        chunks: Chunks,
        edits: Iterable[Edit],
        ctx: IOContext,
        *,
        token: str | None = None,
        complete: bool = False,
        read: Mapping[str, Version] | None = None,
    ) -> None:
        self._store, self._identity, self._chunks, self._ctx = store, identity, chunks, ctx
        self._token, self._complete, self._read = token, complete, read or {}
        self.objects: dict[str, dict[Index, list[Edit]]] = {}
        key_of, ends = functools.cache(chunks.layout.key), []
        for edit in edits:
            key = key_of(object_cell(chunks.layout, edit.cell))
            self.objects.setdefault(key, {}).setdefault(edit.cell, []).append(edit)
            ends.append(
                [at * n + r[-1] + 1 for at, n, r in zip(edit.cell, chunks.spec.chunks, edit.ranges, strict=True)]
            )
        self.reach = tuple(range(max(axis)) for axis in zip(*ends, strict=True)) if ends else None
        if not store.conditional and (self._read or not all(map(self._replaces, self.objects))):
            way_out = f"write whole objects of {chunks.layout.spec.object_shape}, without reading them"
            require_conditions(store, "changing part of a chunk or shard", way_out)

    def commit(self, concurrency: int, each: Mapper) -> None:
        def commit_object(key: str) -> None:
            edits = self.objects[key]
            stored = StoredObject(self._chunks, [Piece(next(iter(edits)), (), ())], self._store.locate(key))
            merge = functools.partial(stored.edit, edits.values(), each=each)
            pin = Stamp(self._read[key]) if key in self._read else pinned.get(key)
            content = merge(None) if self._replaces(key) else merge
            stamp = commit(
                self._store,
                key,
                content,
                self._ctx,
                blank=stored.blank,
                pinned=pin,
                token=self._token,
                strict=key in self._read,
            )
            self._ctx.wrote(self._identity, {key: stamp})

        pinned = self._ctx.pinned.get(self._identity, {})
        for_each(commit_object, self.objects, concurrency)

    def _replaces(self, key: str) -> bool:
        layout, spec, edits = self._chunks.layout, self._chunks.spec, self.objects[key]
        if not all(any(edit.replaces for edit in own) for own in edits.values()):
            return False
        if spec.hashing or not layout.sharding:
            return self._complete or not layout.sharding
        box = Box.of((1,) * len(spec.shape), object_cell(layout, next(iter(edits)))).scale(spec.object_shape)
        box = box if layout.resizable else box.intersect(Box.of(spec.shape))
        return len(edits) == math.prod(box.coarsen(spec.chunks).shape)
