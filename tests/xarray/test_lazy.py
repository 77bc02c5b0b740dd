"""Ordinary xarray code on `af.open_dataset` reads nothing until it runs, and equals xarray in memory."""

import os
from unittest import mock

import numpy as np
import pytest
import xarray as xr

import arrayflow as af
from arrayflow.array.stored import StoredVolume
from tests.xarray.cases import BENCHMARKS, OTHERS, archived, assert_equal_to_rounding, stored_result, weather

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Consolidated metadata")
CASES = BENCHMARKS | OTHERS
EXAMPLES = int(os.environ.get("EXAMPLES", "20"))


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return archived(weather(), tmp_path_factory.mktemp("lazy") / "weather.zarr")


def in_memory(code, data):
    with xr.set_options(use_flox=False):
        return code(data).compute()


@pytest.mark.parametrize("name", CASES)
def test_it_stays_lazy_and_equals_xarray(name, ds):
    """flox is installed, and would load the data if it were asked."""
    with mock.patch.object(StoredVolume, "load", side_effect=AssertionError("it read data")):
        result = CASES[name](ds)
        af.plan.copy(result, "result.zarr").explain()
    expected, computed = in_memory(CASES[name], weather()), result.compute()
    assert_equal_to_rounding(computed, expected)
    assert computed.attrs == expected.attrs
    assert_equal_to_rounding(stored_result(result)[1], expected)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["dask", "beam"])
def test_on_other_engines(engine, ds, request):
    run = {"engine": engine, **({"client": request.getfixturevalue("dask_client")} if engine == "dask" else {})}
    for name in (*BENCHMARKS, "interp", "vectorize"):
        found = stored_result(CASES[name](ds), f"{name}.zarr", run)[1]
        assert_equal_to_rounding(found, in_memory(CASES[name], weather()))


def random_step(rng, x):
    """A function that suits the DataArray `x`."""
    dim = str(rng.choice(x.dims)) if x.dims else None
    how, size = str(rng.choice(["mean", "sum", "max", "min", "std"])), int(rng.integers(1, 5))
    steps = [lambda a: a * 2 - 1, lambda a: a.where(a > a.min() + 0.4321), lambda a: abs(a).fillna(0.5)]
    if dim and x.sizes[dim] >= size + 2:
        picked = np.sort(rng.choice(x.sizes[dim], x.sizes[dim] // 2 + 1, replace=False))
        labels = xr.DataArray(rng.integers(0, size + 1, x.sizes[dim]), dims=dim, name=f"by{rng.integers(10**6)}")
        steps += [
            lambda a: a - getattr(a, how)(dim),
            lambda a: getattr(a, how)(dim),
            lambda a: getattr(a.rolling({dim: size}, center=size == 3, min_periods=1), how)(),
            lambda a: getattr(a.coarsen({dim: size}, boundary="trim"), how)(),
            lambda a: getattr(a.groupby(labels), how)(),
            lambda a: (a.groupby(labels) - a.groupby(labels).mean()).drop_vars(labels.name),
            lambda a: a.weighted(labels.astype("f4") + 1).mean(dim),
            lambda a: a.isel({dim: picked}),
            lambda a: a.isel({dim: slice(1, None, size)}),
            lambda a: a.shift({dim: size - 2}) + a,
            lambda a: a.diff(dim),
            lambda a: a.cumsum(dim),
            lambda a: a.quantile(0.3, dim).drop_vars("quantile"),
            lambda a: a.transpose(dim, ...),
        ]
    if x.sizes.get("time", 0) > 8:
        steps += [lambda a: getattr(a.resample(time=f"{size * 3}D"), how)()] * 3
    return steps[rng.integers(len(steps))]


def check_random(seed, **run):
    rng = np.random.default_rng(seed)
    data, steps = weather(int(rng.integers(20, 400)), seed=seed).astype("f8"), []
    chunks = {dim: int(rng.integers(size // 8 + 2, size + 1)) for dim, size in data.sizes.items()}
    expected, result = data.t - 280 + data.u, (lambda ds: ds.t - 280 + ds.u)(archived(data, chunks=chunks))
    for _ in range(rng.integers(1, 5)):
        steps.append(random_step(rng, expected))
        expected, result = in_memory(steps[-1], expected), steps[-1](result)
    found = stored_result(result, run=run, memory=str(rng.choice(["4MiB", "512MiB"])))[1]
    assert_equal_to_rounding(found, expected)


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_random_code_equals_xarray(seed):
    check_random(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(1000, 1000 + EXAMPLES // 5))
@pytest.mark.parametrize("engine", ["dask", "beam"])
def test_random_code_on_other_engines(seed, engine, request):
    check_random(seed, engine=engine, **{"client": request.getfixturevalue("dask_client")} if engine == "dask" else {})


def test_a_condition_that_drops_is_computed(ds):
    def code(ds):
        return ds.where(ds.u > 2.9, drop=True).drop_vars("zone")

    assert isinstance(code(ds).t.data, af.Lazy)
    assert_equal_to_rounding(code(ds).compute(), code(weather()))


def test_computed_times_follow_their_source():
    plan = af.plan.copy(archived(data := weather()).u.idxmax("time").rename("when"), "when.zarr")
    plan.run()
    af.open("weather.zarr/u", "r+")[7] = 99
    later = af.plan.copy(af.open_dataset(plan).when + np.timedelta64(0, "ns"), "later.zarr")
    later.run()
    assert (xr.open_zarr("later.zarr").when == data.time.values[7]).all()


def test_bins_are_stored_as_text(ds):
    assert stored_result(ds.u.groupby_bins("lon", [0, 90, 360]).max())[1].lon_bins.values.tolist() == [
        "(0, 90]",
        "(90, 360]",
    ]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda ds: (ds.u > 0).shift(time=1), r"astype\('float32'\)"),
        (lambda ds: ds.u.convert_calendar("noleap").idxmax("time"), "result of argmax"),
        (lambda ds: ds.u.__setitem__(0, 1), "cannot be assigned to"),
    ],
)
def test_refusals_name_the_way_out(ds, code, message):
    with pytest.raises(af.UnsupportedFunctionError, match=message):
        code(ds)


@pytest.mark.usefixtures("ds")
def test_other_objects_may_have_dimensions_of_any_name():
    assert xr.Dataset({"t": (("data", "original"), np.ones((2, 2)))}).chunk(data=1, original=2).chunks["data"] == (1, 1)
