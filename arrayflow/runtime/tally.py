"""What tasks report. Tallies add up in any order, and the sum so far is all that a stage gets from the last."""

from __future__ import annotations

import pickle
import traceback
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import cloudpickle

from arrayflow.geometry import Box
from arrayflow.runtime.claims import Claim

MOST_FAILURES = 50
"""A worker gives up on its tasks after this many have failed, and an error lists no more."""

MOST_PROBLEMS = 10_000


@dataclass(frozen=True, slots=True)
class Failure:
    where: str | None  # the task, or None if the run could not start or end
    cause: Exception

    def __reduce__(self) -> tuple[object, ...]:
        cause = self.cause
        if cause.__traceback__ and not getattr(cause, "__notes__", None):
            cause.add_note("On the worker:\n" + "".join(traceback.format_tb(cause.__traceback__)).rstrip())
        try:
            pickled = cloudpickle.dumps(cause)
        except Exception:
            pickled = b""
        return _restore, (self.where, pickled, f"{type(cause).__name__}: {cause}")


def _restore(where: str | None, pickled: bytes, text: str) -> Failure:
    try:
        return Failure(where, pickle.loads(pickled))
    except Exception:
        # An exception that cannot make the trip must not hide the failure that it stands for.
        return Failure(where, RuntimeError(text))


@dataclass(slots=True)
class Tally:
    """The dicts are by the job's number in its plan."""

    counts: Counter[Hashable] = field(default_factory=Counter)
    claims: dict[int, Claim] = field(default_factory=dict)
    stale: dict[int, Box] = field(default_factory=dict)  # around the tasks that a survey found not done
    failures: list[Failure] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    started: float = float("inf")

    def add(self, other: Tally) -> Tally:
        self.counts.update(other.counts)
        self.claims.update(other.claims)
        for job, box in other.stale.items():
            self.stale[job] = box.hull(self.stale.get(job, box))
        self.failures += other.failures[: MOST_FAILURES - len(self.failures)]
        self.problems += other.problems[: MOST_PROBLEMS - len(self.problems)]
        self.started = min(self.started, other.started)
        return self


def total(tallies: Iterable[Tally]) -> Tally:
    result = Tally()
    for tally in tallies:
        result.add(tally)
    return result
