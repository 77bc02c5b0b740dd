"""What the same xarray script reads when it runs again, and how it plans and computes."""

import collections
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import xarray as xr
import zarr

import arrayflow as af
from arrayflow.array.stored import StoredVolume
from tests.xarray.cases import BENCHMARKS, archived, assert_equal_to_rounding, stored_result, weather

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Consolidated metadata")
UPDATED = {
    "daily means": lambda ds: ds.t.resample(time="1D").mean(),
    "rolling mean": lambda ds: ds.t.rolling(time=15, center=True).mean(),
    "rolling mean of days": lambda ds: ds.t.resample(time="1D").mean().rolling(time=7).mean(),
    "climatology": lambda ds: ds.t.groupby("time.month").mean(),
    "spread by season": lambda ds: ds.t.groupby("time.season").std(),
    "daily cycle": lambda ds: ds.t.groupby("time.hour").mean(),
    "mean": lambda ds: ds.t.mean("time"),
    "area mean": lambda ds: ds.t.weighted(np.cos(np.deg2rad(ds.lat))).mean(("lat", "lon")),
    "departure from a fixed period": lambda ds: (
        ds.t.groupby("time.month") - ds.t.sel(time=slice("2021-01", "2021-12")).groupby("time.month").mean()
    ),
}


@pytest.fixture
def steps_read(monkeypatch):
    """How often each time step of each variable of weather.zarr is read."""
    found, load = collections.defaultdict(collections.Counter), StoredVolume.load

    def counting(self, ranges, *arguments):
        if "weather.zarr/" in self.url and len(ranges) == 3:
            found[self.url[-1]].update(ranges[0])
        return load(self, ranges, *arguments)

    monkeypatch.setattr(StoredVolume, "load", counting)
    return found


@pytest.mark.parametrize("name", UPDATED)
def test_a_new_day_reads_only_the_end(name, steps_read):
    data = weather(3204, "6h")[["t"]]
    af.plan.append(data.isel(time=slice(3200)), "weather.zarr", dim="time", chunks={"time": 40}, durable=False).run()
    stored_result(UPDATED[name](af.open_dataset("weather.zarr")))
    steps_read.clear()
    assert stored_result(UPDATED[name](af.open_dataset("weather.zarr")))[0].tasks_run == 0
    assert not steps_read

    af.plan.append(data.isel(time=slice(3200, None)), "weather.zarr", dim="time").run()
    steps_read.clear()
    found = stored_result(UPDATED[name](af.open_dataset("weather.zarr")))[1]
    assert min(steps_read["t"]) >= 2800
    assert_equal_to_rounding(found, UPDATED[name](data))


def test_a_new_file_of_an_archive_is_the_only_one_read():
    data, reports = weather(62), []
    for days in (30, 31):
        for day in range(days)[len(reports) * 30 :]:
            data[["t"]].isel(time=slice(2 * day, 2 * day + 2)).to_netcdf(f"{day:02}.nc", engine="h5netcdf")
        report, found = stored_result(af.open_dataset("*.nc").resample(time="1D").max())
        reports.append(report)
    assert reports[1].bytes_read < reports[0].bytes_read / 8
    assert_equal_to_rounding(found, data[["t"]].resample(time="1D").max())


@pytest.mark.parametrize("name", ["wind speed", "time means", "eddy fluxes", "weighted RMSE", "daily maximum"])
def test_all_variables_share_one_read(name, steps_read):
    stored_result(BENCHMARKS[name](archived(weather(), chunks={"time": 8})))
    assert {count for steps in steps_read.values() for count in steps.values()} == {1}


def test_a_departure_from_the_mean_reads_twice(steps_read):
    ds = archived(weather(), chunks={"time": 4})
    stored_result(ds - ds.mean("time"))
    assert {count for steps in steps_read.values() for count in steps.values()} == {2}


def test_a_changed_script_replaces_its_result():
    ds, data = archived(weather()), weather()
    for code in (
        lambda ds: ds.t.groupby("time.month").mean(),
        lambda ds: ds.t.groupby("time.month").max(),
        lambda ds: ds.t.shift(time=1).groupby("time.month").max(),
        lambda ds: ds.u.rename("t").groupby("time.month").max(),
    ):
        assert_equal_to_rounding(stored_result(code(ds))[1], code(data))


def test_chunks_and_encoding():
    ds, encoding = archived(weather()), {"t": {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -32768}}
    anomaly = (ds - ds.mean("time"))[["t", "u"]]
    found = stored_result(anomaly, chunks={"time": -1, "lat": 2}, encoding=encoding, memory="2MiB")[1]
    assert (found.t.encoding["dtype"], found.u.encoding["chunks"]) == ("int16", (160, 2, 8))
    xr.testing.assert_allclose(found, anomaly.compute(), atol=0.006)
    packed = af.open_dataset("result.zarr")
    assert isinstance(packed.t.data, af.Lazy)
    xr.testing.assert_identical(packed.compute(), found)
    with pytest.raises(af.PlanError, match="'w', which the result lacks"):
        af.plan.copy(anomaly, "other.zarr", encoding={"w": {"dtype": "f8"}})


@pytest.mark.parametrize("chunks", [None, (7, 5, 3)])
def test_to_zarr_with_any_chunks_and_in_a_region(chunks):
    ds, data = archived(weather()), weather()
    (ds * 2).to_zarr("out.zarr", encoding={"t": {"chunks": chunks}} if chunks else None, safe_chunks=False)
    part = ds[["t"]].isel(time=slice(30, 77)).drop_vars(["lat", "lon"])
    part.to_zarr("out.zarr", region={"time": slice(30, 77)}, safe_chunks=False)
    expected = data * 2
    expected.t[30:77] = data.t[30:77]
    xr.testing.assert_equal(xr.open_zarr("out.zarr").load(), expected)
    assert zarr.open_array("out.zarr/t").chunks == (chunks or (12, 4, 8))


def test_to_netcdf_plot_and_values():
    from matplotlib.figure import Figure

    ds, data = archived(weather()), weather()
    ds.resample(time="MS").max().to_netcdf("out.nc", engine="h5netcdf")
    xr.testing.assert_equal(xr.load_dataset("out.nc"), data.resample(time="MS").max())
    mesh = (ds.u - ds.u.mean("time")).isel(time=0).plot(ax=Figure().subplots())
    np.testing.assert_allclose(mesh.get_array(), (data.u - data.u.mean("time"))[0], atol=1e-6)
    assert float(ds.u.max()) == float(data.u.max())
    assert "Lazy" in repr(ds.t)
    assert "Lazy" in ds._repr_html_()


@pytest.fixture(scope="module")
def forty_years(tmp_path_factory):
    """Only its metadata and coordinates are stored."""
    url = tmp_path_factory.mktemp("era") / "era.zarr"
    axes = {"time": pd.date_range("1980", periods=350_000, freq="h"), "lat": np.arange(721.0), "lon": np.arange(1440.0)}
    xr.Dataset(coords=axes).to_zarr(url, consolidated=False)
    zarr.create_array(
        url, name="t", shape=(350_000, 721, 1440), chunks=(1, 721, 1440), dtype="f4", dimension_names=axes
    )
    return af.open_dataset(url)


def test_forty_years_of_hours_are_a_few_nodes(forty_years):
    days, months = forty_years.resample(time="1D").mean(), forty_years.groupby("time.month")
    assert "14,584" in str(af.plan.copy(days, "daily.zarr").explain())
    assert "350,000" in str(af.plan.copy(months - months.mean(), "anomaly.zarr").explain())


REFUSED = {
    "a function of NumPy's": (lambda t: np.sort(t.data), "sort"),
    "values": (lambda t: t.values, "1.4 TiB.*limit of 1 GiB"),
    "SciPy": (lambda t: scipy.signal.detrend(t), "limit of 1 GiB"),
    "groups by values": (lambda t: t.groupby_bins((t[:, 0, 0] * 2).rename("x"), [0, 1]).mean(), "load them first"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_lazy_is_refused_unread(name, forty_years, monkeypatch):
    monkeypatch.setattr(StoredVolume, "load", lambda *_: pytest.fail("it read data"))
    code, message = REFUSED[name]
    with pytest.raises(af.ArrayflowError, match=message):
        code(forty_years.t)


@pytest.mark.long
def test_without_dask_open_zarr_works_as_before():
    archived(weather())
    code = """
import importlib.metadata, sys
sys.modules["dask"], every = None, importlib.metadata.entry_points
def entry_points(**choice):
    found = every(**choice)
    return [each for each in found if each.name != "cubed"] if choice.get("group") == "xarray.chunkmanagers" else found
importlib.metadata.entry_points = entry_points
import xarray as xr, arrayflow as af
plain = xr.open_zarr("weather.zarr")
assert plain.u.chunks is None and type(plain.u.data).__name__ == "ndarray"
assert float(af.open_dataset("weather.zarr").u.max()) == float(plain.u.max())
assert xr.open_zarr("weather.zarr").u.chunks is None
"""
    subprocess.run([sys.executable, "-c", code], check=True)
