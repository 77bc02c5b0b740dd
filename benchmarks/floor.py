"""The least that a job can take: decompress each input chunk and compress each output chunk once, on all cores."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numcodecs import zstd

import arrayflow as af
from arrayflow.geometry import Box, Grid
from arrayflow.stores.concurrency import cores


def floor(inputs: list[str], outputs: list[str]) -> float:
    seconds = 0.0
    for path in (*inputs, *outputs):
        array = af.open(path)
        values = array.read()
        whole = Box.of(values.shape)
        chunks = [values[box.within(whole)].tobytes() for box in Grid.over(whole, array.chunks)]
        if path in outputs:
            seconds += _on_all_cores(lambda chunk, _: zstd.compress(chunk, 1), chunks, 0)
        else:
            seconds += _on_all_cores(zstd.decompress, [zstd.compress(chunk, 1) for chunk in chunks], len(chunks[0]))
    return seconds


def _on_all_cores(work: Callable[[bytes, Any], object], items: list[bytes], room: int) -> float:
    def share(number: int) -> None:
        reused = np.empty(room, np.uint8)
        for item in items[number :: cores()]:
            work(item, reused)

    with ThreadPoolExecutor(cores()) as pool:
        started = time.perf_counter()
        list(pool.map(share, range(cores())))
        return time.perf_counter() - started
