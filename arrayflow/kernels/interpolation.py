"""Values between the elements of a block of three axes, with SciPy's arithmetic in SciPy's order.

The source's coordinate on axis `a`, for `out[z, y, x]`, is `planes[a, z] + rows[a, y] + columns[a, x]`.
`limits[a]` has the lowest and the highest coordinate there is. One beyond them is moved there, or with `is_constant`
its element of `out` is left as it is. `first` is the index of the block's first element.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import inline, kernel

Values = NDArray[Any]

SPLINE_RADIUS = 12
"""The filter that makes a cubic spline's coefficients is cut off here, where its weights are 1.4e-7 of the largest."""


def spline_weights() -> Values:
    weights = (math.sqrt(3) - 2) ** np.arange(SPLINE_RADIUS, -1, -1)
    return np.asarray(weights / (2 * weights.sum() - 1))


@inline
def _place(start: Values, columns: Values, x: int, limits: Values) -> tuple[float, float, float, bool]:
    a, b, c = start[0] + columns[0, x], start[1] + columns[1, x], start[2] + columns[2, x]
    p = min(max(a, limits[0, 0]), limits[0, 1])
    q = min(max(b, limits[1, 0]), limits[1, 1])
    r = min(max(c, limits[2, 0]), limits[2, 1])
    return p, q, r, (p == a) & (q == b) & (r == c)


@inline
def _rounded(value: float, low: float, high: float) -> float:
    """For an integer type, whose range is `low` to `high`. Floats have an empty range."""
    if low < high:
        return min(max(value + 0.5 if value > 0 else value - 0.5, low), high)
    return value


@kernel
def nearest(
    block: Values,
    first: Values,
    planes: Values,
    rows: Values,
    columns: Values,
    limits: Values,
    is_constant: bool,
    out: Values,
) -> None:
    start = np.empty(3)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            for axis in range(3):
                start[axis] = planes[axis, z] + rows[axis, y]
            for x in range(out.shape[2]):
                p, q, r, is_inside = _place(start, columns, x, limits)
                if is_inside or not is_constant:
                    i, j, k = int(p + 0.5) - first[0], int(q + 0.5) - first[1], int(r + 0.5) - first[2]
                    out[z, y, x] = block[np.uint64(i), np.uint64(j), np.uint64(k)]


@kernel
def linear(
    block: Values,
    first: Values,
    planes: Values,
    rows: Values,
    columns: Values,
    limits: Values,
    is_constant: bool,
    out: Values,
    low: float,
    high: float,
) -> None:
    start = np.empty(3)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            for axis in range(3):
                start[axis] = planes[axis, z] + rows[axis, y]
            for x in range(out.shape[2]):
                p, q, r, is_inside = _place(start, columns, x, limits)
                if is_inside or not is_constant:
                    i, i1, u, u1 = _pair(start[0] + columns[0, x], p, first[0])
                    j, j1, v, v1 = _pair(start[1] + columns[1, x], q, first[1])
                    k, k1, w, w1 = _pair(start[2] + columns[2, x], r, first[2])
                    total = block[i, j, k] * u * v * w + block[i, j, k1] * u * v * w1
                    total = total + block[i, j1, k] * u * v1 * w + block[i, j1, k1] * u * v1 * w1
                    total = total + block[i1, j, k] * u1 * v * w + block[i1, j, k1] * u1 * v * w1
                    total = total + block[i1, j1, k] * u1 * v1 * w + block[i1, j1, k1] * u1 * v1 * w1
                    out[z, y, x] = _rounded(total, low, high)


@inline
def _pair(exact: float, coordinate: float, first: int) -> tuple[Any, Any, float, float]:
    """The two neighbours and their weights. One with no weight is not used, so a NaN there does not spread."""
    below = int(coordinate)
    weight = 1.0 - (exact - math.floor(exact))  # Beyond an edge, both weights fall on the element there.
    return np.uint64(below - first), np.uint64(below - first + (coordinate > below)), weight, 1.0 - weight


@kernel
def cubic(
    block: Values,
    first: Values,
    planes: Values,
    rows: Values,
    columns: Values,
    limits: Values,
    is_constant: bool,
    out: Values,
    low: float,
    high: float,
) -> None:
    """`block` has the spline's coefficients, and reaches two elements past the limits on each axis longer than one."""
    start, weights, corner = np.empty(3), np.zeros((3, 4)), np.zeros(3, np.int64)
    weights[:, 0] = 1
    depth, height, width = min(block.shape[0], 4), min(block.shape[1], 4), min(block.shape[2], 4)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            for axis in range(3):
                start[axis] = planes[axis, z] + rows[axis, y]
            for x in range(out.shape[2]):
                p, q, r, is_inside = _place(start, columns, x, limits)
                if is_inside or not is_constant:
                    for axis, coordinate in enumerate((p, q, r)):
                        if block.shape[axis] > 1:
                            below = math.floor(coordinate)
                            corner[axis], t = below - 1 - first[axis], coordinate - below
                            s = 1 - t
                            weights[axis, 0], weights[axis, 1] = s * s * s / 6, (t * t * (t - 2) * 3 + 4) / 6
                            weights[axis, 2], weights[axis, 3] = (s * s * (s - 2) * 3 + 4) / 6, t * t * t / 6
                    total = 0.0
                    for i in range(depth):
                        for j in range(height):
                            line, along = block[corner[0] + i, corner[1] + j, corner[2] :], 0.0
                            for k in range(width):
                                along += line[k] * weights[2, k]
                            total += along * weights[0, i] * weights[1, j]
                    out[z, y, x] = _rounded(total, low, high)
