"""Arguments that are given for each axis: one value for all, a sequence, or a dict by name."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from arrayflow.errors import ConfigError, suggest
from arrayflow.geometry.box import Box, Index
from arrayflow.geometry.frame import Dims

T = TypeVar("T")
PerAxis: TypeAlias = T | Sequence[T] | Mapping[Any, T]
Axes = str | int | Sequence[str | int]
Region = Box | slice | Sequence[Any] | Mapping[Any, Any]


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def find_axis(name: str, axis: Any, dims: Dims) -> int:
    """The number of an axis that is given by name or number. `name` is the argument, for errors."""
    if is_whole(axis):
        if not -len(dims) <= axis < len(dims):
            raise ConfigError(f"{name} names axis {axis}, but the array has {len(dims)} axes")
        return int(axis) % len(dims)
    if axis is not None and axis in dims:
        return dims.index(axis)
    names = [dim for dim in dims if dim]
    way_out = suggest(axis, names) if names else "its axes have no names, so pass dims= or use axis numbers"
    raise ConfigError(f"{name} names the axis {axis!r}, which the array does not have; {way_out}")


def find_axes(name: str, axes: Any, dims: Dims) -> Index:
    given = () if axes is None else axes if is_sequence(axes) else (axes,)
    found = tuple(find_axis(name, axis, dims) for axis in given)
    if len(set(found)) < len(found):
        raise ConfigError(f"{name}={axes!r} names an axis twice; name each one once")
    return found


def per_axis(name: str, value: Any, dims: Dims, default: Iterable[Any], skip: Index = ()) -> tuple[Any, ...]:
    """One value for each axis. A single value, or a shorter sequence, leaves the axes in `skip` at `default`."""
    values = list(default)
    others = [axis for axis in range(len(dims)) if axis not in skip]
    if isinstance(value, Mapping):
        given = dict(zip(find_axes(name, list(value), dims), value.values(), strict=True))
    elif not is_sequence(value):
        given = {} if value is None else dict.fromkeys(others, value)
    elif len(value) in (len(dims), len(others)):
        given = dict(zip(range(len(dims)) if len(value) == len(dims) else others, value, strict=True))
    elif len(value) == 3 and dims == ("x", "y", "z", "channel"):  # Precomputed's own lists leave out the channel.
        given = dict(enumerate(value))
    else:
        named = f" {dims}" if any(dims) else ""
        raise ConfigError(
            f"{name}={value!r} has {len(value)} values, but the array has {len(dims)} axes{named}; "
            "give one value for each axis, or a dict by axis name"
        )
    return tuple(given.get(axis, values[axis]) for axis in range(len(dims)))


def whole_numbers(name: str, values: Iterable[Any], least: int | None) -> Index:
    values = tuple(values)
    for value in values:
        if not is_whole(value) or (least is not None and value < least) or abs(value) >= 2**62:
            bound = "" if least is None else f" of at least {least}"
            raise ConfigError(f"{name} takes whole numbers{bound} (and under 2**62), not {value!r}")
    return tuple(map(int, values))


def real_numbers(name: str, values: Iterable[Any]) -> tuple[float, ...]:
    values = tuple(values)
    for value in values:
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise ConfigError(f"{name} takes finite numbers, not {value!r}")
    return tuple(map(float, values))


def cell_shape(name: str, value: Any, dims: Dims, shape: Index, default: Index, skip: Index = ()) -> Index:
    """The shape of a chunk, shard or block, where -1 stands for a whole axis."""
    sizes = zip(per_axis(name, value, dims, default, skip), shape, strict=True)
    return whole_numbers(name, (max(n, 1) if is_whole(size) and size == -1 else size for size, n in sizes), 1)


def find_region(region: Any, box: Box, dims: Dims) -> Box:
    """The part of `box` that a region names. A Box is absolute; slices, pairs and "a:b" are relative."""
    if region is None:
        return box
    if isinstance(region, Box):
        if region.ndim != box.ndim:
            raise ConfigError(f"region={region} has {region.ndim} axes, but the target has {box.ndim}")
        found = region.intersect(box)
    else:
        if not isinstance(region, Mapping):
            items = list(region) if is_sequence(region) else [region]
            if len(items) > 1 and all(map(is_whole, items)):
                raise ConfigError(f"region={region!r} is ambiguous; give a slice or [start, stop] for each axis")
            at = next((i for i, item in enumerate(items) if item is ...), len(items))
            given = [*items[:at], *items[at + 1 :]]
            region = [*given[:at], *[None] * (box.ndim - len(given)), *given[at:]]
        spans = list(map(_span, per_axis("region", region, dims, [None] * box.ndim), box.shape))
        found = Box((s.start for s in spans), (s.stop for s in spans)).shift(box.start)
    if box.size and not found.size:
        raise ConfigError(f"region={region} holds no element of the target {box}; choose a part inside it")
    return found


def _span(item: Any, size: int) -> range:
    try:
        if item is None:
            return range(size)
        if is_whole(item):
            return range(size)[item : item + 1 or None]
        ends = [int(end) if end.strip() else None for end in item.split(":")] if isinstance(item, str) else item
        if not isinstance(ends, slice):
            start, stop = ends
            ends = slice(start, stop)
        span = range(size)[ends]
        if span.step == 1:
            return span
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"region takes a slice with no step, [start, stop] or 'start:stop' for an axis, not {item!r}")
