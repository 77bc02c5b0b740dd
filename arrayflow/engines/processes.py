"""Worker processes for the local engine, where Python's global lock would keep threads from using all cores.

They come from loky, which does not import the user's script again, so that needs no `if __name__ == "__main__"`.
"""

from __future__ import annotations

import logging
import os
import pickle
import signal
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import ExitStack
from typing import Any

import fsspec.config

from arrayflow.buffers import reusing
from arrayflow.engines.threads import Queue, work_through
from arrayflow.errors import TaskError
from arrayflow.geometry.sizes import format_bytes
from arrayflow.runtime.schedule import Schedule
from arrayflow.runtime.tally import Tally

_MOST_PLAN_BYTES = 2**26  # Each process holds a copy.

_log = logging.getLogger("arrayflow")

_schedule: Schedule[Any] | None = None  # in a worker
_obstacle = ""  # in a worker that has no schedule: the reason
_reusing = ExitStack()  # A worker keeps its buffers from one batch to the next.
_shown: dict[Any, Any] = {}  # the workers' warnings that the parent has passed on


class Processes:
    """The workers of one run. If they cannot start, that is logged, and the threads do all the work."""

    def __init__(self, schedule: Schedule[Any], count: int) -> None:
        self.count, self._schedule = count, schedule
        self._pool: Any = None
        self._is_closed = False
        self._started: list[Future[str]] | None = None

    def start(self) -> None:
        """It returns at once, and does nothing the second time."""
        if self._started is not None:
            return None
        self._started = []
        try:
            import loky

            if len(plan := pickle.dumps((self._schedule, warnings.filters))) > _MOST_PLAN_BYTES:
                return _log_obstacle(f"the plan takes over {format_bytes(_MOST_PLAN_BYTES)}")
            self._pool = loky.ProcessPoolExecutor(
                self.count, initializer=_begin, initargs=(plan, fsspec.config.conf, os.getpid())
            )
            self._started = [self._pool.submit(_first_obstacle)]
        except Exception as error:  # Such as a function that cannot be pickled, or a sandbox with no semaphores.
            return _log_obstacle(repr(error))
        return self._started[0].add_done_callback(self._log_start)

    def are_ready(self, wait: bool = False) -> bool:
        return any((wait or each.done()) and not (each.exception() or each.result()) for each in self._started or ())

    def _log_start(self, started: Future[str]) -> None:
        if not self._is_closed and (obstacle := started.exception() or started.result()):
            _log_obstacle(str(obstacle))

    def run(self, phase: int, indices: Sequence[int], state: Tally, threads: int) -> Tally:
        try:
            tally, raised = self._pool.submit(_run, phase, indices, state, threads).result()
        except BrokenExecutor as error:
            raise TaskError(
                "a worker process died, as it does for want of memory; finished work is kept, so run the plan again "
                "with fewer workers= or a smaller memory="
            ) from error
        for text, category, file, line in raised:
            warnings.warn_explicit(text, category, file, line, registry=_shown)
        assert isinstance(tally, Tally)
        return tally

    def close(self) -> None:
        """A commit is safe from a kill at any moment, so there is nothing to wait for."""
        self._is_closed = True
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)


def _log_obstacle(reason: str) -> None:
    _log.warning("the run stays on threads, which may be slower, since it cannot use worker processes: %s", reason)


def _begin(plan: bytes, storage_defaults: dict[str, Any], parent: int) -> None:
    global _schedule, _obstacle
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to all, and the parent ends us.
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    fsspec.config.conf.update(storage_defaults)  # A script may have set an endpoint or credentials there.
    try:
        schedule, filters = pickle.loads(plan)
        warnings.resetwarnings()
        warnings.filters += filters
        if all(each.is_alike_here() for workload in schedule.workloads for each in workload.operation.functions):
            _schedule = schedule
        else:
            _obstacle = "a package that a function uses is patched, or has other settings in a new process"
        _reusing.enter_context(reusing())
    except Exception as error:  # Such as a module that only the parent has.
        _obstacle = repr(error)


def _first_obstacle() -> str:
    return _obstacle


def _end_with(parent: int) -> None:
    import psutil

    try:
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    finally:
        os._exit(1)


def _run(number: int, indices: Sequence[int], state: Tally, threads: int) -> tuple[Tally, list[tuple[Any, ...]]]:
    assert _schedule is not None
    phase, queue = _schedule.phases[number], Queue(indices)

    def work(_: int) -> None:
        while index := queue.take():
            queue.add(phase.run(index, state, queue.stop))

    with warnings.catch_warnings(record=True) as raised:
        tally = work_through(queue, work, min(threads, len(indices)))
    return tally, [(str(each.message), each.category, each.filename, each.lineno) for each in raised]
