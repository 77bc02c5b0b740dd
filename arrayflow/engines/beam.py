"""Runs a schedule as a Beam pipeline, whose size depends only on the number of stages.

The tally so far is the one element of a PCollection. A splittable DoFn expands it into a stage's tasks on the
workers, and a global combine of their tallies is the barrier before the next stage.
"""

from __future__ import annotations

import base64
import functools
import itertools
import logging
import os
import pickle
import re
import tempfile
import time
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.io.restriction_trackers import OffsetRange, OffsetRestrictionTracker
from apache_beam.metrics import Metrics, MetricsFilter
from apache_beam.options.pipeline_options import DirectOptions, GoogleCloudOptions, PipelineOptions, StandardOptions

from arrayflow.engines.progress import Progress, showing
from arrayflow.errors import ConfigError, TaskError, Terminated
from arrayflow.expr.resources import beam_hints
from arrayflow.runtime.engine import Placement
from arrayflow.runtime.reports import COUNTERS
from arrayflow.runtime.schedule import R, Schedule, task_error
from arrayflow.runtime.tally import MOST_FAILURES, Tally, total

NAMESPACE = "arrayflow"
POLL_SECONDS = 15.0
_PROGRESS, _TALLY = "arrayflow-progress", "tally"
_FIRST_SPLITS = 1000

_labels = itertools.count(1)


def unique_label(name: str) -> str:
    """Beam refuses two transforms with one label, and one pipeline may well have two of ours."""
    return f"{name} {next(_labels)}"


def after(start: Any) -> Any:
    """A PCollection of one None. If `start` is a PCollection, that comes once it is complete."""
    if not isinstance(start, beam.PCollection):
        return start.pipeline | "Start" >> beam.Create([None], reshuffle=False)
    if not start.is_bounded:
        raise ConfigError("an unbounded PCollection is never complete, so nothing can wait for it; use a batch job")
    return (
        start
        | "Forget" >> beam.Map(_nothing)
        | "One window" >> beam.WindowInto(beam.window.GlobalWindows())
        | "Wait" >> beam.CombineGlobally(_nothing)
    )


class OverIndices(beam.DoFn, beam.RestrictionProvider):  # type: ignore[misc]
    """A splittable DoFn over a range of numbers."""

    def create_tracker(self, indices: OffsetRange) -> OffsetRestrictionTracker:
        return OffsetRestrictionTracker(indices)

    def split(self, element: Any, indices: OffsetRange) -> Iterator[OffsetRange]:
        yield from indices.split(max(-(-indices.size() // _FIRST_SPLITS), 1))

    def restriction_size(self, element: Any, indices: OffsetRange) -> int:
        return int(indices.size())


class RunSchedule(beam.PTransform):  # type: ignore[misc]
    """Yields the schedule's result, and fails the pipeline if tasks failed."""

    def __init__(self, schedule: Schedule[Any], mailbox: str = "", ticks: str = "") -> None:
        """If they are given, the tally goes to the file `mailbox`, and local workers note their progress in `ticks`."""
        super().__init__(
            unique_label(f"arrayflow {schedule.workloads[-1].operation.whole_step.label.replace('/', ' ')}")
        )
        self._schedule, self._mailbox, self._ticks = schedule, mailbox, ticks

    def expand(self, start: Any) -> Any:
        pickled = pickle.dumps(self._schedule)
        state = after(start) | "Begin" >> beam.Map(_begin)
        for number, phase in enumerate(self._schedule.phases):
            label, runner = f"{number} {phase.name.replace('/', ' ')}", _RunPhase(pickled, number, self._ticks)
            hints = beam_hints(phase.resources)
            if phase.count <= 1:  # There is nothing to spread, and a barrier takes a runner's time.
                state = state | label >> beam.Map(_run_alone, pickled, number, self._ticks).with_resource_hints(**hints)
                continue
            tallies = state | label >> beam.ParDo(runner).with_resource_hints(**hints)
            state = (
                (state, tallies)
                | f"{label}: gather" >> beam.Flatten()
                | f"{label}: sum" >> beam.CombineGlobally(total).without_defaults()
            )
        return state | "Report" >> beam.Map(_conclude, pickled, self._mailbox)


class _RunPhase(OverIndices):
    def __init__(self, pickled: bytes, number: int, ticks: str) -> None:
        self._pickled, self._number, self._ticks = pickled, number, ticks

    def initial_restriction(self, state: Tally) -> OffsetRange:
        return OffsetRange(0, _load(self._pickled).phases[self._number].size(state))

    def process(self, state: Tally, tracker: Any = beam.DoFn.RestrictionParam()) -> Iterator[Tally]:  # noqa: B008
        tally, index = Tally(), tracker.current_restriction().start
        while tracker.try_claim(index):
            tally.add(_run_counted(self._pickled, self._number, self._ticks, index, state))
            # Past too many failures, a claim beyond the end tells Beam that the rest is given up.
            index = tracker.current_restriction().stop if len(tally.failures) >= MOST_FAILURES else index + 1
        yield tally


def _run_counted(pickled: bytes, number: int, ticks: str, index: int, state: Tally) -> Tally:
    phase = _load(pickled).phases[number]
    result = phase.run([index], state)
    for name in (*COUNTERS, "tasks_failed"):
        Metrics.counter(NAMESPACE, name).inc(result.counts[name])
    if phase.has_tasks and not result.counts["tasks_run"] and not result.failures:
        Metrics.counter(NAMESPACE, "tasks_skipped").inc()
    Metrics.counter(_PROGRESS, str(number)).inc()
    with suppress(OSError), open(os.open(ticks, os.O_WRONLY | os.O_APPEND), "w") as file:
        file.write(f"{number}\n")
    return result


def _run_alone(state: Tally, pickled: bytes, number: int, ticks: str) -> Tally:
    indices = range(_load(pickled).phases[number].size(state))
    return total([state, *(_run_counted(pickled, number, ticks, index, state) for index in indices)])


def execute(schedule: Schedule[R], placement: Placement) -> R:
    """A pipeline cannot return a value, so a run's report comes back in its record.

    A record holds only text, and `status` and `verify` write none. So where there is no report, the last step leaves
    the tally in Beam's temporary folder. That brings back the exceptions themselves.
    """
    options = _options(placement)
    # The local runner gives no metrics until it has ended, and no other runner's workers see our files.
    is_local = bool(re.search("fnapi|direct", str(options.view_as(StandardOptions).runner), re.IGNORECASE))
    with tempfile.TemporaryDirectory() as folder, showing(schedule, placement.progress) as progress:
        shared = folder if is_local else options.view_as(GoogleCloudOptions).temp_location or folder
        mailbox = FileSystems.join(shared, f"arrayflow-tally-{uuid.uuid4().hex}")
        ticks = os.path.join(folder, "ticks") if is_local and progress.is_shown else ""
        pipeline = beam.Pipeline(options=options)
        _ = pipeline | RunSchedule(schedule, mailbox, ticks)
        result, error = None, None
        try:
            result = _run_pipeline(pipeline, ticks, progress)
        except Exception as failure:
            if interrupt := _interrupt_behind(failure):
                raise interrupt from None
            error = failure
        if (record := schedule.recorded()) and record.report and not error:
            return cast(R, record.report)
        tally = _collect(mailbox, result)
    if tally is not None:
        return schedule.conclude(tally)
    if record and record.state == "failed" and record.failures:
        raise task_error(record.failed, [(f"{each.stage} {each.box}", each.error) for each in record.failures])
    raise error or TaskError(
        "the Beam job ended, but no result came back; see the runner's log and plan.status(), "
        "and pass a --temp_location that both the workers and this machine reach"
    )


def _interrupt_behind(error: BaseException | None) -> BaseException | None:
    """The local runner works in this thread, and turns Ctrl-C and SIGTERM into errors of its own."""
    while error and not isinstance(error, KeyboardInterrupt | Terminated):
        error = error.__context__
    return error


def _is_no_interrupt(record: logging.LogRecord) -> bool:
    return not (record.exc_info and _interrupt_behind(record.exc_info[1]))


def _run_pipeline(pipeline: beam.Pipeline, ticks: str, progress: Progress) -> Any:
    logging.getLogger("apache_beam.runners.common").addFilter(_is_no_interrupt)
    if ticks:
        progress.poll = _following_file(ticks, progress)
    result = pipeline.run()
    if not ticks:
        progress.poll = _following_metrics(result, progress)
    try:
        result.wait_until_finish()
    except (KeyboardInterrupt, SystemExit):
        with suppress(Exception):  # Not every runner can cancel, and the job may just have ended.
            result.cancel()
        raise
    _follow_metrics(result, progress)
    return result


def _following_file(ticks: str, progress: Progress) -> Callable[[], None]:
    Path(ticks).touch()
    position = 0

    def poll() -> None:
        nonlocal position
        with suppress(FileNotFoundError), open(ticks) as file:
            file.seek(position)
            for number, count in sorted(Counter(map(int, file.read().split())).items()):
                progress.advance(number, count)
            position = file.tell()

    return poll


def _following_metrics(result: Any, progress: Progress) -> Callable[[], None]:
    due = 0.0

    def poll() -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + POLL_SECONDS
            _follow_metrics(result, progress)

    return poll


def _follow_metrics(result: Any, progress: Progress) -> None:
    with suppress(Exception):  # A runner has none before the job has started, and a run must not fail over its bar.
        counters = result.metrics().query(MetricsFilter().with_namespace(_PROGRESS))["counters"]
        progress.reach({int(each.key.metric.name): each.attempted or each.committed for each in counters})


def _begin(_: None) -> Tally:
    return Tally()


def _nothing(_: Any) -> None:
    """Stands for any element, and for any number of them."""


def _options(placement: Placement) -> PipelineOptions:
    given = placement.options
    if isinstance(given, str):
        raise ConfigError(f"options={given!r} must be a list of Beam's flags, such as ['--runner=DataflowRunner']")
    options = given if isinstance(given, PipelineOptions) else PipelineOptions(list(given or ()))
    standard = options.view_as(StandardOptions)
    # Left to itself, Beam tries to download a runner.
    standard.runner = standard.runner or "FnApiRunner"
    if "daskrunner" in str(standard.runner).lower():
        raise ConfigError("Beam's DaskRunner drops branches of a pipeline without an error; use engine='dask'")
    if placement.workers is not None:
        options.view_as(DirectOptions).direct_num_workers = placement.workers
    return options


@functools.lru_cache(maxsize=4)
def _load(pickled: bytes) -> Schedule[Any]:
    schedule: Schedule[Any] = pickle.loads(pickled)
    return schedule


def _conclude(tally: Tally, pickled: bytes, mailbox: str) -> Any:
    """If tasks have failed, this raises, and so the pipeline fails."""
    schedule = _load(pickled)
    try:
        return schedule.conclude(tally)
    finally:
        if mailbox and not ((record := schedule.recorded()) and record.report):
            _post(tally, mailbox)


def _post(tally: Tally, mailbox: str) -> None:
    packed = zlib.compress(pickle.dumps(tally))
    with suppress(Exception), FileSystems.create(mailbox) as file:  # Each of Beam's file systems has its own errors.
        file.write(packed)
    # For runners such as Flink, which need no shared folder. Dataflow's client drops this kind of metric.
    Metrics.string_set(NAMESPACE, _TALLY).add(base64.b85encode(packed).decode())


def _collect(mailbox: str, result: Any) -> Tally | None:
    packed = []
    with suppress(Exception):
        with FileSystems.open(mailbox) as file:
            packed.append(file.read())
        FileSystems.delete([mailbox])
    if result and not packed:
        for metric in result.metrics().query(MetricsFilter().with_name(_TALLY)).get("string_sets", ()):
            packed += map(base64.b85decode, metric.committed or metric.attempted)
    return cast(Tally, pickle.loads(zlib.decompress(packed[0]))) if packed else None
