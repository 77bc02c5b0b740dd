"""The common codec chains: transpose and bytes, then compressors and crc32c."""

from __future__ import annotations

from typing import Any

import numpy as np

from arrayflow.formats.bytecodecs import SHUFFLES, Blosc, ByteCodec, Bzip2, Crc32c, Deflate, Lz4, Xz, Zstd
from arrayflow.formats.documents import Document
from arrayflow.formats.rawcodec import RawCodec
from arrayflow.geometry import Index


def split_codec(codec: Any) -> tuple[str, Document]:
    """The name and settings of a v3 codec, or of a v2 one."""
    if isinstance(codec, str):
        return codec, {}
    return (codec["id"], codec) if "id" in codec else (codec["name"], codec.get("configuration") or {})


def fast_v3(codecs: list[Any], chunks: Index, dtype: np.dtype[Any]) -> RawCodec | None:
    """The fast codec for a v3 chain, if it has one."""
    chain = [split_codec(codec) for codec in codecs]
    order = tuple(range(len(chunks)))
    while chain and chain[0][0] == "transpose":
        order = tuple(order[axis] for axis in chain.pop(0)[1]["order"])
    if not chain or chain[0][0] != "bytes":
        return None
    stored = dtype.newbyteorder(">" if chain[0][1].get("endian") == "big" else "<")
    return _assemble(chunks, stored, order, chain[1:])


def fast_v2(document: Document, chunks: Index, dtype: np.dtype[Any]) -> RawCodec | None:
    """The fast codec for a v2 array whose stored type is `dtype`, if it has one."""
    compressor = document.get("compressor")
    if document.get("filters") or (compressor and compressor["id"] == "crc32c"):
        return None
    order = tuple(range(len(chunks)))[:: -1 if document.get("order") == "F" else 1]
    return _assemble(chunks, dtype, order, [split_codec(compressor)] if compressor else [])


def _assemble(chunks: Index, dtype: np.dtype[Any], order: Index, chain: list[tuple[str, Document]]) -> RawCodec | None:
    steps = [step for name, settings in chain if (step := byte_codec(name, settings, dtype.itemsize))]
    if dtype.kind not in "biufc" or len(steps) < len(chain):
        return None
    return RawCodec(tuple(chunks[axis] for axis in order), dtype, order, tuple(steps))


def byte_codec(name: str, settings: Document, itemsize: int) -> ByteCodec | None:
    match name:
        case "zstd":
            return Zstd(settings.get("level", 0), settings.get("checksum", False))
        case "gzip" | "zlib":
            return Deflate(settings.get("level", 1), gzip=name == "gzip")
        case "bz2":
            return Bzip2(settings.get("level", 1))
        case "lz4":
            return Lz4()
        case "lzma" if settings.get("format", 1) == 1 and not settings.get("filters"):
            return Xz(6 if settings.get("preset") is None else settings["preset"])
        case "crc32c":
            return Crc32c()
        case "blosc":
            typesize = settings.get("typesize") or itemsize
            shuffle = SHUFFLES.index(blosc_shuffle(settings, typesize))
            cname, level = settings.get("cname", "lz4"), settings.get("clevel", 5)
            return Blosc(cname, level, shuffle, typesize, settings.get("blocksize", 0))
    return None


def blosc_shuffle(settings: Document, typesize: int) -> str:
    shuffle = settings.get("shuffle", 1)
    if shuffle in (-1, None):
        return "bitshuffle" if typesize == 1 else "shuffle"
    return shuffle if isinstance(shuffle, str) else SHUFFLES[shuffle]
