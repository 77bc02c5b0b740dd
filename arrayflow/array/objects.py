"""Moves elements between ndarrays and the bytes of chunks and shards."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array import strips
from arrayflow.array.commit import Content
from arrayflow.array.halo_cache import HaloCache
from arrayflow.array.limits import Cancelled
from arrayflow.array.patches import Edit, as_slices
from arrayflow.array.strips import Piece, Strip, assign
from arrayflow.buffers import borrow
from arrayflow.errors import ArrayflowError, CorruptDataError, NotFoundError
from arrayflow.formats.layout import Fetch, Layout
from arrayflow.geometry import Index
from arrayflow.stores import Buffer

Encoded = tuple[Buffer | None, str]
"""A chunk's bytes or None if it is absent, and the URL of its object."""

Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""Like `map`, perhaps in parallel."""

FRAMING = 256
"""The bytes that codecs usually add at most, to a chunk that does not compress."""


class Chunks:
    """The decoding and encoding of one array's chunks."""

    __slots__ = ("_strict", "halos", "keeps_fill", "layout", "longest", "spec")

    def __init__(self, layout: Layout, strict: bool, room: int = 0) -> None:
        """`room` is the memory that a strip may take."""
        self.layout, self.spec, self._strict = layout, layout.inner, strict
        self.keeps_fill = layout.keeps_fill or strict  # If an absent chunk is an error, all-fill ones are stored.
        self.longest = strips.longest(self.spec, room)
        self.halos: HaloCache | None = None

    def decode(self, strip: Strip, encoded: Sequence[Encoded], out: NDArray[Any]) -> None:
        """Put a strip in its place in `out`."""
        codec, halos, wanted = self.layout.codec_at(strip.first.cell), self.halos, strip.first.ranges
        known: list[NDArray[Any] | None] = [None] * strip.length
        if halos:
            known = [halos.find(cell, wanted, data) for cell, (data, _) in zip(strip.cells, encoded, strict=True)]
        if strip.length == 1:
            ((data, url),) = encoded
            chunk = place = out[strip.first.places]
            if data is None or known[0] is not None:
                place[...] = self._fill(url) if data is None else known[0]
                return
            if self._is_stack(place[None]):
                with decoding(url):
                    codec.decode_into(data, place)
            else:
                chunk = self._decode(strip.first.cell, data, url, strips.spare(self.spec.chunk_bytes))
                assign(place, chunk[as_slices(wanted)])
            if halos:
                halos.offer(strip.first.cell, chunk, data)
            return
        window = strip.window(out)
        stack = strip.stacked(window)
        if not (is_in_place := self._is_stack(stack)):
            stack = strips.stack(self.spec, strip.length)
        frames = [data if values is None else None for (data, _), values in zip(encoded, known, strict=True)]
        done = codec.decode_stack(frames, stack)
        for n, (frame, values, (_, url)) in enumerate(zip(frames, known, encoded, strict=True)):
            if values is not None:
                stack[n][as_slices(wanted)] = values
            elif frame is None:
                stack[n] = self._fill(url)
            elif not done[n]:
                with decoding(url):
                    codec.decode_into(frame, stack[n])
        for cell, frame, chunk in zip(strip.cells, frames, stack, strict=True) if halos else ():
            if halos and frame is not None:
                halos.offer(cell, chunk, frame)
        if not is_in_place:
            assign(window, strip.inside(stack))

    def is_whole(self, strip: Strip) -> bool:
        """Whether the strip has several chunks, and covers every element of each."""
        return strip.length > 1 and tuple(map(len, strip.first.ranges)) == self.spec.chunks

    def encode_whole(self, strip: Strip, data: NDArray[Any], ready: Sequence[Content] = ()) -> Iterator[Content]:
        """Encode the chunks of a strip that `is_whole`. `ready` has the bytes of any that are encoded already."""
        window = strip.window(data)
        corners: tuple[Any, ...] = (slice(None), *[0] * (window.ndim - 1))
        suspects = self.spec.equals_fill(strip.stacked(window)[corners]).tolist()
        if ready and all(ready) and not any(suspects):
            yield from ready
            return
        # Not the thread's spare buffer: with no compression, the encoded bytes are the stack's own.
        stack = borrow((strip.length, *self.spec.chunks), self.spec.dtype)
        assign(strip.inside(stack), window)
        codec, made = self.layout.codec, ready or [None] * strip.length
        dropped = [
            not self.keeps_fill and suspect and self.spec.is_fill(stack[n]) for n, suspect in enumerate(suspects)
        ]
        together = codec.encode_stack(stack, [not (drop or known) for drop, known in zip(dropped, made, strict=True)])
        for n, drop in enumerate(dropped):
            yield None if drop else made[n] or together[n] or codec.encode(stack[n])

    def encode(self, piece: Piece, data: NDArray[Any], old: Buffer | None, url: str) -> Content:
        """Encode the chunk whose bytes were `old`, after writing its piece of `data` into it."""
        spec, values = self.spec, data[piece.places]
        if values.shape == spec.chunks:
            chunk = values
            if not values.flags.c_contiguous:
                assign(chunk := borrow(spec.chunks, spec.dtype), values)
        else:
            chunk = self._editable(piece.cell, old, url)
            chunk[as_slices(piece.ranges)] = values
        return self._encode(piece.cell, chunk)

    def edit(self, edits: Sequence[Edit], old: Buffer | None, url: str) -> Content:
        """Encode the chunk whose bytes were `old`, after applying the edits to it."""
        cell = edits[0].cell
        chunk = self._editable(cell, None if any(edit.replaces for edit in edits) else old, url)
        for edit in edits:
            edit.apply(chunk[as_slices(edit.ranges)])
        return self._encode(cell, chunk)

    def _is_stack(self, values: NDArray[Any]) -> bool:
        return values.shape[1:] == self.spec.chunks and values.flags.c_contiguous and values.dtype == self.spec.dtype

    def _editable(self, cell: Index, old: Buffer | None, url: str) -> NDArray[Any]:
        spec = self.spec
        return (
            spec.filled(spec.chunks) if old is None else np.array(self._decode(cell, old, url), spec.dtype, order="C")
        )

    def _encode(self, cell: Index, chunk: NDArray[Any]) -> Content:
        return None if not self.keeps_fill and self.spec.is_fill(chunk) else self.layout.codec_at(cell).encode(chunk)

    def _fill(self, url: str) -> Any:
        if self._strict:
            raise NotFoundError(f"a chunk is absent from {url}; write it, or open with missing='fill'")
        return self.spec.fill_value

    def _decode(self, cell: Index, data: Buffer, url: str, spare: NDArray[Any] | None = None) -> NDArray[Any]:
        with decoding(url):
            return self.layout.codec_at(cell).decode(data, spare)


class StoredObject:
    """One stored chunk or shard. An unsharded chunk is handled as a shard of one chunk with no index.

    It has one piece of a selection. Only a hash-sharded precomputed shard, which holds chunks from all over the volume,
    can have several.
    """

    __slots__ = ("_chunks", "_layout", "_pieces", "url")

    def __init__(self, chunks: Chunks, pieces: Sequence[Piece], url: str) -> None:
        self._chunks, self._layout, self._pieces, self.url = chunks, chunks.layout, pieces, url

    def strips(self) -> list[tuple[Sequence[int], Strip]]:
        """The pieces in strips, each with the numbers of its chunks in the shard."""
        spec, sharding = self._chunks.spec, self._layout.sharding
        if sharding is None:
            return [(range(1), Strip(piece, 1)) for piece in self._pieces]
        found = (strips.within(piece, spec.object_shape, spec.chunks, self._chunks.longest) for piece in self._pieces)
        return [(sharding.numbers(each.first.cell, each.length), each) for each in itertools.chain(*found)]

    def spans(self, fetch: Fetch, wanted: Sequence[int] | None) -> dict[int, slice]:
        assert self._layout.sharding is not None
        with decoding(self.url):
            return self._layout.sharding.spans(fetch, wanted)

    def unpack(self, data: bytes | None) -> dict[int, Buffer]:
        """The encoded chunks in the object's bytes."""
        if data is None or self._layout.sharding is None:
            return {} if data is None else {0: data}
        whole = memoryview(data)
        return {number: whole[span] for number, span in self.spans(lambda at: (whole[at], len(data)), None).items()}

    def decode(self, chunks: Mapping[int, Buffer], out: NDArray[Any], only: Iterable[Any] | None = None) -> None:
        """Put the pieces, or `only` some of their `strips`, in their places in `out`."""
        for numbers, strip in self.strips() if only is None else only:
            self._chunks.decode(strip, [(chunks.get(number), self.url) for number in numbers], out)

    def merge(self, data: NDArray[Any], old: bytes | None, each: Mapper) -> Content:
        """The object's bytes once its pieces of `data` are written. `each` runs the work on its strips."""
        if self._layout.sharding is None:
            return self._chunks.encode(self._pieces[0], data, old, self.url)
        chunks, found = self.unpack(old), self.strips()
        before = {number: chunks.pop(number, None) for numbers, _ in found for number in numbers}

        def replace(item: tuple[Sequence[int], Strip]) -> list[tuple[int, Buffer]]:
            numbers, strip = item
            if self._chunks.is_whole(strip):
                encoded = self._chunks.encode_whole(strip, data)
            else:
                parts = zip(strip.pieces, numbers, strict=True)
                encoded = (self._chunks.encode(part, data, before[n], self.url) for part, n in parts)
            return [(number, made) for number, made in zip(numbers, encoded, strict=True) if made is not None]

        # One strip at a time, so that the shard is the only large thing that is allocated.
        return self._pack(chunks, itertools.chain.from_iterable(each(replace, found)), len(before))

    def edit(self, edits: Iterable[Sequence[Edit]], old: bytes | None, each: Mapper = map) -> Content:
        """The object's new bytes. `edits` has one sequence of edits for each chunk that changes."""
        sharding = self._layout.sharding
        if sharding is None:
            return self._chunks.edit(next(iter(edits)), old, self.url)
        chunks, numbered = self.unpack(old), {sharding.numbers(own[0].cell, 1)[0]: own for own in edits}
        before = {number: chunks.pop(number, None) for number in sorted(numbered)}
        made = each(
            lambda number: (number, self._chunks.edit(numbered[number], before[number], self.url)), list(before)
        )
        return self._pack(chunks, ((number, data) for number, data in made if data is not None), len(before))

    def blank(self) -> Buffer:
        """The bytes of an object that is all fill."""
        layout, spec = self._layout, self._chunks.spec
        if layout.sharding:
            return layout.sharding.pack([], 0)
        return layout.codec_at(self._pieces[0].cell).encode(spec.filled(spec.chunks))

    def _pack(self, kept: dict[int, Buffer], new: Iterable[tuple[int, Buffer]], count: int) -> Content:
        assert self._layout.sharding is not None
        ordered = heapq.merge(sorted(kept.items()), new)
        if (first := next(ordered, None)) is None:
            return None
        usual = sum(map(len, kept.values())) + count * (self._chunks.spec.chunk_bytes + FRAMING)
        return self._layout.sharding.pack(itertools.chain([first], ordered), usual)


def covers(piece: Piece, cell: Index, shape: Index) -> bool:
    """Whether a piece is every element of its cell that lies inside an array of that shape."""
    sizes = zip(piece.cell, piece.ranges, cell, shape, strict=True)
    return all(len(indices) == min(size, n - at * size) for at, indices, size, n in sizes)


class decoding:
    """A context that reports a decoder's errors as CorruptDataError, since they mean that the object is damaged."""

    __slots__ = ("_url",)

    def __init__(self, url: str) -> None:
        self._url = url

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, MemoryError | Warning | ArrayflowError | Cancelled):
            raise CorruptDataError(
                f"{self._url} does not decode ({error}); restore it, write all of it again, or rerun the plan that "
                "made it"
            ) from error
