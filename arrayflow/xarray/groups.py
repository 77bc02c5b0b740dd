"""`groupby` and `resample` as one node for each variable.

xarray's own way is to select, reduce and join the groups one by one. For 40 years of days that takes half a minute to
build, and gives a graph that changes whenever a day is added.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from arrayflow.api.lazy import Lazy, node_of
from arrayflow.errors import UnsupportedFunctionError
from arrayflow.expr.grouping import grouped
from arrayflow.expr.reducing import Reduce
from arrayflow.expr.slicing import Slice, without
from arrayflow.geometry.selection import Indices

_REDUCTIONS = {"sum", "prod", "mean", "std", "var", "min", "max", "count", "array_all", "array_any"}
_RESAMPLED = "__resample_dim__"


def reduced_by_group(
    groups: Any, func: Callable[..., Any], dim: Any, axis: Any = None, shortcut: bool = True, **keywords: Any
) -> Any:
    """What `groups.reduce` gives, or None for a reduction that has to go group by group."""
    if groups._by_chunked:
        raise UnsupportedFunctionError(
            "the labels to group by are not computed yet; load them first, as in ds.groupby(ds.zone.compute())"
        )
    source, along = groups._obj, groups._group_dim
    dims = [along] if dim is None else list(source.dims) if dim is ... else [dim] if isinstance(dim, str) else list(dim)
    is_known = func.__module__ == "xarray.core.duck_array_ops" and func.__name__ in _REDUCTIONS
    members = [each for each in groups.encoded.group_indices if each]
    if not (is_known and members and axis is None and along in dims) or "keepdims" in keywords:
        return None
    codes = np.full(source.sizes[along], -1)
    for number, indices in enumerate(members):
        if (codes[indices] >= 0).any():  # Seasons may overlap.
            return None
        codes[indices] = number
    # The first group shows which variables, coordinates and attributes the result has.
    (name,), first = groups.encoded.unique_coord.dims, source.isel({along: members[0]}).reduce(func, dims, **keywords)
    keywords = {key: value for key, value in keywords.items() if key not in ("keep_attrs", "numeric_only")}

    def reduced(variable: Any, example: Any) -> Any:
        own = [each for each in dims if each in variable.dims]
        if along not in own:
            found = example.set_dims({name: len(members), **example.sizes})
        elif (found := _as_one(variable, func, own, along, codes, keywords)) is not None:
            found = xr.Variable([name if each == along else each for each in found.dims], found.data)
        else:
            parts = [variable.isel({along: indices}).reduce(func, own, **keywords) for indices in members]
            found = xr.Variable.concat(parts, name)
        return xr.Variable((name, *example.dims), found.transpose(name, ...).data, example.attrs, example.encoding)

    if isinstance(first, xr.DataArray):
        result = xr.DataArray(reduced(source.variable, first.variable), first.coords, name=first.name)
        result = groups._restore_dim_order(result)
    else:
        result = first.assign({key: reduced(source.variables[key], first.variables[key]) for key in first.data_vars})
    result = groups._maybe_reindex(groups._maybe_unstack(result.assign_coords(groups.encoded.coords)))
    return result.drop_vars(along, errors="ignore").rename({name: along}) if name == _RESAMPLED else result


def _as_one(
    variable: Any, func: Callable[..., Any], dims: Sequence[Hashable], along: Hashable, codes: Indices, keywords: Any
) -> Any:
    """The result for all groups, which lie along the dimension that they divide."""
    if not isinstance(variable.data, Lazy) or variable.dtype.kind not in "biufc":
        return None
    least, others = keywords.get("min_count"), {key: value for key, value in keywords.items() if key != "min_count"}
    whole = node_of(variable.reduce(func, dims, **others).data)
    if not isinstance(whole, Slice) or not isinstance(reduction := whole.inputs[0], Reduce):
        return None
    axis = variable.get_axis_num(along)
    node = without(grouped(reduction, axis, codes), tuple(each for each in reduction.axes if each != axis))
    found = xr.Variable([each for each in variable.dims if each == along or each not in dims], Lazy(node))
    skips = keywords.get("skipna") or (keywords.get("skipna") is None and variable.dtype.kind in "fc")
    if least is None or not skips:
        return found
    counts = _as_one(variable, xr.core.duck_array_ops.count, dims, along, codes, {})
    return found.where(counts >= least)
