"""The general downsampling kernels: windows of any size, with or without a value to leave out."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import inline, kernel

Rows = NDArray[Any]
Table = NDArray[np.int64]

_PICKS = ("min", "max", "median", "mode")


def reduce(rows: Rows, table: Table, factor: int, lead: int, method: str, nodata: Any, out: Rows) -> None:
    """Reduce `factor` elements of the rows in each line of `table`. The first window lacks `lead` of them."""
    skip, absent = nodata is not None, rows.dtype.type(0 if nodata is None else nodata)
    window = np.empty(table.shape[1] * min(factor, rows.shape[1]), rows.dtype)
    if method != "mean":
        _pick(rows, table, factor, lead, skip, absent, window, out, _PICKS.index(method))
    elif rows.dtype.kind == "f":
        _mean_floats(rows, table, factor, lead, skip, absent, window, out)
    else:
        _mean(rows, table, factor, lead, skip, absent, window, out, np.uint64(2**63 if rows.dtype.kind == "i" else 0))


@inline
def _gather(rows: Rows, table: Table, line: int, start: int, stop: int, skip: bool, absent: Any, window: Rows) -> int:
    count = 0
    for k in range(table.shape[1]):
        row = table[line, k]
        if row >= 0:
            for x in range(max(start, 0), min(stop, rows.shape[1])):
                value = rows[row, x]
                window[count] = value
                count += not (skip and (value == absent or (value != value and absent != absent)))
    return count


@kernel
def _mean(
    rows: Rows, table: Table, factor: int, lead: int, skip: bool, absent: Any, window: Rows, out: Rows, bias: Any
) -> None:
    """Exact for 64 bits: `bias` makes values unsigned, and their upper and lower halves are summed apart."""
    half, one, lower_bits = np.uint64(32), np.uint64(1), np.uint64(0xFFFFFFFF)
    for line in range(len(table)):
        for x in range(out.shape[1]):
            count = _gather(rows, table, line, x * factor - lead, (x + 1) * factor - lead, skip, absent, window)
            if not count:
                out[line, x] = absent
                continue
            upper, lower, n = np.uint64(0), np.uint64(0), np.uint64(count)
            for k in range(count):
                value = np.uint64(np.int64(window[k])) + bias
                upper += value >> half
                lower += value & lower_bits
            rest = ((upper % n) << half) + lower
            mean, twice = ((upper // n) << half) + rest // n, (rest % n) << one
            if twice > n or (twice == n and mean & one):
                mean += one
            out[line, x] = np.int64(mean - bias)


@kernel
def _mean_floats(
    rows: Rows, table: Table, factor: int, lead: int, skip: bool, absent: Any, window: Rows, out: Rows
) -> None:
    for line in range(len(table)):
        for x in range(out.shape[1]):
            count = _gather(rows, table, line, x * factor - lead, (x + 1) * factor - lead, skip, absent, window)
            total = 0.0
            for k in range(count):
                total += window[k]
            mean = total / count
            if np.isinf(total):
                mean = 0.0
                for k in range(count):
                    mean += window[k] / count
            out[line, x] = mean if count else absent


@inline
def _sort(window: Rows, count: int) -> None:
    """Shell sort: as quick as any for the few elements of most windows, and quick to compile."""
    gap = 1
    while gap < count // 9:
        gap = 3 * gap + 1
    while gap:
        for i in range(gap, count):
            value, j = window[i], i
            while j >= gap and window[j - gap] > value:
                window[j] = window[j - gap]
                j -= gap
            window[j] = value
        gap //= 3


@kernel
def _pick(
    rows: Rows, table: Table, factor: int, lead: int, skip: bool, absent: Any, window: Rows, out: Rows, method: int
) -> None:
    """A NaN makes the minimum, maximum and median NaN. To the mode it is one value, larger than all others."""
    for line in range(len(table)):
        for x in range(out.shape[1]):
            count = _gather(rows, table, line, x * factor - lead, (x + 1) * factor - lead, skip, absent, window)
            best, numbers = absent, 0
            for k in range(count):
                if window[k] == window[k]:
                    window[numbers] = window[k]
                    numbers += 1
                else:
                    best = window[k]
            if method == 3:
                _sort(window, numbers)
                most, run = count - numbers - 0.5, 0
                for k in range(numbers):
                    run = run + 1 if k and window[k] == window[k - 1] else 1
                    if run > most:
                        best, most = window[k], run
            elif method == 2 and 0 < numbers == count:
                _sort(window, count)
                best = window[(count - 1) // 2]
            elif 0 < numbers == count:
                best = window[0]
                for k in range(1, count):
                    best = max(best, window[k]) if method else min(best, window[k])
            out[line, x] = best
