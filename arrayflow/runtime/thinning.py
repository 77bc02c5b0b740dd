"""Leaves out of a large plan the tasks that would read nothing and write nothing.

They get no receipts. Each use of the plan lists its arrays anew, so a chunk that appears later is noticed.
"""

from __future__ import annotations

import math
from dataclasses import replace

from arrayflow.runtime import receipts
from arrayflow.runtime.occupancy import Occupancy
from arrayflow.runtime.stage import Stage
from arrayflow.runtime.workload import Workload

FEWEST_TASKS = 2048
"""A plan whose steps all have fewer is not worth a listing."""

MOST_OBJECTS = 50_000
_FEW_TASKS = 64


def thinned(workloads: list[Workload], most_objects: int = MOST_OBJECTS) -> list[Workload]:
    if (count := max(workload.task_count for workload in workloads)) < FEWEST_TASKS:
        return workloads
    occupancy = Occupancy(min(most_objects, 4 * count))
    return [_thinned(workload, occupancy) for workload in workloads]


def _thinned(workload: Workload, occupancy: Occupancy) -> Workload:
    operation, kept = workload.operation, dict[str, tuple[int, ...]]()
    has_hope = len(operation.sources) > 1 or any(map(occupancy.may_be_sparse, operation.sources))  # or a mask
    if not has_hope or not operation.runs_alone or operation.in_place or operation.scatters:
        for target in operation.targets:
            occupancy.will_write(target.view, None)
        return workload
    if (sparse := operation.thinned(occupancy)) and not _has_run_in_full(workload):
        workload = replace(workload, operation=sparse, kept={})
    for stage in workload.stages:
        if numbers := _busy(stage, occupancy):
            kept[stage.name], stage = numbers, stage.only(numbers)
        if numbers or workload.kept is not None or stage.count <= _FEW_TASKS:
            for view, box in (part for index in range(stage.count) for part in stage.task(index).writes):
                occupancy.will_write(view, box)
        else:
            for target in operation.targets:
                occupancy.will_write(target.view, None)
    return replace(workload, kept=kept) if kept else workload


def _busy(stage: Stage, occupancy: Occupancy) -> tuple[int, ...]:
    """The numbers of the tasks that have work, or none if the stage stays as it is."""
    if stage.idleness is None or stage.count < 2:
        return ()
    cells, is_idle = stage.idleness
    found = occupancy.busy(cells, lambda part: is_idle(part, occupancy)) or ()
    strides = [math.prod(cells.shape[axis + 1 :]) for axis in range(cells.ndim)]
    return tuple(
        sum((n - first) * stride for n, first, stride in zip(each, cells.start, strides, strict=True)) for each in found
    )


def _has_run_in_full(workload: Workload) -> bool:
    """Whether its tree of merges has been done with every block. A thinner tree would have to be done anew."""
    top = next(stage for stage in workload.stages if stage.count == 1)
    return any(receipts.is_signed(workload, *each) for each in receipts.candidates(workload, top, top.task(0)))
