"""The text of `Plan.explain`."""

from __future__ import annotations

import itertools

from arrayflow.geometry.sizes import format_bytes, format_shape
from arrayflow.runtime.job import Job

_HEADINGS = ("stage", "tasks", "block", "read", "write", "requests", "scratch", "peak memory a task")


def explain(jobs: list[Job]) -> str:
    steps = by_step(jobs)
    tables = [rows(step) for step in steps]
    widths = [max(map(len, column)) for column in zip(*(row for table in tables for row in table), strict=True)]
    lines = []
    for step, table in zip(steps, tables, strict=True):
        lines += [title(step), *(f"  {word} {text}" for word, text in facts(step))]
        lines += ["    " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        lines += [f"  warning: {note}" for job in step for note in job.operation.notes]
        lines.append("")
    tasks, stages = sum(job.task_count for job in jobs), sum(len(job.stages) for job in jobs)
    lines.append(f"{tasks:,} tasks in {stages} stage{'s' * (stages != 1)}. Sizes are estimates, before compression.")
    return "\n".join(lines)


def by_step(jobs: list[Job]) -> list[list[Job]]:
    """A dataset's step has a job for each variable."""
    return [list(step) for _, step in itertools.groupby(jobs, lambda job: job.operation.whole_step)]


def title(step: list[Job]) -> str:
    whole = step[0].operation.whole_step
    return whole.label + f" ({whole.name})" * bool(whole.step) + ", in place" * step[0].operation.in_place


def facts(step: list[Job]) -> list[tuple[str, str]]:
    job, operation = step[0], step[0].operation
    if bundle := operation.bundle:
        sizes = ", ".join(f"{dim} {size:,}" for dim, size in bundle.output.sizes.items())
        return [("from", bundle.source), ("to", f"{bundle.store.url}: {sizes or 'scalars'}")]
    found = [("from", f"{view.volume.url}: {format_shape(view.box.shape)} {view.dtype}") for view in operation.sources]
    found += [("to", f"{target.store.url}: {target.description}") for target in operation.targets]
    return found + [("region", str(job.region))] * (job.region != operation.main.box)


def rows(step: list[Job]) -> list[tuple[str, ...]]:
    table: list[tuple[str, ...]] = [_HEADINGS]
    for job in sorted(step, key=lambda job: (job.operation.wave, -job.region.size)):
        for stage in job.stages:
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
