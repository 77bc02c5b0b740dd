"""Counts and sums of floats that leave NaN out, in one pass."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import kernel

Values = NDArray[Any]
_LANES, _COLUMNS = 16, 1024


def counts_and_sums(block: Values, axes: tuple[int, ...], out: Values) -> None:
    """Fill `out[0]` and `out[1]`, which are float64 in C order, and have the block's shape with 1 on `axes`."""
    first = min(axes)
    if axes != tuple(range(first, first + len(axes))):
        block, first = np.moveaxis(block, axes, range(len(axes))), 0
    outer, length = math.prod(block.shape[:first]), math.prod(block.shape[first : first + len(axes)])
    values = np.ascontiguousarray(block).reshape(outer, length, -1).view()
    values.flags.writeable = False  # So that there is one type to compile for.
    if values.shape[2] == 1:
        _along_rows(values.reshape(outer, length), out[0].reshape(-1), out[1].reshape(-1))
    else:
        _across_rows(values, out[0].reshape(outer, -1), out[1].reshape(outer, -1))


@kernel
def _across_rows(values: Values, counts: Values, sums: Values) -> None:
    for outer in range(len(values)):
        for start in range(0, values.shape[2], _COLUMNS):
            counted, total = counts[outer, start : start + _COLUMNS], sums[outer, start : start + _COLUMNS]
            counted[:], total[:] = 0, 0
            for number in range(values.shape[1]):
                row = values[outer, number, start : start + _COLUMNS]
                for at in range(len(row)):
                    is_number = row[at] == row[at]
                    counted[at] += 1.0 if is_number else 0.0
                    total[at] += row[at] if is_number else 0.0


@kernel
def _along_rows(values: Values, counts: Values, sums: Values) -> None:
    """Several running totals let the processor add side by side, in an order that is the same on every machine."""
    totals, length = np.empty(_LANES), values.shape[1]
    for number in range(len(values)):
        row, counted = values[number], 0
        for at in range(length):
            counted += row[at] == row[at]
        totals[:] = 0
        for start in range(0, length - _LANES + 1, _LANES):
            part = row[start : start + _LANES]
            for lane in range(len(part)):
                totals[lane] += part[lane] if part[lane] == part[lane] else 0.0
        for at in range(length - length % _LANES, length):
            totals[0] += row[at] if row[at] == row[at] else 0.0
        counts[number], sums[number] = counted, totals.sum()
