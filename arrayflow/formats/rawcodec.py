"""A chunk as the bytes of its elements, passed through compressors and checksums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow import compiled
from arrayflow.formats.bytecodecs import ByteCodec, Zstd
from arrayflow.formats.layout import ChunkCodec
from arrayflow.geometry import Index
from arrayflow.stores import Buffer


@dataclass(frozen=True, slots=True)
class RawCodec(ChunkCodec):
    shape: Index  # as stored, after the transposes
    dtype: np.dtype[Any]  # with the stored byte order
    order: Index
    steps: tuple[ByteCodec, ...]
    size: int = field(init=False)
    is_plain: bool = field(init=False)  # whether the bytes are those of an ndarray in C order

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", math.prod(self.shape) * self.dtype.itemsize)
        object.__setattr__(self, "is_plain", self.dtype.isnative and self.order == tuple(range(len(self.order))))

    def decode(self, data: Buffer, spare: NDArray[Any] | None = None) -> NDArray[Any]:
        chunk = np.frombuffer(self._inflate(data, spare), self.dtype).reshape(self.shape)
        return chunk if self.is_plain else chunk.transpose(sorted(range(chunk.ndim), key=self.order.__getitem__))

    def decode_into(self, data: Buffer, out: NDArray[Any]) -> None:
        if not self.is_plain:
            out[...] = self.decode(data)
            return
        room = np.frombuffer(out, np.uint8)
        inflated = self._inflate(data, room)
        if getattr(inflated, "obj", None) is not room:
            room.data[:] = inflated

    def encode(self, chunk: NDArray[Any]) -> Buffer:
        if not (self.is_plain and chunk.flags.c_contiguous and chunk.dtype == self.dtype):
            chunk = np.ascontiguousarray(chunk.transpose(self.order), self.dtype)
        data: Buffer = np.frombuffer(chunk, np.uint8).data
        for step in self.steps:
            data = step.encode(data)
        return data

    def decode_stack(self, encoded: Sequence[Buffer | None], stack: NDArray[Any]) -> list[bool]:
        loops = compiled.loops.memory
        return (
            loops.decompress(encoded, stack)
            if loops and self._only_zstd()
            else ChunkCodec.decode_stack(self, encoded, stack)
        )

    def encode_stack(self, stack: NDArray[Any], wanted: Sequence[bool], header: bytes = b"") -> list[Buffer | None]:
        loops, step = compiled.loops.memory, self._only_zstd()
        if loops and step:
            return loops.compress(stack, wanted, step.level, step.checksum, header)
        return ChunkCodec.encode_stack(self, stack, wanted)

    def _only_zstd(self) -> Zstd | None:
        return self.steps[0] if self.is_plain and len(self.steps) == 1 and isinstance(self.steps[0], Zstd) else None

    def _inflate(self, data: Buffer, spare: NDArray[Any] | None) -> Buffer:
        for step in self.steps[:0:-1]:
            data = step.decode(data, 2 * self.size + 1024, None)
        if self.steps:
            data = self.steps[0].decode(data, self.size, spare)
        if len(data) != self.size:
            raise ValueError(f"it holds {len(data)} bytes, but its shape takes {self.size}")
        return data
