"""The bytes of a chunk: a header with each sample's range, checksum and shape, and then the samples."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from arrayflow.errors import CorruptDataError
from arrayflow.formats.bytecodecs import Zstd

Header = NDArray[np.int64]
"""A chunk's header, with a row for each sample. Its columns are named below."""
START, STOP, CHECK, ENCODING, RANK, SHAPE = range(6)

MOST_SAMPLES = 2**16
ZSTD = Zstd(1, False)

_MAGIC = b"afs1"
_PREFIX = struct.Struct("<4sIIII")  # the magic, then the header's size in bytes, checksum, rows and columns
_MOST_WIDTH = 64


class Sample(NamedTuple):
    encoding: int
    shape: tuple[int, ...]
    data: bytes


def check_of(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data) & 0xFFFFFFFF


def pack(samples: Sequence[Sample]) -> bytes:
    rank = max((len(each.shape) for each in samples), default=0)
    rows = [
        (
            len(each.data),
            check_of(each.data),
            each.encoding,
            len(each.shape),
            *each.shape,
            *[0] * (rank - len(each.shape)),
        )
        for each in samples
    ]
    table = bytes(ZSTD.encode(shuffled(np.array(rows, np.int64).reshape(len(rows), 4 + rank)))) if rows else b""
    prefix = _PREFIX.pack(_MAGIC, len(table), check_of(table), len(rows), 4 + rank)
    return b"".join([prefix, table, *(each.data for each in samples)])


def header_size(data: bytes, url: str) -> int:
    if len(data) < _PREFIX.size or data[:4] != _MAGIC:
        raise damaged(url)
    return _PREFIX.size + int(_PREFIX.unpack_from(data)[1])


def parse_header(data: bytes, url: str) -> Header:
    size = header_size(data, url)
    (_, _, check, count, width), table = _PREFIX.unpack_from(data), data[_PREFIX.size : size]
    if check_of(table) != check or not 4 <= width <= _MOST_WIDTH or count > MOST_SAMPLES:
        raise damaged(url)
    try:
        stored = unshuffled(ZSTD.decode(table, 8 * count * width, None) if table else b"", count, width)
    except (ValueError, RuntimeError) as error:
        raise damaged(url) from error
    stops = size + np.cumsum(stored[:, 0])
    return np.column_stack([stops - stored[:, 0], stops, stored[:, 1:]])


def sample_of(entry: list[int], data: bytes, url: str) -> Sample:
    """Make a Sample from its row of the header and its bytes, and check its checksum."""
    if check_of(data) != entry[CHECK]:
        raise damaged(url)
    return Sample(entry[ENCODING], tuple(entry[SHAPE : SHAPE + entry[RANK]]), data)


def unpack(data: bytes, url: str) -> list[Sample]:
    return [sample_of(entry, data[entry[START] : entry[STOP]], url) for entry in parse_header(data, url).tolist()]


def shuffled(table: NDArray[np.int64]) -> bytes:
    """The table's bytes column by column, and in each column by significance, so that most are long runs of zeros."""
    return table.astype("<i8", order="C").view(np.uint8).T.tobytes()


def unshuffled(data: Any, count: int, width: int) -> NDArray[np.int64]:
    return np.frombuffer(data, np.uint8).reshape(8 * width, count).T.copy().view("<i8")


def damaged(url: str) -> CorruptDataError:
    return CorruptDataError(f"{url} is missing or damaged; restore it, or open an earlier version")
