"""Moves elements between ndarrays and the bytes of one stored object."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.commit import Content
from arrayflow.array.volume import as_slices
from arrayflow.errors import CorruptDataError, NotFoundError
from arrayflow.formats.layout import Layout
from arrayflow.geometry import Index, Ranges
from arrayflow.geometry.grid import split_range
from arrayflow.stores import Buffer

_REUSED_BYTES = 4 * 2**20
_buffers = threading.local()


class Piece(NamedTuple):
    """The part of a selection that falls in one cell of a grid."""

    cell: Index
    ranges: Ranges  # its indices inside the cell
    places: tuple[Any, ...]  # its index in an ndarray of the whole selection


def pieces(ranges: Ranges, cell: Index) -> tuple[int, Iterator[Piece]]:
    """How many cells a selection touches, and its piece of each."""
    axes = [split_range(indices, size) for indices, size in zip(ranges, cell, strict=True)]
    cells, inner, places = ([[part[field] for part in axis] for axis in axes] for field in range(3))
    product = itertools.product
    return math.prod(map(len, axes)), map(Piece, product(*cells), product(*inner), product(*places, [...]))  # type: ignore[arg-type]


def _assign(out: NDArray[Any], values: NDArray[Any]) -> None:
    """`out[...] = values`. Short rows are copied as single items, which spares NumPy a loop for each."""
    size = out.itemsize
    plain = out.ndim > 1 and out.dtype == values.dtype and out.dtype.kind in "biufc"
    if plain and out.strides[-1] == values.strides[-1] == size:
        row = f"V{out.shape[-1] * size}"
        out, values = out.view(row), values.view(row)
    out[...] = values


class StoredObject:
    """One chunk or shard. An unsharded chunk is handled as a shard of one chunk with no index."""

    __slots__ = ("_layout", "_piece", "_strict", "_url")

    def __init__(self, layout: Layout, piece: Piece, url: str, strict: bool) -> None:
        self._layout, self._piece, self._url = layout, piece, url
        self._strict = strict  # An absent chunk is an error, so all-fill chunks are stored.

    @property
    def covered(self) -> bool:
        """Whether the piece is every element of the object that lies inside the array."""
        spec = self._layout.spec
        sizes = zip(self._piece.cell, self._piece.ranges, spec.object_shape, spec.shape, strict=True)
        return all(len(indices) == min(size, n - cell * size) for cell, indices, size, n in sizes)

    def chunks(self) -> list[tuple[int, Piece]]:
        """The number in the shard of each chunk that the piece touches, and the piece's part of it."""
        spec = self._layout.spec
        if spec.shards is None:
            return [(0, Piece(self._piece.cell, self._piece.ranges, (...,)))]
        counts = [shard // chunk for shard, chunk in zip(spec.shards, spec.chunks, strict=True)]
        strides = [math.prod(counts[axis + 1 :]) for axis in range(len(counts))]
        parts = pieces(self._piece.ranges, spec.chunks)[1]
        return [(sum(map(int.__mul__, part.cell, strides)), part) for part in parts]

    def spans(self, index: Buffer, size: int) -> dict[int, slice]:
        assert self._layout.sharding is not None
        try:
            return self._layout.sharding.spans(index, size)
        except ValueError as error:
            raise self._corrupt(error) from error

    def unpack(self, data: bytes | None) -> dict[int, Buffer]:
        """The encoded chunks in the object's bytes."""
        if data is None or self._layout.sharding is None:
            return {} if data is None else {0: data}
        whole = memoryview(data)
        spans = self.spans(whole[self._layout.sharding.index_span], len(data))
        return {number: whole[span] for number, span in spans.items()}

    def decode_chunk(self, encoded: Buffer | None, part: Piece, out: NDArray[Any]) -> None:
        if encoded is not None:
            _assign(out[part.places], self._decode(encoded)[as_slices(part.ranges)])
        elif self._strict:
            raise NotFoundError(f"a chunk is absent from {self._url}; write it, or open with missing='fill'")
        else:
            out[part.places] = self._layout.spec.fill_value

    def decode(self, chunks: Mapping[int, Buffer], out: NDArray[Any]) -> None:
        for number, part in self.chunks():
            self.decode_chunk(chunks.get(number), part, out)

    def merge(self, data: NDArray[Any], old: bytes | None, each: Callable[..., None]) -> Content:
        """The object's bytes once `data` is written over the piece. `each` runs the work on its chunks."""
        chunks = self.unpack(old)

        def replace(item: tuple[int, Piece]) -> None:
            number, part = item
            encoded = self._encode(data[part.places], part.ranges, chunks.pop(number, None))
            if encoded is not None:
                chunks[number] = encoded

        sharding = self._layout.sharding
        if sharding is None:
            return self._encode(data, self._piece.ranges, old)
        each(replace, self.chunks())
        return sharding.pack(chunks) if chunks else None

    def reuse(self, values: NDArray[Any], encoded: bytes | None) -> bytes | None:
        """`encoded`, the chunk that `values` came from, if they are all of it and it has to be stored."""
        spec = self._layout.spec
        return None if encoded is None or values.shape != spec.chunks or spec.is_fill(values) else encoded

    def blank(self) -> Buffer:
        """The bytes of an object that is all fill."""
        layout = self._layout
        return (
            layout.sharding.pack({}) if layout.sharding else layout.codec.encode(layout.spec.filled(layout.spec.chunks))
        )

    def _encode(self, values: NDArray[Any], ranges: Ranges, old: Buffer | None) -> Content:
        spec = self._layout.spec
        if values.shape == spec.chunks:
            chunk = values
            if not values.flags.c_contiguous:
                _assign(chunk := np.empty(spec.chunks, spec.dtype), values)
        else:
            chunk = spec.filled(spec.chunks) if old is None else np.array(self._decode(old), spec.dtype, order="C")
            chunk[as_slices(ranges)] = values
        if not (self._layout.keeps_fill or self._strict) and spec.is_fill(chunk):
            return None
        return self._layout.codec.encode(chunk)

    def _decode(self, encoded: Buffer) -> NDArray[Any]:
        """The result is good only until this thread decodes another chunk."""
        size = min(self._layout.spec.chunk_bytes, _REUSED_BYTES)
        if not hasattr(_buffers, "spare") or _buffers.spare.size < size:
            _buffers.spare = np.empty(size, np.uint8)
        try:
            return self._layout.codec.decode(encoded, _buffers.spare)
        except (MemoryError, Warning):
            raise
        except Exception as error:
            raise self._corrupt(error) from error

    def _corrupt(self, error: Exception) -> CorruptDataError:
        return CorruptDataError(
            f"{self._url} does not decode ({error}); restore it, write all of it again, or rerun the plan that made it"
        )
