"""What engines run: phases in order, each a count and a function of an index and the tally so far."""

from __future__ import annotations

import bisect
import itertools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from arrayflow.array.trace import Cancelled
from arrayflow.errors import ArrayflowError, TaskError
from arrayflow.runtime.bundle import Bundle
from arrayflow.runtime.job import Job
from arrayflow.runtime.operation import Stage, Task
from arrayflow.runtime.runner import Settings
from arrayflow.runtime.tally import MOST_FAILURES, Failure, Tally
from arrayflow.stores import retry

R = TypeVar("R")

Stop = threading.Event | None
TaskWork = Callable[[Stage, Task, Tally, Tally, Stop], None]
"""Gets a task, the tally so far, and a tally to add to."""


@dataclass(frozen=True, slots=True)
class Phase:
    name: str
    count: int
    work: Callable[[int, Tally, Tally, Stop], None]
    needed: Callable[[Tally], bool] = lambda _: True
    resources: Mapping[str, Any] = field(default_factory=dict)
    has_tasks: bool = True  # False for bookkeeping, which progress does not show
    crowd: int = 1  # how many tasks to run for each core, where they mostly wait
    turn: int = 0  # In a bundle, the phases of one wave and turn run as one.

    def size(self, state: Tally) -> int:
        """How many of the indices have to be run."""
        return self.count if not state.failures and self.needed(state) else 0

    def run(
        self, indices: Iterable[int], state: Tally, stop: Stop = None, advance: Callable[[], None] = lambda: None
    ) -> Tally:
        """Failures go into the tally, so that one bad task does not undo the work of the others."""
        tally, resent = Tally(), list[int]()

        def before_resending() -> None:
            if stop is not None and stop.is_set():
                raise Cancelled
            resent.append(1)  # Any of a task's threads may be here.

        for index in indices if self.size(state) else ():
            try:
                with retry.watched(before_resending):
                    self.work(index, state, tally, stop)
            except ArrayflowError as error:
                tally.add(Tally(failures=[Failure(None, error)]))
            advance()
            if len(tally.failures) >= MOST_FAILURES:
                break
        tally.counts["retries"] += len(resent)
        return tally


class Schedule(ABC, Generic[R]):
    def __init__(self, jobs: list[Job], settings: Settings) -> None:
        self.jobs, self.settings = jobs, settings

    @abstractmethod
    def _phases(self, number: int, job: Job) -> list[Phase]: ...

    @abstractmethod
    def _result(self, tally: Tally) -> R: ...

    @cached_property
    def phases(self) -> list[Phase]:
        steps = itertools.groupby(enumerate(self.jobs), lambda each: each[1].operation.whole_step)
        phases = []
        for step, members in steps:
            own = [(job, self._phases(number, job)) for number, job in members]
            phases += self._bundled(step, own) if isinstance(step, Bundle) else own[0][1]
        return phases

    def _bundled(self, bundle: Bundle, members: list[tuple[Job, list[Phase]]]) -> list[Phase]:
        turns: dict[tuple[int, int], list[Phase]] = {}
        for job, phases in members:
            for phase in phases:
                renamed = replace(phase, name=phase.name.removeprefix(job.operation.label).strip())
                turns.setdefault((job.operation.wave, phase.turn), []).append(renamed)
        has_waves = any(wave for wave, _ in turns)
        return [
            _side_by_side(bundle.label + f" level-{wave}" * has_waves, turns[wave, turn])
            for wave, turn in sorted(turns)
        ]

    def conclude(self, tally: Tally) -> R:
        if not tally.failures:
            return self._result(tally)
        if tally.failures[0].where is None:
            raise tally.failures[0].cause
        raise TaskError(_failure_message(tally)) from tally.failures[0].cause

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.jobs, self.settings)


def over_tasks(job: Job, stages: list[Stage], work: TaskWork) -> Callable[[int, Tally, Tally, Stop], None]:
    """The work of a phase whose indices count through the tasks of `stages`."""

    def run(index: int, state: Tally, tally: Tally, stop: Stop) -> None:
        for stage in stages:
            if index < stage.count:
                break
            index -= stage.count
        task = stage.task(scattered(index, stage.count) if job.home.read_lanes > 1 else index)
        try:
            work(stage, task, state, tally, stop)
        except Cancelled:
            raise
        except Exception as error:
            tally.counts["tasks_failed"] += 1
            tally.add(Tally(failures=[Failure(f"{title(job, stage)} {task.box}", error)]))

    return run


def _side_by_side(label: str, phases: list[Phase]) -> Phase:
    ends = list(itertools.accumulate(phase.count for phase in phases))

    def work(index: int, state: Tally, tally: Tally, stop: Stop) -> None:
        number = bisect.bisect_right(ends, index)
        if phases[number].needed(state):
            phases[number].work(index - ends[number] + phases[number].count, state, tally, stop)

    largest = max(phases, key=lambda phase: phase.count)
    return replace(
        largest,
        name=f"{label} {largest.name}".strip(),
        count=ends[-1],
        work=work,
        needed=lambda state: any(phase.needed(state) for phase in phases),
        crowd=min(phase.crowd for phase in phases),
    )


def scattered(index: int, count: int) -> int:
    """A shuffle of `range(count)` that puts neighbours far apart. Buckets scale slowly under keys in order."""
    step = count * 618_033_989 // 10**9
    while math.gcd(step, count) != 1:
        step += 1
    return index * step % count


def title(job: Job, stage: Stage) -> str:
    label = job.operation.label
    return label if len(job.stages) == 1 else f"{label} {stage.name}"


def _failure_message(tally: Tally) -> str:
    causes: dict[str, list[str]] = {}
    for failure in tally.failures:
        kind = "" if isinstance(failure.cause, ArrayflowError) else f"{type(failure.cause).__name__}: "
        causes.setdefault(f"{kind}{failure.cause}", []).append(str(failure.where))
    lines = [f"{'; '.join(places)}: {cause}" for cause, places in causes.items()]
    count = tally.counts["tasks_failed"]
    listed = f" (the first {len(tally.failures)} are listed)" if count > len(tally.failures) else ""
    head = f"{count} task{'s' * (count != 1)} failed{listed}; finished work is kept, and the next run does the rest"
    return "\n  ".join([head, *lines])
