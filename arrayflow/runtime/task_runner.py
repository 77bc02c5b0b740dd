"""The one function that runs a task, whatever the engine."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from arrayflow.array.commit import OvertakenError
from arrayflow.array.io_context import IOContext
from arrayflow.array.limits import Cancelled
from arrayflow.errors import ArrayflowError, ConflictError, TransientError
from arrayflow.runtime import receipts, renewal
from arrayflow.runtime.attempt import Attempt, MissingScratchError
from arrayflow.runtime.claims import Claim
from arrayflow.runtime.receipts import Receipt
from arrayflow.runtime.stage import Stage, Task
from arrayflow.runtime.workload import Workload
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

    workload: Workload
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
            for number, (workload, stage, task, claim) in enumerate(assignments):
                found = receipts.candidates(workload, stage, task)
                if receipt := done.get(number) or current_or_renewed(
                    workload, stage, found, claim, settings, counts, stop
                ):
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
                    workload, stage, task, claim = assignments[number]
                    if not (
                        receipt := first_current(workload, receipts.candidates(workload, stage, task), claim, settings)
                    ):
                        raise
                    done[number] = receipt
            return [done[number] for number in range(len(assignments))]
        raise ConflictError("other writers kept changing this task's output; run the plan again when they are done")

    def attempt(earlier: dict[int, Receipt | None]) -> None:
        tries = {}
        try:
            for number, receipt in earlier.items():
                workload, stage, task, claim = assignments[number]
                tries[number] = Attempt(workload, claim, IOContext(threads=1, spare=_spare(workload, stage), stop=stop))
                tries[number].begin(stage, task, receipt)
            together = [(assignments[n].workload.operation, assignments[n].task, io) for n, io in tries.items()]
            if len(together) > 1:
                together[0][0].run_together(together)
            elif together:
                together[0][1].run(together[0][2])
            for number, io in tries.items():
                workload, stage, task, _ = assignments[number]
                receipts.save(workload, stage, task, made := io.end(task))
                done[number] = made
                counts["tasks_run"] += 1
        finally:
            for io in tries.values():
                counts.update(io.ctx.counts)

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
    workload: Workload,
    stage: Stage,
    found: list[tuple[Task, Receipt]],
    claim: Claim,
    settings: Settings,
    counts: Counter[Hashable],
    stop: threading.Event | None,
    need_scratch: bool = True,
) -> Receipt | None:
    """The receipt, if any, that shows its task done by versions or else by checksums. The latter is saved anew."""
    if done := first_current(workload, found, claim, settings, need_scratch):
        return done
    for task, receipt in found:
        ctx = IOContext(threads=1, spare=_spare(workload, stage), stop=stop)
        done = renewal.renewed(workload, task, receipt, claim, ctx, need_scratch)
        counts.update(ctx.counts)
        if done:
            receipts.save(workload, stage, task, done)
            return done
    return None


def _spare(workload: Workload, stage: Stage) -> int:
    return max(workload.operation.budget - (stage.cost.memory or workload.operation.budget), 0)


def first_current(
    workload: Workload,
    found: list[tuple[Task, Receipt]],
    claim: Claim | None,
    settings: Settings,
    need_scratch: bool = True,
) -> Receipt | None:
    """The receipt, if any, that shows its task done by the versions of its objects."""
    for task, receipt in found:
        if not receipts.is_signed(workload, task, receipt, claim):
            continue
        if workload.operation.in_place:
            return receipt  # Whatever has happened to the objects since, the change was applied.
        if not receipt.has_context(workload, settings.run):
            continue
        # Scratch may have been cleaned away with no change to any receipt, so that is never taken on trust.
        trusted = settings.trust_receipts and claim and receipt.epoch > claim.trusted_after
        trusted = trusted and receipt.signature == receipts.signature(workload, task, claim)
        if trusted and not (need_scratch and task.saves):
            return receipt
        if not any(receipt.changed_outputs(workload, need_scratch)) and not any(
            receipt.changed_inputs(workload, need_scratch)
        ):
            return receipt
    return None
