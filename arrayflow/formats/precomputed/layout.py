"""Reads one scale of a precomputed volume's `info`."""

from __future__ import annotations

import math
import re
from dataclasses import replace

import numpy as np

from arrayflow.formats.bytecodecs import Deflate
from arrayflow.formats.compression import Compression
from arrayflow.formats.documents import Document
from arrayflow.formats.layout import ChunkCodec, Layout, parsing
from arrayflow.formats.placement import OURS, read_record
from arrayflow.formats.precomputed import codecs
from arrayflow.formats.precomputed.morton import Morton, checked_hashing
from arrayflow.formats.precomputed.rules import DIMS, SHARDING_TYPE, resolution
from arrayflow.formats.precomputed.shards import PrecomputedSharding
from arrayflow.formats.precomputed.suffixes import SuffixedStore
from arrayflow.formats.rawcodec import RawCodec
from arrayflow.formats.spec import PRECOMPUTED_DTYPES, Spec
from arrayflow.geometry import Frame, Index
from arrayflow.geometry.axes import real_numbers, whole_numbers
from arrayflow.stores import Store

_ENCODINGS = ("raw", "jpeg", "png", "compressed_segmentation", "compresso")
_MOST_BLOCK = 2**21


class PrecomputedLayout(Layout):
    metadata_key = "info"
    is_reversed = True
    resizable = False  # The names of edge chunks, and the ids in shards, depend on the size.
    sharding: PrecomputedSharding | None
    _gzip: Deflate | None = None  # around each chunk of a shard
    _block: Index = ()  # of compressed_segmentation

    def __init__(self, info: Document, path: str, url: str) -> None:
        self.path, self._codecs = path, dict[Index, codecs.Stored]()
        with parsing(f"{url.removesuffix(f'/{path}')}/info"):
            self._parse(info, next(scale for scale in info["scales"] if scale.get("key") == path))

    def key(self, cell: Index) -> str:
        spec, cell = self.spec, cell[:0:-1]
        if self.sharding:
            first = (n * shard // chunk for n, shard, chunk in zip(cell, spec.object_shape, spec.chunks, strict=False))
            return self.sharding.key(self.sharding.morton.id(*first))
        axes = zip(cell, spec.chunks, spec.origin, spec.shape, strict=False)
        return "_".join(
            [f"{first + n * chunk}-{first + min(n * chunk + chunk, size)}" for n, chunk, first, size in axes]
        )

    def cell(self, key: str) -> Index | None:
        spec = self.spec
        if self.sharding and spec.shards and (shard := re.fullmatch(r"([0-9a-f]+)\.shard", key)):
            hashing, bits = self.sharding.hashing, self.sharding.morton.bits
            number = int(shard[1], 16) << (hashing.preshift_bits + hashing.minishard_bits)
            cells = [
                sum((number >> at & 1) << bit for at, (a, bit) in enumerate(bits) if a == axis) for axis in range(3)
            ]
            firsts = map(int.__mul__, cells, spec.chunks)
        elif not self.sharding and (ends := re.match("_".join([r"(-?[0-9]+)--?[0-9]+"] * 3), key)):
            firsts = map(int.__sub__, map(int, ends.groups()), spec.origin)  # A suffix such as .gz may follow.
        else:
            return None
        return 0, *reversed(list(map(int.__floordiv__, firsts, spec.object_shape)))

    def reshape(self, document: Document, shape: Index) -> None:
        if shape != self.spec.shape:
            raise ValueError("a precomputed scale keeps its size")

    def codec_at(self, cell: Index) -> ChunkCodec:
        spec = self.inner
        return self._codec(
            tuple(map(min, spec.chunks, map(int.__sub__, spec.shape, map(int.__mul__, cell, spec.chunks))))
        )

    def objects(self, store: Store) -> Store:
        return store if self.sharding else SuffixedStore(store, self._codec(self.inner.chunks).limit)

    def _parse(self, info: Document, scale: Document) -> None:
        if info["data_type"].lower() not in PRECOMPUTED_DTYPES:
            raise ValueError(f"arrayflow does not read the data_type {info['data_type']!r}")
        dtype, channels = np.dtype(info["data_type"].lower()), whole_numbers("num_channels", [info["num_channels"]], 1)
        shape = _triple("size", scale["size"], 0) + channels
        chunks = _triple("chunk_sizes", scale["chunk_sizes"][0], 1) + channels
        origin = (*_triple("voxel_offset", scale.get("voxel_offset", [0, 0, 0]), None), 0)
        kind = "labels" if info.get("type") == "segmentation" else "image"
        if scale is not info["scales"][0] and OURS in scale:  # Added levels may be of another kind.
            kind = read_record(scale, 4).kind
        self._name = scale["encoding"].lower()
        compression = self._compression(scale, dtype.name)
        spec = Spec(
            "precomputed", shape, dtype, chunks, None, dtype.type(0), compression, origin, _frame(info, scale), kind
        )
        spec.check_stored()
        if settings := scale.get("sharding"):
            spec = self._sharded(spec, settings)
        elif len(scale["chunk_sizes"]) > 1:
            self.read_only = "a copy of the data for each of several chunk_sizes"
        self.spec = spec
        self.codec = self._codec(self.inner.chunks)
        sharding = self.sharding and f"({self.sharding.hashing}, {self.sharding.gzips_index}, {bool(self._gzip)})"
        self.encoding = f"precomputed {dtype} {shape} {origin} {chunks} {self._name} {self._block} {sharding}"

    def _compression(self, scale: Document, dtype: str) -> Compression | None:
        if self._name not in _ENCODINGS:
            raise ValueError(f"arrayflow does not know the encoding {self._name!r}")
        if self._name == "compresso":
            self.read_only = "the compresso encoding"
        if self._name == "compressed_segmentation":
            self._block = _triple("compressed_segmentation_block_size", scale["compressed_segmentation_block_size"], 1)
            if dtype not in ("uint32", "uint64") or math.prod(self._block) > _MOST_BLOCK:
                raise ValueError("compressed_segmentation takes uint32 or uint64, in blocks of up to 2**21 elements")
        usual = Compression.usual(self._name)
        level = whole_numbers("level", [scale.get("jpeg_quality" if self._name == "jpeg" else "png_level", -1)], None)[
            0
        ]
        return None if self._name == "raw" else usual if level < 0 else replace(usual, level=level)

    def _sharded(self, spec: Spec, settings: Document) -> Spec:
        if settings["@type"] != SHARDING_TYPE:
            raise ValueError(f"arrayflow does not know the sharding {settings['@type']!r}")
        encodings = [settings.get(name, "raw") for name in ("data_encoding", "minishard_index_encoding")]
        for encoding in set(encodings) - {"raw", "gzip"}:
            raise ValueError(f"arrayflow does not know the encoding {encoding!r} in shards")
        morton, hashing = Morton.of(spec.shape, spec.chunks), checked_hashing(settings)
        if len(morton.bits) > 64:
            raise ValueError("its chunks are too many for ids of 64 bits")
        self.sharding = PrecomputedSharding(morton, hashing, encodings[1] == "gzip")
        if encodings[0] == "gzip":
            self._gzip = Deflate((usual := Compression.usual("gzip")).level, gzip=True)
            spec = replace(spec, compression=spec.compression or usual)
        shards = tuple(map(int.__mul__, spec.chunks, (*morton.together(hashing), 1)))
        return replace(spec, shards=shards, hashing=hashing if morton.scatters(hashing) else None)

    def _codec(self, extent: Index) -> codecs.Stored:
        if extent not in self._codecs:
            dtype, compression = self.spec.dtype, self.spec.compression
            size, level = math.prod(extent) * dtype.itemsize, compression.level if compression else 0
            inner: ChunkCodec
            match self._name:
                case "raw":
                    inner = RawCodec(extent, dtype.newbyteorder("<"), (0, 1, 2, 3), ())
                case "compressed_segmentation":
                    inner = codecs.Segmentation(extent, dtype, self._block[::-1])
                case "compresso":
                    inner = codecs.Compresso(extent, dtype)
                case _:
                    inner = (codecs.Jpeg if self._name == "jpeg" else codecs.Png)(extent, dtype, level)
            limit = size if self._name == "raw" else 8 * size + 32 * math.prod(self._block) + 2**16
            self._codecs[extent] = codecs.Stored(inner, extent, self.inner.chunks, limit, self._gzip)
        return self._codecs[extent]


def _triple(name: str, values: object, least: int | None) -> Index:
    if not isinstance(values, list) or len(values) != 3:
        raise ValueError(f"{name} is not a list of three numbers")
    return whole_numbers(name, values, least)


def _frame(info: Document, scale: Document) -> Frame:
    """The voxels of all scales start at one corner, so a coarser one's centres lie further in."""
    finest, own = (real_numbers("resolution", each["resolution"]) for each in (info["scales"][0], scale))
    if len(own) != 3:
        raise ValueError("resolution is not a list of three numbers")
    ours = read_record(scale, 4).frame
    # Our record is exact, but another tool may have changed the resolution since.
    if OURS in scale and resolution(ours) == list(own):
        return replace(ours, dims=DIMS)
    shifts = ((size - fine) / 2 for size, fine in zip(own, finest, strict=True))
    return Frame(DIMS, (*own, 1.0), ("nm", "nm", "nm", None), (*shifts, 0.0))
