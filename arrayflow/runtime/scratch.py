"""The format of intermediate data: named arrays, each compressed alone so that one can be had cheaply.

An object is a 32-character checksum of the rest, a line of JSON, and the arrays.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.identity.encoding import checksum
from arrayflow.stores import Version

VERSION = 1

_FIRST_PIECE = 2**16

Carried = dict[str, dict[str, Version]]
"""The versions or the checksums of the objects that the arrays came from, by volume and then by key."""


def pack(arrays: Mapping[str, NDArray[Any]], carried: Carried | None, checksums: Carried | None = None) -> bytes:
    from numcodecs import zstd  # slow to import

    parts = {name: zstd.compress(array.tobytes(), 1) if array.size else b"" for name, array in arrays.items()}
    listed = {name: [array.dtype.str, array.shape, len(parts[name])] for name, array in arrays.items()}
    more = {"checksums": checksums} if checksums else {}
    header = json.dumps({"version": VERSION, "arrays": listed, "carried": carried, **more}).encode()
    body = b"".join([header, b"\n", *parts.values()])
    return checksum(body).encode() + body


def checksum_in(data: bytes) -> str:
    """The one that a scratch object starts with."""
    return data[:32].decode("latin-1")


class Unpacked(Mapping[str, NDArray[Any]]):
    """Raises ValueError for bytes that `pack` did not make. Each lookup decompresses its array."""

    def __init__(self, data: bytes) -> None:
        view = memoryview(data)
        if checksum(view[32:]).encode() != data[:32]:
            raise ValueError("its checksum does not match")
        at = data.index(b"\n") + 1
        header = json.loads(data[32:at])
        if header["version"] != VERSION:
            raise ValueError("a newer arrayflow wrote it")
        self.carried: Carried | None = header["carried"]
        self.checksums: Carried = header.get("checksums", {})
        self._arrays = {}
        for name, (dtype, shape, size) in header["arrays"].items():
            self._arrays[name] = (dtype, shape, view[at : at + size])
            at += size

    def __getitem__(self, name: str) -> NDArray[Any]:
        return _decoded(*self._arrays[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def fetched(fetch: Callable[[slice], bytes], names: Sequence[str]) -> dict[str, NDArray[Any]]:
    """Some arrays of a packed object, from ranges of its bytes. It may raise ValueError, but checks no checksum."""
    start = fetch(slice(_FIRST_PIECE))
    while b"\n" not in start and (more := fetch(slice(len(start), 4 * len(start)))):
        start += more
    at = start.index(b"\n") + 1
    listed, spans = json.loads(start[32:at])["arrays"], {}
    for name, (_, _, size) in listed.items():
        spans[name], at = (at, at + size), at + size
    try:
        first, last = min(spans[name][0] for name in names), max(spans[name][1] for name in names)
        data = memoryview(start[first:last] if last <= len(start) else fetch(slice(first, last)))
        return {n: _decoded(listed[n][0], listed[n][1], data[spans[n][0] - first : spans[n][1] - first]) for n in names}
    except (KeyError, RuntimeError) as error:
        raise ValueError("it has changed") from error


def _decoded(dtype: str, shape: Sequence[int], data: memoryview) -> NDArray[Any]:
    from numcodecs import zstd

    return np.frombuffer(zstd.decompress(data) if data else b"", dtype).reshape(shape)
