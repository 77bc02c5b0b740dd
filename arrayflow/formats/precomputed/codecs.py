"""The encodings of a chunk, whose axes here are (channel, z, y, x)."""

from __future__ import annotations

import io
import math
import struct
import zlib
from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import require
from arrayflow.formats.bytecodecs import Deflate
from arrayflow.formats.layout import ChunkCodec
from arrayflow.geometry import Index
from arrayflow.stores import Buffer

_GZIP = Deflate(6, gzip=True)


@dataclass(frozen=True)
class Stored(ChunkCodec):
    """An encoding as it is stored: cropped at the volume's edge, and perhaps gzipped."""

    inner: ChunkCodec
    extent: Index
    shape: Index
    limit: int  # the most bytes that the encoding can take
    gzip: Deflate | None

    def decode(self, data: Buffer, spare: NDArray[Any] | None = None) -> NDArray[Any]:
        part = self.inner.decode(self._inflated(data), spare)
        if self.extent == self.shape:
            return part
        chunk = np.zeros(self.shape, part.dtype)
        chunk[tuple(map(slice, self.extent))] = part
        return chunk

    def decode_into(self, data: Buffer, out: NDArray[Any]) -> None:
        if self.extent == self.shape:
            self.inner.decode_into(self._inflated(data), out)
        else:
            out[...] = self.decode(data)

    def encode(self, chunk: NDArray[Any]) -> Buffer:
        data = self.inner.encode(np.ascontiguousarray(chunk[tuple(map(slice, self.extent))]))
        return self.gzip.encode(data) if self.gzip else data

    def _inflated(self, data: Buffer) -> Buffer:
        if self.gzip:
            return self.gzip.decode(data, self.limit, None)
        # CloudVolume uploads with a Content-Encoding, which S3 and copied files leave to the reader.
        if data[:3] == b"\x1f\x8b\x08":
            with suppress(ValueError, zlib.error):  # Raw values can start like that too, but fail the checksum.
                return _GZIP.decode(data, self.limit, None)
        return data


@dataclass(frozen=True)
class _Encoding(ChunkCodec):
    shape: Index
    dtype: np.dtype[Any]

    @abstractmethod
    def decode(self, data: Buffer, spare: NDArray[Any] | None = None) -> NDArray[Any]: ...

    def decode_into(self, data: Buffer, out: NDArray[Any]) -> None:
        out[...] = self.decode(data)


@dataclass(frozen=True)
class _Picture(_Encoding):
    """One image whose rows are those of the chunk. Readers take any width that gives the right number of pixels."""

    level: int

    def _picture(self, chunk: NDArray[Any]) -> NDArray[Any]:
        channels, *_, width = self.shape
        pixels = np.ascontiguousarray(np.moveaxis(chunk, 0, -1))
        return pixels.reshape(-1, width) if channels == 1 else pixels.reshape(-1, width, channels)

    def _check_size(self, width: int, height: int) -> None:
        if width * height != math.prod(self.shape[1:]):
            raise ValueError(f"its image of {width} x {height} is not the size of the chunk")

    def _chunk(self, pixels: NDArray[Any]) -> NDArray[Any]:
        if pixels.dtype != self.dtype or pixels.size != math.prod(self.shape):
            raise ValueError("its image has another depth or other channels than the volume")
        return np.moveaxis(pixels.reshape(*self.shape[1:], -1), -1, 0)


class Jpeg(_Picture):
    """Through Pillow, since imagecodecs fills a cut-off image with grey."""

    def decode(self, data: Buffer, spare: NDArray[Any] | None = None) -> NDArray[Any]:
        with require("PIL.JpegImagePlugin", "files", "JPEG").JpegImageFile(io.BytesIO(data)) as image:
            self._check_size(*image.size)
            image.load()
            return self._chunk(np.asarray(image))

    def encode(self, chunk: NDArray[Any]) -> Buffer:
        file = io.BytesIO()
        require("PIL.Image", "files", "JPEG").fromarray(self._picture(chunk)).save(file, "jpeg", quality=self.level)
        return file.getvalue()


class Png(_Picture):
    """Through imagecodecs, since Pillow cuts several channels of 16 bits down to 8."""

    def decode(self, data: Buffer, spare: NDArray[Any] | None = None) -> NDArray[Any]:
        if data[12:16] != b"IHDR":
            raise ValueError("it is no PNG image")
        self._check_size(*struct.unpack_from(">II", data, 16))
        return self._chunk(require("imagecodecs", "files", "PNG").png_decode(data))

    def encode(self, chunk: NDArray[Any]) -> Buffer:
        return bytes(require("imagecodecs", "files", "PNG").png_encode(self._picture(chunk), self.level))


@dataclass(frozen=True)
class Segmentation(_Encoding):
    block: Index  # (z, y, x)

    def decode(self, data: Buffer, spare: NDArray[Any] | None = None) -> NDArray[Any]:
        self.decode_into(data, out := np.empty(self.shape, self.dtype))
        return out

    def decode_into(self, data: Buffer, out: NDArray[Any]) -> None:
        from arrayflow.kernels import palettes  # Numba is slow to import.

        palettes.decode(data, self.block, out)

    def encode(self, chunk: NDArray[Any]) -> Buffer:
        from arrayflow.kernels import palettes

        return palettes.encode(chunk, self.block)


class Compresso(_Encoding):
    def decode(self, data: Buffer, spare: NDArray[Any] | None = None) -> NDArray[Any]:
        from arrayflow.kernels import compresso

        return compresso.decode(data, self.shape[1:], self.dtype.itemsize).view(self.dtype).reshape(self.shape)

    def encode(self, chunk: NDArray[Any]) -> Buffer:
        raise ValueError("arrayflow does not write compresso")
