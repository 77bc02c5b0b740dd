"""From xarray's objects to datasets, and for small variables back. Nothing here imports xarray until it is needed."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.coding import Coding, plain, recoded
from arrayflow.array.view import Capturable, View
from arrayflow.datasets.dataset import MOST_HELD, Dataset, Variable
from arrayflow.datasets.foreign import foreign_view
from arrayflow.datasets.links import LINKS
from arrayflow.datasets.times import as_counts, encode_times, holds_times
from arrayflow.errors import ConfigError, require
from arrayflow.formats.conventions import FILL, PACKING

UNNAMED = "data"

LazyView = Callable[[str, Any, Coding], View]
"""Gets the name of a variable whose data is a Lazy, the variable and a coding, and gives the view of its numbers."""


def is_labelled(value: object) -> bool:
    xr = sys.modules.get("xarray")
    return xr is not None and isinstance(value, xr.Dataset | xr.DataArray)


def as_xarray_dataset(value: Any) -> Any:
    return value if hasattr(value, "data_vars") else value.to_dataset(name=value.name or UNNAMED)


def holds_lazies(value: Any) -> bool:
    """Whether the data of a DataArray, or of any variable of a Dataset, is a Lazy."""
    return any(map(is_lazy, value.variables.values() if hasattr(value, "data_vars") else [value.variable]))


def is_lazy(variable: Any) -> bool:
    return variable.chunks is not None and isinstance(variable.data, Capturable)


def from_xarray(value: Any, lazy_view: LazyView) -> Dataset:
    """Coordinates on one axis, and small variables of times or text, are read now, unless they are Lazies."""
    source = as_xarray_dataset(value)
    for name in (*source.variables, *source.dims):
        if not isinstance(name, str):
            raise ConfigError(f"Zarr cannot store the name {name!r}; rename it to text")
    others = [name for name in source.coords if name not in source.dims]
    variables = {}
    for name, variable in source.variables.items():
        is_small = variable.dtype.kind not in "biufc" or (name in source.coords and variable.ndim <= 1)
        is_held = (is_small and variable.size <= MOST_HELD and not is_lazy(variable)) or variable.dtype.hasobject
        found = held(name, variable) if is_held else _lazy(name, variable, lazy_view)
        own = [other for other in others if name not in source.coords and set(source[other].dims) <= set(variable.dims)]
        links = {key: variable.encoding[key] for key in LINKS if key in variable.encoding and key != "coordinates"}
        variables[name] = replace(
            found, attrs=links | ({"coordinates": " ".join(own)} if own else {}) | {**found.attrs}
        )
    return Dataset("the xarray Dataset", variables, frozenset(source.coords), dict(source.attrs))


def held(name: str, variable: Any) -> Variable:
    values, attrs = encoded(name, np.asarray(variable.values), variable.encoding)
    return Variable.holding(variable.dims, values, {**variable.attrs, **attrs})


def encoded(name: str, values: NDArray[Any], encoding: Mapping[str, Any]) -> tuple[NDArray[Any], dict[str, Any]]:
    """The numbers to store under xarray's `encoding`, and the attributes that say how."""
    if holds_times(values):
        return encode_times(values, encoding, name)
    if values.dtype.kind in "OUT":
        if not all(isinstance(item, str) for item in values.flat):
            raise ConfigError(f"{name} holds objects other than text; convert it with astype(), or reset_index() it")
        return values.astype(np.dtypes.StringDType()), {}
    coding, attrs = packing(name, values.dtype, encoding)
    return coding.encode(values, name), attrs


def packing(name: str, dtype: np.dtype[Any], encoding: Mapping[str, Any]) -> tuple[Coding, dict[str, Any]]:
    """The coding that xarray's `encoding` asks for, for values of that dtype, and its attributes."""
    if dtype.kind not in "iuf":
        return plain(dtype), {}
    stored = np.dtype(encoding.get("dtype", dtype)).newbyteorder("=")
    attrs = {key: encoding[key] for key in PACKING if encoding.get(key) is not None}
    if stored.kind == "f" and FILL not in encoding and "missing_value" not in attrs:
        attrs[FILL] = np.nan
    return Coding.of(stored, attrs, name), attrs


def in_memory(dataset: Dataset, names: Iterable[str]) -> Any:
    """Those variables as an xarray Dataset, read and decoded."""
    xr = require("xarray", "xarray", "Working on a dataset's coordinates")
    stored = {}
    for name in names:
        variable = dataset.variables[name]
        stored[name] = xr.Variable(variable.dims, for_xarray(variable.read()), variable.all_attrs)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", xr.SerializationWarning)  # of dates that only cftime can hold
            durations = xr.coders.CFTimedeltaCoder(decode_via_units=False)
            found = xr.decode_cf(xr.Dataset(stored), decode_coords=False, decode_timedelta=durations).load()
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"cannot decode {dataset.url}; mend its attributes ({error})") from error
    return found.set_coords([name for name in stored if name in dataset.coordinates])


def for_xarray(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(object) if values.dtype.kind == "T" else values


def _lazy(name: str, variable: Any, lazy_view: LazyView) -> Variable:
    if variable.dtype.kind in "mM":
        counts = np.dtype(np.int64)
        if is_lazy(variable):
            view = lazy_view(name, variable.astype(counts), plain(counts))
        else:
            view = foreign_view(name, variable, counts)
        return Variable(view, {**variable.attrs, **as_counts(variable.dtype)})
    # One that was opened with no decoding is stored as it is.
    encoding = {FILL: None} if set(PACKING) & set(variable.attrs) else variable.encoding
    coding, attrs = packing(name, variable.dtype.newbyteorder("="), encoding)
    if is_lazy(variable):
        return Variable(lazy_view(name, variable, coding), {**variable.attrs, **attrs})
    view = foreign_view(name, variable)
    return Variable(recoded(view, plain(view.dtype), coding, name), {**variable.attrs, **attrs})
