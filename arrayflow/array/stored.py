"""A chunked array in a store."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow import compiled
from arrayflow.array import halo_cache
from arrayflow.array.access_log import Stamp
from arrayflow.array.batch_writer import BatchWriter
from arrayflow.array.commit import Content, commit, require_conditions
from arrayflow.array.editing import Editing
from arrayflow.array.io_context import IOContext
from arrayflow.array.objects import FRAMING, Chunks, Mapper, StoredObject, covers
from arrayflow.array.patches import Edit, Patch, as_slices
from arrayflow.array.shards import RUN_BYTES, part_checksum, read_shard, span_of
from arrayflow.array.strips import Piece, Strip, batches, pieces, strips
from arrayflow.array.volume import Change, Order, Sink, Volume
from arrayflow.buffers import is_reusing, reusing
from arrayflow.errors import ConfigError, ConflictError, NotFoundError
from arrayflow.formats.layout import Layout
from arrayflow.formats.nodes import stored_node
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Index, Ranges
from arrayflow.geometry.grid import split_range
from arrayflow.identity.encoding import checksum, digest
from arrayflow.stores import ABSENT, Store, Version
from arrayflow.stores.concurrency import each_result, for_each


class StoredVolume(Volume):
    store: Store

    def __init__(
        self, store: Store, layout: Layout, *, writable: bool, strict: bool = False, spec: Spec | None = None
    ) -> None:
        self.store, self.layout, self.writable, self.strict = store, layout, writable, strict
        self.spec = spec or layout.spec
        self.url, self.identity = store.url, digest(store.identity)
        self.objects, self.home = layout.objects(store), layout.home(store)
        self._confirmed: tuple[Version | None, Index] = None, ()

    @property
    def encoding(self) -> str:
        return f"{self.layout.encoding} {self.strict}"

    @property
    def read_overhead(self) -> int:
        return 2 * self.spec.chunk_bytes + (min(self.spec.object_bytes, RUN_BYTES) if self.layout.sharding else 0)

    @property
    def write_overhead(self) -> int:
        """The most memory that a write of one object takes, beside its values."""
        spec = self.spec
        # A hash-sharded precomputed shard holds chunks from all over the volume, so its values stay in memory until its
        # last block is computed.
        scattered = 4 * (spec.box.size * spec.dtype.itemsize >> spec.hashing.shard_bits) if spec.hashing else 0
        return spec.chunk_bytes + 2 * spec.object_bytes + scattered

    @property
    def order(self) -> Order:
        return "F" if self.layout.is_reversed else "C"

    def keys(self, ranges: Ranges) -> Iterable[str]:
        cuts = zip(self.layout.turned(ranges), self.layout.inner.object_shape, strict=True)
        keys = map(self.layout.key, itertools.product(*([part[0] for part in split_range(*axis)] for axis in cuts)))
        return dict.fromkeys(keys) if self.spec.hashing else keys

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return self.objects.versions(keys)

    @property
    def is_listable(self) -> bool:
        """Whether a listing shows which parts of the array are stored."""
        return self.store.walks_all and bool(self.spec.shape) and not self.spec.hashing

    def listing(self, most: int) -> dict[str, Version] | None:
        """The version of each stored chunk or shard by its key, or None if the folder has more than `most` objects."""
        found = self.store.listing(most)
        return found and {key: version for key, version in found.items() if self.layout.cell(key)}

    def reread(self, key: str, noted: str, ctx: IOContext) -> bool:
        entry = self.objects.get(key, span := span_of(noted))
        found = (checksum(entry.data) if span is None else part_checksum(span, entry.data)) + self.layout.settings
        ctx.count("bytes_read", len(entry.data))
        ctx.saw(self.identity, {key: entry.version}, {key: found})
        return bool(entry.version) and found == noted

    def check_writable(self) -> None:
        if not self.writable:
            raise ConfigError(f"{self.url} is open for reading; open it with mode='r+' to write")
        if self.layout.read_only:
            raise ConfigError(f"{self.url} has {self.layout.read_only}, which arrayflow only reads; write to a copy")
        self.store.check_writable()

    def check_write(self, ranges: Ranges) -> None:
        """Refuse, before any object has changed, a write that this store cannot make safely."""
        spec = self.spec
        whole = self.store.conditional or all(
            len(inner) == min(size, n - at * size)
            for indices, size, n in zip(ranges, spec.object_shape, spec.shape, strict=True)
            for at, inner, _ in split_range(indices, size)
        )
        if not whole or spec.hashing:
            require_conditions(
                self.store, "writing part of a chunk or shard", f"write whole objects of {spec.object_shape}"
            )

    def stored_shape(self) -> Index:
        """The shape that the array has in the store now.

        Raises an error if the array is gone or replaced, because its absent chunks would otherwise read as fill.
        """
        key, (confirmed, shape) = self.layout.metadata_key, self._confirmed
        if (version := self.home.versions([key])[key]) == confirmed:
            return shape
        node = stored_node(self.store, self.layout, self.spec.format)
        if node is None or node.is_group:
            raise NotFoundError(
                f"there is no array at {self.url}; if it is a plan's output, run the plan first, "
                "and if this is a worker, use a location that all workers can reach"
            )
        now = node.layout(self.url)
        if now.encoding != self.layout.encoding:
            raise ConflictError(f"the array at {self.url} is not the one that this handle describes; open it again")
        self._confirmed = version, now.spec.shape
        return now.spec.shape

    def present_shape(self) -> Index:
        return self.stored_shape()

    def confirm(self, ranges: Ranges | None = None, ctx: IOContext | None = None) -> None:
        shapes = ctx.shapes if ctx else {}
        if self not in shapes:
            shapes[self] = self.stored_shape()
        ends = self.spec.shape if ranges is None else (indices[-1] + 1 for indices in ranges)
        if any(map(int.__gt__, ends, shapes[self])):
            raise ConflictError(
                f"the array at {self.url} has shrunk to {shapes[self]} since it was opened; open it again"
            )

    def holds_only_fill(self, ranges: Ranges, ctx: IOContext) -> bool:
        if self.strict:
            return False
        if ctx.is_unlisted:
            return ctx.is_unlisted(self, ranges)
        self.confirm((), ctx)
        found: dict[str, Version] = {}
        keys, count = iter(self.keys(ranges)), 1
        # The batches start with one key and grow, so that a region with data usually costs one look-up.
        while batch := list(itertools.islice(keys, count)):
            if any((versions := self.versions(batch)).values()):
                return False
            found, count = found | versions, min(64 * count, 2**16)
        ctx.saw(self.identity, found)
        return True

    def load(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        self.confirm(ranges, ctx)
        ranges, out, spec = self.layout.turned(ranges), self.turned(out), self.layout.inner
        chunks, store, is_sharded = self._chunks(ranges, ctx), self.objects, self.layout.sharding is not None
        chunks.halos = self._halo_cache(ranges, ctx)
        count, parts = strips(ranges, spec.object_shape, 1 if is_sharded else chunks.longest)

        def read_strip(strip: Strip) -> None:
            ctx.check()
            cells = strip.cells
            keys = list(map(self.layout.key, cells))
            versions, contents = zip(*store.get_each(keys, spec.chunk_bytes + FRAMING), strict=True)
            found = [data if version else None for version, data in zip(versions, contents, strict=True)]
            if ctx.inspect:
                for key, data in zip(keys, found, strict=True):
                    ctx.inspect(key, data)
            if ctx.relay:
                ctx.relay.offer(self.identity, cells, found)
            chunks.decode(strip, list(zip(found, map(store.locate, keys), strict=True)), out)
            ctx.count("bytes_read", sum(map(len, contents)))
            taken = zip(keys, contents, strict=True) if ctx.takes_checksums else ()
            checksums = {key: checksum(data) + self.layout.settings for key, data in taken}
            ctx.saw(self.identity, dict(zip(keys, versions, strict=True)), checksums)

        def read_one_shard(key: str) -> None:
            ctx.check()
            stored = StoredObject(chunks, shards[key], store.locate(key))
            version, parts = read_shard(store, key, stored, out, ctx, each)
            ctx.saw(self.identity, {key: version}, {key: " ".join(part + self.layout.settings for part in parts)})

        if not is_sharded:
            return for_each(read_strip, parts, ctx.concurrency(store.read_concurrency, count, self.read_overhead))
        shards: dict[str, list[Piece]] = {}
        for strip in parts:
            shards.setdefault(self.layout.key(strip.first.cell), []).append(strip.first)
        concurrency = ctx.concurrency(store.read_concurrency, len(shards), self.read_overhead)
        each = self._fetching_shard(ctx, concurrency)
        return for_each(read_one_shard, shards, concurrency)

    def write(self, ranges: Ranges, data: NDArray[Any], ctx: IOContext) -> None:
        self.check_write(ranges)
        if self.spec.hashing:
            edits = [edit for _, edit in self.edits(ranges, Patch.of(data))]
            return self._hold_or_apply(edits, ctx, complete=data.shape == self.spec.shape)
        self.confirm(ranges)
        inner, pinned = self.layout.turned(ranges), ctx.pinned.get(self.identity)
        chunks = self._chunks(inner, ctx)
        known = {key: pinned[key].version for key in self.keys(ranges)} if pinned else {}
        blank = known and not any(data.strides) and not chunks.keeps_fill and self.spec.is_fill(data)
        if blank and not any(known.values()):
            return ctx.wrote(self.identity, dict.fromkeys(known, Stamp(ABSENT)))
        longest = 1 if self.layout.sharding else chunks.longest
        count, parts = strips(inner, chunks.spec.object_shape, longest)
        concurrency = ctx.concurrency(self.store.write_concurrency, count, self.write_overhead)
        if self.store.lists and not pinned and count >= 16:
            known = self.versions(self.keys(ranges))  # A listing spares each new object a request of its own.

        def shape() -> Index:
            return self.layout.turned(self.stored_shape())

        with self._changing(), reusing(), self.objects.batch() as store:
            each = self._within_shard(ctx, concurrency)
            write = BatchWriter(store, self.identity, chunks, self.turned(data), ctx, each, known, shape)
            return for_each(
                write.batch,
                batches(parts, min(longest, count // concurrency if concurrency > 1 else longest)),
                concurrency,
            )

    def update(self, ranges: Ranges, change: Change, token: str, ctx: IOContext) -> None:
        require_conditions(self.store, "an update", "write the new values to another array")
        self.confirm(ranges)
        ranges, spec = self.layout.turned(ranges), self.layout.inner
        alone = threading.Lock()  # `change` is a user's function, and need not be thread-safe.

        def change_piece(piece: Piece, values: NDArray[Any]) -> None:
            with alone:
                values[...] = self.turned(change(self.layout.turned(piece.places[:-1]), self.turned(values)))

        if spec.hashing:
            parts = pieces(ranges, spec.chunks)[1]
            edits = [Edit(piece.cell, piece.ranges, functools.partial(change_piece, piece)) for piece in parts]
            return self._hold_or_apply(edits, ctx, token=token)
        count, parts = pieces(ranges, spec.object_shape)
        # Use several threads only to wait for a remote store.
        concurrency = min(
            self.store.read_concurrency, ctx.concurrency(self.store.read_concurrency, count, 2 * self.write_overhead)
        )
        chunks, each = self._chunks(ranges, ctx), self._within_shard(ctx, concurrency)

        def update_object(piece: Piece) -> None:
            key, shape = self.layout.key(piece.cell), tuple(map(len, piece.ranges))
            own = piece._replace(places=as_slices(map(range, shape)))
            stored = StoredObject(chunks, [own], self.store.locate(key))

            def merge(old: bytes | None) -> Content:
                stored.decode(stored.unpack(old), values := np.empty(shape, spec.dtype))
                change_piece(piece, values)
                return stored.merge(values, old, each)

            stamp = commit(self.objects, key, merge, ctx, blank=stored.blank, token=token)
            ctx.wrote(self.identity, {key: stamp})

        with self._changing():
            return for_each(update_object, parts, concurrency)

    def edits(self, ranges: Ranges, patch: Patch) -> Iterator[tuple[Sink, Edit]]:
        spec, patch = self.layout.inner, patch.seen(self.turned)
        for piece in pieces(self.layout.turned(ranges), spec.chunks)[1]:
            # If the array can grow, another writer may have filled the rest of an edge chunk.
            whole = tuple(map(len, piece.ranges)) == spec.chunks
            whole = whole or (not self.layout.resizable and covers(piece, spec.chunks, spec.shape))
            paint = patch.part(piece.places).paint
            yield self, Edit(piece.cell, piece.ranges, paint, patch.is_dense, whole and patch.is_dense)

    def apply(self, edits: Iterable[Edit], ctx: IOContext, **how: Any) -> None:
        """Commit each object once, with all of its edits. The keywords are those of `Editing`."""
        editing = Editing(self.objects, self.identity, Chunks(self.layout, self.strict), edits, ctx, **how)
        if editing.reach is not None:
            self.confirm(self.layout.turned(editing.reach))
            concurrency = ctx.concurrency(self.store.write_concurrency, len(editing.objects), self.write_overhead)
            with self._changing():
                editing.commit(concurrency, self._within_shard(ctx, concurrency))

    def turned(self, data: NDArray[Any]) -> NDArray[Any]:
        """Transpose from the array's order of axes to that of its stored chunks, or back."""
        return data.T if self.layout.is_reversed else data

    def _hold_or_apply(self, edits: list[Edit], ctx: IOContext, **how: Any) -> None:
        if ctx.held is None:
            self.apply(edits, ctx, **how)
        else:
            ctx.held += edits

    @contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self.cache:
                self.cache._doubt(self)

    def _chunks(self, ranges: Ranges, ctx: IOContext) -> Chunks:
        # Use no strips on a remote store, where a strip's chunks would be fetched one after another.
        chunks = Chunks(self.layout, self.strict, ctx.room if self.store.read_concurrency == 1 else 0)
        if chunks.longest > 1 and (count := math.prod(map(len, ranges)) // math.prod(self.spec.chunks)) > 3:
            compiled.expect(count, ctx.spare)
        return chunks

    def _halo_cache(self, ranges: Ranges, ctx: IOContext) -> halo_cache.HaloCache | None:
        spec, most = self.layout.inner, min(ctx.spare // 2, halo_cache.MOST_BYTES)
        is_worth = halo_cache.LEAST_CHUNK_BYTES <= spec.chunk_bytes <= most // 4 and spec.dtype.kind in "biufc"
        if not (ctx.has_halo and is_worth and is_reusing()) or any(indices.step != 1 for indices in ranges):
            return None
        return halo_cache.HaloCache((self.identity, self.layout.encoding), ranges, spec.chunks, spec.shape, most)

    def _within_shard(self, ctx: IOContext, busy: int) -> Mapper:
        """How to work through the chunks of one shard: in parallel, unless `busy` shards already are."""
        return lambda work, items: each_result(
            work, items, 1 if busy > 1 else ctx.concurrency(1, len(items), 2 * self.spec.chunk_bytes)
        )

    def _fetching_shard(self, ctx: IOContext, busy: int) -> Mapper:
        """Like `_within_shard`, for reading: the `busy` shards share the requests that a remote store has in flight."""
        if (requests := self.store.read_concurrency // max(busy, 1)) <= 1:
            return self._within_shard(ctx, busy)
        return lambda work, items: each_result(
            work, items, ctx.concurrency(requests * busy, len(items) * busy, self.read_overhead) // busy
        )
