"""TensorStore, which also reads and writes for the peers that work in memory."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import tensorstore as ts

from benchmarks.case import LEVELS, THRESHOLD, Case, Values, Work

_DRIVERS = {"zarr.json": "zarr3", "attributes.json": "n5", "info": "neuroglancer_precomputed"}
_CODECS = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1, "checksum": False}}]


def opened(path: str) -> Any:
    driver = next(driver for name, driver in _DRIVERS.items() if os.path.exists(f"{path}/{name}"))
    return ts.open({"driver": driver, "kvstore": f"file://{path}"}).result()


def loaded(path: str, order: str = "C") -> Values:
    values: Values = opened(path).read(order=order).result()
    return values


def read(case: Case) -> Work:
    return lambda: loaded(case.source, case.order)


def write(case: Case) -> Work:
    data = loaded(case.source, case.order)
    return lambda: start_writing(case, "", data).result()


def pyramid_in_memory(case: Case) -> Work:
    """Each level is made from the last in memory, while the writes go on in the background."""

    def work() -> None:
        data, writes = opened(case.source), []
        for level in range(case.first_level, LEVELS):
            view = ts.downsample(data, [2, 2, 2], case.method) if level else data
            data = ts.array(view.read().result(), copy=False)
            writes.append(start_writing(case, f"/{level}", data))
        for pending in writes:
            pending.result()

    return work


def pyramid_streamed(case: Case) -> Work:
    """Each level is made from the stored one before it, as for a volume that fits no memory."""

    def work() -> None:
        data = opened(case.source)
        for level in range(case.first_level, LEVELS):
            start_writing(case, f"/{level}", ts.downsample(data, [2, 2, 2], case.method) if level else data).result()
            data = opened(f"{case.target}/{level}")

    return work


def rechunk_in_memory(case: Case) -> Work:
    return lambda: start_writing(case, "", loaded(case.source)).result()


def rechunk_streamed(case: Case) -> Work:
    return lambda: start_writing(case, "", opened(case.source)).result()


def cc3d(case: Case) -> Work:
    from cc3d import connected_components

    def work() -> None:
        labels = connected_components(
            loaded(case.source) >= THRESHOLD, connectivity=6, out_dtype=np.uint32, binary_image=True
        )
        start_writing(case, "", labels).result()

    return work


def tinybrain(case: Case) -> Work:
    """On the transpose, which is the Fortran order that it works in."""
    from tinybrain import downsample_segmentation, downsample_with_averaging

    data = loaded(case.source).T
    reduce = downsample_with_averaging if case.method == "mean" else downsample_segmentation
    return lambda: reduce(data, (2, 2, 2))[0].T


def start_writing(case: Case, path: str, data: Any) -> Any:
    codecs: list[Any] = _CODECS
    if case.shards:
        codecs = [{"name": "sharding_indexed", "configuration": {"chunk_shape": case.chunks, "codecs": codecs}}]
    grid = {"name": "regular", "configuration": {"chunk_shape": case.shards or case.chunks}}
    metadata = {"shape": data.shape, "data_type": data.dtype.name, "chunk_grid": grid, "codecs": codecs}
    spec = {"driver": "zarr3", "kvstore": f"file://{case.target}{path}", "metadata": metadata}
    if case.format != "zarr3":  # The job stores the source again, so it takes after that.
        spec = opened(case.source).spec().to_json() | {"kvstore": spec["kvstore"]}
        spec.pop("scale_index", None)
    # Many threads overlap the waits for syncs, and only get in the way where there are none.
    settings = {"file_io_sync": case.synced} | ({"file_io_concurrency": {"limit": 64}} if case.synced else {})
    out = ts.open(spec, create=True, context=ts.Context(settings)).result()
    return out.write(data, can_reference_source_data_indefinitely=True)
