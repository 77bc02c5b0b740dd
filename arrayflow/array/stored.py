"""A chunked array in a store."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.commit import Content, commit, commit_new, require_conditions
from arrayflow.array.digest import digest
from arrayflow.array.objects import Chunks, Encoded, StoredObject
from arrayflow.array.shards import RUN_BYTES, read_shard
from arrayflow.array.strips import Piece, Strip, pieces, strips
from arrayflow.array.trace import Stamp, Trace
from arrayflow.array.volume import Volume
from arrayflow.errors import ConflictError, NotFoundError
from arrayflow.formats.layout import Layout
from arrayflow.formats.nodes import read_node
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Ranges
from arrayflow.geometry.grid import split_range
from arrayflow.stores import ABSENT, Store, Version
from arrayflow.stores.lanes import for_each


class StoredVolume(Volume):
    store: Store

    def __init__(
        self, store: Store, layout: Layout, *, writable: bool, strict: bool = False, spec: Spec | None = None
    ) -> None:
        self.store, self.layout, self.writable, self.strict = store, layout, writable, strict
        self.spec = spec or layout.spec
        self.url, self.identity = store.url, digest(store.identity)
        self._confirmed: Version | None = None

    @property
    def encoding(self) -> str:
        return f"{self.layout.encoding} {self.strict}"

    @property
    def read_overhead(self) -> int:
        return 2 * self.spec.chunk_bytes + (min(self.spec.object_bytes, RUN_BYTES) if self.layout.sharding else 0)

    @property
    def write_overhead(self) -> int:
        """The most memory that a write of one object takes, beside its values."""
        return self.spec.chunk_bytes + 2 * self.spec.object_bytes

    def keys(self, ranges: Ranges) -> Iterable[str]:
        axes = ([part[0] for part in split_range(*axis)] for axis in zip(ranges, self.spec.object_shape, strict=True))
        return map(self.layout.key, itertools.product(*axes))

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return self.store.versions(keys)

    def check_write(self, ranges: Ranges) -> None:
        """Refuse, before any object has changed, a write that this store cannot make safely."""
        if not self.store.conditional:
            for indices, size, n in zip(ranges, self.spec.object_shape, self.spec.shape, strict=True):
                if any(len(inner) < min(size, n - cell * size) for cell, inner, _ in split_range(indices, size)):
                    way_out = f"write whole objects of {self.spec.object_shape}"
                    require_conditions(self.store, "writing part of a chunk or shard", way_out)

    def confirm(self) -> None:
        """Refuse to go on if the array is gone or replaced: its absent chunks would pass for fill."""
        key = self.layout.metadata_key
        version = self.store.versions([key])[key]
        if version == self._confirmed:
            return
        node = read_node(self.store, self.spec.format)
        if node is None or node.is_group:
            raise NotFoundError(
                f"there is no array at {self.url}; if it is a plan's output, run the plan first, "
                "and if this is a worker, use a location that all workers can reach"
            )
        now = node.layout(self.url)
        if now.encoding != self.layout.encoding or any(map(int.__lt__, now.spec.shape, self.spec.shape)):
            raise ConflictError(f"the array at {self.url} is not the one that this handle describes; open it again")
        self._confirmed = version

    def is_absent(self, keys: Iterable[str], trace: Trace) -> bool:
        if self.strict:
            return False
        self.confirm()
        found: dict[str, Version] = {}
        keys, count = iter(keys), 1
        # In growing batches, so that where there is data this costs one look.
        while batch := list(itertools.islice(keys, count)):
            if any((versions := self.store.versions(batch)).values()):
                return False
            found, count = found | versions, min(64 * count, 2**16)
        trace.saw(self.identity, found)
        return True

    def read(self, ranges: Ranges, out: NDArray[Any], trace: Trace) -> None:
        self.confirm()
        chunks, store, is_sharded = self._chunks(trace), self.store, self.layout.sharding is not None
        count, parts = strips(ranges, self.spec.object_shape, 1 if is_sharded else chunks.longest)
        lanes = trace.lanes(store.read_lanes, count, self.read_overhead)
        each = self._each(trace, lanes, store.read_lanes // max(lanes, 1))

        def read_strip(strip: Strip) -> None:
            trace.check()
            versions, sizes = {}, []

            def fetched() -> Iterator[Encoded]:
                for cell in strip.cells:
                    key = self.layout.key(cell)
                    versions[key], size, _, data = store.get(key)
                    sizes.append(size)
                    if trace.relay and versions[key]:
                        trace.relay.offer(self.identity, cell, data)
                    yield data if versions[key] else None, store.locate(key)

            chunks.decode(strip, fetched(), out)
            trace.count("bytes_read", sum(sizes))
            trace.saw(self.identity, versions)

        def read_one_shard(strip: Strip) -> None:
            trace.check()
            key = self.layout.key(strip.first.cell)
            stored = StoredObject(chunks, strip.first, store.locate(key))
            trace.saw(self.identity, {key: read_shard(store, key, stored, out[strip.first.places], trace, each)})

        for_each(read_one_shard if is_sharded else read_strip, parts, lanes)

    def write(self, ranges: Ranges, data: NDArray[Any], trace: Trace) -> None:
        self.check_write(ranges)
        self.confirm()
        chunks, pinned, relay = self._chunks(trace), trace.pinned.get(self.identity), trace.relay
        if pinned and not any(data.strides) and not chunks.keeps_fill and self.spec.is_fill(data):
            stamps = {key: pinned[key] for key in self.keys(ranges)}
            if not any(stamp.version for stamp in stamps.values()):
                trace.wrote(self.identity, stamps)
                return
        count, parts = strips(ranges, self.spec.object_shape, 1 if self.layout.sharding else chunks.longest)
        lanes = trace.lanes(self.store.write_lanes, count, self.write_overhead)
        each = self._each(trace, lanes)
        # A listing spares each new object in a bucket a request of its own.
        listed = self.store.versions(self.keys(ranges)) if self.store.lists and not pinned and count >= 16 else {}

        def write_object(piece: Piece) -> None:
            key, values = self.layout.key(piece.cell), data[piece.places]
            stored = StoredObject(chunks, piece, store.locate(key))
            merge = functools.partial(stored.merge, values, each=each)
            content: Content | Callable[[bytes | None], Content]
            content = relay.take(self.identity, piece.cell) if relay else None
            if content is None or values.shape != self.spec.chunks or self.spec.is_fill(values):
                # A whole object is replaced without being read, so a damaged one is no obstacle.
                content = merge(None) if stored.covered else merge
            stamps = (
                commit_new(store, [(key, content)], trace)
                if listed.get(key) == ABSENT and not callable(content)
                else {}
            )
            pin = pinned[key] if pinned else None
            trace.wrote(
                self.identity, stamps or {key: commit(store, key, content, trace, blank=stored.blank, pinned=pin)}
            )

        def write_strip(strip: Strip) -> None:
            keys, stamps = list(map(self.layout.key, strip.cells)), dict[str, Stamp]()
            if chunks.is_whole(strip) and not any(
                (pinned[key].version for key in keys) if pinned else store.versions(keys).values()
            ):
                ready = [relay.take(self.identity, cell) for cell in strip.cells] if relay else []
                stamps = commit_new(store, zip(keys, chunks.encode_whole(strip, data, ready), strict=True), trace)
                trace.wrote(self.identity, stamps)
            for n, key in enumerate(keys):
                if key not in stamps:
                    write_object(strip.piece(n))

        with self.store.batch() as store:
            for_each(write_strip, parts, lanes)

    def update(
        self, ranges: Ranges, change: Callable[[Piece, NDArray[Any]], NDArray[Any]], token: str, trace: Trace
    ) -> None:
        """Replace each object's piece by `change` of it, once for each `token`."""
        require_conditions(self.store, "an update", "write the new values to another array")
        self.confirm()
        count, parts = pieces(ranges, self.spec.object_shape)
        # Threads only wait for a remote store. `change` is a user's function, and need not be thread-safe.
        lanes = min(self.store.read_lanes, trace.lanes(self.store.read_lanes, count, 2 * self.write_overhead))
        chunks, each, alone = self._chunks(trace), self._each(trace, lanes), threading.Lock()

        def update_object(piece: Piece) -> None:
            key = self.layout.key(piece.cell)
            stored = StoredObject(chunks, piece, self.store.locate(key))

            def merge(old: bytes | None) -> Content:
                values = np.empty(tuple(map(len, piece.ranges)), self.spec.dtype)
                stored.decode(stored.unpack(old), values)
                with alone:
                    values = change(piece, values)
                return stored.merge(values, old, each)

            stamp = commit(self.store, key, merge, trace, blank=stored.blank, token=token)
            trace.wrote(self.identity, {key: stamp})

        for_each(update_object, parts, lanes)

    def _chunks(self, trace: Trace) -> Chunks:
        # From a remote store, the chunks of a strip would come one after another.
        return Chunks(self.layout, self.strict, trace.room if self.store.read_lanes == 1 else 0)

    def _each(self, trace: Trace, busy: int, requests: int = 0) -> Callable[..., None]:
        """How to work through the chunks of one shard: in parallel, unless the shards already are.

        Where that work is `requests` to a remote store, so many may be in flight for each busy shard.
        """

        def each(work: Callable[[Any], None], items: Sequence[Any]) -> None:
            if requests > 1:
                lanes = trace.lanes(requests * busy, len(items) * busy, self.read_overhead) // busy
            else:
                lanes = 1 if busy > 1 else trace.lanes(1, len(items), 2 * self.spec.chunk_bytes)
            for_each(work, items, lanes)

        return each
