"""What describes an array in any format."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.formats.compression import Compression
from arrayflow.geometry import Box, Frame, Index

ZARR_FORMATS = ("zarr3", "zarr2")
WRITABLE_FORMATS = (*ZARR_FORMATS, "n5", "precomputed")
_SMALL_INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32")
N5_DTYPES = (*_SMALL_INTEGERS, "uint64", "int64", "float32", "float64")
PRECOMPUTED_DTYPES = (*_SMALL_INTEGERS, "uint64", "float32")
MAX_AXES = 32
MAX_CHUNK_BYTES = 2**31 - 2**24  # The compressors count in 32 bits.


class Hashing(NamedTuple):
    """How sharded precomputed assigns chunks to shards."""

    hash: str
    preshift_bits: int
    minishard_bits: int
    shard_bits: int

    def __str__(self) -> str:
        """This text is hashed into receipts, so it must stay as it is when a name changes."""
        return (
            f"Hashing(hash={self.hash!r}, preshift_bits={self.preshift_bits}, "
            f"minishard_bits={self.minishard_bits}, shard_bits={self.shard_bits})"
        )


@dataclass(frozen=True, slots=True, eq=False)
class Spec:
    format: str
    shape: Index
    dtype: np.dtype[Any]
    chunks: Index
    shards: Index | None
    fill_value: Any
    compression: Compression | None
    origin: Index
    frame: Frame
    kind: str = "image"
    hashing: Hashing | None = None
    """Set for hash-sharded precomputed, where one shard holds chunks from all over the volume. `shards` is then the
    largest box that always lies inside one shard.
    """
    declares_fill: bool = True
    """False for Zarr v2's fill value of null, which xarray needs of a variable that has no missing values."""
    keeps_chunks: bool = False
    """For a source in a format that arrayflow only reads: whether a copy should inherit its chunk shape."""
    is_revised: bool = False
    """Whether the first release read this source differently, so that outputs which it made may need repair."""

    @classmethod
    def plain(cls, format: str, shape: Index, dtype: np.dtype[Any], chunks: Index, frame: Frame) -> Spec:
        """The spec of a source whose format has no shards, fill value or origin."""
        fill = np.zeros((), dtype)[()]
        chunks = tuple(max(n, 1) for n in chunks)
        dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
        return cls(format, shape, dtype, chunks, None, fill, None, (0,) * len(shape), frame)

    def take(self, axes: tuple[int | None, ...]) -> Spec:
        """The spec with those axes, where None stands for a new one of size 1."""

        def along(values: Index, new: int) -> Index:
            return tuple(new if axis is None else values[axis] for axis in axes)

        return replace(
            self,
            shape=along(self.shape, 1),
            chunks=along(self.chunks, 1),
            shards=self.shards and along(self.shards, 1),
            origin=along(self.origin, 0),
            frame=self.frame.take(axes),
        )

    def with_dtype(self, dtype: np.dtype[Any]) -> Spec:
        """The spec for other values in the same places. Their fill value is zero, unless the dtype stays."""
        if dtype == self.dtype:
            return self
        return replace(
            self, dtype=dtype, fill_value=np.zeros((), dtype)[()], kind=self.kind if dtype.kind in "iu" else "image"
        )

    def check_stored(self) -> None:
        """Raise ValueError for sizes that no stored array can have."""
        if not 0 < len(self.shape) == len(self.chunks) <= MAX_AXES:
            raise ValueError(f"chunks {self.chunks} do not tile the shape {self.shape}, of 1 to {MAX_AXES} axes")
        if self.chunk_bytes > MAX_CHUNK_BYTES:
            raise ValueError(f"chunks of {self.chunks} are over the limit of 2 GB")

    @property
    def box(self) -> Box:
        return Box.of(self.shape, self.origin)

    @property
    def object_shape(self) -> Index:
        """The shape of a stored object: a shard, or a chunk if there are none."""
        return self.chunks if self.shards is None else self.shards

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def object_bytes(self) -> int:
        return math.prod(self.object_shape) * self.dtype.itemsize

    def filled(self, shape: Index) -> NDArray[Any]:
        return np.full(shape, self.fill_value, self.dtype)

    def all_fill(self, shape: Index) -> NDArray[Any]:
        """Like `filled`, but a read-only broadcast of one value. A write sees at once that it need store nothing."""
        return np.broadcast_to(self.filled(()), shape)

    def is_fill(self, data: NDArray[Any]) -> bool:
        """Whether `data` holds only the fill value."""
        data, fill = self._comparable(data)
        if data.flat[0] != fill or data.flat[-1] != fill:
            return False
        if not any(data.strides):
            return True
        if data.dtype.kind == "u" and not fill:
            return not data.max()  # It needs no temporary.
        return bool((data == fill).all())

    def equals_fill(self, data: NDArray[Any]) -> NDArray[np.bool_]:
        data, fill = self._comparable(data)
        equal: NDArray[np.bool_] = data == fill
        return equal

    def _comparable(self, data: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        fill, size = self.filled(()), self.dtype.itemsize
        if self.dtype.kind in "OT":
            return data, fill
        # By bits, so that NaN is equal to itself and -0.0 is not equal to 0.0.
        bits = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
        return data.view(bits), fill.view(bits)

    def facts(self) -> dict[str, str]:
        """Everything but the shape, as text that compares and reads well."""
        return {
            "format": self.format,
            "dtype": str(self.dtype),
            "chunks": str(self.chunks),
            "shards": str(self.shards),
            "sharding": str(self.hashing),
            "fill_value": str(self.fill_value) if self.declares_fill else "null",
            "compression": str(self.compression),
            "origin": str(self.origin),
            "dims": str(self.frame.dims),
            "voxel_size": str(self.frame.voxel_size),
            "units": str(self.frame.units),
            "translation": str(self.frame.translation),
            "kind": self.kind,
        }
