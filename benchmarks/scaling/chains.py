"""The time to build and to run a chain of steps."""

from __future__ import annotations

import time

import numpy as np

import arrayflow as af
from benchmarks.scaling import heading, row

_MOST_GROWTH = 20  # for ten times the steps


def measure(folder: str) -> bool:
    af.plan.copy(np.ones((8, 8), "uint8"), f"{folder}/first").run(progress=False)
    heading("Steps", "Build", "Run")
    built = []
    for count in (20, 200):
        started, plan = time.perf_counter(), af.plan.copy(f"{folder}/first", f"{folder}/{count}")
        for step in range(1, count):
            plan = af.plan.copy(plan, f"{folder}/{count}-{step}")
        built.append(time.perf_counter() - started)
        row(count, f"{built[-1]:.2f} s", f"{plan.run(progress=False).seconds:.2f} s")
    return built[1] <= _MOST_GROWTH * built[0]
