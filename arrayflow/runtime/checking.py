"""The schedules of `status` and `verify`."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

from arrayflow.array.access_log import Stamp
from arrayflow.array.io_context import IOContext
from arrayflow.errors import PlanError
from arrayflow.identity.encoding import checksum
from arrayflow.runtime import claims, in_place, receipts
from arrayflow.runtime.bundle import Bundle
from arrayflow.runtime.claims import Claim
from arrayflow.runtime.reasons import Reasons
from arrayflow.runtime.receipts import Receipt
from arrayflow.runtime.renewal import Comparison
from arrayflow.runtime.reports import Status, Verification, step_status, total_status
from arrayflow.runtime.schedule import Phase, Schedule, Stop, over_tasks
from arrayflow.runtime.stage import Stage, Task
from arrayflow.runtime.tally import Tally
from arrayflow.runtime.task_runner import Settings, first_current
from arrayflow.runtime.workload import Workload
from arrayflow.stores import Store
from arrayflow.stores.concurrency import for_each


class StatusCheck(Schedule[Status]):
    def _step(self, members: list[tuple[int, Workload]]) -> list[Phase]:
        # Intermediate workloads count towards the step that reads them.
        names = [_name(members[-1][1] if workload.operation.is_intermediate else workload) for _, workload in members]
        return self._in_turn(
            [(workload, self._phases(workload, name)) for (_, workload), name in zip(members, names, strict=True)]
        )

    def _phases(self, workload: Workload, step: str) -> list[Phase]:
        standing, reasons = cache(partial(application, workload)), Reasons(workload, self.settings.run)

        def check(stage: Stage, task: Task, state: Tally, tally: Tally, stop: Stop) -> None:
            (claim, refusal), found = standing(), receipts.candidates(workload, stage, task)
            tally.counts[step, verdict := state_of(workload, found, claim, self.settings)] += 1
            if verdict == "stale":
                tally.counts.update(
                    (step, "because", each) for each in ([refusal] if refusal else reasons.of(*found[0]))
                )

        return [
            over_tasks(
                f"{workload.operation.label} status",
                workload,
                workload.stages,
                check,
                tasks_per_core=workload.tasks_per_core(),
            )
        ]

    def _result(self, tally: Tally) -> Status:
        counts = tally.counts
        reasons: dict[str, dict[str, int]] = {
            _name(workload): {} for workload in self.workloads if not workload.operation.is_intermediate
        }
        for key, count in sorted(counts.items(), key=lambda each: (-each[1], str(each[0]))):
            if isinstance(key, tuple) and key[1] == "because":
                reasons[key[0]][key[2]] = count
        return total_status(
            {
                step: step_status(counts[step, "done"], counts[step, "stale"], counts[step, "missing"], own)
                for step, own in reasons.items()
            }
        )


class Verify(Schedule[Verification]):
    def _step(self, members: list[tuple[int, Workload]]) -> list[Phase]:
        return self._in_turn([(workload, self._phases(workload)) for _, workload in members])

    def _phases(self, workload: Workload) -> list[Phase]:
        standing = cache(partial(application, workload))

        def check(stage: Stage, task: Task, state: Tally, tally: Tally, stop: Stop) -> None:
            problems = _problems(workload, stage, task, standing()[0], self.settings.run)
            tally.counts["problems"] += len(problems)
            tally.add(Tally(problems=problems))

        def check_metadata(index: int, state: Tally, tally: Tally, stop: Stop) -> None:
            for target in workload.operation.outputs:
                if lost := target.lost_metadata():
                    tally.counts["problems"] += 1
                    tally.problems.append(f"missing: {lost}")

        stages = [stage for stage in workload.stages if stage.count and stage.task(0).written_boxes]
        label = f"{workload.operation.label} verify"
        return [
            Phase(f"{label} metadata", 1, check_metadata, has_tasks=False),
            over_tasks(
                label, workload, stages, check, tasks_per_core=workload.tasks_per_core(workload.stages[-1]), turn=1
            ),
        ]

    def _result(self, tally: Tally) -> Verification:
        return Verification(sorted(tally.problems), tally.counts["problems"])


def state_of(workload: Workload, found: list[tuple[Task, Receipt]], claim: Claim | None, settings: Settings) -> str:
    done = (claim and claim.finished) or first_current(workload, found, claim, settings, need_scratch=False)
    return "done" if done else "stale" if found else "missing"


def _name(workload: Workload) -> str:
    """Its name in the job file, or else its target."""
    whole = workload.operation.whole_step
    return whole.step or (whole.store if isinstance(whole, Bundle) else workload.operation.outputs[0].folder).url


def application(workload: Workload) -> tuple[Claim | None, str]:
    """For an in-place workload: the application that a run would continue, or else why a run would be refused."""
    if not workload.operation.in_place:
        return None, ""
    record = claims.read_claims(workload.home)
    try:
        return claims.standing(record, in_place.recognise(workload, record, "", again=False)), ""
    except PlanError as refusal:
        return None, str(refusal)


def _problems(workload: Workload, stage: Stage, task: Task, claim: Claim | None, run: str) -> list[str]:
    def is_current(owner: Task, receipt: Receipt) -> bool:
        is_same_plan = receipts.is_signed(workload, owner, receipt, claim)
        if workload.operation.in_place:
            return is_same_plan
        comparison = Comparison(workload, receipt, run, IOContext(threads=1, spare=0), need_scratch=False)
        return comparison.is_for(owner) and comparison.has_inputs(is_same_plan=is_same_plan)

    found = receipts.candidates(workload, stage, task)
    if outcomes := [_compare(workload, stage, task, *each) for each in found if is_current(*each)]:
        return min(outcomes, key=len)
    verdict = "stale" if found else "missing"
    return [f"{verdict}: {each.url}/{key}" for each, keys in workload.operation.written(task) for key in keys]


def _compare(workload: Workload, stage: Stage, task: Task, owner: Task, receipt: Receipt) -> list[str]:
    """Read the task's objects, and compare them with the receipt that `owner` left."""
    problems: list[str] = []
    outputs = {name: dict(table) for name, table in receipt.outputs.items()}
    for output, keys in workload.operation.written(task):
        stamps = outputs.get(workload.names[output.identity], {})
        if output is workload.operation.table:
            keys = {*keys, *stamps}  # Only the receipt knows the names of some of a table's objects.

        def compare(key: str, store: Store = output.objects, stamps: dict[str, Stamp] = stamps) -> None:
            entry, stamp = store.get(key), stamps.get(key, Stamp("unknown"))
            if stamp.checksum is None and entry.version == stamp.version:
                return
            if entry.version and checksum(entry.data) == stamp.checksum:
                return
            problems.append(f"{'altered' if entry.version else 'missing'}: {store.locate(key)}")
            if entry.version == stamp.version:
                # The damage left the version as it was, so only the receipt can tell the next run of it.
                stamps[key] = stamp._replace(version="damaged")

        fitting = workload.operation.budget // max(output.object_bytes, 1)
        for_each(compare, keys, min(output.store.read_concurrency, fitting))
    if outputs != receipt.outputs:
        receipts.save(workload, stage, owner, replace(receipt, outputs=outputs))
    return problems
