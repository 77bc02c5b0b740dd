"""What a new precomputed volume can be."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.errors import ConfigError, suggest
from arrayflow.formats.compression import Compression
from arrayflow.formats.precomputed.morton import Morton, checked_hashing
from arrayflow.formats.spec import Hashing, Spec
from arrayflow.formats.units import nanometers
from arrayflow.geometry import Frame, Index

DIMS = ("x", "y", "z", "channel")
SHARDING_TYPE = "neuroglancer_uint64_sharded_v1"
MOST_JPEG_SIDE = 65_500


def arrangement(frame: Frame, shape: Index) -> tuple[int | None, ...]:
    """The axis that becomes x, y, z and channel: by name, and those with none in that order. None is a new one."""
    found: dict[str, int] = {}
    for axis, dim in enumerate(frame.dims):
        name = "channel" if frame.role(axis) == "channel" else (dim or "").lower()
        if name in DIMS:
            found.setdefault(name, axis)
    unnamed = [axis for axis, dim in enumerate(frame.dims) if dim is None]
    found |= dict(zip([name for name in DIMS if name not in found], unnamed, strict=False))
    if any(n != 1 for axis, n in enumerate(shape) if axis not in found.values()):
        raise ConfigError(
            f"precomputed has the axes {DIMS}, but this array has {frame.dims}; "
            "rename them with dims=, take one index of the others, or choose another format"
        )
    return tuple(map(found.get, DIMS))


def in_own_order(options: Mapping[str, Any], frame: Frame, shape: Index) -> Mapping[str, Any]:
    """Values for x, y and z, or for those and the channel, in place of one for each of an array's own axes."""
    axes, found = arrangement(frame, shape), dict(options)
    for name in ("chunks", "shards", "origin", "voxel_size", "units", "translation"):
        value = options.get(name)
        if name in ("origin", "voxel_size", "units", "translation") and np.isscalar(value):
            found[name] = {axis: value for axis in axes[:3] if axis is not None}
        elif isinstance(value, list | tuple) and len(value) in (3, 4) and len(value) != len(shape):
            found[name] = {axis: each for axis, each in zip(axes, value, strict=False) if axis is not None}
    return found


def whole_channels(cell: Index, frame: Frame, shape: Index) -> Index:
    channel = arrangement(frame, shape)[3]
    return tuple(max(shape[axis], 1) if axis == channel else size for axis, size in enumerate(cell))


def resolution(frame: Frame) -> list[float]:
    """In nanometres, which sizes with no unit are taken to be."""
    found = []
    for size, unit in zip(frame.voxel_size[:3], frame.units, strict=False):
        if (factor := nanometers(unit or "nm")) is None or not size:
            raise ConfigError(
                f"precomputed needs lengths on x, y and z, not {size} {unit or 'nm'}; pass voxel_size= and units="
            )
        found.append(float(f"{abs(size) * factor:.15g}"))
    return found


def scale_key(frame: Frame) -> str:
    return "_".join(f"{size:.9g}" for size in resolution(frame))


def encoding_fault(spec: Spec, compression: Compression | None) -> str | None:
    """Why chunks of (x, y, z, channel) cannot have that encoding."""
    dtype, channels = spec.dtype.name, spec.shape[3]
    match compression and compression.name:
        case "jpeg" if dtype != "uint8" or channels not in (1, 3) or spec.kind == "labels":
            return "jpeg is lossy, and takes images of uint8 with 1 or 3 channels"
        case "jpeg" if max(spec.chunks[0], spec.chunks[1] * spec.chunks[2]) > MOST_JPEG_SIDE:
            return f"jpeg takes chunks with at most {MOST_JPEG_SIDE:,} rows"
        case "png" if dtype not in ("uint8", "uint16") or channels > 4:
            return "png takes uint8 or uint16 with up to 4 channels"
        case "compressed_segmentation" if dtype not in ("uint32", "uint64"):
            return "compressed_segmentation takes uint32 or uint64"
        case "compressed_segmentation" if spec.chunk_bytes > channels * 2**25:
            return "compressed_segmentation takes chunks of up to 32 MiB"
        case "gzip" if spec.shards is None and spec.hashing is None:
            return "precomputed has gzip only inside shards"
    return None


def given_hashing(settings: Any) -> Hashing:
    if not isinstance(settings, Mapping):
        raise ConfigError(f"sharding={settings!r} must be a dict of {', '.join(Hashing._fields)}")
    for name in set(settings) - {*Hashing._fields, "@type"}:
        raise ConfigError(f"sharding has no setting {name!r}; {suggest(name, Hashing._fields)}")
    try:
        return checked_hashing({"hash": "identity", **dict.fromkeys(Hashing._fields[1:], 0), **settings})
    except ValueError as error:
        raise ConfigError(f"sharding={dict(settings)!r}: {error}") from None


def check_shards(spec: Spec) -> None:
    """Shards double along x, y and z in turn, so not every box can be one."""
    assert spec.shards is not None
    morton = Morton.of(spec.shape, spec.chunks)
    wanted = tuple(map(int.__floordiv__, spec.shards, spec.chunks))
    found = morton.together(morton.boxes(wanted))
    if any(min(a, n) != min(b, n) for a, b, n in zip(wanted, found, morton.grid, strict=False)):
        nearest = dict(zip(DIMS, map(int.__mul__, found, spec.chunks), strict=False))
        raise ConfigError(f"precomputed shards double along x, y and z in turn; pass shards={nearest}, for example")


def on_grid(spec: Spec) -> Spec:
    """Viewers know only `voxel_offset`, so a translation of whole voxels goes there."""
    steps = [
        shift / size if size > 0 else 0
        for shift, size in zip(spec.frame.translation, spec.frame.voxel_size, strict=True)
    ]
    whole = [round(n) if abs(n - round(n)) < 1e-6 and abs(n) < 2**52 else 0 for n in steps]
    whole = [0 if spec.frame.role(axis) != "space" else n for axis, n in enumerate(whole)]
    rest = tuple(0.0 if n else shift for n, shift in zip(whole, spec.frame.translation, strict=True))
    return replace(
        spec, origin=tuple(map(int.__add__, spec.origin, whole)), frame=replace(spec.frame, translation=rest)
    )
