"""What `run`, `status`, `verify` and `clean` return."""

from __future__ import annotations

from collections import Counter
from dataclasses import astuple, dataclass

from arrayflow import markup
from arrayflow.geometry.sizes import format_bytes

COUNTERS = ("tasks_run", "objects_written", "bytes_read", "bytes_written", "scratch_bytes", "conflicts", "retries")
"""The figures of a report that tasks count as they go."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """Bytes are those of arrays as stored, after compression. Scratch is counted apart, and receipts not at all."""

    tasks_run: int
    tasks_skipped: int
    objects_written: int
    bytes_read: int
    bytes_written: int
    scratch_bytes: int
    conflicts: int
    retries: int
    seconds: float

    results: dict[str, dict[str, int]]
    """The figures of each step that has any, by its name in the job file or else by its target."""

    @property
    def result(self) -> dict[str, int]:
        """The figures of the last step that has any, such as {"objects": 14813}."""
        return next(reversed(self.results.values()), {})

    def __str__(self) -> str:
        lines = [
            f"{self.tasks_run:,} tasks run and {self.tasks_skipped:,} skipped in {self.seconds:.1f} s; "
            f"read {format_bytes(self.bytes_read)}, wrote {format_bytes(self.bytes_written)} "
            f"in {self.objects_written:,} stored objects"
        ]
        for step, figures in self.results.items():
            lines.append(f"{step}: {_spelled(figures)}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        facts = [
            ("tasks", f"{self.tasks_run:,} run, {self.tasks_skipped:,} skipped"),
            ("read", format_bytes(self.bytes_read)),
            ("wrote", f"{format_bytes(self.bytes_written)} in {self.objects_written:,} stored objects"),
            *([("scratch", format_bytes(self.scratch_bytes))] if self.scratch_bytes else []),
            *((name, f"{count:,}") for name in ("conflicts", "retries") if (count := getattr(self, name))),
            *((step, _spelled(figures)) for step, figures in self.results.items()),
        ]
        return markup.card(f"Done in {self.seconds:.1f} s", markup.table(facts))


def _spelled(figures: dict[str, int]) -> str:
    return ", ".join(f"{value:,} {name}" for name, value in figures.items())


@dataclass(frozen=True)
class Status:
    """Counts of tasks, each judged by its own inputs as they are now. Printing it shows the steps and the reasons.

    A stale task has run, but something has changed since. A missing one has not run. Two are equal if their counts are.
    """

    done: int
    stale: int
    missing: int

    @property
    def steps(self) -> dict[str, Status]:
        """The status of each step, by its name in the job file or else by its target."""
        return dict(vars(self).get("_steps", {}))

    @property
    def reasons(self) -> dict[str, int]:
        """Why tasks are stale, with the number of tasks for each reason. A task may have several."""
        return dict(vars(self).get("_reasons", {}))

    def __str__(self) -> str:
        steps, lines = self.steps, [self._counts]
        for name, step in steps.items() if len(steps) > 1 else [("", self)]:
            lines += [f"{name}: {step._counts}"] * bool(name)
            lines += [f"  {count:,} stale: {reason}" for reason, count in step.reasons.items()]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        facts = []
        for name, step in self.steps.items():
            facts += [(name, step._counts), *((f"{count:,} stale", reason) for reason, count in step.reasons.items())]
        return markup.card(self._counts, markup.table(facts))

    @property
    def _counts(self) -> str:
        return f"{self.done:,} done, {self.stale:,} stale, {self.missing:,} missing"


def step_status(done: int, stale: int, missing: int, reasons: dict[str, int]) -> Status:
    """The reasons and steps are no fields, so that `dataclasses.astuple` of a Status is its three counts."""
    status = Status(done, stale, missing)
    vars(status)["_reasons"] = reasons
    return status


def total_status(steps: dict[str, Status]) -> Status:
    done, stale, missing = (sum(counts) for counts in zip(*map(astuple, steps.values()), strict=True))
    reasons = sum((Counter(step.reasons) for step in steps.values()), Counter[str]())
    status = step_status(done, stale, missing, dict(reasons.most_common()))
    vars(status)["_steps"] = steps
    return status


@dataclass(frozen=True, slots=True)
class Verification:
    """What `verify` found. `problems` has a line for each object that is missing, altered or stale, up to 10,000."""

    problems: list[str]
    problem_count: int

    @property
    def ok(self) -> bool:
        return not self.problem_count


@dataclass(frozen=True, slots=True)
class Cleaning:
    """How many files of each kind were removed."""

    scratch: int
    temporary: int
    markers: int
