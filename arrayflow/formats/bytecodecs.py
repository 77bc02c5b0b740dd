"""Compressors and checksums, called directly so that they run on the caller's thread with the GIL released.

Each decoder is told the most bytes it may give, and refuses data that would inflate past that.
"""

from __future__ import annotations

import bz2
import lzma
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import deflate
import google_crc32c
import numpy as np
import xxhash
from numcodecs import blosc, lz4, zstd
from numpy.typing import NDArray

from arrayflow.compiled import libzstd
from arrayflow.stores import Buffer

SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")  # by Blosc's numbers
_LZ4_BLOCK = struct.Struct("<8sBIII")
_ZSTD_MAGIC, _ZSTD_BLOCK = b"\x28\xb5\x2f\xfd", 2**17
_MOST_STREAMS, _LARGE_BYTES = 1024, 2**20


class ByteCodec(Protocol):
    def encode(self, data: Buffer) -> Buffer: ...

    def decode(self, data: Buffer, limit: int, spare: NDArray[Any] | None) -> Buffer: ...


@dataclass(frozen=True, slots=True)
class Zstd:
    level: int
    checksum: bool

    def encode(self, data: Buffer) -> Buffer:
        if len(data) >= _LARGE_BYTES and (frame := libzstd.compress(data, self.level, self.checksum)):
            return frame
        encoded: bytes = zstd.compress(data, self.level, self.checksum)
        return encoded

    def decode(self, data: Buffer, limit: int, spare: NDArray[Any] | None) -> Buffer:
        size = _zstd_size(data)
        if (size is None or size < limit) and _zstd_stays_under(data, 2 * limit + 2**22):
            # A stream, or the first of several frames: only the decoder can tell how much there is.
            decoded: bytes = zstd.decompress(data)
            return decoded
        out = _room(max(size or 0, limit), limit, spare)
        if size is not None and size < limit:
            raise ValueError(f"its frames could inflate past the {limit} bytes that it should hold")
        zstd.decompress(data, out)
        return out.data


@dataclass(frozen=True, slots=True)
class Blosc:
    cname: str
    level: int
    shuffle: int
    typesize: int
    blocksize: int

    def encode(self, data: Buffer) -> Buffer:
        encoded: bytes = blosc.compress(
            data, self.cname.encode(), self.level, self.shuffle, self.blocksize, self.typesize
        )
        return encoded

    def decode(self, data: Buffer, limit: int, spare: NDArray[Any] | None) -> Buffer:
        # Blosc trusts its header, and would read past the end of a cut-off chunk.
        if len(data) < 16 or int.from_bytes(data[12:16], "little") > len(data):
            raise ValueError("it is shorter than its Blosc header says")
        out = _room(int.from_bytes(data[4:8], "little"), limit, spare)
        blosc.decompress(data, out)
        return out.data


@dataclass(frozen=True, slots=True)
class Deflate:
    level: int
    gzip: bool

    def encode(self, data: Buffer) -> Buffer:
        # libdeflate is twice as fast as zlib. Neither puts a time in the header, so equal chunks give equal bytes.
        if self.level < 1:
            return zlib.compress(data, self.level, 31 if self.gzip else 15)
        return bytes((deflate.gzip_compress if self.gzip else deflate.zlib_compress)(data, self.level))

    def decode(self, data: Buffer, limit: int, spare: NDArray[Any] | None) -> Buffer:
        if self.gzip and len(data) > 18 and int.from_bytes(data[-4:], "little") == limit:
            with suppress(deflate.DeflateError, ValueError):  # zlib says what is wrong.
                if len(whole := deflate.gzip_decompress(data)) == limit:
                    return memoryview(whole)
        return _streams(lambda: zlib.decompressobj(31 if self.gzip else 15), data, limit)


@dataclass(frozen=True, slots=True)
class Bzip2:
    level: int

    def encode(self, data: Buffer) -> Buffer:
        return bz2.compress(data, self.level)

    def decode(self, data: Buffer, limit: int, spare: NDArray[Any] | None) -> Buffer:
        return _streams(bz2.BZ2Decompressor, data, limit)


@dataclass(frozen=True, slots=True)
class Xz:
    level: int

    def encode(self, data: Buffer) -> Buffer:
        return lzma.compress(data, preset=self.level)

    def decode(self, data: Buffer, limit: int, spare: NDArray[Any] | None) -> Buffer:
        # The header chooses the dictionary, which the highest preset makes 64 MiB.
        return _streams(lambda: lzma.LZMADecompressor(memlimit=2**27), data, limit)


@dataclass(frozen=True, slots=True)
class Lz4:
    """As numcodecs writes it: the size, and one block."""

    def encode(self, data: Buffer) -> Buffer:
        encoded: bytes = lz4.compress(data)
        return encoded

    def decode(self, data: Buffer, limit: int, spare: NDArray[Any] | None) -> Buffer:
        out = _room(int.from_bytes(data[:4], "little"), limit, spare)
        lz4.decompress(data, out)
        return out.data


@dataclass(frozen=True, slots=True)
class JavaLz4:
    """The stream of lz4-java's LZ4BlockOutputStream, which is not the LZ4 frame format."""

    def encode(self, data: Buffer) -> Buffer:
        raise ValueError("arrayflow does not write Java's lz4")

    def decode(self, data: Buffer, limit: int, spare: NDArray[Any] | None) -> Buffer:
        decoded, at = bytearray(), 0
        while True:
            magic, method, stored, size, check = _LZ4_BLOCK.unpack_from(data, at)
            at += _LZ4_BLOCK.size
            if magic != b"LZ4Block" or method >> 4 not in (1, 2) or at + stored > len(data):
                raise ValueError("an lz4 block is cut off, or has no valid header")
            if not size:
                return decoded
            if len(decoded) + size > limit:
                raise ValueError(f"it inflates past the {limit} bytes that it should hold")
            block, at = bytes(data[at : at + stored]), at + stored
            block = lz4.decompress(size.to_bytes(4, "little") + block) if method >> 4 == 2 else block
            if len(block) != size or xxhash.xxh32_intdigest(block, 0x9747B28C) & 0xFFFFFFF != check:
                raise ValueError("the checksum of an lz4 block does not match")
            decoded += block


@dataclass(frozen=True, slots=True)
class Crc32c:
    def encode(self, data: Buffer) -> Buffer:
        body = bytes(data)
        return body + _crc(body)

    def decode(self, data: Buffer, limit: int, spare: NDArray[Any] | None) -> Buffer:
        body = bytes(data[:-4])
        if _crc(body) != data[-4:]:
            raise ValueError("its crc32c checksum does not match")
        return body


def _streams(decoder: Callable[[], Any], data: Buffer, limit: int) -> bytes:
    """The contents of compressed streams that follow each other."""
    decoded = b""
    for _ in range(_MOST_STREAMS):
        stream = decoder()
        decoded += stream.decompress(data, limit + 1 - len(decoded))
        if len(decoded) > limit:
            raise ValueError(f"it inflates past the {limit} bytes that it should hold")
        if not stream.eof:
            raise ValueError("its compressed stream is cut off")
        if not (data := stream.unused_data.lstrip(b"\0")):
            return bytes(decoded)
    raise ValueError(f"it has over {_MOST_STREAMS} compressed streams")


def _crc(body: bytes) -> bytes:
    return int(google_crc32c.value(body)).to_bytes(4, "little")


def _room(size: int, limit: int, spare: NDArray[Any] | None) -> NDArray[Any]:
    if size > limit:
        raise ValueError(f"it inflates to {size} bytes, past the {limit} that it should hold")
    if spare is None or spare.size < size:
        return np.empty(size, np.uint8)
    return spare if spare.size == size else spare[:size]


def _zstd_size(data: Buffer) -> int | None:
    return _zstd_header(data)[0] if len(data) >= 6 and data[:4] == _ZSTD_MAGIC else None


def _zstd_header(data: Buffer) -> tuple[int | None, int]:
    """The content size in a frame's header (RFC 8878, section 3.1.1.1), if it has one, and the header's length."""
    flags = data[4]
    single_segment = flags >> 5 & 1
    width = (single_segment, 2, 4, 8)[flags >> 6]
    start = 6 - single_segment + (0, 1, 2, 4)[flags & 3]
    size = int.from_bytes(data[start : start + width], "little") + 256 * (width == 2) if width else None
    return size, start + width


def _zstd_stays_under(data: Buffer, limit: int) -> bool:
    """Whether the headers of the frames and their blocks show that they cannot give more than `limit` bytes."""
    rest = memoryview(data)
    while len(rest) >= 6 and limit >= 0:
        if rest[:4] != _ZSTD_MAGIC:
            if rest[0] >> 4 != 5 or bytes(rest[1:4]) != b"\x2a\x4d\x18":
                raise ValueError("it is no zstd frame")
            rest, limit = rest[8 + int.from_bytes(rest[4:8], "little") :], limit - 64  # a skippable frame
            continue
        (size, at), most, is_last = _zstd_header(rest), 0, False
        while not is_last and at < len(rest) and most <= limit:
            header = int.from_bytes(rest[at : at + 3], "little")
            is_last, kind, length = bool(header & 1), header >> 1 & 3, header >> 3
            at, most = at + 3 + (1 if kind == 1 else length), most + (_ZSTD_BLOCK if kind == 2 else length + 64)
        if not is_last and most <= limit:
            raise ValueError("its compressed stream is cut off")
        rest, limit = rest[at + (rest[4] & 4) :], limit - (most if size is None or not is_last else size + 64)
    return limit >= 0
