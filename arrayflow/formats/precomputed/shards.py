"""A shard: a table of where each minishard's index is, and those indexes, which list ids, offsets and sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from arrayflow.buffers import borrow
from arrayflow.formats.bytecodecs import Deflate
from arrayflow.formats.layout import Fetch
from arrayflow.formats.precomputed.morton import Morton, locate
from arrayflow.formats.spec import Hashing
from arrayflow.geometry import Index
from arrayflow.stores import Buffer

GZIP = Deflate(6, gzip=True)
_MOST_INDEX_BYTES = 24 * 2**20
_NEAR = 2**16  # bytes that are cheaper to pass over than another request is


@dataclass(frozen=True, slots=True)
class PrecomputedSharding:
    morton: Morton
    hashing: Hashing
    gzips_index: bool

    def numbers(self, cell: Index, length: int) -> Sequence[int]:
        _, z, y, x = cell
        return [self.morton.id(x + n, y, z) for n in range(length)]

    def key(self, number: int) -> str:
        return f"{int(locate(self.hashing, number)[0][0]):0{-(-self.hashing.shard_bits // 4)}x}.shard"

    def spans(self, fetch: Fetch, wanted: Sequence[int] | None) -> dict[int, slice]:
        start, spans = 16 << self.hashing.minishard_bits, dict[int, slice]()
        minishards = None if wanted is None else np.unique(locate(self.hashing, wanted)[1]).astype(np.int64)
        first, last = (0, start // 16 - 1) if minishards is None else (int(minishards[0]), int(minishards[-1]))
        data, size = fetch(slice(16 * first, 16 * last + 16))
        if size < start:
            raise ValueError("it is shorter than its shard index")
        table = np.frombuffer(data, "<u8").reshape(-1, 2)
        table = table if minishards is None else table[minishards - first]
        table = table[table[:, 0] != table[:, 1]]
        if (table[:, 0] > table[:, 1]).any() or (table[:, 1] > size - start).any():
            raise ValueError("its shard index points outside the file")
        places, held, at = sorted((table + start).tolist()), memoryview(b""), 0
        for n, (begin, end) in enumerate(places):
            if n and begin < places[n - 1][1]:
                raise ValueError("its minishard indexes overlap")
            if end > at + len(held):
                near = itertools.takewhile(lambda place, end=end: place[1] <= end + _NEAR, places[n : n + 4096])  # type: ignore[misc]
                held, at = memoryview(fetch(slice(begin, max(stop for _, stop in near)))[0]), begin
            spans |= self._listed(held[begin - at : end - at], start, size)
            if len(spans) > math.prod(self.morton.grid):
                raise ValueError("it lists more chunks than the volume has")
        return spans

    def pack(self, chunks: Iterable[tuple[int, Buffer]], usual: int, heads: Mapping[int, int] | None = None) -> Buffer:
        """The indexes come last, so that one request gets several.

        `heads` says, by id, how many of an entry's first bytes the index passes over, as it does a mesh's fragments.
        """
        found = dict(chunks)
        order = sorted(zip(locate(self.hashing, list(found))[1].tolist(), found, strict=True))
        table, indexes = np.zeros((2**self.hashing.minishard_bits, 2), "<u8"), list[Buffer]()
        at, end = 0, sum(map(len, found.values()))
        for minishard, members in itertools.groupby(order, lambda member: member[0]):
            ids = [number for _, number in members]
            index = np.zeros((3, len(ids)), "<u8")
            sizes, index[1] = [len(found[number]) for number in ids], [heads[n] for n in ids] if heads else 0
            index[0], index[2] = list(map(int.__sub__, ids, [0, *ids])), np.array(sizes, "<u8") - index[1]
            index[1, :1] += at
            indexes.append(GZIP.encode(index.tobytes()) if self.gzips_index else index.tobytes())
            table[minishard] = end, end + len(indexes[-1])
            at, end = at + sum(sizes), end + len(indexes[-1])
        parts = [table.tobytes(), *(found[number] for _, number in order), *indexes]
        shard = borrow((sum(map(len, parts)),))
        np.concatenate([np.frombuffer(part, np.uint8) for part in parts], out=shard)  # NumPy copies without the GIL.
        return shard.data

    def _listed(self, index: Buffer, end: int, size: int) -> dict[int, slice]:
        if self.gzips_index:
            index = GZIP.decode(index, min(24 * math.prod(self.morton.grid), _MOST_INDEX_BYTES), None)
        if len(index) % 24 or len(index) > _MOST_INDEX_BYTES:
            raise ValueError("a minishard index is cut off, or lists over 2**20 chunks")
        spans, number = {}, 0
        # The differences may be negative, and wrap around.
        for step, gap, length in zip(*np.frombuffer(index, "<u8").reshape(3, -1).tolist(), strict=True):
            number, begin = (number + step) % 2**64, (end + gap) % 2**64
            if (end := begin + length) > size:
                raise ValueError("a minishard index points outside the file")
            spans[number] = slice(begin, end)
        return spans
