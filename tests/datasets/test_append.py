import itertools
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from xarray.testing import assert_allclose, assert_identical

import arrayflow as af
from arrayflow.stores.local import LocalStore
from tests.datasets import assert_close, assert_consolidated, ostia, read, to_zarr, weather
from tests.support import files


def at(*times, value=1.0):
    return xr.Dataset({"v": ("time", [value] * len(times))}, {"time": np.array(times, "M8[ns]")})


def append(source, target="t.zarr", **options):
    return af.plan.append(source, target, dim="time", **options)


@pytest.mark.parametrize("first", ["ours", 2, 3, "int32"])
def test_times_that_the_stored_units_cannot_count_stay_exact(first):
    start = at("2020-03-01T00").assign(edges=(("time", "side"), np.array([["2020-03-01", "2020-03-02"]], "M8[ns]")))
    start.time.attrs["bounds"] = "edges"
    start.time.encoding = {"units": "days since 2020-03-01", "dtype": "int32" if first == "int32" else "int64"}
    append(start).run() if first == "ours" else to_zarr(start, "t.zarr", zarr_format=2 if first == "int32" else first)
    derived = af.plan.copy("t.zarr", "copy.zarr")
    derived.run()
    later = at("2020-03-01T06", "2020-03-01T12").assign(edges=(("time", "side"), start.edges.values[[0, 0]]))
    append(later).run()
    derived.run()
    for path in ("t.zarr", "copy.zarr"):
        xr.testing.assert_equal(read(path), xr.concat([start, later], "time"))
        assert_consolidated(path)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_appending_is_idempotent_by_coordinate_value(zarr_format):
    whole = weather(**({"calendar": "noleap", "use_cftime": True} if zarr_format == 2 else {}))
    to_zarr(whole.isel(time=slice(4)), "t.zarr", {"time": 3}, zarr_format)
    for start, stop, is_new in [
        (4, 5, True),
        (4, 5, False),
        (2, 8, True),
        (0, 3, False),
        (8, 10, True),
        (0, 10, False),
    ]:
        part = whole.isel(time=slice(start, stop)).drop_encoding().transpose("lon", "time", "lat")
        assert bool(append(part).run().objects_written) == is_new
        assert append(part).run().tasks_run == 0
    assert_identical(read("t.zarr"), whole)
    assert af.open("t.zarr/heat").dtype == "int16"
    whole.rain[5] = 7
    assert append(whole.isel(time=[5])).run().objects_written == 1
    assert_identical(read("t.zarr"), whole)


@pytest.mark.on("local", "gcs", "moto")
def test_plans_that_were_built_together_find_their_places_when_they_run(root):
    days = [append(weather().isel(time=[day]), f"{root}/t.zarr", chunks={"time": 2}) for day in range(3)]
    for day in (*days, days[1]):
        day.run()
    assert_allclose(xr.load_dataset(f"{root}/t.zarr", engine="arrayflow"), weather().isel(time=slice(3)))


@pytest.mark.parametrize("values", [[1, 2, 5], [0.5, 0.3, 0.1], ["b", "a", "longer"]])
def test_other_coordinates_work_too(values):
    whole = xr.Dataset({"v": ("time", [1, 2, 3])}, {"time": values})
    for part in ([0], [1], [1, 2], [2]):
        append(whole.isel(time=part)).run()
    assert_identical(read("t.zarr"), whole)


@pytest.mark.long
def test_derived_plans_grow_and_compute_only_what_the_new_step_touches():
    whole = ostia()
    append(whole.isel(time=slice(53))).run()
    plans = {
        "copy": af.plan.copy("t.zarr", "copy.zarr", variables="surface_temperature"),
        "series": af.plan.copy("t.zarr", "series.zarr", chunks={"time": -1, "longitude": 54}),
        "coarse": af.plan.downsample("t.zarr", "coarse.zarr", factors={"time": 2, "longitude": 2}),
        "months": af.plan.reduce("t.zarr", "months.zarr", by="time.month", variables="surface_temperature"),
        "mean": af.plan.reduce("t.zarr", "mean.zarr", dim="time", variables="surface_temperature"),
    }
    first = {name: plan.run() for name, plan in plans.items()}
    append(whole.isel(time=[53])).run()
    for name, plan in plans.items():
        assert plan.run().bytes_read < first[name].bytes_read / 15, name
    assert_identical(read("series.zarr"), whole)
    assert af.open("series.zarr/surface_temperature").chunks == (53, 18, 54)
    bounds, coarse = ["time_bnds", "forecast_reference_time_bnds"], read("coarse.zarr")  # xarray averages those.
    assert_close(coarse.drop_vars(bounds), whole.drop_vars(bounds).coarsen(time=2, longitude=2, boundary="pad").mean())
    np.testing.assert_array_equal(coarse.time_bnds.T, [whole.time_bnds[::2, 0], whole.time_bnds[1::2, 1]])
    assert_close(
        read("months.zarr")[["surface_temperature"]], whole[["surface_temperature"]].groupby("time.month").mean()
    )
    assert_close(read("mean.zarr")[["surface_temperature"]], whole[["surface_temperature"]].mean("time"))


def test_a_new_group_in_front_of_the_others_moves_them():
    whole = weather(3, "2000-11-01", "MS")[["rain"]]
    for step in range(3):
        af.plan.reduce(append(whole.isel(time=[step])), "months.zarr", by="time.month").run()
    assert_close(read("months.zarr"), whole.groupby("time.month").mean())


class Killed(BaseException):
    pass


@pytest.mark.long
@pytest.mark.parametrize("start", ["nothing", "days", "seconds"])
def test_a_kill_at_any_write_leaves_the_old_dataset_or_one_that_a_rerun_completes(monkeypatch, start):
    old, new = at("2020-01-01"), at("2020-01-01T06", value=2.0)
    if start != "nothing":
        old.time.encoding["units"] = f"{start} since 2020-01-01"
        to_zarr(old, "start.zarr", {"time": 4}, zarr_format=2)
    put = LocalStore.put
    for fatal in itertools.count():
        shutil.rmtree("t.zarr", ignore_errors=True)
        if start != "nothing":
            shutil.copytree("start.zarr", "t.zarr")
        writes = itertools.count()

        def dying(store, *args, writes=writes, fatal=fatal, **keywords):
            if store.name != "runs" and next(writes) >= fatal:  # Other threads write the run's record.
                raise Killed
            return put(store, *args, **keywords)

        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "put", dying)
            try:
                append(new, durable=False).run()
                break
            except Killed:
                pass
        if start == "seconds":
            assert xr.open_zarr("t.zarr").v.values.tolist() in ([1], [1, 2])
        append(new, durable=False).run()
        xr.testing.assert_equal(read("t.zarr"), new if start == "nothing" else xr.concat([old, new], "time"))
    assert fatal > 6


def test_of_two_appends_to_one_place_the_one_that_is_overtaken_fails_and_loses_nothing():
    append(at("2020-01-01")).run()
    entered, resume, errors = threading.Event(), threading.Event(), []

    def slowly(block):
        entered.set()
        assert resume.wait(60)
        return block

    slow = at("2020-01-03", value=3.0).chunk()
    slow["v"] = slow.v.copy(data=slow.v.data.map_blocks(slowly, meta=np.empty(0)))

    def run():
        with pytest.raises(af.ArrayflowError, match=r"newer run|in between") as error:
            append(slow).run()
        errors.append(error)

    (thread := threading.Thread(target=run)).start()
    assert entered.wait(60)
    append(at("2020-01-02", value=2.0)).run()
    resume.set()
    thread.join()
    assert (len(errors), read("t.zarr").v.values.tolist()) == (1, [1, 2])
    append(slow).run()
    assert read("t.zarr").v.values.tolist() == [1, 2, 3]


def test_a_graph_that_was_made_before_another_append_refuses_to_run():
    append(at("2020-01-01")).run()
    late = append(at("2020-01-03", value=3.0)).to_dask()
    append(at("2020-01-02", value=2.0)).run()
    with pytest.raises(af.ConflictError, match="got in between"):
        late.compute(scheduler="synchronous")
    assert read("t.zarr").v.values.tolist() == [1, 2]


def test_a_value_beyond_the_targets_packing_is_an_error_and_appends_nothing():
    before = read(to_zarr(weather().isel(time=slice(9)), "t.zarr"))
    day = weather().isel(time=[9]).drop_encoding()
    day.heat[0, 0, 0] = 700.0
    with pytest.raises(af.TaskError, match=r"700.0 in .*heat, which holds int16"):
        append(day).run()
    assert_identical(read("t.zarr"), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ds: ds.isel(time=[0]), "would break that"),
        (lambda ds: ds.isel(time=[8, 7]), "would break that"),
        (lambda ds: ds.isel(time=[2, 4]), "nor a run of its steps"),
        (lambda ds: ds.isel(time=[7, 7]), "repeated"),
        (lambda ds: ds.isel(time=7), "keep the axis"),
        (lambda ds: ds.drop_vars("rain"), "has rain along time, but the source has not"),
        (lambda ds: ds.assign(snow=ds.rain), "has no snow"),
        (lambda ds: ds.isel(lat=slice(4)), "make them match"),
        (lambda ds: ds.assign_coords(lon=ds.lon + 1), "other values of lon"),
        (lambda ds: ds.assign(heat=ds.heat.assign_attrs(units="degC")), "convert it"),
        (lambda ds: ds.convert_calendar("noleap"), "convert it"),
    ],
)
def test_what_does_not_fit_is_refused(change, message):
    to_zarr(weather().isel(time=slice(1, 6)), "t.zarr")
    before = files()
    with pytest.raises(af.PlanError, match=message):
        append(change(weather()))
    assert files() == before


def test_a_folder_of_other_files_is_not_taken():
    Path("t.zarr").mkdir()
    Path("t.zarr/notes.txt").write_text("mine")
    with pytest.raises(af.PlanError, match=r"notes\.txt"):
        append(weather())


@pytest.mark.parametrize("other", [{"lat": ("y", [20.0, 10.0])}, {"depth": 500}])
def test_a_step_from_another_grid_or_level_is_refused(other):
    first = xr.Dataset({"v": (("time", "y"), [[1.0, 2.0]])}, {"time": [0], "lat": ("y", [10.0, 20.0]), "depth": 5})
    af.plan.append(first, "a.zarr", dim="time").run()
    with pytest.raises(af.PlanError, match=f"other values of {next(iter(other))}"):
        af.plan.append(first.assign_coords(time=[1], **other), "a.zarr", dim="time")
    af.plan.append(first.assign_coords(time=[1]), "a.zarr", dim="time").run()
    assert read("a.zarr").sizes["time"] == 2
