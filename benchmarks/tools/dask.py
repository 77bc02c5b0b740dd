"""dask.array in blocks of 256^3, which is much quicker than a task for each chunk, and with zarrs."""

from __future__ import annotations

import functools
import multiprocessing.util
from collections.abc import Callable
from typing import Any

import dask.array as da
import distributed
import numpy as np
import scipy.ndimage

from arrayflow.stores.concurrency import cores
from benchmarks.case import (
    FLAT,
    LEVELS,
    MONTHS,
    PERCENTILES,
    SERIES,
    SIGMA,
    TURN,
    Case,
    Work,
    cleaned,
    edges,
    normalised,
)
from benchmarks.tools.zarr import created, use_zarrs

BLOCK = 256

use_zarrs()


@functools.cache
def cluster() -> Any:
    """One process for each core."""
    client = distributed.Client(
        n_workers=cores(), threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=50
    )
    multiprocessing.util.Finalize(None, client.shutdown, exitpriority=100)
    client.run(use_zarrs)
    return client


def pyramid(case: Case, prepared: Callable[[Any], Any] = lambda source: source) -> Work:
    def work() -> None:
        levels = [prepared(da.from_zarr(case.source, chunks=(BLOCK,) * 3))]
        while len(levels) < LEVELS:
            total = da.coarsen(window_sum, levels[-1], dict.fromkeys(range(3), 2))
            levels.append((total / 8).round().astype(levels[0].dtype).rechunk(BLOCK))
        outs = [created(case, f"/{level}", levels[level]) for level in range(case.first_level, LEVELS)]
        da.store(levels[case.first_level :], outs, lock=False)

    return work


def resample(case: Case) -> Work:
    from dask_image.ndinterp import affine_transform

    def work() -> None:
        turned = affine_transform(da.from_zarr(case.source), TURN[:, :3], TURN[:, 3], order=1, output_chunks=(128,) * 3)
        da.store(turned, created(case, "", turned), lock=False)

    return work


def clean_up(case: Case, smoothed: Callable[[Any], Any] = lambda even: even) -> Work:
    def work() -> None:
        raw, flat = da.from_zarr(case.source, chunks=BLOCK), da.from_zarr(case.source + FLAT, chunks=BLOCK)
        eight = cleaned(raw, flat, smoothed)
        da.store(eight, created(case, "", eight), lock=False)

    return work


def clean_up_smoothly(case: Case) -> Work:
    def smoothed(even: Any) -> Any:
        halo, meta = int(4 * SIGMA + 0.5), np.empty((0, 0, 0), even.dtype)
        return even.map_overlap(scipy.ndimage.gaussian_filter, depth=halo, boundary="none", meta=meta, sigma=SIGMA)

    return clean_up(case, smoothed)


def normalise(case: Case) -> Work:
    """Dask's own percentile is an estimate, and slower than this exact one, which counts each of the 65,536 values."""

    def prepared(raw: Any) -> Any:
        counts = raw.map_blocks(_counts, chunks=(1, 1, 2**16), meta=np.empty((0, 0, 0), int)).compute()
        below, position = counts.reshape(-1, 2**16).sum(0).cumsum(), (raw.size - 1) * np.divide(PERCENTILES, 100)
        low, high = (np.searchsorted(below, rank, "right") for rank in (np.floor(position), np.ceil(position)))
        return normalised(raw, *(low + (high - low) * (position % 1)))

    return pyramid(case, prepared)


def _counts(block: Any) -> Any:
    """A few planes at a time, since bincount makes a 64-bit copy."""
    return np.reshape(sum(np.bincount(part.ravel(), minlength=2**16) for part in np.array_split(block, 64)), (1, 1, -1))


def rechunk(case: Case) -> Work:
    def work() -> None:
        data = da.from_zarr(case.source).rechunk(((case.shards or case.chunks)[0], -1, -1))
        da.store(data, created(case, "", data), lock=False)

    return work


def dataset(case: Case) -> Work:
    import xarray as xr

    def work() -> None:
        source = xr.open_zarr(case.source, chunks={"time": 32}, mask_and_scale=False)
        source.chunk({"time": -1, "latitude": 40}).to_zarr(case.target, encoding=series_encoding(source))

    return work


def dataset_untuned(case: Case) -> Work:
    """With the stored chunks as Dask's, which is what a user gets without choosing others."""
    import xarray as xr

    def work() -> None:
        source = xr.open_zarr(case.source, mask_and_scale=False)
        source.chunk(SERIES).to_zarr(case.target, encoding=series_encoding(source))

    return work


def days(case: Case, engine: str = "netcdf4", parallel: bool = False) -> Work:
    """With the settings that xarray's guide gives for speed, which compare no coordinates."""
    import xarray as xr
    from zarr.codecs import ZstdCodec

    def work() -> None:
        settings = {"data_vars": "minimal", "coords": "minimal", "compat": "override", "join": "override"}
        with xr.open_mfdataset(
            f"{case.source}/*.nc", engine=engine, parallel=parallel, mask_and_scale=False, **settings
        ) as source:
            own = {"chunks": tuple(MONTHS.values()), "compressors": [ZstdCodec(level=1)]}
            source.chunk(time=MONTHS["time"]).to_zarr(case.target, encoding=dict.fromkeys(source.data_vars, own))

    return work


def days_on_cluster(case: Case) -> Work:
    """Processes open and read side by side, which HDF5 does not let threads do."""
    cluster()
    return days(case, "h5netcdf", parallel=True)


def series_encoding(source: Any) -> dict[str, Any]:
    sizes = {**source.sizes, **{dim: n for dim, n in SERIES.items() if n > 0}}
    return {
        name: {"chunks": tuple(sizes[dim] for dim in variable.dims), "compressors": variable.encoding["compressors"]}
        for name, variable in source.data_vars.items()
    }


def halo(case: Case) -> Work:
    def work() -> None:
        data = da.from_zarr(case.source, chunks=(BLOCK,) * 3)
        data = data.map_overlap(edges, depth=1, boundary="nearest", meta=np.empty((0, 0, 0), data.dtype))
        da.store(data, created(case, "", data), lock=False)

    return work


def pyramid_on_cluster(case: Case) -> Work:
    cluster()
    return pyramid(case)


def halo_on_cluster(case: Case) -> Work:
    cluster()
    return halo(case)


def window_sum(windows: Any, axis: tuple[int, ...] = ()) -> Any:
    """Adding the halves of one axis at a time is several times quicker than a sum over all three at once."""
    wide = np.result_type(windows.dtype, np.float32)
    for each in sorted(axis):
        first, second = np.split(windows, 2, each)
        windows = np.add(first, second, dtype=wide)
    return windows.squeeze(axis).astype(wide, copy=False)
