"""Writes a run's record: beside the target of each step when that step opens it, and again when the run ends.

Nothing is written sooner, because until then the target may be someone else's data, or about to be replaced.
The heartbeats all go beside the first step's target, and the other copies of the record say where that is.
"""

from __future__ import annotations

import getpass
import os
import platform
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cached_property

from arrayflow.array.commit import commit
from arrayflow.array.io_context import IOContext
from arrayflow.errors import ArrayflowError, CorruptDataError, warn
from arrayflow.runtime import heartbeats, history, records
from arrayflow.runtime.bundle import Bundle
from arrayflow.runtime.failures import Failure
from arrayflow.runtime.heartbeats import Heartbeat
from arrayflow.runtime.records import RecordedStep, RunRecord, State
from arrayflow.runtime.reports import Report
from arrayflow.runtime.schedule import GAVE_UP, Phase, Step, Stop
from arrayflow.runtime.tally import MOST_FAILURES, Tally
from arrayflow.runtime.workload import Workload
from arrayflow.stores import Store
from arrayflow.stores.concurrency import for_each
from arrayflow.stores.redaction import public_url

KEPT = 20
"""A target keeps the records of this many runs, and those of older runs that may still be under way."""

_KEPT_SILENT = timedelta(days=1)
_KEPT_FOR_BEAM = timedelta(hours=1)  # The process that started a Beam job may not have read its report yet.
_MOST_PRUNED, _MOST_SOURCES = 32, 10
_PARTING_SECONDS = 10.0


def launched(run: str, engine: str) -> RunRecord:
    """The record of a run that this process starts now. It has no command line, which may hold credentials."""
    now, user = records.now(), "an unknown user"
    with suppress(KeyError, OSError):  # A container's user often has no name.
        user = getpass.getuser()
    script = os.path.abspath(sys.argv[0]) if sys.argv and sys.argv[0] not in ("", "-", "-c") else "python"
    return RunRecord(
        id=f"{now:%Y%m%dT%H%M%S.%f}Z-{run[:8]}",
        user=user,
        host=platform.node(),
        program=os.path.basename(script.removesuffix(f"{os.sep}__main__.py")),
        engine=engine,
        started=now,
        updated=now,
    )


class Recorder:
    """Each process that takes part in a run has one. A record that cannot be written is a warning, not a failure."""

    def __init__(self, launch: RunRecord, steps: list[Step], attempt: int) -> None:
        self._launch, self._steps, self._attempt = launch, steps, attempt
        self._key = f"{launch.id}.json"
        # Not synced, since a lost record costs no work.
        self._homes = [
            [workload.home.child(records.FOLDER, durable=False) for workload in _recording(step)] for step in steps
        ]
        self._stores = [store for homes in self._homes for store in homes]
        self._phases = [[n, each.count * each.has_tasks] for n, step in enumerate(steps) for each in step.phases]

    def phases(self) -> list[Phase]:
        """The phases of the run, made to report what they do."""
        found: list[Phase] = []
        for number, step in enumerate(self._steps):
            for phase in step.phases:
                found.append(self._reporting(phase, len(found), number if phase is step.phases[0] else None))
        return found

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For the process that waits for the run. It keeps the record alive, and notes why if the wait is cut short."""
        heartbeat = self._heartbeat
        try:
            with heartbeat.busy():
                yield
        except BaseException as error:
            # In a thread, so that a store that does not answer cannot hold up Ctrl-C for long.
            parting = threading.Thread(target=self._cut_short, args=(heartbeat, error), daemon=True)
            parting.start()
            parting.join(_PARTING_SECONDS)
            raise
        heartbeat.end()

    def finish(self, tally: Tally, report: Report | None) -> None:
        failures = [each.recorded() for each in tally.failures if each.place]
        gave_up = GAVE_UP * (tally.counts["tasks_failed"] >= MOST_FAILURES)
        error = next((each.brief for each in tally.failures if not each.place), gave_up)
        record = replace(self._record, report=report, failed=tally.counts["tasks_failed"], failures=failures)
        record = heartbeats.with_progress(record, self._phases, tally.done)
        with _warning():
            self._end(replace(record, error=error), "done" if report else "failed")

    def read(self) -> RunRecord | None:
        """The record as others see it now, if there is one and it can be read."""
        with suppress(ArrayflowError):
            return history.read(self._stores[0], self._key)
        return None

    @cached_property
    def _record(self) -> RunRecord:
        return replace(self._launch, steps=list(map(_described, self._steps)))

    @property
    def _heartbeat(self) -> Heartbeat:
        return Heartbeat.of(self._stores[0], self._launch, self._attempt)

    def _reporting(self, phase: Phase, number: int, opens: int | None) -> Phase:
        def work(index: int, state: Tally, tally: Tally, stop: Stop) -> None:
            heartbeat, started, own = self._heartbeat, time.monotonic(), Tally()
            try:
                with heartbeat.busy(number, lambda: str(phase.place(index) or "")):
                    phase.work(index, state, own, stop)
            finally:
                tally.add(own)
            tally.done[number] += not own.failures
            seconds = time.monotonic() - started if own.counts["tasks_run"] else None
            heartbeat.count(number, seconds, next(iter(own.failures), None))
            if opens is not None:
                with _warning():
                    for store in self._homes[opens]:
                        self._open(store, heartbeats.with_progress(self._record, self._phases, tally.done))

        return replace(phase, work=work)

    def _open(self, store: Store, record: RunRecord) -> None:
        # An engine may open a step twice, even after the run has ended.
        if store.create([(self._key, self._encoded(replace(record, updated=records.now())))]):
            names = [name for name in store.names() if name.endswith(".json") and name != self._key]
            for name in names[: 1 - KEPT][:_MOST_PRUNED]:
                if _is_over(store, name):
                    store.clear(name.removesuffix(".json"))
                    store.clear(name)

    def _cut_short(self, heartbeat: Heartbeat, error: BaseException) -> None:
        with suppress(ArrayflowError):  # The error that ended the run matters more.
            heartbeat.beat()
            if (record := self.read()) and record.state in ("running", "silent"):
                if isinstance(error, Exception):
                    self._end(replace(record, error=Failure.of(None, error).brief), "failed")
                else:
                    self._end(record, "stopped")
        heartbeat.end()

    def _end(self, record: RunRecord, state: State) -> None:
        self._heartbeat.end()
        data = self._encoded(replace(record, state=state, updated=records.now(), slow=[]))

        def replaced(old: bytes | None) -> bytes | None:
            return None if old is None else data  # A step that was never opened has no record.

        stores = list({store.url: store for store in self._stores}.values())
        for_each(
            lambda store: commit(store, self._key, replaced, IOContext(threads=1)), stores, stores[0].read_concurrency
        )
        if self._stores[0].names(record.id):
            self._stores[0].clear(record.id)

    def _encoded(self, record: RunRecord) -> bytes:
        return records.encoded(records.as_document(record) | {"phases": self._phases, "first": self._stores[0].url})


def _recording(step: Step) -> list[Workload]:
    """The workloads whose targets get the record. One variable holds it for a whole dataset."""
    return step.workloads[:1] if step.workloads[0].operation.bundle else step.workloads


def _described(step: Step) -> RecordedStep:
    whole = step.workloads[0].operation.whole_step
    if isinstance(whole, Bundle):
        sources, target = [whole.source], whole.store
    else:
        sources, target = [each.url for each in step.sources], whole.outputs[0].folder
    named = [public_url(url) for url in list(dict.fromkeys(sources))[:_MOST_SOURCES]]
    return RecordedStep(whole.label, named, target.url, sum(phase.count for phase in step.phases if phase.has_tasks))


def _is_over(store: Store, key: str) -> bool:
    try:
        record = history.read(store, key)
    except CorruptDataError:
        return True
    if record is None or record.state == "running":
        return False
    age = records.now() - record.updated
    return age > _KEPT_SILENT if record.state == "silent" else record.engine != "beam" or age > _KEPT_FOR_BEAM


@contextmanager
def _warning() -> Iterator[None]:
    try:
        yield
    except ArrayflowError as error:
        warn(f"the record of this run could not be written, so af.runs will not show all of it: {error}")
