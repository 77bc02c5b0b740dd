"""A function of several datasets, of a plan that has not run, and in a job file."""

from pathlib import Path

import pytest
import xarray as xr

import arrayflow as af
import arrayflow.xarray
from tests.xarray.cases import archived, assert_equal_to_rounding, weather

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Consolidated metadata")


def error(forecast, truth, weights=1):
    return ((forecast.t - truth.t) * weights).rolling(lon=3, center=True).mean().rename("error")


def expected(forecast, truth, weights=1):
    wide = ((forecast.t - truth.t) * weights).pad(lon=1, mode="wrap")
    return wide.rolling(lon=3, center=True).mean().isel(lon=slice(1, -1)).rename("error")


WRAPPED = {"halo": {"lon": 1}, "boundary": {"lon": "wrap"}}


def test_several_datasets_with_the_same_names():
    forecast, truth = weather(40), weather(40, seed=1)
    one, two = archived(forecast), archived(truth, "truth.zarr", {"time": 7})
    plan = one.arrayflow.map_blocks(error, two, one.zone + 1, "error.zarr", **WRAPPED, block={"time": 12})
    plan.run()
    assert_equal_to_rounding(plan.output.error.load(), expected(forecast, truth, forecast.zone + 1))
    assert plan.run().bytes_read == 0
    af.open("truth.zarr/t", "r+")[39] = truth.t[39] = 0
    assert plan.run().tasks_run == 4  # of 8, since that chunk of the truth lies in two blocks of time
    assert_equal_to_rounding(plan.output.error.load(), expected(forecast, truth, forecast.zone + 1))


def test_an_edited_expression_is_mapped_again():
    ds = archived(data := weather(40))
    for shift, order in ((1, [0, 1, 2, 3]), (2, [0, 1, 2, 3]), (2, [0, 2, 1, 3])):
        offsets = xr.DataArray(order * 2, dims="lon")
        own = ds.u.drop_vars("lon").isel(lon=offsets) + shift * offsets
        (plan := own.rename("x").arrayflow.map_blocks(abs, target="out.zarr")).run()
        wanted = abs(data.u.drop_vars("lon").isel(lon=offsets) + shift * offsets)
        assert_equal_to_rounding(plan.output.x.load(), wanted)


@pytest.mark.parametrize("how", ["output", "open_dataset", "plan"])
def test_the_output_of_a_plan_that_has_not_run(how):
    first, truth = af.plan.copy(archived(weather(40)) * 2, "twice.zarr"), weather(40, seed=1)
    if how == "plan":
        plan = af.plan.map_blocks(error, [first, truth], "error.zarr", **WRAPPED)
    else:
        source = first.output if how == "output" else af.open_dataset(first)
        plan = source.arrayflow.map_blocks(error, truth, "error.zarr", **WRAPPED)
    assert not Path("twice.zarr").exists()
    plan.run()
    assert_equal_to_rounding(plan.output.error.load(), expected(weather(40) * 2, truth))


def test_a_job_file_follows_its_datasets():
    Path("job.yaml").write_text(f"""
steps:
  copied: {{op: copy, source: forecast.zarr, target: copied.zarr}}
  error:
    op: map_blocks
    function: {__name__}:error
    source: ["step:copied", truth.zarr]
    target: error.zarr
    halo: {{lon: 1}}
    boundary: {{lon: wrap}}
    encoding: {{error: {{dtype: float64}}}}
""")
    for steps in (24, 30):
        archived(forecast := weather(steps), "forecast.zarr")
        archived(truth := weather(steps, seed=1), "truth.zarr")
        af.plan.load("job.yaml").run()
        assert_equal_to_rounding(xr.open_zarr("error.zarr").error.load(), expected(forecast, truth).astype("f8"))


def test_refusals():
    ds = weather(8)
    with pytest.raises(af.PlanError, match=r"one grid.*xr.align"):
        ds.arrayflow.map_blocks(error, ds.assign_coords(lon=ds.lon + 1), "out.zarr")
    with pytest.raises(af.PlanError, match="needs a path or URL as its target"):
        ds.arrayflow.map_blocks(error, ds)
    with pytest.raises(af.PlanError, match="are for arrays"):
        af.plan.map_blocks(abs, ds, "out.zarr", drop_axes="lon")
