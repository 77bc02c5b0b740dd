"""A call of a builder, as it applies to one variable of a dataset."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.array.casting import cast
from arrayflow.array.inheriting import Inheritance
from arrayflow.array.specs import derive_spec
from arrayflow.array.volume import HeldVolume
from arrayflow.datasets.dataset import Dataset, Variable
from arrayflow.errors import ConfigError
from arrayflow.expr.mask import Mask
from arrayflow.expr.volume import Computed
from arrayflow.formats.conventions import FILL
from arrayflow.formats.nodes import METADATA_KEYS
from arrayflow.formats.spec import Spec
from arrayflow.formats.zarr import fills
from arrayflow.geometry import Box, Frame
from arrayflow.geometry.axes import is_sequence, per_axis
from arrayflow.ops.group import Group
from arrayflow.plan.request import Destination, Request
from arrayflow.plan.whole_axes import noting_whole_axes, with_stored_lengths
from arrayflow.runtime.target import Target

_BY_DIMENSION = ("chunks", "shards", "block", "region")
_FOR_ARRAYS = ("dims", "origin", "voxel_size", "units", "translation", "like", "sharding", "fill_value")
_FOR_DATA = (*_BY_DIMENSION, "per", "mask", "dtype", "kind")
_LABEL_CHUNK, _LABEL_WIDTH = 2**14, 16


def dataset_options(request: Request, dataset: Dataset, new_dims: tuple[str, ...] = ()) -> dict[str, Any]:
    """The keywords, with a dict by dimension for each that is given per axis."""
    options = dict(request.options)
    for name in _FOR_ARRAYS:
        if options.get(name) is not None:
            raise ConfigError(f"{name}= is for one array; leave it out, and change the dataset with xarray first")
    if not isinstance(options.get("region"), Mapping | None):
        raise ConfigError("a dataset's region is a dict by dimension, such as {'time': slice(0, 10)}")
    for name in _BY_DIMENSION:
        if options.get(name) is not None:
            options[name] = by_dimension(name, options[name], dataset, new_dims)
    if (per := options.get("per")) is not None:
        options["per"] = [dataset.find_dim("per", dim) for dim in (per if is_sequence(per) else [per])]
    if options.get("mask") is not None:
        mask = request.view(options["mask"], "mask")
        for dim in mask.frame.dims:
            dataset.find_dim("the mask", dim)
        options["mask"] = mask
    return options


def by_dimension(keyword: str, value: Any, dataset: Dataset, new_dims: tuple[str, ...] = ()) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {dim if dim in new_dims else dataset.find_dim(keyword, dim): each for dim, each in value.items()}
    dims = dataset.main.dims
    return dict(zip(dims, per_axis(keyword, value, dims, [None] * len(dims)), strict=True))


def is_label(name: str, variable: Variable, dataset: Dataset) -> bool:
    """Whether it is a coordinate, bounds or the like, which readers load whole, and so has few chunks."""
    view = variable.view
    describes = name in dataset.coordinates or variable.is_time or variable.is_text
    return (describes or isinstance(view.volume, HeldVolume)) and math.prod(view.box.shape[1:]) <= _LABEL_WIDTH


class Member(Request):
    """Its target is an array in the group, with the variable's attributes."""

    had_flags = False  # whether the source's attributes make categories of it
    is_grid = False  # whether it is bounds, a grid mapping or the like

    def __init__(
        self, request: Request, options: Mapping[str, Any], group: Group, path: str, variable: Variable, is_data: bool
    ) -> None:
        vars(self).update(vars(request))
        name = path.rpartition("/")[2]
        if (
            name in ("", *METADATA_KEYS)
            or name.startswith(".")
            or (name.startswith("__") and not name.startswith("__xarray_"))
            or "\\" in name
            or "\0" in name
        ):
            raise ConfigError(f"Zarr cannot store a variable named {name!r}; rename it, or leave it out")
        self._group, self._path, self._variable, self._is_data = group, path, variable, is_data
        self._given = {key: value for key, value in options.items() if is_data or key not in _FOR_DATA}
        self.options = self._narrowed(variable.dims)
        self.sources = [variable.view, *request.sources]
        self.note_expression(variable.view)

    def target(self, value: Destination | None, default_spec: Spec, carry: Inheritance | None = None) -> Target:
        self.options = self._narrowed(default_spec.frame.dims)
        store, attrs = self._group.store.child(self._path), dict(self._variable.attrs)
        options = {**with_stored_lengths(self.options, store, default_spec), "format": self._group.format}
        if self._is_label(default_spec):
            options["chunks"] = [_LABEL_CHUNK, *(max(n, 1) for n in default_spec.shape[1:])][: len(default_spec.shape)]
            options["shards"] = None
        spec = derive_spec(default_spec, options)
        if options.get("mask") is not None and spec.dtype.kind == "f":
            attrs.setdefault(FILL, np.nan)
        spec = self._with_fill(spec, attrs)
        if self.had_flags and not options.get("kind"):  # Flags say what it is, and xarray would show our record.
            spec = replace(spec, kind="image")
        if self._is_plain:  # Its coordinates say where it lies.
            spec = replace(spec, frame=replace(Frame.plain(len(spec.shape)), dims=spec.frame.dims))
        self.options = {
            **self.options,
            "attrs": fills.to_zarr(spec, attrs),
            "overwrite": not self._is_data or self.is_grid,
        }
        target = replace(self.new_target(store, "", spec, default_spec, None), is_member=True)
        self._group.arrays[self._path] = target = self.repaired(noting_whole_axes(self.options, target, default_spec))
        return target

    def mask(self, bounds: Box, frame: Frame) -> Mask | None:
        given = self.options.get("mask")
        return None if given is None else Mask.over(given, bounds, frame)

    def default_fill(self, carry: Inheritance | None, dtype: np.dtype[Any]) -> Any:
        return Inheritance(self._variable.view).default_fill(dtype) if self._is_data else None

    def _is_revised(self) -> bool:
        return (bool(self.lineage) and not isinstance(self._variable.view.volume, Computed)) or self.had_flags

    def check_target(self, target: Target) -> None:
        """The group checks all of its members."""

    @property
    def _is_plain(self) -> bool:
        frame = self._variable.view.frame
        return frame == replace(Frame.plain(len(frame.dims)), dims=frame.dims)

    def _is_label(self, default_spec: Spec) -> bool:
        return not self._is_data and math.prod(default_spec.shape[1:]) <= _LABEL_WIDTH

    def _narrowed(self, dims: tuple[str | None, ...]) -> dict[str, Any]:
        options = {key: value for key, value in self._given.items() if key != "attrs"}
        for key in _BY_DIMENSION:
            if options.get(key) is not None:
                options[key] = {dim: value for dim, value in options[key].items() if dim in dims}
                if not options[key]:
                    del options[key]
        options["per"] = [dim for dim in options.get("per") or () if dim in dims]
        if options.get("mask") is not None and not set(options["mask"].frame.dims) <= set(dims):
            del options["mask"]
        return options

    def _with_fill(self, spec: Spec, attrs: dict[str, Any]) -> Spec:
        """An absent chunk is missing values, if the variable can have any."""
        if FILL in attrs and spec.dtype.kind in "iufc":
            with suppress(ConfigError):
                return replace(spec, fill_value=cast(np.ravel(attrs[FILL])[:1], spec.dtype, FILL)[0])
            del attrs[FILL]
        if spec.dtype.kind == "b" and FILL in attrs and np.any(attrs[FILL] != attrs[FILL]):
            del attrs[FILL]  # A reader would take NaN for True.
        source = self._variable.view.volume.spec
        if spec.format != "zarr2" or (source.format == "zarr2" and source.declares_fill and source.fill_value == 0):
            return spec
        return replace(spec, fill_value=np.zeros((), spec.dtype)[()], declares_fill=False)
