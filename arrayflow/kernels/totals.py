"""Running sums, means, extremes, deviations and counts of columns, which leave out NaN and merge in any order.

A sum is kept as two doubles, the second for what rounding took from the first. That is about 100 bits, so the order
of the terms does not reach the result unless nearly all of them cancel.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from arrayflow.compiled.compiling import kernel

State = NDArray[Any]
"""A row for each figure that is kept, and a column for each result."""

_EXTREMES = {"min": np.fmin, "max": np.fmax}
_WORD = 2**32


def start(method: str, dtype: np.dtype[Any], width: int, nodata: int | None = None) -> State:
    """Here and below, `nodata` is to integers what NaN is to floats."""
    if method not in _EXTREMES:  # The count, then the sum and the sum of squares.
        return np.zeros(({"count": 1, "std": 5}.get(method, 3), width))
    if nodata is not None:
        return np.full((1, width), nodata, dtype)
    if dtype.kind in "bf":
        return np.full((1, width), np.nan if dtype.kind == "f" else method == "min", dtype)
    return np.full((1, width), np.iinfo(dtype).max if method == "min" else np.iinfo(dtype).min, dtype)


def add(method: str, state: State, rows: NDArray[Any], nodata: int | None = None) -> None:
    absent = None if nodata is None else rows == nodata
    if method in _EXTREMES and absent is not None:
        best = _EXTREMES[method].reduce(np.where(absent, start(method, rows.dtype, 1), rows), keepdims=True)
        merge(method, state, np.where(absent.all(0), state, best), nodata)
    elif method in _EXTREMES:
        _EXTREMES[method](state[0], _EXTREMES[method].reduce(rows), out=state[0])
    elif method == "count":
        state[0] += np.count_nonzero(rows == rows if absent is None else ~absent, axis=0)
    elif method == "std":
        _add_squares(state, _as_floats(rows, absent))
    elif rows.dtype.kind in "iu" and rows.itemsize == 8:  # A double holds each half exactly.
        low = rows & (_WORD - 1)
        _add(state, _as_floats(low, absent), 1.0)
        _add(state, _as_floats(rows - low, absent), 0.0)
    else:
        _add(state, _as_floats(rows, absent), 1.0)


def merge(method: str, state: State, other: State, nodata: int | None = None) -> None:
    if method in _EXTREMES:
        if nodata is not None:
            np.copyto(state, other, where=state == nodata)
            other = np.where(other == nodata, state, other)
        _EXTREMES[method](state, other, out=state)
        return
    state[0] += other[0]
    with np.errstate(all="ignore"):
        state[1::2], lost = exact_sum(state[1::2], other[1::2])
        state[2::2] += other[2::2] + lost


def finish(method: str, state: State, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Raises OverflowError for a sum of integers that `dtype` cannot hold."""
    if method in (*_EXTREMES, "count"):
        return np.asarray(state[0], dtype)
    with np.errstate(all="ignore"):
        count, (total, rest) = state[0], exact_sum(state[1], np.where(np.isfinite(state[1]), state[2], 0))
        if method == "sum":
            return _whole(total, rest, dtype) if dtype.kind in "iu" else np.asarray(total, dtype)
        if method == "mean":
            return np.asarray(total / count, dtype)
        squares, squares_rest = exact_sum(state[3], state[4])
        (first, first_rest), (second, second_rest) = exact_product(count, squares), exact_product(total, total)
        spread, lost = exact_sum(first, -second)
        spread += lost + ((first_rest - second_rest) + (count * squares_rest - 2 * total * rest))
        return np.asarray(np.sqrt(np.where(spread < 2.0**-90 * first, 0, spread)) / count, dtype)


def _whole(total: NDArray[Any], rest: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    high = np.floor(total / _WORD)
    carry, low = np.divmod((total - high * _WORD) + rest, _WORD)
    high, limits = high + carry, np.iinfo(dtype)
    if np.any((high < limits.min // _WORD) | (high > limits.max // _WORD)):
        raise OverflowError
    return np.asarray(high.astype(dtype) * _WORD + low.astype(dtype))


def _as_floats(rows: NDArray[Any], absent: NDArray[np.bool_] | None) -> NDArray[Any]:
    """So that each kernel compiles for two types only. Only integers come with `absent`, so they are copied."""
    floats: NDArray[Any] = np.require(rows, np.result_type(rows.dtype, np.float32), ["C", "W"])
    if absent is not None:
        floats[absent] = np.nan
    return floats


@register_jitable  # type: ignore[untyped-decorator]
def exact_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded sum, and what it lacks."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


@register_jitable  # type: ignore[untyped-decorator]
def exact_product(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded product, and what it lacks."""
    wide_a, wide_b = a * 134217729.0, b * 134217729.0
    high_a, high_b = wide_a - (wide_a - a), wide_b - (wide_b - b)
    low_a, low_b, product = a - high_a, b - high_b, a * b
    return product, ((high_a * high_b - product) + high_a * low_b + low_a * high_b) + low_a * low_b


@kernel
def _add(state: State, rows: NDArray[Any], weight: float) -> None:
    count, total, rest = state[0], state[1], state[2]
    for row in rows:
        for i in range(len(row)):
            present = row[i] == row[i]
            count[i] += weight if present else 0.0
            total[i], lost = exact_sum(total[i], np.float64(row[i]) if present else 0.0)
            rest[i] += lost


@kernel
def _add_squares(state: State, rows: NDArray[Any]) -> None:
    count, total, rest, squares, squares_rest = state[0], state[1], state[2], state[3], state[4]
    for row in rows:
        for i in range(len(row)):
            present = row[i] == row[i]
            value = np.float64(row[i]) if present else 0.0
            count[i] += 1.0 if present else 0.0
            total[i], lost = exact_sum(total[i], value)
            rest[i] += lost
            square, square_rest = exact_product(value, value)
            squares[i], lost = exact_sum(squares[i], square)
            squares_rest[i] += lost + square_rest
