"""Runs a schedule on this machine: on threads, which hand their tasks to processes where that is faster."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from contextlib import closing

from arrayflow.buffers import reusing
from arrayflow.engines.processes import Processes
from arrayflow.engines.progress import showing
from arrayflow.engines.threads import Queue, work_through
from arrayflow.engines.warming import ahead
from arrayflow.errors import ConfigError
from arrayflow.runtime.engine import Placement
from arrayflow.runtime.schedule import Phase, R, Schedule
from arrayflow.runtime.tally import Tally
from arrayflow.stores.concurrency import cores

SETTING = "ARRAYFLOW_PROCESSES"
"""0 keeps every run on threads, and 1 uses processes from the start wherever they are possible."""

_MOST_WAITING = 64
_FEW_CORES = 4  # Threads keep this many busy in any stage but those that hold the global lock throughout.
_PATIENCE_SECONDS, _WORTH_SECONDS = 0.5, 3.0  # Processes start after the first, if the second is left of a phase.
_BATCH_SECONDS, _POLL_SECONDS = 0.2, 0.02


def execute(schedule: Schedule[R], placement: Placement) -> R:
    if (setting := os.environ.get(SETTING, "")) not in ("", "0", "1"):
        raise ConfigError(f"{SETTING}={setting!r} is not known; set it to 0 or 1, or leave it out")
    state, processes = Tally(), Processes(schedule, min(placement.workers or cores(), cores()))
    is_movable = functools.cache(lambda: all(workload.is_movable for workload in schedule.workloads))
    with (
        closing(processes),
        ahead(schedule.workloads) as compile_ahead,
        showing(schedule, placement.progress) as progress,
    ):
        for number, phase in enumerate(schedule.phases):
            if size := phase.size(state):
                progress.advance(number, 0)
                workers = placement.workers or max(cores(), min(cores() * phase.tasks_per_core, _MOST_WAITING))
                is_worth = setting == "1" or (not setting and processes.count > (1 if phase.holds_gil else _FEW_CORES))
                helpers = processes if is_worth and size > 1 and is_movable() else None
                if helpers and setting == "1":
                    helpers.start()
                    helpers.are_ready(wait=True)
                advance = functools.partial(progress.advance, number)
                with reusing():
                    state.add(_run_phase(number, phase, state, min(workers, size), advance, helpers, compile_ahead))
    return schedule.conclude(state)


def _run_phase(
    number: int,
    phase: Phase,
    state: Tally,
    workers: int,
    advance: Callable[..., None],
    helpers: Processes | None,
    compile_ahead: Callable[[], None],
) -> Tally:
    """The threads begin at once. When the processes are ready, one thread feeds each, and any others end."""
    queue, started = Queue(range(phase.count)), time.monotonic()

    def work(thread: int) -> None:
        while not (helpers and helpers.are_ready()):
            if helpers and phase.holds_gil and thread and queue.taken < phase.count and not queue.is_over:
                time.sleep(_POLL_SECONDS)  # It would only slow the first thread down, and then be late for its process.
            elif index := queue.take():
                queue.add(phase.run(index, state, queue.stop, advance))
            else:
                return
        if thread < helpers.count:
            feed(helpers, len(range(thread, workers, helpers.count)))

    def feed(helpers: Processes, threads: int) -> None:
        size = threads
        while batch := queue.take(size):
            sent = time.monotonic()
            queue.add(helpers.run(number, batch, state, threads))
            advance(len(batch))
            size = 2 * size if time.monotonic() - sent < _BATCH_SECONDS * threads else size // 2
            size = max(min(size, (phase.count - queue.taken) // (2 * helpers.count)), threads)

    def watch() -> None:
        compile_ahead()
        seconds, done = time.monotonic() - started, max(queue.taken - workers, 0.5)
        if helpers and seconds > _PATIENCE_SECONDS and (phase.count - queue.taken) * seconds / done > _WORTH_SECONDS:
            helpers.start()

    return work_through(queue, work, workers, watch)
