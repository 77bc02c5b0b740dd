"""A move or a copy changes paths and versions. Where the content is the same, no task runs."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage as ndi
import tifffile
import xarray as xr

import arrayflow as af
from arrayflow.runtime import renewal
from arrayflow.stores import open_store
from tests.support import assert_same, noise, read_by_all, repairs, stored

VALUES = noise((8, 12))


def logged(block):
    """The log is in the working folder, so that it says whether any plan called this."""
    with open("calls.log", "a") as log:
        log.write("x")
    return block // 2


def calls():
    return len(Path("calls.log").read_text()) if os.path.exists("calls.log") else 0


def write_inputs(folder, values=VALUES):
    stored(values, 4, f"{folder}/a.zarr", dims="yx")
    stored(values, 2, f"{folder}/sharded.zarr", shards=(4, 12))
    stored(values, (1, 12), f"{folder}/rows.zarr")
    stored(np.tile(values, (3, 2)), (1, 24), f"{folder}/tall.zarr")
    stored(values[::-1], 4, f"{folder}/other.zarr", dims="yx")
    stored(values // 64, 4, f"{folder}/labels.zarr")
    tifffile.imwrite(f"{folder}/a.tif", values)
    os.mkdir(f"{folder}/slices")
    for number, row in enumerate(values.reshape(4, 2, 12)):
        tifffile.imwrite(f"{folder}/slices/z{number}.tif", row)
    Path(f"{folder}/model.bin").write_bytes(values.tobytes())
    xr.Dataset({"v": (("y", "x"), values)}, {"y": np.arange(8)}).to_netcdf(f"{folder}/a.nc", engine="h5netcdf")


def captured(at):
    flat = af.open(at("other.zarr"))
    return af.plan.map_blocks(lambda b, box: logged(b) ^ flat[box].read(), at("a.zarr"), at("out"))


def captured_dataset(at):
    flat = xr.open_dataset(at("a.nc"), engine="arrayflow")
    return af.plan.map_blocks(lambda b: logged(b) ^ flat.v.values.sum(dtype="u1"), at("rows.zarr"), at("out"))


def virtual(at):
    flat = af.open(at("a.zarr"))
    return af.plan.copy(af.virtual(lambda box: logged(flat[box].read()), flat.shape, flat.dtype, 4), at("out"))


def joined(at):
    return af.concatenate([af.open(at("a.zarr")), af.open(at("other.zarr"))])


def segmenter(block):
    return ndi.label(logged(block) > 60)[0]


PLANS = {
    "map": lambda at: af.plan.map_blocks(logged, at("a.zarr"), at("out"), halo=1),
    "chain": lambda at: af.plan.pyramid(af.plan.map_blocks(logged, at("a.zarr"), at("mid")), at("out"), levels=2),
    "deep pyramid": lambda at: af.plan.pyramid(at("tall.zarr"), at("out"), levels=5, chunks=2, memory=4000),
    "shards": lambda at: af.plan.map_blocks(logged, at("sharded.zarr"), at("out"), chunks=4, shards=None),
    "file": lambda at: af.plan.map_blocks(logged, at("a.tif"), at("out"), chunks=4),
    "slices": lambda at: af.plan.map_blocks(logged, at("slices"), at("out"), chunks=2),
    "cached": lambda at: af.plan.map_blocks(logged, af.open(at("a.zarr"), cache=af.Cache("1MiB")), at("out"), halo=1),
    "view": lambda at: af.plan.map_blocks(logged, af.open(at("a.zarr"))[[3, 0, 7]].downsampled(2), at("out")),
    "joined": lambda at: af.plan.map_blocks(logged, joined(at), at("out")),
    "mask": lambda at: af.plan.map_blocks(logged, at("rows.zarr"), at("out"), mask=at("labels.zarr")),
    "depends_on": lambda at: af.plan.map_blocks(logged, VALUES, at("out"), depends_on=at("model.bin"), block=4),
    "captured": captured,
    "captured dataset": captured_dataset,
    "virtual": virtual,
    "rechunk": lambda at: af.plan.copy(at("tall.zarr"), at("out"), chunks=(24, 1), memory=1500),
    "blend": lambda at: af.plan.blend(logged, at("a.zarr"), at("out"), patch=4, overlap=2),
    "segment": lambda at: af.plan.segment(joined(at), at("out"), threshold=128),
    "segment_with": lambda at: af.plan.segment_with(segmenter, at("a.zarr"), at("out"), halo=2),
    "dataset": lambda at: af.plan.reduce(at("a.nc"), at("out"), dim="x", method="sum"),
    "measure": lambda at: af.plan.measure(at("labels.zarr"), at("out"), intensity=at("a.zarr")),
    "crops": lambda at: af.plan.crops(at("labels.zarr"), at("out"), image=at("a.zarr")),
}


def plan_in(folder, name):
    return PLANS[name](lambda path: f"{folder}/{path}")


def result(plan):
    output = plan.output
    if repr(plan).startswith("<Plan pyramid"):
        output = af.open(os.path.dirname(output.url), level=-1)
    if isinstance(output, af.samples.Table):
        return [row["image"].tolist() for row in output]
    return output.to_pydict() if hasattr(output, "to_pydict") else np.asarray(getattr(output, "v", output)).tolist()


def remount(old, new):
    """The paths stay, and each file gets another inode and time."""
    shutil.copytree(old, "spare", copy_function=shutil.copyfile)
    shutil.rmtree(old)
    os.rename("spare", old)
    return old


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("move", [shutil.move, pytest.param(shutil.copytree, marks=pytest.mark.long), remount])
def test_no_task_runs_after_a_move(name, move):
    write_inputs("old")
    first = plan_in("old", name)
    assert first.run().tasks_run
    expected, made = result(first), calls()
    plan = plan_in(move("old", "new"), name)
    assert plan.verify().ok
    report = plan.run()
    assert (report.tasks_run, report.objects_written, calls()) == (0, 0, made)
    assert (plan.status().done, plan.run().bytes_read, result(plan)) == (plan.task_count, 0, expected)


@pytest.mark.parametrize("name", PLANS)
def test_inputs_that_differ_in_one_element_are_not_taken_for_moved(name):
    changed = VALUES.copy()
    changed[3, 5] ^= 0xC0
    write_inputs("old")
    plan_in("old", name).run()
    for folder in ("new", "fresh"):
        write_inputs(folder, changed)
    for output in filter(os.path.exists, ("old/out", "old/mid")):
        shutil.copytree(output, output.replace("old", "new"))
    plan, fresh = plan_in("new", name), plan_in("fresh", name)
    assert plan.run().tasks_run
    fresh.run()
    assert result(plan) == result(fresh)


def test_after_a_move_an_edit_redoes_only_its_part_of_a_segmentation():
    write_inputs("old")
    plan_in("old", "segment_with").run()
    made = calls()
    shutil.copytree("old", "new")
    af.open("new/a.zarr", "r+")[0, 0] = 255 - VALUES[0, 0]
    plan_in("new", "segment_with").run()
    assert calls() - made == 4 < made


def test_a_rechunk_that_is_moved_half_way_follows_later_edits():
    def rechunk(folder):
        source = af.concatenate([af.open(f"{folder}/{name}", "r+") for name in "ab"])
        return source, af.plan.copy(source, f"{folder}/out", chunks=(24, 1), memory=1500)

    for seed, name in enumerate("ab"):
        stored(noise((12, 24), seed=seed), (1, 24), f"old/{name}")
    plan = rechunk("old")[1]
    assert "split" in plan.explain()
    with mock.patch("arrayflow.runtime.attempt.Attempt.write", side_effect=OSError), pytest.raises(af.TaskError):
        plan.run()
    shutil.move("old", "new")
    source, plan = rechunk("new")
    assert plan.run().scratch_bytes == 0
    source[13, 0] = ~source[13, 0].read()
    plan.run()
    assert_same(read_by_all("new/out"), source.read())


@pytest.mark.on("gcs", "minio")
@pytest.mark.parametrize("name", ["map", "segment_with"])
def test_a_copy_to_a_bucket(place, name):
    write_inputs("old")
    plan_in("old", name).run()
    made, disk, bucket = calls(), open_store("old"), open_store(place.url)
    for key, _ in disk.walk():
        bucket.put(key, disk.get(key).data, expect="")
    plan = plan_in(place.url, name)
    assert (plan.run().tasks_run, calls(), plan.status().stale) == (0, made, 0)


def test_a_table_of_samples_that_is_mapped_and_moved():
    table = af.samples.create("old/rows", {"v": "generic"})
    table.extend([{"v": VALUES}] * 3)
    table.commit("three rows")

    def run(folder):
        return af.samples.open(f"{folder}/rows").map(lambda row: {"v": logged(row["v"])}, f"{folder}/out").run()

    run("old")
    shutil.copytree("old", "new")
    assert (run("new").tasks_run, calls()) == (0, 3)


def test_swapped_inputs_are_no_move():
    write_inputs(".")
    a, other = af.open("a.zarr"), af.open("other.zarr")
    for pair in ([a, other], [other, a], [a, a]):
        af.plan.copy(af.concatenate(pair), "joined").run()
        af.plan.map_blocks(np.subtract, pair, "difference").run()
        assert_same(read_by_all("joined"), np.concatenate([each.read() for each in pair]))
        assert_same(read_by_all("difference"), pair[0].read() - pair[1].read())


def test_a_slice_that_gets_another_place_in_the_stack_is_no_move():
    write_inputs(".")
    af.plan.copy("slices", "out", chunks=(1, 2, 12)).run()
    os.rename("slices/z0.tif", "slices/z4.tif")
    af.plan.copy("slices", "out", chunks=(1, 2, 12)).run()
    assert_same(read_by_all("out"), af.open("slices").read())


def test_the_same_bytes_under_other_codec_settings_are_no_move():
    import numcodecs
    import zarr

    for offset in (0, 100):
        filters = [numcodecs.FixedScaleOffset(offset, 1, "f8", "u1")]
        array = zarr.create_array(f"{offset}.zarr", shape=(4,), dtype="f8", zarr_format=2, filters=filters)
        array[...] = offset + 5
        af.plan.copy(f"{offset}.zarr", "out").run()
        assert read_by_all("out").tolist() == [offset + 5] * 4


@repairs
def test_a_copy_that_lost_or_damaged_an_output_repairs_it():
    write_inputs("old")
    plan_in("old", "map").run()
    shutil.copytree("old", "new")
    os.unlink("new/out/c/0/0")
    damaged = Path("new/out/c/1/1")
    damaged.write_bytes(damaged.read_bytes()[::-1])
    assert plan_in("new", "map").run().tasks_run == 2
    assert_same(read_by_all("new/out"), VALUES // 2)


def test_a_receipt_without_checksums_runs_again():
    write_inputs("old")
    count = plan_in("old", "map").run().tasks_run
    for path in Path("old/out/_arrayflow/receipts").rglob("*.json"):
        fields = json.loads(path.read_text())
        path.write_text(
            json.dumps(
                {name: fields[name] for name in ("version", "signature", "epoch", "inputs", "outputs", "figures")}
            )
        )
    assert plan_in("old", "map").run().tasks_run == 0
    assert plan_in(remount("old", None), "map").run().tasks_run == count


def test_files_over_the_limit_are_not_read_for_a_checksum(monkeypatch):
    monkeypatch.setattr(renewal, "MOST_FILE_BYTES", 10)
    write_inputs("old")
    count = plan_in("old", "depends_on").run().tasks_run
    assert plan_in(shutil.move("old", "new"), "depends_on").run().tasks_run == count


def test_each_engine_renews_receipts(engine):
    write_inputs("old")
    af.plan.segment(af.plan.map_blocks(np.invert, "old/a.zarr", "old/mid"), "old/out", threshold=9).run()
    shutil.copytree("old", "new")
    plan = af.plan.segment(af.plan.map_blocks(np.invert, "new/a.zarr", "new/mid"), "new/out", threshold=9)
    assert (plan.run(**engine).tasks_run, plan.status().stale) == (0, 0)
