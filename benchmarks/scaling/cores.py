"""The share of the time in which a job holds Python's global lock, and its time on threads and on processes."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

import arrayflow as af
from benchmarks import volume
from benchmarks.scaling import heading, row
from benchmarks.scaling.memory import OPERATIONS

JOBS, RATE = ("pyramid", "segment", "halo map", "rechunk"), 200
SHAPES = (128, 1024, 1024), (1280, 1024, 1024)
_MOST_COST = 1.25  # of processes against threads at the larger size, beyond their start


def measure(folder: str) -> bool:
    heading("Job", "Volume", "Holds the lock", "Threads", "Processes")
    is_met = True
    for shape in SHAPES:
        values = volume.load(str(volume.FLYEM / "slices"), shape)
        for name, chunks in (("cubes", 64), ("slices", (1, *shape[1:]))):
            af.create(f"{folder}/in/{name}", shape, dtype="uint8", chunks=chunks, durable=False)[...] = values
            af.create(f"{folder}/warm/{name}", (64, 128, 128), dtype="uint8", chunks=32)[...] = values[:64, :128, :128]
        for job in JOBS:
            spy = [f"{os.path.dirname(sys.executable)}/py-spy", "record", "--gil", "--nonblocking", f"--rate={RATE}"]
            alone = _seconds(folder, job, 1, "0", *spy, "--format=raw", f"--output={folder}/stacks", "--")
            lines = Path(f"{folder}/stacks").read_text().splitlines()
            share = sum(int(line.split()[-1]) for line in lines if "_measured_task" in line) / RATE / alone
            threads, processes = (_seconds(folder, job, 0, setting) for setting in "01")
            row(job, f"{values.nbytes // 2**20:,} MiB", f"{share:.0%}", f"{threads:.1f} s", f"{processes:.1f} s")
            is_met &= shape != SHAPES[-1] or processes <= _MOST_COST * threads + 3
        for name in ("in", "warm"):
            shutil.rmtree(f"{folder}/{name}")
    return is_met


def _seconds(folder: str, job: str, workers: int, setting: str, *before: str) -> float:
    command = [*before, sys.executable, "-m", __name__, folder, job, str(workers)]
    environment = os.environ | {"ARRAYFLOW_PROCESSES": setting, "ARRAYFLOW_COMPILED": "1"}
    # py-spy now and then fails as its child ends, after it has written its samples.
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=not before)
    result = Path(f"{folder}/seconds")
    seconds = float(result.read_text())
    result.unlink()
    return seconds


def _run(folder: str, job: str, workers: int) -> None:
    from arrayflow.runtime.schedule import Phase

    run = Phase.run

    def _measured_task(*arguments: object) -> object:
        """Its name tells the samples of the measured run from those of the one before."""
        return run(*arguments)  # type: ignore[arg-type]

    for source in ("warm", "in"):
        report = OPERATIONS[job](f"{folder}/{source}", f"{folder}/out", durable=False).run(
            workers=workers or None, progress=False
        )
        shutil.rmtree(f"{folder}/out")
        Phase.run = _measured_task  # type: ignore[assignment, method-assign]
    Path(f"{folder}/seconds").write_text(str(report.seconds))


if __name__ == "__main__":
    _run(sys.argv[1], sys.argv[2], int(sys.argv[3]))
