"""How often a source is read where its chunks do not suit the blocks."""

from __future__ import annotations

import os
import shutil
import time
from pathlib import Path

import numpy as np
from PIL import Image

import arrayflow as af
from benchmarks import volume
from benchmarks.scaling import heading, row

MOST_READS = 3


def measure(folder: str) -> bool:
    os.environ["ARRAYFLOW_PROCESSES"] = "0"  # so that this process has all the CPU time
    heading("Job", "Source", "Reads of the source", "CPU time")
    reads, tile = [], volume.load(str(volume.FLYEM / "slices"), (128, 256, 256))
    for side in (1296, 4096):
        os.mkdir(slices := f"{folder}/slices")
        for number, plane in enumerate(tile):
            mirrored = np.pad(plane, (0, side - len(plane)), "symmetric")
            Image.fromarray(mirrored).save(f"{slices}/{number:03}.png", compress_level=1)
        name = f"128 PNGs of {side}^2"
        reads.append(_run("pyramid", name, slices, af.plan.pyramid(slices, f"{folder}/out.ome.zarr")))
        copy = af.plan.copy(slices, f"{folder}/out.zarr")
        _run("copy, then pyramid", name, slices, af.plan.pyramid(copy, f"{folder}/second.ome.zarr"))
        _empty(folder)
    for shape in ((128, 512, 512), (1280, 512, 512)):
        source = f"{folder}/raw"
        af.plan.copy(volume.load(str(volume.FLYEM / "slices"), shape), source, chunks=128).run(progress=False)
        reads.append(_run("watershed", shape, source, af.plan.watershed(source, f"{folder}/out")))
        _empty(folder)
    return max(reads) <= MOST_READS


def _run(name: str, shape: object, source: str, plan: af.Plan) -> float:
    size = sum(
        path.stat().st_size for path in Path(source).glob("**/*") if path.is_file() and "_arrayflow" not in path.parts
    )
    started = time.process_time()
    reads = plan.run(progress=False).bytes_read / size
    row(name, shape, f"{reads:.1f}" if "then" not in name else "", f"{time.process_time() - started:.1f} s")
    return reads


def _empty(folder: str) -> None:
    for name in os.listdir(folder):
        shutil.rmtree(f"{folder}/{name}")
