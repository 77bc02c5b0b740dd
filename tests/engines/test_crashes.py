"""Blocks that kill their workers, workers that are slow to come back, and SIGTERM."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask
import distributed
import numpy as np
import pytest

import arrayflow as af
from arrayflow.engines import dask as dask_engine
from tests.support import assert_same, counting, python, read_by_all, stored

pytestmark = pytest.mark.long


def cluster(**options):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    return distributed.LocalCluster(**{"n_workers": 2, "threads_per_worker": 1, **loopback, **options})


@pytest.fixture(autouse=True)
def _nannies_wait():
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1d"}):
        yield


def crashing(values, times=1000, how=lambda: ctypes.string_at(0)):
    """A function that ends its process at each of those values, so many times in all."""
    folder = Path("crashes").resolve()
    folder.mkdir(exist_ok=True)

    def function(block):
        if np.isin(values, block).any() and len(list(folder.iterdir())) < times:
            (folder / str(os.getpid())).touch()
            how()
        return block + 1

    return function


def test_a_segfault_names_its_box_and_the_rest_of_the_stage_is_done():
    source = stored(counting(64), 1)
    plan = af.plan.copy(af.plan.map_blocks(crashing([10]), source, "b.zarr", block=1, version=1), "c.zarr")
    with pytest.raises(af.TaskError, match=r"1 task failed.*\n  map_blocks \[9:10\]: it killed its Dask worker"):
        plan.run("dask", workers=2)
    assert_same(read_by_all("b.zarr"), np.where(counting(64) == 10, 0, counting(64) + 1))
    (run,) = af.runs("b.zarr")
    assert (run.state, run.steps[0].done, [each.region for each in run.failures]) == ("failed", 63, [(slice(9, 10),)])
    assert af.plan.map_blocks(lambda block: block + 1, source, "b.zarr", block=1, version=1).run().tasks_run == 1


def test_only_the_guilty_are_named_among_batches_and_threads(monkeypatch):
    monkeypatch.setattr(dask_engine, "_MOST_BATCHES", 6)
    monkeypatch.setattr("arrayflow.engines.dask_crashes._BATCHES", 6)
    plan = af.plan.map_blocks(crashing([3, 20]), stored(counting(24), 1), "b.zarr", block=1, version=1)
    with (
        cluster(threads_per_worker=3, scheduler_kwargs={"allowed_failures": 0}) as workers,
        distributed.Client(workers, set_as_default=False) as client,
        pytest.raises(af.TaskError, match="2 tasks failed"),
    ):
        plan.run("dask", client=client)
    assert sorted(each.box.start for each in af.runs("b.zarr")[-1].failures) == [(2,), (19,)]
    assert np.flatnonzero(read_by_all("b.zarr") == 0).tolist() == [2, 19]


def test_a_block_that_outgrows_its_worker_is_named():
    def hoard():
        held = []
        while len(held) < 40:
            held.append(np.ones(2**23))
            time.sleep(0.02)
        time.sleep(600)

    plan = af.plan.map_blocks(crashing([2], how=hoard), stored(counting(4), 1), "b.zarr", block=1, version=1)
    with (
        cluster(n_workers=1, memory_limit="1GiB", scheduler_kwargs={"allowed_failures": 0}) as workers,
        distributed.Client(workers, set_as_default=False) as client,
        pytest.raises(af.TaskError, match=r"\[1:2\]: it killed its Dask worker"),
    ):
        plan.run("dask", client=client)
    assert read_by_all("b.zarr").tolist() == [2, 0, 4, 5]


def test_a_block_that_crashed_by_chance_is_done_and_in_place_once():
    array = stored(counting(8), 2)
    af.plan.map_blocks(crashing([5], times=3), array, array, block=2, version=1).run("dask", workers=1)
    assert len(list(Path("crashes").iterdir())) == 3
    assert_same(array.read(), counting(8) + 1)
    assert af.runs(array.url)[-1].state == "done"


# A worker imports the script that started it, so this decides how one comes back after the crash.
RESTARTING = """
import os, pathlib, time, dask, arrayflow as af
def once(block):
    if not pathlib.Path("crashed").exists():
        pathlib.Path("crashed").touch()
        os._exit(1)
    return block
if __name__ == "__main__":
    dask.config.set({{"distributed.deploy.lost-worker-timeout": "100ms"}})
    af.plan.map_blocks(once, "a.zarr", "b.zarr", version=1).run("dask", workers=1)
elif pathlib.Path("crashed").exists():
    {}
"""


def test_a_temporary_cluster_waits_for_a_worker_that_is_slow_to_come_back():
    stored(counting(4), 2, "a.zarr")
    Path("script.py").write_text(RESTARTING.format("time.sleep(2)"))
    python("script.py", timeout=200)
    assert_same(read_by_all("b.zarr"), counting(4))


def test_a_temporary_cluster_whose_workers_cannot_come_back_is_an_error():
    stored(counting(4), 2, "a.zarr")
    Path("script.py").write_text(RESTARTING.format("os._exit(1)"))
    assert "none could start again" in python("script.py", check=False, timeout=200).stderr
    (run,) = af.runs("b.zarr")
    assert (run.state, "none could start again" in run.error) == ("failed", True)


def test_a_cluster_that_has_lost_all_its_workers_is_pointed_out(monkeypatch):
    monkeypatch.setattr(dask_engine, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(dask_engine, "_WATCH_SECONDS", 0.05)
    plan = af.plan.map_blocks(crashing([1], times=1), stored(counting(2), 2), "b.zarr", version=1)
    with (
        cluster(n_workers=1) as workers,
        distributed.Client(workers, set_as_default=False) as client,
        pytest.warns(UserWarning, match="has had no worker"),
    ):
        plan.run("dask", client=client)


HANGING = """
import os, sys, time, arrayflow as af
def slow(block):
    if 5 in block and "HANG" in os.environ:
        open("hanging", "w").close()
        time.sleep(3600)
    return block
if __name__ == "__main__":
    plan = af.plan.map_blocks(slow, "a.zarr", "b.zarr", version=1)
    print(plan.run(sys.argv[1], workers=1).tasks_run)
"""


@pytest.mark.parametrize("name", ["local", "dask", "beam"])
def test_sigterm_stops_a_run_and_says_how_to_resume(name):
    stored(counting(8), 2, "a.zarr")
    Path("script.py").write_text(HANGING)
    command, hanging = [sys.executable, "script.py", name], {**os.environ, "HANG": "1"}
    with subprocess.Popen(command, env=hanging, stderr=subprocess.PIPE, text=True) as process:
        while not Path("hanging").exists() and process.poll() is None:
            time.sleep(0.05)
        process.terminate()
        message = process.communicate(timeout=120)[1]  # This also waits for the workers, which share the pipe.
    assert (process.returncode, "Traceback" in message) == (143, False), message
    assert "stopped by SIGTERM; finished work is kept, so run it again to resume" in message
    assert [run.state for run in af.runs("b.zarr")] == ["stopped"]
    written = len(list(Path("b.zarr").glob("c/*")))
    assert int(python("script.py", "local").stdout) == 4 - written
    assert_same(read_by_all("b.zarr"), counting(8))


def test_a_programs_own_handler_of_sigterm_stays():
    seen, plan = [], af.plan.map_blocks(lambda x: seen.append(signal.getsignal(15)) or x, counting(2), "b", version=1)
    before = signal.signal(signal.SIGTERM, print)
    try:
        plan.run()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [print]
    af.plan.copy(counting(2), "c.zarr").run()
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_child_that_the_function_forks_still_dies_of_sigterm():
    script = """
import multiprocessing, time, arrayflow as af, numpy as np
def wait(ready):
    ready.set(); time.sleep(600)
def forking(block):
    context = multiprocessing.get_context("fork")
    (child := context.Process(target=wait, args=(ready := context.Event(),))).start()
    ready.wait(); child.terminate(); child.join()
    return block * child.exitcode
af.plan.map_blocks(forking, np.ones(1, int), "b.zarr", version=1).run()
"""
    python("-c", script)
    assert read_by_all("b.zarr").tolist() == [-signal.SIGTERM]
