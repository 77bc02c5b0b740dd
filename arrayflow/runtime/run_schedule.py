"""The schedule of a run. For each workload: open the targets, survey if it has scratch, run the stages, close."""

from __future__ import annotations

import itertools
import time
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

from arrayflow.errors import NotFoundError, warn
from arrayflow.expr.functions import UserFunction
from arrayflow.geometry import Box
from arrayflow.runtime import claims, descriptions, edits, in_place, other_blocks, receipts, summary, upgrading
from arrayflow.runtime.bundle import Bundle
from arrayflow.runtime.claims import Claim
from arrayflow.runtime.receipts import Receipt
from arrayflow.runtime.recorder import Recorder
from arrayflow.runtime.records import RunRecord
from arrayflow.runtime.reports import COUNTERS, Report, overwriting
from arrayflow.runtime.schedule import Phase, Schedule, Stop, over_tasks, title
from arrayflow.runtime.stage import Stage, Task
from arrayflow.runtime.staging import FOLDER as STAGED
from arrayflow.runtime.staging import Staging
from arrayflow.runtime.tally import Tally, total
from arrayflow.runtime.task_runner import Assignment, Settings, current_or_renewed, run_tasks
from arrayflow.runtime.workload import Workload
from arrayflow.stores.concurrency import each_result

_INPUTS, _UNCHANGED = "inputs", "unchanged"  # In the counts, after a workload's number: see `summary`.


class Run(Schedule[Report]):
    def __init__(self, workloads: list[Workload], settings: Settings, launch: RunRecord, attempt: int = 0) -> None:
        super().__init__(workloads, settings)
        self._launch, self._attempt = launch, attempt

    @cached_property
    def recorder(self) -> Recorder:
        return Recorder(self._launch, self.steps, self._attempt)

    @cached_property
    def phases(self) -> list[Phase]:
        return self.recorder.phases()

    def recorded(self) -> RunRecord | None:
        return self.recorder.read()

    def restarted(self) -> Self:
        return type(self)(self.workloads, self.settings, self._launch, self._attempt + 1)

    def conclude(self, tally: Tally) -> Report:
        report = None
        try:
            report = super().conclude(tally)
            return report
        finally:
            self.recorder.finish(tally, report)
            for text in (
                () if report else overwriting(_by_url(tally, edits.OVERWRITTEN), _by_url(tally, edits.UNCHECKED))
            ):
                warn(text)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.workloads, self.settings, self._launch, self._attempt)

    def _step(self, members: list[tuple[int, Workload]]) -> list[Phase]:
        """The targets are opened first, since the intermediate arrays lie inside them."""
        homes = {workload.home.url for _, workload in members if workload.operation.is_intermediate}
        runs = [_JobRun(number, workload, self.settings, self.functions, homes) for number, workload in members]
        phases = {run: run.phases() for run in runs}
        if bundle := runs[-1].workload.operation.bundle:
            for _, turn in itertools.groupby((run for run in runs if run.workload.operation.group), _turn):
                if together := _together(joined := list(turn)):
                    for run in joined:
                        name, own = run.workload.operation.label, phases[run][1:-1]
                        phases[run][1:-1] = [replace(together[0], name=name, turn=own[0].turn)] * (run is joined[0])
            first, *last = self._bundled(
                bundle, [(run.workload, phases[run]) for run in runs if run.workload.operation.bundle]
            )
        else:
            first, last = _as_one([phases[run][0] for run in runs if not run.workload.operation.is_intermediate]), []
        found = [first]
        for _, turn in itertools.groupby((run for run in runs if not run.workload.operation.bundle), _turn):
            joined = list(turn)
            opening = [phases[run][0] for run in joined if run.workload.operation.is_intermediate]
            found += [_as_one(opening)] if opening else []
            found += _together(joined) or [phase for run in joined for phase in phases[run][1:-1]]
            found.append(_as_one([phases[run][-1] for run in joined]))
        return found + last

    @property
    def functions(self) -> list[UserFunction]:
        return list(dict.fromkeys(function for workload in self.workloads for function in workload.operation.functions))

    def _bundled(self, bundle: Bundle, members: list[tuple[Workload, list[Phase]]]) -> list[Phase]:
        def each(position: int, state: Tally, tally: Tally, stop: Stop) -> None:
            def work(phase: Phase) -> Tally:
                phase.work(0, state, own := Tally(), stop)
                return own

            for _, wave in itertools.groupby(members, lambda member: member[0].operation.wave):
                tally.add(
                    total(each_result(work, [phases[position] for _, phases in wave], bundle.store.read_concurrency))
                )

        def open_all(index: int, state: Tally, tally: Tally, stop: Stop) -> None:
            bundle.prepare()
            each(0, state, tally, stop)
            bundle.begin()

        def close_all(index: int, state: Tally, tally: Tally, stop: Stop) -> None:
            each(-1, state, tally, stop)
            bundle.finish()

        return [
            Phase(f"{bundle.label} open", 1, open_all, has_tasks=False),
            *super()._bundled(bundle, [(workload, phases[1:-1]) for workload, phases in members]),
            Phase(f"{bundle.label} close", 1, close_all, has_tasks=False),
        ]

    def _result(self, tally: Tally) -> Report:
        results: dict[str, dict[str, int]] = {}
        for number, workload in enumerate(self.workloads):
            if figures := _JobRun(number, workload, self.settings).figures(tally):
                results[workload.operation.step or workload.home.url] = figures
        return Report(
            **{name: tally.counts[name] for name in COUNTERS},
            tasks_skipped=sum(workload.task_count for workload in self.workloads) - tally.counts["tasks_run"],
            seconds=max(time.time() - min(tally.started, self.settings.started), 0.0),
            results=results,
            overwritten=_by_url(tally, edits.OVERWRITTEN),
            unchecked=list(_by_url(tally, edits.UNCHECKED)),
        )


def _by_url(tally: Tally, name: str) -> dict[str, int]:
    return {key[1]: count for key, count in tally.counts.items() if isinstance(key, tuple) and key[0] == name}


def _turn(run: _JobRun) -> int:
    return run.workload.turn


def _as_one(phases: list[Phase]) -> Phase:
    """One phase for the opening, or for the closing, of several workloads."""

    def work(index: int, state: Tally, tally: Tally, stop: Stop) -> None:
        for phase in phases:
            phase.work(index, state, tally, stop)

    return replace(phases[0], work=work)


def _together(runs: list[_JobRun]) -> list[Phase]:
    """The one phase of joined workloads, which each have one stage, unless regions give them different blocks."""
    first, stages = runs[0], [run.workload.stages[0] for run in runs]
    if len(runs) == 1 or len({stage.place for stage in stages}) > 1:
        return []

    def work(stage: Stage, task: Task, state: Tally, tally: Tally, stop: Stop) -> None:
        own = zip(runs, stages, (task, *task.others), strict=True)
        assignments = [Assignment(run.workload, stage, each, state.claims[run.number]) for run, stage, each in own]
        run_tasks(assignments, first.settings, tally.counts, stop)

    def task(index: int) -> Task:
        return replace(stages[0].task(index), others=tuple(stage.task(index) for stage in stages[1:]))

    name = " and ".join(dict.fromkeys(run.workload.operation.label for run in runs))
    resources = {key: value for run in runs for key, value in run.workload.operation.resources.items()}
    tasks_per_core = min(run.workload.tasks_per_core(stage) for run, stage in zip(runs, stages, strict=True))
    return [
        over_tasks(
            name,
            first.workload,
            [replace(stages[0], task=task)],
            work,
            resources=resources,
            tasks_per_core=tasks_per_core,
        )
    ]


class _JobRun:
    """A survey checks every receipt without minding absent scratch. If nothing has changed, the stages are
    skipped, so cleaning scratch away does not undo a finished run.
    """

    def __init__(
        self,
        number: int,
        workload: Workload,
        settings: Settings,
        functions: Sequence[UserFunction] = (),
        intermediates: Container[str] = (),
    ) -> None:
        """`functions` are those of the whole run, and `intermediates` the URLs of its step's intermediate arrays."""
        self.number, self.workload, self.settings = number, workload, settings
        self._functions, self._intermediates = functions, intermediates

    def phases(self) -> list[Phase]:
        workload, label = self.workload, self.workload.operation.label
        phases = [Phase(f"{label} open", 1, self._open, has_tasks=False)]
        if workload.operation.scratch_use:
            survey = over_tasks(f"{label} survey", workload, workload.stages, self._survey, needed=self._resumed)
            phases.append(replace(survey, has_tasks=False, tasks_per_core=workload.tasks_per_core()))
        for turn, stage in enumerate(workload.stages, 1):
            phases += [
                phase for each in workload.stagings if each.reader == stage.name for phase in self._staging(each, stage)
            ]
            phase = over_tasks(title(workload, stage), workload, [stage], self._run, needed=self._has_work, turn=turn)
            resources = {} if stage.is_light else workload.operation.resources
            each = workload.tasks_per_core(stage)
            phases.append(replace(phase, resources=resources, tasks_per_core=each, holds_gil=stage.holds_gil))
        return [*phases, Phase(f"{label} close", 1, self._close, has_tasks=False)]

    def _staging(self, staging: Staging, reader: Stage) -> list[Phase]:
        """Find the part of the source that the reader's tasks are going to need, and put that in scratch."""
        workload, key = self.workload, (self.number, staging.name)

        def look(stage: Stage, task: Task, state: Tally, tally: Tally, stop: Stop) -> None:
            found, claim = receipts.candidates(workload, stage, task), state.claims[self.number]
            if not current_or_renewed(workload, stage, found, claim, self.settings, tally.counts, stop):
                tally.add(Tally(stale={key: staging.reading.under(task)}))

        def store(stage: Stage, task: Task, state: Tally, tally: Tally, stop: Stop) -> None:
            if task.box.overlaps(state.stale[key]):
                run_tasks(
                    [Assignment(workload, stage, task, state.claims[self.number])], self.settings, tally.counts, stop
                )

        name, own = f"{workload.operation.label} {staging.name}", staging.stage
        looking = over_tasks(f"{name} survey", workload, [reader], look, needed=self._has_work, has_tasks=False)
        storing = over_tasks(name, workload, [own], store, needed=lambda state: key in state.stale)
        resources = {} if own.is_light else workload.operation.resources
        return [
            replace(looking, tasks_per_core=workload.tasks_per_core()),
            replace(storing, resources=resources, tasks_per_core=workload.tasks_per_core(own)),
        ]

    def figures(self, state: Tally) -> dict[str, int]:
        prefix = (self.number, "run" if self._has_work(state) else "survey")
        return {
            key[2]: n
            for key, n in state.counts.items()
            if isinstance(key, tuple) and len(key) == 3 and key[:2] == prefix
        }

    def _open(self, index: int, state: Tally, tally: Tally, stop: Stop) -> None:
        tally.started = time.time()
        workload, operation, settings = self.workload, self.workload.operation, self.settings
        for function in self._functions if self.number == 0 else ():
            function.provider.recheck()
        for view in operation.bases:
            if not view.volume.is_intermediate:  # That one may be yet to come.
                view.volume.confirm()
        for file in operation.files:
            if next(file.walk(), None) is None:
                raise NotFoundError(f"depends_on names {file.url}, which does not exist; every worker must reach it")
        operation.prepare()
        upgrading.note(operation)

        def recognise(record: list[Claim]) -> str:
            return (
                in_place.recognise(workload, record, settings.run, settings.again)
                if operation.in_place
                else operation.fingerprint
            )

        claim = tally.claims[self.number] = claims.claim(
            operation, workload.region, settings.run, settings.again, recognise
        )
        if not claim.blocks and edits.is_guarded(workload):
            changed = other_blocks.changed_objects(workload)
            # Even if the search gave up, tasks must not judge by their own receipts, which are out of date.
            tally.claims[self.number] = replace(claim, changed=changed or {})
            if changed is None:
                tally.counts[edits.UNCHECKED, operation.outputs[0].url] = 1
        descriptions.save(operation, claim.fingerprint, in_place.described(workload) if operation.in_place else None)
        if self._has_summary and (inputs := summary.of_inputs(workload)):
            figures = summary.figures_if_unchanged(workload, inputs) if claim.resumed else None
            tally.counts[self.number, _INPUTS if figures is None else _UNCHANGED] = inputs
            tally.counts.update({(self.number, "survey", name): value for name, value in (figures or {}).items()})

    @cached_property
    def _has_summary(self) -> bool:
        return not self.settings.trust_receipts and summary.is_possible(self.workload)

    def _resumed(self, state: Tally) -> bool:
        return state.claims[self.number].resumed and not state.counts[self.number, _UNCHANGED]

    def _survey(self, stage: Stage, task: Task, state: Tally, tally: Tally, stop: Stop) -> None:
        found, claim = receipts.candidates(self.workload, stage, task), state.claims[self.number]
        receipt = current_or_renewed(
            self.workload, stage, found, claim, self.settings, tally.counts, stop, need_scratch=False
        )
        if receipt is None:
            tally.add(Tally(stale={self.number: task.box}))
        else:
            self._count(receipt, "survey", tally)

    def _stale(self, state: Tally) -> Box | bool:
        """Where tasks may have to run: in a box, everywhere or nowhere."""
        claim, use = state.claims[self.number], self.workload.operation.scratch_use
        if state.counts[self.number, _UNCHANGED]:
            return False
        if use is None or not claim.resumed:
            return not claim.finished
        if use == "temporary":
            return state.stale.get(self.number, False)
        # Each receipt may be good and the set still mixed, if a run stopped between stages.
        return self.number in state.stale or self._seal(state, "survey") != claim.seal

    def _has_work(self, state: Tally) -> bool:
        return self._stale(state) is not False

    def _run(self, stage: Stage, task: Task, state: Tally, tally: Tally, stop: Stop) -> None:
        stale = self._stale(state)
        if not isinstance(stale, Box) or stage.reach(stale).overlaps(task.box):
            assignment = Assignment(self.workload, stage, task, state.claims[self.number])
            self._count(run_tasks([assignment], self.settings, tally.counts, stop)[0], "run", tally)

    def _close(self, index: int, state: Tally, tally: Tally, stop: Stop) -> None:
        workload, claim = self.workload, state.claims[self.number]
        record = claims.check(workload.home, claim)
        workload.operation.finish()
        for function in workload.operation.functions:
            function.provider.release()
        source = "run" if self._has_work(state) else "survey"
        seal = claim.seal if state.counts[self.number, _UNCHANGED] else self._seal(state, source)
        claims.finish(workload.home, claim, seal, claims.blocks_of(workload.operation, workload.region))
        if inputs := state.counts[self.number, _INPUTS]:
            summary.save(workload, inputs, state.counts[self.number, f"{source} wrote"], self.figures(state))
        if record[-1].epoch == claim.epoch:  # A later twin may still be using the scratch.
            if workload.stagings:
                workload.scratch.clear(STAGED)
            kept = workload.scratch.name if workload.operation.scratch_use == "kept" else None
            for name in set(workload.scratch_area.names()) - {kept}:
                if workload.scratch_area.locate(name) not in self._intermediates:
                    workload.scratch_area.clear(name)

    def _count(self, receipt: Receipt, source: str, tally: Tally) -> None:
        tally.counts.update({(self.number, source, name): value for name, value in receipt.figures.items()})
        if self.workload.operation.scratch_use == "kept":
            tally.counts[self.number, source] += int(receipt.seal, 16)
        if self._has_summary:
            tally.counts[self.number, f"{source} wrote"] += summary.of_receipt(receipt)

    def _seal(self, state: Tally, source: str) -> str:
        return f"{state.counts[self.number, source]:x}"
