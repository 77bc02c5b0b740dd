"""The time of a new process that has no compiled kernels yet."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time

from benchmarks.scaling import heading, row
from benchmarks.volume import CHECKOUT

MOST_SECONDS = 15
_SMALL = "import arrayflow as af, numpy as np; af.plan.pyramid(np.ones((32, 112, 112), 'u2'), 'out/a', levels=3).run()"
JOBS = {"a pyramid of a tenth of its stack": ["-c", _SMALL], "the demo": [str(CHECKOUT / "pipelines" / "demo.py")]}


def measure(folder: str) -> bool:
    def seconds(cache: str, *arguments: str) -> float:
        shutil.rmtree(f"{folder}/out", ignore_errors=True)
        environment, started = os.environ | {"NUMBA_CACHE_DIR": f"{folder}/{cache}"}, time.perf_counter()
        subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - started

    warming, firsts = seconds("warm", "-m", "arrayflow", "warm"), []
    heading("Job", "First run", "Second run", "First run after `arrayflow warm`")
    for name, arguments in JOBS.items():
        times = [seconds(cache, *arguments) for cache in (name, name, "warm")]
        row(name, *(f"{each:.1f} s" for each in times))
        firsts.append(times[0])
    print(f"\n`arrayflow warm` takes {warming:.0f} s.")
    return max(firsts) < MOST_SECONDS
