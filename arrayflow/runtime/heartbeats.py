"""How a run's progress reaches its record, whatever the engine.

Each process that works on the run keeps one small object of its own up to date, beside the record. So the rate of
writes does not depend on the tasks, no two processes write one object, and no coordinator has to be alive.
Whoever reads the record adds them up.
"""

from __future__ import annotations

import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from arrayflow.array.commit import commit
from arrayflow.array.io_context import IOContext
from arrayflow.errors import ArrayflowError, CorruptDataError
from arrayflow.formats.documents import Document, read_document
from arrayflow.runtime import records
from arrayflow.runtime.failures import Failure
from arrayflow.runtime.records import RunRecord
from arrayflow.runtime.tally import MOST_FAILURES
from arrayflow.stores import Store
from arrayflow.stores.concurrency import each_result
from arrayflow.system import on_fork

SHORTEST, LONGEST = 2.0, 60.0
"""The bounds of the seconds between two heartbeats of a process. Between them, it is a tenth of the run's age."""

SLOW_SECONDS, SLOW_FACTOR = 5.0, 10
"""A task is slow once it has run this long, and this many times as long as the mean of its stage."""

GRACE_SECONDS = 30.0
"""For slow requests and clocks that differ, before a process that has missed its heartbeats counts as gone."""

_LEAST_PEERS, _MOST_NAMED, _MOST_RUNS = 3, 5, 64

_log = logging.getLogger("arrayflow")
_heartbeats: dict[tuple[str, int], Heartbeat] = {}
on_fork(after_in_child=_heartbeats.clear)  # A child has none of their threads.


def pause(age: float) -> float:
    """The seconds until the next heartbeat of a run of that age."""
    return min(max(age / 10, SHORTEST), LONGEST)


@dataclass(slots=True)
class _Counts:
    """Of one process in one phase. `ran` tasks were not skipped, and took `seconds` together."""

    done: int = 0
    failed: int = 0
    ran: int = 0
    seconds: float = 0.0


@dataclass(eq=False)
class Heartbeat:
    """This process's part in one run. Its thread lives only while there is something to report."""

    store: Store  # the folder of the records
    record: RunRecord  # as the run began
    attempt: int
    _key: str = field(default_factory=lambda: f"{uuid.uuid4().hex}.json")
    _counts: dict[int, _Counts] = field(default_factory=dict)
    _failures: list[Document] = field(default_factory=list)
    _running: dict[object, tuple[int, Callable[[], str], float]] = field(default_factory=dict)
    _thread: threading.Thread | None = None

    def __post_init__(self) -> None:
        self._lock, self._writing, self._ended = threading.Lock(), threading.Lock(), threading.Event()

    @classmethod
    def of(cls, store: Store, record: RunRecord, attempt: int) -> Heartbeat:
        if (found := _heartbeats.get((record.id, attempt))) is None:
            found = _heartbeats.setdefault((record.id, attempt), cls(store, record, attempt))
            for key in list(_heartbeats)[:-_MOST_RUNS]:
                _heartbeats.pop(key, None)
        return found

    @contextmanager
    def busy(self, phase: int = -1, name: Callable[[], str] = str) -> Iterator[None]:
        """Meanwhile this process reports. With a phase, it is running the task that `name` describes."""
        with self._lock:
            self._running[token := object()] = phase, name, time.monotonic()
            if self._thread is None:
                self._thread = threading.Thread(target=self._beat_while_busy, name="arrayflow-heartbeat", daemon=True)
                self._thread.start()
        try:
            yield
        finally:
            with self._lock:
                del self._running[token]

    def count(self, phase: int, seconds: float | None, failure: Failure | None) -> None:
        """A task has ended. It has no `seconds` if it was skipped."""
        with self._lock:
            counts = self._counts.setdefault(phase, _Counts())
            counts.done += failure is None
            counts.failed += failure is not None
            counts.ran += seconds is not None
            counts.seconds += seconds or 0
            if failure and len(self._failures) < MOST_FAILURES:
                self._failures.append(records.failure_as_document(failure.recorded()))

    def beat(self) -> None:
        """Write what this process has done, unless the run has ended or its target has been replaced."""
        with self._lock:
            phases = {n: [each.done, each.failed, each.ran, each.seconds] for n, each in self._counts.items()}
            failures, running = list(self._failures), [each for each in self._running.values() if each[0] >= 0]
        longest = [[phase, name(), time.monotonic() - since] for phase, name, since in running[:_MOST_NAMED]]
        beat = {"version": records.VERSION, "attempt": self.attempt, "time": time.time(), "phases": phases}
        data = records.encoded(beat | {"running": longest, "failures": failures})
        with self._writing:
            stored = {} if self._ended.is_set() else read_document(self.store, f"{self.record.id}.json") or {}
            if stored.get("state") == "running":
                commit(self.store, f"{self.record.id}/{self._key}", data, IOContext(threads=1))

    def end(self) -> None:
        """Wait for a write that is under way, and write no more."""
        self._ended.set()
        with self._writing:
            _heartbeats.pop((self.record.id, self.attempt), None)

    def _beat_while_busy(self) -> None:
        while not self._ended.wait(pause((records.now() - self.record.started).total_seconds())):
            with self._lock:
                if is_last := not self._running:
                    self._thread = None
            try:
                self.beat()
            except ArrayflowError as error:
                _log.info("could not report the progress of the run: %s", error)
            if is_last:
                return


def with_progress(record: RunRecord, phases: list[list[int]], done: Counter[int]) -> RunRecord:
    """The record with the count of each step.

    Args:
        phases: The number of the step and the count of tasks, for each phase of the run. Bookkeeping has no tasks.
        done: The tasks that are done, for each phase that has begun. Phases run in turn, so earlier ones are complete.
    """
    latest, counts = max(done, default=0), Counter[int]()
    for number, (step, tasks) in enumerate(phases):
        counts[step] += tasks if number < latest else min(done[number], tasks)  # A task may have run twice.
    return replace(record, steps=[replace(step, done=counts[number]) for number, step in enumerate(record.steps)])


def with_heartbeats(record: RunRecord, phases: list[list[int]], store: Store) -> RunRecord:
    """A record of a run that has not ended, with what its processes have reported to that folder of records."""
    names = store.names(record.id)
    beats = list(
        filter(None, each_result(lambda name: _read(store, f"{record.id}/{name}"), names, store.read_concurrency))
    )
    updated = max([record.updated, *(datetime.fromtimestamp(beat["time"], UTC) for beat in beats)])
    attempt = max((beat["attempt"] for beat in beats), default=0)
    beats = [beat for beat in beats if beat["attempt"] == attempt]
    done, failed, ran, seconds = totals = [Counter[int]() for _ in range(4)]
    for beat in beats:
        done.update(dict.fromkeys((phase for phase, _, _ in beat["running"]), 0))
        for phase, counts in beat["phases"].items():
            for total, count in zip(totals, counts, strict=True):
                total[int(phase)] += count

    def is_recent(moment: float) -> bool:
        return time.time() - moment < GRACE_SECONDS + 3 * pause(moment - record.started.timestamp())

    running = [task for beat in beats if is_recent(beat["time"]) for task in beat["running"]]
    slow = [
        f"{name} has run for {timedelta(seconds=round(age))}; the others took {mean:,.2f} s each"
        for phase, name, age in sorted(running, key=lambda task: -task[2])
        if name and ran[phase] >= _LEAST_PEERS
        if age >= max(SLOW_SECONDS, SLOW_FACTOR * (mean := seconds[phase] / ran[phase]))
    ]
    listed = [records.failure_from_document(each) for beat in beats for each in beat["failures"]]
    failures = list({(each.stage, each.box): each for each in listed}.values())
    return replace(
        with_progress(record, phases, done),
        state="running" if is_recent(updated.timestamp()) else "silent",
        updated=updated,
        failed=failed.total() - len(listed) + len(failures),
        failures=failures[:MOST_FAILURES],
        slow=slow[:_MOST_NAMED],
    )


def _read(store: Store, key: str) -> Document | None:
    """Heartbeats are not synced, so a power cut may tear one."""
    with suppress(CorruptDataError):
        if (beat := read_document(store, key)) and beat.get("version") == records.VERSION:
            return beat
    return None
