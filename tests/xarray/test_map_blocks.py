import numpy as np
import pytest
import scipy.ndimage as ndi
import xarray as xr
import zarr
from xarray.testing import assert_allclose, assert_identical

import arrayflow as af
import arrayflow.xarray
from tests.datasets import PACKED, assert_consolidated, read, to_zarr, weather

CUT = {"chunks": {"time": 4, "lat": 2, "lon": 3}, "block": {"time": 4, "lat": 2, "lon": 3}}


@pytest.mark.parametrize("mode", ["wrap", "reflect", "nearest", "constant"])
def test_blocks_have_their_halo_and_coordinates_that_go_on(mode):
    source = weather().fillna(0)

    def slope(block):
        assert np.allclose(np.diff(block.lon), 360 / 7)
        return block.heat.differentiate("lon").rename("slope").assign_attrs(units="K/degree")

    plan = source.arrayflow.map_blocks(slope, "b.zarr", halo={"lon": 2}, boundary={"lon": mode}, **CUT)
    assert plan.run().tasks_run > 27
    values = ndi.correlate1d(source.heat.values, [-1, 0, 1], mode=mode) / (2 * 360 / 7)
    found = read("b.zarr")
    assert_allclose(found, source.heat.copy(data=values).to_dataset(name="slope"))
    assert found.slope.attrs == {"units": "K/degree"}
    assert_consolidated("b.zarr")


def test_a_whole_dataset_passes_through_with_one_call_for_each_block():
    source, calls = read(to_zarr(weather(), "a.zarr")), []

    def more(block, factor):
        calls.append(1)
        return block.assign(wet=block.rain * factor > 1).assign_coords(month=block.time.dt.month)

    plan = xr.open_zarr("a.zarr").arrayflow.map_blocks(
        more, "b.zarr", kwargs={"factor": 2}, halo={"time": 1}, version=1, **CUT
    )
    plan.run()
    assert len(calls) == 1 + 27
    assert_identical(read("b.zarr"), more(source, 2))
    assert zarr.open_array("b.zarr/heat").dtype == "int16"
    assert (plan.run().tasks_run, plan.verify().ok) == (0, True)


def test_a_function_may_remove_and_add_dimensions():
    source = weather().fillna(1)

    def spread(rain):
        return rain.quantile([0.1, 0.9], "time")

    plan = source.rain.arrayflow.map_blocks(spread, "b.zarr", chunks={"lat": 2})
    af.plan.reduce(plan, "c.zarr", dim="quantile", method="max").run()
    assert_allclose(read("b.zarr").rain, spread(source.rain))
    assert_allclose(read("c.zarr").rain, spread(source.rain).max("quantile"))

    def both(block):
        return xr.Dataset(
            {"twice": 2 * block.rain, "mean": block.rain.mean("time"), "day": block.time.where(block.rain > 0.5)}
        )

    source.arrayflow.map_blocks(both, "d.zarr", **CUT).run()
    assert_allclose(read("d.zarr"), both(source))


def test_after_an_append_only_the_new_end_is_computed():
    def plan():
        source = xr.open_dataset("a.zarr", engine="arrayflow")[["rain"]].reset_coords(drop=True)
        return source.arrayflow.map_blocks(
            lambda ds: ds.shift(time=1), "b.zarr", halo={"time": 1}, boundary="constant", cval=np.nan
        )

    af.plan.append(weather().isel(time=slice(9)), "a.zarr", dim="time", chunks={"time": 1}).run()
    plan().run()
    af.plan.append(weather(), "a.zarr", dim="time").run()
    assert plan().run().tasks_run == 3  # the new day, the one whose halo it is, and the coordinate
    xr.testing.assert_equal(read("b.zarr").rain, weather().rain.shift(time=1).reset_coords(drop=True))


def test_a_result_beyond_its_packing_is_an_error():
    plan = weather().arrayflow.map_blocks(lambda ds: ds.heat * 0 + 700, "b.zarr", encoding={"heat": PACKED})
    with pytest.raises(af.TaskError, match=r"700.0 in .*int16"):
        plan.run()


def test_a_template_spares_the_trial_call():
    def picky(block):
        assert not (block.rain == 1).all()
        return block.rain

    with pytest.raises(af.PlanError, match="template="):
        weather().arrayflow.map_blocks(picky, "b.zarr")
    weather().arrayflow.map_blocks(picky, "b.zarr", template=weather().rain).run()
    assert_identical(read("b.zarr").rain, weather().rain)


@pytest.mark.parametrize(
    ("fn", "keywords", "message"),
    [
        (lambda ds: ds.rain.values, {}, "returned ndarray"),
        (lambda ds: ds.isel(lon=slice(1, None)), {}, "length of lon"),
        (lambda ds: ds.assign_coords(lon=ds.lon + 1), {}, "coordinate or length of lon"),
        (lambda ds: ds, {"halo": {"long": 1}}, "did you mean 'lon'"),
        (lambda ds: ds, {"encoding": {"haet": {}}}, "did you mean 'heat'"),
    ],
)
def test_mistakes_are_refused_when_the_plan_is_built(fn, keywords, message):
    with pytest.raises(af.PlanError, match=message):
        weather().arrayflow.map_blocks(fn, "b.zarr", **keywords)
