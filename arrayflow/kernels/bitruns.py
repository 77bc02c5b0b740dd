"""Runs of booleans, found and joined on rows that are packed into 64-bit words.

The work goes by runs and not by elements, with few branches that the data decides.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from arrayflow.compiled.compiling import inline, kernel
from arrayflow.kernels.joining import advance, unite

Ints = NDArray[Any]

NARROWEST = 32
"""Shorter rows would be mostly padding."""

_ONE, _LAST = np.uint64(1), np.uint64(63)


def pack(flat: NDArray[Any]) -> Ints:
    """Each row as words, with a clear bit after its end."""
    packed = np.packbits(flat, axis=1, bitorder="little")
    words = np.zeros((len(flat), flat.shape[1] // 64 + 1), "<u8")
    words.view(np.uint8)[:, : packed.shape[1]] = packed
    return words


@intrinsic  # type: ignore[untyped-decorator]
def _count(typing: Any, word: Any) -> Any:
    return types.uint64(types.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@inline
def lowest_bit(word: Any) -> Any:
    """The place of the lowest set bit."""
    return _count(~word & (word - _ONE))


@inline
def _before(row: Ints, w: int) -> Any:
    """The word `w` of a row, moved one element on."""
    return row[w] << _ONE | (row[w - 1] >> _LAST if w else np.uint64(0))


@kernel
def find_runs(words: Ints) -> tuple[Ints, Ints, Ints]:
    """Where each row's runs begin, and the runs' starts and stops."""
    rows = np.zeros(len(words) + 1, np.int32)
    for y in range(len(words)):
        row, count = words[y], np.uint64(0)
        for w in range(len(row)):
            count += _count(row[w] & ~_before(row, w))
        rows[y + 1] = rows[y] + np.int32(count)
    # The loop takes edges four at a time, and those that are not there get overwritten.
    starts, stops = np.empty(rows[-1] + 4, np.int32), np.empty(rows[-1] + 4, np.int32)
    opened = closed = np.uint64(0)
    for y in range(len(words)):
        row = words[y]
        for w in range(len(row)):
            opened = _list_bits(row[w] & ~_before(row, w), 64 * w, starts, opened)
            closed = _list_bits(~row[w] & _before(row, w), 64 * w, stops, closed)
    return rows, starts[:-4], stops[:-4]


@inline
def _list_bits(word: Any, base: int, out: Ints, at: Any) -> Any:
    end = at + _count(word)
    while word:
        for _ in range(4):
            out[at] = base + np.int64(lowest_bit(word))
            word &= word - _ONE
            at += _ONE
    return end


@kernel
def join_faces(words: Ints, rows: Ints, shape: Ints, joined: NDArray[np.bool_]) -> Ints:
    """Each run's parent, which comes before it, where runs join across faces only. `shape` is that of the rows."""
    parents = np.arange(rows[-1], dtype=np.int32)
    position = np.zeros(len(shape), np.int64)
    for y in range(len(words)):
        stride, nearest = 1, 0
        for axis in range(len(shape) - 1 if rows[y] < rows[y + 1] else -1, -1, -1):
            if joined[axis] and position[axis]:
                mine, theirs = words[y], words[y - stride]
                own, other = rows[y] - 1, rows[y - stride] - 1
                for w in range(len(mine)):
                    both = mine[w] & theirs[w]
                    contacts = both & ~(_before(mine, w) & _before(theirs, w))
                    if nearest:
                        # Two elements that both lie beside others of the object are joined through those.
                        contacts &= ~(words[y - nearest, w] & words[y - stride - nearest, w])
                    own_starts, other_starts = mine[w] & ~_before(mine, w), theirs[w] & ~_before(theirs, w)
                    while contacts:
                        upto = contacts ^ (contacts - _ONE)
                        a, b = np.int64(_count(own_starts & upto)), np.int64(_count(other_starts & upto))
                        unite(parents, own + a, other + b)
                        contacts &= contacts - _ONE
                    own += np.int64(_count(own_starts))
                    other += np.int64(_count(other_starts))
                nearest = nearest or stride
            stride *= shape[axis]
        advance(position, shape)
    return parents
