"""The text of `Plan.explain`."""

from __future__ import annotations

from arrayflow.geometry.sizes import format_bytes, format_shape
from arrayflow.runtime.job import Job

_HEADINGS = ("stage", "tasks", "block", "read", "write", "requests", "scratch", "peak memory a task")


def explain(jobs: list[Job]) -> str:
    tables = [_rows(job) for job in jobs]
    widths = [max(map(len, column)) for column in zip(*(row for table in tables for row in table), strict=True)]
    lines = []
    for job, table in zip(jobs, tables, strict=True):
        lines += _heading(job)
        lines += ["    " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        lines += [f"  warning: {note}" for note in job.operation.notes]
        lines.append("")
    tasks, stages = sum(job.task_count for job in jobs), sum(len(job.stages) for job in jobs)
    lines.append(f"{tasks:,} tasks in {stages} stage{'s' * (stages != 1)}. Sizes are estimates, before compression.")
    return "\n".join(lines)


def _heading(job: Job) -> list[str]:
    operation = job.operation
    name = f"{operation.step} ({operation.name})" if operation.step else operation.name
    lines = [name + (", in place" if operation.in_place else "")]
    lines += [f"  from {view.volume.url}: {format_shape(view.box.shape)} {view.dtype}" for view in operation.sources]
    for target in operation.targets:
        view = target.view
        counts = f"{view.chunks.count:,} chunks of {format_shape(view.chunks.cell)}"
        if view.volume.spec.shards:
            counts += f" in {view.objects.count:,} shards of {format_shape(view.objects.cell)}"
        lines.append(f"  to {view.volume.url}: {format_shape(view.box.shape)} {view.dtype}, {counts}")
    if job.region != operation.main.box:
        lines.append(f"  region {job.region}")
    return lines


def _rows(job: Job) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for stage in job.stages:
        cost = stage.cost
        read, written, scratch = (format_bytes(n) if n else "-" for n in (cost.read, cost.written, cost.scratch))
        memory = "depends on the data" if cost.memory is None else format_bytes(cost.memory)
        # Each task also reads its claim twice, and reads and writes its receipt.
        requests = f"{cost.requests + 4 * stage.count:,}"
        rows.append(
            (stage.name, f"{stage.count:,}", format_shape(cost.block), read, written, requests, scratch, memory)
        )
    return rows
