"""A chunked array in a store."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow import compiled
from arrayflow.array.commit import Content, commit, require_conditions
from arrayflow.array.digest import digest
from arrayflow.array.objects import FRAMING, Chunks, Mapper, StoredObject, covers
from arrayflow.array.shards import RUN_BYTES, read_shard
from arrayflow.array.strips import Piece, Strip, batches, pieces, strips
from arrayflow.array.trace import Stamp, Trace
from arrayflow.array.volume import Volume
from arrayflow.array.writing import Write
from arrayflow.errors import ConflictError, NotFoundError
from arrayflow.formats.layout import Layout
from arrayflow.formats.nodes import read_node
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Ranges
from arrayflow.geometry.grid import split_range
from arrayflow.stores import ABSENT, Store, Version
from arrayflow.stores.lanes import each_result, for_each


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
        if not self.store.conditional and not all(
            covers(piece, self.spec) for piece in pieces(ranges, self.spec.object_shape)[1]
        ):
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
        chunks, store, is_sharded = self._chunks(ranges, trace), self.store, self.layout.sharding is not None
        count, parts = strips(ranges, self.spec.object_shape, 1 if is_sharded else chunks.longest)
        lanes = trace.lanes(store.read_lanes, count, self.read_overhead)
        each = self._fetching_shard(trace, lanes)

        def read_strip(strip: Strip) -> None:
            trace.check()
            cells = strip.cells
            keys = list(map(self.layout.key, cells))
            versions, contents = zip(*store.get_each(keys, self.spec.chunk_bytes + FRAMING), strict=True)
            found = [data if version else None for version, data in zip(versions, contents, strict=True)]
            if trace.relay:
                trace.relay.offer(self.identity, cells, found)
            chunks.decode(strip, list(zip(found, map(store.locate, keys), strict=True)), out)
            trace.count("bytes_read", sum(map(len, contents)))
            trace.saw(self.identity, dict(zip(keys, versions, strict=True)))

        def read_one_shard(strip: Strip) -> None:
            trace.check()
            key = self.layout.key(strip.first.cell)
            stored = StoredObject(chunks, strip.first, store.locate(key))
            trace.saw(self.identity, {key: read_shard(store, key, stored, out[strip.first.places], trace, each)})

        for_each(read_one_shard if is_sharded else read_strip, parts, lanes)

    def write(self, ranges: Ranges, data: NDArray[Any], trace: Trace) -> None:
        self.check_write(ranges)
        self.confirm()
        chunks, pinned = self._chunks(ranges, trace), trace.pinned.get(self.identity)
        known = {key: pinned[key].version for key in self.keys(ranges)} if pinned else {}
        blank = known and not any(data.strides) and not chunks.keeps_fill and self.spec.is_fill(data)
        if blank and not any(known.values()):
            trace.wrote(self.identity, dict.fromkeys(known, Stamp(ABSENT)))
            return
        longest = 1 if self.layout.sharding else chunks.longest
        count, parts = strips(ranges, self.spec.object_shape, longest)
        lanes = trace.lanes(self.store.write_lanes, count, self.write_overhead)
        if self.store.lists and not pinned and count >= 16:
            known = self.store.versions(self.keys(ranges))  # A listing spares each new object a request of its own.
        with self.store.batch() as store:
            write = Write(store, self.identity, chunks, data, trace, self._within_shard(trace, lanes), known)
            for_each(write.batch, batches(parts, min(longest, count // lanes if lanes > 1 else longest)), lanes)

    def update(
        self, ranges: Ranges, change: Callable[[Piece, NDArray[Any]], NDArray[Any]], token: str, trace: Trace
    ) -> None:
        """Replace each object's piece by `change` of it, once for each `token`."""
        require_conditions(self.store, "an update", "write the new values to another array")
        self.confirm()
        count, parts = pieces(ranges, self.spec.object_shape)
        # Threads only wait for a remote store. `change` is a user's function, and need not be thread-safe.
        lanes = min(self.store.read_lanes, trace.lanes(self.store.read_lanes, count, 2 * self.write_overhead))
        chunks, each, alone = self._chunks(ranges, trace), self._within_shard(trace, lanes), threading.Lock()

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

    def _chunks(self, ranges: Ranges, trace: Trace) -> Chunks:
        # From a remote store, the chunks of a strip would come one after another.
        chunks = Chunks(self.layout, self.strict, trace.room if self.store.read_lanes == 1 else 0)
        if chunks.longest > 1 and (count := math.prod(map(len, ranges)) // math.prod(self.spec.chunks)) > 3:
            compiled.expect(count, trace.spare)
        return chunks

    def _within_shard(self, trace: Trace, busy: int) -> Mapper:
        """How to work through the chunks of one shard: in parallel, unless `busy` shards already are."""
        return lambda work, items: each_result(
            work, items, 1 if busy > 1 else trace.lanes(1, len(items), 2 * self.spec.chunk_bytes)
        )

    def _fetching_shard(self, trace: Trace, busy: int) -> Mapper:
        """The same for reading, where the `busy` shards share the requests that a remote store can have in flight."""
        if (requests := self.store.read_lanes // max(busy, 1)) <= 1:
            return self._within_shard(trace, busy)
        return lambda work, items: each_result(
            work, items, trace.lanes(requests * busy, len(items) * busy, self.read_overhead) // busy
        )
