"""What tasks report. Tallies add up in any order, and the sum so far is all that a stage gets from the last."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from arrayflow.geometry import Box
from arrayflow.runtime.claims import Claim
from arrayflow.runtime.failures import Failure

MOST_FAILURES = 50
"""A worker gives up on its tasks after this many have failed, and an error lists no more."""

MOST_PROBLEMS = 10_000


@dataclass(slots=True)
class Tally:
    """`claims` and `stale` are by the workload's number in its plan."""

    counts: Counter[Hashable] = field(default_factory=Counter)
    claims: dict[int, Claim] = field(default_factory=dict)
    stale: dict[Hashable, Box] = field(default_factory=dict)  # around the tasks that a survey found not done
    done: Counter[int] = field(default_factory=Counter)  # the tasks that did not fail, by the number of their phase
    failures: list[Failure] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    started: float = float("inf")

    def add(self, other: Tally) -> Tally:
        self.counts.update(other.counts)
        self.done.update(other.done)
        self.claims.update(other.claims)
        for workload, box in other.stale.items():
            self.stale[workload] = box.hull(self.stale.get(workload, box))
        self.failures += other.failures[: MOST_FAILURES - len(self.failures)]
        self.problems += other.problems[: MOST_PROBLEMS - len(self.problems)]
        self.started = min(self.started, other.started)
        return self


def total(tallies: Iterable[Tally]) -> Tally:
    result = Tally()
    for tally in tallies:
        result.add(tally)
    return result
