"""Exact histograms, and Otsu's threshold."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from arrayflow.array.view import View
from arrayflow.array.volume import HeldVolume
from arrayflow.errors import ConfigError, PlanError
from arrayflow.expr.broadcasting import with_axes
from arrayflow.expr.elementwise import apply, astype
from arrayflow.expr.node import Node, Read, Values
from arrayflow.expr.quantiles import DigitCounts
from arrayflow.expr.reducers import Fold, Reducer, from_sort_keys, widened
from arrayflow.expr.reducing import Along, Reduce
from arrayflow.expr.slicing import without
from arrayflow.geometry import Box, Index

MOST_BINS = 2**24
_OTSU_BINS = 256


class Histogram(Reducer):
    """The inputs are the values, their weights if there are any, and the edges of the bins."""

    name, working = "histogram", 16

    def __init__(self, bins: int, is_even: bool, dtype: np.dtype[Any]) -> None:
        self.dtype, self.state_dtype, self.length, self.state_length = dtype, widened(dtype), bins, bins
        self._is_even, self.parameters = is_even, (bins, is_even)

    def start(self, blocks: Sequence[Values], axes: Index, box: Box) -> Values:
        values, *weights, edges = blocks
        edges = edges.ravel()
        # NumPy is much quicker if it knows that the bins are even, and then makes the same edges from these ends.
        bins: dict[str, Any] = {"bins": edges}
        if self._is_even:
            even = {"bins": len(edges) - 1, "range": (edges[0], edges[-1])}
            bins = even if np.array_equal(np.histogram_bin_edges(values.ravel()[:0], **even), edges) else bins  # type: ignore[arg-type]
        own = weights[0].astype(self.state_dtype) if weights else None
        counts = np.histogram(values, weights=own, **bins)[0]
        return counts.astype(self.state_dtype).reshape((1,) * values.ndim + (-1,))

    def combine(self, first: Values, second: Values) -> Values:
        return np.asarray(np.add(first, second, out=first))


def histogram(node: Node, bins: Any, limits: Any, weights: Node | None, skips_nan: bool = False) -> tuple[Node, Node]:
    """The counts and the edges, as `np.histogram` gives them. `limits` is a pair of numbers, of nodes, or None."""
    every, is_even = tuple(range(node.ndim)), np.ndim(bins) == 0
    if isinstance(bins, str) or (bins if is_even else len(bins)) > MOST_BINS:
        raise PlanError(f"bins={bins!r} is not supported for a Lazy; give edges or a number, of at most {MOST_BINS:,}")
    node, nothing = astype(node, np.dtype(np.uint8)) if node.dtype.kind == "b" else node, np.empty(0, node.dtype)
    if is_even and limits is None and node.box.size:
        limits = _ends(node, skips_nan)
    if is_even and limits is not None and isinstance(limits[0], Node):
        ends = [with_axes(each, node.ndim + 1) for each in limits]
        making = functools.partial(_edges, bins, node.dtype)
        dtype = making(*(np.zeros(1, each.dtype) for each in ends)).dtype
        edges: Node = Along("bin edges", making, ends, {node.ndim: bins + 1}, dtype, (bins, str(node.dtype)))
    else:
        fixed = np.histogram_bin_edges(nothing.astype(node.dtype), bins, limits)
        edges = with_axes(Read(View.of(HeldVolume(fixed))), node.ndim + 1)
    reducer = Histogram(edges.shape[-1] - 1, is_even, weights.dtype if weights else np.dtype(np.intp))
    counts = Reduce([node, *([weights] if weights else []), edges], every, reducer, node.spec)
    return without(counts, every), without(edges, every)


def otsu(node: Node) -> Node:
    every, dtype = tuple(range(node.ndim)), node.dtype
    if dtype.kind not in "biuf" or not node.box.size:
        raise PlanError(f"otsu needs one or more real numbers, not {dtype} of shape {node.shape}")
    if dtype.kind == "f":
        ends = _ends(node, skips_nan=True)
        inputs = [
            *histogram(node, _OTSU_BINS, ends, None),
            *(without(with_axes(end, node.ndim + 1), every) for end in ends),
        ]
        return without(Along("otsu", _of_bins, inputs, {0: 1}, dtype), (0,))
    if dtype.itemsize <= 2:
        counts = Reduce([node], every, DigitCounts("histogram", dtype, 0, 8 * dtype.itemsize))
        finish = functools.partial(_of_keys, dtype)
        return without(Along("otsu", finish, [without(counts, every)], {0: 1}, dtype, str(dtype), 64), (0,))
    # Wider integers are counted in 65,536 bins, each of which holds one value if their range allows.
    low, high = (astype(end, np.dtype(np.uint64)) for end in _ends(node, skips_nan=False))
    step = apply(np.add, apply(np.right_shift, apply(np.subtract, high, low), 16), 1)
    bins = apply(np.floor_divide, apply(np.subtract, astype(node, np.dtype(np.uint64)), low), step)
    after = apply(np.add, astype(otsu(astype(bins, np.dtype(np.uint16))), np.dtype(np.uint64)), 1)
    last = apply(np.add, low, apply(np.subtract, apply(np.multiply, after, step), 1))
    return without(astype(last, dtype), every)


def _ends(node: Node, skips_nan: bool) -> list[Node]:
    ufuncs = {"nanmin": np.fmin, "nanmax": np.fmax} if skips_nan else {"min": np.minimum, "max": np.maximum}
    every = tuple(range(node.ndim))
    return [Reduce([node], every, Fold(ufunc, node.dtype, node.dtype, name)) for name, ufunc in ufuncs.items()]


def _edges(bins: int, dtype: np.dtype[Any], low: Values, high: Values) -> Values:
    if not np.isfinite([low.flat[0], high.flat[0]]).all():
        raise ConfigError(
            f"the values range from {low.flat[0]} to {high.flat[0]}, so there are no bins to count them in; "
            "give histogram a range=, or replace NaN and infinity with np.nan_to_num"
        )
    edges = np.histogram_bin_edges(np.empty(0, dtype), bins, (low.flat[0], high.flat[0]))
    return edges.reshape((1,) * (low.ndim - 1) + (-1,))


def _of_bins(counts: Values, edges: Values, low: Values, high: Values) -> Values:
    return low if low == high else _best_split(counts, (edges[:-1] + edges[1:]) / 2.0)


def _of_keys(dtype: np.dtype[Any], counts: Values) -> Values:
    keys = np.flatnonzero(counts[:-1])
    return _best_split(counts[keys], from_sort_keys(keys, dtype))


def _best_split(counts: Values, values: Values) -> Values:
    """The value, as an array of one, above which a split gives the most variance between the two sides."""
    if len(values) == 1:
        return values
    weights, sums = counts.astype(float), counts.astype(float) * values
    below, above = weights.cumsum()[:-1], weights[::-1].cumsum()[::-1][1:]
    gap = sums.cumsum()[:-1] / below - sums[::-1].cumsum()[::-1][1:] / above
    return values[[np.argmax(below * above * gap**2)]]
