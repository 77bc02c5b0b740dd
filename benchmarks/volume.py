"""The volumes that the benchmarks run on."""

from __future__ import annotations

import importlib.metadata
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import arrayflow as af
from benchmarks.case import AFFINITIES, DARK, FLAT, INTENSITY, VARIABLES
from benchmarks.climate import SHAPE, STEPS
from benchmarks.jobs import Job

CHECKOUT = Path(__file__).resolve().parent.parent
FLYEM = Path(os.environ.get("ARRAYFLOW_TEST_DATA", CHECKOUT.parent / "shared" / "data")) / "flyem"


def load(source: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """A folder of PNG slices, an .npz or anything that `af.open` reads, mirrored out or cut to `shape`."""
    if slices := sorted(Path(source).glob("*.png")):
        from PIL import Image

        data = np.stack([np.asarray(Image.open(path)) for path in slices])
    elif source.endswith(".npz"):
        with np.load(source) as archive:
            data = archive[archive.files[0]]
    else:
        data = af.open(source)[tuple(map(slice, shape))].read()
    data = data[tuple(map(slice, shape))]
    return np.pad(data, [(0, want - have) for want, have in zip(shape, data.shape, strict=True)], "symmetric")


def sea_temperatures(
    steps: int, small: bool, grid: tuple[int, ...] = (360, 720), names: Iterable[str] = VARIABLES
) -> Any:
    """The OSTIA sample, mirrored out. A little noise keeps the compressor from finding the repeats."""
    import xarray as xr

    sample = importlib.metadata.distribution("iris-sample-data").locate_file(
        "iris_sample_data/sample_data/ostia_monthly.nc"
    )
    real, shape = xr.load_dataset(sample).surface_temperature, (steps, *((80, 80) if small else grid))
    cut = real.values[tuple(map(slice, shape))]
    values = np.pad(cut, [(0, want - have) for want, have in zip(shape, cut.shape, strict=True)], "symmetric")
    rng = np.random.default_rng(0)
    variables = {name: (real.dims, values + rng.random(shape, np.float32) / 100) for name in names}
    axes = [xr.date_range("2000", periods=steps), np.linspace(-90, 90, shape[1]), np.linspace(0, 359.5, shape[2])]
    return xr.Dataset(variables, dict(zip(real.dims, axes, strict=True)))


def climate(steps: int, small: bool) -> Any:
    """Three variables, every six hours."""
    found = sea_temperatures(steps, small, SHAPE[1:], "tuv")
    return found.assign_coords(time=np.datetime64("2001", "ns") + np.arange(steps) * np.timedelta64(6, "h"))


def scan(image: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """An 8-bit image as a 16-bit camera with uneven light would see it, and that flat field."""
    y, x = np.ix_(*(np.linspace(-1, 1, n, dtype=np.float32) for n in image.shape[1:]))
    flat, rng = 1 - (y * y + x * x) / 4, np.random.default_rng(0)
    return np.stack([(8 * flat * plane + rng.normal(DARK, 3, plane.shape)).astype(np.uint16) for plane in image]), flat


class Volumes:
    """The stored sources of the jobs, each made when it is first asked for."""

    def __init__(self, folder: str, image: str, labels: str, shape: tuple[int, ...]) -> None:
        self._folder, self._image, self._labels, self._shape = folder, image, labels, shape

    def path(self, job: Job, small: bool = False) -> str:
        shape = tuple(min(n, 128) for n in self._shape) if small else self._shape
        shape = tuple(map(min, shape, job.shape or shape))
        chunks, shards = ((1, *shape[1:]), None) if job.volume == "slices" else (job.chunks, job.shards)
        path = f"{self._folder}/{job.volume}-{shape[0]}-{shape[1]}-{bool(job.shape)}-{chunks[0]}-{bool(shards)}-{small}"
        path += "" if job.format == "zarr3" else f"-{job.format}-{job.compression}"
        if job.volume == "model":  # Each tool makes it in memory.
            return path
        if job.volume == "dataset" and not os.path.exists(path):
            af.plan.copy(
                sea_temperatures(shape[0] // 2, small), path, chunks={"time": 1, "latitude": -1, "longitude": -1}
            ).run()
        if job.volume == "climate" and not os.path.exists(path):
            chunks_by_name = {"time": STEPS, "latitude": -1, "longitude": -1}
            af.plan.copy(climate(320 if small else SHAPE[0], small), path, chunks=chunks_by_name, durable=False).run()
        if job.volume == "fragments" and not os.path.exists(path):
            image = af.plan.gaussian(load(self._image, shape), sigma=1.5).output / 255
            # A little noise keeps the mirrored parts from tying, since each tool has its own rule for ties.
            bright = image.read() * 0.999 + np.random.default_rng(0).random(shape, np.float32) / 1000
            affinities = np.stack([np.minimum(bright, np.roll(bright, 1, axis)) for axis in range(3)])
            af.plan.copy(affinities, path + AFFINITIES, chunks=(1, *chunks), durable=False).run()
            af.plan.watershed(image, path, invert=True, chunks=chunks, dtype="uint32", durable=False).run()
        if job.volume == "days" and not os.path.exists(path):
            os.mkdir(path)
            year, encoding = sea_temperatures(40 if small else 365, small), {"zlib": True, "complevel": 4}
            for day in range(year.sizes["time"]):
                year.isel(time=[day]).to_netcdf(f"{path}/{day:03}.nc", encoding=dict.fromkeys(VARIABLES, encoding))
        if not os.path.exists(path):
            if job.volume.startswith("uint"):
                # Fewer slices, so that the labels take twice the bytes of the image.
                depth = (
                    shape[0] if small or job.shape else max(shape[0] * 2 // np.dtype(job.volume).itemsize // 8 * 8, 8)
                )
                values = load(self._labels, (depth, *shape[1:])).astype(job.volume)
            elif job.volume == "scan":
                values, flat = scan(load(self._image, shape))
                af.create(path + FLAT, flat.shape, dtype=flat.dtype, chunks=256, dims="yx", durable=False)[...] = flat
            else:
                values = load(self._image, shape)
            options: dict[str, Any] = {"dtype": values.dtype, "chunks": chunks, "shards": shards, "dims": "zyx"}
            if job.format != "zarr3":
                values, options = (
                    values.T,
                    options | {"dims": "xyz", "format": job.format, "compression": job.compression},
                )
            options |= {"kind": "labels", "voxel_size": 10, "units": "nm"} if job.name == "mesh" else {}
            af.create(path, values.shape, durable=False, **options)[...] = values
        if job.name == "measure" and not os.path.exists(path + INTENSITY):
            os.symlink(self.path(replace(job, name="", volume="image"), small), path + INTENSITY)
        return path
