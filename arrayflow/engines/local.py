"""Runs a schedule on threads."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable

from arrayflow.array.limits import Cancelled
from arrayflow.buffers import reusing
from arrayflow.engines.progress import showing
from arrayflow.runtime.engine import Placement
from arrayflow.runtime.schedule import Phase, R, Schedule
from arrayflow.runtime.tally import MOST_FAILURES, Tally
from arrayflow.stores.concurrency import cores

_GRACE_SECONDS = 1.0
_MOST_WAITING = 64


def execute(schedule: Schedule[R], placement: Placement) -> R:
    state = Tally()
    with showing(schedule, placement.progress) as progress:
        for number, phase in enumerate(schedule.phases):
            if size := phase.size(state):
                progress.advance(number, 0)
                workers = placement.workers or max(cores(), min(cores() * phase.tasks_per_core, _MOST_WAITING))
                advance = functools.partial(progress.advance, number)
                with reusing():
                    state.add(_run_phase(phase, state, min(workers, size), advance))
    return schedule.conclude(state)


def _run_phase(phase: Phase, state: Tally, workers: int, advance: Callable[[], None]) -> Tally:
    indices, tally = iter(range(phase.count)), Tally()
    lock, stop, ended = threading.Lock(), threading.Event(), threading.Semaphore(0)
    escaped: list[BaseException] = []

    def work() -> None:
        try:
            while not stop.is_set():
                with lock:
                    index = next(indices, None)
                    if index is None or len(tally.failures) >= MOST_FAILURES:
                        return
                result = phase.run([index], state, stop, advance)
                with lock:
                    tally.add(result)
        except Cancelled:
            pass
        except BaseException as error:
            escaped.append(error)
        finally:
            ended.release()

    # Daemons, because nothing can interrupt a user's function. Once `stop` is set, they commit no more.
    threads = [threading.Thread(target=work, name=f"arrayflow-{n}", daemon=True) for n in range(workers)]
    try:
        for thread in threads:
            thread.start()
        for _ in threads:
            # With a timeout, since a signal that another thread receives does not wake this one.
            while not ended.acquire(timeout=0.2):
                pass
            if escaped:
                raise escaped[0]
    except BaseException:
        stop.set()
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(deadline - time.monotonic(), 0))
        raise
    return tally
