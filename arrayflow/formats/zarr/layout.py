"""Reads a Zarr array's metadata."""

from __future__ import annotations

import json
import zlib
from typing import Any

import numpy as np

from arrayflow.formats.compression import Compression
from arrayflow.formats.documents import Document
from arrayflow.formats.layout import Layout, parsing
from arrayflow.formats.spec import Spec
from arrayflow.formats.zarr import general
from arrayflow.formats.zarr.attributes import placement
from arrayflow.formats.zarr.fast import blosc_shuffle, fast_v2, fast_v3, split_codec
from arrayflow.formats.zarr.shards import ZarrSharding
from arrayflow.geometry import Index


class ZarrLayout(Layout):
    def __init__(self, document: Document, attributes: Document, url: str) -> None:
        way_out = "if that names a codec or data type, install the package that gives it to zarr, or else restore it"
        with parsing(url, way_out):
            self._parse(_modernised(document, len(document["shape"])), attributes)

    def key(self, cell: Index) -> str:
        return self._template % cell

    def reshape(self, document: Document, shape: Index) -> None:
        document["shape"] = list(shape)

    def _parse(self, document: Document, attributes: Document) -> None:
        array = general.open_document(document)
        shape = tuple(array.shape)
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        self.keeps_fill = document.get("fill_value") is None
        fill = np.zeros((), dtype) if self.keeps_fill and dtype.kind != "O" else array.fill_value
        self.sharding, shards, index = None, None, None

        if document["zarr_format"] == 3:
            self.metadata_key = "zarr.json"
            keys, settings = split_codec(document["chunk_key_encoding"])
            prefix = ["c"] if keys == "default" else []
            separator: str = settings.get("separator", "/" if keys == "default" else ".")
            chunks = tuple(document["chunk_grid"]["configuration"]["chunk_shape"])
            codecs = document["codecs"]
            name, settings = split_codec(codecs[0])
            is_sharded = len(codecs) == 1 and name == "sharding_indexed"
            if is_sharded and (sharding := ZarrSharding.parse(settings, chunks)):
                self.sharding, index = sharding, sharding.index_span
                shards, chunks, codecs = chunks, tuple(settings["chunk_shape"]), settings["codecs"]
            self.codec = fast_v3(codecs, chunks, dtype) or general.GeneralCodec(document, chunks, dtype, codecs)
            memory_order = ""
        else:
            self.metadata_key = ".zarray"
            prefix, separator = [], document.get("dimension_separator") or "."
            chunks = tuple(document["chunks"])
            codecs = [*(document.get("filters") or []), *filter(None, [document.get("compressor")])]
            self.codec = fast_v2(document, chunks, array.dtype) or general.GeneralCodec(document, chunks, dtype, None)
            memory_order = f"{array.dtype.str}{document.get('order')}"
        if separator not in (".", "/"):
            raise ValueError(f"{separator!r} is no separator of chunk keys")
        if len(chunks) != len(shape) or min(chunks, default=1) < 1:
            raise ValueError(f"chunks {chunks} do not tile the shape {shape}")

        self._template = separator.join([*prefix, *["%d"] * len(shape)]) or "0"
        origin, frame, kind = placement(document, attributes, len(shape))
        fill = np.full((), fill, dtype)[()]
        compression = _compression(codecs, dtype.itemsize)
        format = f"zarr{document['zarr_format']}"
        self.spec = Spec(
            format,
            shape,
            dtype,
            chunks,
            shards,
            fill,
            compression,
            origin,
            frame,
            kind,
            declares_fill=not self.keeps_fill,
        )
        chain = [_meaning(*split_codec(codec), dtype.itemsize) for codec in codecs]
        if isinstance(self.codec, general.GeneralCodec):
            self.settings = f"/{zlib.crc32(json.dumps(codecs, sort_keys=True).encode()):08x}"
        keying = separator.join([*prefix, "0", "0"])
        self.encoding = f"{dtype} {memory_order} {chunks} {shards} {fill} {keying} {chain} {index}"


def _modernised(value: Any, ndim: int) -> Any:
    """The document as today's zarr wants it, from the spellings that writers used before the spec settled."""
    if isinstance(value, list):
        return [_modernised(item, ndim) for item in value]
    if not isinstance(value, dict):
        return value
    changed = {key: _modernised(item, ndim) for key, item in value.items() if key != "attributes"}
    if changed.get("name") == "endian":
        changed["name"] = "bytes"
    if changed.get("name") == "transpose" and (order := changed["configuration"]["order"]) in ("C", "F"):
        changed["configuration"]["order"] = sorted(range(ndim), reverse=order == "F")
    if changed.get("filters") == []:
        changed["filters"] = None
    return changed


def _meaning(name: str, settings: Document, itemsize: int) -> str:
    """What a decoder needs to know of a codec. Levels are left out: any level decodes alike."""
    big = itemsize > 1 and settings.get("endian") == "big"
    return f"{name}{settings.get('order', '')}{'>' if big else ''}"


def _compression(codecs: list[Any], itemsize: int) -> Compression | None:
    for name, settings in map(split_codec, reversed(codecs)):
        if name == "blosc":
            shuffle = blosc_shuffle(settings, itemsize)
            return Compression(name, settings.get("clevel", 5), settings.get("cname", "lz4"), shuffle)
        if name not in ("bytes", "transpose", "crc32c") and not name.startswith("vlen-"):
            return Compression(name, settings.get("level", 0))
    return None
