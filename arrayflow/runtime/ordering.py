"""From the operations that were asked for to workloads in the order to run them."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, TypeVar

from arrayflow.array.attributes import writable
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.errors import PlanError
from arrayflow.geometry import Box
from arrayflow.runtime.operation import Operation, producer_of
from arrayflow.runtime.output import Output
from arrayflow.runtime.target import Target
from arrayflow.runtime.workload import Workload
from arrayflow.stores import Store

MOST_STEPS = 200

T = TypeVar("T")


def order_workloads(roots: tuple[Operation, ...]) -> list[Workload]:
    """Every operation after those that it reads. A region travels upstream, grown by what each step needs."""
    ordered: dict[object, Operation] = {}

    def visit(operation: Operation) -> None:
        if operation.work_key not in ordered:
            members = operation.bundle.operations if operation.bundle else [operation]
            for producer in (producer for member in members for producer in _producers(member)):
                if producer.whole_step is not operation.whole_step:
                    visit(producer)
            for member in members:
                if ordered.setdefault(member.work_key, member) is not member:
                    raise PlanError(f"two steps write to {member.outputs[0].url}; give them different targets")

    for root in roots:
        visit(root)
    written = [(output, output.box) for each in ordered.values() for output in each.outputs]
    followers = [each for leader in ordered.values() for each in leader.followers if not _clashes(each, written)]
    if (
        count := len({each.bundle or each.group or each for each in ordered.values() if not each.is_intermediate})
    ) > MOST_STEPS:
        raise PlanError(f"a plan has at most {MOST_STEPS} steps, not {count}; run them in several plans")

    ordered |= {follower.work_key: follower for follower in followers}

    # None stands for a step's whole region, which is what it runs unless all its readers are cut down.
    wanted: dict[object, Box | None] = {root.work_key: None for root in (*roots, *followers)}
    workloads = []
    for identity, operation in reversed(ordered.items()):
        demand = None if operation.in_place or operation.bundle else wanted[identity]
        region = operation.region if demand is None else operation.region.intersect(demand)
        workloads.append(Workload(operation, region))
        captured = [(base, base.box) for view in operation.captured for base in view.bases]
        for view, box in (*operation.reach(region), *captured):
            if (producer := producer_of(view)) and producer.bundle is None:
                key = producer.work_key
                if region == operation.outputs[0].box or (key in wanted and wanted[key] is None):
                    wanted[key] = None
                    continue
                need = producer.region if producer.table else producer.main.map.from_stored(view.stored_box(box))
                wanted[key] = need.hull(wanted.get(key) or need)
    workloads.reverse()
    _check_interference(workloads)
    _check_whole_objects(workloads)
    _check_folders([workload.operation for workload in workloads])
    return workloads


def overlap(first: tuple[View | Output, Box], second: tuple[View | Output, Box]) -> bool:
    """Whether two parts of one array share elements, or else the folder of one array or table holds the other."""
    a, b = (each.view if isinstance(each, Target) else each for each, _ in (first, second))
    if isinstance(a, View) and isinstance(b, View) and _stored_as(a) == _stored_as(b):
        return a.stored_box(first[1]).overlaps(b.stored_box(second[1]))
    one, other = (each.volume.store if isinstance(each, View) else each.store for each in (a, b))
    return one is not None and other is not None and (one.holds(other) or other.holds(one))


def _stored_as(view: View) -> tuple[str, str]:
    return view.volume.url, view.volume.encoding


def _clashes(follower: Operation, written: list[tuple[Output, Box]]) -> bool:
    used: list[View | Output] = [*follower.bases, *follower.outputs]
    return any(overlap((each, each.box), part) for each in used for part in written)


def _producers(operation: Operation) -> list[Operation]:
    bases = [*operation.bases, *(base for view in operation.captured for base in view.bases)]
    return list(filter(None, map(producer_of, bases)))


def _written(workload: Workload) -> Iterable[tuple[Output, Box]]:
    first, *others = workload.operation.outputs
    return [(first, workload.region), *((each, each.box) for each in others)]


class _ByFolder(Generic[T]):
    """Items by their folders, so that each step of a long chain is compared with few others."""

    def __init__(self, items: Iterable[tuple[Store, T]]) -> None:
        self.items: list[T] = []
        self._at, self._within = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
        for number, (store, item) in enumerate(items):
            self.items.append(item)
            self._at[_upwards(store.url)[0]].append(number)
            for url in _upwards(store.url):
                self._within[url].append(number)

    def near(self, stores: Iterable[Store | None]) -> list[T]:
        """Those whose folder holds one of these stores, or lies in one."""
        found = set[int]()
        for urls in (_upwards(store.url) for store in stores if store and self.items):
            found.update(self._within.get(urls[0], ()), *(self._at[url] for url in urls if url in self._at))
        return [self.items[number] for number in sorted(found)]


@functools.lru_cache(4096)
def _upwards(url: str) -> list[str]:
    """A folder, and all that hold it."""
    return list(itertools.accumulate(url.rstrip("/").split("/"), "{}/{}".format))[::-1]


def _check_interference(workloads: list[Workload]) -> None:
    written = _ByFolder((part[0].store, (workload, part)) for workload in workloads for part in _written(workload))
    for workload in workloads:
        reads = workload.operation.reach(workload.region)
        used = [*(output.store for output in workload.operation.outputs), *(view.volume.store for view, _ in reads)]
        for other, part in written.near(used):
            if other.operation.whole_step is workload.operation.whole_step:
                continue
            url = part[0].url
            if any(overlap(mine, part) for mine in _written(workload)):
                raise PlanError(
                    f"{workload.operation.label} and {other.operation.label} both write to {url}, so each would undo "
                    "the other; give them different targets, or regions that do not overlap"
                )
            if any(not _made_by(read[0], other.operation) and overlap(read, part) for read in reads):
                raise PlanError(
                    f"{workload.operation.label} reads {url}, which {other.operation.label} writes; pass that plan "
                    "(in a job file, 'step:NAME') as the source, or write to a different target"
                )


def _check_whole_objects(workloads: list[Workload]) -> None:
    """A store without conditions takes whole objects only. Just the tasks at a region's corners can cut one."""
    for workload in workloads:
        for stage in () if workload.home.conditional else workload.stages:
            for index in {0, stage.count - 1} if stage.count else ():
                for view, box in stage.task(index).writes:
                    if box.size:
                        writable(view.volume).check_write(view.map.crop(box).ranges())


def _check_folders(operations: list[Operation]) -> None:
    """Nothing that the plan uses may lie where one of its steps deletes, and no scratch inside a source."""
    replaceable = _ByFolder((folder, (owner, folder)) for owner in operations for folder in owner.replaceable)
    for user in operations:
        places = [*user.files, *(each.folder for each in user.outputs), *(view.volume.store for view in user.bases)]
        is_exact = all(isinstance(view.volume, StoredVolume) for view in user.bases)  # A pattern has no one folder.
        for owner, folder in replaceable.near(places) if is_exact else replaceable.items:
            stores = [
                *user.files,
                *(
                    target.folder
                    for target in user.outputs
                    if user.whole_step not in (owner.whole_step, *owner.followers)
                ),
            ]
            used = [view.volume.url for view in user.bases if view.volume.lies_in(folder) and not _made_by(view, owner)]
            for url in [*used, *(store.url for store in stores if folder.holds(store))]:
                raise PlanError(
                    f"overwrite=True lets {owner.label} delete {folder.url}, but {user.label} uses {url}; "
                    "choose another target, or leave overwrite out"
                )
        for view in user.bases:
            if user.scratch and view.volume.store and view.volume.store.holds(user.scratch):
                raise PlanError(f"scratch={user.scratch.url} lies in the source {view.volume.url}; put it elsewhere")


def _made_by(view: View, operation: Operation) -> bool:
    producer = producer_of(view)
    return producer is not None and (
        _first(producer).work_key == _first(operation).work_key
        or any(_made_by(source, operation) for source in producer.bases if source.volume.url == view.volume.url)
    )


def _first(operation: Operation) -> Operation:
    return operation.bundle.operations[0] if operation.bundle else operation
