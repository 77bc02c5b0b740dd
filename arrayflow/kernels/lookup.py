"""Labels looked up among sorted keys. Labels come in runs and clusters, so most are found in a small cache."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import kernel
from arrayflow.geometry import Box

Values = NDArray[Any]

_CACHE_BITS = 12
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def bits_of(labels: Values) -> Values:
    """Flat and unsigned, so that a kernel compiles for few types."""
    return np.require(labels, None, ["C", "W"]).reshape(-1).view(f"u{labels.itemsize}")


def distinct(labels: Values) -> Values:
    """The sorted values of `bits_of` that are not 0, as uint64."""
    found = _unseen(bits_of(labels))
    found.sort()
    is_new = np.ones(len(found), bool)
    is_new[1:] = found[1:] != found[:-1]
    return found[is_new].astype(np.uint64)


def places(labels: Values, keys: Values) -> Values:
    """For each label, 1 + its place among the sorted uint64 `keys`, or 0 if it is not there."""
    return _places(bits_of(labels), keys).reshape(labels.shape)


def number_from(labels: Values, box: Box, core: Box) -> tuple[Values, Values, Values]:
    """Number the objects in the order of their first elements in `core`, and drop those that have none there.

    Also gives the flat indices in `core` of those elements, and each object's size in it.
    """
    keys = distinct(labels[core.within(box)])
    found = places(labels, keys)
    first, sizes = _firsts(bits_of(found[core.within(box)]), len(keys))
    order, numbers = np.argsort(first), np.zeros(len(keys) + 1, np.uint32)
    numbers[order + 1] = np.arange(1, len(keys) + 1)
    return numbers[found], first[order], sizes[order]


@kernel
def _unseen(labels: Values) -> Values:
    """Each label that is not 0, with few repeats."""
    found, count = np.empty(len(labels), labels.dtype), 0
    cached, last = np.zeros(1 << _CACHE_BITS, np.uint64), np.uint64(0)
    for at in range(len(labels)):
        label = np.uint64(labels[at])
        if label and label != last:
            slot, last = label * _MIXER >> np.uint64(64 - _CACHE_BITS), label
            found[count] = label
            count += cached[slot] != label
            cached[slot] = label
    return found[:count]


@kernel
def _places(labels: Values, keys: Values) -> Values:
    out = np.empty(len(labels), np.uint32)
    cached = np.zeros(1 << _CACHE_BITS, np.uint64)
    known = np.full(1 << _CACHE_BITS, len(keys) and keys[0] == 0, np.uint32)
    for at in range(len(labels)):
        label = np.uint64(labels[at])
        slot = label * _MIXER >> np.uint64(64 - _CACHE_BITS)
        if cached[slot] != label:
            place = np.searchsorted(keys, label)
            cached[slot], known[slot] = label, place + 1 if place < len(keys) and keys[place] == label else 0
        out[at] = known[slot]
    return out


@kernel
def _firsts(labels: Values, count: int) -> tuple[Values, Values]:
    first, sizes = np.zeros(count + 1, np.int64), np.zeros(count + 1, np.int64)
    for at in range(len(labels) - 1, -1, -1):
        first[labels[at]] = at
        sizes[labels[at]] += 1
    return first[1:], sizes[1:]
