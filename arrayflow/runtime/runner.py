"""The one function that runs a task, whatever the engine."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from arrayflow.array.commit import OvertakenError
from arrayflow.array.limits import Cancelled
from arrayflow.array.trace import Trace
from arrayflow.errors import ArrayflowError, ConflictError, TransientError
from arrayflow.runtime import receipts, renewal
from arrayflow.runtime.attempt import Attempt, MissingScratchError
from arrayflow.runtime.claims import Claim
from arrayflow.runtime.job import Job
from arrayflow.runtime.operation import Stage, Task
from arrayflow.runtime.receipts import Receipt
from arrayflow.stores import retry

_TRANSIENT_RETRIES = 2


@dataclass(frozen=True, slots=True)
class Settings:
    run: str  # random, and the same for every copy of a task that one run makes
    retries: int = 0
    trust_receipts: bool = False
    again: bool = False
    started: float = math.inf  # when `Plan.run` was called, if that is how the run began


class Assignment(NamedTuple):
    """One task, with all that it takes to run it."""

    job: Job
    stage: Stage
    task: Task
    claim: Claim


def run_tasks(
    assignments: Sequence[Assignment], settings: Settings, counts: Counter[Hashable], stop: threading.Event | None
) -> list[Receipt]:
    """Make sure that each task is done, and add what that took to `counts`.

    There are several if their operations are joined. Those that are not done yet then run together, from one read.
    """
    done: dict[int, Receipt] = {}

    def until_committed() -> list[Receipt]:
        for _ in retry.attempts():
            earlier: dict[int, Receipt | None] = {}
            for number, (job, stage, task, claim) in enumerate(assignments):
                found = receipts.candidates(job, stage, task)
                if receipt := done.get(number) or current_or_renewed(job, stage, found, claim, settings, counts, stop):
                    done[number] = receipt
                else:
                    earlier[number] = found[0][1] if found else None
            try:
                attempt(earlier)
            except OvertakenError:
                continue
            except MissingScratchError:
                # A twin of this run may have finished the task, and then cleared the scratch.
                for number in earlier:
                    job, stage, task, claim = assignments[number]
                    if not (receipt := first_current(job, receipts.candidates(job, stage, task), claim, settings)):
                        raise
                    done[number] = receipt
            return [done[number] for number in range(len(assignments))]
        raise ConflictError("other writers kept changing this task's output; run the plan again when they are done")

    def attempt(earlier: dict[int, Receipt | None]) -> None:
        tries = {}
        try:
            for number, receipt in earlier.items():
                job, stage, task, claim = assignments[number]
                tries[number] = Attempt(job, claim, Trace(threads=1, spare=_spare(job, stage), stop=stop))
                tries[number].begin(task, receipt)
            together = [(assignments[n].job.operation, assignments[n].task, io) for n, io in tries.items()]
            if len(together) > 1:
                together[0][0].run_together(together)
            elif together:
                together[0][1].run(together[0][2])
            for number, io in tries.items():
                job, stage, task, _ = assignments[number]
                receipts.save(job, stage, task, made := io.end(task))
                done[number] = made
                counts["tasks_run"] += 1
        finally:
            for io in tries.values():
                counts.update(io.trace.counts)

    failures = 0
    while True:
        try:
            return until_committed()
        except Exception as error:
            if failures >= _retries_after(error, settings):
                raise
        failures += 1
        counts["retries"] += 1
        retry.wait(failures)


def _retries_after(error: Exception, settings: Settings) -> int:
    if isinstance(error, TransientError | ConnectionError | TimeoutError):
        return max(settings.retries, _TRANSIENT_RETRIES)
    return 0 if isinstance(error, ArrayflowError | Cancelled | PermissionError) else settings.retries


def current_or_renewed(
    job: Job,
    stage: Stage,
    found: list[tuple[Task, Receipt]],
    claim: Claim,
    settings: Settings,
    counts: Counter[Hashable],
    stop: threading.Event | None,
    need_scratch: bool = True,
) -> Receipt | None:
    """The receipt, if any, that shows its task done by versions or else by checksums. The latter is saved anew."""
    if done := first_current(job, found, claim, settings, need_scratch):
        return done
    for task, receipt in found:
        trace = Trace(threads=1, spare=_spare(job, stage), stop=stop)
        done = renewal.renewed(job, task, receipt, claim, trace, need_scratch)
        counts.update(trace.counts)
        if done:
            receipts.save(job, stage, task, done)
            return done
    return None


def _spare(job: Job, stage: Stage) -> int:
    return max(job.operation.budget - (stage.cost.memory or job.operation.budget), 0)


def first_current(
    job: Job, found: list[tuple[Task, Receipt]], claim: Claim | None, settings: Settings, need_scratch: bool = True
) -> Receipt | None:
    """The receipt, if any, that shows its task done by the versions of its objects."""
    for task, receipt in found:
        if receipt.signature != receipts.signature(job, task, claim):
            continue
        if job.operation.in_place:
            return receipt  # Whatever has happened to the objects since, the change was applied.
        if not receipt.has_context(job, settings.run):
            continue
        # Scratch may have been cleaned away with no change to any receipt, so that is never taken on trust.
        trusted = settings.trust_receipts and claim and receipt.epoch > claim.trusted_after
        if trusted and not (need_scratch and task.saves):
            return receipt
        if not any(receipt.changed_outputs(job, need_scratch)) and not any(receipt.changed_inputs(job, need_scratch)):
            return receipt
    return None
