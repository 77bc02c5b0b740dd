"""The attributes that a new array takes from the view that it is made of, changed so that they stay true."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from arrayflow.array.attributes import source_attributes
from arrayflow.array.gathering import Gathered
from arrayflow.array.interpreting import default_fill, value_attributes
from arrayflow.array.view import View
from arrayflow.errors import warn
from arrayflow.formats import positions
from arrayflow.formats.conventions import ABOUT_VALUES, FILL
from arrayflow.formats.documents import Document
from arrayflow.formats.positions import Along, Move
from arrayflow.formats.spec import Spec
from arrayflow.formats.zarr import fills
from arrayflow.geometry import Index
from arrayflow.geometry.selection import Line


@dataclass(frozen=True, slots=True)
class Inheritance:
    view: View
    whole: bool = True  # Otherwise the values are of another kind, and only their place in the world is passed on.
    added: Mapping[str, Any] = field(default_factory=dict)
    dropped: Index = ()  # the view's axes that the new array lacks
    has_numbers: bool = False  # whether each new number is one of the old, though it is not whole

    def attributes(self, natural: Spec, stored: Spec, axes: tuple[int | None, ...], is_replaced: bool) -> Document:
        """Those of the array `stored`, which has these axes of `natural`, the result in the view's coordinates.

        Args:
            is_replaced: whether the user gives it other coordinates.
        """
        view = self.view
        found, lost = view_attributes(view)
        if self.whole:
            found = _about_values(view, found, stored)
        else:
            found, lost = positions.placing(found), []
        arranged = [Along(axes.index(axis) if axis in axes else None, 0) for axis in range(len(natural.shape))]
        for move in (
            between(view.spec, natural, self.dropped),
            Move(natural.frame, natural.shape, stored.frame.dims, stored.shape, tuple(arranged)),
        ):
            found, more = positions.moved(found, move)
            lost += more
        kept = positions.unplaced(found) if is_replaced else found
        if natural.shape != view.box.shape or view.box.shape != view.volume.described_by.spec.shape:
            kept = {name: value for name, value in kept.items() if name != "actual_range"}
        if self.whole:
            warn_of_lost([*lost, *(name for name in found if name not in kept)], view.volume.url)
        return (kept if self.whole else positions.placing(kept)) | _spelled(stored, self.added)

    def default_fill(self, dtype: np.dtype[Any]) -> Any:
        """NetCDF's default fill value as it will be in the new array, if that has the source's numbers."""
        has_numbers = self.whole or (dtype == self.view.dtype and self.has_numbers)
        return default_fill(replace(self.view, casts=(*self.view.casts, dtype))) if has_numbers else None


def warn_of_lost(names: list[str], source: str) -> None:
    if names:
        listed = ", ".join(dict.fromkeys(names))
        warn(f"the result leaves out what would not be true of it: {listed} of {source}; set new values with attrs=")


def view_attributes(view: View) -> tuple[Document, list[str]]:
    """The attributes that are true of a view, and the names of those of its array that are not."""
    volume, spec = view.volume, view.volume.spec
    if volume.is_join:
        found = {name: value for name, value in value_attributes(View.of(volume)).items() if name in ABOUT_VALUES}
        first = view_attributes(volume.inputs[0])[0]
        lost = [name for name in (*positions.placing(first), positions.CHANNELS) if name in first]
    elif volume.described_by is volume:
        found, lost = source_attributes(view), []
    else:
        found, lost = view_attributes(source := volume.inputs[0])
        if isinstance(volume, Gathered) or volume.is_resampled:
            found, more = positions.moved(
                found, _picked(volume) if isinstance(volume, Gathered) else between(source.spec, spec)
            )
            lost += more
    map, before = view.map, replace(spec.frame, dims=volume.stored_dims or spec.frame.dims)
    along = [
        Along(map.axes.index(axis) if axis in map.axes else None, start, step)
        for axis, (start, step) in enumerate(zip(map.start, map.step, strict=True))
    ]
    found, more = positions.moved(found, Move(before, spec.shape, view.frame.dims, view.box.shape, tuple(along)))
    return found, lost + more


def between(old: Spec, new: Spec, dropped: Index = ()) -> Move:
    """From the physical coordinates of both. Axes match by name, or else by position."""
    kept = [axis for axis in range(len(old.shape)) if axis not in dropped]
    firsts = [spec.frame.resample((1,) * len(spec.shape), spec.origin).translation for spec in (old, new)]

    def along(axis: int) -> Along:
        dim, size = old.frame.dims[axis], old.frame.voxel_size[axis] or 1
        if axis in dropped or not ((dim and dim in new.frame.dims) or len(kept) == len(new.shape)):
            return Along(None, 0 if old.shape[axis] == 1 else None)
        own = new.frame.dims.index(dim) if dim and dim in new.frame.dims else kept.index(axis)
        start, step = (firsts[1][own] - firsts[0][axis]) / size, new.frame.voxel_size[own] / size
        if abs(step - round(step)) > 1e-9 or abs(2 * start - round(2 * start)) > 1e-3:
            return Along(own, start, step)
        # The centre of a window lies on an element, or halfway between two.
        return Along(own, round(2 * start) / 2, round(step) or 1)

    return Move(old.frame, old.shape, new.frame.dims, new.shape, tuple(map(along, range(len(old.shape)))))


def _picked(volume: Gathered) -> Move:
    source, shape, along = volume.inputs[0], volume.spec.shape, []
    for item in volume.selection.items:
        if isinstance(item, Line):
            along.append(Along(item.axis, item.indices.start, item.indices.step))
        elif len(own := [axis for axis, n in enumerate(item.shape) if n > 1]) == 1:
            along.append(Along(own[0], None, picks=item.ravel().tolist()))
        else:
            along.append(Along(None, item.item() if item.size == 1 else None))
    return Move(source.frame, source.box.shape, volume.spec.frame.dims, shape, tuple(along))


def _about_values(view: View, attrs: Document, stored: Spec) -> Document:
    """The attributes, with the missing values said anew where the type or the format changes."""
    origin = view.volume.described_by.spec
    cast = replace(view, casts=(*view.casts, stored.dtype)) if stored.dtype != view.dtype else view
    own = value_attributes(cast) if set(ABOUT_VALUES) & set(attrs) else {}
    kept = {name: value for name, value in attrs.items() if name in own or name not in ABOUT_VALUES}
    changed = {name: own[name] for name in ABOUT_VALUES if name in own and (cast.casts or name == FILL)}
    if origin.format == "netcdf":  # Its attributes have always been copied as plain numbers.
        return kept | changed
    return kept | _spelled(stored, changed) if cast.casts or origin.format != stored.format else kept


def _spelled(stored: Spec, attrs: Mapping[str, Any]) -> Document:
    """With `_FillValue` as xarray wants it in that format."""
    return {**attrs, **fills.to_zarr(stored, attrs)}
