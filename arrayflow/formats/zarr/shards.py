"""Zarr v3 shards: encoded chunks, and an index of (offset, length) pairs at the start or the end."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from arrayflow.buffers import borrow
from arrayflow.formats.bytecodecs import Crc32c
from arrayflow.formats.documents import Document
from arrayflow.formats.layout import Fetch
from arrayflow.formats.rawcodec import RawCodec
from arrayflow.formats.zarr.fast import fast_v3
from arrayflow.geometry import Index
from arrayflow.stores import Buffer

INDEX_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_EMPTY = 2**64 - 1


@dataclass(frozen=True, slots=True)
class ZarrSharding:
    counts: Index
    index_codec: RawCodec
    index_first: bool

    @classmethod
    def parse(cls, settings: Document, shards: Index) -> ZarrSharding | None:
        """None if the index has an encoding that only zarr reads."""
        counts = tuple(n // chunk for n, chunk in zip(shards, settings["chunk_shape"], strict=True))
        codec = fast_v3(settings.get("index_codecs", INDEX_CODECS), (*counts, 2), np.dtype("u8"))
        if codec is None or not all(isinstance(step, Crc32c) for step in codec.steps):
            return None
        return cls(counts, codec, settings.get("index_location") == "start")

    @property
    def index_size(self) -> int:
        return 16 * math.prod(self.counts) + 4 * len(self.index_codec.steps)

    @property
    def index_span(self) -> slice:
        return slice(self.index_size) if self.index_first else slice(-self.index_size, None)

    def numbers(self, cell: Index, length: int) -> Sequence[int]:
        first = 0
        for index, count in zip(cell, self.counts, strict=True):
            first = first * count + index % count
        return range(first, first + length)

    def spans(self, fetch: Fetch, wanted: Sequence[int] | None) -> dict[int, slice]:
        spans, (index, size) = {}, fetch(self.index_span)
        for number, (offset, length) in enumerate(self.index_codec.decode(index).reshape(-1, 2).tolist()):
            if offset + length <= size:
                spans[number] = slice(offset, offset + length)
            elif offset != _EMPTY or length != _EMPTY:
                raise ValueError("its shard index points outside the file")
        return spans

    def pack(self, chunks: Iterable[tuple[int, Buffer]], usual: int) -> Buffer:
        table = np.full((math.prod(self.counts), 2), _EMPTY, np.uint64)
        index_size = self.index_size
        shard, end = borrow((usual + 2 * index_size,)), index_size if self.index_first else 0
        for number, chunk in chunks:
            start, end = end, end + len(chunk)
            if end + index_size > len(shard):
                shard, written = np.empty(2 * (end + index_size), np.uint8), shard[:start]
                shard[:start] = written
            shard[start:end] = np.frombuffer(chunk, np.uint8)  # NumPy copies without the GIL.
            table[number] = start, end - start
        at = 0 if self.index_first else end
        shard.data[at : at + index_size] = self.index_codec.encode(table.reshape(*self.counts, 2))
        return shard.data[: max(end, at + index_size)]
