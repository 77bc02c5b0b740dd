"""Time where only a sixteenth of a volume is stored, or is kept by a mask."""

from __future__ import annotations

import os
import shutil

import numpy as np

import arrayflow as af
from benchmarks import volume
from benchmarks.scaling import heading, row
from benchmarks.scaling.memory import OPERATIONS

SHAPE, PART = (512, 2048, 2048), np.s_[:, :512, :512]
_MOST_SHARE = 2 / 16


def measure(folder: str) -> bool:
    values = volume.load(str(volume.FLYEM / "slices"), SHAPE)
    for name, shape, part in (("warm", (64,) * 3, np.s_[:64, :64, :64]), ("full", SHAPE, ...), ("sparse", SHAPE, PART)):
        af.create(f"{folder}/{name}/cubes", shape, dtype="uint8", chunks=64, durable=False)[part] = values[part]
    del values
    mask = af.create(f"{folder}/mask", tuple(n // 64 for n in SHAPE), dtype="bool")
    mask[:, :8, :8] = True

    heading("Operation", "All 2 GiB", "15/16 absent", "15/16 masked")
    is_met = True
    for operation, build in OPERATIONS.items():
        if operation == "rechunk":
            continue
        seconds = []
        for name, masked in (("warm", None), ("full", None), ("sparse", None), ("full", mask)):
            os.sync()
            plan = build(f"{folder}/{name}", f"{folder}/out", mask=masked, durable=False)
            seconds.append(plan.run(progress=False).seconds)
            shutil.rmtree(f"{folder}/out")
        _, full, *parts = seconds
        row(operation, f"{full:.1f} s", *(f"{part:.1f} s, {part / full:.0%}" for part in parts))
        is_met &= max(parts) <= _MOST_SHARE * full
    return is_met
