import os
import pickle
import re
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from xarray.testing import assert_identical

import arrayflow as af
import arrayflow.xarray
from tests.datasets import OSTIA, PACKED, assert_close, assert_consolidated, ostia, read, to_zarr, weather
from tests.servers import Server, Web
from tests.support import files, stored


@pytest.mark.parametrize(
    "engine",
    ["local", pytest.param("dask", marks=pytest.mark.long), pytest.param("beam", marks=pytest.mark.exhaustive)],
    indirect=True,
)
def test_results_on_real_sea_temperatures_equal_xarrays(engine):
    series = af.plan.copy(OSTIA, "series.zarr", chunks={"time": -1, "latitude": 8})
    smooth = ostia().arrayflow.map_blocks(
        lambda ds: ds.surface_temperature.rolling(longitude=5, center=True).mean(),
        "smooth.zarr",
        halo={"longitude": 2},
        boundary={"longitude": "wrap"},
        chunks={"time": 27, "longitude": 200},
    )
    af.plan.together(
        af.plan.downsample(series, "coarse.zarr", factors={"time": 4, "latitude": 4, "longitude": 5}),
        af.plan.reduce(series, "months.zarr", by="time.month"),
        af.plan.append(series, "appended.zarr", dim="time"),
        smooth,
    ).run(**engine)
    expected = ostia()
    assert_identical(read("series.zarr"), expected)
    assert_identical(read("appended.zarr"), expected)
    assert af.open("series.zarr/surface_temperature").chunks == (54, 8, 432)
    # xarray averages bounds and repeats the grid mapping, and test_cells.py has the right values for those.
    grid = ["time_bnds", "forecast_reference_time_bnds", "latitude_longitude"]
    data = expected.drop_vars(grid)
    assert_close(
        read("coarse.zarr").drop_vars(grid), data.coarsen(time=4, latitude=4, longitude=5, boundary="pad").mean()
    )
    assert_close(read("months.zarr").drop_vars(grid), data.groupby("time.month").mean())
    wrapped = expected.surface_temperature.pad(longitude=2, mode="wrap").rolling(longitude=5, center=True).mean()
    assert_close(read("smooth.zarr"), wrapped.isel(longitude=slice(2, -2)).to_dataset())


def source_of(kind, dataset):
    if kind.startswith("NETCDF"):
        dataset.to_netcdf("a.nc", format=kind, engine="netcdf4", unlimited_dims=["time"] * (kind == "NETCDF4"))
        return "a.nc", xr.load_dataset("a.nc")
    path = to_zarr(dataset, "a.zarr", {"time": 3}, 2 if kind == "zarr2" else 3)
    opened = {
        "memory": lambda: dataset,
        "lazy": lambda: xr.open_zarr(path, chunks=None),
        "dask": lambda: xr.open_zarr(path),
        "ours": lambda: xr.open_dataset(path, engine="arrayflow"),
        "undecoded": lambda: xr.open_zarr(path, chunks=None, decode_cf=False),
    }
    return opened.get(kind, lambda: path)(), read(path)


@pytest.mark.long
@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
@pytest.mark.parametrize(
    "kind", ["zarr2", "zarr3", "NETCDF4", "NETCDF3_64BIT", "memory", "lazy", "dask", "ours", "undecoded"]
)
@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")  # for the characters of NetCDF 3
def test_a_copy_is_the_same_dataset_with_the_same_packed_integers(kind, format):
    dataset = weather(calendar="360_day", use_cftime=True) if format == "zarr2" else weather()
    dataset["wet"] = dataset.rain > 0.5
    dataset["lead"] = ("lon", np.arange(7) * np.timedelta64(90, "m").astype("m8[ns]"))
    source, expected = source_of(kind, dataset)
    plan = af.plan.copy(source, "b.zarr", chunks={"lat": 2}, format=format)
    assert not os.path.exists("b.zarr")
    plan.run()
    xr.testing.assert_allclose(read("b.zarr"), expected, rtol=1e-14)
    assert_identical(read("b.zarr").drop_vars("heat"), expected.drop_vars("heat"))
    packed = np.where(dataset.heat.isnull(), -32768, np.rint((dataset.heat - 280) * 100)).astype("int16")
    np.testing.assert_array_equal(zarr.open_array("b.zarr/heat")[...], packed, strict=True)
    assert af.open("b.zarr/heat").chunks[1] == 2
    assert_consolidated("b.zarr")
    assert_identical(plan.output.load(), read("b.zarr"))
    before = files("b.zarr/heat/c")
    assert pickle.loads(pickle.dumps(plan)).run().tasks_run == 0
    assert (plan.verify().ok, files("b.zarr/heat/c")) == (True, before)


def test_dimensions_that_are_not_named_keep_their_chunks_and_variables_bring_their_coordinates():
    source = to_zarr(weather(), "a.zarr", {"time": 3, "lon": 4})
    af.plan.copy(source, "b.zarr", variables=["storms", "heat"], chunks={"time": -1}, shards={"lon": 8}).run()
    assert (af.open("b.zarr/heat").chunks, af.open("b.zarr/heat").shards) == ((10, 5, 4), (10, 5, 8))
    assert_identical(read("b.zarr"), read(source)[["storms", "heat"]])
    af.plan.copy(source, "c.zarr", variables="storms", attrs={"by": "me"}).run()
    assert_identical(read("c.zarr"), read(source)[["storms"]].assign_attrs(by="me"))


def test_regions_masks_and_casts_apply_to_the_data():
    dataset = read(to_zarr(weather(), "a.zarr", {"time": 3}))
    keep = np.arange(35).reshape(5, 7) % 3 > 0
    mask = stored(keep, dims=("lat", "lon"))
    af.plan.copy("a.zarr", "b.zarr", variables="heat", mask=mask, region={"time": "2:5"}).run()
    expected = dataset[["heat"]].where(xr.DataArray(keep, dims=("lat", "lon")) & dataset.time.isin(dataset.time[2:5]))
    xr.testing.assert_equal(read("b.zarr"), expected)
    af.plan.copy("a.zarr", "c.zarr", variables="heat", dtype="float32").run()
    assert zarr.open_array("c.zarr/heat").dtype == "float32"
    xr.testing.assert_equal(read("c.zarr").heat, dataset.heat.astype("float32"))


@pytest.mark.on("gcs")
@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
def test_metadata_and_the_coordinate_are_written_once_through_two_429s(place, format):
    dataset = xr.Dataset({"v": ("time", np.arange(64.0))}, {"time": xr.date_range("2000", periods=64)})
    plan = af.plan.copy(dataset, f"{place.url}/b.zarr", chunks={"time": 1}, block={"time": 1}, format=format)
    place.server.inject(429, "write", r"b.zarr/time/(c/)?0", times=2)
    report = plan.run(workers=8)
    assert (report.tasks_run, report.retries) == (65, 2)
    writes = [each.name for each in place.server.requests("write") if each.status < 300]
    writes = [name for name in writes if not re.search(r"\.arrayflow|/claims.json|/runs/", name)]
    assert len(writes) == len(set(writes)) > 65
    assert_identical(xr.load_dataset(f"{place.url}/b.zarr", engine="arrayflow"), dataset)


def test_a_value_that_its_packing_cannot_hold_is_an_error():
    def packed(value, **changes):
        dataset = xr.Dataset({"t": ("x", [280.0, value])})
        dataset.t.encoding = {**PACKED, **changes}
        return dataset

    for dataset, message in [
        (packed(700.0), r"700.0 in t, which holds int16 with scale_factor 0.01 and add_offset 280"),
        (packed(280 - 327.68), "read back as missing"),
        (packed(np.nan, _FillValue=None), "needs a _FillValue"),
    ]:
        with pytest.raises(af.TaskError, match=message):
            af.plan.copy(dataset, "b.zarr", overwrite=True).run()
        assert not Path("b.zarr/zarr.json").exists()


def test_an_xarray_source_is_followed_by_its_values():
    to_zarr(weather(), "a.zarr", {"time": 1})

    def plan():
        return af.plan.copy(xr.open_zarr("a.zarr")[["rain"]] * 2, "b.zarr", chunks={"time": 2})

    kept = plan()
    kept.run()
    assert plan().run().tasks_run == 0
    zarr.open_array("a.zarr/rain")[3] = 5
    assert kept.status().stale == 1
    assert kept.run().tasks_run == 1
    xr.testing.assert_equal(read("b.zarr").rain, read("a.zarr").rain * 2)


def test_a_rechunk_through_scratch_notices_a_change_to_an_xarray_source():
    dataset = xr.Dataset({"v": (("t", "x"), np.arange(4096.0).reshape(64, 64))})
    dataset.v.encoding["preferred_chunks"] = {"t": 1, "x": 64}
    plan = af.plan.copy(dataset, "b.zarr", chunks={"t": 64, "x": 1}, memory=6000)
    assert plan.run().scratch_bytes
    assert plan.run().tasks_run == 0
    dataset.v[3, 3] = -1
    plan.run()
    assert_identical(read("b.zarr"), dataset)


def test_other_peoples_data_is_safe():
    source = to_zarr(weather(), "a.zarr")
    to_zarr(weather(seed=1), "theirs.zarr")
    before = files()
    for target, message in [("theirs.zarr", "no arrayflow plan created"), ("a.zarr", "holds the source|overlaps")]:
        with pytest.raises(af.PlanError, match=message):
            af.plan.copy(source, target)
    for lazy in (
        xr.open_zarr(source) + 1,
        xr.open_zarr(source, chunks=None),
        xr.open_dataset(source, engine="arrayflow"),
    ):
        with pytest.raises(af.PlanError, match="the source"):
            af.plan.copy(lazy[["rain"]].reset_coords(drop=True), "a.zarr", overwrite=True)
    assert files() == before
    af.plan.copy(source, "theirs.zarr", overwrite=True).run()
    assert af.plan.copy(source, "theirs.zarr", overwrite=True).run().tasks_run == 0
    with pytest.raises(af.PlanError, match="crs, heat, height, storms, which this plan does not write"):
        af.plan.copy(source, "theirs.zarr", variables="rain")
    af.plan.copy(source, "theirs.zarr", variables="rain", overwrite=True).run()
    assert_identical(read("theirs.zarr"), read(source)[["rain"]])


def test_an_attribute_that_the_source_loses_leaves_the_copy():
    plan = af.plan.copy(to_zarr(weather(), "a.zarr"), "b.zarr")
    plan.run()
    del af.open("a.zarr/heat", "r+").attrs["add_offset"]
    assert plan.run().tasks_run == 0
    assert_identical(read("b.zarr"), read("a.zarr"))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"variables": ["haet"]}, "no variable 'haet'; did you mean 'heat'"),
        ({"variables": []}, "names none"),
        ({"chunks": {"tiem": 1}}, "did you mean 'time'"),
        ({"chunks": {"time": 0}}, "at least 1"),
        ({"format": "n5"}, "zarr3 or zarr2"),
        ({"voxel_size": 2}, "is for one array"),
        ({"region": [(0, 1)]}, "a dict by dimension"),
    ],
)
def test_wrong_keywords_are_refused(keywords, message):
    with pytest.raises(af.PlanError, match=message):
        af.plan.copy(weather(), "b.zarr", **keywords)


@pytest.mark.parametrize("name", ["../up", "a/b", "zarr.json", ".zattrs", ""])
def test_a_name_that_would_leave_its_place_is_refused(name):
    with pytest.raises(af.PlanError, match="rename it"):
        af.plan.copy(xr.Dataset({name: ("x", [1])}), "b.zarr")


def test_builders_of_single_arrays_say_what_to_give():
    with pytest.raises(af.PlanError, match="one array, not a dataset"):
        af.plan.segment(af.plan.copy(weather(), "b.zarr"), "c.zarr")
    with pytest.raises(af.PlanError, match="variables= is for a dataset"):
        af.plan.copy(stored([1]), "c.zarr", variables=["a"])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_every_change_keeps_consolidated_metadata_true(zarr_format):
    to_zarr(weather(), "a.zarr", zarr_format=zarr_format)
    heat = af.open("a.zarr/heat", "r+")
    for change in (
        lambda: heat.attrs.update(note="new"),
        lambda: heat.resize({"time": 12}),
        lambda: af.create("a.zarr/deep/new", (4,), dtype="u1"),
        lambda: af.plan.copy(heat, "a.zarr/twin").run(),
        lambda: af.plan.pyramid(stored(np.ones((4, 4))), "a.zarr/image", levels=2).run(),
        lambda: af.plan.copy(weather(), "a.zarr/inner").run(),
        lambda: af.create("a.zarr/inner", (4,), dtype="u1", overwrite=True),
    ):
        change()
        assert_consolidated("a.zarr")
    assert {"deep/new", "image/1"} <= dict(zarr.open_consolidated("a.zarr").members(max_depth=None)).keys()


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4"])
@pytest.mark.parametrize("records", [1, 3])
def test_netcdf_files_read_as_the_c_library_reads_them(format, records):
    with netCDF4.Dataset("a.nc", "w", format=format) as file:
        file.createDimension("t", None), file.createDimension("x", 3)
        file.title, file.numbers = "é", np.array([1.5, 2], "f4")
        file.createVariable("fixed", "f8", ("x",))[:] = [1, 2, 3]
        file.createVariable("scalar", "i4").assignValue(9)
        for number, dtype in enumerate(["i2", "f4", "i1"][:records]):
            file.createVariable(f"v{number}", dtype, ("t", "x"))[:] = np.arange(15).reshape(5, 3) + number
    expected = xr.load_dataset("a.nc", engine="netcdf4")
    assert_identical(xr.load_dataset("a.nc", engine="arrayflow"), expected)
    with Server(Web(Path.cwd())) as server:
        np.testing.assert_array_equal(af.open(f"{server.url}/a.nc/v0")[1::2, 1:].read(), expected.v0[1::2, 1:])
    Path("cut.nc").write_bytes(Path("a.nc").read_bytes()[:-8])
    with pytest.raises(af.CorruptDataError, match=r"cut\.nc"):
        af.plan.copy("cut.nc", "b.zarr")


def test_a_group_attribute_that_the_source_loses_leaves_the_copy_and_the_users_own_stays():
    source = xr.Dataset({"v": ("x", [1, 2])})
    af.plan.copy(source.assign_attrs(title="old"), "b.zarr").run()
    zarr.open_group("b.zarr").attrs["mine"] = 1
    af.plan.copy(source, "b.zarr").run()
    assert read("b.zarr").attrs == {"mine": 1}
