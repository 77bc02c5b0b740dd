"""Large plans leave out the tasks that have no work."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import arrayflow as af
from arrayflow.runtime import thinning
from tests.support import assert_same, fresh, noise

SHAPE = (40, 36, 44)
FORMATS = {
    "zarr3": {},
    "zarr2": {},
    "n5": {},
    "precomputed": {"dims": "xyz", "origin": (-8, 4, 0)},
    "sharded": {"shards": 8},
    "sharded precomputed": {"dims": "xyz", "shards": 8},
}


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(thinning, "FEWEST_TASKS", 0)


def created(url, kind="zarr3"):
    format = "zarr3" if kind == "sharded" else kind.removeprefix("sharded ")
    return af.create(url, SHAPE, dtype="uint8", chunks=4, format=format, durable=False, **FORMATS[kind])


def paint(array, rng, value=None):
    corner = [int(rng.integers(n - 3)) for n in SHAPE]
    part = array[tuple(slice(first, first + int(rng.integers(1, 9))) for first in corner)]
    part[...] = noise(part.shape, seed=corner[0]) if value is None else value


def chain(source, out, **options):
    return af.plan.pyramid(af.plan.copy(source, f"{out}-copy", **options), out, levels=3, **options)


PLANS = {
    "copy": lambda source, out, **options: af.plan.copy(source, out, block=8, **options),
    "a slice": lambda source, out, **options: af.plan.copy(source[3:, ::-1], out, block=8, **options),
    "an expression": lambda source, out, **options: af.plan.copy(af.lazy(source) // 2, out, block=8, **options),
    "one that changes fill": lambda source, out, **options: af.plan.copy(
        af.lazy(source) + 1, out, fill_value=0, block=16, **options
    ),
    "a halo": lambda source, out, **options: af.plan.median(source, out, size=3, block=8, **options),
    "downsample": lambda source, out, **options: af.plan.downsample(source, out, factors=2, block=4, **options),
    "a chain": chain,
    "segment of a step": lambda source, out, **options: af.plan.segment(
        af.plan.median(source, size=3), out, threshold=9, block=8, **options
    ),
    "segment": lambda source, out, **options: af.plan.segment(source, out, threshold=90, block=8, **options),
    "stable ids": lambda source, out, **options: af.plan.segment(
        source, out, ids="stable", block=8, min_size=3, **options
    ),
}


def levels(url):
    count = 3 if os.path.exists(f"{url}-copy") else 1
    return [af.open(url, level=level if count > 1 else None).read() for level in range(count)]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * bool(n)) for n, name in enumerate(PLANS)]
)
@settings(max_examples=2, phases=[Phase.generate])
@given(st.sampled_from(list(FORMATS)), st.integers(0, 99))
def test_it_equals_the_run_of_every_task_as_chunks_come_and_go(name, kind, seed):
    rng, source, out = np.random.default_rng(seed), created(fresh(""), kind), fresh("")
    for edit in (None, None, 0):
        paint(source, rng)
        if edit == 0:
            source[:20] = 0
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(thinning, "FEWEST_TASKS", 0)
            plan = PLANS[name](source, out, durable=False)
            report = plan.run()
            assert plan.verify().ok
        expected = PLANS[name](source.read() if kind == "zarr3" else source, other := fresh(""), durable=False).run()
        assert report.result == expected.result
        for found, wanted in zip(levels(out), levels(other), strict=True):
            assert_same(found, wanted)


@pytest.mark.filterwarnings("ignore:.*tiny chunks")
@pytest.mark.long
def test_a_huge_volume_costs_what_it_holds(engine):
    source = af.create("huge.zarr", (100_000,) * 3, dtype="uint8", chunks=16, dims="zyx")
    source[49_990:50_010, 70_000:70_004, 99_990:] = 200
    source[5, 6, 7] = 255
    labels = af.plan.segment(source, "labels.zarr", threshold=100, block=32, memory="64GiB")
    table = af.plan.measure(labels, "objects.parquet", block=32)
    plan = af.plan.together(table, af.plan.pyramid(source, "image.zarr", levels=3, method="max", block=64))
    assert plan.task_count > 10**9
    assert "a run needs only" in plan.explain()
    assert plan.run(**engine).tasks_run < 150
    assert table.output["size"].to_pylist() == [1, 800]
    assert (plan.run().tasks_run, plan.status().stale, plan.status().missing) == (0, 0, 0)
    source[99_999, 0, 0] = 101
    assert plan.status().missing
    plan.run()
    assert table.output["size"].to_pylist() == [1, 800, 1]
    assert af.open("image.zarr", level=2)[-1, 0, 0].read() == 101
    assert sum(path.stat().st_size for path in Path().glob("**/receipts/**/*.json")) < 10**6


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("form", ["array", "stored", "made by the plan"])
def test_a_coarse_mask_leaves_out_blocks_too(form):
    values, coarse = noise((32, 32)), np.zeros((4, 4), "uint8")
    coarse[1, 2] = coarse[3, 0] = 1
    mask = coarse if form == "array" else af.plan.copy(coarse, "mask.zarr", chunks=1)
    if form == "stored":
        mask.run()
        mask = "mask.zarr"
    plan = af.plan.segment_with(
        lambda block: ndi.label(block > 99)[0], values, "out.zarr", halo=2, mask=mask, chunks=4, block=4
    )
    plan.run()
    assert_same(plan.output.read(), ndi.label((values > 99) * coarse.repeat(8, 0).repeat(8, 1))[0].astype("uint32"))
    assert (len(list(Path("out.zarr/_arrayflow/receipts/label").glob("*/*"))) == 1 + 8) == (form != "made by the plan")


@pytest.mark.usefixtures("always")
def test_meshes_of_a_sparse_volume_are_closed_at_the_empty_blocks():
    source = created("labels.zarr")
    source[8:16, 8:16, 36:] = 5
    plans = [af.plan.mesh(each, name, chunks=8, block=8) for name, each in (("a", source), ("b", source.read()))]
    assert plans[0].run().tasks_run < plans[1].run().tasks_run / 2
    assert Path("a/0.shard").read_bytes() == Path("b/0.shard").read_bytes()


@pytest.mark.usefixtures("always")
def test_paint_in_an_empty_part_of_the_output_is_an_edit():
    source = created("a.zarr")
    source[0, 0, 0] = 1
    plan = af.plan.copy(source, "out.zarr", block=4)
    plan.run()
    af.open("out.zarr", "r+")[30, 30, 30] = 9
    assert not plan.verify().ok
    with pytest.warns(UserWarning, match="overwrote 1"):
        plan.run()
    assert_same(plan.output.read(), source.read())


def test_work_that_was_finished_with_every_task_stays_finished(monkeypatch):
    source = created("a.zarr")
    source[0, 0, :9] = 1
    plan = af.plan.together(af.plan.segment(source, "labels.zarr", block=8), af.plan.pyramid(source, "image.zarr"))
    plan.run()
    monkeypatch.setattr(thinning, "FEWEST_TASKS", 0)
    assert plan.run().tasks_run == 0


@pytest.mark.usefixtures("always")
def test_a_run_that_comes_later_sees_later_chunks_and_a_lost_source_is_an_error():
    source = created("a.zarr")
    plan = af.plan.copy(source, "out.zarr", block=8)
    later = plan.to_dask()
    source[39, 35, 43] = 7
    later.compute(scheduler="threads")
    assert plan.output[39, 35, 43].read() == 7
    shutil.rmtree("a.zarr")
    with pytest.raises(af.NotFoundError):
        plan.run()
    assert plan.output[39, 35, 43].read() == 7
