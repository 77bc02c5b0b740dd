"""`reduce` of a dataset."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.api.array import Array, view_of
from arrayflow.api.joining import stack
from arrayflow.api.plan import Plan
from arrayflow.datasets import links
from arrayflow.datasets.dataset import MOST_HELD, Dataset, Variable
from arrayflow.datasets.labelled import held, in_memory, is_labelled
from arrayflow.errors import ConfigError, require, suggest
from arrayflow.formats.conventions import are_categories
from arrayflow.geometry.axes import is_sequence
from arrayflow.plan.arrays.reduce import GROUP, Grouping, reducing
from arrayflow.plan.datasets import cells
from arrayflow.plan.datasets.builder import DatasetPlanBuilder, Maker, with_nan, without_flags
from arrayflow.plan.request import Request

_OF_TIMES = ("mean", "min", "max", "count")
_OF_TEXT = ("min", "max", "count")
_CELL_METHODS = {"min": "minimum", "max": "maximum", "std": "standard_deviation"}


def reduce_dataset(request: Request, source: Dataset, target: object, dim: Any, method: str, by: Any) -> Plan:
    dims = None if dim is None else [source.find_dim("dim", each) for each in (dim if is_sequence(dim) else [dim])]
    grouping, variables, makers = None, {}, dict[str, Maker]()
    if by is not None:
        name, along, labels = _labels(source, by, dims)
        grouping = Grouping.of(name, labels, source.sizes[along])
        dims = [along, *(each for each in dims or () if each != along)]
        if name in source.sizes or (name in source.variables and name != by):
            raise ConfigError(f"by={by!r} makes the dimension {name}, a name that {source.url} has already; rename one")
        xr = require("xarray", "xarray", "Grouping a dataset")
        variables[name] = held(name, xr.Variable(name, grouping.labels))
    dims = list(source.sizes) if dims is None else dims

    bounds, measures = cells.bounded(source), links.named_in(source.variables, links.MEASURES)
    grid = links.grid_variables(source.variables) | links.named_in(source.variables, "formula_terms")
    for name, variable in source.variables.items():
        own = [each for each in dims if each in bounds.get(name, variable).dims]
        groups = grouping if dims and dims[0] in own else None
        if name in grid and not own and name not in variables:
            variables[name] = variable
        elif name in bounds:
            variables |= _extent(name, variable, bounds[name], own, groups)
        elif name in measures and name not in source.coordinates and len({*map(source.is_time, own)}) == 1:
            how, values = "mean" if source.is_time(own[0]) else "sum", variable.unpacked()
            variables[name] = _result(values, variable, how, own)
            makers[name] = functools.partial(reducing, dim=own, method=how, grouping=groups)
        elif name in source.coordinates or name in variables or name in measures:
            variables |= {} if own or name in variables else {name: variable}
        elif own and method not in (_OF_TIMES if variable.is_time else _OF_TEXT if variable.is_text else (method,)):
            continue  # Times have no sum, and text no mean.
        elif variable.is_text or (variable.is_time and variable.view.box.size <= MOST_HELD):
            variables[name] = _repeated(_in_memory(source, name, own, method, groups), None if groups else grouping)
        elif not own and method not in ("std", "count"):
            variables[name] = _repeated(variable, grouping)
        else:
            variables[name] = _result(
                _repeated(variable.unpacked(), None if groups else grouping), variable, method, own
            )
            if are_categories(variable.attrs) and method not in ("min", "max"):
                variables[name] = without_flags(variables[name], name)
            makers[name] = functools.partial(reducing, dim=own, method=method, grouping=groups)
    coordinates = source.coordinates.union([grouping.name] if grouping else []).intersection(variables)
    builder = DatasetPlanBuilder(request, source, target, (grouping.name,) if grouping else ())
    result = replace(source, variables=variables, coordinates=coordinates)
    return builder.plan(builder.write(cells.with_grid_moved(source, result, dict.fromkeys(dims, (None, 1))), makers))


def _result(values: Variable, stored: Variable, method: str, dims: list[str]) -> Variable:
    """The values to reduce, with the attributes that their result will have."""
    attrs = {key: value for key, value in values.attrs.items() if key not in _meaningless(stored, method)}
    if isinstance(before := attrs.get("cell_methods"), str) and dims:
        done = f"{' '.join(f'{dim}:' for dim in dims)} {_CELL_METHODS.get(method, method)}"
        attrs["cell_methods"] = before if before.endswith(done) else f"{before} {done}".strip()
        if method == "count":
            del attrs["cell_methods"]
    return with_nan(replace(values, attrs=attrs))


def _extent(
    name: str, bounds: Variable, coordinate: Variable, dims: list[str], groups: Grouping | None
) -> dict[str, Variable]:
    """The bounds of all that is reduced, or of each group. Those of a coordinate on several axes go with it."""
    size = coordinate.view.box.size
    codes = groups.codes if groups else np.zeros(size, int)
    members = [np.flatnonzero(codes == code) for code in range(len(groups.labels) if groups else 1)]
    if len(coordinate.dims) > 1 or not size:
        return {}
    ends = np.array([each[0] for each in members]), np.array([each[-1] for each in members])
    if (joined := cells.joined_bounds(bounds, coordinate, {dims[0]: ends})) is None:
        return {}
    values, rest = np.moveaxis(joined.read(), joined.dims.index(dims[0]), 0), [d for d in joined.dims if d != dims[0]]
    return {
        name: Variable.holding([groups.name, *rest] if groups else rest, values if groups else values[0], joined.attrs)
    }


def _meaningless(variable: Variable, method: str) -> Sequence[str]:
    """The attributes that would make a reader take the result for something else."""
    ranges = ("valid_range", "valid_min", "valid_max", "actual_range") if method in ("count", "std", "sum") else ()
    is_number = method == "count" or (variable.is_time and method == "std")
    return (*ranges, "units", "calendar", "dtype") if is_number else ranges


def _labels(source: Dataset, by: Any, dims: list[str] | None) -> tuple[str, str, NDArray[Any]]:
    """The name of the groups, the dimension that they divide, and the group of each index on it."""
    if isinstance(by, str):
        stem, _, part = (by, "", "") if by in source.variables else by.partition(".")
        if stem not in source.variables:
            raise ConfigError(f"by={by!r} names no variable of {source.url}; {suggest(stem, source.variables)}")
        by = in_memory(source, [stem])[stem]
        if part:
            known = [name for name in dir(getattr(by, "dt", None)) if not name.startswith("_")]
            if part not in known or not is_labelled(getattr(by.dt, part)):
                way_out = suggest(part, known) if known else f"{stem} holds no times"
                raise ConfigError(f"by={stem}.{part} is no part of a date; {way_out}")
            by = getattr(by.dt, part)
    own = list(by.dims) if is_labelled(by) else (dims or [])[:1]
    if len(own) != 1 or (dims is not None and own[0] not in dims):
        raise ConfigError(f"by= must lie along one dimension, and dim= must name it; it lies along {tuple(own)}")
    labels = np.asarray(by)
    if labels.dtype.hasobject and labels.size and type(labels.flat[0]).__name__ == "date":
        labels = labels.astype("M8[s]")
    return str(getattr(by, "name", None) or GROUP), source.find_dim("by", own[0]), labels


def _in_memory(source: Dataset, name: str, dims: list[str], method: str, grouping: Grouping | None) -> Variable:
    stored, variable = source.variables[name], in_memory(source, [name]).variables[name]
    dims = [dim for dim in dims if dim in variable.dims]
    if not dims and method != "count":
        return stored
    variable = variable.astype(object) if stored.is_text else variable
    if grouping is None:
        result = getattr(variable, method)(dims)
    else:
        parts = [variable[{dims[0]: grouping.codes == code}] for code in range(len(grouping.labels))]
        result = type(variable).concat([getattr(part, method)(dims) for part in parts], grouping.name)
    result.attrs = {key: value for key, value in variable.attrs.items() if key not in _meaningless(stored, method)}
    result.encoding = variable.encoding if stored.is_time and method != "count" else {}
    return held(name, result)


def _repeated(variable: Variable, grouping: Grouping | None) -> Variable:
    """Each group has the whole of a variable that the groups do not divide, as in xarray."""
    if grouping is None:
        return variable
    dims, count = (grouping.name, *variable.dims), len(grouping.labels)
    is_there = not any(view.producer for view in (variable.twin or variable.view).bases)
    if variable.is_text or variable.is_time or (not variable.dims and is_there):
        return Variable.holding(dims, np.stack([variable.read()] * count), variable.all_attrs)
    view = view_of(stack([Array(variable.view)] * count))
    view = replace(view, frame=replace(view.frame, dims=dims), meaning=variable.view.meaning)
    return Variable(view, variable.all_attrs)
