"""A plan in a notebook: its stages, and a map of which blocks are done, stale and missing."""

from __future__ import annotations

import math
import time
from collections import Counter

from arrayflow import markup
from arrayflow.errors import ArrayflowError
from arrayflow.runtime import explain
from arrayflow.runtime.checking import application, state_of
from arrayflow.runtime.receipts import candidates
from arrayflow.runtime.stage import Stage, Task
from arrayflow.runtime.task_runner import Settings
from arrayflow.runtime.workload import Workload
from arrayflow.stores.concurrency import each_result

MOST_BLOCKS, MOST_MAPS = 512, 4
PATIENCE = 3.0
"""Seconds, after which blocks are left unchecked."""

_COLOURS = {"done": "#0072b2", "stale": "#e69f00", "missing": "#c8c8c8", "unchecked": "none"}
_SIDE, _WIDTH = 12, 720


def plan_html(workloads: list[Workload]) -> str:
    deadline, cards = time.monotonic() + PATIENCE, []
    for step in explain.by_step(workloads):
        headings, *rows = explain.rows(step)
        notes = explain.facts(step) + [("warning", note) for workload in step for note in workload.operation.notes]
        # Of a dataset's many variables, the largest say the most.
        largest = sorted(step, key=lambda workload: -workload.region.size)[:MOST_MAPS]
        maps = [_map(workload, deadline) for workload in largest if workload is largest[0] or workload.task_count > 1]
        cards.append(markup.card(explain.title(step), markup.table(notes), markup.table(rows, headings), *maps))
    return markup.card(f"Plan of {sum(workload.task_count for workload in workloads):,} tasks", *cards)


def _map(workload: Workload, deadline: float) -> str:
    """Of the stage that writes the most, or of an even sample of its tasks."""
    stage = max(reversed(workload.stages), key=lambda stage: (bool(stage.cost.written), stage.count))
    count = min(stage.count, MOST_BLOCKS)
    tasks = [stage.task(index * stage.count // count) for index in range(count)]
    states = _states(workload, stage, tasks, deadline)
    places = _places(tasks) if count == stage.count else None
    places = places or [divmod(index, _WIDTH // _SIDE)[::-1] for index in range(count)]
    cells = [
        _square(x * _SIDE, y * _SIDE, state, f"{task.box} {state}")
        for task, state, (x, y) in zip(tasks, states, places, strict=True)
    ]
    width, height = (_SIDE * (1 + max((place[axis] for place in places), default=0)) for axis in (0, 1))
    counts = Counter(states)
    legend = [
        f'<svg width="{_SIDE}" height="{_SIDE}">{_square(0, 1, state, state)}</svg> {counts[state]:,} {state}'
        for state in _COLOURS
        if counts[state] or state != "unchecked"
    ]
    legend = [markup.text(workload.operation.member)] * bool(workload.operation.member) + legend
    sample = f" (a sample of {stage.count:,} blocks)" * (count < stage.count)
    return f'<svg width="{width}" height="{height}">{"".join(cells)}</svg><div>{" &nbsp; ".join(legend)}{sample}</div>'


def _states(workload: Workload, stage: Stage, tasks: list[Task], deadline: float) -> list[str]:
    try:
        claim, settings = application(workload)[0], Settings("")

        def check(task: Task) -> str:
            if time.monotonic() >= deadline:
                return "unchecked"
            return state_of(workload, candidates(workload, stage, task), claim, settings)

        return list(each_result(check, tasks, workload.home.read_concurrency))
    except ArrayflowError:
        return ["unchecked"] * len(tasks)


def _places(tasks: list[Task]) -> list[tuple[int, int]] | None:
    """The last two axes that have several blocks are across and down, with a panel for each index of the others."""
    starts = [task.box.start for task in tasks]
    axes = [{at: n for n, at in enumerate(sorted(set(along)))} for along in zip(*starts, strict=True)]
    cells = [(0, 0, *(axis[at] for axis, at in zip(axes, start, strict=True) if len(axis) > 1)) for start in starts]
    panels = {panel: n for n, panel in enumerate(sorted({cell[:-2] for cell in cells}))}
    columns, rows = (2 + max((cell[axis] for cell in cells), default=0) for axis in (-1, -2))
    across = math.floor((_WIDTH + _SIDE) / _SIDE / columns)
    if not across or len(set(cells)) < len(cells):
        return None
    return [(panels[c[:-2]] % across * columns + c[-1], panels[c[:-2]] // across * rows + c[-2]) for c in cells]


def _square(x: int, y: int, state: str, title: str) -> str:
    paint = f'fill="{_COLOURS[state]}"' + ' stroke="#999"' * (state == "unchecked")
    place = f'x="{x}" y="{y}" width="{_SIDE - 1}" height="{_SIDE - 1}"'
    return f"<rect {place} {paint}><title>{markup.text(title)}</title></rect>"
