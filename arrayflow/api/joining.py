"""`af.concatenate` and `af.stack`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.api.array import Array, view_of
from arrayflow.array.joining import Joined
from arrayflow.array.naming import lined_up
from arrayflow.array.view import View
from arrayflow.array.volume import HeldVolume
from arrayflow.errors import ConfigError
from arrayflow.geometry.axes import find_axis


def concatenate(arrays: Sequence[Array | NDArray[Any]], axis: int | str = 0) -> Array:
    """Join arrays end to end along an existing axis, without copying them.

    Args:
        arrays: A list of Arrays or NumPy arrays, whose shapes are equal on all other axes.
        axis: The axis to join along, by number or name.

    Returns:
        A lazy view, with NumPy's common dtype and the coordinates of the first array. Writes go to the arrays under it.

    Example:
        >>> a = af.create("a.zarr", 2, dtype="uint8", fill_value=1)
        >>> b = af.create("b.zarr", 3, dtype="uint8", fill_value=2)
        >>> af.concatenate([a, b]).read().tolist()
        [1, 1, 2, 2, 2]
    """
    views = _views("concatenate", arrays)
    return _joined(views, find_axis("axis", axis, views[0].frame.dims))


def stack(arrays: Sequence[Array | NDArray[Any]], axis: int = 0, *, dim: str | None = None) -> Array:
    """Join arrays of one shape along a new axis, without copying them.

    Args:
        arrays: A list of Arrays or NumPy arrays.
        axis: The position of the new axis in the result.
        dim: A name for the new axis.

    Returns:
        A lazy view, with NumPy's common dtype and the coordinates of the first array. Writes go to the arrays under it.

    Example:
        >>> days = [af.create(f"day{n}.zarr", (4, 6), dtype="uint8", dims=("y", "x")) for n in range(3)]
        >>> movie = af.stack(days, dim="time")
        >>> movie.shape, movie.dims
        ((3, 4, 6), ('time', 'y', 'x'))
    """
    views = _views("stack", arrays)
    if len({view.box.shape for view in views}) > 1:
        raise ConfigError(f"stack needs arrays of one shape, but got {_shapes(views)}; slice them to match")
    at = find_axis("axis", axis, (None,) * (views[0].box.ndim + 1))
    return _joined([view.remap(view.map.index((*[slice(None)] * at, None))) for view in views], at, dim)


def _views(function: str, arrays: Any) -> list[View]:
    given = list(arrays) if isinstance(arrays, list | tuple) else []
    if not given or not all(isinstance(each, Array | np.ndarray) for each in given):
        raise ConfigError(f"{function} takes a list of one or more Arrays or NumPy arrays; open paths with af.open")
    return lined_up([view_of(each) if isinstance(each, Array) else View.of(HeldVolume(each)) for each in given])


def _joined(views: list[View], axis: int, dim: str | None = None) -> Array:
    if len({(view.box.ndim, view.box.shape[:axis], view.box.shape[axis + 1 :]) for view in views}) > 1:
        raise ConfigError(f"the shapes {_shapes(views)} differ on other axes than {axis}; slice them to match")
    try:
        dtype = np.result_type(*{view.dtype for view in views})
    except TypeError as error:
        raise ConfigError(f"the arrays have no common dtype ({error}); convert them with astype()") from None
    parts = [part for view in views for part in _flattened(view, axis)]
    parts = [view if view.dtype == dtype else replace(view, casts=(*view.casts, dtype)) for view in parts]
    return Array(View.of(Joined(parts, axis, dim or views[0].frame.dims[axis])))


def _flattened(view: View, axis: int) -> Sequence[View]:
    """The inputs of a whole concatenation along `axis`, or else the view itself. So joins in a loop do not nest."""
    volume = view.volume
    is_whole = isinstance(volume, Joined) and volume.axis == axis and view.map == View.of(volume).map
    return volume.inputs if is_whole and not view.casts else [view]


def _shapes(views: list[View]) -> str:
    return ", ".join(map(str, dict.fromkeys(view.box.shape for view in views)))
