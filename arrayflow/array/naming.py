"""Lining arrays up by the names of their axes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.masked import unmasked
from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.geometry import Dims, Index


def lined_up(views: list[View]) -> list[View]:
    """Those that have the same names as the first one with names get its order."""
    names = next((view.frame.dims for view in views if all(view.frame.dims)), ())

    def turned(view: View) -> View:
        if view.frame.dims == names or set(view.frame.dims) != set(names):
            return view
        return view.remap(view.map.transpose(tuple(map(view.frame.dims.index, names))))

    return list(map(turned, views))


def without_extra_axes(view: View, dims: Dims) -> View:
    """Drop the view's axes of size one that `dims` lacks, such as the channel of a precomputed volume."""
    own, extra = view.frame.dims, view.box.ndim - len(dims)
    ones = [axis for axis, n in enumerate(view.box.shape) if n == 1 and (own[axis] is None or own[axis] not in dims)]
    dropped = sorted(ones, key=lambda axis: view.frame.role(axis) == "space")[: max(extra, 0)]
    if not dropped:
        return view
    kept = [axis for axis in range(len(own)) if axis not in dropped]
    map = view.map.index(tuple(slice(None) if axis in kept else 0 for axis in range(len(own))))
    return replace(view, map=map, frame=view.frame.take(kept))


def fitted_to(view: View, shape: Index, dims: Dims) -> View:
    """Give the view the axes of another array, as far as reordering by name and axes of size one can do that."""
    view = without_extra_axes(view, dims)
    own = view.frame.dims
    ones = [axis for axis, n in enumerate(shape) if n == 1 and (dims[axis] is None or dims[axis] not in own)]
    added = ones[len(ones) - (len(dims) - len(own)) :] if 0 < len(dims) - len(own) <= len(ones) else []
    rest = [dim for axis, dim in enumerate(dims) if axis not in added]
    if all(rest) and own != tuple(rest) and set(own) == set(rest):
        view = view.remap(view.map.transpose(tuple(map(own.index, rest))))
    key = tuple(None if axis in added else slice(None) for axis in range(len(dims)))
    return view.remap(view.map.index(key)) if added else view


def named_like(data: Any, dims: Dims, url: str) -> NDArray[Any]:
    """The values of `data`, with its axes put in the order of `dims` if both name all their axes."""
    own = getattr(data, "dims", None)
    if not all(dims) or not isinstance(own, tuple) or not all(own) or own == tuple(f"dim_{n}" for n in range(len(own))):
        return unmasked(data)
    own, dims = (
        tuple("channel" if name == "c" and "channel" not in each else name for name in each) for each in (own, dims)
    )
    if extra := [name for name, n in zip(own, data.shape, strict=True) if name not in dims and n != 1]:
        raise ConfigError(
            f"the data has the axis {extra[0]!r}, but this view of {url} has {dims}; rename it, or pass "
            "np.asarray(data) to write by position"
        )
    order = sorted(range(len(own)), key=lambda axis: dims.index(own[axis]) if own[axis] in dims else -1)
    return (
        np.asarray(data).transpose(order).reshape([data.shape[own.index(name)] if name in own else 1 for name in dims])
    )
