"""NumPy's .npy files."""

from __future__ import annotations

import numpy as np

from arrayflow.formats.files.reader import FileReader, RawReader
from arrayflow.geometry import Frame


def open_npy(path: str) -> FileReader:
    mapped = np.lib.format.open_memmap(path, mode="r")
    frame = Frame.plain(mapped.ndim)
    return RawReader.of(
        "npy", mapped.shape, mapped.dtype, frame, mapped.offset, "C" if mapped.flags.c_contiguous else "F"
    )
