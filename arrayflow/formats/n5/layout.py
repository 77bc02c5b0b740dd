"""Reads an N5 dataset's metadata."""

from __future__ import annotations

import numpy as np

from arrayflow.formats.bytecodecs import SHUFFLES, Blosc, ByteCodec, Bzip2, Deflate, JavaLz4, Xz, Zstd
from arrayflow.formats.compression import Compression
from arrayflow.formats.documents import Document
from arrayflow.formats.layout import Layout, parsing
from arrayflow.formats.n5.blocks import BlockCodec
from arrayflow.formats.n5.coordinates import placement
from arrayflow.formats.rawcodec import RawCodec
from arrayflow.formats.spec import N5_DTYPES, Spec
from arrayflow.geometry import Index
from arrayflow.geometry.axes import whole_numbers


class N5Layout(Layout):
    metadata_key = "attributes.json"
    is_reversed = True

    def __init__(self, document: Document, url: str) -> None:
        with parsing(f"{url}/{self.metadata_key}"):
            shape = whole_numbers("dimensions", document["dimensions"], 0)
            chunks = whole_numbers("blockSize", document["blockSize"], 1)
            if document["dataType"] not in N5_DTYPES:
                raise ValueError(f"arrayflow does not read the dataType {document['dataType']!r}")
            dtype = np.dtype(document["dataType"])
            # Version 1 had only the name.
            settings = document.get("compression") or document["compressionType"]
            compression, steps = _compression(
                {"type": settings} if isinstance(settings, str) else settings, dtype.itemsize
            )
            self.spec = Spec("n5", shape, dtype, chunks, None, dtype.type(0), compression, *placement(document))
            self.spec.check_stored()
        self.codec = BlockCodec(RawCodec(chunks[::-1], dtype.newbyteorder(">"), tuple(range(len(chunks))), steps))
        self.encoding = f"n5 {dtype} {chunks} {compression and compression.name}"
        self._template = "/".join(["%d"] * len(shape))
        if steps == (JavaLz4(),):
            self.read_only = "Java's lz4"

    def key(self, cell: Index) -> str:
        return self._template % cell[::-1]

    def reshape(self, document: Document, shape: Index) -> None:
        document["dimensions"] = list(shape)


def _compression(settings: Document, itemsize: int) -> tuple[Compression | None, tuple[ByteCodec, ...]]:
    def number(name: str, default: int) -> int:
        return whole_numbers(name, [settings.get(name, default)], None)[0]

    match name := settings["type"]:
        case "raw":
            return None, ()
        case "gzip":
            level, is_zlib = 6 if number("level", -1) < 0 else number("level", 6), bool(settings.get("useZlib"))
            return Compression("zlib" if is_zlib else name, level), (Deflate(level, gzip=not is_zlib),)
        case "bzip2":
            return Compression(name, level := number("blockSize", 9)), (Bzip2(level),)
        case "xz":
            return Compression(name, level := number("preset", 6)), (Xz(level),)
        case "zstd":
            return Compression(name, level := number("level", 3)), (Zstd(level, checksum=False),)
        case "lz4":
            return Compression(name, 0), (JavaLz4(),)
        case "blosc":
            cname, level, shuffle = str(settings.get("cname", "lz4")), number("clevel", 5), number("shuffle", 1)
            shuffle = (2 if itemsize == 1 else 1) if shuffle < 0 else shuffle
            step = Blosc(cname, level, shuffle, itemsize, number("blocksize", 0))
            return Compression(name, level, cname, SHUFFLES[shuffle]), (step,)
    raise ValueError(f"arrayflow does not know the compression {name!r}")
