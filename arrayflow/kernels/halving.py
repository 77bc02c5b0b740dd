"""Vectorised kernels for windows of 2, 2x2 and 2x2x2.

An edge window repeats the elements that it has. That repeats all of them equally, so it changes no mean, mode,
minimum or maximum.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import inline, kernel

Rows = NDArray[Any]
Table = NDArray[np.int64]


def handles(dtype: np.dtype[Any], method: str) -> bool:
    if method == "mean":
        return dtype.kind == "f" or dtype.itemsize <= 4
    return method != "median" and dtype.kind != "f"


def halve(rows: Rows, table: Table, lead: int, method: str, out: Rows) -> None:
    """Reduce pairs of elements of the 1, 2 or 4 rows in each line of `table`. With `lead`, the first is alone."""
    table = table if table.shape[1] == 4 else np.repeat(table, 4 // table.shape[1], axis=1)
    pairs = (rows.shape[1] - lead) // 2
    if method == "mean" and rows.dtype == np.uint8 and rows.shape[1] == 2 * pairs:
        _mean_bytes(rows.view(np.uint16), table, out)
        return
    _pairs(rows, table, lead, pairs, method, out, lead)
    if lead:
        _pairs(np.repeat(rows[:, :1], 2, axis=1), table, 0, 1, method, out, 0)
    if lead + pairs < out.shape[1]:
        _pairs(np.repeat(rows[:, -1:], 2, axis=1), table, 0, 1, method, out, lead + pairs)


def _pairs(rows: Rows, table: Table, first: int, count: int, method: str, out: Rows, at: int) -> None:
    chosen = {"mean": _mean_floats if rows.dtype.kind == "f" else _mean, "mode": _mode, "min": _min, "max": _max}
    chosen[method](rows, table, first, count, out, at)


@inline
def _four(rows: Rows, table: Table, line: int, first: int) -> tuple[Rows, Rows, Rows, Rows]:
    a, b, c, d = table[line, 0], table[line, 1], table[line, 2], table[line, 3]
    return rows[a, first:], rows[b, first:], rows[c, first:], rows[d, first:]


@kernel
def _mean(rows: Rows, table: Table, first: int, count: int, out: Rows, at: int) -> None:
    for line in range(len(table)):
        a, b, c, d = _four(rows, table, line, first)
        result = out[line, at:]
        for x in range(count):
            i, j = 2 * x, 2 * x + 1
            total = np.int64(a[i] + a[j] + b[i] + b[j] + c[i] + c[j] + d[i] + d[j])
            # Adding 3, and 1 more to an odd quotient, rounds halves to even.
            result[x] = (total + 3 + ((total >> 3) & 1)) >> 3


@kernel
def _mean_bytes(pairs: Rows, table: Table, out: Rows) -> None:
    """Each pair is read as one 16-bit number, so that the loop needs no shuffles."""
    low, eight, three, one = np.uint16(255), np.uint16(8), np.uint16(3), np.uint16(1)
    for line in range(len(table)):
        a, b, c, d = pairs[table[line, 0]], pairs[table[line, 1]], pairs[table[line, 2]], pairs[table[line, 3]]
        result = out[line]
        for x in range(len(result)):
            total = np.uint16((a[x] & low) + (b[x] & low) + (c[x] & low) + (d[x] & low))
            total = np.uint16(total + (a[x] >> eight) + (b[x] >> eight) + (c[x] >> eight) + (d[x] >> eight))
            result[x] = np.uint16(total + three + ((total >> three) & one)) >> three


@kernel
def _mean_floats(rows: Rows, table: Table, first: int, count: int, out: Rows, at: int) -> None:
    for line in range(len(table)):
        a, b, c, d = _four(rows, table, line, first)
        result = out[line, at:]
        for x in range(count):
            i, j = 2 * x, 2 * x + 1
            # Scaled first, so that no sum overflows.
            upper = (0.125 * a[i] + 0.125 * a[j]) + (0.125 * b[i] + 0.125 * b[j])
            lower = (0.125 * c[i] + 0.125 * c[j]) + (0.125 * d[i] + 0.125 * d[j])
            result[x] = upper + lower


@kernel
def _min(rows: Rows, table: Table, first: int, count: int, out: Rows, at: int) -> None:
    for line in range(len(table)):
        a, b, c, d = _four(rows, table, line, first)
        result = out[line, at:]
        for x in range(count):
            i, j = 2 * x, 2 * x + 1
            result[x] = min(a[i], a[j], b[i], b[j], c[i], c[j], d[i], d[j])


@kernel
def _max(rows: Rows, table: Table, first: int, count: int, out: Rows, at: int) -> None:
    for line in range(len(table)):
        a, b, c, d = _four(rows, table, line, first)
        result = out[line, at:]
        for x in range(count):
            i, j = 2 * x, 2 * x + 1
            result[x] = max(a[i], a[j], b[i], b[j], c[i], c[j], d[i], d[j])


@inline
def _better(rows: Rows, value: Any, votes: Any, best: Any, most: Any) -> tuple[Any, Any]:
    # Numba would count in 64 bits. In the labels' own type, a vector holds as many counts as labels.
    votes, most = rows.dtype.type(votes), rows.dtype.type(most)
    wins = (votes > most) | ((votes == most) & (value < best))
    return (value if wins else best), (votes if wins else most)


@kernel
def _mode(rows: Rows, table: Table, first: int, count: int, out: Rows, at: int) -> None:
    for line in range(len(table)):
        a, b, c, d = _four(rows, table, line, first)
        result = out[line, at:]
        for x in range(count):
            i, j = 2 * x, 2 * x + 1
            p, q, r, s, t, u, v, w = a[i], a[j], b[i], b[j], c[i], c[j], d[i], d[j]
            # Each value counts its equals after it, so its first place has its full count. There is no
            # branch, which lets the loop vectorise.
            best, most = _better(rows, v, v == w, w, 0)
            best, most = _better(rows, u, (u == v) + (u == w), best, most)
            best, most = _better(rows, t, (t == u) + (t == v) + (t == w), best, most)
            best, most = _better(rows, s, (s == t) + (s == u) + (s == v) + (s == w), best, most)
            best, most = _better(rows, r, (r == s) + (r == t) + (r == u) + (r == v) + (r == w), best, most)
            best, most = _better(rows, q, (q == r) + (q == s) + (q == t) + (q == u) + (q == v) + (q == w), best, most)
            votes = (p == q) + (p == r) + (p == s) + (p == t) + (p == u) + (p == v) + (p == w)
            result[x] = _better(rows, p, votes, best, most)[0]
