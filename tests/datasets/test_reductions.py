import math
import tracemalloc
import warnings

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from arrayflow.ops.reduce import operation, tiling
from tests.datasets import OSTIA, assert_close, assert_consolidated, ostia, read, to_zarr, weather
from tests.support import boxes, fresh, noise, shapes, sizes, storage, stored

STATISTICS = ["sum", "mean", "min", "max", "std", "count"]


def quietly(compute):
    with warnings.catch_warnings(), xr.set_options(use_flox=False):
        warnings.simplefilter("ignore", RuntimeWarning)  # of slices that are all NaN
        return compute()


@pytest.mark.parametrize("method", ["mean", "min", "max"])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_downsampling_equals_coarsen(method, zarr_format):
    source = read(to_zarr(weather(), "a.zarr", {"time": 3}, zarr_format))
    af.plan.downsample("a.zarr", "b.zarr", factors={"time": 4, "lat": 2, "lon": 3}, method=method).run()
    found, windows = read("b.zarr"), source.drop_vars("station").coarsen(time=4, lat=2, lon=3, boundary="pad")
    assert_close(found.drop_vars("station"), quietly(getattr(windows, method)))
    assert list(found.station.values) == ["a", "c", "ee"]
    assert (found.attrs, found.heat.attrs, found.lon.attrs) == (source.attrs, source.heat.attrs, source.lon.attrs)


def test_dates_of_other_calendars_are_coarsened():
    af.plan.downsample(
        weather(5, "2000-02-27", calendar="360_day", use_cftime=True), "b.zarr", factors={"time": 4}
    ).run()
    assert [(str(date), date.calendar) for date in read("b.zarr").time.values] == [
        ("2000-02-28 12:00:00", "360_day"),
        ("2000-03-01 00:00:00", "360_day"),
    ]


def test_other_methods_keep_integers_and_leave_out_what_is_missing():
    labels = xr.Dataset({"id": ("x", [2**53 + 1, -1, -1, -1, -1, -1], {"_FillValue": -1})}, {"x": np.arange(6) * 2})
    for method, ids, x in [("mode", [2**53 + 1, -1], [2, 8]), ("stride", [2**53 + 1, -1], [0, 6])]:
        af.plan.downsample(labels, f"{method}.zarr", factors=3, method=method).run()
        found = read(f"{method}.zarr", mask_and_scale=False)
        assert (found.id.values.tolist(), found.x.values.tolist(), found.id.attrs["_FillValue"]) == (ids, x, -1)
    af.plan.downsample(xr.Dataset({"v": ("x", [100, -9999, 1, 2])}), "b.zarr", factors=2, nodata=-9999).run()
    assert read("b.zarr").v.values.tolist() == [100, 1.5]


@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
def test_a_pyramid_is_a_tree_of_ever_coarser_datasets(format):
    plan = af.plan.pyramid(OSTIA, "p.zarr", levels=3, format=format, chunks={"time": 27})
    plan.run()
    assert_consolidated("p.zarr")
    ours, theirs, expected = (
        xr.open_datatree("p.zarr", engine="arrayflow"),
        xr.open_datatree("p.zarr", engine="zarr"),
        ostia(),
    )
    xr.testing.assert_identical(ours.load(), theirs.load())
    for level in range(3):
        assert_close(theirs[str(level)].to_dataset(), expected)
        assert_close(xr.load_dataset("p.zarr", engine="arrayflow", level=level), expected)
        expected = expected.coarsen(latitude=2, longitude=2, boundary="pad").mean()
    assert (plan.run().tasks_run, plan.status().missing) == (0, 0)


@pytest.mark.long
@pytest.mark.parametrize("method", STATISTICS)
def test_reductions_of_a_dataset_equal_xarrays(method):
    dataset = weather(12, freq="3D", **({"calendar": "360_day", "use_cftime": True} if method == "mean" else {}))
    dataset.height[0, 0] = np.nan
    source = read(to_zarr(dataset, "a.zarr", {"time": 5, "lon": 4}))
    for keywords, reduced in [
        ({"dim": "time"}, source),
        ({"dim": ["lon", "lat"]}, source),
        ({}, source),
        ({"dim": "time", "by": "time.month"}, source.groupby("time.month")),
        ({"dim": ["lon", "time"], "by": "time.season"}, source.groupby("time.season")),
    ]:
        af.plan.reduce("a.zarr", target := fresh(), method=method, **keywords).run()
        expected = quietly(lambda: getattr(reduced, method)(keywords.get("dim")))  # noqa: B023
        found = read(target)
        assert_close(found, expected.transpose(*found.heat.dims, ...))
        assert [found[name].dtype for name in ("heat", "rain", "storms")] == [
            expected[name].dtype for name in ("heat", "rain", "storms")
        ]


def test_times_and_text_are_reduced_where_that_means_something():
    source = ostia().assign(word=("time", list("ab" * 27))).rename(time_bnds="observed")
    for method, names in [("max", ["observed", "word"]), ("mean", ["observed"]), ("std", [])]:
        af.plan.reduce(source, f"{method}.zarr", by="time.year", method=method).run()
        found = read(f"{method}.zarr")
        assert [name for name in ("observed", "word") if name in found] == names
        kept = ["surface_temperature", *names]
        expected = quietly(getattr(source[kept].groupby("time.year"), method))
        xr.testing.assert_allclose(found[kept], expected, rtol=1e-4)


@given(st.data(), shapes(side=9), st.sampled_from(STATISTICS), st.sampled_from(["f4", "f8", "u1", "i2", "?"]))
def test_reductions_of_an_array_equal_xarrays_however_they_are_cut(monkeypatch, data, shape, method, dtype):
    monkeypatch.setattr(operation, "FAN_IN", data.draw(st.sampled_from([2, 256])))
    monkeypatch.setattr(tiling, "FREE_SCRATCH", data.draw(st.sampled_from([0, 2**24])))
    values = noise(shape, dtype)
    if dtype[0] == "f":
        values[noise(shape, "u1", 1) < 80] = np.nan
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    labels = data.draw(st.none() | sizes(shape[axes[0]], 3, 6))
    labelled = xr.DataArray(values.astype("f8") if dtype == "f4" else values)
    dims = [labelled.dims[axis] for axis in axes]
    grouped = labelled.groupby(xr.DataArray(list(labels), dims=dims[0], name="g")) if labels else labelled
    expected = quietly(lambda: getattr(grouped, method)(dims)).transpose(*["g"] * bool(labels), ...).values
    region = data.draw(st.none() | boxes(expected.shape))
    source = stored(values, **data.draw(storage(len(shape))), origin=data.draw(sizes(len(shape), -3, 3)))
    chunks = data.draw(sizes(expected.ndim, 1, 4))
    plan = af.plan.reduce(
        source, fresh(), dim=axes, method=method, by=labels, chunks=chunks, shards=None, region=region, durable=False
    )
    plan.run(workers=1)
    np.testing.assert_allclose(
        plan.output.read()[region or ...], expected[region or ...], rtol=2e-7 if dtype == "f4" else 1e-12
    )
    assert plan.run(workers=1).tasks_run == 0


@pytest.mark.parametrize("method", ["sum", "mean", "std"])
def test_sums_are_the_same_to_the_last_bit_for_any_chunks(method):
    values = 2**14 + noise((3000,), "f8") * 1e-3
    found = set()
    for chunks in (3000, 170, 64):
        (plan := af.plan.reduce(stored(values, chunks), fresh(), method=method)).run()
        found.add(plan.output.read().item())
    exact = {"sum": math.fsum(values), "mean": math.fsum(values) / 3000, "std": np.std(values - 2**14)}[method]
    assert list(found) == [pytest.approx(exact, rel=0 if method == "sum" else 1e-15, abs=0)]


def test_extreme_values_are_exact_or_refused():
    def reduced(values, dtype, method="sum", **more):
        (plan := af.plan.reduce(stored(np.array(values, dtype), 1), fresh(), method=method, **more)).run()
        return plan.output.read().tolist()

    assert reduced([2**62, 2**62 - 1, -5, 5], "i8") == 2**63 - 1
    assert reduced([2**63, 2**63 - 1], "u8") == 2**64 - 1
    assert reduced([-(2**63), 1], "i8") == 1 - 2**63
    assert (reduced([np.inf, 1], "f8"), reduced([0.1] * 7, "f8", "std")) == (np.inf, 0)
    assert reduced([1, 2, 4], "f4", dim=0, by=[np.nan, 3, 3]) == [6]
    with pytest.raises(af.TaskError, match="beyond int64"):
        reduced([2**62, 2**62], "i8")


def test_a_mask_spares_the_reads():
    source, mask = stored(np.ones((8, 4, 4)), (1, 2, 2)), np.arange(16).reshape(4, 4) == 0
    whole, part = (af.plan.reduce(source, fresh(), dim=0, method="sum", **more) for more in ({}, {"mask": mask}))
    assert part.run().bytes_read * 4 == whole.run().bytes_read
    np.testing.assert_array_equal(part.output, 8 * mask)


@pytest.mark.parametrize("by", [None, np.arange(600) % 12, np.arange(600) % 300])
def test_memory_stays_within_the_budget(by):
    source = stored(noise((600, 128, 128), "f4"), (4, 128, 128), compression=None)
    af.plan.reduce(stored(np.ones(4, "f4")), fresh(), method="std").run()  # This loads the kernel.
    plan = af.plan.reduce(source, "b.zarr", dim=0, by=by, method="std", memory="8MiB", durable=False)
    tracemalloc.start()
    plan.run(workers=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2**20 < source.nbytes / 4


def test_a_plan_over_a_petabyte_is_small_and_no_task_merges_much():
    volume = af.create("a.zarr", (5000, 350_000, 500_000), dtype="u1", chunks=(16, 128, 128))
    stages = [
        line.split()[0] for line in af.plan.reduce(volume, "b.zarr").explain().splitlines() if line.startswith("    ")
    ]
    assert stages == ["stage", "partial", "merge-1", "merge-2", "merge-3", "combine"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"method": "avg"}, "not known"),
        ({"dim": "tiem"}, "did you mean 'time'"),
        ({"by": "time.moth"}, "did you mean 'month'"),
        ({"by": "lat.month"}, "holds no times"),
        ({"by": "area"}, "along one dimension"),
        ({"by": "time.month", "dim": "lat"}, "dim= must name it"),
        ({"by": [1, 2], "dim": "time"}, "one label for each of the 10"),
    ],
)
def test_wrong_keywords_are_refused(keywords, message):
    with pytest.raises(af.PlanError, match=message):
        af.plan.reduce(weather(), "b.zarr", **keywords)


def test_results_have_no_attribute_that_would_mask_them():
    flags, heat = [[True, False], [True, False]], np.full((2, 2), 280.0)
    source = xr.Dataset({"b": (("t", "x"), flags), "k": (("t", "x"), heat, {"units": "K", "valid_min": 200})})
    for method in ("max", "count"):
        af.plan.reduce(source, f"{method}.zarr", dim="t", method=method).run()
    assert read("max.zarr").b.values.tolist() == [True, False]
    assert (read("max.zarr").k.attrs, read("count.zarr").k.attrs) == (source.k.attrs, {})
