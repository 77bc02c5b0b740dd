"""NumPy's .npy files."""

from __future__ import annotations

import io
import math
import struct

import numpy as np

from arrayflow.errors import UnsupportedError
from arrayflow.formats.files.reader import FileReader, RawReader
from arrayflow.geometry import Frame
from arrayflow.stores.reading import ObjectFile
from arrayflow.syntax import despite_threads

_MOST_HEADER = 2**20


def open_npy(file: ObjectFile) -> FileReader:
    with file.buffered() as stream:
        major, _ = np.lib.format.read_magic(stream)
        length = int.from_bytes(stream.read(2 if major == 1 else 4), "little")
        if major > 3 or length > _MOST_HEADER:
            raise ValueError(f"its header, of version {major} and {length:,} bytes, is not one that NumPy writes")
        # NumPy has no public reader for version 3, whose header differs only in being UTF-8.
        header = stream.read(length).decode("utf-8" if major == 3 else "latin-1").encode("ascii", "backslashreplace")
        offset = stream.tell()
    sized = struct.pack("<I", len(header)) + header
    shape, fortran, dtype = despite_threads(lambda: np.lib.format.read_array_header_2_0(io.BytesIO(sized)))
    if dtype.hasobject:
        raise UnsupportedError("it holds Python objects; save numbers or text of a fixed width")
    if offset + math.prod(shape) * dtype.itemsize > file.size:
        raise ValueError("it is shorter than its array")
    return RawReader.of("npy", shape, dtype, Frame.plain(len(shape)), offset, "F" if fortran else "C")
