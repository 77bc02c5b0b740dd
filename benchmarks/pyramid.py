"""Times a mean pyramid (a copy of level 0, and three reduced levels) in arrayflow, TensorStore and Dask.

Each tool runs in a process of its own, in turn. It does a small pyramid first, so that imports and compilation
are not timed. Every tool reads the source once, writes the same chunks with the same compression, and has all
cores. The outputs must be equal.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import arrayflow as af
from benchmarks import volume

LEVELS, CHUNKS = 4, (64, 64, 64)
CODECS = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1, "checksum": False}}]


def with_arrayflow(source: str, target: str, synced: bool) -> None:
    af.plan.pyramid(source, target, levels=LEVELS, factors=2, durable=synced).run(progress=False)


def with_tensorstore(source: str, target: str, synced: bool) -> None:
    """Each level is made from the last in memory, while the writes go on in the background."""
    import tensorstore as ts

    context = ts.Context({"file_io_sync": synced})
    grid = {"name": "regular", "configuration": {"chunk_shape": CHUNKS}}
    data = ts.open({"driver": "zarr3", "kvstore": f"file://{source}"}, context=context).result().read().result()
    writes = []
    for level in range(LEVELS):
        if level:
            data = ts.downsample(ts.array(data, copy=False), [2, 2, 2], "mean").read().result()
        metadata = {"shape": data.shape, "data_type": data.dtype.name, "chunk_grid": grid, "codecs": CODECS}
        spec = {"driver": "zarr3", "kvstore": f"file://{target}/{level}", "metadata": metadata}
        out = ts.open(spec, create=True, context=context).result()
        writes.append(out.write(data, can_reference_source_data_indefinitely=True))
    for write in writes:
        write.result()


def with_tensorstore_streamed(source: str, target: str, synced: bool) -> None:
    """Each level is made from the stored one before it, chunk by chunk, as for a volume that fits no memory."""
    import tensorstore as ts

    context = ts.Context({"file_io_sync": synced})
    grid = {"name": "regular", "configuration": {"chunk_shape": CHUNKS}}
    view = ts.open({"driver": "zarr3", "kvstore": f"file://{source}"}, context=context).result()
    for level in range(LEVELS):
        metadata = {"shape": view.shape, "data_type": view.dtype.name, "chunk_grid": grid, "codecs": CODECS}
        spec = {"driver": "zarr3", "kvstore": f"file://{target}/{level}", "metadata": metadata}
        out = ts.open(spec, create=True, context=context).result()
        out.write(view).result()
        view = ts.downsample(out, [2, 2, 2], "mean")


def with_dask(source: str, target: str, synced: bool) -> None:
    """Blocks of 256^3, which is much quicker than a task for each chunk. zarr-python cannot sync."""
    import dask.array as da
    import zarr
    from zarr.codecs import ZstdCodec

    data = da.from_zarr(source, chunks=(256, 256, 256))
    levels: list[Any] = []
    outs: list[Any] = []
    for level in range(LEVELS):
        if level:
            total = da.coarsen(_window_sum, data, dict.fromkeys(range(3), 2))
            data = (total / 8).round().astype(data.dtype).rechunk(256)
        compressor = ZstdCodec(level=1)
        levels.append(data)
        outs.append(
            zarr.create_array(
                f"{target}/{level}", shape=data.shape, dtype=data.dtype, chunks=CHUNKS, compressors=compressor
            )
        )
    da.store(levels, outs, lock=False, scheduler="threads")


def _window_sum(windows: Any, axis: tuple[int, ...] = ()) -> Any:
    """Adding the halves of one axis at a time is several times quicker than a sum over all three at once."""
    wide = np.result_type(windows.dtype, np.float32)
    for each in sorted(axis):
        first, second = np.split(windows, 2, each)
        windows = np.add(first, second, dtype=wide)
    return windows.squeeze(axis).astype(wide, copy=False)


TOOLS: dict[str, Callable[[str, str, bool], None]] = {
    "arrayflow": with_arrayflow,
    "TensorStore, in memory": with_tensorstore,
    "TensorStore, streamed": with_tensorstore_streamed,
    "Dask": with_dask,
}


def timed(tool: str, folder: str, synced: bool) -> float:
    TOOLS[tool](f"{folder}/small", f"{folder}/warm", synced)
    os.sync()
    started = time.perf_counter()
    TOOLS[tool](f"{folder}/source", f"{folder}/out", synced)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--volume", default=str(volume.FLYEM), help="PNG slices, or anything that af.open reads")
    parser.add_argument("--shape", type=int, nargs=3, default=(512, 1024, 1024), help="multiples of 8")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if not os.path.exists(arguments.volume):
        parser.error(f"{arguments.volume} does not exist; pass --volume")

    with tempfile.TemporaryDirectory(dir=".", prefix="bench-") as relative:
        folder = os.path.abspath(relative)
        data = volume.load(arguments.volume, tuple(arguments.shape))
        for name, values in (("source", data), ("small", data[:128, :128, :128])):
            af.create(f"{folder}/{name}", values.shape, dtype=values.dtype, chunks=CHUNKS, durable=False)[...] = values
        del data, values
        slower = [compare(folder, synced, arguments.repeats) for synced in (False, True)]
    sys.exit("arrayflow was not the fastest" if any(slower) else 0)


def compare(folder: str, synced: bool, repeats: int) -> bool:
    """Print the times, and say whether a peer was faster."""
    seconds: dict[str, list[float]] = {tool: [] for tool in TOOLS if not (synced and tool == "Dask")}
    expected = None
    for repeat in range(repeats):
        for tool, times in seconds.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                times.append(process.submit(timed, tool, folder, synced).result())
            if not repeat:
                levels = [af.open(f"{folder}/out/{level}").read() for level in range(LEVELS)]
                expected = expected or levels
                if not all(map(np.array_equal, levels, expected)):
                    sys.exit(f"{tool} wrote other values than arrayflow")
            for name in ("out", "warm"):
                shutil.rmtree(f"{folder}/{name}")
    medians = {tool: statistics.median(times) for tool, times in seconds.items()}
    print(f"\n{'synced' if synced else 'not synced':<24}  median   range         against arrayflow")
    for tool, times in seconds.items():
        spread = f"{min(times):.2f}-{max(times):.2f} s"
        print(f"{tool:<24} {medians[tool]:5.2f} s   {spread:<13} {medians[tool] / medians['arrayflow']:.2f}x")
    return min(medians.values()) < medians["arrayflow"]


if __name__ == "__main__":
    main()
