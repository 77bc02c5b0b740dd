"""What engines run: phases in order, each a count and a function of an index and the tally so far."""

from __future__ import annotations

import bisect
import itertools
import math
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, Self, TypeVar

from arrayflow.array.limits import Cancelled
from arrayflow.array.volume import Volume
from arrayflow.errors import ArrayflowError, TaskError
from arrayflow.runtime.bundle import Bundle
from arrayflow.runtime.failures import Failure, Place
from arrayflow.runtime.records import Region, RunRecord
from arrayflow.runtime.stage import Stage, Task
from arrayflow.runtime.tally import MOST_FAILURES, Tally
from arrayflow.runtime.task_runner import Settings
from arrayflow.runtime.workload import Workload
from arrayflow.stores import retry

R = TypeVar("R")

GAVE_UP = f"a run gives up after {MOST_FAILURES} failures, so other tasks of this stage may not have been tried"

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
    tasks_per_core: int = 1  # how many tasks to run for each core, where they mostly wait
    holds_gil: bool = False  # whether threads cannot share its work
    turn: int = 0  # In a bundle, the phases of one wave and turn run as one.
    place: Callable[[int], Place | None] = lambda _: None  # the task of an index, to name it in messages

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
                tally.add(Tally(failures=[Failure.of(None, error)]))
            advance()
            if len(tally.failures) >= MOST_FAILURES:
                break
        tally.counts["retries"] += len(resent)
        return tally


class Step(NamedTuple):
    """The workloads that write one builder's targets, and the phases that run them and their intermediates."""

    workloads: list[Workload]
    phases: list[Phase]
    sources: list[Volume]  # what it reads that is not intermediate


class Schedule(ABC, Generic[R]):
    def __init__(self, workloads: list[Workload], settings: Settings) -> None:
        self.workloads, self.settings = workloads, settings

    @abstractmethod
    def _step(self, members: list[tuple[int, Workload]]) -> list[Phase]:
        """The phases for the workloads of one step, each of which comes with its number."""

    @abstractmethod
    def _result(self, tally: Tally) -> R: ...

    @cached_property
    def steps(self) -> list[Step]:
        def step_of(member: tuple[int, Workload]) -> object:
            return member[1].operation.whole_step if member[1].step is None else member[1].step

        steps = []
        for _, group in itertools.groupby(enumerate(self.workloads), step_of):
            members = list(group)
            workloads = [workload for _, workload in members if not workload.operation.is_intermediate]
            read = (view.volume for _, workload in members for view in workload.operation.bases)
            steps.append(
                Step(workloads, self._step(members), [volume for volume in read if not volume.is_intermediate])
            )
        return steps

    @cached_property
    def phases(self) -> list[Phase]:
        return [phase for step in self.steps for phase in step.phases]

    def recorded(self) -> RunRecord | None:
        """Its record as it is stored now. Only a run has one."""
        return None

    def restarted(self) -> Self:
        """The same schedule, for an engine that goes through it again from the start."""
        return self

    def _in_turn(self, members: list[tuple[Workload, list[Phase]]]) -> list[Phase]:
        """The phases of one workload after another, but side by side for the workloads of a bundle."""
        found = [phase for workload, phases in members if not workload.operation.bundle for phase in phases]
        bundled = [member for member in members if member[0].operation.bundle]
        return found + (self._bundled(bundle, bundled) if (bundle := members[-1][0].operation.bundle) else [])

    def _bundled(self, bundle: Bundle, members: list[tuple[Workload, list[Phase]]]) -> list[Phase]:
        turns: dict[tuple[int, int], list[Phase]] = {}
        for workload, phases in members:
            for phase in phases:
                renamed = replace(phase, name=phase.name.removeprefix(workload.operation.label).strip())
                turns.setdefault((workload.operation.wave, phase.turn), []).append(renamed)
        has_waves = any(wave for wave, _ in turns)
        return [
            _side_by_side(bundle.label + f" level-{wave}" * has_waves, turns[wave, turn])
            for wave, turn in sorted(turns)
        ]

    def conclude(self, tally: Tally) -> R:
        if not tally.failures:
            return self._result(tally)
        if tally.failures[0].place is None:
            raise tally.failures[0].cause
        listed = [(str(failure.place), failure.message) for failure in tally.failures]
        raise task_error(tally.counts["tasks_failed"], listed) from tally.failures[0].cause

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.workloads, self.settings)


def over_tasks(name: str, workload: Workload, stages: list[Stage], work: TaskWork, **settings: Any) -> Phase:
    """A phase whose indices count through the tasks of `stages`. `settings` are its other fields."""

    def find(index: int) -> tuple[Stage, Task]:
        for stage in stages:
            if index < stage.count:
                break
            index -= stage.count
        return stage, stage.task(scattered(index, stage.count) if workload.home.read_concurrency > 1 else index)

    def place(index: int) -> Place:
        stage, task = find(index)
        return Place(title(workload, stage), task.box, _region(workload, stage, task))

    def run(index: int, state: Tally, tally: Tally, stop: Stop) -> None:
        stage, task = find(index)
        try:
            work(stage, task, state, tally, stop)
        except Cancelled:
            raise
        except Exception as error:
            tally.add(failed(Failure.of(place(index), error)))

    return Phase(name, sum(stage.count for stage in stages), run, place=place, **settings)


def failed(failure: Failure) -> Tally:
    """The tally of one task that failed."""
    return Tally(Counter({"tasks_failed": 1}), failures=[failure])


def _region(workload: Workload, stage: Stage, task: Task) -> Region | None:
    """What to give the builder as `region=` to run the task alone, where the task is about a block of the target."""
    operation = workload.operation
    if operation.table or operation.is_intermediate:
        return None
    main = operation.main
    boxes = [box for view, box in task.writes if view is main]
    if operation.function and not stage.is_light:
        boxes.append(task.box)
    # Of the plans for datasets, only the one that calls a function is sure to take a region.
    if not boxes or (operation.bundle and not operation.function):
        return None
    region = operation.isolating(boxes[0]).within(main.box)[:-1]
    return dict(zip(map(str, main.frame.dims), region, strict=True)) if operation.bundle else region


def _side_by_side(label: str, phases: list[Phase]) -> Phase:
    ends = list(itertools.accumulate(phase.count for phase in phases))

    def find(index: int) -> tuple[Phase, int]:
        number = bisect.bisect_right(ends, index)
        return phases[number], index - ends[number] + phases[number].count

    def work(index: int, state: Tally, tally: Tally, stop: Stop) -> None:
        phase, own = find(index)
        if phase.needed(state):
            phase.work(own, state, tally, stop)

    def place(index: int) -> Place | None:
        phase, own = find(index)
        return phase.place(own)

    largest = max(phases, key=lambda phase: phase.count)
    return replace(
        largest,
        name=f"{label} {largest.name}".strip(),
        count=ends[-1],
        work=work,
        place=place,
        needed=lambda state: any(phase.needed(state) for phase in phases),
        tasks_per_core=min(phase.tasks_per_core for phase in phases),
    )


def scattered(index: int, count: int) -> int:
    """A shuffle of `range(count)` that puts neighbours far apart. Buckets scale slowly under keys in order."""
    step = count * 618_033_989 // 10**9
    while math.gcd(step, count) != 1:
        step += 1
    return index * step % count


def title(workload: Workload, stage: Stage) -> str:
    label = workload.operation.label
    return label if len(workload.stages) == 1 or stage.name == label else f"{label} {stage.name}"


def task_error(count: int, failures: list[tuple[str, str]]) -> TaskError:
    """The error for so many failed tasks. `failures` has the place and the message of the first ones."""
    causes: dict[str, list[str]] = {}
    for place, message in failures:
        causes.setdefault(message, []).append(place)
    lines = [f"{'; '.join(places)}: {cause}" for cause, places in causes.items()]
    listed = f" (the first {len(failures)} are listed)" if count > len(failures) else ""
    head = f"{count} task{'s' * (count != 1)} failed{listed}; finished work is kept, and the next run does the rest"
    return TaskError("\n  ".join([head + f"; {GAVE_UP}" * (count >= MOST_FAILURES), *lines]))
