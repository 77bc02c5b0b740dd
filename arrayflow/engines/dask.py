"""Runs a schedule as a Dask graph. A key is a batch of tasks, so the graph stays small for any array."""

from __future__ import annotations

import logging
import pickle
import re
import signal
import threading
import time
import uuid
import weakref
from collections import defaultdict
from contextlib import ExitStack, suppress
from typing import Any, cast

import dask.config
import distributed
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from arrayflow.engines.dask_crashes import Isolation, Workers
from arrayflow.engines.progress import Progress, showing
from arrayflow.errors import ConfigError, TaskError, warn
from arrayflow.expr.resources import dask_resources
from arrayflow.runtime.engine import Placement
from arrayflow.runtime.schedule import R, Schedule
from arrayflow.runtime.tally import Tally, total

PATIENCE_SECONDS = 60.0
_WATCH_SECONDS = 5.0
_MOST_BATCHES = 50_000
_FAN_IN = 64
_MOST_STARTS = 3
_REPORT_SECONDS = 0.5
_CHANNEL = "arrayflow-progress"  # All runs share it, since a scheduler keeps each one's last events for good.

_watchers: dict[str, Progress] = {}
_subscribed: weakref.WeakSet[Any] = weakref.WeakSet()


def to_delayed(schedule: Schedule[Any], concludes: bool = True, topic: str = "") -> Delayed:
    """It computes to the schedule's result, or else to its tally. Tasks report their progress under any `topic`."""
    # Random names: equal ones would let Dask take one run, or one target, for another.
    token = uuid.uuid4().hex
    plan, state = f"plan-{token}", f"start-{token}"
    layers = {plan: MaterializedLayer({plan: schedule}), state: MaterializedLayer({state: (Tally,)})}
    needs: dict[str, set[str]] = {plan: set(), state: set()}
    most = max(_MOST_BATCHES // max(sum(phase.count > 1 for phase in schedule.phases), 1), 1)
    for number, phase in enumerate(schedule.phases):
        # Dask's dashboard groups keys by the letters before the first other sign.
        stem = re.sub(r"\W+", "_", phase.name)
        name, barrier = f"{stem}-{number}{token}", f"{stem}_done-{number}{token}"
        count = min(phase.count, most)
        batches = {
            (name, i): (_run_batch, plan, number, range(i, phase.count, count), state, topic) for i in range(count)
        }
        resources = dask_resources(phase.resources)
        layers[name] = MaterializedLayer(batches, annotations={"resources": resources} if resources else None)
        layers[barrier] = MaterializedLayer(_sum_tree(barrier, [state, *batches]))
        needs[name], needs[barrier] = {plan, state}, {name, state}
        state = barrier
    report, last = f"report-{token}", _concluded if concludes else _unconcluded
    layers[report], needs[report] = MaterializedLayer({report: (last, plan, state)}), {plan, state}
    return Delayed(report, HighLevelGraph(layers, needs))


def execute(schedule: Schedule[R], placement: Placement) -> R:
    wanted = {name: n for phase in schedule.phases for name, n in dask_resources(phase.resources).items()}
    with ExitStack() as stack:
        client = _connect(placement, wanted, stack)
        progress = stack.enter_context(showing(schedule, placement.progress))
        topic = _watch(progress, client, stack) if progress.is_shown else ""
        graph = to_delayed(schedule, concludes=False, topic=topic)
        if client is None:
            tally = graph.compute()
        else:
            pickle.dumps(schedule)  # Our error for a function that cannot travel is clearer than Dask's.
            workers = _WorkerList(client, is_temporary=placement.workers is not None)
            for name, amount in wanted.items():
                if not any(worker["resources"].get(name, 0) >= amount for worker in workers().values()):
                    warn(f"no Dask worker offers {amount} {name}; the run waits until one joins")
            try:
                tally = _compute(graph, client, workers)
            except distributed.KilledWorker:
                _watchers.pop(topic, None)
                progress.restart()
                tally = Isolation(schedule.restarted(), client, workers, progress).run()
        if not tally.failures:  # The last reports may still be on their way.
            progress.reach({n: phase.size(tally) for n, phase in enumerate(schedule.phases)})
    return schedule.conclude(tally)


class _WorkerList:
    """Asks the scheduler for its workers, and speaks up when all of them have gone."""

    def __init__(self, client: Any, is_temporary: bool) -> None:
        self._client, self._is_temporary = client, is_temporary
        self._last_seen: float | None = None
        self._starts: defaultdict[str, set[int]] = defaultdict(set)  # each nanny's processes since a worker was seen

    def __call__(self) -> Workers:
        workers: Workers = self._client.scheduler_info(n_workers=-1)["workers"]
        if self._client.status == "closed":
            raise TaskError("the Dask scheduler has gone; finished work is kept, and the next run does the rest")
        if workers:
            self._last_seen = time.monotonic()
            self._starts.clear()
        elif self._is_temporary:
            if not sum(map(self._may_come_back, self._client.cluster.workers.values())):
                raise TaskError(
                    "all workers of the temporary Dask cluster have died, and none could start again; "
                    "finished work is kept, and the next run does the rest"
                )
        elif self._last_seen is not None and time.monotonic() > self._last_seen + PATIENCE_SECONDS:
            self._last_seen = None
            warn(f"the Dask cluster has had no worker for {PATIENCE_SECONDS:g} s; the run waits until one joins")
        return workers

    def _may_come_back(self, nanny: Any) -> bool:
        """A nanny closes if its worker raises as it starts. If the process just dies, it starts others without end."""
        starts = self._starts[nanny.id]
        starts.update(filter(None, [nanny.pid]))
        return nanny.status == distributed.Status.running and len(starts) <= _MOST_STARTS


def _compute(graph: Delayed, client: Any, workers: _WorkerList) -> Tally:
    future, ended = client.compute(graph), threading.Event()
    future.add_done_callback(lambda _: ended.set())
    try:
        while not ended.wait(_WATCH_SECONDS):
            workers()
        return cast(Tally, future.result())
    finally:
        future.cancel()


def _watch(progress: Progress, client: Any, stack: ExitStack) -> str:
    topic = uuid.uuid4().hex
    _watchers[topic] = progress
    stack.callback(_watchers.pop, topic, None)
    if client is not None and client not in _subscribed:
        _subscribed.add(client)
        client.subscribe_topic(_CHANNEL, lambda event: _note(*event[1]))
    return topic


def _note(topic: str, number: int, count: int) -> None:
    if progress := _watchers.get(topic):
        progress.advance(number, count)


def _connect(placement: Placement, resources: dict[str, float], stack: ExitStack) -> Any:
    """The client that was given, or a temporary cluster if `workers` was, or the current client, or None."""
    if placement.client is not None and placement.workers is not None:
        raise ConfigError("workers= starts a temporary cluster, so it cannot go with client=; leave one out")
    if isinstance(placement.client, str):
        try:
            return stack.enter_context(distributed.Client(placement.client, set_as_default=False))
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"cannot reach a Dask scheduler at {placement.client}; check the address ({error})"
            ) from error
    if placement.workers is not None:
        # By default, a cluster closes for good a worker that takes over 15 s to start again.
        stack.enter_context(dask.config.set({"distributed.deploy.lost-worker-timeout": "1000d"}))
        cluster = distributed.LocalCluster(
            n_workers=placement.workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
            resources=resources,
            scheduler_kwargs={"allowed_failures": 1},  # We find a task that kills workers with fewer deaths than Dask.
        )
        client = stack.enter_context(distributed.Client(stack.enter_context(cluster), set_as_default=False))
        client.register_worker_callbacks(_end_quietly)
        return client
    try:
        return placement.client or distributed.default_client()
    except ValueError:
        return None


def _end_quietly() -> None:
    """We close these workers. Each would print a traceback for a terminal's Ctrl-C, or for a heartbeat cut short."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("distributed.worker").addFilter(
        lambda record: "scheduler during heartbeat" not in str(record.msg)
    )


def _run_batch(schedule: Schedule[Any], number: int, indices: range, state: Tally, topic: str) -> Tally:
    unreported, last = 0, time.monotonic()

    def advance(count: int = 1) -> None:
        nonlocal unreported, last
        unreported += count
        if topic and unreported and (not count or time.monotonic() - last > _REPORT_SECONDS):
            if topic in _watchers:
                _note(topic, number, unreported)
            else:
                with suppress(ValueError):  # A scheduler of processes has no way back.
                    distributed.get_worker().log_event(_CHANNEL, (topic, number, unreported))
            unreported, last = 0, time.monotonic()

    tally = schedule.phases[number].run(indices, state, advance=advance)
    advance(0)
    return tally


def _concluded(schedule: Schedule[R], tally: Tally) -> R:
    return schedule.conclude(tally)


def _unconcluded(schedule: Schedule[Any], tally: Tally) -> Tally:
    return tally


def _sum_tree(name: str, keys: list[Any]) -> dict[Any, Any]:
    tree: dict[Any, Any] = {}
    while len(keys) > _FAN_IN:
        groups = [keys[start : start + _FAN_IN] for start in range(0, len(keys), _FAN_IN)]
        keys = [(name, len(tree) + i) for i in range(len(groups))]
        tree.update((key, (total, group)) for key, group in zip(keys, groups, strict=True))
    tree[name] = (total, keys)
    return tree
