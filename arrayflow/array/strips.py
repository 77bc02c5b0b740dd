"""The fast path for chunks that lie side by side along the last axis.

They pass through one reused buffer and move between it and the ndarray in one copy of long rows, which is two to
three times quicker than a copy for each chunk, and takes less Python.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow import compiled
from arrayflow.array.patches import as_slices
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Index, Ranges
from arrayflow.geometry.grid import split_range

MOST_BYTES = 4 * 2**20
MOST_CHUNKS = 32

_buffers = threading.local()


class Piece(NamedTuple):
    """The part of a selection that falls in one cell of a grid."""

    cell: Index
    ranges: Ranges  # its indices inside the cell
    places: tuple[Any, ...]  # its index in an ndarray of the whole selection


class Strip(NamedTuple):
    """The same part of `count` neighbouring cells. If there are several, each is whole along the last axis."""

    first: Piece
    length: int

    @property
    def cells(self) -> list[Index]:
        cell = self.first.cell
        return [(*cell[:-1], cell[-1] + n) for n in range(self.length)] if cell else [cell]

    @property
    def pieces(self) -> Iterator[Piece]:
        return map(self._piece, range(self.length))

    def _piece(self, n: int) -> Piece:
        if not n:
            return self.first
        cell, ranges, (*across, along, _) = self.first
        shift = n * len(ranges[-1])
        return Piece((*cell[:-1], cell[-1] + n), ranges, (*across, slice(along.start + shift, along.stop + shift), ...))

    def window(self, whole: NDArray[Any]) -> NDArray[Any]:
        """Its part of `whole`, with the last axis split by chunk."""
        *across, along, _ = self.first.places
        width = along.stop - along.start
        part = whole[(*across, slice(along.start, along.start + self.length * width))]
        return part.reshape(*part.shape[:-1], self.length, width)

    def inside(self, chunks: NDArray[Any]) -> NDArray[Any]:
        """The same elements in a stack of its chunks."""
        rank = chunks.ndim - 1
        return chunks[(slice(None), *as_slices(self.first.ranges))].transpose(*range(1, rank), 0, rank)


def pieces(ranges: Ranges, cell: Index) -> tuple[int, Iterator[Piece]]:
    """How many cells a selection touches, and its piece of each."""
    count, found = strips(ranges, cell, 1)
    return count, (strip.first for strip in found)


def strips(ranges: Ranges, cell: Index, most: int) -> tuple[int, Iterator[Strip]]:
    """Like `pieces`, with up to `most` of them together."""
    axes = [split_range(indices, size) for indices, size in zip(ranges, cell, strict=True)]
    lengths = [1] * len(axes[-1]) if axes else [1]
    if axes and most > 1:
        axes[-1], lengths = _joined(axes[-1], cell[-1], most)
    cells, inner, places = ([[part[field] for part in axis] for axis in axes] for field in range(3))
    product = itertools.product
    firsts = map(Piece, product(*cells), product(*inner), product(*places, [...]))  # type: ignore[arg-type]
    return math.prod(map(len, axes)), map(Strip, firsts, itertools.cycle(lengths))


def within(piece: Piece, outer: Index, cell: Index, most: int) -> Iterator[Strip]:
    """A piece of a cell of `outer`, as strips of the finer grid."""
    starts = map(int.__mul__, piece.cell, outer)
    ranges = tuple(range(at + r.start, at + r.stop, r.step) for at, r in zip(starts, piece.ranges, strict=True))
    for (position, inner, places), length in strips(ranges, cell, most)[1]:
        moved = (slice(a.start + b.start, a.start + b.stop) for a, b in zip(piece.places[:-1], places, strict=False))
        yield Strip(Piece(position, inner, (*moved, ...)), length)


def batches(found: Iterable[Strip], most: int) -> Iterator[list[Strip]]:
    """The strips, with up to `most` cells together."""
    batch: list[Strip] = []
    cells = 0
    for strip in found:
        if batch and cells + strip.length > most:
            yield batch
            batch, cells = [], 0
        batch.append(strip)
        cells += strip.length
    if batch:
        yield batch


def longest(spec: Spec, room: int) -> int:
    """How many of an array's chunks a strip may have."""
    return max(min(min(room, MOST_BYTES) // spec.chunk_bytes, MOST_CHUNKS), 1) if spec.dtype.kind in "biufc" else 1


def spare(size: int) -> NDArray[np.uint8]:
    """At least `size` bytes, or MOST_BYTES, that are good until this thread asks again."""
    size = min(size, MOST_BYTES)
    if not hasattr(_buffers, "spare") or _buffers.spare.size < size:
        _buffers.spare = np.empty(size, np.uint8)
    buffer: NDArray[np.uint8] = _buffers.spare
    return buffer


def stack(spec: Spec, length: int) -> NDArray[Any]:
    """Room for `length` chunks, in `spare`."""
    size = length * spec.chunk_bytes
    return spare(size)[:size].view(spec.dtype).reshape(length, *spec.chunks)


def assign(out: NDArray[Any], values: NDArray[Any]) -> None:
    """`out[...] = values`, which share no memory. NumPy copies short rows as single items, to spare a loop for each."""
    size = out.itemsize
    plain = out.ndim > 1 and out.dtype == values.dtype and out.dtype.kind in "biufc"
    if plain and out.strides[-1] == values.strides[-1] == size:
        loops = compiled.loops.memory if out.size >= 2**16 and out.flags.writeable else None
        if loops and out.shape == values.shape and loops.copy(out, values):
            return
        row = f"V{out.shape[-1] * size}"
        out, values = out.view(row), values.view(row)
    elif plain and out.strides[-1] == size < values.strides[-1] and 2**16 <= values.nbytes <= MOST_BYTES:
        values = values.copy("K")  # Axes are turned several times faster once the values lie together.
    out[...] = values


def _joined(parts: Iterable[tuple[int, range, slice]], size: int, most: int) -> tuple[list[Any], list[int]]:
    firsts: list[tuple[int, range, slice]] = []
    lengths: list[int] = []
    for part in parts:
        follows = firsts and lengths[-1] < most and firsts[-1][0] + lengths[-1] == part[0]
        if follows and len(part[1]) == len(firsts[-1][1]) == size:
            lengths[-1] += 1
        else:
            firsts.append(part)
            lengths.append(1)
    return firsts, lengths
