"""The figures as Markdown, and as a picture."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time

from arrayflow.compiled import SETTING
from benchmarks.jobs import MIB, OURS
from benchmarks.speed import Row

HEADING = "| Job | Floor | arrayflow | Peers | Ratio | Goal |\n|---|---|---|---|---|---|"
_FIRST_PYRAMID = (
    "import numpy, arrayflow as af; af.plan.pyramid(numpy.ones((8, 8, 8), 'u1'), 'memory://a', levels=2).run()"
)
_FIRST_WRITE = """
import tempfile, arrayflow as af
with tempfile.TemporaryDirectory() as folder:
    array = af.create(folder, (64, 64, 512), dtype="u1", chunks=64)
    array[...] = 1
    array.read()
"""


def line(row: Row) -> str:
    def figures(tool: str) -> str:
        is_elsewhere = "cluster" in tool or "cluster" in row.job.name or row.job.name == "mesh"  # in other processes
        memory = "" if is_elsewhere else f", {row.tools[tool].peak / MIB:,.0f} MiB"
        return f"{row.seconds(tool):.2f} s{memory}"

    ((peer, ratio, goal),) = row.verdicts
    ratios = list(map(float.__truediv__, row.tools[peer].seconds, row.tools[OURS].seconds))
    memory = f", {row.job.most_memory // MIB} MiB" if row.job.most_memory else ""
    verdict = ", **missed**" if not row.is_met else ", met by the floor" if ratio < goal else ""
    cells = [
        row.job.name,
        "" if row.floor is None else f"{row.floor:.2f} s",
        figures(OURS),
        "; ".join(f"{tool} {figures(tool)}" for tool in row.tools if tool != OURS),
        f"**{ratio:.2f}** ({min(ratios):.2f}-{max(ratios):.2f})",
        f"{goal:g}{memory}{verdict}",
    ]
    return f"| {' | '.join(cells)} |"


def start_up(rows: list[Row]) -> str:
    figures = {
        "`python -c pass`": _seconds("-c", "pass"),
        "`import arrayflow`": _seconds("-c", "import arrayflow"),
        "that, and the first use of `af.plan`": _seconds("-c", "import arrayflow; arrayflow.plan"),
        "`arrayflow --help`": _seconds("-m", "arrayflow", "--help"),
        "a tiny pyramid": _seconds("-c", _FIRST_PYRAMID),
    }
    with tempfile.TemporaryDirectory() as empty:
        for name, settings in (
            ("a tiny write and read", {SETTING: "0"}),
            ("the same, loading the compiled loops", {SETTING: "1"}),
            ("the same, compiling them", {SETTING: "1", "NUMBA_CACHE_DIR": empty}),
        ):
            figures[name] = _seconds("-c", _FIRST_WRITE, repeats=1 if len(settings) > 1 else 7, **settings)
        figures["a tiny pyramid, compiling its kernel"] = _seconds(
            "-c", _FIRST_PYRAMID, repeats=1, NUMBA_CACHE_DIR=empty
        )
    for tool in dict.fromkeys(name.split()[0] for row in rows for name in row.tools if name != "one copy"):
        found = [each.start_up for row in rows for name, each in row.tools.items() if name.split()[0] == tool]
        figures[f"a job on 128^3: {tool}"] = statistics.median(found)
    lines = [f"| {name} | {seconds:.2f} s |" for name, seconds in figures.items()]
    return "\n".join(["| In a new process | Time |", "|---|---|", *lines])


def plot(rows: list[Row], path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullLocator

    figure = Figure(figsize=(9, 1.2 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    peers, ratios, goals = zip(*(row.verdicts[0] for row in rows), strict=True)
    names = [f"{row.job.name} ({peer})" for row, peer in zip(rows, peers, strict=True)]
    for label, colour, met in (("goal met", "#2b7bba", True), ("goal missed", "#e08a2c", False)):
        places = [n for n, row in enumerate(rows) if row.is_met == met]
        if places:
            axes.barh(places, [ratios[n] - 1 for n in places], left=1, color=colour, label=label)
    axes.scatter(goals, range(len(rows)), marker="|", s=160, color="black", label="goal", zorder=3)
    for place, (ratio, goal) in enumerate(zip(ratios, goals, strict=True)):
        axes.annotate(f"{ratio:.2f}", (max(ratio, goal, 1), place), (5, -3), textcoords="offset points", fontsize=8)
    axes.axvline(1, color="grey", linewidth=0.6)
    axes.set_yticks(range(len(rows)), names, fontsize=8)
    axes.set(
        xlabel="the peer's time divided by arrayflow's",
        ylim=(len(rows) - 0.4, -0.6),
        xscale="log",
        xlim=(0.9 * min(1, *ratios, *goals), 1.4 * max(*ratios, *goals)),
    )
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_locator=NullLocator())
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def _seconds(*arguments: str, repeats: int = 7, **environment: str) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, *arguments], env=os.environ | {SETTING: ""} | environment, capture_output=True, check=True
        )
        times.append(time.perf_counter() - started)
    return statistics.median(times)
