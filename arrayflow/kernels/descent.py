"""Steepest descent on one block, and the components that it makes.

Arrays are flat, and `steps` are the distances to an element's neighbours, in ascending order of their offsets. A height
of NaN stands for no element. An element's links have two flags, and then a bit for each neighbour that it joins.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import kernel
from arrayflow.kernels.bitruns import lowest_bit
from arrayflow.kernels.components import Painted
from arrayflow.kernels.joining import unite

Values = NDArray[Any]

INSIDE, FLAT, FLAGS = 1, 2, 2
"""An element is flat if it has no way down. FLAGS is how many flags there are."""

_BATCH = 2048


def steps_of(offsets: list[tuple[int, ...]], shape: tuple[int, ...]) -> Values:
    strides = np.cumprod([1, *shape[:0:-1]])[::-1]
    return np.array(offsets, np.int64) @ strides


def components(links: Values, offsets: list[tuple[int, ...]], flag: int) -> Painted:
    """Those of the elements with `flag`, along the links that stay in the block."""
    links = links.astype(np.uint32, order="C")
    for axis in range(links.ndim):
        for side, at in ((-1, 0), (1, -1)):
            leaving = sum(1 << FLAGS + k for k, offset in enumerate(offsets) if offset[axis] == side)
            np.moveaxis(links, axis, 0)[at, ...] &= ~np.uint32(leaving)
    labels, first, sizes = _components(links.reshape(-1), steps_of(offsets, links.shape), flag)
    return Painted(labels.reshape(links.shape), first, sizes)


@kernel
def descend(heights: Values, weights: Values, steps: Values) -> Values:
    """Each element links to its lowest neighbour, the first of equal ones, or if it is flat to all on its level.

    If `weights` has rows, they are those of the edges to the earlier neighbours. An element's height is then the least
    of its edges', and it uses only those.
    """
    count, reach = len(steps), steps[-1]
    links = np.zeros(len(heights), np.uint32)
    for start in range(reach, len(heights) - reach, _BATCH):
        stop = min(start + _BATCH, len(heights) - reach)
        own, out = heights[start:stop], links[start:stop]
        lowest, level = own.copy(), np.zeros(stop - start, np.uint32)
        for k in range(count):
            other, bit = heights[start + steps[k] : stop + steps[k]], np.uint32(1 << FLAGS + k)
            edge, shift = own, steps[k] if 2 * k >= count else 0
            if len(weights):
                edge = weights[min(k, count - 1 - k), start + shift : stop + shift]
            for i in range(stop - start):
                usable = edge[i] == own[i]
                lower = usable & (other[i] < lowest[i])
                out[i] = bit if lower else out[i]
                lowest[i] = other[i] if lower else lowest[i]
                level[i] |= bit if usable & (other[i] == own[i]) else np.uint32(0)
        for i in range(stop - start):
            found = out[i] if out[i] else level[i] | np.uint32(FLAT)
            out[i] = found | np.uint32(INSIDE) if own[i] == own[i] else np.uint32(0)
    return links


@kernel
def take_exits(links: Values, steps: Values) -> Values:
    """Remove the links from flat elements to others that are not flat, and give those."""
    exits = np.zeros(len(links), np.uint32)
    for at in range(len(links)):
        if links[at] & FLAT:
            bits = np.int64(links[at]) >> FLAGS
            while bits:
                k = np.int64(lowest_bit(np.uint64(bits)))
                bits &= bits - 1
                if not links[at + steps[k]] & FLAT:
                    exits[at] |= 1 << FLAGS + k
            links[at] ^= exits[at]
    return exits


@kernel
def least(labels: Values, values: Values, count: int) -> Values:
    """The least value under each label from 1."""
    found = np.full(count + 1, np.inf)
    for at in range(len(labels)):
        found[labels[at]] = min(found[labels[at]], values[at])
    return found[1:]


@kernel
def _components(links: Values, steps: Values, flag: int) -> tuple[Values, Values, Values]:
    parents = np.arange(len(links), dtype=np.uint32)
    for at in range(len(links)):
        bits = np.int64(links[at]) >> FLAGS if links[at] & flag else 0
        while bits:
            unite(parents, at, at + steps[lowest_bit(np.uint64(bits))])
            bits &= bits - 1
    count = 0
    for at in range(len(links)):
        count += (parents[at] == at) & (links[at] & flag != 0)
    first, sizes = np.empty(count, np.int64), np.zeros(count + 1, np.int64)
    count = 0
    for at in range(len(links)):  # A parent comes before its children, so it has its number already.
        if not links[at] & flag:
            parents[at] = 0
            continue
        if parents[at] == at:
            first[count] = at
            count += 1
            parents[at] = count
        else:
            parents[at] = parents[parents[at]]
        sizes[parents[at]] += 1
    return parents, first, sizes[1:]
