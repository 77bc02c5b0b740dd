"""A source that would be read many times over goes through scratch."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi
from PIL import Image

import arrayflow as af
from arrayflow.runtime import staging
from arrayflow.runtime.staged_reads import StagedReads
from tests.support import assert_same, noise, stored

VALUES = noise((16, 96, 80))
SMALL = {"chunks": 8, "block": 16, "durable": False}
PLANS = {
    "pyramid": lambda source, out: af.plan.pyramid(source, out, levels=2, **SMALL),
    "downsample": lambda source, out: af.plan.downsample(source, out, factors=2, **SMALL | {"block": 8}),
    "a halo that wraps": lambda source, out: af.plan.map_blocks(
        np.fliplr, source, out, halo=2, boundary="wrap", **SMALL
    ),
    "an expression": lambda source, out: af.plan.copy(af.lazy(source)[1:] / 2, out, **SMALL),
    "segment": lambda source, out: af.plan.segment(source, out, threshold=160, **SMALL),
    "watershed": lambda source, out: af.plan.watershed(source, out, min_depth=9, **SMALL),
    "segment_with": lambda source, out: af.plan.segment_with(
        lambda b: ndi.label(b > 180)[0], source, out, halo=2, **SMALL
    ),
}


@pytest.fixture(autouse=True)
def _small_arrays_count(monkeypatch):
    monkeypatch.setattr(staging, "FEWEST_BYTES", 1)


def slices():
    os.mkdir("slices")
    for number, plane in enumerate(VALUES):
        Image.fromarray(plane).save(f"slices/{number:02}.png")
    return sum(path.stat().st_size for path in Path("slices").iterdir())


def directly(build, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "FEWEST_BYTES", 2**62)
        plan = build(*arguments)
        return plan.run(), plan.output.read()


@pytest.mark.parametrize("name", PLANS)
def test_slices_are_read_once(name):
    size, plan = slices(), PLANS[name]("slices", "out.zarr")
    assert re.search(r"^ +stage +\d", plan.explain(), re.MULTILINE)
    report, (direct, expected) = plan.run(), directly(PLANS[name], "slices", "expected.zarr")
    assert report.bytes_read < 1.3 * size < direct.bytes_read / 3
    assert report.tasks_run == plan.task_count
    assert_same(plan.output.read(), expected)
    assert not list(Path("out.zarr").glob("**/staged"))
    assert plan.run().tasks_run == PLANS[name]("slices", "expected.zarr").run().tasks_run == 0
    Image.fromarray(255 - VALUES[3]).save("slices/03.png")
    assert plan.status().stale
    assert plan.run().bytes_read < direct.bytes_read / 3
    assert_same(plan.output.read(), directly(PLANS[name], "slices", "expected.zarr")[1])


@pytest.mark.on("local", "gcs")
def test_a_halo_takes_only_rims_of_its_neighbours_and_an_edit_stays_local(root):
    source = stored(noise((32, 32, 32)), 8)

    def build(out):
        return af.plan.median(source, out, size=3, block=8)

    first = build(root).run()
    assert first.bytes_read < 1.1 * source.size < directly(build, "expected.zarr")[0].bytes_read / 10
    source[0, 0, 0] = 255 - source[0, 0, 0].read()
    assert build(root).status().stale == 8
    assert build(root).run().tasks_run == 27 + 8
    assert_same(af.open(root).read(), ndi.median_filter(source.read(), 3))


@pytest.mark.long
def test_on_every_engine(engine):
    """Workers have the usual threshold, so this source must be over it."""
    values = np.broadcast_to(noise((1, 1024, 1024)), (4, 1024, 1024))
    plan = af.plan.map_blocks(
        np.negative, stored(values, (1, 1024, 1024)), "out.zarr", chunks=(4, 256, 256), block=(4, 256, 256)
    )
    assert plan.run(**engine).bytes_read < 1.1 * values.size
    assert_same(plan.output.read(), -values)


@pytest.mark.parametrize("fault", ["removed", "cut short", "altered"])
def test_lost_or_damaged_scratch_is_read_from_the_source(fault, monkeypatch):
    staged, damaged = StagedReads.read, []

    def damaging(self, *arguments):
        for path in [] if damaged else [path for path in Path("out.zarr").glob("**/staged/*/*") if path.is_file()]:
            data = path.read_bytes()
            path.write_bytes(data[:-999] if fault == "cut short" else data[:-40] + bytes([data[-40] ^ 1]) + data[-39:])
            damaged.append(path.unlink() if fault == "removed" else None)
        return staged(self, *arguments)

    monkeypatch.setattr(StagedReads, "read", damaging)
    PLANS["pyramid"](stored(VALUES, (1, 96, 80)), "out.zarr").run(workers=1)
    assert damaged
    assert_same(af.open("out.zarr").read(), VALUES)


@pytest.mark.parametrize("build", [af.plan.pyramid, af.plan.copy, af.plan.segment])
def test_the_advised_budget_reads_huge_slices_about_once(build):
    source = af.create("a.zarr", (256, 16384, 16384), dtype="uint8", chunks=(1, 16384, 16384), dims="zyx")
    with pytest.raises(af.PlanError, match="pass memory=") as refusal:
        build(source, "out.zarr", chunks=64)
    advised = re.search("memory='(.*?)'", str(refusal.value))[1]
    (workload,) = build(source, "out.zarr", chunks=64, memory=advised)._workloads
    assert sum(stage.cost.read for stage in staging.as_run(workload.stagings, workload.stages)) < 3.5 * source.size
    with pytest.warns(UserWarning, match=r"will read .*a.zarr [\d,]+ times over.*pass memory="):
        build(source, "out.zarr", chunks=64, memory="700MiB")
