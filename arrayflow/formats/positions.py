"""The attributes that depend on where an array's elements lie, and what a crop, a stride or a mean makes of them.

They are GeoZarr's transform and CRS, GDAL's `GeoTransform`, NIfTI's affine, and OME's list of channels.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.formats.conventions import numbers
from arrayflow.formats.documents import Document
from arrayflow.geometry import Dims, Frame, Index

TRANSFORM, DIMENSIONS, GDAL_TRANSFORM = "spatial:transform", "spatial:dimensions", "GeoTransform"
AFFINE, AFFINE_AXES = "affine", "affine_axes"
CHANNELS = "omero"

_EXTENTS = ("spatial:shape", "spatial:bbox")
_GRIDS = (TRANSFORM, "proj:transform", "transform", GDAL_TRANSFORM)
_GEOMETRY = (DIMENSIONS, *_EXTENTS, "spatial:registration", "spatial:transform_type", "proj:shape", "proj:bbox")
_CRS = ("proj:code", "proj:wkt2", "proj:projjson", "proj:epsg", "crs", "zarr_conventions")
_SIZES = ("resolution", "voxel_size", "element_size_um", "res")
_CONVENTIONS = {"spatial": "689b58e2-cf7b-45e0-9fff-9cfc0883d6b4", "proj": "f17cb550-5864-4468-aeb7-f3180cfb622f"}


class Along(NamedTuple):
    """Element `i` on the new array's `axis` is centred at index `start + i * step` of an old axis."""

    axis: int | None  # None if the old axis is gone
    start: float | None  # None if its elements are not evenly spaced, or were all combined
    step: float = 1
    picks: Sequence[int] | None = None  # the old indices, where they are not evenly spaced


@dataclass(frozen=True, slots=True)
class Move:
    """How a new array lies in an old one."""

    before: Frame
    old_shape: Index
    after: Dims
    shape: Index
    axes: tuple[Along, ...]  # for each old axis

    @property
    def is_none(self) -> bool:
        return self.shape == self.old_shape and all(each[:3] == (axis, 0, 1) for axis, each in enumerate(self.axes))


def moved(attrs: Mapping[str, Any], move: Move) -> tuple[Document, list[str]]:
    """The attributes of the new array, and the names of those that could not be kept true."""
    found = dict(attrs)
    if move.is_none and move.after == move.before.dims:
        return found, []
    for name in (name for name in _GRIDS if _grid(attrs, name) is not None):
        _move_grid(found, attrs, name, move)
    if _affine(attrs) is not None:
        _move_affine(found, move)
    if isinstance(attrs.get(CHANNELS), dict):
        _move_channels(found, move)
    if not move.is_none:
        stale = ["proj:shape", "proj:bbox", *(() if TRANSFORM in found else _EXTENTS)]
        if sized := [name for name in _SIZES if 1 < len(numbers(attrs.get(name))) <= len(move.axes)]:
            is_resampled = any((each.axis, each.step) != (axis, 1) for axis, each in enumerate(move.axes))
            stale += [*sized * is_resampled, *["offset"] * any(each.start != 0 for each in move.axes)]
        found = {name: value for name, value in found.items() if name not in stale}
    return found, [name for name in attrs if name not in found]


def placing(attrs: Mapping[str, Any]) -> Document:
    """Only those attributes that place the array in the world."""
    names = [name for name in _GRIDS if _grid(attrs, name) is not None]
    names += [*_GEOMETRY, *_CRS] if names else []
    names += [AFFINE, AFFINE_AXES] if _affine(attrs) is not None else []
    return {name: attrs[name] for name in names if name in attrs}


def unplaced(attrs: Mapping[str, Any]) -> Document:
    """Without the attributes that say where elements lie. A CRS stays."""
    stale = set(placing(attrs)) - set(_CRS)
    return {name: value for name, value in attrs.items() if name not in stale}


def geo_attributes(transform: Sequence[float], crs: str | None) -> Document:
    """GeoZarr's attributes for axes y and x. `crs` is a code such as EPSG:4326, or WKT."""
    found: Document = {DIMENSIONS: ["y", "x"], TRANSFORM: [float(each) for each in transform]}
    if crs:
        found |= {"proj:wkt2" if "[" in crs else "proj:code": crs, "crs": crs}  # Older rioxarray knows only the last.
    declared = [{"name": name, "uuid": uuid} for name, uuid in _CONVENTIONS.items() if crs or name == "spatial"]
    return found | {"zarr_conventions": declared}


def corner_transform(attrs: Mapping[str, Any]) -> list[float] | None:
    """GeoZarr's transform, counted from the corner of the first element whatever its registration."""
    if (matrix := _grid(attrs, TRANSFORM)) is None:
        return None
    matrix[:, 2] -= matrix[:, :2].sum(1) * (0.5 - _centre(attrs, TRANSFORM))
    return [float(each) for each in matrix.flat]


def on_grid(frame: Frame, attrs: Mapping[str, Any], unit: str | None = None) -> Frame:
    """The frame with the sizes and positions of GeoZarr's transform. A rotated one gives only sizes."""
    transform, axes = corner_transform(attrs), grid_axes(attrs, frame)
    if transform is None or axes is None:
        return frame
    a, b, c, d, e, f = transform
    placed = [(e, f + e / 2), (a, c + a / 2)] if b == d == 0 else [(np.hypot(b, e), 0), (np.hypot(a, d), 0)]
    sizes, units, shifts = list(frame.voxel_size), list(frame.units), list(frame.translation)
    for axis, (size, shift) in zip(axes, placed, strict=True):
        sizes[axis], units[axis], shifts[axis] = float(size) or 1.0, unit, float(shift)
    return as_layers(replace(frame, voxel_size=tuple(sizes), units=tuple(units), translation=tuple(shifts)), attrs)


def as_layers(frame: Frame, attrs: Mapping[str, Any]) -> Frame:
    """Beside the two axes of a map, one with no size of its own counts dates or bands, and is no space."""
    if corner_transform(attrs) is None or (axes := grid_axes(attrs, frame)) is None:
        return frame
    unsized = (
        axis for axis in frame.space if axis not in axes and (frame.voxel_size[axis], frame.units[axis]) == (1, None)
    )
    return replace(
        frame, roles=(*frame.roles, *((str(frame.dims[axis]), "other") for axis in unsized if frame.dims[axis]))
    )


def _grid(attrs: Mapping[str, Any], name: str) -> NDArray[np.float64] | None:
    """The matrix from (column, row, 1) to (x, y)."""
    value = attrs.get(name)
    found = numbers(value.replace(",", " ").split() if isinstance(value, str) else value)
    if len(found) not in (6, 9) or (name == "transform" and "crs" not in attrs) or not np.isfinite(found).all():
        return None
    matrix = np.array(found[:6], float).reshape(2, 3)
    return np.roll(matrix, -1, axis=1) if name == GDAL_TRANSFORM else matrix


def _centre(attrs: Mapping[str, Any], name: str) -> float:
    """The coordinate that a transform takes for the centre of the first element."""
    return 0.0 if name == TRANSFORM and attrs.get("spatial:registration") == "node" else 0.5


def grid_axes(attrs: Mapping[str, Any], frame: Frame) -> Index | None:
    """The axes of rows and of columns: those that the attributes name, or that are named so, or the last of space."""
    named = attrs.get(DIMENSIONS)
    lower = [str(dim).lower() for dim in frame.dims]
    if isinstance(named, list) and len(named) >= 2 and all(name in frame.dims for name in named[-2:]):
        return tuple(map(frame.dims.index, named[-2:]))
    for pair in (("y", "x"), ("lat", "lon"), ("latitude", "longitude")):
        if set(pair) <= set(lower):
            return tuple(map(lower.index, pair))
    return frame.space[-2:] if len(frame.space) >= 2 else None


def _move_grid(found: Document, attrs: Mapping[str, Any], name: str, move: Move) -> None:
    matrix, axes, centre = _grid(attrs, name), grid_axes(attrs, move.before), _centre(attrs, name)
    row, column = (move.axes[axis] for axis in axes) if axes else [Along(None, None)] * 2
    if matrix is None or row.axis is None or column.axis is None or row.start is None or column.start is None:
        del found[name]
        return
    names = [move.after[row.axis], move.after[column.axis]]
    if not all(names) and (row.axis, column.axis) != (len(move.shape) - 2, len(move.shape) - 1):
        del found[name]
        return
    shifts = [start + centre * (1 - step) for start, step in ((column.start, column.step), (row.start, row.step))]
    matrix = matrix @ [[column.step, 0, shifts[0]], [0, row.step, shifts[1]], [0, 0, 1]] + 0.0
    if name == GDAL_TRANSFORM:
        found[name] = " ".join(map(repr, np.roll(matrix, 1, axis=1).ravel().tolist()))
    else:
        found[name] = [*matrix.ravel().tolist(), *numbers(attrs[name])[6:]]
    if name != TRANSFORM:
        return
    if all(names):
        found[DIMENSIONS] = names
    height, width = move.shape[row.axis], move.shape[column.axis]
    right, bottom = (size - 1 + 2 * centre for size in (width, height))
    corners = matrix @ [[0, right, 0, right], [0, 0, bottom, bottom], [1] * 4]
    extents = [height, width], [*corners.min(1).tolist(), *corners.max(1).tolist()]
    found |= {key: value for key, value in zip(_EXTENTS, extents, strict=True) if key in attrs}


def _affine(attrs: Mapping[str, Any]) -> NDArray[np.float64] | None:
    """The matrix from the indices on `affine_axes`, and 1, to the position of an element's centre."""
    found, axes = numbers(attrs.get(AFFINE)), attrs.get(AFFINE_AXES)
    is_ours = len(found) == 16 and isinstance(axes, list) and len(axes) == 3
    return np.array(found, float).reshape(4, 4) if is_ours else None


def _move_affine(found: Document, move: Move) -> None:
    """Its columns follow the order of the new axes. That of an axis that is gone comes last, and has no name."""
    dims, matrix = move.before.dims, _affine(found)
    along = [move.axes[dims.index(dim)] if dim and dim in dims else Along(None, 0) for dim in found[AFFINE_AXES]]
    if matrix is None or any(
        each.start is None or (each.axis is not None and not move.after[each.axis]) for each in along
    ):
        del found[AFFINE], found[AFFINE_AXES]
        return
    order = sorted(range(3), key=lambda n: (along[n].axis is None, along[n].axis))
    change = np.diag([*(each.step for each in along), 1.0])[:, [*order, 3]]
    change[:3, 3] = [each.start for each in along]
    found[AFFINE] = (matrix @ change + 0.0).tolist()
    found[AFFINE_AXES] = [None if (axis := along[n].axis) is None else move.after[axis] for n in order]


def _move_channels(found: Document, move: Move) -> None:
    omero, frame = dict(found[CHANNELS]), move.before
    if not move.is_none and isinstance(omero.get("rdefs"), dict):  # The plane to show first is an index.
        omero["rdefs"] = {key: value for key, value in omero["rdefs"].items() if key not in ("defaultT", "defaultZ")}
    found[CHANNELS], channels = omero, omero.get("channels")
    axis = next((axis for axis in range(len(frame.dims)) if frame.role(axis) == "channel"), None)
    if axis is None or not isinstance(channels, list):
        return
    new, start, step, picks = move.axes[axis]
    count = 1 if new is None else move.shape[new]
    if picks is None and start is not None and start % 1 == 0:
        picks = [int(start + index * step) for index in range(count)]
    if picks is not None and len(channels) == move.old_shape[axis]:
        omero["channels"] = [channels[index] for index in picks]
    elif (start, step, count) != (0, 1, move.old_shape[axis]):
        del found[CHANNELS]
