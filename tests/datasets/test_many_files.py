"""Many NetCDF files as one dataset. xarray's open_mfdataset gives the answers."""

import json
import os
import pickle
import re
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import arrayflow as af
from arrayflow.cli.commands import app
from arrayflow.datasets.many.volume import FilesVolume
from arrayflow.formats.files import netcdf
from arrayflow.stores import open_store
from tests.datasets import PACKED, read, weather
from tests.support import fresh, python

DIMS = ("time", "lat", "lon")


def day(number, steps=1, seed=0, start="2001-01-01", lat=None):
    times = pd.Timestamp(start) + pd.to_timedelta(number + np.arange(steps) / steps, "D")
    values = np.random.default_rng([number, seed]).normal(280, 5, (steps, 4, 6)).astype("f4")
    values[:, 0, number % 6] = np.nan
    grid = {"time": times, "lat": np.arange(4.0) if lat is None else lat, "lon": np.arange(6) * 60.0}
    return xr.Dataset({"tas": (DIMS, values, {"units": "K"})}, grid)


def save(dataset, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.to_netcdf(path, **{"engine": "netcdf4"} | options)
    return str(path)


def days(numbers, name="days/day{}.nc", **options):
    return [save(day(number), name.format(number), **options) for number in numbers]


def by_xarray(paths, **options):
    settings = {"data_vars": "different", "coords": "different", "compat": "equals", "join": "outer"} | options
    with xr.open_mfdataset(paths, **settings) as dataset:
        return dataset.load()


def copied(source, **options):
    af.plan.copy(source, target := fresh(), **options).run()
    return read(target)


@pytest.fixture
def reads(monkeypatch):
    """The names of the files whose metadata is parsed, and of those whose data is read."""
    seen, parse, load = {"metadata": set(), "data": set()}, netcdf.contents, FilesVolume._read
    monkeypatch.setattr(
        netcdf, "contents", lambda file, *a: (seen["metadata"].add(file.store.name), parse(file, *a))[1]
    )
    monkeypatch.setattr(
        FilesVolume, "_read", lambda self, piece, *a: (seen["data"].add(piece.name), load(self, piece, *a))[1]
    )
    return seen


@pytest.mark.parametrize("source", ["days/day*.nc", "days", "days/*", "days/day{n}.nc", "**/*.NC", "list"])
def test_each_way_to_name_the_files(source):
    paths = days([1, 2, 10])
    Path("days/notes.txt").write_text("stray")
    Path("days/quicklook.png").write_text("stray")
    xr.testing.assert_identical(copied(paths[::-1] if source == "list" else source), by_xarray(paths))


def test_each_builder_and_front_end_takes_them():
    paths = days(range(3))
    expected = by_xarray(paths)
    af.plan.append("days/day*.nc", "appended.zarr", dim="time").run()
    af.plan.reduce(paths, "mean.zarr", dim="time").run()
    af.plan.downsample("days", "coarse.zarr", factors={"time": 2, "lon": 2}).run()
    af.plan.pyramid("days", "levels.zarr", levels=2).run()
    xr.testing.assert_equal(read("appended.zarr"), expected)
    xr.testing.assert_allclose(read("mean.zarr"), expected.mean("time"))
    xr.testing.assert_allclose(read("coarse.zarr"), expected.coarsen(time=2, lon=2, boundary="pad").mean())
    xr.testing.assert_allclose(read("levels.zarr/1"), expected.coarsen(lat=2, lon=2).mean())
    for source in ("days/*.nc", paths):
        opened = pickle.loads(pickle.dumps(xr.open_dataset(source, engine="arrayflow")))
        xr.testing.assert_identical(
            opened.isel(time=[2, 0], lon=slice(1, None, 2)), expected.isel(time=[2, 0], lon=slice(1, None, 2))
        )
    Path("job.yaml").write_text(f"steps:\n  all: {{op: copy, source: {paths}, target: job.zarr, concat_dim: time}}")
    for command in (
        ["run", "job.yaml"],
        ["copy", "days/*.nc", "cli.zarr"],
        ["convert", "days", "to.zarr", "--concat-dim", "time"],
    ):
        assert (result := CliRunner().invoke(app, command)).exit_code == 0, result.output
    for target in ("job.zarr", "cli.zarr", "to.zarr"):
        xr.testing.assert_identical(read(target), expected)
    assert (
        json.loads(CliRunner().invoke(app, ["info", "days", "--json"]).stdout)["variables"]["tas"]["sizes"]["time"] == 3
    )
    with pytest.raises(af.NotFoundError, match="a dataset in 3 files"):
        af.open("days/*.nc")


@pytest.mark.parametrize(
    "options",
    [{"format": "NETCDF3_64BIT", "unlimited_dims": ["time"]}, {"unlimited_dims": ["time"]}, {"engine": "h5netcdf"}],
)
def test_a_little_of_everything(options):
    whole = weather(12)
    whole["time_bnds"] = ("time", "nv"), np.stack([whole.time, whole.time + np.timedelta64(1, "D")], 1)
    whole.time.attrs["bounds"], whole.time.encoding["units"] = "time_bnds", "days since 2000-01-01"
    whole = whole.drop_vars(["station", "storms"]) if "format" in options else whole
    paths = [
        save(whole.isel(time=slice(*span)), f"d/{name}.nc", **options)
        for name, span in zip("cab", [(0, 5), (5, 6), (6, 12)], strict=True)
    ]
    xr.testing.assert_identical(copied("d"), by_xarray(paths))
    assert af.open(af.plan.copy("d", "packed.zarr").run() and "packed.zarr/heat").dtype == np.int16


@pytest.mark.long
@given(st.data())
def test_tiles_in_time_and_space_in_any_order(data):
    whole, folder = weather(6)[["heat", "rain", "height"]].drop_vars("station"), fresh("")
    whole = whole.isel(lat=slice(None, None, data.draw(st.sampled_from([1, -1]))))
    cuts = {dim: [0, *data.draw(st.sampled_from([[], [2], [2, 3]])), whole.sizes[dim]] for dim in ("time", "lat")}
    tiles = [
        whole.isel(time=slice(*cuts["time"][t : t + 2]), lat=slice(*cuts["lat"][y : y + 2]))
        for t in range(len(cuts["time"]) - 1)
        for y in range(len(cuts["lat"]) - 1)
    ]
    for number, tile in enumerate(data.draw(st.permutations(tiles))):
        save(tile, f"{folder}/{number}.nc")
    found = xr.open_dataset(folder, engine="arrayflow")
    xr.testing.assert_allclose(found.load(), whole, atol=1e-9)


def test_files_may_differ_in_packing_time_units_and_compression():
    encodings = [
        {"tas": PACKED, "time": {"units": "days since 2001-01-01", "dtype": "i4"}},
        {
            "tas": {**PACKED, "scale_factor": 0.002, "add_offset": 275.0, "_FillValue": 7},
            "time": {"units": "hours since 1900-01-01 06:00"},
        },
        {
            "tas": {"_FillValue": -9999.0, "zlib": True},
            "time": {"units": "days since 2001-01-03", "dtype": "f8", "calendar": "gregorian"},
        },
    ]
    paths = [
        save(day(n, steps), f"d/{n}.nc", encoding=each)
        for n, (steps, each) in enumerate(zip([1, 4, 8], encodings, strict=True))
    ]
    xr.testing.assert_equal(copied("d"), by_xarray(paths))


@pytest.mark.parametrize("calendar", ["360_day", "noleap"])
def test_other_calendars(calendar):
    whole = weather(6, "2000-02-26", calendar=calendar, use_cftime=True)[["rain"]]
    paths = [save(whole.isel(time=slice(at, at + 2)), f"d/{at}.nc") for at in (0, 2, 4)]
    xr.testing.assert_equal(copied("d"), by_xarray(paths))
    save(day(400).tas.rename("rain").to_dataset(), "d/real.nc")
    with pytest.raises(af.PlanError, match=r"0\.nc.*real\.nc.*calendar"):
        af.plan.copy("d", "b.zarr")


def test_large_compressed_chunks_are_inflated_rightly():
    values = np.random.default_rng(0).integers(0, 50, (6, 150, 130)).astype(">i4")
    for n, shuffle in enumerate([True, False]):
        with netCDF4.Dataset(f"{n}.nc", "w") as file:
            for dim, size in zip(DIMS, (3, 150, 130), strict=True):
                file.createDimension(dim, size)
            file.createVariable("time", "i4", "time")[:] = 3 * n + np.arange(3)
            variable = file.createVariable(
                "v", ">i4", DIMS, zlib=True, shuffle=shuffle, chunksizes=(2, 64, 70), endian="big", fill_value=-1
            )
            variable[: 3 - n] = values[3 * n : 3 + 2 * n]
    values[5] = -1
    found = xr.open_dataset("*.nc", engine="arrayflow", mask_and_scale=False).v
    np.testing.assert_array_equal(found, values)
    np.testing.assert_array_equal(found[1:5, 3::7, 60:], values[1:5, 3::7, 60:])


def test_variables_in_files_of_their_own_are_merged():
    paths = [
        *days(range(4), "d/tas{}.nc"),
        save(xr.concat([day(n, seed=1) for n in range(4)], "time").rename(tas="pr"), "d/pr.nc"),
    ]
    paths.append(save(day(0).isel(time=0, drop=True).rename(tas="orog"), "d/orog.nc"))
    expected = xr.merge([by_xarray(paths[:4]), *map(xr.load_dataset, paths[4:])], compat="equals", join="exact")
    xr.testing.assert_equal(copied("d"), expected)
    xr.testing.assert_equal(copied("d", variables="pr"), expected[["pr"]])
    os.remove(paths[2])
    with pytest.warns(UserWarning, match="no file has tas for the time of .*pr.nc"):
        found = copied("d")
    xr.testing.assert_equal(found.tas, expected.tas.where(expected.time != expected.time[2]))


def test_a_variable_without_time_gains_it_only_if_it_differs():
    paths = [
        save(
            day(n).assign(ice=(DIMS[1:], np.full((4, 6), n // 2)), land=(DIMS[1:], np.ones((4, 6))), orbit=n),
            f"d/{n}.nc",
        )
        for n in range(3)
    ]
    found = copied("d")
    assert (found.ice.dims, found.land.dims, found.orbit.dims) == (DIMS, DIMS[1:], DIMS[:1])
    xr.testing.assert_equal(found, by_xarray(paths))


def test_a_scalar_time_becomes_the_dimension():
    paths = [save(day(n).isel(time=0), f"d/{9 - n}.nc") for n in range(3)]
    expected = by_xarray(paths, combine="nested", concat_dim="time", data_vars="all")
    xr.testing.assert_equal(copied("d"), expected)
    xr.testing.assert_equal(copied("d", concat_dim="time"), expected)


def test_concat_dim_joins_what_no_coordinate_does():
    members = [save(day(0, seed=n), f"m/member{n}.nc") for n in (2, 10, 1)]
    with pytest.raises(af.PlanError, match=r"member1\.nc and member2\.nc overlap.*concat_dim="):
        af.plan.copy("m", "a.zarr")
    nested = {"combine": "nested", "concat_dim": "member", "data_vars": "all"}
    xr.testing.assert_equal(copied(members, concat_dim="member"), by_xarray(members, **nested))
    xr.testing.assert_equal(copied("m", concat_dim="member"), by_xarray([members[2], *members[:2]], **nested))
    rows = [save(xr.Dataset({"v": ("obs", np.arange(n, 2 * n))}), f"o/{n}.nc") for n in (2, 3)]
    with pytest.raises(af.PlanError, match=r"2\.nc and 3\.nc do not match.*concat_dim='obs'"):
        af.plan.copy(rows, "a.zarr")
    assert copied(rows, concat_dim="obs").v.values.tolist() == [2, 3, 3, 4, 5]
    with pytest.raises(af.PlanError, match="concat_dim= is for many"):
        af.plan.copy(rows[0], "a.zarr", concat_dim="obs")


def test_globs_of_hdf5():
    values = np.arange(3 * 4 * 5).reshape(3, 4, 5)
    for n, plane in enumerate(values):
        with h5py.File(f"one{n}.h5", "w") as one, h5py.File(f"two{n}.h5", "w") as two:
            one["x"], two["in/x"], two["in/y"] = plane, plane, -plane
    for url in ("one*.h5", "two*.h5/in/x"):
        np.testing.assert_array_equal(af.open(url).read(), values)
    np.testing.assert_array_equal(copied("two*.h5/in", concat_dim="t").y, -values)
    with pytest.raises(af.PlanError, match=r"two0\.h5 and two1\.h5.*concat_dim="):
        af.plan.copy("two*.h5/in", "a.zarr")


def monthly_counters():
    paths = []
    for n in range(3):
        month = day(31 * n).rename(time="time_counter")
        month = month.assign_coords(time_centered=month.time_counter.variable.to_base_variable()).assign_coords(
            time_counter=[0.0]
        )
        paths.append(save(month, f"nemo/{n}.nc"))
    return paths


def test_a_counter_that_starts_again_in_each_file_loses_no_step():
    paths = monthly_counters()
    af.plan.append(paths[0], "a.zarr", dim="time_counter").run()
    assert af.plan.append(paths[0], "a.zarr", dim="time_counter").run().objects_written == 0
    with pytest.raises(af.PlanError, match="another time_centered"):
        af.plan.append(paths[1], "a.zarr", dim="time_counter")
    with pytest.raises(af.PlanError, match=r"0\.nc and 1\.nc overlap"):
        af.plan.append("nemo", "b.zarr", dim="time_counter")
    found = copied("nemo", concat_dim="time_counter")
    xr.testing.assert_equal(found, by_xarray(paths, combine="nested", concat_dim="time_counter"))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (day(1, seed=1), "overlap in time"),
        (xr.concat([day(1), day(2)], "time"), "overlap in time"),
        (
            day(1, 4).isel(time=[1, 2]).pipe(lambda each: xr.concat([day(0, 2).isel(time=[1]), each], "time")),
            "overlap in time",
        ),
        (day(2, lat=np.arange(4) + 0.5), "do not match"),
        (day(2, lat=np.arange(4) + 10.0), "do not match"),
        (day(2, lat=np.arange(4) + 2.0), "do not match"),
        (day(2).isel(lat=slice(3)), "do not match"),
        (day(2).isel(lat=slice(None, None, -1)), "not in the order"),
        (day(2).transpose("time", "lon", "lat"), "do not match"),
        (day(2).assign(tas=lambda each: each.tas.assign_attrs(units="degC")), "'K' and in 'degC'"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"concat_dim": "time"}])
def test_overlaps_and_other_grids_name_two_files(other, message, options):
    days([0, 1], "d/day{}.nc")
    save(other, "d/odd.nc")
    with pytest.raises(
        af.PlanError, match=message if not options or "order" not in message else "do not match"
    ) as caught:
        af.plan.copy("d", "a.zarr", **options)
    assert "odd.nc" in str(caught.value)
    assert re.search(r"day[01]\.nc", str(caught.value))
    assert not os.path.exists("a.zarr")


def test_a_grid_on_two_axes_must_match_too_and_one_in_single_precision_does():
    for n in range(3):
        grid = day(n, lat=(np.arange(4) / 10).astype("f4" if n == 1 else "f8"))
        save(grid.assign_coords(nav=(DIMS[1:], np.full((4, 6), n // 2))), f"{n}.nc")
    assert copied(["0.nc", "1.nc"]).sizes == {"time": 2, "lat": 4, "lon": 6}
    with pytest.raises(af.PlanError, match=r"0\.nc and 2\.nc do not match: they have other values of nav"):
        af.plan.copy("*.nc", "a.zarr")


def test_a_bad_file_is_named():
    paths = days(range(3))
    os.truncate(paths[1], os.path.getsize(paths[1]) - 20)
    with pytest.raises(af.CorruptDataError, match=r"day1\.nc"):
        af.plan.copy("days", "a.zarr")
    with pytest.raises(af.NotFoundError, match=r"day7\.nc does not exist"):
        af.plan.copy([paths[0], "days/day7.nc"], "a.zarr")
    with pytest.raises(af.PlanError, match="listed twice"):
        af.plan.copy([paths[0], paths[0]], "a.zarr")
    with pytest.raises(af.PlanError, match="holds the source"):
        af.plan.copy([paths[0], paths[2]], "days", overwrite=True)


@pytest.mark.parametrize("memory", [None, 2200])
def test_a_new_late_or_corrected_file_redoes_only_what_it_touches(reads, memory):
    def rerun():
        for names in reads.values():
            names.clear()
        plan.run()
        seen = {key: sorted(int(name[3:-3]) for name in names) for key, names in reads.items()}
        xr.testing.assert_equal(read("a.zarr"), by_xarray("days/*.nc"))
        return seen

    days([n for n in range(70) if n != 66], encoding={"tas": {"zlib": True}})
    plan = af.plan.copy("days/*.nc", "a.zarr", chunks={"time": 4, "lat": 1}, variables="tas", memory=memory and 400_000)
    assert len(rerun()["data"]) == 69
    assert rerun() == {"metadata": [], "data": []}
    days([70], encoding={"tas": {"zlib": True}})
    assert rerun() == {"metadata": [70], "data": [69, 70]}
    save(day(9, seed=1), "days/day9.nc")
    assert rerun() == {"metadata": [9], "data": [8, 9, 10, 11]}
    days([66])
    assert rerun() == {"metadata": [66], "data": list(range(64, 71))}
    assert plan.verify().ok


def test_append_and_reduce_read_only_the_new_end(reads):
    days(range(5))
    appending = af.plan.append("days", "a.zarr", dim="time")
    appending.run()
    days([5])
    reads["data"].clear()
    appending.run()
    assert reads["data"] == {"day5.nc"}
    xr.testing.assert_equal(read("a.zarr"), by_xarray("days/*.nc"))


def test_a_file_with_another_packing_makes_floats_of_the_output():
    days([0], encoding={"tas": PACKED})
    plan = af.plan.copy("days", "a.zarr")
    plan.run()
    days([1], encoding={"tas": PACKED})
    plan.run()
    assert af.open("a.zarr/tas").dtype == np.int16
    days([2], encoding={"tas": {**PACKED, "add_offset": 270.0}})
    with pytest.warns(UserWarning, match="written again"):
        plan.run()
    xr.testing.assert_equal(read("a.zarr"), by_xarray("days/*.nc"))
    os.remove("days/day0.nc")
    with pytest.raises(af.PlanError, match="overwrite=True"):
        plan.run()


PLAN_AGAIN = """
import sys, arrayflow as af
from arrayflow.formats.files import netcdf
from arrayflow.datasets.many import headers

netcdf.contents = headers._values = lambda file, *_: sys.exit(f"opened {file.store.name}")
print(af.plan.copy("d", "a.zarr", variables="heat").explain())
"""


def test_another_process_plans_without_opening_the_files():
    whole = weather(4).drop_vars("area")
    paths = [save(whole.isel(time=[n]), f"d/{n}.nc") for n in range(4)]
    af.plan.copy("d", "a.zarr")
    assert python("-c", PLAN_AGAIN).stdout.strip() == af.plan.copy("d", "a.zarr", variables="heat").explain().strip()
    xr.testing.assert_identical(copied("d"), by_xarray(paths))
    (cache,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("*.json")
    for damage in (cache.read_text()[:100], '{"version": 2}', '{"version": 1, "parts": [], "files": {"0.nc": 3}}'):
        cache.write_text(damage)
        xr.testing.assert_identical(copied("d"), by_xarray(paths))


def test_a_file_is_parsed_once_for_all_its_variables(monkeypatch):
    save(xr.Dataset({f"v{n}": ("x", np.arange(3) + n) for n in range(80)}), "a.nc", unlimited_dims=["x"])
    opens, real = [], netcdf._group
    monkeypatch.setattr(netcdf, "_group", lambda file, path: (opens.append(file), real(file, path))[1])
    assert copied("a.nc").v79.values.tolist() == [79, 80, 81]
    assert len(opens) == 1


def test_moved_files_are_not_copied_again():
    days(range(4))
    af.plan.copy("days", "a.zarr").run()
    os.rename("days", "moved")
    assert af.plan.copy("moved", "a.zarr").run().tasks_run == 0


@pytest.mark.on("gcs")
def test_files_in_a_bucket(root):
    for path in (paths := days(range(3))):
        open_store(root).put(path, Path(path).read_bytes(), expect="")
    for source in (f"{root}/days/*.nc", [f"{root}/{path}" for path in paths]):
        xr.testing.assert_identical(copied(source), by_xarray(paths))


@pytest.fixture(scope="module")
def year(tmp_path_factory):
    folder = tmp_path_factory.mktemp("year")
    return folder, days(range(366), f"{folder}/day{{}}.nc", engine="h5netcdf")


@pytest.mark.long
def test_a_year_of_daily_files_on_each_engine(engine, year):
    folder, paths = year
    expected = xr.concat([day(n) for n in range(366)], "time")
    af.plan.copy(paths[:365], "a.zarr", chunks={"time": 30, "lat": 2}).run(**engine)
    xr.testing.assert_equal(read("a.zarr"), expected.isel(time=slice(365)))
    report = af.plan.copy(folder, "a.zarr", chunks={"time": 30, "lat": 2}).run(**engine)
    xr.testing.assert_equal(read("a.zarr"), expected)
    assert report.bytes_read == 6 * expected.tas[0].nbytes


def test_an_unnamed_data_array_is_copied():
    xr.DataArray(np.arange(6).reshape(2, 3)).to_netcdf("a.nc")
    xr.testing.assert_identical(copied("a.nc"), xr.load_dataset("a.nc"))


def test_files_in_subfolders_are_named():
    paths = days([0], "d/{}.nc") + days([1, 2], "d/2001/{}.nc")
    with pytest.warns(UserWarning, match=r"such as 2001/1\.nc, are left out.*\*\*"):
        af.plan.copy("d", "a.zarr")
    xr.testing.assert_identical(copied(["d/*.nc", "d/2001/*.nc"]), by_xarray(paths))
    assert CliRunner().invoke(app, ["copy", *paths, "expanded.zarr", "--chunks", "time=2"]).exit_code == 0
    xr.testing.assert_identical(read("expanded.zarr"), by_xarray(paths))


def test_units_may_be_spelled_in_several_ways_but_flags_must_agree():
    for n, units in enumerate(["m s-1", "m s**-1", "m/s"]):
        save(day(n).assign(tas=lambda each, units=units: each.tas.assign_attrs(units=units)), f"d/{n}.nc")
    assert copied("d").tas.units == "m s-1"
    for n, meanings in enumerate(["water forest", "forest water"]):
        save(day(n).tas.assign_attrs(flag_values=[1, 2], flag_meanings=meanings), f"f/{n}.nc")
    with pytest.raises(af.PlanError, match=r"other flag_meanings in .*0\.nc and 1\.nc"):
        af.plan.copy("f", "a.zarr")
