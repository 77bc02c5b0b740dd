"""zarr-python with the zarrs pipeline, and the arrays that Dask, Cubed and xarray-beam write. None of them syncs."""

from __future__ import annotations

from typing import Any

import zarr
from zarr.codecs import ZstdCodec

from benchmarks.case import Case, Work


def use_zarrs() -> None:
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})


def created(case: Case, path: str, like: Any) -> Any:
    storage: dict[str, Any] = {"chunks": case.chunks, "shards": case.shards, "compressors": ZstdCodec(level=1)}
    return zarr.create_array(case.target + path, shape=like.shape, dtype=like.dtype, **storage)


def read(case: Case) -> Work:
    use_zarrs()
    return lambda: zarr.open_array(case.source, mode="r")[...]  # type: ignore[return-value, unused-ignore]


def write(case: Case) -> Work:
    data = read(case)()

    def work() -> None:
        created(case, "", data)[...] = data

    return work


def cubed_rechunk(case: Case) -> Work:
    import cubed

    use_zarrs()

    def work() -> None:
        spec = cubed.Spec(work_dir=f"{case.target}-scratch", allowed_mem="2GB", executor_name="threads")
        data = cubed.from_zarr(case.source, spec=spec).rechunk((case.chunks[0], -1, -1))
        cubed.store(data, created(case, "", data))

    return work
