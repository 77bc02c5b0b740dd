"""Builds the spec of a new array from the keywords of `af.create`, and from an array whose settings it inherits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from arrayflow.array.casting import cast
from arrayflow.array.fitting import check_fits, chosen_format, fitted, usual_compression
from arrayflow.errors import ConfigError, suggest
from arrayflow.formats.compression import parse_compression
from arrayflow.formats.precomputed import rules
from arrayflow.formats.spec import MAX_AXES, MAX_CHUNK_BYTES, WRITABLE_FORMATS, Spec
from arrayflow.geometry import Dims, Frame, Index
from arrayflow.geometry.axes import PerAxis, cell_shape, is_sequence, per_axis, real_numbers, whole_numbers
from arrayflow.geometry.sizes import format_bytes

MAX_SHARD_CHUNKS = 2**20
_SHARDED = ("zarr3", "precomputed")
_DEFAULT_CHUNK_BYTES = 2**20


class SpecOptions(TypedDict, total=False):
    """How a new array is stored. What is left out comes from the array that it takes after, or is a default."""

    dtype: DTypeLike | None
    chunks: PerAxis[int] | None
    shards: PerAxis[int] | None  # None for no shards
    sharding: Mapping[str, Any] | None  # precomputed's own settings, in place of `shards`
    format: Literal["zarr3", "zarr2", "n5", "precomputed"] | None
    compression: str | Mapping[str, Any] | None  # None for no compression
    fill_value: Any
    dims: Sequence[str | None] | None
    origin: PerAxis[int] | None
    voxel_size: PerAxis[float] | None
    units: PerAxis[str | None]
    translation: PerAxis[float] | None
    kind: Literal["image", "labels"] | None


def check_keywords(function: str, given: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise ConfigError(f"{function} has no keyword {name!r}; {suggest(name, known)}")


def checked_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        found: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise ConfigError(f"dtype={dtype!r} is not a NumPy type; give one such as 'uint8' or 'float32'") from None
    if found.kind == "U" and not found.itemsize:
        return np.dtypes.StringDType()
    return found if found.isnative else found.newbyteorder("=")


def checked_dims(dims: Any, ndim: int) -> Dims:
    names = tuple(dims) if is_sequence(dims) or (isinstance(dims, str) and ndim != 1) else (dims,)
    named = [name for name in names if name is not None]
    if len(names) != ndim or not all(isinstance(n, str) and n for n in named) or len(set(named)) < len(named):
        raise ConfigError(f"dims={dims!r} must be {ndim} different names, one for each axis")
    return tuple(None if name is None else str(name) for name in names)


def derive_spec(like: Spec, options: Mapping[str, Any]) -> Spec:
    """A spec of `like`'s shape that inherits whatever `options` does not set, where it applies."""
    shape, ndim = like.shape, len(like.shape)
    if ndim > MAX_AXES:
        raise ConfigError(f"an array has at most {MAX_AXES} axes, not {ndim}")
    chunked = like.format in WRITABLE_FORMATS or like.keeps_chunks
    kind = options.get("kind") or like.kind
    if kind not in ("image", "labels"):
        raise ConfigError(f"kind={kind!r} is not known; {suggest(kind, ['image', 'labels'])}")
    dtype = like.dtype if options.get("dtype") is None else checked_dtype(options["dtype"])
    if dtype.kind in "fc" and like.dtype.kind not in "fc" and not options.get("kind"):
        kind = "image"  # Floats that are computed from labels are no longer labels.
    named = _frame(like.frame, {"dims": options.get("dims")})
    format = chosen_format(replace(like, dtype=dtype, frame=named), options)
    if format == "precomputed":
        options = rules.in_own_order(options, named, shape)
    frame = _frame(like.frame, options)

    usual = like.chunks if chunked else _default_chunks(shape, dtype.itemsize, frame)
    chunks = cell_shape("chunks", options.get("chunks"), frame.dims, shape, usual)
    if options.get("shards") is not None and options.get("chunks") is None:
        # The user chose the shards but not the chunks, so shrink the chunks until they divide the shards.
        chunks = tuple(map(_divisor, cell_shape("shards", options["shards"], frame.dims, shape, chunks), chunks))
    if format == "precomputed":
        chunks = rules.whole_channels(chunks, frame, shape)
    spec = Spec(
        format,
        shape,
        dtype,
        chunks,
        _shards(like, options, format, frame.dims, chunks),
        _fill_value(like, options.get("fill_value"), dtype),
        None,
        whole_numbers("origin", per_axis("origin", options.get("origin"), frame.dims, like.origin), None),
        frame,
        kind,
    )
    spec = fitted(spec, like, options)
    given = parse_compression(options["compression"]) if "compression" in options else usual_compression(spec, like)
    check_fits(spec := replace(spec, compression=given), options)
    if spec.chunk_bytes > MAX_CHUNK_BYTES:
        raise ConfigError(f"chunks={chunks} hold {format_bytes(spec.chunk_bytes)} each; keep them under 2 GB")
    if math.prod(spec.object_shape) > MAX_SHARD_CHUNKS * math.prod(chunks):
        raise ConfigError(f"shards={spec.shards} hold over {MAX_SHARD_CHUNKS:,} chunks each; use larger chunks")
    return spec


def _frame(like: Frame, options: Mapping[str, Any]) -> Frame:
    dims = like.dims if options.get("dims") is None else checked_dims(options["dims"], len(like.dims))

    def given(name: str) -> tuple[Any, ...]:
        return per_axis(name, options.get(name), dims, getattr(like, name))

    sizes, units = real_numbers("voxel_size", given("voxel_size")), given("units")
    if options.get("voxel_size") is not None and 0 in sizes:
        raise ConfigError(f"voxel_size={options['voxel_size']!r} has a zero; give each element a size")
    if not all(unit is None or isinstance(unit, str) for unit in units):
        raise ConfigError(f"units={options['units']!r} must be text, such as 'nanometer', or None")
    shifts, roles = real_numbers("translation", given("translation")), [each for each in like.roles if each[0] in dims]
    return Frame(dims, sizes, tuple(unit or None for unit in units), shifts, tuple(roles))


def _default_chunks(shape: Index, itemsize: int, frame: Frame) -> Index:
    """Near-cubes of up to 1 MiB that hold one time and one channel, where there are other axes to fill."""
    axes = [axis for axis in range(len(shape)) if frame.role(axis) == "space"] or range(len(shape))
    chunks = [1] * len(shape)
    while growing := [axis for axis in reversed(axes) if chunks[axis] < shape[axis] or not shape[axis]]:
        if 2 * math.prod(chunks) * max(itemsize, 1) > _DEFAULT_CHUNK_BYTES:
            break
        axis = min(growing, key=chunks.__getitem__)
        chunks[axis] = min(2 * chunks[axis], shape[axis] or 2**62)
    return tuple(chunks)


def _divisor(number: int, most: int) -> int:
    return next(size for size in range(min(number, most), 0, -1) if number % size == 0)


def _shards(like: Spec, options: Mapping[str, Any], format: str, dims: Dims, chunks: Index) -> Index | None:
    fits = like.shards is not None and not any(map(int.__mod__, like.shards, chunks))
    if "shards" not in options:
        return like.shards if fits and format in _SHARDED and chunks and not like.hashing else None
    if options["shards"] is None or not chunks:
        return None
    if format not in _SHARDED:
        raise ConfigError(f"{format} has no shards; use format='zarr3', or leave shards out")
    whole = tuple(-(-max(n, 1) // chunk) * chunk for n, chunk in zip(like.shape, chunks, strict=True))
    shards = cell_shape("shards", options["shards"], dims, whole, like.object_shape if fits else chunks)
    if format == "precomputed":
        shards = rules.whole_channels(shards, replace(like.frame, dims=dims), like.shape)
    if any(map(int.__mod__, shards, chunks)):
        raise ConfigError(f"shards={shards} do not hold whole chunks of {chunks}; make them a multiple on every axis")
    return shards


def _fill_value(like: Spec, given: Any, dtype: np.dtype[Any]) -> Any:
    if given is None:
        try:
            numeric = like.dtype.kind in "biufc" and dtype.kind in "biufc"
            if like.dtype == dtype or numeric:
                return cast(like.filled(()), dtype, "fill_value")[()]
        except ConfigError:
            pass  # For example, integers cannot inherit a fill value of NaN.
        return np.zeros((), dtype)[()]
    if np.ndim(given) and dtype.names is None:
        raise ConfigError(f"fill_value={given!r} must be one value")
    if isinstance(given, str) and dtype.kind in "fc" and given.lower().lstrip("+-") in ("nan", "inf", "infinity"):
        given = float(given)
    return cast(np.asarray(given, dtype if dtype.kind in "mMV" else None), dtype, "fill_value")[()]
