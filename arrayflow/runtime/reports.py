"""What `run`, `status`, `verify` and `clean` return."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field

from arrayflow import markup
from arrayflow.geometry.sizes import counted, format_bytes

COUNTERS = ("tasks_run", "objects_written", "bytes_read", "bytes_written", "scratch_bytes", "conflicts", "retries")
"""The figures of a report that tasks count as they go."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """What a run did, from `Plan.run`. Printing it gives a summary.

    Bytes are counted as they are stored, after compression. Receipts are not counted.

    Attributes:
        tasks_run: How many tasks did their work in this run.
        tasks_skipped: How many tasks did not need to run, such as those that were done already.
        objects_written: How many chunks or shards were stored.
        bytes_read: The bytes read from arrays.
        bytes_written: The bytes written to arrays.
        scratch_bytes: The bytes of intermediate data that were written, which `bytes_written` leaves out.
        conflicts: How often a write found that another writer had changed its object first.
        retries: How often a task, or a request to a store, was repeated after a failure.
        seconds: How long the run took.
        results: The figures of each step that has any, such as a count of objects. The key is the step's name in the
            job file, or else its target.
        overwritten: How many chunks or files the run replaced that had been changed or removed since the plan
            wrote them. The key is the folder, inside the target, that has copies of what was replaced.
        unchecked: The targets in which the run could not look for such changes. That happens when the last run there
            had other blocks, and the target is too large for one task to read all of its receipts.

    Example:
        >>> plan = af.plan.copy(np.ones((4, 4)), "copy.zarr", chunks=2, block=2)
        >>> first, second = plan.run(), plan.run()
        >>> first.tasks_run, first.objects_written
        (4, 4)
        >>> second.tasks_run, second.tasks_skipped
        (0, 4)
    """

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
    overwritten: dict[str, int] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)

    @property
    def result(self) -> dict[str, int]:
        """The figures of the last step that has any, such as {"objects": 14813}."""
        return next(reversed(self.results.values()), {})

    def __str__(self) -> str:
        lines = [
            f"{counted(self.tasks_run, 'task')} run and {self.tasks_skipped:,} skipped in {self.seconds:.1f} s; "
            f"read {format_bytes(self.bytes_read)}, wrote {format_bytes(self.bytes_written)} "
            f"in {counted(self.objects_written, 'stored object')}"
        ]
        for step, figures in self.results.items():
            lines.append(f"{step}: {_spelled(figures)}")
        return "\n".join([*lines, *overwriting(self.overwritten, self.unchecked)])

    def _repr_html_(self) -> str:
        facts = [
            ("tasks", f"{self.tasks_run:,} run, {self.tasks_skipped:,} skipped"),
            ("read", format_bytes(self.bytes_read)),
            ("wrote", f"{format_bytes(self.bytes_written)} in {counted(self.objects_written, 'stored object')}"),
            *([("scratch", format_bytes(self.scratch_bytes))] if self.scratch_bytes else []),
            *((name, f"{count:,}") for name in ("conflicts", "retries") if (count := getattr(self, name))),
            *((step, _spelled(figures)) for step, figures in self.results.items()),
            *(("warning", text) for text in overwriting(self.overwritten, self.unchecked)),
        ]
        return markup.card(f"Done in {self.seconds:.1f} s", markup.table(facts))


def overwriting(overwritten: dict[str, int], unchecked: Iterable[str]) -> list[str]:
    """The warnings about edits in a run's outputs."""
    return [
        f"the run overwrote {counted(count, 'stored object')} that had been changed or removed since the plan wrote "
        f"there, as by an edit by hand; what was there is kept in {folder}, and no later run warns of it again"
        for folder, count in overwritten.items()
    ] + [
        f"any edit by hand in {url} has been overwritten with no copy: the last run there had other blocks or another "
        "region, and the target is too large to check, or cannot be listed"
        for url in unchecked
    ]


def _spelled(figures: dict[str, int]) -> str:
    return ", ".join(f"{value:,} {name}" for name, value in figures.items())


@dataclass(frozen=True)
class Status:
    """How many of a plan's tasks are done, from `Plan.status`. Printing it shows the steps, and why tasks are stale.

    Each task is judged by its own inputs as they are now. Two statuses are equal if their counts are.

    Attributes:
        done: The tasks that have run, and whose inputs and outputs are unchanged.
        stale: The tasks that have run, but for which something has changed since.
        missing: The tasks that have not run.

    Example:
        >>> source = af.create("source.zarr", (4, 4), dtype="uint8", chunks=2)
        >>> plan = af.plan.copy(source, "copy.zarr", block=2)
        >>> report = plan.run()
        >>> source[0, 0] = 1
        >>> plan.status()
        Status(done=3, stale=1, missing=0)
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
    """What `Plan.verify` found.

    Attributes:
        problems: A line for each object that is missing, altered or stale, up to 10,000 lines.
        problem_count: How many problems there are in all.

    Example:
        >>> plan = af.plan.copy(np.ones((4, 4)), "copy.zarr", chunks=2, block=2)
        >>> report = plan.run()
        >>> plan.verify().ok
        True
        >>> af.open("copy.zarr", "r+")[0, 0] = 5
        >>> plan.verify().problem_count
        1
    """

    problems: list[str]
    problem_count: int

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problem_count


@dataclass(frozen=True, slots=True)
class Cleaning:
    """How many files of each kind `af.clean` or `Plan.clean` removed.

    Attributes:
        scratch: Files of intermediate data.
        temporary: Files that killed writers left behind.
        markers: Old records that an `update` or an in-place plan has changed a chunk.

    Example:
        >>> af.create("a.zarr", 4, dtype="uint8", chunks=2).update(lambda values: values + 1)
        >>> af.clean("a.zarr", marker_days=0).markers
        2
    """

    scratch: int
    temporary: int
    markers: int
