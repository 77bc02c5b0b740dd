"""xarray code: peak memory at ten times the length, and the time to plan forty years of hours."""

from __future__ import annotations

import os
import shutil
import time

import numpy as np
import xarray as xr
import zarr

import arrayflow as af
from arrayflow import compiled
from benchmarks import measuring, volume
from benchmarks.climate import CODE, STEPS
from benchmarks.jobs import MIB
from benchmarks.scaling import heading, row

WORKERS, BUDGET = 2, 128 * MIB
YEAR, FORTY_YEARS = 1456, (350_000, 721, 1440)


def measure(folder: str) -> bool:
    chunks = {"time": STEPS, "latitude": -1, "longitude": -1}
    for name, steps in (("warm", 64), ("year", YEAR)):
        af.plan.copy(volume.climate(steps, False), f"{folder}/{name}", chunks=chunks, durable=False).run()
    _repeat(f"{folder}/year", f"{folder}/decade")
    print(f"{WORKERS} workers with {BUDGET // MIB} MiB each may take {1.25 * WORKERS * BUDGET / MIB:.0f} MiB.\n")
    heading("Job", "A year", "Ten years")
    peaks = []
    for job in CODE:
        runs = []
        for name in ("year", "decade"):
            with measuring.new_process() as process:
                runs.append(process.submit(_run, job, folder, name).result())
        row(job, *(f"{peak / MIB:.0f} MiB, {seconds:.1f} s" for seconds, peak in runs))
        peaks += [peak for _, peak in runs]
    print()
    return _plans(folder) and max(peaks) <= 1.25 * WORKERS * BUDGET


def _plans(folder: str) -> bool:
    hours, rows, columns = FORTY_YEARS
    axes = {"time": xr.date_range("1980", periods=hours, freq="h"), "lat": np.arange(rows), "lon": np.arange(columns)}
    xr.Dataset(coords=axes).to_zarr(url := f"{folder}/hours", consolidated=False)
    zarr.create_array(
        url, name="t", shape=FORTY_YEARS, chunks=(1, rows, columns), dtype="f4", dimension_names=list(axes)
    )
    heading("Forty years of hours", "Tasks", "Open, build and explain")
    total = 0.0
    for job in ("daily maximum", "anomaly"):
        started = time.perf_counter()
        (plan := af.plan.copy(CODE[job].apply(af.open_dataset(url)), f"{folder}/planned")).explain()
        total += (seconds := time.perf_counter() - started)
        row(job, f"{plan.task_count:,}", f"{seconds:.1f} s")
    return total < 10


def _repeat(source: str, target: str) -> None:
    """Ten times the source along time, with links for its chunks."""
    year = xr.open_zarr(source, chunks=None)
    times = xr.date_range(year.time.values[0], periods=10 * YEAR, freq="6h")
    xr.Dataset(coords={**year.coords.variables, "time": times}).to_zarr(target, consolidated=False)
    for name in year.data_vars:
        array = af.open(f"{source}/{name}")
        af.create(f"{target}/{name}", (10 * YEAR, *array.shape[1:]), like=array)
        os.mkdir(f"{target}/{name}/c")
        for number in range(10 * YEAR // STEPS):
            os.symlink(f"{source}/{name}/c/{number % (YEAR // STEPS)}", f"{target}/{name}/c/{number}")


def _run(job: str, folder: str, name: str) -> tuple[float, int]:
    def run(name: str) -> None:
        result = CODE[job].apply(af.open_dataset(f"{folder}/{name}"))
        af.plan.copy(result, f"{folder}/out/{name}", memory=BUDGET, durable=False).run(workers=WORKERS, progress=False)

    os.environ[compiled.SETTING] = "1"  # So that the idle process has them too.
    run("warm")
    os.sync()
    idle, started = measuring.resident(), time.perf_counter()
    measuring.forget_peak()
    run(name)
    figures = time.perf_counter() - started, measuring.resident(peak=True) - idle
    shutil.rmtree(f"{folder}/out")
    return figures
