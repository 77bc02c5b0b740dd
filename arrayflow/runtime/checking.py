"""The schedules of `status` and `verify`."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

from arrayflow.array.attributes import writable
from arrayflow.array.trace import Stamp
from arrayflow.identity.encoding import checksum
from arrayflow.runtime import claims, receipts
from arrayflow.runtime.claims import Claim
from arrayflow.runtime.job import Job
from arrayflow.runtime.operation import Stage, Task
from arrayflow.runtime.receipts import Receipt
from arrayflow.runtime.reports import Status, Verification
from arrayflow.runtime.runner import Settings, first_current
from arrayflow.runtime.schedule import Phase, Schedule, Stop, over_tasks
from arrayflow.runtime.table import TableVolume
from arrayflow.runtime.tally import Tally
from arrayflow.stores import Store
from arrayflow.stores.lanes import for_each


class StatusCheck(Schedule[Status]):
    def _phases(self, number: int, job: Job) -> list[Phase]:
        standing = cache(partial(application, job))

        def check(stage: Stage, task: Task, state: Tally, tally: Tally, stop: Stop) -> None:
            tally.counts[state_of(job, stage, task, standing(), self.settings)] += 1

        work = over_tasks(job, job.stages, check)
        return [Phase(f"{job.operation.label} status", job.task_count, work, crowd=job.crowd())]

    def _result(self, tally: Tally) -> Status:
        return Status(tally.counts["done"], tally.counts["stale"], tally.counts["missing"])


class Verify(Schedule[Verification]):
    def _phases(self, number: int, job: Job) -> list[Phase]:
        standing = cache(partial(application, job))

        def check(stage: Stage, task: Task, state: Tally, tally: Tally, stop: Stop) -> None:
            problems = _problems(job, stage, task, standing())
            tally.counts["problems"] += len(problems)
            tally.add(Tally(problems=problems))

        def check_metadata(index: int, state: Tally, tally: Tally, stop: Stop) -> None:
            for target in job.operation.targets:
                if lost := target.lost_metadata():
                    tally.counts["problems"] += 1
                    tally.problems.append(f"missing: {lost}")

        stages = [stage for stage in job.stages if stage.count and stage.task(0).writes]
        count = sum(stage.count for stage in stages)
        label = f"{job.operation.label} verify"
        return [
            Phase(f"{label} metadata", 1, check_metadata, has_tasks=False),
            Phase(label, count, over_tasks(job, stages, check), crowd=job.crowd(job.stages[-1]), turn=1),
        ]

    def _result(self, tally: Tally) -> Verification:
        return Verification(sorted(tally.problems), tally.counts["problems"])


def state_of(job: Job, stage: Stage, task: Task, claim: Claim | None, settings: Settings) -> str:
    found = receipts.candidates(job, stage, task)
    done = (claim and claim.finished) or first_current(job, found, claim, settings, need_scratch=False)
    return "done" if done else "stale" if found else "missing"


def application(job: Job) -> Claim | None:
    """For an in-place job, the application that a run would continue."""
    operation = job.operation
    return claims.standing(claims.read_claims(job.home), operation.fingerprint) if operation.in_place else None


def _problems(job: Job, stage: Stage, task: Task, claim: Claim | None) -> list[str]:
    found = receipts.candidates(job, stage, task)
    nonce = claim.nonce if claim else None
    outcomes = [
        _compare(job, stage, task, owner, receipt)
        for owner, receipt in found
        if receipt.signature == receipts.signature(job, owner, nonce)
        and (job.operation.in_place or receipt.inputs_unchanged(job, need_scratch=False))
    ]
    if outcomes:
        return min(outcomes, key=len)
    verdict = "stale" if found else "missing"
    return [f"{verdict}: {view.volume.url}/{key}" for view, box in task.writes for key in view.keys(box)]


def _compare(job: Job, stage: Stage, task: Task, owner: Task, receipt: Receipt) -> list[str]:
    """Read the task's objects, and compare them with the receipt that `owner` left."""
    problems: list[str] = []
    outputs = {name: dict(table) for name, table in receipt.outputs.items()}
    for view, box in task.writes:
        volume = view.volume if isinstance(view.volume, TableVolume) else writable(view.volume)
        stamps = outputs.get(job.names[volume.identity], {})
        keys = {*view.keys(box), *stamps} if isinstance(volume, TableVolume) else view.keys(box)

        def compare(key: str, store: Store = volume.objects, stamps: dict[str, Stamp] = stamps) -> None:
            entry, stamp = store.get(key), stamps.get(key, Stamp("unknown"))
            if stamp.checksum is None and entry.version == stamp.version:
                return
            if entry.version and checksum(entry.data) == stamp.checksum:
                return
            problems.append(f"{'altered' if entry.version else 'missing'}: {store.locate(key)}")
            if entry.version == stamp.version:
                # The damage left the version as it was, so only the receipt can tell the next run of it.
                stamps[key] = stamp._replace(version="damaged")

        fitting = job.operation.budget // max(volume.spec.object_bytes, 1)
        for_each(compare, keys, min(volume.store.read_lanes, fitting))
    if outputs != receipt.outputs:
        receipts.save(job, stage, owner, replace(receipt, outputs=outputs))
    return problems
