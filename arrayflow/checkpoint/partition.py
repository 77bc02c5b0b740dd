"""Chooses a parameter's chunks, and which host writes which part, from the boxes that the hosts hold."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from arrayflow.checkpoint.trees import Path, named
from arrayflow.errors import ConfigError
from arrayflow.geometry import Box, Index

CHUNK_BYTES = 2**23
_TINY_BYTES, _SMALL_BYTES, _HUGE_BYTES = 2**14, 2**16, 2**27
_FEW_CHUNKS = 256  # Tiny chunks are accepted if there are no more than this.
_CHUNKS_A_PART = 8  # With this many, a host that restores another partition reads little more than it needs.
_MOST_CELLS = 2**20


class Partition:
    """The cells into which all the hosts' borders cut an array."""

    def __init__(self, path: Path, shape: Index, held: Mapping[int, Sequence[Box]]) -> None:
        self._path, self._shape = path, shape
        self._holders: dict[Box, list[int]] = {}
        for rank, boxes in held.items():
            for box in (box for box in boxes if box.size):
                self._holders.setdefault(box, []).append(rank)
        self._borders = [
            sorted({0, n, *(end[axis] for box in self._holders for end in (box.start, box.stop))})
            for axis, n in enumerate(shape)
        ]
        if math.prod(len(own) - 1 for own in self._borders) > _MOST_CELLS:
            raise ConfigError(f"the shards of {named(path)} cut it into over {_MOST_CELLS:,} parts; line them up")

    def writers(self, itemsize: int, loads: Counter[int]) -> list[tuple[int, Box]]:
        """Each cell goes to the host, of those that hold it, with the least to write so far."""
        holders: dict[Box, list[int]] = {}
        for box, ranks in self._holders.items():
            for cell in self._cells(box):
                holders.setdefault(cell, []).extend(ranks)
        found = []
        for cell in self._cells(Box.of(self._shape)):
            if cell not in holders:
                raise ConfigError(f"no rank holds {cell} of {named(self._path)}; check its shards, rank= and world=")
            rank = min(holders[cell], key=loads.__getitem__)
            loads[rank] += cell.size * itemsize + _SMALL_BYTES
            found.append((rank, cell))
        return found

    def chunks(self, itemsize: int) -> Index:
        """A chunk shape that subdivides the cells, unless that would take a great many tiny chunks, or huge ones.

        That happens for 1,000,001 elements on two hosts. The hosts then share the chunks on their borders.
        """
        is_cut = [len(own) > 2 for own in self._borders]
        longest = [max((b - a for a, b in itertools.pairwise(own)), default=1) for own in self._borders]
        if not any(is_cut):
            return _in_rows(longest, CHUNK_BYTES // itemsize)
        most = min(max(math.prod(longest) * itemsize // _CHUNKS_A_PART, _SMALL_BYTES), CHUNK_BYTES)
        common = [math.gcd(*own[:-1]) or n for own, n in zip(self._borders, longest, strict=True)]
        exact = _shrunk(common, is_cut, most // itemsize)
        size, count = math.prod(exact) * itemsize, Box.of(self._shape).coarsen(exact).size
        few = _FEW_CHUNKS * (4 if size >= _TINY_BYTES else 1)
        if size <= _HUGE_BYTES and (size >= max(most // 16, _TINY_BYTES) or count <= max(few, 2 * len(self._holders))):
            return exact
        return _shrunk(longest, [False] * len(longest), most // itemsize)

    def _cells(self, box: Box) -> list[Box]:
        spans = (
            itertools.pairwise(own[bisect.bisect_left(own, start) : bisect.bisect_right(own, stop)])
            for own, start, stop in zip(self._borders, box.start, box.stop, strict=True)
        )
        return [Box((a for a, _ in cell), (b for _, b in cell)) for cell in itertools.product(*spans)]


def _in_rows(shape: list[int], most: int) -> Index:
    """Chunks that are each contiguous in memory, which spares a copy when the array is read whole, as is likely."""
    chunks: list[int] = []
    for size in reversed(shape):
        count = -(-size // max(most // math.prod(chunks), 1))
        chunks.insert(0, -(-size // count) if chunks == shape[len(shape) - len(chunks) :] else 1)
    return tuple(chunks)


def _shrunk(shape: list[int], must_divide: list[bool], most: int) -> Index:
    """Cut the longest side again and again, so that a later partition along any axis suits the chunks."""
    shape = list(shape)
    while (size := math.prod(shape)) > most:
        factors = {axis: _least_factor(n) if must_divide[axis] else 2 for axis, n in enumerate(shape) if n > 1}
        if not (axes := [axis for axis, factor in factors.items() if 4 * size // factor >= most]):
            break
        axis = max(axes, key=shape.__getitem__)
        shape[axis] = -(-shape[axis] // factors[axis])
    return tuple(shape)


def _least_factor(number: int) -> int:
    return next((n for n in range(2, math.isqrt(number) + 1) if number % n == 0), number)
