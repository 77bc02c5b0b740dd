"""How the time to plan and to copy grows with the number of NetCDF files, and with the variables in one."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable

import h5py
import numpy as np
import xarray as xr

import arrayflow as af
from benchmarks.scaling import heading, row

DIMS = ("time", "lat", "lon")


def measure(folder: str) -> bool:
    os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
    grid = {"time": ("time", [0], {"units": "days since 2000-01-01"}), "lat": np.arange(18), "lon": np.arange(36)}
    values = np.ones((1, 18, 36), "f4")
    xr.Dataset({"v": (DIMS, values)}, grid).to_netcdf(f"{folder}/one.nc")
    af.plan.copy(f"{folder}/one.nc", f"{folder}/warm").run(progress=False)

    heading("Files", "First plan", "Second plan", "Copy", "Rerun after one more file")
    seconds = []
    for count in (1_000, 10_000):
        os.mkdir(days := f"{folder}/{count}")

        def arrive(day: int, days: str = days) -> None:
            with h5py.File(shutil.copy(f"{folder}/one.nc", f"{days}/{day}.nc"), "r+") as file:
                file["time"][0] = day

        def build(days: str = days) -> af.Plan:
            return af.plan.copy(days, f"{days}.zarr", chunks={"time": 100})

        for day in range(count):
            arrive(day)
        seconds.append([_timed(build), _timed(build), _timed(lambda: build().run(progress=False))])
        arrive(count)
        seconds[-1].append(_timed(lambda: build().run(progress=False)))
        row(f"{count:,}", *(f"{each:.1f} s" for each in seconds[-1]))

    print()
    heading("Variables in one file", "Copy")
    copies = []
    for count in (25, 50, 100, 400):
        dataset = xr.Dataset({f"v{n}": (DIMS, values) for n in range(count)}, grid)
        dataset.to_netcdf(path := f"{folder}/{count}.nc", unlimited_dims=["time"])
        copies.append(_timed(lambda path=path: af.plan.copy(path, f"{path}.zarr").run(progress=False)))  # type: ignore[misc]
        row(count, f"{copies[-1]:.1f} s")
    return all(many < 20 * few for few, many in zip(*seconds, strict=True)) and copies[-1] < 2 * 16 * copies[0]


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
