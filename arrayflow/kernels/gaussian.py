"""A Gaussian filter that does SciPy's arithmetic in SciPy's order, but on many lines at a time."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import scipy.ndimage
from numpy.typing import NDArray

from arrayflow.compiled.compiling import inline, kernel

Values = NDArray[Any]
_LINES = 128


def smooth(values: Values, sigma: tuple[float, ...], truncate: float) -> None:
    """`scipy.ndimage.gaussian_filter`, in place, on floats in C order."""
    for axis, own in enumerate(sigma):
        if radius := int(truncate * own + 0.5):
            impulse = (np.arange(2 * radius + 1) == radius).astype(float)
            weights = scipy.ndimage.gaussian_filter1d(impulse, own, truncate=truncate, mode="constant")[: radius + 1]
            filter_axis(values, axis, weights)


def filter_axis(values: Values, axis: int, weights: Values) -> None:
    """A symmetric filter, in place. `weights` runs from its end to its middle, and the edges are reflected."""
    sources = np.pad(np.arange(values.shape[axis]), len(weights) - 1, "symmetric")
    lines = values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)
    if lines.shape[2] == 1:
        _along_rows(lines[..., 0], sources, weights)
    else:
        _across_rows(lines, sources, weights)


@functools.cache
def equals_scipy() -> bool:
    """It does not where SciPy was compiled to fuse multiplications with additions, as is usual on ARM."""
    sample = np.random.default_rng(0).random((40, 40))
    expected = scipy.ndimage.gaussian_filter(sample, 1.5)
    smooth(sample, (1.5, 1.5), 4)
    return bool(np.array_equal(sample, expected))


@inline
def _weigh(padded: Values, step: int, weights: Values, total: Values) -> None:
    """The weighted sums for `total`, where the neighbours of an element of `padded` are `step` apart."""
    radius, count = len(weights) - 1, len(total)
    centre, weight = padded[radius * step : radius * step + count], weights[radius]
    for at in range(count):
        total[at] = centre[at] * weight
    for offset in range(radius):
        before, weight = padded[offset * step : offset * step + count], weights[offset]
        after = padded[(2 * radius - offset) * step : (2 * radius - offset) * step + count]
        for at in range(count):
            total[at] += (before[at] + after[at]) * weight


@kernel
def _along_rows(rows: Values, sources: Values, weights: Values) -> None:
    radius, length = len(weights) - 1, rows.shape[1]
    padded, total = np.empty(len(sources)), np.empty(length)
    inside = padded[radius : radius + length]
    for number in range(len(rows)):
        row = rows[number]
        for at in range(length):
            inside[at] = row[at]
        for at in range(radius):
            padded[at], padded[-1 - at] = row[sources[at]], row[sources[-1 - at]]
        _weigh(padded, 1, weights, total)
        for at in range(length):
            row[at] = total[at]


@kernel
def _across_rows(planes: Values, sources: Values, weights: Values) -> None:
    padded, room = np.empty(len(sources) * _LINES), np.empty(_LINES)
    for number in range(len(planes)):
        for start in range(0, planes.shape[2], _LINES):
            count = min(_LINES, planes.shape[2] - start)
            total = room[:count]
            for line in range(len(sources)):
                row, own = planes[number, sources[line], start : start + count], padded[line * _LINES :]
                for at in range(count):
                    own[at] = row[at]
            for line in range(planes.shape[1]):
                _weigh(padded[line * _LINES :], _LINES, weights, total)
                row = planes[number, line, start : start + count]
                for at in range(count):
                    row[at] = total[at]
