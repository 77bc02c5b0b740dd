import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from tests.support import (
    assert_same,
    boxes,
    counting,
    files,
    fresh,
    noise,
    read_by_all,
    repairs,
    shapes,
    sizes,
    storage,
    stored,
)


@given(st.data(), shapes(1, 4), st.sampled_from(["uint8", "int64", "float32"]))
def test_a_copy_of_a_crop_does_not_depend_on_storage_or_blocks(data, shape, dtype):
    values, crop = noise(shape, dtype), data.draw(boxes(shape))
    source = stored(values, **data.draw(storage(len(shape))))
    block = data.draw(st.none() | sizes(len(shape), 1, 9))
    region = data.draw(st.just(...) | boxes(values[crop].shape))
    plan = af.plan.copy(
        source[crop], fresh(), block=block, region=region, durable=False, **data.draw(storage(len(shape)))
    )
    assert plan.run().tasks_run == plan.task_count
    expected = np.zeros_like(values[crop])
    expected[region] = values[crop][region]
    assert_same(read_by_all(plan.output.url), expected)
    assert plan.output.origin == tuple(part.start for part in crop)
    assert plan.run().tasks_run == 0


def test_a_target_inherits_what_applies():
    placed = {
        "dims": "yx",
        "voxel_size": (2, 3),
        "units": "nm",
        "kind": "labels",
        "fill_value": 9,
        "compression": "blosc",
    }
    source = stored(counting(8, 12), (2, 3), shards=(4, 6), attrs={"a": 1}, **placed)
    names = "dtype chunks shards format compression fill_value dims voxel_size units kind attrs"

    def copied(**options):
        af.plan.copy(source, url := fresh(), **options).run()
        return af.open(url)

    same = copied()
    assert all(getattr(same, name) == getattr(source, name) for name in names.split())
    assert copied(chunks={"x": -1}).chunks == (2, 12)
    assert copied(chunks=(1, 2)).shards == (4, 6)
    assert copied(chunks=5).shards is copied(shards=None).shards is copied(format="zarr2").shards is None
    assert copied(compression=None).compression is None


@pytest.mark.parametrize("mask", [None, np.ones((60, 14, 14))])
def test_rechunking_through_scratch_leaves_no_holes(mask):
    """Case 4."""
    source = stored(counting(60, 14, 14), (2, 14, 14))
    plan = af.plan.copy(
        source, "b.zarr", chunks=(25, 5, 5), memory=12_000 if mask is None else 22_000, scratch="tmp", mask=mask
    )
    assert "2 stages" in plan.explain()
    assert plan.run().scratch_bytes > 0
    assert_same(read_by_all("b.zarr"), counting(60, 14, 14))
    assert not files("tmp")
    assert plan.run().tasks_run == 0
    assert plan.status().done == plan.task_count

    source[0, 0, 0] = -1
    assert 0 < plan.run().tasks_run < plan.task_count / 2
    assert_same(plan.output.read(), source.read())


def test_old_data_does_not_show_under_an_all_fill_result():
    """Case 18."""
    source, target = stored([0, 0, 1, 1, 2, 2], 2), stored([9] * 6, 2)
    chunk = Path(source.url, "c/2")
    good = chunk.read_bytes()
    chunk.write_bytes(b"stops the third task")
    with pytest.raises(af.TaskError, match=r"\[4:6\]"):
        af.plan.copy(source, target).run()
    chunk.write_bytes(good)
    report = af.plan.copy(source, target).run()
    assert (report.tasks_run, report.tasks_skipped) == (1, 2)
    assert read_by_all(target.url).tolist() == [0, 0, 1, 1, 2, 2]


@repairs
def test_a_cut_off_shard_is_replaced_without_being_read():
    """Case 19."""
    source = stored(counting(6, dtype="uint16"), 2, shards=4)
    plan = af.plan.copy(source, "b.zarr")
    plan.run()
    os.truncate("b.zarr/c/1", os.path.getsize("b.zarr/c/1") // 2)
    report = plan.run()
    assert (report.tasks_run, report.bytes_read) == (1, os.path.getsize(f"{source.url}/c/1"))
    assert read_by_all("b.zarr").tolist() == [1, 2, 3, 4, 5, 6]


def test_millions_of_chunks_are_counted_and_not_listed():
    """Case 20."""
    source = af.create("a.zarr", (1, 18000, 36000), dtype="float32", chunks=(1, 1000, 1000))
    with pytest.warns(UserWarning, match="25,920,000 tiny chunks"):
        plan = af.plan.copy(source, "b.zarr", chunks=(1, 5, 5))
    assert "25,920,000 chunks" in plan.explain()
    assert len(pickle.dumps(plan)) < 10_000
    assert os.listdir() == ["a.zarr"]


def test_default_blocks_are_tens_of_mib_and_a_small_volume_still_has_many():
    def blocks(shape):
        plan = af.plan.copy(af.create(fresh(), shape, dtype="uint8", chunks=64), fresh())
        return plan.task_count, np.prod(shape) / plan.task_count / 2**20

    assert blocks((4096, 4096, 4096))[1] == 32
    assert blocks((256, 256, 256))[0] >= 32


def test_a_budget_that_cannot_work_names_one_that_does():
    source = stored(counting(64, 64), 32)
    with pytest.raises(af.PlanError, match="budget") as refusal:
        af.plan.copy(source, "b.zarr", memory="1KiB")
    af.plan.copy(source, "b.zarr", memory=re.search("memory='(.*?)'", str(refusal.value))[1]).run()
    assert_same(read_by_all("b.zarr"), source.read())


def test_casts():
    source = stored(np.array([1.75, 300.0]))
    with pytest.raises(af.TaskError, match=r"1\.75 would change"):
        af.plan.copy(source, stored(np.zeros(2, "int16"))).run()
    with pytest.raises(af.TaskError, match=r"300\.0 would change"):
        af.plan.copy(source, "b.zarr", dtype="uint8").run()
    af.plan.copy(source, "c.zarr", dtype="int16").run()
    assert read_by_all("c.zarr").tolist() == [1, 300]


def test_views_of_one_array_as_targets():
    target = af.create("t.zarr", (2, 7, 9), dtype="int32", chunks=(1, 3, 4), origin=(5, -2, 1))
    first, second = counting(5, 6), -counting(8, 7)
    plan = af.plan.together(
        af.plan.copy(first, target[0, 1:6, 2:8]), af.plan.copy(second, target[1, :, 1:].transpose())
    )
    assert plan.run().conflicts == 0
    expected = np.zeros((2, 7, 9), "int32")
    expected[0, 1:6, 2:8], expected[1, :, 1:] = first, second.T
    assert_same(zarr.open_array("t.zarr")[...], expected)
    assert plan.run().tasks_run == 0
