"""Goes on with a schedule after Dask has given up on a key whose workers died.

Dask cannot say which task was at fault. A key is a batch of tasks, and Dask blames every key that a worker held. It
also drops all the work that is left. So here we give each batch to a worker ourselves, and see which workers die.
A batch that was on such a worker runs again with a worker to itself, in ever smaller parts, until one task is left.
"""

from __future__ import annotations

import pickle
import queue
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import distributed

from arrayflow.engines.progress import Progress
from arrayflow.errors import TaskError
from arrayflow.expr.resources import dask_resources
from arrayflow.runtime.failures import Failure
from arrayflow.runtime.schedule import Schedule, failed
from arrayflow.runtime.tally import MOST_FAILURES, Tally

DEATHS = 2
"""A task has failed once so many workers have died while it ran alone. One death may be the cluster's doing."""

_BATCHES, _PARTS = 4096, 64
_POLL_SECONDS = 0.5

Workers = dict[str, dict[str, Any]]
"""What the scheduler says of each worker, by its address."""


class _Batch(NamedTuple):
    indices: range
    is_suspect: bool = False
    deaths: int = 0


class Isolation:
    def __init__(
        self, schedule: Schedule[Any], client: Any, workers: Callable[[], Workers], progress: Progress
    ) -> None:
        self._schedule, self._client, self._list_workers, self._progress = schedule, client, workers, progress
        self._pickled = pickle.dumps(schedule)
        self._copies: dict[str, Any] = {}  # a future of the schedule on each worker
        self._running: dict[Any, tuple[str, _Batch]] = {}  # the worker and the batch of each future
        self._waiting: deque[_Batch] = deque()
        self._ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # These may still run a task of the graph that Dask gave up, so their death proves nothing yet.
        self._unproven = set(workers())

    def run(self) -> Tally:
        state = Tally()
        try:
            for number, phase in enumerate(self._schedule.phases):
                state.add(self._run_phase(number, phase.size(state), state))
        finally:
            self._client.cancel([*self._running, *self._copies.values()])
        return state

    def _run_phase(self, number: int, size: int, state: Tally) -> Tally:
        tally, count = Tally(), min(size, _BATCHES)
        self._waiting = deque(_Batch(range(first, size, count)) for first in range(count))
        while self._waiting or self._running:
            workers = self._list_workers()
            for future, (address, batch) in list(self._running.items()):
                if future.status == "finished" and address in workers:
                    with suppress(TimeoutError):  # The worker may have died since, with the result.
                        tally.add(future.result(timeout=5))
                        self._progress.advance(number, len(batch.indices))
                        self._unproven.discard(address)
                        del self._running[future]
                elif address not in workers or (future.done() and _was_killed(future)):
                    del self._running[future]
                    future.cancel()
                    self._copies.pop(address, None)
                    self._blame(number, batch, address, tally)
            if len(tally.failures) >= MOST_FAILURES:
                self._waiting.clear()
            for address, worker in workers.items():
                self._fill(address, worker, number, state)
            with suppress(queue.Empty):
                self._ended.get(timeout=_POLL_SECONDS * bool(self._waiting or self._running))
                while True:
                    self._ended.get_nowait()
        return tally

    def _fill(self, address: str, worker: dict[str, Any], number: int, state: Tally) -> None:
        """Give a worker no more than it runs at once, so that no batch is blamed that only waited there."""
        resources = dask_resources(self._schedule.phases[number].resources)
        fitting = [worker["resources"].get(name, 0) // amount for name, amount in resources.items() if amount]
        slots = min([worker["nthreads"], *fitting]) if worker["status"] == "running" else 0
        own = [batch for where, batch in self._running.values() if where == address]
        while self._waiting and len(own) < slots and not (own and (own[0].is_suspect or self._waiting[0].is_suspect)):
            if address not in self._copies:
                self._copies[address] = self._submit(address, "plan", pickle.loads, self._pickled)
            own.append(batch := self._waiting.popleft())
            arguments = self._copies[address], number, batch.indices, state
            future = self._submit(address, "isolated", _run, *arguments, resources=resources or None)
            self._running[future] = address, batch
            future.add_done_callback(self._ended.put)

    def _submit(self, address: str, name: str, *call: Any, **options: Any) -> Any:
        return self._client.submit(*call, key=f"{name}-{uuid.uuid4().hex}", workers=[address], **options)

    def _blame(self, number: int, batch: _Batch, address: str, tally: Tally) -> None:
        indices = batch.indices
        if len(indices) > 1:
            self._waiting.extend(_Batch(indices[n::_PARTS], True) for n in range(min(len(indices), _PARTS)))
        elif (deaths := batch.deaths + (batch.is_suspect and address not in self._unproven)) < DEATHS:
            self._waiting.append(_Batch(indices, True, deaths))
        else:
            error = TaskError(
                f"it killed its Dask worker {deaths} times in a row, as a segfault or too little memory does "
                "(see the workers' logs)"
            )
            failure = Failure(self._schedule.phases[number].place(indices[0]), error, str(error), "")
            tally.add(failed(failure))
            self._progress.advance(number)


def _was_killed(future: Any) -> bool:
    """Any other error of a batch is not a task's, so it ends the run."""
    with suppress(distributed.KilledWorker, TimeoutError):
        future.result(timeout=5)
        return False
    return True


def _run(schedule: Schedule[Any], number: int, indices: range, state: Tally) -> Tally:
    return schedule.phases[number].run(indices, state)
