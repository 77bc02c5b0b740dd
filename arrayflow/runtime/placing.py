"""Gives a plan's intermediate arrays their places, and joins the operations that can share a read."""

from __future__ import annotations

import itertools
from dataclasses import replace

from arrayflow.runtime.intermediate import Intermediate
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.snapshots import with_volumes
from arrayflow.runtime.workload import Workload


def placed(jobs: list[Workload]) -> list[Workload]:
    """The same work, in steps. A step is a builder's operations, and the intermediate ones that it needs first."""
    if not any(job.operation.is_intermediate or job.operation.group for job in jobs):
        return jobs
    making = {_volume(job.operation).identity: job for job in jobs if job.operation.is_intermediate}
    steps, volumes, urls = list[list[Workload]](), dict[str, Intermediate](), set[str]()
    for own in _steps([job for job in jobs if not job.operation.is_intermediate] or jobs[-1:]):
        needed, pending = set[Workload](), list(own)
        while pending:
            operation = pending.pop().operation
            found = [making.pop(view.volume.identity, None) for view in operation.bases]
            needed.update(filter(None, found))
            pending += filter(None, found)
        steps.append([job for job in jobs if job in needed and job not in own] + own)
        for job in steps[-1][: -len(own)]:
            old, area = _volume(job.operation), own[0].area_in(job.operation.scratch or own[0].operation.scratch)
            # Two arrays have one name if they are made in the same way from different inputs.
            stores = (area.child(f"{old.name}-{number}") for number in itertools.count())
            urls.add((store := next(each for each in stores if each.url not in urls)).url)
            volumes[old.identity] = Intermediate(store, old.layout, old.name, old.reason)
    copies = iter(with_volumes([job.operation for step in steps for job in step], volumes))
    return [
        job
        for number, step in enumerate(steps)
        for job in _in_passes([replace(job, operation=next(copies), step=number) for job in step])
    ]


def _steps(jobs: list[Workload]) -> list[list[Workload]]:
    """The operations of one `store` come together where the last of them is. Nothing reads their outputs."""
    steps: dict[object, list[Workload]] = {}
    for job in jobs:
        key = job.operation.bundle or job.operation.group or job.operation
        steps[key] = [*steps.pop(key, []), job]
    return list(steps.values())


def _in_passes(jobs: list[Workload]) -> list[Workload]:
    """One step's jobs, each after those that it reads, with a number for each set of them that runs as one."""
    levels: dict[str, int] = {}
    for job in jobs:
        below = (levels.get(view.volume.identity, -1) for view in job.operation.bases)
        levels[job.operation.outputs[0].identity] = 1 + max(below, default=-1)
    pending = sorted(jobs, key=lambda job: 2**30 if job.operation.bundle else levels[job.operation.outputs[0].identity])
    found: list[Workload] = []
    while pending:
        first, level = pending[0].operation, levels[pending[0].operation.outputs[0].identity]
        others = (job.operation for job in pending[1:]) if first.is_intermediate or first.group else ()
        peers = [each for each in others if each.bundle is first.bundle and (each.group or not each.bundle)]
        peers = [each for each in peers if each.bundle or levels[each.outputs[0].identity] == level]
        joined = [first, *(first.join(peers) if peers or first.is_intermediate else ())]
        found += [replace(job, turn=len(found)) for job in pending if job.operation in joined]
        pending = [job for job in pending if job.operation not in joined]
    return found


def _volume(operation: Operation) -> Intermediate:
    volume = operation.targets[0].volume
    assert isinstance(volume, Intermediate)
    return volume
