"""The fast path for a **strip**: chunks that lie side by side, preferably along the last axis.

The chunks of a strip pass through one reused buffer, and move between it and the ndarray in one copy of long rows. That
is two to three times quicker than a copy for each chunk, and runs less Python.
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
_ENOUGH_CHUNKS = 4  # An axis with this many chunks is preferred to an earlier one, whose strips have shorter rows.

_buffers = threading.local()


class Piece(NamedTuple):
    """The part of a selection that falls in one cell of a grid."""

    cell: Index
    ranges: Ranges  # its indices inside the cell
    places: tuple[Any, ...]  # its index in an ndarray of the whole selection


class Strip(NamedTuple):
    """The same piece of `length` neighbouring cells along `axis`. If there are several, each is whole on that axis."""

    first: Piece
    length: int
    axis: int = 0

    @property
    def cells(self) -> list[Index]:
        cell, axis = self.first.cell, self.axis
        if self.length == 1:
            return [cell]
        before, after = cell[:axis], cell[axis + 1 :]
        return [(*before, at, *after) for at in range(cell[axis], cell[axis] + self.length)]

    @property
    def pieces(self) -> Iterator[Piece]:
        if self.length == 1:
            return iter([self.first])
        return (Piece(cell, self.first.ranges, self._places(n, n + 1)) for n, cell in enumerate(self.cells))

    def window(self, whole: NDArray[Any]) -> NDArray[Any]:
        """The strip's part of the ndarray `whole`, with its axis split in two: the chunk, and the index in it."""
        part: NDArray[Any] = whole[self._places(0, self.length)]
        axis = self.axis
        return part.reshape(*part.shape[:axis], self.length, -1, *part.shape[axis + 1 :])

    def inside(self, chunks: NDArray[Any]) -> NDArray[Any]:
        """The strip's elements in a stack of its chunks, with the same axes as `window`."""
        order = (*range(1, self.axis + 1), 0, *range(self.axis + 1, chunks.ndim))
        return chunks[(slice(None), *as_slices(self.first.ranges))].transpose(order)

    def stacked(self, window: NDArray[Any]) -> NDArray[Any]:
        """A `window` with the chunks along its first axis."""
        return window.transpose(self.axis, *range(self.axis), *range(self.axis + 1, window.ndim))

    def _places(self, start: int, stop: int) -> tuple[Any, ...]:
        places, axis = self.first.places, self.axis
        first, width = places[axis].start, len(self.first.ranges[axis])
        return (*places[:axis], slice(first + start * width, first + stop * width), *places[axis + 1 :])


def pieces(ranges: Ranges, cell: Index) -> tuple[int, Iterator[Piece]]:
    """How many cells a selection touches, and its piece of each."""
    count, found = strips(ranges, cell, 1)
    return count, (strip.first for strip in found)


def strips(ranges: Ranges, cell: Index, most: int, axis: int | None = None) -> tuple[int, Iterator[Strip]]:
    """Like `pieces`, but joins up to `most` pieces along `axis`. By default that is an axis with many cells."""
    axes = [split_range(indices, size) for indices, size in zip(ranges, cell, strict=True)]
    lengths: list[Iterable[int]] = [[1] * len(parts) for parts in axes]
    if axes and most > 1:
        if axis is None:
            axis = max(range(len(axes)), key=lambda n: (min(len(axes[n]), _ENOUGH_CHUNKS), n))
        axes[axis], lengths[axis] = _joined(axes[axis], cell[axis], most)
    cells, inner, places = ([[part[field] for part in parts] for parts in axes] for field in range(3))
    product = itertools.product
    firsts = map(Piece, product(*cells), product(*inner), product(*places, [...]))  # type: ignore[arg-type]
    found = map(Strip, firsts, map(math.prod, product(*lengths)), itertools.repeat(axis or 0))
    return math.prod(map(len, axes)), found


def within(piece: Piece, outer: Index, cell: Index, most: int) -> Iterator[Strip]:
    """Split a piece of a shard of shape `outer` into strips of its chunks of shape `cell`.

    The strips run along the last axis, which is the order in which a shard numbers its chunks.
    """
    starts = map(int.__mul__, piece.cell, outer)
    ranges = tuple(range(at + r.start, at + r.stop, r.step) for at, r in zip(starts, piece.ranges, strict=True))
    for (position, inner, places), length, axis in strips(ranges, cell, most, len(cell) - 1)[1]:
        moved = (slice(a.start + b.start, a.start + b.stop) for a, b in zip(piece.places[:-1], places, strict=False))
        yield Strip(Piece(position, inner, (*moved, ...)), length, axis)


def batches(found: Iterable[Strip], most: int) -> Iterator[list[Strip]]:
    """Group the strips into lists of up to `most` cells."""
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
    """This thread's reused buffer, of at least `size` bytes but at most MOST_BYTES. The next call overwrites it."""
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
    """A faster `out[...] = values`, for arrays that share no memory.

    Each row is viewed as a single item, which spares NumPy an inner loop for each short row.
    """
    size = out.itemsize
    plain = out.ndim > 1 and out.dtype == values.dtype and out.dtype.kind in "biufc"
    if plain and out.strides[-1] == values.strides[-1] == size:
        loops = compiled.loops.memory if out.size >= 2**16 and out.flags.writeable else None
        if loops and out.shape == values.shape and loops.copy(out, values):
            return
        row = f"V{out.shape[-1] * size}"
        out, values = out.view(row), values.view(row)
    elif plain and out.strides[-1] == size < values.strides[-1] and 2**16 <= values.nbytes <= MOST_BYTES:
        values = values.copy("K")  # Transposing is several times faster once the values are contiguous.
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
