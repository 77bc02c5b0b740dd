"""Plans and graphs for the H01 human cortex volume, which has 3.3 billion chunks."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable

import apache_beam as beam

import arrayflow as af
from benchmarks.scaling import heading, row

SHAPE, CHUNKS = (5_000, 350_000, 500_000), (16, 128, 128)


def measure(folder: str) -> bool:
    source = af.create(f"{folder}/h01", SHAPE, dtype="uint8", chunks=CHUNKS, dims="zyx", voxel_size=(33, 4, 4))
    af.plan.copy(source[:1, :1, :1], f"{folder}/warm").to_dask()
    builders: dict[str, Callable[[], af.Plan]] = {
        "pyramid": lambda: af.plan.pyramid(source, f"{folder}/image"),
        "segment": lambda: af.plan.segment(source, f"{folder}/labels", threshold=150),
    }
    heading("Plan", "Tasks", "Build and explain", "Pickle", "Dask graph", "Beam transforms")
    is_met, texts = True, []
    for name, build in builders.items():
        started = time.perf_counter()
        texts.append((plan := build()).explain())
        built = time.perf_counter()
        keys = len(dict(plan.to_dask().dask))
        graphed, size = time.perf_counter(), len(pickle.dumps(plan))
        pipeline = beam.Pipeline("FnApiRunner")
        _ = pipeline | plan.to_beam()
        transforms = len(pipeline.to_runner_api().components.transforms)
        dask = f"{keys:,} keys in {graphed - built:.1f} s"
        row(name, f"{plan.task_count:,}", f"{built - started:.2f} s", f"{size / 1000:.0f} kB", dask, transforms)
        is_met &= built - started < 1 and size < 100_000 and keys < 100_000
    print("\n" + "\n\n".join(texts))
    return is_met
