"""The record that a run leaves beside its targets: what it holds, how it prints, and its JSON."""

from __future__ import annotations

import json
import textwrap
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Literal

from arrayflow import markup
from arrayflow.errors import CorruptDataError
from arrayflow.formats.documents import Document
from arrayflow.formats.layout import PRIVATE
from arrayflow.geometry import Box
from arrayflow.runtime.reports import Report

VERSION = 1
FOLDER = f"{PRIVATE}/runs"

State = Literal["running", "done", "failed", "stopped", "silent"]
Region = tuple[slice, ...] | dict[str, slice]


@dataclass(frozen=True, slots=True)
class FailedTask:
    """A task that failed.

    Attributes:
        stage: The name of its stage, as progress shows it.
        box: Its block, in absolute coordinates.
        region: What to pass to the step's builder as `region=` to run this task alone. It is None for a task that
            neither calls your function nor writes a block of the target, such as a merge, and in the plans for
            datasets other than `map_blocks`.
        error: The exception's type and message, with the line of your code that raised it.
        traceback: Its traceback on the worker. Credentials, and all strings in lines of code, are left out.

    Example:
        >>> from contextlib import suppress
        >>> def inverse(block):
        ...     return np.full(block.shape, 1 / int(block.min()))
        >>> plan = af.plan.map_blocks(inverse, np.array([1.0, 2, 0, 4]), "inverse.zarr", chunks=2, block=2)
        >>> with suppress(af.TaskError):
        ...     plan.run()
        >>> failure = af.runs("inverse.zarr")[-1].failures[0]
        >>> print(failure.box, failure.error)
        [2:4] ZeroDivisionError: division by zero...
    """

    stage: str
    box: Box
    region: Region | None
    error: str
    traceback: str = field(repr=False)

    def __str__(self) -> str:
        return _printable("\n".join(filter(None, [self._headline, self.traceback])))

    @property
    def _headline(self) -> str:
        advice = f"; to run it alone, pass region={_pairs(self.region)}" if self.region else ""
        return f"{self.stage} {self.box}: {self.error}{advice}"


@dataclass(frozen=True, slots=True)
class RecordedStep:
    """A step of a recorded run.

    Attributes:
        name: Its name in the job file, or else the name of its operation.
        sources: What it reads.
        target: The URL that it writes.
        tasks: How many tasks it has in this run.
        done: How many of those have been run or found done.

    Example:
        >>> report = af.plan.copy(np.ones((4, 4)), "copy.zarr", chunks=2, block=2).run()
        >>> (step,) = af.runs("copy.zarr")[-1].steps
        >>> step.name, step.done, step.tasks
        ('copy', 4, 4)
    """

    name: str
    sources: list[str]
    target: str
    tasks: int
    done: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class RunRecord:
    """One run of a plan, from `af.runs`. Printing it shows its steps, and each failure with its traceback.

    Attributes:
        id: A name for the run that sorts by its start.
        state: "running", "done", "failed", or "stopped" by Ctrl-C or SIGTERM. It is "silent" if the run has not ended
            and none of its processes has reported lately, as after `kill -9`.
        user: The account that started it.
        host: The machine that started it.
        program: The file name of the script or command.
        engine: "local", "dask" or "beam".
        started: When it was started.
        updated: When it ended, or else when it last reported.
        steps: Its steps, in the order in which they run.
        report: What `run` returned, once it is done.
        failed: How many tasks have failed.
        failures: The first 50 of those.
        error: What ended the run, if that was no task.
        slow: While it runs, a line for each task that has run far longer than the others of its stage.

    Example:
        >>> report = af.plan.copy(np.ones((4, 4)), "copy.zarr", chunks=2, block=2).run()
        >>> record = af.runs("copy.zarr")[-1]
        >>> record.state, record.engine, record.failed, record.report.tasks_run
        ('done', 'local', 0, 4)
    """

    id: str
    state: State = "running"
    user: str
    host: str
    program: str
    engine: str
    started: datetime
    updated: datetime
    steps: list[RecordedStep] = field(default_factory=list)
    report: Report | None = None
    failed: int = 0
    failures: list[FailedTask] = field(default_factory=list)
    error: str = ""
    slow: list[str] = field(default_factory=list)

    @property
    def tasks(self) -> int:
        """The tasks of all steps."""
        return sum(step.tasks for step in self.steps)

    @property
    def done(self) -> int:
        """How many tasks have been run or found done. Until the run ends, this can lag by a minute."""
        return sum(step.done for step in self.steps)

    def __repr__(self) -> str:
        failures = "".join(f"; {each.stage} {each.box}: {each.error}" for each in self.failures[:1])
        return markup.printable(f"<Run {self._headline}{failures}>")

    def __str__(self) -> str:
        lines = [f"{name}: {value}" for name, value in self._facts]
        shown: set[str] = set()
        for failure in self.failures:
            lines.append(f"failed: {failure._headline}")
            if failure.traceback and failure.traceback not in shown:
                shown.add(failure.traceback)
                lines.append(textwrap.indent(failure.traceback, "  "))
        lines += [f"and {more:,} more failed tasks" for more in [self.failed - len(self.failures)] if more > 0]
        body = textwrap.indent("\n".join(lines), "  ")
        return _printable(f"{self._headline}\n{body}")

    def _repr_html_(self) -> str:
        failures = [markup.folded(each._headline, each.traceback) for each in self.failures]
        return markup.card(self._headline, markup.table(self._facts), *failures)

    @property
    def _headline(self) -> str:
        counts = f"{self.done:,} of {self.tasks:,} tasks done" + f", {self.failed:,} failed" * bool(self.failed)
        return f"{self.started:%Y-%m-%d %H:%M:%S} UTC {self.state}: {counts}"

    @property
    def _facts(self) -> list[tuple[str, str]]:
        facts = [("started by", f"{self.user} on {self.host}, with {self.program} and the {self.engine} engine")]
        has_ended = self.state not in ("running", "silent")
        doubt = "; it was killed, or it waits for workers" * (self.state == "silent")
        facts.append(("ended" if has_ended else "last report", f"{self.updated:%Y-%m-%d %H:%M:%S} UTC{doubt}"))
        facts += [(f"step {step.name}", f"{step.done:,}/{step.tasks:,} to {step.target}") for step in self.steps]
        facts += [("report", line) for line in str(self.report).splitlines() if self.report]
        return facts + [("slow", line) for line in self.slow] + [("error", self.error)] * bool(self.error)


def brief(record: RunRecord) -> str:
    """One line, which ends with the last target."""
    return markup.printable(record._headline + "".join(f", to {step.target}" for step in record.steps[-1:]))


def now() -> datetime:
    return datetime.now(UTC)


def as_document(record: RunRecord) -> Document:
    times = {"started": record.started.isoformat(), "updated": record.updated.isoformat()}
    own = {name: getattr(record, name) for name in RunRecord.__slots__}
    parts = {
        "steps": list(map(asdict, record.steps)),
        "report": record.report and asdict(record.report),
        "failures": list(map(failure_as_document, record.failures)),
    }
    return {"version": VERSION, **own, **times, **parts}


def from_document(document: Document) -> RunRecord:
    """Fields that it does not know are ignored, so a later release can add some without a new version."""
    if document.get("version", VERSION) != VERSION:
        raise CorruptDataError("a newer arrayflow wrote it; upgrade arrayflow")
    try:
        fields = _known(RunRecord, document)
        fields.update({name: datetime.fromisoformat(fields[name]).astimezone(UTC) for name in ("started", "updated")})
        fields["steps"] = [RecordedStep(**_known(RecordedStep, step)) for step in fields["steps"]]
        fields["report"] = fields["report"] and Report(**_known(Report, fields["report"]))
        fields["failures"] = list(map(failure_from_document, fields["failures"]))
        record = RunRecord(**fields)
        str(record) + record.id  # This finds the fields that have the wrong type.
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise CorruptDataError(f"it is damaged ({error!r})") from error
    return record


def failure_as_document(failure: FailedTask) -> Document:
    return asdict(failure) | {"region": None if failure.region is None else _pairs(failure.region)}


def failure_from_document(document: Document) -> FailedTask:
    if isinstance(region := document["region"], dict):
        region = {name: slice(*pair) for name, pair in region.items()}
    elif region is not None:
        region = tuple(slice(*pair) for pair in region)
    return FailedTask(document["stage"], Box(**document["box"]), region, document["error"], document["traceback"])


def encoded(document: Document) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _printable(text: str) -> str:
    return "\n".join(map(markup.printable, text.split("\n")))


def _pairs(region: Region) -> object:
    """This form of a region works both in Python and in a job file."""
    if isinstance(region, dict):
        return {name: [each.start, each.stop] for name, each in region.items()}
    return [[each.start, each.stop] for each in region]


def _known(kind: type, document: Document) -> Document:
    return {name: value for name, value in document.items() if name in vars(kind)["__slots__"]}
