import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi
import zarr

import arrayflow as af
from arrayflow.stores import open_store
from tests.support import (
    assert_same,
    counting,
    downsampled,
    files,
    noise,
    python,
    read_by_all,
    repairs,
    stored,
    tensorstore_open,
)


def test_only_what_is_downstream_of_an_edit_runs():
    source = stored(counting(16), 2, "a.zarr")
    clipped = af.plan.map_blocks(lambda x: np.minimum(x, 10), source, "b.zarr")
    plan = af.plan.map_blocks(lambda x: ndi.maximum_filter(x, 3), clipped, "c.zarr", halo=1, block=2)
    assert plan.run().tasks_run == 16
    zarr.open_array("a.zarr")[4] = 0
    assert plan.status() == af.Status(done=15, stale=1, missing=0)
    assert plan.run().tasks_run == 1 + 3
    zarr.open_array("a.zarr")[15] = 99  # Clipped away, so the bytes of the first output stay as they are.
    report = plan.run()
    assert (report.tasks_run, report.objects_written) == (1, 0)
    assert_same(read_by_all("c.zarr"), ndi.maximum_filter(np.minimum(source.read(), 10), 3))


@pytest.mark.long
@pytest.mark.parametrize(("shape", "levels"), [((512, 512, 512), 4), ((8192, 16384), None)])
def test_after_an_edit_of_one_chunk_in_4096_a_pyramid_reads_little(shape, levels):
    def bytes_read_by(work):
        """All that this process reads, so receipts too."""
        before = int(Path("/proc/self/io").read_text().split()[1])
        work()
        return int(Path("/proc/self/io").read_text().split()[1]) - before

    af.plan.pyramid(noise((4, 4)), "warm.zarr", levels=2).run()
    values = noise(shape)
    stored(values, [n // round(4096 ** (1 / len(shape))) for n in shape], "a.zarr")
    plan = af.plan.pyramid("a.zarr", "b.zarr", levels=levels, durable=False)
    first = bytes_read_by(plan.run)
    edit = (slice(40, 48),) * len(shape)
    values[edit] = 255 - values[edit]
    tensorstore_open("a.zarr")[edit] = values[edit]
    assert bytes_read_by(plan.run) < 0.05 * first
    assert_same(af.open("b.zarr")[edit].read(), values[edit])
    for _ in range(3):
        values = downsampled(values, (2,) * len(shape), "mean")[0]
    assert_same(af.open("b.zarr", level=3).read(), values)


def test_lost_metadata_is_named_and_written_again():
    source = stored(counting(4), 2)
    af.plan.copy(source, "b.zarr").run()
    os.unlink("b.zarr/zarr.json")
    with pytest.raises(af.PlanError, match="no metadata"):
        af.plan.copy(source, "b.zarr", chunks=3)
    plan = af.plan.copy(source, "b.zarr")
    assert plan.verify().problems == [f"missing: {os.getcwd()}/b.zarr/zarr.json"]
    assert plan.run().tasks_run == 0
    assert_same(read_by_all("b.zarr"), counting(4))


@pytest.mark.on("gcs", "minio")
def test_a_rerun_with_no_change_moves_no_chunk_and_an_edit_moves_few(place):
    source = stored(noise((16, 16)), 4, f"{place.url}/a")
    smooth = af.plan.map_blocks(np.invert, source, f"{place.url}/b", block=8)
    labels = af.plan.segment(smooth, f"{place.url}/labels", threshold=200, ids="stable", block=8)
    plan = af.plan.together(labels, af.plan.pyramid(smooth, f"{place.url}/image", levels=2))
    plan.run()
    place.server.reset()
    assert (plan.status().done, plan.run().tasks_run) == (plan.task_count, 0)
    assert place.server.requests("read", "/c/") == []
    written = [request.name for request in place.server.requests("write|delete") if "/runs/" not in request.name]
    assert {name.rpartition("/")[2] for name in written} == {"claims.json"}
    source[1, 1] = 0
    place.server.reset()
    assert 0 < plan.run().tasks_run < plan.task_count / 2
    read = {request.name.partition("/")[2] for request in place.server.requests("read", "/c/")}
    assert max(int(index) for name in read for index in name.split("/")[-2:]) == 1  # All in the first block.
    assert plan.verify().ok


@repairs
@pytest.mark.on("gcs", "moto")
def test_verify_finds_damage_in_a_bucket(place):
    plan = af.plan.copy(stored(counting(6), 2), place.url, compression=None, block=6)
    plan.run()
    store = open_store(place.url)
    store.clear("c/0")
    store.put("c/2", bytes(8), expect=store.head("c/2").version)
    assert plan.verify().problems == [f"altered: {place.url}/c/2", f"missing: {place.url}/c/0"]
    assert (plan.run().objects_written, plan.verify().ok) == (2, True)


def test_a_disk_that_fills_leaves_whole_objects_and_the_next_run_does_the_rest():
    values = np.stack([np.ones(9000, "uint8"), noise(9000)])
    stored(values, (1, 9000), "a.zarr")
    # The kernel takes the first 4,096 bytes of a file and then refuses.
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    run = f"import arrayflow as af; plan = af.plan.copy('a.zarr', 'b.zarr'); {limit}; plan.run()"
    assert "1 task failed" in python("-B", "-c", run, check=False).stderr
    assert [name for name in files("b.zarr") if "/c/" in name] == ["b.zarr/c/0/0"]
    assert af.plan.copy("a.zarr", "b.zarr").run().tasks_run == 1
    assert_same(read_by_all("b.zarr"), values)


@pytest.mark.parametrize(("error", "calls"), [(ConnectionError, 3), (ValueError, 2), (PermissionError, 1)])
def test_how_often_a_task_is_tried_depends_on_its_error(brief_retries, error, calls):
    made = []

    def fail(block):
        made.append(1)
        raise error

    with pytest.raises(af.TaskError):
        af.plan.map_blocks(fail, counting(2), "b.zarr", block=2).run(retries=1)
    assert len(made) == calls


@repairs
def test_other_parameters_or_another_source_run_again():
    a, b = stored(counting(4), 2), stored(-counting(4), 2)
    for source, kwargs in [(a, {"k": 1}), (a, {"k": 2}), (b, {"k": 2}), (b[::-1], {"k": 2}), (a, {"k": 1})]:
        target = af.open("t.zarr", "r+") if os.path.exists("t.zarr") else stored(counting(4) * 0, 2, "t.zarr")
        assert af.plan.map_blocks(lambda x, k: x * k, source, target, kwargs=kwargs).run().tasks_run == 2
        assert_same(target.read(), source.read() * kwargs["k"])


def test_receipts_describe_the_function_as_it_was_when_it_ran():
    source, calls = stored(counting(4), 2), []

    def scale(block):
        calls.append(1)
        return block * gain

    gain = 1
    plan = af.plan.map_blocks(scale, source, "b.zarr")
    gain = 10
    assert (plan.run().tasks_run, plan.run().tasks_run) == (2, 0)
    gain = 1
    calls.clear()
    assert af.plan.map_blocks(scale, source, "b.zarr").status().stale == 2
    assert plan.run().tasks_run == 2
    assert_same(read_by_all("b.zarr"), counting(4))


def test_version_stands_in_for_the_function():
    source = stored(counting(4))
    assert af.plan.map_blocks(lambda x: x + 1, source, "b.zarr", version=1).run().tasks_run == 1
    assert af.plan.map_blocks(lambda x: 1 + x, source, "b.zarr", version=1).run().tasks_run == 0
    assert af.plan.map_blocks(lambda x: 1 + x, source, "b.zarr", version=2).run().tasks_run == 1


@pytest.mark.long
@pytest.mark.parametrize("operation", ["halo", "pyramid", "segment"])
def test_a_target_grows_with_its_source_and_keeps_its_blocks(operation):
    values = noise((200, 16))
    build = {
        "halo": lambda url: af.plan.map_blocks(ndi.median_filter, "a.zarr", url, halo=1, kwargs={"size": 3}),
        "pyramid": lambda url: af.plan.pyramid("a.zarr", url, levels=3),
        "segment": lambda url: af.plan.segment("a.zarr", url, threshold=128, ids="stable"),
    }[operation]
    stored(values[:127], 4, "a.zarr")
    build("grown.zarr").run()
    zarr.open_array("a.zarr").append(values[127:])
    report = build("grown.zarr").run()
    assert report.tasks_skipped > report.tasks_run
    build("new.zarr").run()
    level = "/2" if operation == "pyramid" else ""
    assert_same(read_by_all(f"grown.zarr{level}"), read_by_all(f"new.zarr{level}"))


@repairs
def test_verify_names_each_object_and_the_next_run_repairs_just_those():
    source = stored(counting(12), 2, compression=None)
    plan = af.plan.copy(source, "b.zarr")
    plan.run()
    assert plan.verify().ok
    os.unlink("b.zarr/c/0")
    zarr.open_array("b.zarr")[2] = 0
    rotten, status = Path("b.zarr/c/2"), os.stat("b.zarr/c/2")
    rotten.write_bytes(bytes(8))
    os.utime(rotten, ns=(status.st_atime_ns, status.st_mtime_ns))
    source[6] = 0
    verdicts = [(line.split(":")[0], line[-3:]) for line in plan.verify().problems]
    assert verdicts == [("altered", "c/1"), ("altered", "c/2"), ("missing", "c/0"), ("stale", "c/3")]
    assert plan.run().objects_written == 4
    assert plan.verify().ok
    assert_same(read_by_all("b.zarr"), source.read())


def test_trusting_receipts_looks_at_no_object_but_knows_of_other_plans():
    source = stored(counting(4), 2)
    plan = af.plan.copy(source, "b.zarr")
    plan.run()
    source[0] = 9
    assert plan.run(check="receipts").tasks_run == 0
    af.plan.map_blocks(np.negative, source, "b.zarr", block=4).run()
    assert plan.run(check="receipts").tasks_run == 2


@pytest.mark.parametrize("content", ["", "{", "[]", '{"version": 1}', '{"version": 2}'])
def test_a_torn_or_foreign_receipt_vouches_for_nothing(content):
    plan = af.plan.copy(stored(counting(4), 2), "b.zarr")
    plan.run()
    receipt = next(Path("b.zarr/_arrayflow/receipts").rglob("*.json"))
    assert json.loads(receipt.read_text())["version"] == 1
    receipt.write_text(content)
    assert plan.run().tasks_run == 1


def test_deleting_the_output_deletes_its_receipts():
    plan = af.plan.copy(stored(counting(4) * 0, 2), "b.zarr")
    plan.run()
    shutil.rmtree("b.zarr")
    assert plan.run().tasks_run == 2


def paused(fn):
    """A function that waits in its first call, and the events that say it has arrived and let it go on."""
    arrived, go = threading.Event(), threading.Event()

    def wait_once(block):
        if not arrived.is_set():
            arrived.set()
            assert go.wait(60)
        return fn(block)

    return wait_once, arrived, go


@pytest.mark.parametrize("newer", [{}, {"overwrite": True, "dtype": "int64"}])
def test_a_straggler_from_an_older_run_stops(newer):
    source = stored(counting(4))
    slow, arrived, go = paused(np.negative)
    with ThreadPoolExecutor() as pool:
        straggler = pool.submit(af.plan.map_blocks(slow, source, "b.zarr").run)
        assert arrived.wait(60)
        # All fill, so the newer run leaves no object for the straggler to conflict with.
        af.plan.map_blocks(np.zeros_like, source, "b.zarr", **newer).run()
        go.set()
        with pytest.raises(af.TaskError, match="newer run"):
            straggler.result()
    assert not read_by_all("b.zarr").any()


def test_a_slow_twin_does_not_put_back_what_it_read_before_an_edit():
    source = stored(counting(4))
    slow, arrived, go = paused(np.negative)
    plan = af.plan.map_blocks(slow, source, "b.zarr")
    with ThreadPoolExecutor() as pool:
        twin = pool.submit(plan.run)
        assert arrived.wait(60)
        source[0] = 50
        plan.run()
        go.set()
        assert twin.result().conflicts == 1
    assert read_by_all("b.zarr").tolist() == [-50, -2, -3, -4]


@pytest.mark.parametrize("operation", ["segment", "pyramid", "rechunk", "in place"])
@pytest.mark.parametrize("format", ["zarr2", pytest.param("zarr3", marks=pytest.mark.long)])
def test_twins_that_run_at_once_all_succeed(root, operation, format):
    values = noise((24, 24)) // 2
    source = stored(values, (1, 24), f"{root}/a", dims="yx", format=format)
    plan, expected = {
        "segment": lambda: (af.plan.segment(source, f"{root}/b", threshold=64), ndi.label(values >= 64)[0]),
        "pyramid": lambda: (af.plan.pyramid(source, f"{root}/b", levels=3), values),
        "rechunk": lambda: (af.plan.copy(source, f"{root}/b", chunks=(24, 1), memory=1500), values),
        "in place": lambda: (af.plan.map_blocks(lambda x: x + 1, source, source), values + 1),
    }[operation]()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: plan.run(), range(3)))
    np.testing.assert_array_equal(plan.output.read(), expected)
    assert plan.verify().ok
