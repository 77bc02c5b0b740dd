import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import apache_beam as beam
import dask
import numpy as np
import pytest
import scipy.ndimage as ndi
from apache_beam.metrics import MetricsFilter
from apache_beam.testing.util import assert_that, equal_to

import arrayflow as af
from tests.support import assert_same, counting, downsampled, noise, python, read_by_all, stored


@pytest.mark.parametrize(
    "engine",
    ["local", *(pytest.param(n, marks=pytest.mark.long) for n in ("dask", "beam", "beam-processes"))],
    indirect=True,
)
def test_every_engine_gives_the_same_arrays_and_any_other_resumes(engine):
    values, size = noise((20, 24, 28)), 3
    cubes = af.plan.copy(stored(values, (1, 24, 28)), "cubes.zarr", chunks=(20, 4, 4), memory=3000)
    smooth = af.plan.map_blocks(lambda x: ndi.uniform_filter(x, size), cubes, "smooth.zarr", halo=1, chunks=4, shards=8)
    plan = af.plan.together(
        af.plan.pyramid(smooth, "p.zarr", levels=3), af.plan.segment(smooth, "labels.zarr", threshold=140)
    )
    report = plan.run(**engine)
    expected = ndi.uniform_filter(values, size)
    labels, count = ndi.label(expected >= 140)
    assert (report.tasks_run, report.tasks_skipped, report.result) == (plan.task_count, 0, {"objects": count})
    assert_same(read_by_all("labels.zarr"), labels.astype("uint32"))
    for level in range(3):
        assert_same(read_by_all(f"p.zarr/{level}"), expected)
        expected = downsampled(expected, (2, 2, 2), "mean")[0]
    assert plan.run().tasks_run == 0


def test_failures_keep_their_cause_and_finished_work(engine):
    class LabError(Exception):
        pass

    def fussy(block, flag=Path("fixed").resolve()):  # noqa: B008
        if 5 in block and not flag.exists():
            raise LabError("five")
        return block

    plan = af.plan.copy(af.plan.map_blocks(fussy, stored(counting(8), 2), "b.zarr"), "c.zarr")
    with pytest.raises(af.TaskError, match=r"\[4:6\]: LabError: five") as failure:
        plan.run(**engine)
    assert isinstance(failure.value.__cause__, LabError)
    assert not Path("c.zarr").exists()
    assert plan.status(**engine) == af.Status(done=3, stale=0, missing=5)
    Path("fixed").touch()
    assert plan.run(**engine).tasks_skipped == 3
    assert_same(read_by_all("c.zarr"), counting(8))


@pytest.mark.parametrize("engine", ["dask", "beam-processes"], indirect=True)
@pytest.mark.long
def test_two_processes_share_the_tasks_and_each_sets_up_once(engine, tmp_path):
    def load():
        with open(tmp_path / "loads", "a") as log:
            log.write(f"{os.getpid()} ")
        return os.getpid()

    def stamp(block, state):
        while len((tmp_path / "loads").read_text().split()) < 2:  # Neither can do it all before the other starts.
            time.sleep(0.01)
        return np.full_like(block, state)

    resources = {"GPU": 1, "min_ram": "1GB"}
    af.plan.map_blocks(stamp, stored(counting(16), 1), "b.zarr", setup=load, resources=resources).run(**engine)
    workers = sorted(map(int, Path("loads").read_text().split()))
    assert workers == sorted(set(read_by_all("b.zarr").tolist()) - {os.getpid()})
    assert len(workers) == 2


def test_a_function_that_cannot_travel_is_refused_before_anything_runs(dask_client):
    lock = threading.Lock()
    plan = af.plan.map_blocks(lambda x: x * bool(lock), stored(counting(4)), "b.zarr")
    for engine in ({"engine": "dask", "client": dask_client}, {"engine": "beam"}):
        with pytest.raises(af.PlanError, match="setup="):
            plan.run(**engine)
    assert not Path("b.zarr").exists()


@pytest.mark.long
def test_functions_from_a_script_work_on_every_engine(dask_client):
    Path("script.py").write_text(
        """
import sys, numpy as np, arrayflow as af
GAIN = 3
def helper(x): return x * GAIN
if __name__ == "__main__":
    engines = [{}, {"engine": "dask", "client": sys.argv[1]}, {"engine": "dask"}, {"engine": "beam", "workers": 2}]
    for n, engine in enumerate(engines):
        af.plan.map_blocks(lambda x: helper(x) + 1, np.arange(6), f"{n}.zarr", chunks=2).run(**engine)
"""
    )
    python("script.py", dask_client.scheduler.address)
    assert [read_by_all(f"{n}.zarr").tolist() for n in range(4)] == [[1, 4, 7, 10, 13, 16]] * 4


def test_one_source_to_two_targets_in_one_compute(dask_client):
    """Case 7."""
    source = stored(counting(6), 2)
    delayed = [af.plan.copy(source, url).to_dask() for url in ("b.zarr", "c.zarr")]
    assert not Path("b.zarr").exists()
    assert [report.tasks_run for report in dask.compute(*delayed, scheduler=dask_client)] == [3, 3]
    assert read_by_all("b.zarr").tolist() == read_by_all("c.zarr").tolist() == [1, 2, 3, 4, 5, 6]


def test_a_delayed_raises_the_cause_through_the_cluster(dask_client):
    delayed = af.plan.map_blocks(lambda x: {}["key"], stored(counting(2)), "b.zarr").to_dask()
    with pytest.raises(af.TaskError) as failure:
        delayed.compute(scheduler=dask_client)
    assert isinstance(failure.value.__cause__, KeyError)


def test_resources_reach_dask_and_beam():
    plan = af.plan.map_blocks(abs, stored(counting(4), 2), "b.zarr", resources={"GPU": 1, "min_ram": "4GB"})
    layers = plan.to_dask().dask.layers.values()
    assert [(len(layer), layer.annotations) for layer in layers if layer.annotations] == [
        (2, {"resources": {"GPU": 1}})
    ]
    pipeline = beam.Pipeline("FnApiRunner")
    _ = pipeline | plan.to_beam()
    hints = [dict(env.resource_hints) for env in pipeline.to_runner_api().components.environments.values()]
    assert {"beam:resources:min_ram_bytes:v1": b"4000000000"} in hints


def test_graphs_stay_small_for_billions_of_chunks():
    def plan(shape):
        return af.plan.copy(af.create(f"{shape[0]}.zarr", shape, dtype="uint8", chunks=(16, 128, 128)), "b.zarr")

    def beam_size(plan):
        pipeline = beam.Pipeline("FnApiRunner")
        _ = pipeline | plan.to_beam()
        return pipeline.to_runner_api().ByteSize()

    small, huge = plan((64, 512, 512)), plan((5_000, 350_000, 500_000))
    assert huge.task_count > 10**7
    assert len(huge.to_dask().dask) < 100_000
    assert beam_size(huge) < 1.1 * beam_size(small)
    assert len(pickle.dumps(huge)) < 10_000


def test_two_transforms_in_one_pipeline_yield_reports_and_count():
    source = stored(counting(6), 2)
    af.plan.copy(source, "c.zarr", region=np.s_[:2]).run()
    pipeline = beam.Pipeline("FnApiRunner")
    reports = [pipeline | af.plan.copy(source, url).to_beam() for url in ("b.zarr", "c.zarr")]
    assert_that(reports | beam.Flatten() | beam.Map(lambda report: report.tasks_run), equal_to([3, 2]))
    counters = pipeline.run().metrics().query(MetricsFilter().with_namespace("arrayflow"))["counters"]
    totals = [
        sum(c.result for c in counters if c.key.metric.name == name)
        for name in ("tasks_run", "tasks_skipped", "objects_written")
    ]
    assert totals == [5, 1, 5]


def test_failed_tasks_fail_the_beam_pipeline():
    pipeline = beam.Pipeline("FnApiRunner")
    _ = pipeline | af.plan.map_blocks(lambda x: 1 / 0, stored(counting(2)), "b.zarr").to_beam()
    with pytest.raises(Exception, match="ZeroDivisionError"):
        pipeline.run().wait_until_finish()


def test_a_function_that_always_fails_is_given_up_on():
    plan = af.plan.map_blocks(
        lambda x: 1 / 0, af.create("a.zarr", 10**6, dtype="uint8", chunks=1000), "b.zarr", block=1
    )
    with pytest.raises(af.TaskError, match="50 tasks failed"):
        plan.run(workers=1)


@pytest.mark.long
def test_ctrl_c_stops_a_run_whose_function_hangs_and_the_next_run_resumes():
    stored(counting(8), 2, "a.zarr")
    Path("lab.py").write_text(
        "import os, time\n"
        "def slow(x):\n"
        "    if 5 in x and 'HANG' in os.environ:\n"
        "        print(flush=True); time.sleep(3600)\n"
        "    return x\n"
    )
    Path("job.yaml").write_text("steps: {a: {op: map_blocks, function: 'lab:slow', source: a.zarr, target: b.zarr}}")
    command = ["-m", "arrayflow", "run", "job.yaml", "--workers=1"]
    with subprocess.Popen(
        [sys.executable, *command],
        env={**os.environ, "HANG": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell ignores it.
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        message = process.communicate(timeout=120)[1]
    assert (process.returncode, message.count("\n")) == (130, 1)
    assert "2 tasks run and 2 skipped" in python(*command).stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "dsk"}, "did you mean 'dask'"),
        ({"workers": 0}, "at least 1"),
        ({"retries": -1}, "at least 0"),
        ({"check": "none"}, "check="),
        ({"options": []}, "engine='beam'"),
        ({"engine": "beam", "options": ["--runner=DaskRunner"]}, "drops branches"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(af.ConfigError, match=message):
        af.plan.copy(counting(2), "b.zarr").run(**options)


@pytest.mark.parametrize(("module", "extra"), [("distributed", "dask"), ("apache_beam", "beam")])
def test_a_missing_extra_is_named(monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(af.ConfigError, match=rf"arrayflow\[{extra}\]"):
        af.plan.copy(counting(2), "b.zarr").run(extra)
