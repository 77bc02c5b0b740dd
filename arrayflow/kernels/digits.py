"""Counts numbers by some bits of their sort keys. Exact percentiles of huge arrays are found this way."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import kernel


def count_digits(rows: NDArray[Any], prefixes: NDArray[np.uint64], known: int, bits: int) -> NDArray[np.int64]:
    """For each row and each of its sorted prefixes, count the numbers that start with it by their next `bits` bits.

    A prefix is the first `known` bits of a sort key. Equal prefixes share the counts of the first. Each row of the
    result has the counts for one prefix after another, and then the count of NaN.
    """
    width = 8 * rows.itemsize
    sign = 1 << width - 1
    infinity = np.array(np.inf, rows.dtype).view(f"u{rows.itemsize}").item() if rows.dtype.kind == "f" else 2**width - 1
    flips = (0, 0) if rows.dtype.kind in "bu" else (sign, 2**width - 1 if rows.dtype.kind == "f" else sign)
    counts = np.zeros((len(rows), (prefixes.shape[1] << bits) + 1), np.int64)
    numbers = np.array([sign, infinity, *flips, width - known - bits, bits, 2**bits - 1], np.uint64)
    raw = np.require(rows.view(f"u{rows.itemsize}"), None, ["C", "W"])
    if known:
        _count(raw, np.array(prefixes, order="C"), numbers, counts)
        return counts
    # The first digit of a key follows from that of the number, so those are counted, and then put in order.
    _count_first(raw, numbers, counts)
    digits, shift = np.arange(2**bits), width - bits
    order = digits ^ np.where(digits >> bits - 1, flips[1] >> shift, flips[0] >> shift)
    counts[:, order] = counts[:, :-1].copy()
    return counts


@kernel
def _count_first(rows: NDArray[Any], numbers: NDArray[np.uint64], counts: NDArray[np.int64]) -> None:
    sign, infinity, shift = numbers[0], numbers[1], numbers[4]
    for row in range(len(rows)):
        own, found = rows[row], counts[row]
        nan = np.uint64(len(found) - 1)
        for at in range(len(own)):
            number = np.uint64(own[at])
            found[nan if number & ~sign > infinity else number >> shift] += 1


@kernel
def _count(
    rows: NDArray[Any], prefixes: NDArray[np.uint64], numbers: NDArray[np.uint64], counts: NDArray[np.int64]
) -> None:
    sign, infinity, positive, negative, shift, bits, mask = numbers
    for row in range(len(rows)):
        own, found = prefixes[row], counts[row]
        lowest, highest = own[0], own[-1]
        for raw in rows[row]:
            number = np.uint64(raw)
            if number & ~sign > infinity:
                found[-1] += 1
                continue
            key = (number ^ (negative if number & sign else positive)) >> shift
            prefix = key >> bits
            if prefix == lowest:
                found[key & mask] += 1
            elif lowest < prefix <= highest:
                at = np.uint64(np.searchsorted(own, prefix))
                if own[at] == prefix:
                    found[at << bits | key & mask] += 1
