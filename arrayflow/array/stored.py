"""A chunked array in a store."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.commit import Content, commit, require_conditions
from arrayflow.array.digest import digest
from arrayflow.array.objects import Piece, StoredObject, pieces
from arrayflow.array.trace import Trace
from arrayflow.array.volume import Volume
from arrayflow.errors import ConflictError, NotFoundError
from arrayflow.formats.layout import Layout
from arrayflow.formats.nodes import read_node
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Ranges
from arrayflow.geometry.grid import split_range
from arrayflow.stores import Buffer, Store, Version, retry
from arrayflow.stores.lanes import for_each

# Chunks of a shard are fetched in one request if they lie this close, up to this much.
_GAP, _RUN = 2**16, 2**22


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
        return 2 * self.spec.chunk_bytes + (min(self.spec.object_bytes, _RUN) if self.layout.sharding else 0)

    @property
    def write_overhead(self) -> int:
        """The most memory that a write of one object takes, beside its values."""
        return self.spec.chunk_bytes + 2 * self.spec.object_bytes

    def keys(self, ranges: Ranges) -> Iterable[str]:
        return (self.layout.key(piece.cell) for piece in pieces(ranges, self.spec.object_shape)[1])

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

    def read(self, ranges: Ranges, out: NDArray[Any], trace: Trace) -> None:
        self.confirm()
        count, parts = pieces(ranges, self.spec.object_shape)
        lanes = trace.lanes(self.store.read_lanes, count, self.read_overhead)
        each = self._each(trace, lanes, self.store.read_lanes // max(lanes, 1))

        def read_object(piece: Piece) -> None:
            trace.check()
            key = self.layout.key(piece.cell)
            stored, window = self._object(key, piece), out[piece.places]
            if self.layout.sharding is not None:
                version = self._read_shard(key, stored, window, trace, each)
            else:
                version, size, _, data = self.store.get(key)
                trace.count("bytes_read", size)
                stored.decode({0: data} if version else {}, window)
                if trace.relay and version:
                    trace.relay.offer(self.identity, piece.cell, data)
            trace.saw(self.identity, {key: version})

        for_each(read_object, parts, lanes)

    def write(self, ranges: Ranges, data: NDArray[Any], trace: Trace) -> None:
        self.check_write(ranges)
        self.confirm()
        count, parts = pieces(ranges, self.spec.object_shape)
        lanes = trace.lanes(self.store.write_lanes, count, self.write_overhead)
        each = self._each(trace, lanes)
        pinned = trace.pinned.get(self.identity)

        def write_object(piece: Piece) -> None:
            key = self.layout.key(piece.cell)
            stored = self._object(key, piece)
            merge = functools.partial(stored.merge, data[piece.places], each=each)
            content: Content | Callable[[bytes | None], Content]
            content = stored.reuse(
                data[piece.places], trace.relay.take(self.identity, piece.cell) if trace.relay else None
            )
            if content is None:
                # A whole object is replaced without being read, so a damaged one is no obstacle.
                content = merge(None) if stored.covered else merge
            stamp = commit(store, key, content, trace, blank=stored.blank, pinned=pinned[key] if pinned else None)
            trace.wrote(self.identity, key, stamp)

        with self.store.batch() as store:
            for_each(write_object, parts, lanes)

    def update(
        self, ranges: Ranges, change: Callable[[Piece, NDArray[Any]], NDArray[Any]], token: str, trace: Trace
    ) -> None:
        """Replace each object's piece by `change` of it, once for each `token`."""
        require_conditions(self.store, "an update", "write the new values to another array")
        self.confirm()
        count, parts = pieces(ranges, self.spec.object_shape)
        # Threads only wait for a remote store. `change` is a user's function, and need not be thread-safe.
        lanes = min(self.store.read_lanes, trace.lanes(self.store.read_lanes, count, 2 * self.write_overhead))
        each, alone = self._each(trace, lanes), threading.Lock()

        def update_object(piece: Piece) -> None:
            key = self.layout.key(piece.cell)
            stored = self._object(key, piece)

            def merge(old: bytes | None) -> Content:
                values = np.empty(tuple(map(len, piece.ranges)), self.spec.dtype)
                stored.decode(stored.unpack(old), values)
                with alone:
                    values = change(piece, values)
                return stored.merge(values, old, each)

            trace.wrote(self.identity, key, commit(self.store, key, merge, trace, blank=stored.blank, token=token))

        for_each(update_object, parts, lanes)

    def _object(self, key: str, piece: Piece) -> StoredObject:
        return StoredObject(self.layout, piece, self.store.locate(key), self.strict)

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

    def _read_shard(
        self, key: str, stored: StoredObject, out: NDArray[Any], trace: Trace, each: Callable[..., None]
    ) -> Version:
        assert self.layout.sharding is not None
        parts = dict(stored.chunks())

        def fetch(span: slice, version: Version) -> Buffer:
            entry = self.store.get(key, span)
            trace.count("bytes_read", len(entry.data))
            if entry.version != version:
                raise ConflictError(f"{self.store.locate(key)} was replaced between its index and its chunks")
            return memoryview(entry.data)

        for _ in retry.attempts():
            index = self.store.get(key, self.layout.sharding.index_span)
            trace.count("bytes_read", len(index.data))
            spans = stored.spans(index.data, index.size) if index.version else {}
            for number in parts.keys() - spans.keys():
                stored.decode_chunk(None, parts[number], out)

            def read_run(run: list[int], spans: dict[int, slice] = spans, version: Version = index.version) -> None:
                start = spans[run[0]].start
                data = fetch(slice(start, max(spans[number].stop for number in run)), version)
                for number in run:
                    stored.decode_chunk(
                        data[spans[number].start - start : spans[number].stop - start], parts[number], out
                    )

            try:
                each(read_run, _runs(spans, parts.keys() & spans.keys()))
            except ConflictError:
                trace.count("conflicts")
            else:
                return index.version
        raise ConflictError(f"{self.store.locate(key)} kept changing while it was read; read it when writers pause")


def _runs(spans: dict[int, slice], wanted: Iterable[int]) -> list[list[int]]:
    """The wanted chunks in groups that are each worth one request."""
    runs: list[list[int]] = []
    for number in sorted(wanted, key=lambda n: spans[n].start):
        span = spans[number]
        if runs and span.start - spans[runs[-1][-1]].stop <= _GAP and span.stop - spans[runs[-1][0]].start <= _RUN:
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs
