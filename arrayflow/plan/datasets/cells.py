"""Keeps the bounds of a dataset's cells, and the attributes that describe its grid, true when cells are joined."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.inheriting import warn_of_lost
from arrayflow.datasets import links
from arrayflow.datasets.dataset import MOST_HELD, Dataset, Variable
from arrayflow.formats import positions
from arrayflow.formats.conventions import is_longitude, numbers
from arrayflow.formats.positions import Along, Move

Ends = tuple[NDArray[np.intp], NDArray[np.intp]]
"""For each new cell along a dimension, the first and the last of the old cells in it."""

_RESOLUTION = re.compile(
    r"geospatial_\w+_resolution|spatial_resolution|nominal_resolution|(lat|lon)\w*_(step|resolution)"
)
_SAMPLED = 64  # cells along each dimension, from which the order of the vertices is told


def bounded(source: Dataset) -> dict[str, Variable]:
    """For each variable of bounds, the coordinate that it bounds."""
    pairs = ((name, each) for each in source.variables.values() for name in links.named_by(each.attrs, *links.BOUNDS))
    return {name: each for name, each in pairs if name in source.variables and name not in source.sizes}


def joined_bounds(bounds: Variable, coordinate: Variable, ends: Mapping[str, Ends]) -> Variable | None:
    """Each vertex of a new cell is that of the old cell in its corner. None unless cells have two or four."""
    vertices = [dim for dim in bounds.dims if dim not in coordinate.dims]
    if len(vertices) != 1 or bounds.view.box.size > MOST_HELD or bounds.is_text:
        return None
    dims = (*(dim for dim in bounds.dims if dim not in vertices), *vertices)
    stored = bounds.transposed(dims).read()
    if stored.shape[-1] not in (2, 4) or (stored.shape[-1] == 4 and stored.ndim < 3):
        return None
    sample = bounds.coding.decode(stored[(slice(_SAMPLED),) * (stored.ndim - 1)]).astype(float)
    for axis, dim in enumerate(dims[:-1]):
        if dim in ends:
            is_far = _far_vertices(np.moveaxis(sample, axis, 0), is_longitude(coordinate.attrs))
            stored = np.where(is_far, stored.take(ends[dim][1], axis), stored.take(ends[dim][0], axis))
    return Variable.holding(bounds.dims, stored.transpose([dims.index(dim) for dim in bounds.dims]), bounds.all_attrs)


def _far_vertices(bounds: NDArray[np.float64], is_angle: bool) -> NDArray[np.bool_]:
    """Which vertices lie towards the next cell along the first axis."""

    def difference(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(np.nan_to_num((a - b + 180) % 360 - 180 if is_angle else a - b))

    here, following = bounds[:-1].reshape(-1, bounds.shape[-1]), bounds[1:].reshape(-1, bounds.shape[-1])
    if bounds.shape[-1] == 2:
        onward = np.sign(difference(following[:, 0], here[:, 0]) * difference(here[:, 1], here[:, 0])).sum() >= 0
        return np.array([not onward, onward])
    gaps = np.abs(difference(here[:, :, None], following[:, None, :])).sum(0)
    is_far: NDArray[np.bool_] = gaps.min(1) < gaps.min(0)
    return is_far


def raster_dims(source: Dataset) -> set[str]:
    """The dimensions that a transform places, whose cells are therefore all of one size."""
    main = source.main
    for attrs in (source.attrs, *(each.attrs for each in source.variables.values())):
        if positions.placing(attrs) and (axes := positions.grid_axes(attrs, main.view.frame)):
            return {main.dims[axis] for axis in axes}
    return set()


def _against_transform(attrs: Mapping[str, Any], like: Variable, source: Dataset) -> set[str]:
    """The dimensions whose coordinate runs against `GeoTransform`, as the rows do in NetCDF that GDAL writes."""
    transform, axes = (
        numbers(str(attrs.get(positions.GDAL_TRANSFORM)).split()),
        positions.grid_axes(attrs, like.view.frame),
    )
    found = set()
    for axis, step in zip(axes, (transform[5], transform[1]), strict=True) if axes and len(transform) == 6 else ():
        coordinate = source.variables.get(dim := like.dims[axis])
        if coordinate and coordinate.view.box.size > 1 and np.diff(coordinate.read()[:2].astype(float)) * step < 0:
            found.add(dim)
    return found


def with_grid_moved(source: Dataset, result: Dataset, steps: Mapping[str, tuple[float | None, int]]) -> Dataset:
    """The result, with attributes that are true of it. It warns of those that it has to drop.

    Args:
        steps: for each dimension that changes, the old index of the first new cell's centre, and the factor. The
            index is None if the dimension is reduced.
    """
    lost: list[str] = []

    def moved(attrs: Mapping[str, Any], like: Variable) -> dict[str, Any]:
        after = [dim for dim in like.dims if steps.get(dim, (0, 1))[0] is not None]
        along = [Along(after.index(dim) if dim in after else None, *steps.get(dim, (0, 1))) for dim in like.dims]
        shape = tuple(len(range(0, like.sizes[dim], steps.get(dim, (0, 1))[1])) for dim in after)
        for dim in _against_transform(attrs, like, source) & steps.keys():
            # The transform counts from the other end, where the last window is, whole or not.
            if (start := steps[dim][0]) is not None:
                last = (len(range(0, like.sizes[dim], steps[dim][1])) - 1) * steps[dim][1] + start
                along[like.dims.index(dim)] = along[like.dims.index(dim)]._replace(start=like.sizes[dim] - 1 - last)
        move = Move(like.view.frame, like.view.box.shape, tuple(after), shape, tuple(along))
        found, names = positions.moved(attrs, move)
        lost.extend(names)
        return found

    def without(attrs: dict[str, Any], names: list[str]) -> dict[str, Any]:
        lost.extend(name for name in names if name in attrs)
        return {name: value for name, value in attrs.items() if name not in names}

    main, variables = source.main, dict(result.variables)
    users = {
        name: each for each in source.variables.values() for name in links.named_by(each.attrs, links.GRID_MAPPING)
    }
    left_out = source.variables.keys() - variables
    for name in (name for name in source.variables if name not in left_out):
        old = source.variables[name]
        attrs = moved(
            variables[name].attrs, old if len(old.dims) > 1 else users.get(name, main if not old.dims else old)
        )
        for key in (*links.BOUNDS, links.MEASURES):
            if gone := [other for other in links.named_by(attrs, key) if other in left_out]:
                lost.extend(gone)
                del attrs[key]
        variables[name] = replace(
            variables[name], attrs=without(attrs, ["actual_range"] * bool(steps.keys() & old.dims))
        )
    times = {dim for dim in steps if source.is_time(dim)}
    stale = ["time_coverage_resolution"] * bool(times)
    stale += [
        name for name in result.attrs if _RESOLUTION.fullmatch(name) and steps.keys() & set(main.dims[-2:]) - times
    ]
    attrs = without(moved(result.attrs, main), stale)
    warn_of_lost(lost, source.url)
    return replace(result, variables=variables, attrs=attrs)
