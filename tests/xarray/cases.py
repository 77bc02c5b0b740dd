"""A small weather archive, and ordinary xarray code to run on it."""

import numpy as np
import pandas as pd
import xarray as xr
from xarray.groupers import BinGrouper, SeasonGrouper, UniqueGrouper

import arrayflow as af


def weather(steps=160, freq="12h", seed=0):
    """Any length has the same first steps. `t` has a continent of NaN, and a few gaps."""
    rng, dims = np.random.default_rng(seed), ("time", "lat", "lon")
    zone = rng.integers(0, 4, (6, 8))
    t, u, v, gaps = np.moveaxis(rng.normal(size=(steps, 4, 6, 8)).astype("f4"), 1, 0)
    t = np.where(gaps > 1.5, np.nan, 280 + 5 * t)
    t[:, 1:3, :3] = np.nan
    times = pd.date_range("2020-11-20", periods=steps, freq=freq)
    return xr.Dataset(
        {"t": (dims, t, {"units": "K"}), "u": (dims, u), "v": (dims, v), "zone": (dims[1:], zone)},
        {"time": times, "lat": np.linspace(-75, 75, 6), "lon": np.arange(0.0, 360, 45)},
        {"title": "weather"},
    )


def archived(data, url="weather.zarr", chunks=None):
    af.plan.copy(data, url, chunks=chunks or {"time": 12, "lat": 4}, durable=False).run()
    return af.open_dataset(url)


def assert_equal_to_rounding(found, expected):
    assert isinstance(found, type(expected))
    xr.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-4)
    found, expected = (x if isinstance(x, xr.Dataset) else x.to_dataset(name="x") for x in (found, expected))
    for name, variable in expected.data_vars.items():
        assert found[name].dtype == variable.dtype or variable.dtype.kind == "M"  # xarray reads all times as ns.


def stored_result(result, url="result.zarr", run=None, **options):
    """The report of copying it, and what xarray then reads."""
    report = af.plan.copy(result, url, durable=False, **options).run(**run or {})
    found = xr.open_zarr(url, chunks=None).load()
    return report, found if isinstance(result, xr.Dataset) else found[result.name or "data"]


def area(ds):
    return np.cos(np.deg2rad(ds.lat))


def eddy_fluxes(ds):
    eddies = ds[["t", "u", "v"]] - ds[["t", "u", "v"]].mean("lon")
    return xr.Dataset({"uv": eddies.u * eddies.v, "vt": eddies.v * eddies.t}).mean("lon").resample(time="1D").mean()


def zones(ds):
    return xr.DataArray(np.arange(48).reshape(6, 8) % 5, {"lat": ds.lat, "lon": ds.lon}, name="basin")


BENCHMARKS = {
    "wind speed": lambda ds: np.hypot(ds.u, ds.v).rename("speed"),
    "time means": lambda ds: xr.Dataset({"uu": ds.u * ds.u, "vv": ds.v * ds.v, "uv": ds.u * ds.v}).mean("time"),
    "anomaly": lambda ds: ds.groupby("time.month") - ds.groupby("time.month").mean(),
    "daily maximum": lambda ds: ds.resample(time="1D").max(),
    "eddy fluxes": eddy_fluxes,
    "weighted RMSE": lambda ds: np.sqrt(((ds.u - ds.t) ** 2).weighted(area(ds)).mean(("lat", "lon"))),
    "rolling mean": lambda ds: ds.rolling(time=15).mean(),
    "percentile": lambda ds: ds.quantile(0.9, "time"),
}

OTHERS = {
    "where": lambda ds: xr.where(ds.u > 0, ds.t, -ds.v).where(ds.zone != 2, 0).fillna(1).clip(0, 285),
    "sel": lambda ds: ds.sel(time="2020-12").sel(lat=[10, -40], method="nearest"),
    "isel of lists": lambda ds: ds.isel(time=[5, 150, 3, 3], lon=[7, 0], lat=slice(None, None, -2)),
    "points": lambda ds: ds.t.isel(lat=xr.DataArray([5, 2, 3], dims="p"), lon=xr.DataArray([0, 7, 7], dims="p")),
    "one value": lambda ds: ds.u.isel(time=3, lat=2, lon=1) * 2,
    "departure": lambda ds: (ds - ds.mean("time")) / ds.std("time", ddof=1),
    "reductions": lambda ds: xr.Dataset(
        {"a": ds.t.sum("lon", min_count=7), "b": ds.t.count("lon"), "c": ds.t.min("lon")}
    ),
    "totals": lambda ds: xr.Dataset(
        {"mean": ds.t.mean(), "any": (ds.u > 3).any(), "var": ds.u.var(), "n": ds.zone.sum()}
    ),
    "median": lambda ds: ds.t.median(("lat", "time")),
    "quantiles": lambda ds: ds.t.chunk(time=-1).quantile([0.1, 0.5], "time"),
    "argmax": lambda ds: ds.u.argmax("time"),
    "idxmax": lambda ds: ds.u.idxmax("lon"),
    "seasons": lambda ds: ds.groupby("time.season").std(),
    "overlapping seasons": lambda ds: ds.t.groupby(time=SeasonGrouper(["ND", "NDJ", "JF"])).mean(),
    "idxmax of a series": lambda ds: ds.u.mean(("lat", "lon")).idxmax("time"),
    "idxmin in time": lambda ds: ds.t.isel(lat=1).idxmin("time"),
    "chunk": lambda ds: ds.assign_coords(area=area(ds)).chunk(time=-1),
    "a lazy coordinate": lambda ds: ds.u.assign_coords(level=ds.u.mean(("lat", "lon"))),
    "interp in cftime": lambda ds: ds.u.astype("f8").convert_calendar("noleap")[:4].resample(time="6h").interpolate(),
    "hours": lambda ds: ds.t.groupby("time.hour").mean(),
    "days of the year": lambda ds: ds.t.groupby("time.dayofyear") - ds.t.groupby("time.dayofyear").min(),
    "groups and space": lambda ds: ds.groupby("time.month").mean(...),
    "counts": lambda ds: ds.groupby("time.month").count(),
    "sums with a least count": lambda ds: ds.t.groupby("time.month").sum(min_count=50),
    "two keys": lambda ds: ds.groupby(["time.month", "time.hour"]).max(),
    "keys on two dimensions": lambda ds: (
        ds.t.assign_coords(north=ds.lat > 0, month=ds.time.dt.month)
        .groupby(north=UniqueGrouper(), month=UniqueGrouper())
        .mean()
    ),
    "bins": lambda ds: ds.groupby_bins("lat", [-50, 0, 1, 50], labels=[-25, 0, 25]).mean(),
    "a grouper of bins": lambda ds: ds.u.groupby(lon=BinGrouper([0, 100, 360], labels=["east", "rest"])).sum(),
    "zones": lambda ds: ds[["t", "u"]].groupby(zones(ds)).mean(),
    "departure from zones": lambda ds: ds.u.groupby(zones(ds)) - ds.u.groupby(zones(ds)).mean(),
    "medians of groups": lambda ds: ds.t.groupby("time.month").median(),
    "quantiles of groups": lambda ds: ds.u.groupby("time.month").quantile(0.25),
    "a function of groups": lambda ds: ds.u.groupby("time.hour").map(lambda x: (x - x.mean("time")) / x.max()),
    "groups by a loaded climatology": lambda ds: ds.u.groupby("time.month") - weather().u.groupby("time.month").mean(),
    "monthly sums": lambda ds: ds.resample(time="MS").sum(),
    "resampling with gaps": lambda ds: ds.t.isel(time=[*range(9), *range(40, 50)]).resample(time="2D").mean(),
    "first": lambda ds: ds.t.resample(time="MS").first(),
    "upsampling": lambda ds: ds.u.isel(time=slice(6)).resample(time="3h").ffill(),
    "centred windows": lambda ds: ds.t.rolling(time=6, center=True, min_periods=2).max(),
    "windows on two dimensions": lambda ds: ds.t.rolling(lat=3, lon=2, min_periods=1).sum(),
    "spread of windows": lambda ds: ds.t.rolling(time=5).std(),
    "constructed windows": lambda ds: ds.u.rolling(time=4).construct("window", stride=3).mean("window"),
    "coarsen": lambda ds: ds.coarsen(time=7, lon=3, boundary="pad").mean(),
    "weighted spread": lambda ds: ds.t.weighted(area(ds)).std("lat"),
    "shift and roll": lambda ds: ds.u.shift(time=3) + ds.v.roll(lon=2) - ds.t.shift(lat=-1, fill_value=0),
    "diff": lambda ds: ds.diff("time", 2),
    "cumsum": lambda ds: ds.t.cumsum("time"),
    "differentiate": lambda ds: ds.u.differentiate("lon") + ds.v.differentiate("time", datetime_unit="D"),
    "uneven spacing": lambda ds: ds.u.isel(lon=[0, 1, 3, 4, 7]).differentiate("lon", edge_order=2),
    "integrate": lambda ds: ds.u.integrate("lon"),
    "interp": lambda ds: ds[["t", "u"]].interp(lat=[-20.0, 3.0], lon=np.linspace(0, 300, 11)).astype("f4"),
    "interp in time": lambda ds: ds.u.astype("f8").interp(time=pd.date_range("2020-11-21 03:00", periods=9, freq="5D")),
    "concat": lambda ds: xr.concat([ds.u, ds.v * 2], pd.Index(["u", "v"], name="wind")),
    "concat in time": lambda ds: xr.concat([ds.t.isel(time=slice(100, None)), ds.t.isel(time=slice(7))], "time"),
    "merge": lambda ds: xr.merge([ds.u.isel(time=slice(20)), ds.t.isel(time=slice(10, 40))], join="outer"),
    "corr": lambda ds: xr.corr(ds.u + ds.v, ds.t, "time"),
    "dot": lambda ds: xr.dot(ds.u, ds.v, dim="lon"),
    "stack": lambda ds: ds.u.stack(cell=("lat", "lon")).unstack().transpose("lon", ...),
    "sortby": lambda ds: ds.assign_coords(lon=(ds.lon + 180) % 360 - 180).sortby("lon"),
    "full_like": lambda ds: xr.full_like(ds.u, 3) + xr.zeros_like(ds.zone),
    "apply_ufunc": lambda ds: xr.apply_ufunc(np.arctan2, ds.u, ds.zone, dask="parallelized"),
    "core dimensions": lambda ds: xr.apply_ufunc(
        np.sort, ds.u, input_core_dims=[["time"]], output_core_dims=[["time"]], dask="parallelized"
    ),
    "interpolate_na": lambda ds: ds.t.interpolate_na("time"),
    "trend": lambda ds: ds.t.polyfit("time", 1),
    "vectorize": lambda ds: xr.merge(
        each.rename(f"c{n}")
        for n, each in enumerate(
            xr.apply_ufunc(
                lambda x, y: tuple(np.polyfit(x, y, 1)),
                ds.lon,
                ds.u.isel(time=slice(9)),
                input_core_dims=[["lon"]] * 2,
                output_core_dims=[[], []],
                vectorize=True,
                dask="parallelized",
            )
        )
    ),
}
