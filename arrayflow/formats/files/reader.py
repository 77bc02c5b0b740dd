"""What every file format gives, and the reader for files that are one uncompressed block."""

from __future__ import annotations

import mmap
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame, Index, Ranges


class FileReader(Protocol):
    @property
    def spec(self) -> Spec: ...

    def read(self, fd: int, ranges: Ranges, out: NDArray[Any]) -> int:
        """Fill `out` from the open file, and say how many bytes that read."""


@dataclass(frozen=True, slots=True)
class RawReader:
    spec: Spec
    dtype: np.dtype[Any]  # with the stored byte order
    offset: int
    order: Literal["C", "F"]

    @classmethod
    def of(
        cls, format: str, shape: Index, dtype: np.dtype[Any], frame: Frame, offset: int, order: Literal["C", "F"]
    ) -> RawReader:
        # The smallest read is about a page of one row.
        row = len(shape) - 1 if order == "C" else 0
        chunks = tuple(min(n, 4096 // dtype.itemsize) if axis == row else 1 for axis, n in enumerate(shape))
        return cls(Spec.plain(format, shape, dtype, chunks, frame), dtype, offset, order)

    def read(self, fd: int, ranges: Ranges, out: NDArray[Any]) -> int:
        with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as mapped:
            index: tuple[Any, ...] = tuple(slice(r.start, r.stop, r.step) for r in ranges)
            out[...] = np.ndarray(self.spec.shape, self.dtype, mapped, self.offset, order=self.order)[index]
        return out.nbytes
