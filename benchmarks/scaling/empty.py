"""Volumes that are nearly empty, and the requests of a rerun that has nothing to do."""

from __future__ import annotations

import os
import time
from pathlib import Path

import numpy as np

import arrayflow as af
from benchmarks import volume
from benchmarks.scaling import heading, row
from tests.servers import BUCKET, OFFLINE, Gcs, Server

CHUNKS, MOST_SECONDS, MOST_RECEIPT_BYTES, MOST_REQUESTS = 50, 120, 10**7, 10


def measure(folder: str) -> bool:
    heading("Side", "Tasks in full", "Tasks run", "Time", "Receipts", "Rerun", "After one more chunk")
    is_met = all([_pyramid_and_labels(f"{folder}/{side}", side) for side in (10_000, 100_000)])  # noqa: C419
    print()
    heading("Chunks", "Requests of a rerun")
    os.environ.update(OFFLINE)
    with Server(Gcs()) as server:
        few, many = (_rerun_requests(server, count) for count in (256, 2560))
    print(f"\nEach further thousand chunks takes {(each := (many - few) / 2.304):.1f} requests.")
    return is_met and each <= MOST_REQUESTS


def _pyramid_and_labels(folder: str, side: int) -> bool:
    source = af.create(f"{folder}/raw", (side,) * 3, dtype="uint8", chunks=64, dims="zyx")
    chunk, corners = (
        volume.load(str(volume.FLYEM / "slices"), (64,) * 3),
        np.random.default_rng(0).integers(0, side // 64, (CHUNKS + 1, 3)) * 64,
    )

    def timed(corners: np.ndarray) -> tuple[af.Plan, af.Report, float]:
        for corner in corners.tolist():
            source[tuple(slice(first, first + 64) for first in corner)] = chunk
        started = time.perf_counter()
        plans = af.plan.pyramid(source, f"{folder}/image"), af.plan.segment(source, f"{folder}/labels", threshold=150)
        return (plan := af.plan.together(*plans)), plan.run(progress=False), time.perf_counter() - started

    plan, first, seconds = timed(corners[1:])
    receipts = sum(path.stat().st_size for path in Path(folder).glob("**/receipts/**/*.json"))
    (_, second, idle), (_, third, more) = timed(corners[:0]), timed(corners[:1])
    counts = f"{plan.task_count:,}", f"{first.tasks_run:,}"
    row(f"{side:,}", *counts, f"{seconds:.1f} s", f"{receipts / 1e6:.1f} MB", f"{idle:.1f} s", f"{more:.1f} s")
    is_right = not second.tasks_run and third.result["objects"] > first.result["objects"]
    return is_right and seconds < MOST_SECONDS and receipts < MOST_RECEIPT_BYTES


def _rerun_requests(server: Server, count: int) -> int:
    url, options = f"gs://{BUCKET}/{count}", server.options
    source = af.create(f"{url}/a", (count // 16 * 128, 16 * 128), dtype="uint8", chunks=128, storage_options=options)
    source[...] = 1
    plan = af.plan.copy(source, f"{url}/b", storage_options=options)
    plan.run(progress=False)
    server.log.clear()
    assert not plan.run(progress=False).tasks_run
    row(f"{count:,}", len(server.log))
    return len(server.log)
