"""Runs a schedule as a Beam pipeline, whose size depends only on the number of stages.

The tally so far is the one element of a PCollection. A splittable DoFn expands it into a stage's tasks on the
workers, and a global combine of their tallies is the barrier before the next stage.
"""

from __future__ import annotations

import base64
import functools
import itertools
import pickle
import uuid
import zlib
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.io.restriction_trackers import OffsetRange, OffsetRestrictionTracker
from apache_beam.metrics import Metrics, MetricsFilter
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions

from arrayflow.errors import ConfigError, TaskError
from arrayflow.runtime.plan import Placement
from arrayflow.runtime.reports import COUNTERS
from arrayflow.runtime.resources import beam_hints
from arrayflow.runtime.schedule import Phase, Schedule
from arrayflow.runtime.tally import MOST_FAILURES, Tally, total

NAMESPACE = "arrayflow"
_FIRST_SPLITS = 1000


class RunSchedule(beam.PTransform):  # type: ignore[misc]
    """Yields the schedule's result, and fails the pipeline if tasks failed."""

    _labels = itertools.count(1)

    def __init__(self, schedule: Schedule[Any], conclude: bool = True) -> None:
        # Beam refuses two transforms with one label, and one pipeline may well run two plans.
        super().__init__(f"arrayflow {schedule.jobs[-1].operation.label} {next(self._labels)}")
        self._schedule, self._conclude = schedule, conclude

    def expand(self, start: Any) -> Any:
        pickled = pickle.dumps(self._schedule)
        state = start.pipeline | "Start" >> beam.Create([Tally()], reshuffle=False)
        for number, phase in enumerate(self._schedule.phases):
            label = f"{number} {phase.name.replace('/', ' ')}"
            hints = beam_hints(phase.resources)
            if phase.count <= 1:  # There is nothing to spread, and a barrier takes a runner's time.
                state = state | label >> beam.Map(_run_alone, pickled, number).with_resource_hints(**hints)
                continue
            tallies = state | label >> beam.ParDo(_RunPhase(pickled, number)).with_resource_hints(**hints)
            state = (
                (state, tallies)
                | f"{label}: gather" >> beam.Flatten()
                | f"{label}: sum" >> beam.CombineGlobally(total).without_defaults()
            )
        return state | "Report" >> beam.Map(_conclude, pickled) if self._conclude else state


class _RunPhase(beam.DoFn, beam.RestrictionProvider):  # type: ignore[misc]
    def __init__(self, pickled: bytes, number: int) -> None:
        self._pickled, self._number = pickled, number

    def initial_restriction(self, state: Tally) -> OffsetRange:
        return OffsetRange(0, _load(self._pickled).phases[self._number].size(state))

    def create_tracker(self, indices: OffsetRange) -> OffsetRestrictionTracker:
        return OffsetRestrictionTracker(indices)

    def split(self, state: Tally, indices: OffsetRange) -> Iterator[OffsetRange]:
        yield from indices.split(max(-(-indices.size() // _FIRST_SPLITS), 1))

    def restriction_size(self, state: Tally, indices: OffsetRange) -> int:
        return int(indices.size())

    def process(self, state: Tally, tracker: Any = beam.DoFn.RestrictionParam()) -> Iterator[Tally]:  # noqa: B008
        phase, tally = _load(self._pickled).phases[self._number], Tally()
        index = tracker.current_restriction().start
        while tracker.try_claim(index):
            # Past too many failures, a claim beyond the end tells Beam that the rest is given up.
            given_up = len(tally.add(_run_counted(phase, index, state)).failures) >= MOST_FAILURES
            index = tracker.current_restriction().stop if given_up else index + 1
        yield tally


def _run_counted(phase: Phase, index: int, state: Tally) -> Tally:
    result = phase.run([index], state)
    for name in (*COUNTERS, "tasks_failed"):
        Metrics.counter(NAMESPACE, name).inc(result.counts[name])
    if phase.has_tasks and not result.counts["tasks_run"] and not result.failures:
        Metrics.counter(NAMESPACE, "tasks_skipped").inc()
    return result


def _run_alone(state: Tally, pickled: bytes, number: int) -> Tally:
    phase = _load(pickled).phases[number]
    return total([state, *(_run_counted(phase, index, state) for index in range(phase.size(state)))])


def execute(schedule: Schedule[Any], placement: Placement) -> Tally:
    name = f"tally-{uuid.uuid4().hex}"
    pipeline = beam.Pipeline(options=_options(placement))
    _ = pipeline | RunSchedule(schedule, conclude=False) | "Publish" >> beam.Map(_publish, name)
    result = pipeline.run()
    state = result.wait_until_finish()
    for metric in result.metrics().query(MetricsFilter().with_name(name))["string_sets"]:
        for text in metric.committed or metric.attempted:
            tally: Tally = pickle.loads(zlib.decompress(base64.b85decode(text)))
            return tally
    raise TaskError(f"the Beam job ended in state {state} with no report; see the runner's log, and plan.status()")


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


def _conclude(tally: Tally, pickled: bytes) -> Any:
    return _load(pickled).conclude(tally)


def _publish(tally: Tally, name: str) -> None:
    """A metric is the only way back from a pipeline to its caller that needs no shared folder."""
    Metrics.string_set(NAMESPACE, name).add(base64.b85encode(zlib.compress(pickle.dumps(tally))).decode())
