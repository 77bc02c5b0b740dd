"""The places where xarray has no extension point, and would load a Lazy or take it apart group by group.

They are wrapped when the first Lazy enters xarray. Each wrapper leaves objects that hold no Lazy alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from xarray.computation import apply_ufunc, fit
from xarray.computation.rolling import DataArrayRolling
from xarray.core import _aggregations, dataset, groupby, nputils
from xarray.core.utils import Frozen
from xarray.namedarray.parallelcompat import list_chunkmanagers

from arrayflow.api.lazy import Lazy, node_of
from arrayflow.datasets.labelled import holds_lazies, is_lazy
from arrayflow.errors import UnsupportedFunctionError
from arrayflow.xarray.chunking import mapped
from arrayflow.xarray.computing import apply_gufunc
from arrayflow.xarray.groups import reduced_by_group


@functools.cache
def install() -> None:
    for module in (_aggregations, groupby):
        _wrap(module, "contains_only_chunked_or_numpy", _suits_flox)
    for kind in (groupby.DataArrayGroupByBase, groupby.DatasetGroupByBase):
        _wrap(kind, "reduce", _reduce_groups)
    _wrap(DataArrayRolling, "_array_reduce", _reduce_windows)
    _wrap(xr.Variable, "__getitem__", _look_up)
    _wrap(xr.Variable, "__setitem__", _assign)
    _wrap(xr.Dataset, "_isel_fancy", _select)
    _wrap(xr.Dataset, "chunk", _chunk)
    _wrap(dataset, "get_chunksizes", _chunk_sizes)
    _wrap(apply_ufunc, "apply_variable_ufunc", _apply)
    _wrap(xr.Dataset, "polyfit", _polyfit)
    _wrap(fit, "least_squares", _least_squares)
    for manager in list_chunkmanagers().values():
        _wrap(manager, "from_array", _from_array)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _suits_flox(original: Callable[..., bool], obj: Any) -> bool:
    """flox knows only Dask and Cubed, and would load any other array."""
    return not holds_lazies(obj) and original(obj)


def _reduce_groups(original: Callable[..., Any], groups: Any, /, func: Any, dim: Any = None, **keywords: Any) -> Any:
    found = reduced_by_group(groups, func, dim, **keywords) if holds_lazies(groups._obj) else None
    return original(groups, func, dim, **keywords) if found is None else found


def _reduce_windows(original: Callable[..., Any], rolling: Any, *arguments: Any, **keywords: Any) -> Any:
    """bottleneck and numbagg would load it."""
    if not holds_lazies(rolling.obj):
        return original(rolling, *arguments, **keywords)
    with xr.set_options(use_bottleneck=False, use_numbagg=False):
        return original(rolling, *arguments, **keywords)


def _apply(original: Callable[..., Any], func: Any, *arguments: Any, **keywords: Any) -> Any:
    """xarray would have the user put each core dimension into one chunk. The planner does that."""
    if any(isinstance(each, xr.Variable) and is_lazy(each) for each in arguments):
        keywords["dask_gufunc_kwargs"] = {"allow_rechunk": True, **(keywords.get("dask_gufunc_kwargs") or {})}
    return original(func, *arguments, **keywords)


def _polyfit(
    original: Callable[..., Any], data: Any, dim: Any, deg: int, skipna: Any = None, *more: Any, **keywords: Any
) -> Any:
    """Without `skipna`, xarray would read all the data to see whether it has any NaN."""
    return original(data, dim, deg, True if skipna is None and holds_lazies(data) else skipna, *more, **keywords)


def _least_squares(original: Callable[..., Any], lhs: Any, rhs: Any, **keywords: Any) -> Any:
    if not isinstance(rhs, Lazy):
        return original(lhs, rhs, **keywords)
    rows, sizes = np.moveaxis(rhs, 0, -1), {"k": lhs.shape[1]}  # type: ignore[type-var]
    terms, residuals = apply_gufunc(_fitted, "(n)->(k),()", [rows], ["f8", "f8"], sizes, lhs=lhs, **keywords)
    return np.moveaxis(terms, -1, 0), residuals


def _fitted(rows: Any, lhs: Any, **keywords: Any) -> Any:
    terms, residuals = nputils.least_squares(lhs, rows.reshape(-1, rows.shape[-1]).T, **keywords)
    return terms.T.reshape(*rows.shape[:-1], -1), residuals.reshape(rows.shape[:-1])


def _look_up(original: Callable[..., Any], table: Any, key: Any) -> Any:
    """`idxmax` indexes a coordinate by a Lazy, which xarray allows only for Dask."""
    index = key[0] if type(key) is tuple and len(key) == 1 else None
    if not (isinstance(index, xr.Variable) and is_lazy(index) and index.dtype.kind in "iu" and table.ndim == 1):
        return original(table, key)
    if table.dtype.kind not in "biufcmM" or (is_lazy(table) and not node_of(table.data).is_held):
        raise UnsupportedFunctionError(
            "only numbers and datetime64 that are in memory can be looked up by a lazy index, as idxmax and idxmin "
            "do; call compute() on the result of argmax or argmin, and index with that"
        )
    return xr.Variable(index.dims, mapped(_taken, (index.data, table.values), {}, table.dtype), table.attrs)


def _select(original: Callable[..., Any], data: Any, indexers: Any, **keywords: Any) -> Any:
    """A condition along one dimension decides the result's shape, so it has to be computed now."""

    def known(index: Any) -> Any:
        is_condition = isinstance(index, xr.DataArray) and index.dtype.kind == "b" and index.ndim == 1
        return index.compute() if is_condition and holds_lazies(index) else index

    return original(data, {dim: known(index) for dim, index in indexers.items()}, **keywords)


def _assign(original: Callable[..., Any], variable: Any, key: Any, value: Any) -> None:
    if is_lazy(variable):
        raise UnsupportedFunctionError("lazy data cannot be assigned to; write x = x.where(~condition, value)")
    original(variable, key, value)


def _chunk(original: Callable[..., Any], data: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """The variables that are in memory would go to Dask, and xarray cannot compute those together with Lazies."""
    found = original(data, *arguments, **keywords)
    if not holds_lazies(data):
        return found
    return found._replace(
        {name: found.variables[name] if is_lazy(own) else own for name, own in data.variables.items()}
    )


def _taken(indices: Any, table: Any) -> Any:
    return table[indices]


def _chunk_sizes(original: Callable[..., Any], variables: Any) -> Any:
    """xarray refuses variables whose chunks differ. Those of Lazies are only hints, so the first of them count."""
    variables = list(variables)
    hints = {dim: n for each in reversed(variables) if is_lazy(each) for dim, n in each.chunksizes.items()}
    found = original(each for each in variables if not is_lazy(each))
    return Frozen(hints | dict(found)) if hints else found


def _from_array(original: Callable[..., Any], data: Any, chunks: Any, **keywords: Any) -> Any:
    """`ds.chunk()` asks the default manager, which would put the Lazy inside a Dask array."""
    return data.rechunk(chunks) if isinstance(data, Lazy) else original(data, chunks, **keywords)
