"""An N5 block: its mode, rank and size in a header, and then its compressed elements."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.formats.layout import ChunkCodec
from arrayflow.formats.rawcodec import RawCodec
from arrayflow.geometry import Index
from arrayflow.stores import Buffer


@dataclass(frozen=True, slots=True)
class BlockCodec(ChunkCodec):
    """It writes edge blocks at full size, so that a writer with an old shape cannot cut what lies beyond that."""

    body: RawCodec

    def decode(self, data: Buffer, spare: NDArray[Any] | None = None) -> NDArray[Any]:
        shape, body = self._split(data)
        if shape == self.body.shape:
            return self.body.decode(body, spare)
        chunk = np.zeros(self.body.shape, self.body.dtype)
        chunk[tuple(map(slice, shape))] = replace(self.body, shape=shape).decode(body, spare)
        return chunk

    def decode_into(self, data: Buffer, out: NDArray[Any]) -> None:
        shape, body = self._split(data)
        if shape == self.body.shape:
            self.body.decode_into(body, out)
        else:
            out[...] = self.decode(data)

    def encode(self, chunk: NDArray[Any]) -> Buffer:
        return self._header + self.body.encode(chunk)

    def decode_stack(self, encoded: Sequence[Buffer | None], stack: NDArray[Any]) -> list[bool]:
        header = self._header
        whole = [
            memoryview(data)[len(header) :] if data and data[: len(header)] == header else None for data in encoded
        ]
        return self.body.decode_stack(whole, stack)

    def encode_stack(self, stack: NDArray[Any], wanted: Sequence[bool]) -> list[Buffer | None]:
        return self.body.encode_stack(stack, wanted, self._header)

    @property
    def _header(self) -> bytes:
        shape = self.body.shape
        return struct.pack(f">HH{len(shape)}I", 0, len(shape), *shape[::-1])

    def _split(self, data: Buffer) -> tuple[Index, Buffer]:
        rank = len(self.body.shape)
        end = 4 + 4 * rank
        if len(data) < end:
            raise ValueError("its header is cut off")
        mode, axes, *sizes = struct.unpack_from(f">HH{rank}I", data)
        if mode == 1 and int.from_bytes(data[end : end + 4], "big") == math.prod(sizes):
            end += 4  # It may hold any number of elements, and has the usual one.
        elif mode:
            raise ValueError(f"its mode is {mode}, and not that of a block with one value for each element")
        shape = tuple(sizes[::-1])
        if axes != rank or any(map(int.__gt__, shape, self.body.shape)):
            raise ValueError(
                f"its header gives {axes} axes and the size {sizes}, which do not fit the dataset's blocks"
            )
        return shape, memoryview(data)[end:]
