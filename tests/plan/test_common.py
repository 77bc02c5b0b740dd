"""What every builder does alike: targets, masks, regions and chains."""

import os
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi

import arrayflow as af
from tests.support import assert_same, counting, downsampled, files, noise, read_by_all, stored

BUILDERS = {
    "copy": (af.plan.copy, lambda x: x),
    "map_blocks": (partial(af.plan.map_blocks, np.invert), np.invert),
    "downsample": (partial(af.plan.downsample, factors=2), lambda x: downsampled(x, (2, 2), "mean")[0]),
    "pyramid": (partial(af.plan.pyramid, levels=3), lambda x: x),
    "segment": (partial(af.plan.segment, threshold=128), lambda x: ndi.label(x >= 128)[0].astype("uint32")),
}
VALUES = noise((16, 24))
each_builder = pytest.mark.parametrize(("build", "whole"), BUILDERS.values(), ids=BUILDERS)


@each_builder
def test_building_reads_only_metadata_and_writes_nothing(build, whole):
    stored(VALUES, 4, "a.zarr")
    for chunk in Path("a.zarr/c").glob("*/*"):
        chunk.write_bytes(b"damaged")
    before = files()
    plan = pickle.loads(pickle.dumps(build("a.zarr", "b.zarr")))
    assert all(word in plan.explain() for word in ("tasks", "block", "read", "requests", "scratch", "peak memory"))
    assert plan.output.shape == whole(VALUES).shape
    assert plan.status() == af.Status(0, 0, plan.task_count)
    assert files() == before
    with pytest.raises(af.NotFoundError, match="run the plan first"):
        plan.output.read()


@each_builder
def test_a_second_run_skips_everything(build, whole, root):
    source = stored(VALUES, 4, f"{root}/a")
    first = build(source, f"{root}/b").run()
    second = build(source, f"{root}/b", overwrite=True).run()
    assert (second.tasks_run, second.tasks_skipped, second.bytes_read, second.bytes_written) == (
        0,
        first.tasks_run,
        0,
        0,
    )
    assert second.result == first.result
    assert_same(af.open(f"{root}/b").read(), whole(VALUES))


@each_builder
@pytest.mark.parametrize("holds", ["an array", "a file", "a folder", "an earlier output"])
def test_a_target_that_holds_other_data(build, whole, holds):
    source = stored(VALUES, 4)
    if holds == "an array":
        stored(VALUES, 4, "b")
    elif holds == "an earlier output":
        build(source, "b", chunks=5).run()
    else:
        os.makedirs("b" if holds == "a folder" else ".", exist_ok=True)
        Path("b/notes.txt" if holds == "a folder" else "b").write_text("mine")
    before = files()
    with pytest.raises(af.ExistsError, match="overwrite=True"):
        build(source, "b")
    plan = build(source, "b", overwrite=True)
    assert files() == before
    plan.run()
    assert_same(af.open("b").read(), whole(VALUES))


@each_builder
def test_a_target_that_is_taken_after_the_plan_was_built(build, whole):
    plan = build(stored(VALUES, 4), "b")
    stored(counting(3), url="b")
    with pytest.raises(af.ExistsError):
        plan.run()
    assert_same(af.open("b").read(), counting(3))


@each_builder
@pytest.mark.parametrize("target", ["g/a.zarr", "g", "g/a.zarr/c/9", "link"])
def test_a_target_that_overlaps_its_source(build, whole, target):
    source = stored(VALUES, 4, "g/a.zarr")
    os.symlink("g/a.zarr", "link")
    with pytest.raises(af.PlanError):
        build(source[::-1], target, overwrite=True)
    with pytest.raises(af.NotFoundError, match=r"absent\.zarr"):
        build("absent.zarr", target)


@each_builder
@pytest.mark.parametrize("coarseness", [2, 4, 8])
def test_the_output_is_fill_where_the_mask_is_zero(build, whole, coarseness):
    coarse = noise((16 // coarseness, 24 // coarseness), "bool")
    coarse[: 8 // coarseness, : 8 // coarseness] = False
    source, mask = stored(VALUES, 4, "a.zarr"), stored(coarse, 3)
    Path("a.zarr/c/0/0").write_bytes(b"masked, so never read")
    plan = build(source, "b.zarr", mask=mask, block=4)

    def expected():
        keep = np.kron(mask.read(), np.ones((coarseness, coarseness), bool))
        result = whole(VALUES * keep)
        return result * (keep if result.shape == keep.shape else keep[::2, ::2])

    plan.run()
    assert_same(plan.output.read(), expected())
    mask[-1, -1] = not coarse[-1, -1]
    assert plan.run().tasks_run > 0
    assert_same(plan.output.read(), expected())


def test_masks_of_other_shapes():
    source = stored(counting(2, 5, 6), 2, dims="tyx")
    by_name = stored(np.eye(3)[:, :1].repeat(5, 1), dims="xy")
    af.plan.copy(source, "b.zarr", mask=by_name, fill_value=-1).run()
    assert_same(read_by_all("b.zarr"), np.where(np.arange(6) < 2, source.read(), -1))

    af.plan.downsample(stored(counting(6)), "c.zarr", factors=2, method="max", mask=np.array([0, 1, 0, 0, 1, 1])).run()
    assert read_by_all("c.zarr").tolist() == [2, 0, 6]
    with pytest.raises(af.PlanError, match="does not fit"):
        af.plan.copy(source, "d.zarr", mask=np.ones((5, 7)))
    with pytest.raises(af.PlanError, match="rename"):
        af.plan.copy(source, "d.zarr", mask=stored(np.ones((5, 6)), dims="xY"))


def test_a_mask_made_by_a_plan_follows_absolute_coordinates():
    source = stored(np.array([5, 0, 0, 0, 0, 7, 1, 1]), 3, origin=3)
    mask = af.plan.downsample(source, "m.zarr", factors=4, method="max")
    af.plan.map_blocks(lambda x: x + 10, source, "b.zarr", mask=mask).run()
    assert read_by_all("b.zarr").tolist() == [15, 0, 0, 0, 0, 17, 11, 11]


def chain(source, **last):
    smooth = af.plan.map_blocks(partial(ndi.maximum_filter, size=5), source, "smooth.zarr", halo=2, block=4)
    small = af.plan.downsample(smooth.output[4:], "small.zarr", factors=2, block=4)
    return af.plan.map_blocks(partial(ndi.minimum_filter, size=3), small, "last.zarr", halo=1, block=4, **last)


def test_a_region_travels_upstream_with_the_halos():
    values = noise((64, 64)) | 1
    source = stored(values, 4)
    expected = ndi.minimum_filter(downsampled(ndi.maximum_filter(values, 5)[4:], (2, 2), "mean")[0], 3)
    trial = chain(source, region=np.s_[9:12, 5:7])
    trial.run()
    assert_same(trial.output[9:12, 5:7].read(), expected[9:12, 5:7])
    written = [np.count_nonzero(read_by_all(f"{name}.zarr")) for name in ("last", "small", "smooth")]
    assert written == [3 * 2, 5 * 4, 10 * 8]
    chain(source).run()
    assert_same(read_by_all("last.zarr"), expected)
    assert chain(source, region=np.s_[20:23, 1:7]).run().tasks_run == 0


def test_a_region_after_segment_keeps_the_ids_of_the_whole():
    labels = af.plan.segment(stored(VALUES, 4), "labels.zarr", threshold=128)
    crop = af.plan.copy(labels, "crop.zarr", region=np.s_[9:, 15:])
    crop.run()
    assert_same(crop.output[9:, 15:].read(), BUILDERS["segment"][1](VALUES)[9:, 15:])
    assert not labels.output[:8].read().any()
    labels.run()
    assert_same(labels.output.read(), BUILDERS["segment"][1](VALUES))


def test_together_runs_a_shared_step_once():
    def base():
        return af.plan.copy(VALUES, "base.zarr", chunks=4)

    parts = [af.plan.segment(base(), "labels.zarr"), af.plan.pyramid(base(), "p.zarr", levels=2)]
    plan = af.plan.together(*parts)
    report = plan.run()
    assert report.tasks_run == plan.task_count == sum(part.task_count for part in parts) - base().task_count
    assert report.result == {"objects": ndi.label(VALUES)[1]}
    with pytest.raises(af.PlanError, match="2 outputs"):
        _ = plan.output


def test_steps_that_would_undo_each_other_are_refused():
    source = stored(VALUES, 4, "a.zarr")
    made = af.plan.copy(source, "b.zarr")
    made.run()
    with pytest.raises(af.PlanError, match="both write"):
        af.plan.together(made, af.plan.map_blocks(np.invert, source, "b.zarr"))
    with pytest.raises(af.PlanError, match="would undo"):
        af.plan.map_blocks(np.invert, made, "b.zarr")
    with pytest.raises(af.PlanError, match="pass that plan"):
        af.plan.together(af.plan.copy("b.zarr", "c.zarr"), made)
    with pytest.raises(af.PlanError, match=r"reads .*a\.zarr"):
        af.plan.copy(made, source)


@each_builder
def test_overwrite_never_deletes_what_another_part_of_the_plan_uses(build, whole):
    source, inside = stored(VALUES, 4), stored(VALUES, 4, "d/raw.zarr")
    with pytest.raises(af.PlanError):
        build(af.plan.copy(inside, "b.zarr"), "d", overwrite=True)
    with pytest.raises(af.PlanError):
        build(af.plan.map_blocks(abs, source, "b.zarr", depends_on=inside.url), "d", overwrite=True)
    for other in (af.plan.copy(inside, "b.zarr"), af.plan.copy(source, "d/new.zarr")):
        with pytest.raises(af.PlanError):
            af.plan.together(other, build(source, "d", overwrite=True))
    with pytest.raises(af.PlanError, match="scratch"):
        build(inside, "b.zarr", scratch="d/raw.zarr/c")
    af.plan.copy(build(source, "d", overwrite=True), "b.zarr").run()
    assert_same(read_by_all("b.zarr"), whole(VALUES))


def test_opened_targets_that_cannot_work():
    source, target = stored(VALUES), stored(VALUES, 4, "t.zarr")
    for bad, options, message in [
        (af.open("t.zarr"), {}, r"mode='r\+'"),
        (target[1:], {}, "has shape"),
        (target[::-1], {}, "steps"),
        (target, {"chunks": 2}, "describes a new target"),
        (VALUES, {}, "a target is"),
    ]:
        with pytest.raises(af.PlanError, match=message):
            af.plan.copy(source, bad, **options)


@each_builder
def test_a_plan_for_a_petabyte_is_small_and_a_far_corner_of_it_runs(build, whole):
    source = af.create("a.zarr", (50_000_000, 35_000_000), dtype="uint8", chunks=256)
    assert len(pickle.dumps(build(source, "all.zarr"))) < 20_000
    corner = np.s_[-16:, -24:]
    source[corner] = VALUES
    expected = whole(VALUES)
    region = tuple(slice(-n, None) for n in expected.shape)
    plan = build(source, "b.zarr", region=region)
    plan.run()
    np.testing.assert_array_equal(plan.output[region].read(), expected)
