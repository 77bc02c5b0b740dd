"""The graph of touching fragments, and merging them by their mean affinity."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import kernel

Values = NDArray[Any]
_FREE = -1


@kernel
def _slot(keys: Values, key: int) -> int:
    """Where a key is, or would go, in a hash table whose length is a power of two."""
    at = np.int64((np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)) & (len(keys) - 1)
    while keys[at] != key and keys[at] != _FREE:
        at = (at + 1) & (len(keys) - 1)
    return at  # type: ignore[return-value]


@kernel
def _pair(a: int, b: int) -> int:
    return (np.int64(min(a, b)) << 32) | np.int64(max(a, b))  # type: ignore[return-value]


@kernel
def _grown(table: Values, length: int) -> Values:
    """A table's rows are its keys and two numbers for each."""
    larger = np.zeros((3, length), np.int64)
    larger[0] = _FREE
    for old in range(table.shape[1]):
        if table[0, old] > _FREE:
            at = _slot(larger[0], table[0, old])
            larger[0, at], larger[1, at], larger[2, at] = table[0, old], table[1, old], table[2, old]
    return larger


def contacts(pairs: Iterable[tuple[Values, Values, Values]]) -> Values:
    """The rows a, b, sum and count, for each pair of different places that are not 0, with a < b.

    Each item has three blocks of one shape, with three axes: places, their neighbours' places, and whole weights.
    """
    table, used = _grown(np.zeros((3, 0), np.int64), 1024), 0
    for own, other, weights in pairs:
        table, used = _added(table, used, own, other, weights)
    keys, sums, counts = table[:, table[0] != _FREE]
    return np.stack([keys >> 32, keys & (2**32 - 1), sums, counts])[:, np.argsort(keys)]


@kernel
def _added(table: Values, used: int, own: Values, other: Values, weights: Values) -> tuple[Values, int]:
    for z in range(own.shape[0]):
        for y in range(own.shape[1]):
            while 2 * (used + own.shape[2]) > table.shape[1]:
                table = _grown(table, 2 * table.shape[1])
            used += _add_row(table[0], table[1], table[2], own[z, y], other[z, y], weights[z, y])
    return table, used


@kernel
def _add_row(keys: Values, sums: Values, counts: Values, own: Values, other: Values, weights: Values) -> int:
    """Returns how many pairs were new."""
    added = 0
    for x in range(len(own)):
        if own[x] != other[x] and own[x] != 0 and other[x] != 0:
            key = _pair(own[x], other[x])
            at = _slot(keys, key)
            added += keys[at] == _FREE
            keys[at] = key
            sums[at] += weights[x]
            counts[at] += 1
    return added


@kernel
def merge(
    ends: Values, sums: Values, counts: Values, ranks: Values, is_frozen: Values, scale: float, least: float
) -> Values:
    """Merge along the edge of the highest mean, and of the lowest rank among equals, until none is `least` or more.

    An edge to a frozen node freezes its other node instead, since what lies outside could yet change their order.
    The edges are changed in place: one that is gone has a count of 0, and one that has taken in others has the lowest
    of their ranks. Returns, for each node, the node that it has become part of.
    """
    nodes, edges = len(is_frozen), len(sums)
    parents, degrees = np.arange(nodes), np.zeros(nodes, np.int64)
    # Each node has a linked list of the ends of its edges. End `n` is `ends[n // 2, n % 2]`.
    first, following = np.full(nodes, _FREE), np.empty(2 * edges, np.int64)
    table, used, length = np.zeros((3, 0), np.int64), edges, 1024
    while length < 3 * edges:
        length *= 2
    table, queue = _grown(table, length), [(0.0, 0, 0)][:0]
    for edge in range(edges):
        for side in range(2):
            node = ends[edge, side]
            following[2 * edge + side], first[node] = first[node], 2 * edge + side
            degrees[node] += 1
        at = _slot(table[0], _pair(ends[edge, 0], ends[edge, 1]))
        table[0, at], table[1, at] = _pair(ends[edge, 0], ends[edge, 1]), edge
        mean = sums[edge] / (counts[edge] * scale)
        if mean >= least:
            queue.append((-mean, ranks[edge], edge))
    heapq.heapify(queue)
    while queue:
        negated, rank, edge = heapq.heappop(queue)
        if not counts[edge] or rank != ranks[edge] or -negated != sums[edge] / (counts[edge] * scale):
            continue
        kept, gone = ends[edge, 0], ends[edge, 1]
        if is_frozen[kept] or is_frozen[gone]:
            is_frozen[kept] = is_frozen[gone] = True
            continue
        if degrees[kept] < degrees[gone]:
            kept, gone = gone, kept
        parents[gone], counts[edge], end = kept, 0, first[gone]
        while end != _FREE:
            moved, side, after = end // 2, end % 2, following[end]
            if counts[moved]:
                if 3 * used > 2 * length:  # Most keys are by now those of nodes that are gone.
                    table[0], used = _FREE, 0
                    for live in range(edges):
                        if counts[live]:
                            at = _slot(table[0], _pair(ends[live, 0], ends[live, 1]))
                            table[0, at], table[1, at], used = _pair(ends[live, 0], ends[live, 1]), live, used + 1
                key = _pair(kept, ends[moved, 1 - side])
                at = _slot(table[0], key)
                if table[0, at] == key:
                    twin = table[1, at]
                    sums[twin], counts[twin] = sums[twin] + sums[moved], counts[twin] + counts[moved]
                    ranks[twin], counts[moved] = min(ranks[twin], ranks[moved]), 0
                    mean = sums[twin] / (counts[twin] * scale)
                    if mean >= least:
                        heapq.heappush(queue, (-mean, ranks[twin], twin))
                else:
                    table[0, at], table[1, at], used = key, moved, used + 1
                    ends[moved, side], following[end], first[kept] = kept, first[kept], end
                    degrees[kept] += 1
            end = after
    for node in range(nodes):
        root = node
        while parents[root] != root:
            root = parents[root]
        at = node
        while parents[at] != root:
            following_node = parents[at]
            parents[at], at = root, following_node
    return parents
