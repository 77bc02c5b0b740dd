"""Downsampling for any rank and numeric dtype.

The kernels see an array as rows along its last axis. A table says which rows make up each row of the result,
so the rank never reaches compiled code, and each kernel compiles once for each dtype.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.buffers import borrow
from arrayflow.geometry import Box, Index
from arrayflow.kernels import halving, windows

_KEPT_ROWS = 2**16


def downsample(
    data: NDArray[Any], factors: Index, method: str, origin: Index | None = None, nodata: Any = None
) -> NDArray[Any]:
    """Reduce each window of `factors`. Windows start at absolute multiples of it, and `data` at `origin`.

    A window at an edge reduces what it has, and one with nothing but `nodata` gives `nodata`.
    """
    box = Box.of(data.shape, origin)
    if method == "stride":
        index: tuple[Any, ...] = tuple(slice(-first % f, None, f) for first, f in zip(box.start, factors, strict=True))
        return data[(*index, ...)].copy()
    shape = box.coarsen(factors).shape
    if shape == data.shape or not data.size:
        return data.copy() if data.size else np.empty(shape, data.dtype)
    if data.dtype.kind == "c":
        return _complex(data, factors, method, box.start, nodata)
    if data.dtype == np.float16:
        return downsample(data.astype(np.float32), factors, method, origin, nodata).astype(np.float16)

    axes = [axis for axis, n in enumerate(data.shape) if n > 1]
    box, factors = box.take(axes), tuple(factors[axis] for axis in axes)
    rows = (
        np.ascontiguousarray(data).view(np.uint8 if data.dtype.kind == "b" else data.dtype).reshape(-1, box.shape[-1])
    )
    halves = nodata is None and factors[-1] == 2 and max(factors) == 2 and halving.handles(rows.dtype, method)
    halves = halves and factors.count(2) <= 3
    phase = Box.of(box.shape, tuple(map(int.__mod__, box.start, factors)))
    coarse = box.coarsen(factors).shape
    out, lead, done = borrow((math.prod(coarse[:-1]), coarse[-1]), rows.dtype), phase.start[-1], 0
    for slab, part in _slabs(phase, factors, rows):
        table = (_kept_row_table if len(part) <= _KEPT_ROWS else _row_table)(slab, factors, halves)
        result, done = out[done : done + len(table)], done + len(table)
        if halves:
            halving.halve(part, table, lead, method, result)
        else:
            windows.reduce(part, table, factors[-1], lead, method, nodata, result)
    return out.view(data.dtype).reshape(shape)


def summed(data: NDArray[Any], factors: Index, origin: Index) -> NDArray[Any]:
    """The sum of each window of floats, less its NaNs. A window with nothing else gives NaN."""
    totals, counts = np.where(data == data, data, 0).astype(np.float64), data == data
    for axis, (size, factor, first) in enumerate(zip(data.shape, factors, origin, strict=True)):
        starts = np.maximum(np.arange(-(first % factor), size, factor), 0)
        totals, counts = np.add.reduceat(totals, starts, axis), np.logical_or.reduceat(counts, starts, axis)
    return np.where(counts, totals, np.nan).astype(data.dtype)


def around_circle(data: NDArray[Any], factors: Index, origin: Index, nodata: Any, period: float) -> NDArray[Any]:
    """The mean of each window of angles. One with a jump of over half a turn in it is averaged across that seam."""
    means = downsample(data, factors, "mean", origin, nodata)
    angles = data if nodata is None else np.where(data == nodata, np.nan, data)
    indices = [(np.arange(n) + first % f) // f for n, f, first in zip(data.shape, factors, origin, strict=True)]
    jumps = np.zeros(data.shape, bool)
    for axis, windows_of in enumerate(indices):
        far = np.abs(np.diff(np.moveaxis(angles, axis, -1))) > period / 2
        np.moveaxis(jumps, axis, -1)[..., 1:] |= far & (np.diff(windows_of) == 0)
    if not jumps.any():
        return means
    least, greatest = (downsample(angles, factors, method, origin, np.nan) for method in ("min", "max"))
    joined = angles + period * (greatest[np.ix_(*indices)] - angles > period / 2)
    across = downsample(joined.astype(np.float64), factors, "mean", origin, np.nan)
    across -= period * np.where(least < 0, across > period / 2, across >= period)
    return np.where(downsample(jumps, factors, "max", origin), across, means).astype(data.dtype)


def _slabs(box: Box, factors: Index, rows: NDArray[Any]) -> Iterator[tuple[Box, NDArray[Any]]]:
    """A large array in parts of whole windows along its first axis, which share one small table."""
    if len(rows) <= _KEPT_ROWS:
        yield box, rows
        return
    each, first, window = len(rows) // box.shape[0], box.start[0], factors[0]
    thickness = max(_KEPT_ROWS // 4 // (each * window), 1) * window
    for at in range(0, box.stop[0], thickness):
        start, stop = max(at, first), min(at + thickness, box.stop[0])
        yield box.with_axis(0, start - at, stop - at), rows[(start - first) * each : (stop - first) * each]


def _row_table(box: Box, factors: Index, repeat: bool) -> NDArray[np.int64]:
    """For each row of the result, the rows of its windows: -1 where one is outside, or with `repeat` the nearest."""
    table = np.zeros((1, 1), np.int64)
    coarse = box.coarsen(factors)
    for axis, size in enumerate(box.shape[:-1]):
        starts = np.arange(coarse.shape[axis]) * factors[axis] - box.start[axis] % factors[axis]
        stops = np.minimum(starts + factors[axis], size)[:, None]
        index = np.maximum(starts, 0)[:, None] + np.arange(min(factors[axis], size))
        index = np.where(index < stops, index, stops - 1 if repeat else -1)[None, :, None, :]
        before = table[:, None, :, None]
        table = np.where((before < 0) | (index < 0), -1, before * size + index)
        table = table.reshape(table.shape[0] * table.shape[1], -1)
    return table


_kept_row_table = functools.lru_cache(maxsize=8)(_row_table)  # The tiles of an array have few shapes.


def _complex(data: NDArray[Any], factors: Index, method: str, origin: Index, nodata: Any) -> NDArray[Any]:
    absent = np.zeros(data.shape, bool) if nodata is None else np.isnan(data) if np.isnan(nodata) else data == nodata
    if method == "mean":
        total = np.where(absent, 0, data)
        real, imaginary, share = (
            downsample(part.astype(np.float64), factors, method, origin) for part in (total.real, total.imag, ~absent)
        )
        empty = share == 0
        out = (real + 1j * imaginary) / np.where(empty, 1, share)
    else:
        # The other methods pick a value by NumPy's order of complex numbers, so they can work on its rank.
        values, ranks = np.unique(data, return_inverse=True)
        picked = downsample(np.where(absent, -1, ranks.reshape(data.shape)), factors, method, origin, -1)
        out, empty = values[picked], picked < 0
    return np.where(empty, nodata or 0, out).astype(data.dtype)
