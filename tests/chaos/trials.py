"""Each trial takes one pipeline from a fresh folder through faults to its end. Only faults that struck are counted."""

import ctypes
import errno
import itertools
import multiprocessing
import os
import signal
from collections import Counter
from contextlib import contextmanager, suppress
from unittest import mock

import distributed
import numpy as np
import pytest

import arrayflow as af
from arrayflow.runtime import run_schedule
from arrayflow.runtime.schedule import Phase, title
from tests.chaos import pipelines, victim

KILL, WORKER, BUNDLE = "kill -9", "Dask worker killed", "Beam bundle failed"
CRASH, REVOKED = "block that crashes its worker", "access tokens revoked"
REQUEST_FAULTS = (401, 429, 503, "slow", "cut", "drop", "reset", "flip")
REQUESTS_A_TASK = 16  # about; on disk a task makes twice as many calls

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload([victim.__name__])


@contextmanager
def failing_requests(server, rng, counts):
    """Meanwhile one request in 25 fails. On GCS, one in 500 has all access tokens revoked."""

    def revoke(do):
        server.backend.tokens.valid.clear()
        return do()

    def choose(request):
        draw = rng.random()
        if draw < 0.002 and getattr(server.backend, "tokens", None):
            return revoke
        return rng.choice(REQUEST_FAULTS) if draw < 0.04 else None

    if server:
        server.reset()
        server.choose = choose
    yield
    if server:
        counts.update(f"request: {fault}" for fault in server.faults if fault in REQUEST_FAULTS)
        counts.update(REVOKED for fault in server.faults if fault is revoke)
        server.settle()
        server.reset()


@contextmanager
def trial(pipeline, server, rng, counts):
    """Afterwards the arrays must be those of a run with no fault."""
    pipeline.start(pipelines.values())
    with failing_requests(server, rng, counts):
        yield
    for found, expected in zip(pipeline.results(), victim.FAULT_FREE[pipeline.name], strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    plan = pipeline.plan()
    assert plan.verify().problems == []
    assert plan.run().tasks_run == 0
    counts["trials"] += 1


def with_kills(pipeline, server, rng, counts):
    """Runs are killed one after another, some with a twin. The first ones read a source that is then edited."""
    edited = pipeline.name != "in-place" and rng.randrange(3)
    if edited:
        pipeline.array("source")[2:6, 5:12, 3:11] = 255
    length = REQUESTS_A_TASK * pipeline.plan().task_count * (1 if server else 2)
    for round in range(5):
        twins = 1 + (rng.random() < 0.3)
        _run(pipeline, server, rng, counts, [rng.randint(1, length * (round + 2) // 8) for _ in range(twins)])
        if round + 1 == edited:
            pipeline.array("source")[...] = pipelines.values()
    _run(pipeline, server, rng, counts, [None])


def _run(pipeline, server, rng, counts, kill_points):
    errors = forks.RawArray("i", len(victim.DISK_ERRORS))
    runs = [
        forks.Process(target=victim.run, args=(pipeline, rng.random(), point, 0.01 if point else 0, errors))
        for point in kill_points
    ]
    for run in runs:
        run.start()
    deaths = {point: killing(run.kill, rng) for run, point in zip(runs, kill_points, strict=True)}
    with at_requests(server, deaths):
        for run in runs:
            run.join()
    assert {run.exitcode for run in runs} <= {0, -signal.SIGKILL}, "a run failed for a cause that was not injected"
    counts[KILL] += sum(run.exitcode == -signal.SIGKILL for run in runs)
    counts.update(
        Counter({f"disk: {errno.errorcode[code]}": n for code, n in zip(victim.DISK_ERRORS, errors, strict=True)})
    )


def on_dask(pipeline, server, rng, counts, client, kills):
    """One run, which has to survive the deaths of its workers."""
    client.wait_for_workers(2, timeout=120)

    def kill():
        pids = [nanny.pid for nanny in client.cluster.workers.values() if nanny.pid not in (None, *dead)]
        with suppress(ProcessLookupError):
            if pids:
                dead.append(rng.choice(pids))
                os.kill(dead[-1], signal.SIGKILL)
                counts[WORKER] += 1

    dead, plan = [], pipeline.plan()
    length = REQUESTS_A_TASK * plan.task_count
    with at_requests(server, {point: killing(kill, rng) for point in rng.sample(range(10, length), kills)}):
        plan.run("dask", client=client)


class Crashing(distributed.WorkerPlugin):
    """Has one task end every worker that runs it with a segfault, either before its work or after."""

    name = "crashing"

    def __init__(self, place, is_late):
        self.place, self.is_late = place, is_late

    def setup(self, worker):
        run_tasks = self.run_tasks = run_schedule.run_tasks

        def crashing(assignments, *arguments):
            workload, stage, task, _ = assignments[0]
            if (title(workload, stage), task.box) != self.place:
                return run_tasks(assignments, *arguments)
            if self.is_late:
                run_tasks(assignments, *arguments)
            return ctypes.string_at(0)

        run_schedule.run_tasks = crashing

    def teardown(self, worker):
        run_schedule.run_tasks = self.run_tasks


def with_a_crashing_block(pipeline, server, rng, counts, client):
    """The first run must name that block alone, and do the rest of its stage. The second has no crash."""
    client.wait_for_workers(2, timeout=120)
    plan = pipeline.plan()
    workload, stage = rng.choice([(each, stage) for each in plan._workloads for stage in each.stages])
    place = title(workload, stage), stage.task(rng.randrange(stage.count)).box
    client.register_plugin(Crashing(place, rng.random() < 0.5))
    with mock.patch.object(client.cluster.scheduler, "allowed_failures", 1), pytest.raises(af.TaskError):
        plan.run("dask", client=client)
    counts[CRASH] += 1
    run = plan.runs()[-1]
    assert (run.state, [(each.stage, each.box) for each in run.failures]) == ("failed", [place]), run
    client.wait_for_workers(2, timeout=120)
    client.unregister_worker_plugin(Crashing.name)
    plan.run("dask", client=client)


class BundleError(Exception):
    pass


def on_beam(pipeline, server, rng, counts, failures):
    """Bundles fail once some of their work is stored. FnApiRunner retries none, so the pipeline starts again.

    In the last run, the runner does every bundle twice.
    """
    run, plan = Phase.run, pipeline.plan()
    for _ in range(failures):
        calls, fatal = itertools.count(), rng.randrange(plan.task_count)

        def failing(phase, *arguments, calls=calls, fatal=fatal):
            tally = run(phase, *arguments)
            if next(calls) == fatal:
                counts[BUNDLE] += 1
                raise BundleError
            return tally

        with mock.patch.object(Phase, "run", failing):
            try:
                plan.run("beam")
            except Exception as error:
                if BundleError.__name__ not in repr(error):
                    raise
    plan.run("beam", options=["--runner=FnApiRunner", "--direct_runner_bundle_repeat=1"])


def killing(kill, rng):
    """A fault that kills either before the request is done or before it is answered."""
    lands = rng.random() < 0.6

    def fault(do):
        if lands:
            do()
        kill()

    return fault


@contextmanager
def at_requests(server, faults):
    """Give those faults to the requests with their numbers, counted from now."""
    if server is None:
        yield
        return
    usual, numbers = server.choose, itertools.count(1)
    with mock.patch.object(server, "choose", lambda request: faults.get(next(numbers)) or usual(request)):
        yield
    server.settle()
