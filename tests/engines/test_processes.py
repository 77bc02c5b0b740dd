"""The local engine's worker processes."""

import logging
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import arrayflow as af
from arrayflow.engines import local
from tests.support import counting, stored

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def _two_processes(monkeypatch):
    monkeypatch.setenv(local.SETTING, "1")
    monkeypatch.setattr(local, "cores", lambda: 2)


def process_id(block):
    return np.full(block.shape, os.getpid(), block.dtype)


def ran_in(function, source=None, target="out.zarr", **options):
    plan = af.plan.map_blocks(function, stored(counting(8), 1) if source is None else source, target, **options)
    plan.run(progress=False)
    return set(plan.output.read().tolist())


@pytest.mark.on("local", "gcs")
def test_tasks_run_in_other_processes_which_then_end(root):
    found = ran_in(process_id, target=root)
    assert os.getpid() not in found
    assert not any(map(psutil.pid_exists, found))


def test_a_long_phase_on_a_large_machine_moves_there_by_itself(monkeypatch):
    monkeypatch.delenv(local.SETTING)
    monkeypatch.setattr(local, "_FEW_CORES", 1)
    parent = os.getpid()

    def slow_at_home(block):
        time.sleep(0.5 * (os.getpid() == parent))
        return process_id(block)

    assert {parent} < ran_in(slow_at_home, stored(counting(256), 1), block=1)


def test_a_small_machine_stays_on_threads(monkeypatch):
    monkeypatch.delenv(local.SETTING)
    monkeypatch.setattr(local, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(local.Processes, "start", lambda _: pytest.fail("processes were started"))
    assert ran_in(lambda block: time.sleep(0.05) or process_id(block), stored(counting(16), 1)) == {os.getpid()}


class Model:
    def __init__(self):
        self.seen = []

    def __call__(self, block):
        self.seen.append(1)
        return process_id(block)


def test_whatever_could_tell_stays_in_this_process():
    calls, total, count, here = [], np.zeros(1), 0, {os.getpid()}

    def counted(block):
        nonlocal count
        count += 1
        return process_id(block)

    def summed(block):
        np.add(total, 1, out=total)
        return process_id(block)

    def in_place(block):
        own = total
        own += 1
        return process_id(block)

    for number, function in enumerate([lambda b: calls.append(1) or process_id(b), counted, summed, Model()]):
        assert ran_in(function, target=f"{number}.zarr") == here
    with pytest.warns(UserWarning, match="changed during the run"):
        assert ran_in(in_place) == here
    assert ran_in(lambda b, log: log.append(1) or process_id(b), target="kwargs.zarr", kwargs={"log": calls}) == here
    add, table = calls.append, {"add": calls.append}
    assert ran_in(lambda b: add(1) or process_id(b), target="bound.zarr") == here
    assert ran_in(lambda b: table["add"](1) or process_id(b), target="held.zarr") == here
    assert ran_in(lambda b: logging.info("a block") or process_id(b), target="logged.zarr") == here
    assert ran_in(lambda b: process_id(b) + int(np.random.rand()), target="seeded.zarr") == here  # noqa: NPY002
    assert ran_in(lambda b: process_id(b) + 0 * pd.get_option("display.precision"), target="pandas.zarr") == here
    assert ran_in(lambda b, state: process_id(b), target="setup.zarr", setup=dict) == here
    assert ran_in(process_id, target="memory://processes/out.zarr", overwrite=True) == here


def test_a_read_of_an_expression_stays_in_this_process(monkeypatch):
    monkeypatch.setattr(local.Processes, "start", lambda _: pytest.fail("processes were started"))
    values = af.lazy(stored(counting(64, 64), 4))
    assert (values - values.max()).read().tolist() == (counting(64, 64) - 64 * 64).tolist()


def test_a_setting_of_a_package_keeps_the_run_here(monkeypatch):
    monkeypatch.setattr(np, "euler_gamma", 1.0)
    assert ran_in(lambda block: process_id(block) * int(np.euler_gamma)) == {os.getpid()}


def test_a_patched_package_keeps_the_run_here(monkeypatch):
    monkeypatch.setattr(np, "fliplr", process_id)
    assert ran_in(lambda block: np.fliplr(block)) == {os.getpid()}


def test_a_warning_that_is_made_an_error_stops_the_write():
    with warnings.catch_warnings(action="error"), pytest.raises(af.TaskError, match="RuntimeWarning"):
        ran_in(lambda block: block / 0, dtype="float64")
    assert not af.open("out.zarr").read().any()


def test_failures_and_warnings_come_back():
    def troubled(block):
        if block[0] == 3:
            raise ValueError("no three")
        warnings.warn("from a worker", RuntimeWarning, stacklevel=1)
        return block

    with (
        pytest.warns(RuntimeWarning, match="from a worker"),
        pytest.raises(af.TaskError, match=r"1 task.*\n.*no three"),
    ):
        ran_in(troubled)


def test_a_worker_that_dies_is_an_error_and_the_next_run_goes_on():
    def deadly(block):
        if block[0] == 6 and not os.path.exists("spared"):
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    plan = af.plan.map_blocks(deadly, stored(counting(8), 1), "out.zarr")
    with pytest.raises(af.TaskError, match="a worker process died"):
        plan.run()
    Path("spared").touch()
    assert plan.run().tasks_run < 8
    assert plan.output.read().tolist() == counting(8).tolist()


SCRIPT = """
import os, signal, time, numpy as np, arrayflow as af
signal.signal(signal.SIGINT, signal.default_int_handler)
from arrayflow.engines import local
local.cores = lambda: 2
def waiting(block):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(100)
af.plan.map_blocks(waiting, np.arange(4), "out.zarr", chunks=1).run()
"""


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_script_with_no_main_guard_takes_its_workers_with_it(sign):
    Path("script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as script:
        workers = [psutil.Process(int(script.stdout.readline())) for _ in range(2)]
        script.send_signal(sign)
    assert script.pid not in {each.pid for each in workers}
    _, left = psutil.wait_procs(workers, 20)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)


def test_a_run_that_cannot_start_its_processes_logs_why(monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError("no semaphores")

    monkeypatch.setattr("loky.ProcessPoolExecutor", refuse)
    assert ran_in(process_id, stored(counting(16), 1)) == {os.getpid()}
    assert "stays on threads" in caplog.text
    assert "no semaphores" in caplog.text
