"""One write to a chunked array: new objects are created in batches, and the rest go through the commit loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from arrayflow.array.commit import Content, commit, commit_new
from arrayflow.array.io_context import IOContext
from arrayflow.array.objects import Chunks, Mapper, StoredObject, covers
from arrayflow.array.strips import Piece, Strip
from arrayflow.geometry import Index
from arrayflow.stores import ABSENT, Store, Version


@dataclass(frozen=True, slots=True)
class BatchWriter:
    store: Store
    identity: str
    chunks: Chunks
    data: NDArray[Any]
    ctx: IOContext
    within_shard: Mapper
    known: Mapping[str, Version]  # the objects' versions, if they have been looked up
    shape: Callable[[], Index]  # looks up the array's shape

    def batch(self, batch: list[Strip]) -> None:
        pinned, key_of = self.ctx.pinned.get(self.identity), self.chunks.layout.key
        keyed = [(strip, list(map(key_of, strip.cells))) for strip in batch]
        keys = [key for _, own in keyed for key in own]
        # For a single object, the commit loop looks up the version anyway.
        versions = self.known or (self.store.versions(keys) if len(keys) > 1 else {})
        new = [(strip, own) for strip, own in keyed if all(versions.get(key) == ABSENT for key in own)]
        stamps = commit_new(self.store, self._new(new), self.ctx) if new else {}
        self.ctx.wrote(self.identity, stamps)
        for strip, own in keyed if len(stamps) < len(keys) else ():
            for piece, key in zip(strip.pieces, own, strict=True):
                if key not in stamps:
                    stored = self._stored(piece, key)
                    content = self._content(stored, piece)
                    pin = pinned[key] if pinned else None
                    stamp = commit(self.store, key, content, self.ctx, blank=stored.blank, pinned=pin)
                    self.ctx.wrote(self.identity, {key: stamp})

    def _content(self, stored: StoredObject, piece: Piece) -> Content | Callable[[bytes | None], Content]:
        """A whole object is replaced without being decoded, so a damaged one is no obstacle."""
        spec, merge = self.chunks.spec, functools.partial(self._merge, stored, piece)
        if not covers(piece, spec.object_shape, spec.shape):
            return merge
        if tuple(map(len, piece.ranges)) == spec.object_shape or not self.chunks.layout.resizable:
            return merge(None)
        # An edge chunk: another writer may have grown the array and filled the rest of the chunk. So check the shape
        # after the object's version was pinned, or after the object is read.
        if self.identity in self.ctx.pinned:
            return merge(None) if covers(piece, spec.object_shape, self.shape()) else merge
        return lambda old: merge(None if old is None or covers(piece, spec.object_shape, self.shape()) else old)

    def _new(self, strips: list[tuple[Strip, list[str]]]) -> Iterator[tuple[str, Content]]:
        relay = self.ctx.relay
        for strip, keys in strips:
            contents: Iterable[Content]
            if self.chunks.is_whole(strip) and not self.chunks.layout.sharding:
                ready = [relay.get(self.identity, cell) for cell in strip.cells] if relay else []
                contents = self.chunks.encode_whole(strip, self.data, ready)
            else:
                parts = zip(strip.pieces, keys, strict=True)
                contents = (self._merge(self._stored(piece, key), piece, None) for piece, key in parts)
            yield from zip(keys, contents, strict=True)

    def _stored(self, piece: Piece, key: str) -> StoredObject:
        return StoredObject(self.chunks, [piece], self.store.locate(key))

    def _merge(self, stored: StoredObject, piece: Piece, old: bytes | None) -> Content:
        spec, values, relay = self.chunks.spec, self.data[piece.places], self.ctx.relay
        ready = relay.get(self.identity, piece.cell) if relay and values.shape == spec.chunks else None
        return stored.merge(self.data, old, self.within_shard) if ready is None or spec.is_fill(values) else ready
