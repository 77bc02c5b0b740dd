"""Throughput against the tests' GCS server, with 50 ms of latency, in a process of its own."""

from __future__ import annotations

import os
import time
from typing import Any
from unittest import mock

import distributed
import numpy as np

import arrayflow as af
from arrayflow.array.io_context import IOContext
from benchmarks import measuring
from benchmarks.scaling import heading, row
from tests.servers import BUCKET, OFFLINE, Gcs, Server

LATENCY, CHUNK, ROUNDS = 0.05, 32**3, 40


def measure(folder: str) -> bool:
    os.environ.update(OFFLINE)
    with measuring.new_process() as process:
        options = process.submit(_serve).result()
        values = np.random.default_rng(0).integers(0, 200, 32 * ROUNDS * CHUNK, "uint8")

        def created(name: str) -> af.Array:
            return af.create(
                f"gs://{BUCKET}/{name}", values.shape, dtype="uint8", chunks=CHUNK, storage_options=options
            )

        (source := created("source"))[...] = values
        heading("In flight", "Chunks read a second", "Of linear", "Chunks written a second", "Of linear")
        rates: dict[int, list[float]] = {}
        for lanes in (1, 4, 16, 32):
            part, target = slice(lanes * ROUNDS * CHUNK), created(f"lanes-{lanes}")
            with mock.patch.object(IOContext, "concurrency", lambda *_, lanes=lanes: lanes):
                times = [time.perf_counter()]
                source[part].read()
                times.append(time.perf_counter())
                target[part] = values[part]
                times.append(time.perf_counter())
            rates[lanes] = list(lanes * ROUNDS / np.diff(times))
            shares = [rate / alone / lanes for rate, alone in zip(rates[lanes], rates[1], strict=True)]
            row(
                lanes,
                *(
                    cell
                    for rate, share in zip(rates[lanes], shares, strict=True)
                    for cell in (f"{rate:.0f}", f"{share:.0%}")
                ),
            )

        one, two = (_on_workers(count, source, options) for count in (1, 2))
        print(f"\nA copy takes {one:.1f} s on one Dask worker and {two:.1f} s on two: {one / two:.2f}x")
    return bool(min(shares) >= 0.8 and one >= 1.8 * two)


def _serve() -> dict[str, Any]:
    server = Server(Gcs()).__enter__()
    server.latency = LATENCY
    return dict(server.options)


def _on_workers(count: int, source: af.Array, options: dict[str, Any]) -> float:
    local: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with distributed.Client(n_workers=count, threads_per_worker=1, **local) as client:
        client.run(lambda: source[0].read())  # Imports and connects.
        plan = af.plan.copy(source, f"gs://{BUCKET}/workers-{count}", storage_options=options)
        return plan.run("dask", client=client).seconds
