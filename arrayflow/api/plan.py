"""The Plan that users hold."""

from __future__ import annotations

import math
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Literal

from arrayflow import integrations
from arrayflow.api.array import Array
from arrayflow.array.view import View
from arrayflow.errors import ArrayflowError, ConfigError, PlanError, suggest, warn
from arrayflow.expr.volume import Computed
from arrayflow.formats.nodes import read_node
from arrayflow.geometry.axes import whole_numbers
from arrayflow.identity.objects import Summarised
from arrayflow.runtime import history, upgrading
from arrayflow.runtime.bundle import Bundle
from arrayflow.runtime.checking import StatusCheck, Verify
from arrayflow.runtime.cleaning import clean_workloads
from arrayflow.runtime.context import warn_of_hidden
from arrayflow.runtime.engine import Engine, Placement, execute, load_engine
from arrayflow.runtime.explain import explain
from arrayflow.runtime.growth import grown_sources
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.ordering import order_workloads
from arrayflow.runtime.picturing import plan_html
from arrayflow.runtime.placing import placed
from arrayflow.runtime.recorder import launched
from arrayflow.runtime.records import RunRecord
from arrayflow.runtime.reports import Cleaning, Report, Status, Verification, overwriting
from arrayflow.runtime.run_schedule import Run
from arrayflow.runtime.snapshots import snapshot
from arrayflow.runtime.task_runner import Settings
from arrayflow.runtime.termination import stopping_on_sigterm
from arrayflow.runtime.thinning import thinned
from arrayflow.runtime.workload import Workload

Check = Literal["versions", "receipts"]
_LISTED_FOR_EXPLAIN = 2000  # objects, which is two requests


class Plan(Summarised):
    """How arrays are made from others. The functions of `af.plan` build one; nothing is written until it runs.

    Each finished task leaves a receipt, so a later run does only the tasks that are missing or whose inputs changed.

    Example:
        >>> plan = af.plan.copy(np.arange(6), "copy.zarr", chunks=2, block=2)
        >>> plan.task_count, plan.run().tasks_run, plan.run().tasks_run
        (3, 3, 0)
        >>> plan.output.read().tolist()
        [0, 1, 2, 3, 4, 5]
    """

    def __init__(self, operations: tuple[Operation, ...], again: Callable[[], Plan] | None = None) -> None:
        self._operations, self._again = operations, again
        self._ordered = order_workloads(operations)
        self._follow: Callable[[], Plan] | None = None
        self._always_follows = False
        self._lag = ""  # says which source it has not been able to follow

    @property
    def output(self) -> Any:
        """The target as an Array, or level 0 of a pyramid. A plan that reads it, or a view of it, runs this one first.

        For a dataset it is a lazy xarray Dataset; to chain those, give the plan itself as the source.
        For `measure` it is a pyarrow Table, for `mesh` a mapping of ids to meshes, and for samples a `samples.Table`.
        Those need the plan to have run.
        """
        step = only_step(self)
        if isinstance(step, Bundle):
            output = step.output if read_node(step.store) else step.output.before_the_run()
            return integrations.load("xarray").lazy_dataset(output)
        if step.table:
            return step.table.read()
        return Array(step.output)

    @property
    def task_count(self) -> int:
        """The tasks of all stages, with those of the plans that this one reads, before empty ones are left out."""
        return sum(workload.task_count for workload in self._workloads)

    def explain(self) -> str:
        """The stages, with their tasks, block shape, bytes, requests, scratch and peak memory a task."""
        self._renewed()
        workloads = self._workloads
        return explain(workloads, thinned(workloads, _LISTED_FOR_EXPLAIN))

    def run(
        self,
        engine: Engine = "local",
        *,
        workers: int | None = None,
        retries: int = 0,
        progress: bool | None = None,
        client: Any = None,
        options: Sequence[str] | Any = None,
        check: Check = "versions",
        again: bool = False,
    ) -> Report:
        """Do every task that is not done yet, and leave a record of the run for `af.runs`.

        Ctrl-C and SIGTERM stop it. Finished work is kept, and the next run does the rest.

        Args:
            engine: Where the tasks run: "local" on threads of this process, "dask" or "beam".
            workers: Threads for "local" (one a core by default), processes of a temporary cluster for "dask", or
                workers of the local runner for "beam".
            retries: How often to retry a task whose function fails. After a transient error, at least twice.
            progress: Whether to show it. By default, terminals and notebooks get bars, and a log gets plain lines
                once the run has lasted half a minute.
            client: For "dask", a Client or a scheduler's address.
            options: For "beam", a list of Beam's flags or a PipelineOptions.
            check: "receipts" skips each task that has a receipt, without looking whether its objects changed.
            again: Apply an in-place plan though it has finished, or though it may be one that has been applied.

        Returns:
            A Report, which counts the tasks that ran and those that were done already.

        Raises:
            TaskError: A task failed.

        Example:
            >>> plan = af.plan.copy(np.arange(6), "copy.zarr", chunks=2, block=2)
            >>> plan.run(workers=2).tasks_run
            3
        """
        run = self._run(engine, retries, check, again, deferred=False)
        with stopping_on_sigterm(), run.recorder.watching(), ExitStack() as stack:
            for function in run.functions:
                stack.enter_context(function.running())
            report = execute(run, engine, Placement(workers, progress, client, options))
        for text in overwriting(report.overwritten, report.unchecked):
            warn(text)
        return report

    def status(
        self, engine: Engine = "local", *, workers: int | None = None, client: Any = None, options: Any = None
    ) -> Status:
        """Count the tasks of each step that are done, stale and missing, and say why they are stale.

        It reads no chunk and writes nothing. So after a copy or a move it calls tasks stale that a run, which compares
        checksums, will find done.

        Args:
            engine, workers, client, options: Where to do the checking, as for `run`.

        Returns:
            A Status, with those counts.

        Example:
            >>> plan = af.plan.copy(np.arange(6), "copy.zarr", chunks=2, block=2)
            >>> plan.status().missing
            3
        """
        check = StatusCheck(self._busy(), Settings(uuid.uuid4().hex))
        return execute(check, engine, Placement(workers, False, client, options))

    def runs(self) -> list[RunRecord]:
        """`af.runs` of all of this plan's targets together, the latest last."""
        return history.latest(
            history.recorded_in({workload.home.url: workload.home for workload in self._ordered}.values())
        )

    def verify(
        self, engine: Engine = "local", *, workers: int | None = None, client: Any = None, options: Any = None
    ) -> Verification:
        """Read the output and check it against the receipts. The next run repairs what this finds.

        Args:
            engine, workers, client, options: Where to do the checking, as for `run`.

        Returns:
            A Verification, which lists the damage.

        Example:
            >>> plan = af.plan.copy(np.arange(6), "copy.zarr", chunks=2, block=2)
            >>> report = plan.run()
            >>> plan.verify().ok
            True
        """
        check = Verify(self._busy(), Settings(uuid.uuid4().hex))
        return execute(check, engine, Placement(workers, None, client, options))

    def clean(self, *, marker_days: float = 7) -> Cleaning:
        """Remove this plan's scratch, and the temporary files and old markers in its targets. No data is removed.

        Args:
            marker_days: Markers younger than this are kept. A token whose markers are gone may take effect again, so
                this must outlast any retry.

        Returns:
            A Cleaning, which counts what was removed.

        Example:
            >>> plan = af.plan.copy(np.arange(6), "copy.zarr", chunks=2, block=2)
            >>> report = plan.run()
            >>> removed = plan.clean()
            >>> plan.run().tasks_run
            0
        """
        return clean_workloads(self._workloads, marker_days)

    def to_dask(self, *, retries: int = 0, check: Check = "versions", again: bool = False) -> Any:
        """Wrap a run of the plan for a Dask graph of your own. It will run your functions as they are now.

        Args:
            retries, check, again: As for `run`.

        Returns:
            A Delayed that runs the plan and computes to its Report.

        Example:
            >>> plan = af.plan.copy(np.arange(6), "copy.zarr", chunks=2, block=2)
            >>> plan.to_dask().compute(scheduler="threads").tasks_run
            3
        """
        return load_engine("dask").to_delayed(self._run("dask", retries, check, again))

    def to_beam(self, *, retries: int = 0, check: Check = "versions", again: bool = False) -> Any:
        """Wrap a run of the plan for a Beam pipeline of your own. It will run your functions as they are now.

        Args:
            retries, check, again: As for `run`.

        Returns:
            A PTransform that runs the plan and yields its Report. Applied to a PCollection, it waits for all of that.

        Example:
            >>> import apache_beam as beam
            >>> plan = af.plan.copy(np.arange(6), "copy.zarr", chunks=2, block=2)
            >>> with beam.Pipeline("FnApiRunner") as pipeline:
            ...     reports = pipeline | plan.to_beam()
            >>> plan.output.read().tolist()
            [0, 1, 2, 3, 4, 5]
        """
        return load_engine("beam").RunSchedule(self._run("beam", retries, check, again))

    def __repr__(self) -> str:
        steps = dict.fromkeys(workload.operation.whole_step for workload in self._ordered)
        return f"<Plan {', '.join(step.label for step in steps)}: {self.task_count:,} tasks>"

    def _repr_html_(self) -> str:
        return plan_html(self._snapshot())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_follow": None, "_always_follows": False}

    def _summary(self) -> list[Any]:
        """What each step computes and where to, and the users' objects that it holds, which may change later."""
        found: list[Any] = []
        for workload in self._ordered:
            operation = workload.operation
            targets = [] if operation.is_intermediate else [each.identity for each in operation.outputs]
            held = [tuple(each.provider.current().callables) for each in operation.functions if each.fingerprints]
            found.append((operation.fingerprint, targets, workload.region, held))
        return found

    @property
    def _workloads(self) -> list[Workload]:
        return placed(self._ordered)

    def _renewed(self) -> None:
        """Build the plan again if a source has grown, and always for a dataset, whose coordinates may change."""
        if again := self._follow if self._always_follows else self._again:
            self._become(again())
        grown, obstacle = grown_sources(self._ordered), ""
        if grown and self._follow is not None:
            try:
                self._become(self._follow())
                grown = grown_sources(self._ordered)
            except (ArrayflowError, RecursionError) as error:
                obstacle = f" ({error})"
        self._lag = f"{grown[0]} since this plan was built, and the plan cannot follow it{obstacle}" if grown else ""

    def _become(self, plan: Plan) -> None:
        operations = plan._operations
        if len({operation.whole_step for operation in operations}) == 1:
            operations[0].whole_step.step = self._operations[0].whole_step.step
        self._operations, self._ordered = operations, plan._ordered

    def _busy(self, deferred: bool = False) -> list[Workload]:
        """A snapshot without the tasks that have no work. A run that comes later may find other chunks, so has all."""
        return self._snapshot(True) if deferred else thinned(self._snapshot())

    def _snapshot(self, deferred: bool = False) -> list[Workload]:
        """The workloads for one use of the plan, with its sources and functions as they are now."""
        self._renewed()
        check_targets(self._operations)
        workloads = snapshot(self._workloads, deferred=deferred)
        if self._lag:
            advice = "open the source again, and build the plan again"
            warnings.warn(f"{self._lag}, so it covers only the old part; {advice}", stacklevel=3)
        for workload in workloads:
            workload.operation.check()
            upgrading.look(workload.operation)
            warn_of_hidden(workload.operation)
            for volume in workload.operation.volumes.values():
                volume.forget()
        return workloads

    def _run(self, engine: Engine, retries: int, check: Check, again: bool, deferred: bool = True) -> Run:
        if check not in ("versions", "receipts"):
            raise ConfigError(f"check={check!r} is not known; {suggest(check, ['versions', 'receipts'])}")
        (retries,) = whole_numbers("retries", [retries], 0)
        settings = Settings(
            uuid.uuid4().hex, retries, check == "receipts", again, math.inf if deferred else time.time()
        )
        return Run(self._busy(deferred), settings, launched(settings.run, engine))


def follow_with(plan: Plan, again: Callable[[], Plan]) -> Plan:
    """Have the plan replaced by what `again` builds, whenever it finds that a source has grown."""
    plan._follow = again
    return plan


def always_following(plan: Plan) -> Plan:
    """Have a plan that follows its sources built again at each use, even if none of them has grown."""
    plan._always_follows = True
    return plan


def check_targets(operations: Sequence[Operation]) -> None:
    """Refuse a step that has no target and that no other step reads."""
    for operation in operations:
        if operation.is_intermediate:
            raise PlanError(
                f"{operation.label} has no target, so running it would leave nothing; give it one, or use it as the "
                "source of another step"
            )


def operations_of(plan: Plan) -> tuple[Operation, ...]:
    return plan._operations


def only_step(plan: Plan) -> Operation | Bundle:
    steps = list(dict.fromkeys(operation.whole_step for operation in plan._operations))
    if len(steps) != 1:
        raise PlanError(f"this plan has {len(steps)} outputs; take the output of one of its parts")
    return steps[0]


def result_view(plan: Plan, role: str) -> View:
    """The array that a plan makes, for another to read. With no target, that may be an expression."""
    step = only_step(plan)
    if isinstance(step, Bundle):
        raise ConfigError(f"{role} is one array, not a dataset; give a variable's path or Array")
    if step.table:
        raise ConfigError(f"{role} is an array, but this plan writes a table")
    target = step.targets[0]
    # NetCDF's default fill value is noted beside a stored array, and has no place in an expression.
    is_fusable = step.is_intermediate and step.region == step.main.box and target.default_fill is None
    if is_fusable and (node := step.fused()):
        return View.of(Computed(node, step.budget, step.output.spec, target.attributes))
    return step.output


def without_stored_steps(plan: Plan) -> Plan:
    """The plan, changed so that it only reads what its earlier steps store, and does not run them."""
    plan._ordered = [
        each for each in plan._ordered if each.operation.is_intermediate or each.operation in plan._operations
    ]
    return plan


def renewed(plan: Plan) -> Plan:
    plan._renewed()
    return plan


def is_renewable(plan: Plan) -> bool:
    return plan._again is not None or plan._always_follows
