"""Huge, sparse and awkwardly chunked arrays. Work is counted here, never timed."""

import importlib
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi
from hypothesis import given, settings
from hypothesis import strategies as st

import arrayflow as af
from arrayflow.array.stored import StoredVolume
from arrayflow.runtime.schedule import scattered
from tests.support import assert_same, counting, downsampled, files, fresh, noise, python, read_by_all, repairs, stored

H01 = (5_000, 350_000, 500_000)


@pytest.mark.long
def test_plans_for_h01_stay_small_and_a_far_region_runs():
    source = af.create("h01.zarr", H01, dtype="uint8", chunks=(16, 128, 128))
    for plan in (af.plan.pyramid(source, "a.zarr"), af.plan.segment(source, "b.zarr", threshold=150)):
        assert "3,344,606,885 chunks" in plan.explain()
        assert len(pickle.dumps(plan)) < 100_000
        assert len(dict(plan.to_dask().dask)) < 100_000

    far, values = np.s_[-40:, -304:, -200:], noise((40, 304, 200))
    source[far] = values
    image = af.plan.pyramid(source, "a.zarr", levels=4, factors=2, region=far)
    labels = af.plan.segment(source, "b.zarr", threshold=200, region=far)
    af.plan.together(image, labels).run()
    assert_same(labels.output[far].read(), ndi.label(values >= 200)[0].astype("uint64"))
    for _ in range(3):
        values = downsampled(values, (2, 2, 2), "mean")[0]
    assert_same(af.open("a.zarr", level=3)[-5:, -38:, -25:].read(), values)


def dilate(block):
    return ndi.maximum_filter(block, 3)


OPERATIONS = {
    "copy": (af.plan.copy, lambda values: values),
    "map": (lambda *ends, **more: af.plan.map_blocks(dilate, *ends, halo=1, **more), dilate),
    "downsample": (
        lambda *ends, **more: af.plan.downsample(*ends, factors=2, **more),
        lambda values: downsampled(values, (2, 2), "mean")[0],
    ),
    "pyramid": (lambda *ends, **more: af.plan.pyramid(*ends, levels=2, **more), lambda values: values),
    "segment": (
        lambda *ends, **more: af.plan.segment(*ends, threshold=100, **more),
        lambda values: ndi.label(values >= 100)[0].astype("uint32"),
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(("fill", "target_fill"), [(0, 0), (7, 7), (200, 0)])
def test_absent_chunks_are_skipped_and_still_count_as_inputs(operation, fill, target_fill, monkeypatch):
    build, answer = OPERATIONS[operation]
    source = af.create("a.zarr", (64, 64), dtype="uint8", chunks=4, fill_value=fill)
    source[2:6, 2:6] = noise((4, 4))
    plan = build(source, "b.zarr", block=8, fill_value=target_fill, durable=False)
    read, elements = StoredVolume.read, []
    with monkeypatch.context() as patch:
        patch.setattr(StoredVolume, "read", lambda *given: (elements.append(given[2].size), read(*given))[1])
        plan.run(workers=1)
    assert sum(elements) < 64 * 64 / 8 or fill != target_fill
    for edit in (np.s_[:0], np.s_[40:43, 50], np.s_[:8, :8]):
        source[edit] = fill if edit == np.s_[:8, :8] else 150
        plan.run()
        assert_same(plan.output.read(), answer(source.read()))
    assert plan.verify().ok


def test_a_function_that_makes_something_of_nothing_gets_every_block():
    source = af.create("a.zarr", 8, dtype="int32", chunks=2)
    for fn in (lambda x: x + 1, lambda x, box: x + box.start[0] // 6):
        plan = af.plan.map_blocks(fn, source, fresh())
        plan.run(workers=1)
        assert plan.output[-1].read() == 1


@pytest.fixture
def few_pieces(monkeypatch):
    monkeypatch.setattr(importlib.import_module("arrayflow.ops.copy"), "MOST_PIECES", 4)


@repairs
@pytest.mark.long
def test_a_rechunk_that_would_make_crumbs_takes_more_stages_and_resumes(few_pieces):
    values = counting(70, 75)
    source = stored(values, (1, 75), compression=None)
    plan = af.plan.copy(source, "b.zarr", chunks=(70, 1), memory=2000, scratch="tmp", durable=False)
    assert "regroup-2" in plan.explain()
    report = plan.run()
    assert report.bytes_read == values.nbytes
    assert (files("tmp"), plan.run().tasks_run) == ({}, 0)
    assert_same(read_by_all("b.zarr"), values)

    Path("b.zarr/c/0/33").unlink()
    assert (plan.run().objects_written, plan.verify().ok) == (1, True)
    source[41, 9] = values[41, 9] = 0
    assert plan.run().objects_written == 1
    assert_same(read_by_all("b.zarr"), values)


@pytest.mark.long
@settings(max_examples=settings().max_examples // 4)
@given(st.integers(20, 45), st.integers(20, 45), st.integers(1, 3), st.integers(0, 5))
def test_rechunks_in_many_stages_are_exact(few_pieces, height, width, depth, start):
    values = counting(depth, height, width, dtype="int64")
    source = stored(values, (depth, 1, width))
    plan = af.plan.copy(source[:, start:], fresh(), chunks=(depth, height, 1), memory=1900 * depth, durable=False)
    plan.run()
    assert_same(plan.output.read(), values[:, start:])


@given(st.integers(1, 3000))
def test_scattering_reaches_every_task(count):
    assert sorted(scattered(index, count) for index in range(count)) == list(range(count))


@pytest.mark.on("gcs")
def test_tasks_reach_a_bucket_in_scattered_order(place):
    af.plan.copy(stored(counting(32), 1), place.url, block=1).run(workers=1)
    order = [int(request.name.rpartition("/")[2]) for request in place.server.requests("write", "/c/")]
    assert np.abs(np.diff(order)).min() > 8


def test_importing_and_asking_for_help_load_nothing_heavy():
    heavy = {"numpy", "zarr", "numba", "fsspec", "pydantic"}
    assert heavy.isdisjoint(python("-c", "import sys, arrayflow.cli; print(*sys.modules)").stdout.split())
    assert all(hasattr(af, name) for name in af.__all__)


def test_the_versions_of_many_tiny_source_chunks_count_against_the_budget():
    series = af.create("a.zarr", (4_000_000, 2), dtype="uint8", chunks=(1, 2))
    with pytest.raises(af.PlanError, match=r"memory='1\.\d GiB'"):
        af.plan.copy(series, "b.zarr", chunks=(-1, 1))


def test_the_budget_that_a_refusal_names_is_accepted():
    source = af.create("a.zarr", (5000, 700, 30), dtype="uint8", chunks=(256, 64, 256))
    options = {"levels": 4, "chunks": (16, 16, 4), "shards": (32, 32, 8), "block": 1000}
    with pytest.raises(af.PlanError) as refusal:
        af.plan.pyramid(source, "b.zarr", memory="1KiB", **options)
    named = str(refusal.value).split("memory='")[1].split("'")[0]
    assert af.plan.pyramid(source, "b.zarr", memory=named, **options).task_count
