"""Compressors and checksums, called directly so that they run on the caller's thread with the GIL released.

Each decoder is told the most bytes it may give, and refuses data that would inflate past that.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any, Protocol

import google_crc32c
import numpy as np
from numcodecs import blosc, zstd
from numpy.typing import NDArray

from arrayflow.stores import Buffer


class ByteCodec(Protocol):
    def encode(self, data: Buffer) -> Buffer: ...

    def decode(self, data: Buffer, limit: int, spare: NDArray[Any] | None) -> Buffer: ...


@dataclass(frozen=True, slots=True)
class Zstd:
    level: int
    checksum: bool

    def encode(self, data: Buffer) -> Buffer:
        encoded: bytes = zstd.compress(data, self.level, self.checksum)
        return encoded

    def decode(self, data: Buffer, limit: int, spare: NDArray[Any] | None) -> Buffer:
        size = _zstd_size(data)
        if size is None or size < limit:
            # A stream, or the first of several frames: only the decoder can tell how much there is.
            decoded: bytes = zstd.decompress(data)
            return decoded
        out = _room(size, limit, spare)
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
        # zlib puts no time in the gzip header, so equal chunks give equal bytes.
        return zlib.compress(data, self.level, 31 if self.gzip else 15)

    def decode(self, data: Buffer, limit: int, spare: NDArray[Any] | None) -> Buffer:
        decoded = b""
        while data:
            member = zlib.decompressobj(31 if self.gzip else 15)
            decoded += member.decompress(data, limit + 1 - len(decoded))
            if len(decoded) > limit:
                raise ValueError(f"it inflates past the {limit} bytes that it should hold")
            if not member.eof:
                raise ValueError("its compressed stream is cut off")
            data = member.unused_data.lstrip(b"\0")
        return decoded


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


def _crc(body: bytes) -> bytes:
    return int(google_crc32c.value(body)).to_bytes(4, "little")


def _room(size: int, limit: int, spare: NDArray[Any] | None) -> NDArray[Any]:
    if size > limit:
        raise ValueError(f"it inflates to {size} bytes, past the {limit} that it should hold")
    if spare is None or spare.size < size:
        return np.empty(size, np.uint8)
    return spare if spare.size == size else spare[:size]


def _zstd_size(data: Buffer) -> int | None:
    """The content size in a frame's header (RFC 8878, section 3.1.1.1), if it has one."""
    if len(data) < 6 or data[:4] != b"\x28\xb5\x2f\xfd":
        return None
    flags = data[4]
    single_segment = flags >> 5 & 1
    width = (single_segment, 2, 4, 8)[flags >> 6]
    start = 6 - single_segment + (0, 1, 2, 4)[flags & 3]
    return int.from_bytes(data[start : start + width], "little") + 256 * (width == 2) if width else None
