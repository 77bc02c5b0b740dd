"""xarray on Dask, on the dask-array package and on Cubed. All have zarrs, and chunks of 40 steps."""

from __future__ import annotations

from typing import Any

import xarray as xr
from zarr.codecs import ZstdCodec

from benchmarks.case import Case, Work
from benchmarks.climate import CODE, STEPS
from benchmarks.tools.zarr import use_zarrs

BLOCK = 40

use_zarrs()


def dask(case: Case, **opening: Any) -> Work:
    def work() -> None:
        source = xr.open_zarr(case.source, chunks={"time": BLOCK}, **opening)
        if "percentile" in case.method:  # They need the axis in one chunk.
            source = source.chunk({"time": -1, "latitude": 10})
        result = CODE[case.method].apply(source).drop_encoding()
        lengths = result.chunksizes.get("time", (1,))
        if len(set(lengths[:-1])) > 1 or lengths[-1] > lengths[0]:  # Zarr takes only even chunks.
            result = result.chunk({"time": BLOCK})
        encoding: dict[str, Any] = {name: {"compressors": ZstdCodec(level=1)} for name in result.data_vars}
        for name, variable in result.data_vars.items():
            first, *others = [each[0] for each in variable.chunks] if variable.chunks else (STEPS, *variable.shape[1:])
            if variable.shape == source.t.shape and first % STEPS == 0:
                encoding[name]["chunks"] = (STEPS, *others)
        result.to_zarr(case.target, encoding=encoding)

    return work


def dask_array(case: Case) -> Work:
    from dask_array.xarray import register

    register()
    xr.set_options(use_flox=False)  # flox fails on these arrays.
    return dask(case)


def cubed(case: Case) -> Work:
    from cubed import config

    config.set({"spec": {"work_dir": f"{case.target}-scratch", "allowed_mem": "2GB", "executor_name": "threads"}})
    return dask(case, chunked_array_type="cubed")
