"""Eight jobs in plain xarray, which every tool runs on its own lazy arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

SHAPE, STEPS = (1460, 180, 360), 8
"""A year of steps of six hours, and the steps in a stored chunk."""


class Code(NamedTuple):
    reads: str  # the variables, which each have one letter
    apply: Callable[[Any], Any]


def _wind_speed(ds: Any) -> Any:
    return np.sqrt(ds.u**2 + ds.v**2).to_dataset(name="speed")


def _time_means(ds: Any) -> Any:
    return ds.assign(uu=ds.u * ds.u, vv=ds.v * ds.v, uv=ds.u * ds.v)[["uu", "vv", "uv"]].mean("time")


def _anomaly(ds: Any) -> Any:
    months = ds[["t"]].groupby("time.month")
    return months - months.mean()


def _eddy_fluxes(ds: Any) -> Any:
    eddies = ds - ds.mean("longitude")
    fluxes = ds.assign(uv=eddies.u * eddies.v, vt=eddies.v * eddies.t)[["uv", "vt"]]
    return fluxes.mean("longitude").resample(time="1D").mean()


def _rmse(ds: Any) -> Any:
    squares = ((ds.u - ds.t) ** 2).weighted(np.cos(np.deg2rad(ds.latitude)))
    return np.sqrt(squares.mean(("latitude", "longitude"))).to_dataset(name="rmse")


CODE = {
    "wind speed": Code("uv", _wind_speed),
    "time means": Code("uv", _time_means),
    "anomaly": Code("t", _anomaly),
    "daily maximum": Code("t", lambda ds: ds[["t"]].resample(time="1D").max()),
    "eddy fluxes": Code("tuv", _eddy_fluxes),
    "weighted RMSE": Code("tu", _rmse),
    "rolling mean": Code("t", lambda ds: ds[["t"]].rolling(time=15).mean()),
    "90th percentile": Code("t", lambda ds: ds[["t"]].quantile(0.9, "time")),
}
