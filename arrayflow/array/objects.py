"""Moves elements between ndarrays and the bytes of chunks and shards."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array import strips
from arrayflow.array.commit import Content
from arrayflow.array.strips import Piece, Strip, assign
from arrayflow.array.volume import as_slices
from arrayflow.errors import CorruptDataError, NotFoundError
from arrayflow.formats.layout import Layout
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Ranges
from arrayflow.stores import Buffer

Encoded = tuple[Buffer | None, str]
"""A chunk's bytes or None if it is absent, and the URL of its object."""

Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""Like `map`, perhaps in parallel."""

FRAMING = 256
"""The bytes that codecs usually add at most, to a chunk that does not compress."""


class Chunks:
    """The decoding and encoding of one array's chunks."""

    __slots__ = ("_strict", "keeps_fill", "layout", "longest", "spec")

    def __init__(self, layout: Layout, strict: bool, room: int = 0) -> None:
        """`room` is the memory that a strip may take."""
        self.layout, self.spec, self._strict = layout, layout.spec, strict
        self.keeps_fill = layout.keeps_fill or strict  # If an absent chunk is an error, all-fill ones are stored.
        self.longest = strips.longest(self.spec, room)

    def decode(self, strip: Strip, encoded: Sequence[Encoded], out: NDArray[Any]) -> None:
        """Put a strip in its place in `out`."""
        if strip.length == 1:
            ((data, url),) = encoded
            if data is None:
                out[strip.first.places] = self._fill(url)
            else:
                chunk = self._decode(data, url, strips.spare(self.spec.chunk_bytes))
                assign(out[strip.first.places], chunk[as_slices(strip.first.ranges)])
            return
        stack = strips.stack(self.spec, strip.length)
        done = self.layout.codec.decode_stack([data for data, _ in encoded], stack)
        for n, (data, url) in enumerate(encoded):
            if done[n]:
                continue
            if data is None:
                stack[n] = self._fill(url)
                continue
            try:
                self.layout.codec.decode_into(data, stack[n])
            except (MemoryError, Warning):
                raise
            except Exception as error:
                raise corrupt(url, error) from error
        assign(strip.window(out), strip.inside(stack))

    def is_whole(self, strip: Strip) -> bool:
        """Whether it is several chunks, each with all of its elements."""
        return strip.length > 1 and tuple(map(len, strip.first.ranges)) == self.spec.chunks

    def encode_whole(self, strip: Strip, data: NDArray[Any], ready: Sequence[Content] = ()) -> Iterator[Content]:
        """The chunks of a strip that `is_whole`, of which some may be `ready`."""
        window = strip.window(data)
        suspects = self.spec.equals_fill(window[(0,) * (window.ndim - 2)][:, 0]).tolist()
        if ready and all(ready) and not any(suspects):
            yield from ready
            return
        stack = strips.stack(self.spec, strip.length)
        assign(strip.inside(stack), window)
        codec, made = self.layout.codec, ready or [None] * strip.length
        dropped = [
            not self.keeps_fill and suspect and self.spec.is_fill(stack[n]) for n, suspect in enumerate(suspects)
        ]
        together = codec.encode_stack(stack, [not (drop or known) for drop, known in zip(dropped, made, strict=True)])
        for n, drop in enumerate(dropped):
            # With no compression, the encoded bytes are the stack's own, which the next strip reuses.
            yield None if drop else made[n] or together[n] or bytes(codec.encode(stack[n]))

    def encode(self, values: NDArray[Any], ranges: Ranges, old: Buffer | None, url: str) -> Content:
        """The chunk `old`, with `values` at `ranges`."""
        spec = self.spec
        if values.shape == spec.chunks:
            chunk = values
            if not values.flags.c_contiguous:
                assign(chunk := np.empty(spec.chunks, spec.dtype), values)
        else:
            chunk = spec.filled(spec.chunks) if old is None else np.array(self._decode(old, url), spec.dtype, order="C")
            chunk[as_slices(ranges)] = values
        return None if not self.keeps_fill and spec.is_fill(chunk) else self.layout.codec.encode(chunk)

    def _fill(self, url: str) -> Any:
        if self._strict:
            raise NotFoundError(f"a chunk is absent from {url}; write it, or open with missing='fill'")
        return self.spec.fill_value

    def _decode(self, data: Buffer, url: str, spare: NDArray[Any] | None = None) -> NDArray[Any]:
        try:
            return self.layout.codec.decode(data, spare)
        except (MemoryError, Warning):
            raise
        except Exception as error:
            raise corrupt(url, error) from error


class StoredObject:
    """One chunk or shard. An unsharded chunk is handled as a shard of one chunk with no index."""

    __slots__ = ("_chunks", "_layout", "_piece", "url")

    def __init__(self, chunks: Chunks, piece: Piece, url: str) -> None:
        self._chunks, self._layout, self._piece, self.url = chunks, chunks.layout, piece, url

    def strips(self) -> list[tuple[range, Strip]]:
        """The piece in strips, each with the numbers of its chunks in the shard."""
        spec = self._layout.spec
        if spec.shards is None:
            return [(range(1), Strip(Piece(self._piece.cell, self._piece.ranges, (...,)), 1))]
        counts = [shard // chunk for shard, chunk in zip(spec.shards, spec.chunks, strict=True)]
        strides = [math.prod(counts[axis + 1 :]) for axis in range(len(counts))]
        found = strips.strips(self._piece.ranges, spec.chunks, self._chunks.longest)[1]
        return [(range(n := sum(map(int.__mul__, each.first.cell, strides)), n + each.length), each) for each in found]

    @property
    def index_span(self) -> slice:
        assert self._layout.sharding is not None
        return self._layout.sharding.index_span

    def spans(self, index: Buffer, size: int) -> dict[int, slice]:
        assert self._layout.sharding is not None
        try:
            return self._layout.sharding.spans(index, size)
        except ValueError as error:
            raise corrupt(self.url, error) from error

    def unpack(self, data: bytes | None) -> dict[int, Buffer]:
        """The encoded chunks in the object's bytes."""
        if data is None or self._layout.sharding is None:
            return {} if data is None else {0: data}
        whole = memoryview(data)
        spans = self.spans(whole[self.index_span], len(data))
        return {number: whole[span] for number, span in spans.items()}

    def decode(self, chunks: Mapping[int, Buffer], out: NDArray[Any], only: Iterable[Any] | None = None) -> None:
        """Fill `out` with the piece, or with `only` some of its `strips`."""
        for numbers, strip in self.strips() if only is None else only:
            self._chunks.decode(strip, [(chunks.get(number), self.url) for number in numbers], out)

    def merge(self, data: NDArray[Any], old: bytes | None, each: Mapper) -> Content:
        """The object's bytes once `data` is written over the piece. `each` runs the work on its strips."""
        sharding = self._layout.sharding
        if sharding is None:
            return self._chunks.encode(data, self._piece.ranges, old, self.url)
        chunks, found = self.unpack(old), self.strips()
        before = {number: chunks.pop(number, None) for numbers, _ in found for number in numbers}

        def replace(item: tuple[range, Strip]) -> list[tuple[int, Buffer]]:
            numbers, strip = item
            if self._chunks.is_whole(strip):
                encoded = self._chunks.encode_whole(strip, data)
            else:
                parts = zip(strip.pieces, numbers, strict=True)
                encoded = (
                    self._chunks.encode(data[part.places], part.ranges, before[n], self.url) for part, n in parts
                )
            return [(number, made) for number, made in zip(numbers, encoded, strict=True) if made is not None]

        # One strip at a time, so that the shard is the only large thing that is allocated.
        ordered = heapq.merge(sorted(chunks.items()), itertools.chain.from_iterable(each(replace, found)))
        if (first := next(ordered, None)) is None:
            return None
        usual = sum(map(len, chunks.values())) + len(before) * (self._layout.spec.chunk_bytes + FRAMING)
        return sharding.pack(itertools.chain([first], ordered), usual)

    def blank(self) -> Buffer:
        """The bytes of an object that is all fill."""
        layout = self._layout
        return (
            layout.sharding.pack([], 0)
            if layout.sharding
            else layout.codec.encode(layout.spec.filled(layout.spec.chunks))
        )


def covers(piece: Piece, spec: Spec) -> bool:
    """Whether a piece is every element of its object that lies inside the array."""
    sizes = zip(piece.cell, piece.ranges, spec.object_shape, spec.shape, strict=True)
    return all(len(indices) == min(size, n - cell * size) for cell, indices, size, n in sizes)


def corrupt(url: str, error: Exception) -> CorruptDataError:
    return CorruptDataError(
        f"{url} does not decode ({error}); restore it, write all of it again, or rerun the plan that made it"
    )
