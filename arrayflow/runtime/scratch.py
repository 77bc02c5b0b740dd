"""The format of intermediate data: named arrays, each compressed alone so that one can be had cheaply.

An object is a 32-character checksum of the rest, a line of JSON, and the arrays.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.identity.encoding import checksum
from arrayflow.stores import Store, Version

VERSION = 1

_FIRST_PIECE, _NEAR = 2**13, 2**16  # The second is how many bytes are cheaper to pass over than another request.

Carried = dict[str, dict[str, Version]]
"""The versions or the checksums of the objects that the arrays came from, by volume and then by key."""


def pack(
    arrays: Mapping[str, NDArray[Any]],
    carried: Carried | None,
    checksums: Carried | None = None,
    is_ranged: bool = False,
) -> bytes:
    from numcodecs import zstd  # slow to import

    parts = {
        name: zstd.compress(array.tobytes(), 1, is_ranged) if array.size else b"" for name, array in arrays.items()
    }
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


class Ranged:
    """A packed object of which only some arrays are fetched. It raises ValueError if that is missing or damaged."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key, first = store, key, store.get(key, slice(_FIRST_PIECE))
        self._version, self._start = first.version, first.data
        while b"\n" not in self._start and len(self._start) < first.size:
            self._start += self._fetch(len(self._start), 8 * len(self._start))
        at = self._start.index(b"\n") + 1
        try:
            header = json.loads(self._start[32:at])
            self.carried: Carried = header["carried"] or {}
            self.checksums: Carried = header.get("checksums", {})
            self._arrays = {}
            for name, (dtype, shape, size) in header["arrays"].items():
                self._arrays[name], at = (at, at + size, dtype, shape), at + size
        except (LookupError, TypeError) as error:
            raise ValueError("its header is damaged") from error

    def arrays(self, names: Sequence[str]) -> Iterator[tuple[str, NDArray[Any]]]:
        """In the order in which they are stored."""
        try:
            places = sorted((*self._arrays[name], name) for name in names)
            data, at = memoryview(self._start), 0
            for number, (start, stop, dtype, shape, name) in enumerate(places):
                if stop > at + len(data):
                    end = stop
                    for later in places[number + 1 :]:
                        end = later[1] if later[0] - end <= _NEAR else end
                    data, at = memoryview(self._fetch(start, end)), start
                yield name, _decoded(dtype, shape, data[start - at : stop - at])
        except (KeyError, RuntimeError, TypeError) as error:
            raise ValueError("it is damaged, or lacks an array") from error

    def _fetch(self, start: int, stop: int) -> bytes:
        if (entry := self._store.get(self._key, slice(start, stop))).version != self._version:
            raise ValueError("it changed while it was read")
        return entry.data


def _decoded(dtype: str, shape: Sequence[int], data: memoryview) -> NDArray[Any]:
    from numcodecs import zstd

    return np.frombuffer(zstd.decompress(data) if data else b"", dtype).reshape(shape)
