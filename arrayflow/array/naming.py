"""Lining arrays up by the names of their axes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.geometry import Dims


def lined_up(views: list[View]) -> list[View]:
    """Those that have the same names as the first one with names get its order."""
    names = next((view.frame.dims for view in views if all(view.frame.dims)), ())

    def turned(view: View) -> View:
        if view.frame.dims == names or set(view.frame.dims) != set(names):
            return view
        return view.remap(view.map.transpose(tuple(map(view.frame.dims.index, names))))

    return list(map(turned, views))


def named_like(data: Any, dims: Dims, url: str) -> NDArray[Any]:
    """The values of `data`. If it names all its axes too, as an Array or xarray can, they follow `dims`."""
    own = getattr(data, "dims", None)
    if not all(dims) or not isinstance(own, tuple) or not all(own) or own == tuple(f"dim_{n}" for n in range(len(own))):
        return np.asarray(data)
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
