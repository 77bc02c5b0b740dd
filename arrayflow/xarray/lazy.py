"""xarray objects that read from our arrays when they are indexed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from arrayflow.api.array import Array, view_of
from arrayflow.array.inheriting import view_attributes
from arrayflow.array.view import View
from arrayflow.datasets.dataset import Dataset
from arrayflow.datasets.labelled import for_xarray
from arrayflow.datasets.opening import variable_of
from arrayflow.formats import positions

MOST_COORDINATES = 2**24
"""A longer axis gets none, since xarray holds them in memory."""


class BackendView(BackendArray):  # type: ignore[misc]
    def __init__(self, view: View, is_coordinate: bool = False) -> None:
        self._array, self.shape, self.is_coordinate = Array(view), view.box.shape, is_coordinate
        self.dtype = for_xarray(np.empty(0, view.dtype)).dtype

    @property
    def view(self) -> View:
        return view_of(self._array)

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        return for_xarray(self._array.oindex[key].read())


def lazy_array(array: Array, name: str | None) -> Any:
    view = variable_of(view_of(array), {}).view
    attrs = view_attributes(view_of(array))[0]
    return xr.DataArray(_variable(view, attrs), _coordinates(view, always=True) | _grid_mapping(attrs), name=name)


def lazy_dataset(dataset: Dataset, drop_variables: str | Iterable[str] | None = None, **decoding: Any) -> Any:
    """`decoding` has the keywords of `xr.decode_cf`."""
    dropped = {drop_variables} if isinstance(drop_variables, str) else set(drop_variables or ())
    variables, physical, mappings = {}, dict[Any, Any](), dict[str, Any]()
    for name, variable in dataset.variables.items():
        if name not in dropped:
            variables[name] = _variable(variable.view, {**variable.attrs}, name in dataset.coordinates)
            physical |= _coordinates(variable.view, always=dataset.format == "array")
            mappings |= _grid_mapping(variable.attrs) if dataset.format == "array" else {}
    found = xr.decode_cf(xr.Dataset(variables, attrs=dataset.attrs), **decoding)
    found = found.assign_coords(
        {dim: each for dim, each in physical.items() if dim not in {*variables, *dropped} and dim in found.dims}
        | mappings
    )
    found.encoding["source"] = dataset.url
    return found


def _grid_mapping(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The coordinate in which rioxarray looks for the CRS and the transform, for an array with GeoZarr's attributes."""
    if (transform := positions.corner_transform(attrs)) is None:
        return {}
    a, b, c, d, e, f = transform
    mapping = {positions.GDAL_TRANSFORM: " ".join(map(repr, (c, a, b, f, d, e)))}
    if crs := attrs.get("proj:wkt2") or attrs.get("proj:code"):
        mapping["spatial_ref"] = crs
    return {"spatial_ref": xr.Variable((), 0, mapping)}


def _variable(view: View, attrs: dict[str, Any], is_coordinate: bool = False) -> Any:
    spec, encoding = view.volume.spec, dict[str, Any]()
    if spec.keeps_chunks or view.volume.store is None or hasattr(view.volume, "layout"):
        encoding["preferred_chunks"] = dict(zip(view.frame.dims, view.chunks.cell, strict=True))
    return xr.Variable(view.frame.dims, indexing.LazilyIndexedArray(BackendView(view, is_coordinate)), attrs, encoding)


def _coordinates(view: View, always: bool) -> dict[Any, Any]:
    """The centre of each element, on axes with a size, unit or translation, and if `always` on all of space."""
    frame, found = view.frame, {}
    for axis, count in enumerate(view.box.shape):
        size, unit, first = frame.voxel_size[axis], frame.units[axis], frame.translation[axis]
        is_placed = (size, unit, first) != (1, None, 0) or (always and frame.role(axis) == "space")
        if is_placed and count <= MOST_COORDINATES:
            found[frame.dims[axis]] = xr.Variable(
                frame.dims[axis], first + size * np.arange(count), unit and {"units": unit}
            )
    return found
