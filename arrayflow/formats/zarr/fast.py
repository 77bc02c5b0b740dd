"""The common codec chains: transpose, bytes, zstd, blosc, gzip, zlib and crc32c."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow import compiled
from arrayflow.formats.bytecodecs import Blosc, ByteCodec, Crc32c, Deflate, Zstd
from arrayflow.formats.documents import Document
from arrayflow.formats.layout import ChunkCodec
from arrayflow.geometry import Index
from arrayflow.stores import Buffer

SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")


@dataclass(frozen=True, slots=True)
class FastCodec(ChunkCodec):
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

    def encode_stack(self, stack: NDArray[Any], wanted: Sequence[bool]) -> list[Buffer | None]:
        loops, step = compiled.loops.memory, self._only_zstd()
        if loops and step:
            return loops.compress(stack, wanted, step.level, step.checksum)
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


def split_codec(codec: Any) -> tuple[str, Document]:
    """The name and settings of a v3 codec, or of a v2 one."""
    if isinstance(codec, str):
        return codec, {}
    return (codec["id"], codec) if "id" in codec else (codec["name"], codec.get("configuration") or {})


def fast_v3(codecs: list[Any], chunks: Index, dtype: np.dtype[Any]) -> FastCodec | None:
    """The fast codec for a v3 chain, if it has one."""
    chain = [split_codec(codec) for codec in codecs]
    order = tuple(range(len(chunks)))
    while chain and chain[0][0] == "transpose":
        order = tuple(order[axis] for axis in chain.pop(0)[1]["order"])
    if not chain or chain[0][0] != "bytes":
        return None
    stored = dtype.newbyteorder(">" if chain[0][1].get("endian") == "big" else "<")
    return _assemble(chunks, stored, order, chain[1:])


def fast_v2(document: Document, chunks: Index, dtype: np.dtype[Any]) -> FastCodec | None:
    """The fast codec for a v2 array whose stored type is `dtype`, if it has one."""
    compressor = document.get("compressor")
    if document.get("filters") or (compressor and compressor["id"] == "crc32c"):
        return None
    order = tuple(range(len(chunks)))[:: -1 if document.get("order") == "F" else 1]
    return _assemble(chunks, dtype, order, [split_codec(compressor)] if compressor else [])


def _assemble(chunks: Index, dtype: np.dtype[Any], order: Index, chain: list[tuple[str, Document]]) -> FastCodec | None:
    steps = [step for name, settings in chain if (step := _step(name, settings, dtype.itemsize))]
    if dtype.kind not in "biufc" or len(steps) < len(chain):
        return None
    return FastCodec(tuple(chunks[axis] for axis in order), dtype, order, tuple(steps))


def _step(name: str, settings: Document, itemsize: int) -> ByteCodec | None:
    match name:
        case "zstd":
            return Zstd(settings.get("level", 0), settings.get("checksum", False))
        case "gzip" | "zlib":
            return Deflate(settings.get("level", 1), gzip=name == "gzip")
        case "crc32c":
            return Crc32c()
        case "blosc":
            typesize = settings.get("typesize") or itemsize
            shuffle = SHUFFLES.index(blosc_shuffle(settings, typesize))
            cname, level = settings.get("cname", "lz4"), settings.get("clevel", 5)
            return Blosc(cname, level, shuffle, typesize, settings.get("blocksize", 0))
    return None


def blosc_shuffle(settings: Document, typesize: int) -> str:
    shuffle = settings.get("shuffle", 1)
    if shuffle in (-1, None):
        return "bitshuffle" if typesize == 1 else "shuffle"
    return shuffle if isinstance(shuffle, str) else SHUFFLES[shuffle]
