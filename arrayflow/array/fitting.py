"""What each format can hold, and how an array's axes are laid out in it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.errors import ConfigError
from arrayflow.formats.compression import WRITTEN, Compression
from arrayflow.formats.precomputed import rules
from arrayflow.formats.spec import N5_DTYPES, PRECOMPUTED_DTYPES, WRITABLE_FORMATS, ZARR_FORMATS, Spec
from arrayflow.geometry import Box, IndexMap

Arrangement = tuple[int | None, ...]
"""For each stored axis, its position among the caller's axes. None is an axis of size 1 that the caller lacks."""

_DTYPES = {"n5": N5_DTYPES, "precomputed": PRECOMPUTED_DTYPES}


def chosen_format(like: Spec, options: Mapping[str, Any]) -> str:
    """The format that the options ask for, or else that of `like` if it can hold the array, or else Zarr v3."""
    if format := options.get("format"):
        if format not in WRITABLE_FORMATS:
            raise ConfigError(f"arrayflow cannot write format={format!r}; choose from {', '.join(WRITABLE_FORMATS)}")
        return str(format)
    if options.get("sharding") is not None:
        return "precomputed"
    if like.format in WRITABLE_FORMATS and (like.format == "precomputed" or options.get("shards") is None):
        with suppress(ConfigError):
            _check_values(like, options)
            return like.format
    return "zarr3"


def arrangement(spec: Spec) -> Arrangement:
    return rules.arrangement(spec.frame, spec.shape) if spec.format == "precomputed" else tuple(range(len(spec.shape)))


def seen_as(box: Box, axes: Arrangement) -> IndexMap:
    """The map that shows a stored array with the caller's axes."""
    own = tuple(axes.index(axis) if axis in axes else None for axis in range(box.ndim))
    return IndexMap(box, own, (0,) * len(axes), (1,) * len(axes))


def fitted(spec: Spec, like: Spec, options: Mapping[str, Any]) -> Spec:
    """The spec without the inherited settings that its format cannot have."""
    if options.get("sharding") is not None and (spec.format != "precomputed" or options.get("shards") is not None):
        raise ConfigError("sharding= is for format='precomputed', in place of shards=; leave one out")
    if spec.format in ZARR_FORMATS:
        return spec
    _check_values(spec, options)
    spec = replace(spec, fill_value=spec.dtype.type(0))
    if spec.format != "precomputed":
        return spec
    if options.get("sharding") is not None:
        spec = replace(spec, shards=None, hashing=rules.given_hashing(options["sharding"]))
    elif "shards" not in options and spec.chunks == like.chunks:
        spec = replace(spec, hashing=like.hashing)
    inherited = like.format != "precomputed" and options.get("origin") is options.get("translation") is None
    spec, channel = rules.on_grid(spec) if inherited else spec, arrangement(spec)[3]
    return replace(spec, origin=tuple(0 if axis == channel else at for axis, at in enumerate(spec.origin)))


def usual_compression(spec: Spec, like: Spec) -> Compression | None:
    own = like.compression
    if spec.format != "precomputed":
        # A raw precomputed source is only using its format's default, so that is not inherited.
        is_kept = like.format in (*ZARR_FORMATS, "n5") and (own is None or own.suits(spec.format))
        return own if is_kept else Compression.usual("gzip" if spec.format == "n5" else "zstd")
    stored = spec.take(arrangement(spec))
    is_lossy = own is not None and own.name == "jpeg"
    choices = [own] if (like.format, like.kind) == (spec.format, spec.kind) and not is_lossy else []
    choices += [Compression.usual("compressed_segmentation")] if spec.kind == "labels" else []
    fitting = (
        each for each in choices if (not each or each.suits(spec.format)) and not rules.encoding_fault(stored, each)
    )
    return next(fitting, None)


def check_fits(spec: Spec, options: Mapping[str, Any]) -> None:
    if spec.compression and not spec.compression.suits(spec.format):
        choices = ", ".join(WRITTEN[spec.format])
        raise ConfigError(
            f"arrayflow writes no {spec.compression.name} in {spec.format}; choose from {choices} or none"
        )
    if spec.format == "precomputed":
        stored = spec.take(arrangement(spec))
        rules.resolution(stored.frame)
        if fault := rules.encoding_fault(stored, spec.compression):
            raise ConfigError(f"{fault}; choose another compression")
        if stored.shards and options.get("shards") is not None:
            rules.check_shards(stored)


def _check_values(spec: Spec, options: Mapping[str, Any]) -> None:
    if spec.format in ZARR_FORMATS:
        return
    if spec.dtype.name not in _DTYPES[spec.format] or not spec.shape:
        raise ConfigError(
            f"{spec.format} cannot store {spec.dtype} in {len(spec.shape)} axes; give it an axis and a dtype= among "
            f"{', '.join(_DTYPES[spec.format])}, or use Zarr"
        )
    if options.get("fill_value") is not None and np.any(options["fill_value"]):
        raise ConfigError(f"an absent chunk of {spec.format} is always 0; leave fill_value out, or use Zarr")
    arrangement(spec)
