"""What zarr-python does for us: data types, fill values, and the codec chains that the fast path lacks.

Everything goes through an array of one chunk in memory, because that takes only zarr's public API.
"""

from __future__ import annotations

import json
import math
import threading
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.core.buffer import default_buffer_prototype
from zarr.storage import MemoryStore

from arrayflow.formats.bytecodecs import ByteCodec
from arrayflow.formats.documents import Document
from arrayflow.formats.layout import ChunkCodec
from arrayflow.formats.zarr.fast import byte_codec, split_codec
from arrayflow.geometry import Index
from arrayflow.stores import Buffer

MOST_TEXT_BYTES = 2**28


def open_document(document: Document, objects: dict[str, Any] | None = None) -> zarr.Array[Any]:
    """The array that a metadata document describes, with its chunks in `objects`."""
    objects = {} if objects is None else objects
    version = document["zarr_format"]
    objects["zarr.json" if version == 3 else ".zarray"] = _buffer(json.dumps(document).encode())
    return zarr.open_array(MemoryStore(objects), mode="r+", zarr_format=version)


def type_document(dtype: np.dtype[Any], fill_value: Any, version: Any) -> Document:
    """The metadata of a small uncompressed array of that type."""
    objects: dict[str, Any] = {}
    zarr.create_array(
        MemoryStore(objects), shape=(1,), dtype=dtype, fill_value=fill_value, zarr_format=version, compressors=None
    )
    document: Document = json.loads(objects["zarr.json" if version == 3 else ".zarray"].to_bytes())
    return document


class GeneralCodec(ChunkCodec):
    def __init__(self, document: Document, chunks: Index, dtype: np.dtype[Any], codecs: list[Any] | None) -> None:
        if document["zarr_format"] == 3:
            self._key = ".".join(["c", *"0" * len(chunks)])
            layout: Document = {
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
                "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
                "codecs": codecs,
                "attributes": {},
            }
        else:
            self._key = ".".join("0" * max(len(chunks), 1))
            layout = {"dimension_separator": "."}
        self._document = {**document, **layout, "shape": chunks}
        self._guards = _guards(codecs or [document.get("compressor")])
        # Filters may widen the elements, and those of text have no size.
        fixed = dtype.kind not in "OT"
        self._limit = math.prod(chunks) * max(2 * dtype.itemsize, 16) + 2**16 if fixed else MOST_TEXT_BYTES
        self._threads = threading.local()

    def decode(self, data: Buffer, spare: NDArray[Any] | None = None) -> NDArray[Any]:
        inflated = data
        for guard in self._guards:
            inflated = guard.decode(inflated, self._limit, None)
        array, objects = self._array()
        objects[self._key] = _buffer(bytes(data))
        try:
            return np.asarray(array[...], array.dtype)
        finally:
            del objects[self._key]

    def decode_into(self, data: Buffer, out: NDArray[Any]) -> None:
        out[...] = self.decode(data)

    def encode(self, chunk: NDArray[Any]) -> Buffer:
        array, objects = self._array()
        array[...] = chunk
        encoded: bytes = objects.pop(self._key).to_bytes()
        return encoded

    def _array(self) -> tuple[zarr.Array[Any], dict[str, Any]]:
        if not hasattr(self._threads, "array"):
            self._threads.objects = {}
            array = open_document(self._document, self._threads.objects)
            self._threads.array = array.with_config({"write_empty_chunks": True})
        return self._threads.array, self._threads.objects

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_threads": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _threads=threading.local())


def _guards(codecs: list[Any]) -> list[ByteCodec]:
    """Our own decoders for the last codecs of a chain. They go first, since zarr's inflate without a limit."""
    found = []
    for name, settings in map(split_codec, filter(None, reversed(codecs))):
        if (step := byte_codec(name.removeprefix("numcodecs."), settings, 1)) is None or "location" in settings:
            break
        found.append(step)
    return found


def _buffer(data: bytes) -> Any:
    return default_buffer_prototype().buffer.from_bytes(data)
