"""Minimum spanning forests: of the pieces of one block, and of a graph that goes on outside it.

The arrays are those of `descent`. An edge between elements is its owner and the number of the step to the other. Edges
are in the order of their weights and then of those two, so a forest is unique, and the same for any blocks.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import inline, kernel
from arrayflow.kernels.descent import FLAGS, INSIDE
from arrayflow.kernels.joining import root_of, unite

Values = NDArray[Any]

STEPS = 32
"""An edge's number is its owner's index times this, plus its step."""

GROUND = -1
_FREE = -2


@kernel
def spanning(
    pieces: Values, parents: Values, heights: Values, weights: Values, exits: Values, steps: Values
) -> tuple[Values, Values]:
    """The numbers and weights of the forest's edges, by Boruvka's method. `parents` says what is joined already."""
    count = len(parents)
    numbers, costs, found = np.empty(count, np.int64), np.empty(count), 0
    best, cheapest = np.empty(count, np.int64), np.empty(count)
    active, remaining = np.empty(len(pieces), np.uint32), 0
    for at in range(len(pieces)):
        active[remaining] = at
        remaining += pieces[at] != 0
    while remaining:
        for piece in range(count):
            parents[piece], best[piece] = parents[parents[piece]], -1
        kept = 0
        for at in active[:remaining]:
            own, is_border = parents[pieces[at]], False
            for k in range(len(steps) // 2, len(steps)):
                other = parents[pieces[at + steps[k]]]
                if other and other != own:
                    number, weight = _edge(np.int64(at), k, heights, weights, exits, steps)
                    if weight == weight:
                        is_border = True
                        for side in (own, other):
                            if best[side] < 0 or (weight, number) < (cheapest[side], best[side]):
                                best[side], cheapest[side] = number, weight
            active[kept] = at
            kept += is_border
        remaining = kept
        for side in range(count):
            if best[side] >= 0:
                owner = best[side] // STEPS
                a, b = pieces[owner], pieces[owner + steps[best[side] % STEPS]]
                if root_of(parents, a) != root_of(parents, b):
                    unite(parents, a, b)
                    numbers[found], costs[found] = best[side], cheapest[side]
                    found += 1
    return numbers[:found], costs[:found]


@kernel
def leaving(
    border: Values, pieces: Values, links: Values, heights: Values, weights: Values, exits: Values, steps: Values
) -> tuple[Values, Values, Values, Values, Values]:
    """The edges from those elements to any of no piece: both ends, number, weight, and whether a link follows it."""
    count = len(steps)
    most = 0
    for at in border:
        for step in steps:
            most += pieces[at + step] == 0
    near, far, numbers = np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most, np.int64)
    costs, linked, found = np.empty(most), np.empty(most, np.bool_), 0
    for at in border:
        for k in range(count):
            other = at + steps[k]
            if not pieces[other] and links[other] & INSIDE:
                near[found], far[found] = at, other
                numbers[found], costs[found] = _edge(at, k, heights, weights, exits, steps)
                linked[found] = (links[at] >> FLAGS + k | links[other] >> FLAGS + count - 1 - k) & 1
                found += costs[found] == costs[found]
    return near[:found], far[:found], numbers[:found], costs[:found], linked[:found]


@kernel
def contract(
    order: Values, a: Values, b: Values, weights: Values, labels: Values, is_open: Values
) -> tuple[Values, Values, Values, Values]:
    """Kruskal's method, as far as it goes without the edges that the open nodes have elsewhere.

    An edge to GROUND gives its label. For each node the result has its anchor, which is the open node whose fate it
    shares or else GROUND, its label, and the highest edge on its way there. It also says which edges are undecided.
    """
    count = len(is_open)
    groups, anchored = np.arange(count + 1), np.arange(count + 1)  # The last node is the ground.
    anchors, found = np.full(count + 1, _FREE), np.zeros(count + 1, np.uint64)
    levels, undecided = np.full(count + 1, np.inf), np.zeros(len(a), np.bool_)
    for node in range(count):
        if is_open[node]:
            anchors[node], levels[node] = node, -np.inf
    anchors[count] = count
    for edge in order:
        one, other = root_of(groups, a[edge]), root_of(groups, count if b[edge] == GROUND else b[edge])
        found[count] = labels[edge]
        if anchors[one] == _FREE and anchors[other] == _FREE:
            unite(groups, one, other)
        elif anchors[one] == _FREE or anchors[other] == _FREE:
            free, fixed = (one, other) if anchors[one] == _FREE else (other, one)
            anchors[free], found[free], levels[free] = anchors[fixed], found[fixed], weights[edge]
        elif root_of(anchored, anchors[one]) != root_of(anchored, anchors[other]):
            unite(anchored, anchors[one], anchors[other])
            undecided[edge] = True
    for node in range(count):
        root = root_of(groups, node)
        anchors[node], found[node], levels[node] = anchors[root], found[root], levels[root]
    for node in range(count):
        if anchors[node] == count or anchors[node] == _FREE:
            anchors[node] = GROUND
    return anchors[:count], found[:count], levels[:count], undecided


@inline
def _edge(at: Any, k: Any, heights: Values, weights: Values, exits: Values, steps: Values) -> tuple[Any, Any]:
    """An exit belongs to its plateau, so that a plateau's first edge is its first exit. Others go to the first end."""
    other, back = at + steps[k], len(steps) - 1 - k
    if len(weights):
        weight = np.float64(weights[min(k, back), max(at, other)])
    else:
        weight = np.float64(max(heights[at], heights[other]))
    is_mine = exits[at] >> FLAGS + k & 1 or (k > back and not exits[other] >> FLAGS + back & 1)
    return at * STEPS + k if is_mine else other * STEPS + back, weight
