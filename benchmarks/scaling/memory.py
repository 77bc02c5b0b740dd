"""Peak memory above the idle process, and time, as a volume grows tenfold."""

from __future__ import annotations

import math
import os
import shutil
import time
from collections.abc import Callable

import numpy as np

import arrayflow as af
from benchmarks import measuring, volume
from benchmarks.case import THRESHOLD, edges
from benchmarks.jobs import MIB
from benchmarks.scaling import heading, row

WORKERS, BUDGET = 2, 64 * MIB
ALLOWED = 1.25 * WORKERS * BUDGET
SHAPES = {"warm": (64, 128, 128), "small": (128, 1024, 1024), "large": (1280, 1024, 1024)}
CUBES = (1290, 1024, 1024)  # Cubes of 2^3, one element apart, make 50 million objects. Faces cut through many.
RODS = (256, 1024, 1024)  # Each of 262,144 rods runs through all blocks along z, which is the worst kind of object.

# Each gets the folder of a volume, a target and the common keywords.
OPERATIONS: dict[str, Callable[..., af.Plan]] = {
    "copy": lambda at, to, **more: af.plan.copy(f"{at}/cubes", to, shards=128, **more),
    "rechunk": lambda at, to, **more: af.plan.copy(f"{at}/slices", to, chunks=(256, 32, 32), **more),
    "halo map": lambda at, to, **more: af.plan.map_blocks(edges, f"{at}/cubes", to, halo=1, boundary="nearest", **more),
    "downsample": lambda at, to, **more: af.plan.downsample(f"{at}/cubes", to, factors=2, **more),
    "pyramid": lambda at, to, **more: af.plan.pyramid(f"{at}/cubes", to, levels=4, **more),
    "segment": lambda at, to, **more: af.plan.segment(f"{at}/cubes", to, threshold=THRESHOLD, **more),
    "watershed": lambda at, to, **more: af.plan.watershed(f"{at}/cubes", to, **more),
    "measure": lambda at, to, **more: af.plan.measure(f"{at}/cubes", to, intensity=f"{at}/cubes", **more),
}


def measure(folder: str) -> bool:
    for name, shape in SHAPES.items():
        values = volume.load(str(volume.FLYEM / "slices"), shape)
        for layout, chunks in (("cubes", (64, 64, 64)), ("slices", (1, -1, -1))):
            af.create(f"{folder}/{name}/{layout}", shape, dtype="uint8", chunks=chunks, durable=False)[...] = values
    for name, shape, period in (("many", CUBES, 3), ("long", RODS, 2)):
        z, y, x = (np.arange(n) % period < period - 1 for n in shape)
        values = (z | (name == "long"))[:, None, None] * (np.outer(y, x) * np.uint8(255))
        af.create(f"{folder}/{name}/cubes", shape, dtype="uint8", chunks=64, durable=False)[...] = values
    del values

    print(f"{WORKERS} workers with {BUDGET // MIB} MiB each may take {ALLOWED / MIB:.0f} MiB.\n")
    _repeat(f"{folder}/large/cubes", f"{folder}/huge/cubes")
    heading("Operation", "128 MiB", "1,280 MiB", "12,800 MiB")
    peaks: list[int] = []
    for operation in OPERATIONS:
        runs = [_in_new_process(operation, folder, name) for name in ("small", "large")]
        # A small volume gets smaller blocks. Where that shows, a third size tells whether the peak has settled.
        if runs[1][1] > 1.5 * runs[0][1] and operation != "rechunk":
            runs.append(_in_new_process(operation, folder, "huge"))
        row(operation, *[*(f"{peak / MIB:.0f} MiB, {seconds:.1f} s" for seconds, peak, _ in runs), ""][:3])
        peaks += [peak for _, peak, _ in runs]
    print()
    for name, count in (("many", math.prod(-(-n // 3) for n in CUBES)), ("long", math.prod(RODS[1:]) // 4)):
        seconds, peak, result = _in_new_process("segment", folder, name)
        print(f"segment of {result['objects']:,} objects ({name}): {peak / MIB:.0f} MiB, {seconds:.0f} s")
        if result["objects"] != count:
            raise SystemExit(f"there should be {count:,}")
        peaks += [peak] if name == "many" else []
    return max(peaks) <= ALLOWED


def _repeat(source: str, target: str) -> None:
    """Ten times the source along z, with links for its chunks."""
    array = af.open(source)
    af.create(target, (10 * array.shape[0], *array.shape[1:]), like=array)
    os.mkdir(f"{target}/c")
    layers = array.shape[0] // array.chunks[0]
    for z in range(10 * layers):
        os.symlink(f"{source}/c/{z % layers}", f"{target}/c/{z}")


def _in_new_process(operation: str, folder: str, name: str) -> tuple[float, int, dict[str, int]]:
    with measuring.new_process() as process:
        return process.submit(_run, operation, folder, name).result()


def _run(operation: str, folder: str, name: str) -> tuple[float, int, dict[str, int]]:
    def run(name: str) -> af.Report:
        plan = OPERATIONS[operation](f"{folder}/{name}", f"{folder}/out/{name}", memory=BUDGET, durable=False)
        return plan.run(workers=WORKERS, progress=False)

    run("warm")
    os.sync()
    idle, started = measuring.resident(), time.perf_counter()
    measuring.forget_peak()
    report = run(name)
    figures = time.perf_counter() - started, measuring.resident(peak=True) - idle, report.result
    shutil.rmtree(f"{folder}/out")
    return figures
