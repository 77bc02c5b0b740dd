"""The `info` of new precomputed volumes, and changes to its scales."""

from __future__ import annotations

import math
from dataclasses import replace

from arrayflow.errors import ConfigError
from arrayflow.formats.documents import Document
from arrayflow.formats.placement import OURS, record
from arrayflow.formats.precomputed.morton import Morton
from arrayflow.formats.precomputed.rules import SHARDING_TYPE, resolution, scale_key
from arrayflow.formats.spec import Spec


def info_document(spec: Spec, key: str) -> Document:
    """A volume of this one scale."""
    name = "raw" if spec.compression is None or spec.compression.name == "gzip" else spec.compression.name
    frame = replace(spec.frame, units=(*(unit or "nm" for unit in spec.frame.units[:3]), spec.frame.units[3]))
    ours = record(replace(spec, frame=frame)) | {"kind": spec.kind}
    scale: Document = {
        "key": key or scale_key(frame),
        "size": list(spec.shape[:3]),
        "voxel_offset": list(spec.origin[:3]),
        "resolution": resolution(frame),
        "chunk_sizes": [list(spec.chunks[:3])],
        "encoding": name,
        OURS: {field: value for field, value in ours.items() if field not in ("dims", "origin")},
    }
    if name == "compressed_segmentation":
        scale["compressed_segmentation_block_size"] = [8, 8, 8]
    elif spec.compression and name != "raw":
        scale["jpeg_quality" if name == "jpeg" else "png_level"] = spec.compression.level
    if spec.shards or spec.hashing:
        morton = Morton.of(spec.shape, spec.chunks)
        if len(morton.bits) > 64:
            raise ConfigError("precomputed shards number their chunks in 64 bits; use larger chunks")
        hashing = spec.hashing or morton.boxes(tuple(map(int.__floordiv__, spec.object_shape, spec.chunks)))
        gzips = spec.compression is not None and name not in ("jpeg", "png")
        encodings = {"minishard_index_encoding": "gzip", "data_encoding": "gzip" if gzips else "raw"}
        scale["sharding"] = {"@type": SHARDING_TYPE, **hashing._asdict(), **encodings}
    return {
        "@type": "neuroglancer_multiscale_volume",
        "type": "segmentation" if spec.kind == "labels" else "image",
        "data_type": spec.dtype.name,
        "num_channels": spec.shape[3],
        "scales": [scale],
    }


def add_scale(info: Document, volume: Document) -> None:
    """Put the one scale of `volume` in its place among those of `info`, which may be empty."""
    (scale,) = volume["scales"]
    if not info:
        info.update(volume)
    others = [each for each in info["scales"] if each.get("key") != scale["key"]]
    at = sum(math.prod(each["resolution"]) <= math.prod(scale["resolution"]) for each in others)
    info["scales"] = [*others[:at], scale, *others[at:]]


def drop_scale(info: Document, key: str) -> None:
    if others := [each for each in info.get("scales", ()) if each.get("key") != key]:
        info["scales"] = others
