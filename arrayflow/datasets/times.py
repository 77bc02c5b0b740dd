"""Instants and durations as counts of a unit, always exactly."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.datasets.dataset import TIMING
from arrayflow.errors import ConfigError, require
from arrayflow.formats.conventions import PACKING

_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_EPOCH = "1970-01-01"


def holds_times(values: NDArray[Any]) -> bool:
    is_cftime = values.dtype.hasobject and values.size and type(values.flat[0]).__module__.startswith("cftime")
    return values.dtype.kind in "mM" or bool(is_cftime)


def encode_times(values: NDArray[Any], wanted: Mapping[str, Any], where: str) -> tuple[NDArray[Any], dict[str, Any]]:
    """The counts and their attributes: in the `wanted` encoding if that is exact, and else in finer units."""
    xr = require("xarray", "xarray", "Encoding times")
    for encoding in _encodings(values, wanted):
        with warnings.catch_warnings(), suppress(ValueError, OverflowError, TypeError):
            warnings.simplefilter("ignore")  # It warns of what is checked here.
            counts = xr.conventions.encode_cf_variable(xr.Variable("n", values.ravel(), encoding=encoding))
            attrs = {**counts.attrs, "units": encoding["units"]}
            stored = np.asarray(counts.values).astype(encoding["dtype"])
            if _same(_decoded(xr, stored, attrs, values.dtype), values.ravel()):
                return stored.reshape(values.shape), attrs
    raise ConfigError(f"the times for {where} cannot be stored exactly; round them, or give them all one calendar")


def as_counts(dtype: np.dtype[Any]) -> dict[str, Any]:
    """The attributes under which NumPy's own 64-bit counts stand for the same times."""
    unit = _UNITS[np.datetime_data(dtype)[0]]
    if dtype.kind == "m":
        return {"units": unit, "dtype": str(dtype)}
    return {"units": f"{unit} since {_EPOCH}", "calendar": "proleptic_gregorian"}


def _encodings(values: NDArray[Any], wanted: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    own = {name: wanted[name] for name in (*TIMING, *PACKING, "dtype") if name in wanted}
    if "units" in own:
        yield {"dtype": np.dtype("i8"), **own}
    calendar = {"calendar": own["calendar"]} if "calendar" in own else {}
    for epoch in dict.fromkeys([str(own.get("units", "")).partition(" since ")[2] or _EPOCH, _EPOCH]):
        for unit in _UNITS.values():
            units = unit if values.dtype.kind == "m" else f"{unit} since {epoch}"
            yield {"units": units, "dtype": np.dtype("i8"), **calendar}


def _decoded(xr: Any, counts: NDArray[Any], attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    unit = "ns" if dtype.hasobject else np.datetime_data(dtype)[0]
    coder = xr.coders.CFDatetimeCoder(use_cftime=dtype.hasobject, time_unit=unit)
    found = xr.decode_cf(xr.Dataset({"times": ("n", counts, attrs)}), decode_times=coder, decode_timedelta=True)
    return np.asarray(found["times"].values)


def _same(found: NDArray[Any], values: NDArray[Any]) -> bool:
    return found.dtype.kind == values.dtype.kind and bool(
        np.all((found == values) | (found != found) & (values != values))
    )
