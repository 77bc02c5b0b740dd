"""The text of `Plan.explain`."""

from __future__ import annotations

import itertools

from arrayflow.array.volume import Volume
from arrayflow.expr.volume import Computed, summary
from arrayflow.geometry.sizes import counted, format_bytes, format_shape
from arrayflow.runtime.intermediate import Intermediate
from arrayflow.runtime.staging import as_run
from arrayflow.runtime.workload import Workload

_MOST_SOURCES = 12
_HEADINGS = ("stage", "tasks", "block", "read", "write", "requests", "scratch", "peak memory a task")


def explain(jobs: list[Workload], busy: list[Workload]) -> str:
    """`busy` are the same workloads without the tasks that have no work."""
    steps = by_step(jobs)
    tables = [rows(step) for step in steps]
    widths = [max(map(len, column)) for column in zip(*(row for table in tables for row in table), strict=True)]
    lines = []
    for step, table in zip(steps, tables, strict=True):
        lines += [title(step), *(f"  {word} {text}" for word, text in facts(step))]
        lines += ["    " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        lines += [f"  warning: {note}" for job in step for note in job.operation.notes]
        lines.append("")
    tasks, stages = sum(job.task_count for job in jobs), sum(len(job.stages) + len(job.stagings) for job in jobs)
    lines.append(f"{tasks:,} tasks in {stages} stage{'s' * (stages != 1)}. Sizes are estimates, before compression.")
    if (left := sum(job.task_count for job in busy)) < tasks:
        lines.append(f"The arrays are mostly empty now, so a run needs only {counted(left, 'task')}.")
    return "\n".join(lines)


def by_step(jobs: list[Workload]) -> list[list[Workload]]:
    """A dataset's step has a job for each variable."""
    return [list(step) for _, step in itertools.groupby(jobs, lambda job: job.operation.whole_step)]


def title(step: list[Workload]) -> str:
    whole = step[0].operation.whole_step
    where = ", in place" * step[0].operation.in_place + ", in scratch" * step[0].operation.is_intermediate
    return whole.label + f" ({whole.name})" * bool(whole.step) + where


def facts(step: list[Workload]) -> list[tuple[str, str]]:
    job, operation = step[0], step[0].operation
    if bundle := operation.bundle:
        sizes = ", ".join(f"{dim} {size:,}" for dim, size in bundle.output.sizes.items())
        return [("from", bundle.source), ("to", f"{bundle.store.url}: {sizes or 'scalars'}")]
    found = []
    for view in operation.sources:
        inputs = view.volume.inputs if isinstance(view.volume, Computed) else [view]
        found += [("from", f"{_name(each.volume)}: {format_shape(each.box.shape)} {each.dtype}") for each in inputs]
    found = list(dict.fromkeys(found))
    found[_MOST_SOURCES:] = [("from", f"{len(found) - _MOST_SOURCES:,} more")] * (len(found) > _MOST_SOURCES)
    found += [("fused", text) for text in filter(None, (summary(view) for view in operation.sources))]
    if table := operation.table:
        found.append(("to", f"{table.url}: {table.description}"))
    found += [("to", f"{_name(target.volume)}: {target.description}") for target in operation.targets]
    if operation.targets and isinstance(volume := operation.main.volume, Intermediate):
        found.append(("barrier", f"because {volume.reason}"))
    if leader := operation.leader:
        found.append(("shares", f"one read with {_name(leader.targets[0].volume)}, where it is counted"))
    return found + [("region", str(job.region))] * (job.region != operation.outputs[0].box)


def _name(volume: Volume) -> str:
    return f"scratch {volume.store.name}" if isinstance(volume, Intermediate) else volume.url


def rows(step: list[Workload]) -> list[tuple[str, ...]]:
    table: list[tuple[str, ...]] = [_HEADINGS]
    for job in sorted(step, key=lambda job: (job.operation.wave, -job.region.size)):
        for stage in as_run(job.stagings, job.stages):
            cost, name = stage.cost, f"{job.operation.member} {stage.name}".strip()
            read, written, scratch = (format_bytes(n) if n else "-" for n in (cost.read, cost.written, cost.scratch))
            memory = "depends on the data" if cost.memory is None else format_bytes(cost.memory)
            # Each task also reads its claim twice, and reads and writes its receipt.
            requests = f"{cost.requests + 4 * stage.count:,}"
            block = (
                tuple(map(min, cost.block, job.operation.main.box.shape))
                if job.operation.bundle and stage.blocks
                else cost.block
            )
            table.append((name, f"{stage.count:,}", format_shape(block), read, written, requests, scratch, memory))
    return table
