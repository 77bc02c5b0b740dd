"""The header of a classic NetCDF file: CDF-1, CDF-2 or CDF-5. It says where each variable's values lie.

The libraries that read these files need a local one, or load all of it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from arrayflow.formats.documents import LIMIT, Document
from arrayflow.formats.files.reader import Entry
from arrayflow.stores.reading import ObjectFile

MAGIC = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_DTYPES = dict(enumerate(("i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"), 1))


def is_classic(file: ObjectFile) -> bool:
    return file.read_at(0, 4) in MAGIC


class Header:
    """Raises ValueError for a file that is damaged or cut off."""

    def __init__(self, file: ObjectFile) -> None:
        self._stream = file.buffered()
        version = self._bytes(4)[3]
        self._width = 8 if version == 5 else 4
        records = self._number()
        dims = [(self._name(), self._number()) for _ in self._items()]
        self.attributes = self._attributes()
        self.variables: dict[str, Entry] = {}
        slabs: dict[str, int] = {}  # the bytes that each variable has in a record
        for _ in self._items():
            name, own = self._name(), [dims[self._number()] for _ in range(self._number())]
            attributes, dtype = self._attributes(), np.dtype(_DTYPES[self._number(4)])
            self._number()  # its size, which overflows for a large variable
            offset = self._number(4 if version == 1 else 8)
            shape = tuple(size or records for _, size in own)
            self.variables[name] = Entry(tuple(dim for dim, _ in own), shape, dtype, attributes, offset)
            if own and not own[0][1]:
                slabs[name] = math.prod(shape[1:]) * dtype.itemsize
        # The slabs of a record are padded, unless there is only one.
        record_size = sum(size + (-size % 4 if len(slabs) > 1 else 0) for size in slabs.values())
        for name, found in self.variables.items():
            size = math.prod(found.shape) * found.dtype.itemsize
            if name in slabs:
                self.variables[name] = replace(found, record_size=record_size)
                size = size and (records - 1) * record_size + slabs[name]
            if size and (found.offset or 0) + size > file.size:
                raise ValueError(f"the file ends before its variable {name} does")

    def _bytes(self, count: int) -> bytes:
        padded = count + -count % 4
        if self._stream.tell() + padded > LIMIT or len(data := self._stream.read(padded)) < padded:
            raise ValueError("its header is cut off, or over the limit of 64 MiB")
        return data[:count]

    def _number(self, width: int | None = None) -> int:
        return int.from_bytes(self._bytes(width or self._width))

    def _name(self) -> str:
        return self._bytes(self._number()).decode(errors="replace")

    def _items(self) -> Iterator[int]:
        self._number(4)  # the kind of list
        return iter(range(self._number()))

    def _attributes(self) -> Document:
        found: Document = {}
        for _ in self._items():
            name, dtype = self._name(), np.dtype(_DTYPES[self._number(4)])
            data = self._bytes(self._number() * dtype.itemsize)
            values = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
            text = data.rstrip(b"\0").decode(errors="replace")
            found[name] = text if dtype.kind == "S" else values[0] if len(values) == 1 else values
        return found
