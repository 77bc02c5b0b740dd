"""Exact quantiles. Where the values do not fit in a task, passes over them find each rank's bits, 16 at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from arrayflow.expr.node import Node, Planner, Reader, Values, cell_shape, count, part_of, with_item
from arrayflow.expr.reducers import Reducer, from_sort_keys
from arrayflow.expr.reducing import Along, Reduce
from arrayflow.expr.slicing import along, sliced
from arrayflow.geometry import Box, Grid, Index

METHODS = ("linear", "lower", "higher", "nearest", "midpoint")
_FEW_BYTES, _LONG_ROW, _BATCH = 2**20, 2**16, 2**18


@dataclass(frozen=True, slots=True)
class Quantiles:
    """A call of `np.percentile`, `np.quantile`, `np.median` or one of their nan forms."""

    name: str
    q: Any  # a Python number, whose type does not count towards the result's, or a 1-D array, or None for a median
    method: str

    @property
    def fractions(self) -> Values:
        return np.atleast_1d(
            0.5 if self.q is None else np.true_divide(self.q, 100) if "percent" in self.name else self.q
        )

    def __call__(self, block: Values, axes: Index) -> Values:
        """NumPy's answer for a block whose last axis has length 1, with the quantiles along that axis."""
        given = () if self.q is None else (self.q,)
        keywords = {} if self.q is None else {"method": self.method}
        found = np.asarray(getattr(np, self.name)(block, *given, axis=axes, keepdims=True, **keywords))
        return np.swapaxes(found, 0, -1)[0] if np.ndim(self.q) else found

    def by_sorting(self, block: Values, axes: Index, dtype: np.dtype[Any]) -> Values:
        """The same for floats, and much sooner: NumPy's nan functions take one row at a time."""
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(block.shape[:-1]))
        rows = np.array(np.moveaxis(block, axes, range(-len(axes), 0)), order="C").reshape(math.prod(kept), -1)
        rows.sort()
        gaps = np.count_nonzero(np.isnan(rows), -1, keepdims=True)
        counted = rows.shape[1] - gaps
        ends = np.take_along_axis(rows, self.ranks(counted)[0], -1)
        return self.of_ends(ends, counted, gaps, dtype).reshape(*kept, -1)

    def of_ends(self, ends: Values, counted: Values, gaps: Values, dtype: np.dtype[Any]) -> Values:
        """The quantiles, from the values at their `ranks`, the count of numbers and the count of NaN."""
        low, high = np.split(ends, 2, -1)
        with np.errstate(invalid="ignore"):
            values = self.between(low, high, self.ranks(counted)[1], dtype)
        is_unknown = (counted == 0) | ((gaps > 0) & (not self.name.startswith("nan")))
        return np.where(is_unknown, np.nan, values) if ends.dtype.kind == "f" else values

    def ranks(self, counted: Values) -> tuple[Values, Values]:
        """For so many values, along a last axis: the ranks below and then above each quantile, and the way between."""
        last = np.maximum(counted - 1, 0)
        position = last.astype(self.fractions.dtype if self.fractions.dtype.kind == "f" else int) * self.fractions
        low, high = np.floor(position), np.floor(position) + 1
        if self.method in ("lower", "higher", "nearest"):
            low = high = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}[self.method](position)
        elif self.method == "midpoint":
            position = 0.5 * (low + np.ceil(position))
        return np.minimum(np.concatenate([low, high], -1).astype(np.int64), last), position - low

    def between(self, low: Values, high: Values, way: Values, dtype: np.dtype[Any]) -> Values:
        """NumPy's own arithmetic, so that the last bit is the same."""
        if self.q is None:
            return np.where(way > 0, np.mean([low, high], 0), low)
        if dtype.kind != "f" or self.method in ("lower", "higher", "nearest"):
            return low
        gap = high - low
        # A Python number takes the type of the values only after it has been subtracted from 1.
        return np.asarray(np.where(way >= 0.5, high - gap * (1 - way).astype(dtype), low + gap * way.astype(dtype)))


class Quantile(Along):
    """The input's last axis has length 1, and the result has the quantiles there."""

    def __init__(self, node: Node, axes: Index, call: Quantiles, dtype: np.dtype[Any]) -> None:
        self._reduced, self._call = axes, call
        lengths = {**dict.fromkeys(axes, 1), node.ndim - 1: len(call.fractions)}
        parameters = np.asarray(call.fractions).tolist(), call.method
        super().__init__(call.name, functools.partial(call, axes=axes), [node], lengths, dtype, parameters)

    def compute(self, box: Box, read: Reader) -> Values:
        """A few rows at a time, since NumPy sorts a copy."""
        ((_, part),) = self.needs(box)
        block, out = read(0, part), np.empty(box.shape, self.dtype)
        for rows in Grid.over(part, self._batch(part)):
            own, axes = block[rows.within(part)], self._reduced
            found = self._call.by_sorting(own, axes, self.dtype) if own.dtype.kind == "f" else self._call(own, axes)
            found = found[..., box.start[-1] : box.stop[-1]]
            kept = (slice(None) if axis in self._reduced else item for axis, item in enumerate(rows.within(part)[:-2]))
            part_of(out, kept)[...] = found
        return out

    def memory(self, box: Box) -> int:
        batch = math.prod(self._batch(self.needs(box)[0][1]))
        return self.result_bytes(box) + batch * (2 * self.inputs[0].dtype.itemsize + 1)

    def _batch(self, part: Box) -> Index:
        shape = part.shape
        for axis in (axis for axis in range(part.ndim) if axis not in self._reduced):
            shape = with_item(shape, axis, min(max(_BATCH * shape[axis] // max(math.prod(shape), 1), 1), shape[axis]))
        return shape

    def planned(self, planner: Planner) -> Node:
        source, axes = self.inputs[0], self._reduced
        row, rows = count(source.shape, axes), self.grid.count
        is_small = source.box.size * source.dtype.itemsize <= _FEW_BYTES
        is_one_cell = all(source.grid.cells.shape[axis] == 1 for axis in axes)
        if planner.fits(self) and (is_small or is_one_cell or row < _LONG_ROW or not planner.wants_blocks(rows)):
            return self
        if row < 16 * _LONG_ROW and self.box.size > self.shape[-1]:
            reason = f"the {self.label} needs whole rows, so it is rechunked"
            if rechunked := planner.keep_rows(along(source, source.ndim - 1, 0), axes, reason, 4):
                return self.with_inputs([sliced(rechunked, (..., None))])
        return planner.plan(self._by_digits(planner))

    def _by_digits(self, planner: Planner) -> Node:
        source = along(self.inputs[0], self.ndim - 1, 0)
        width, ranks, last = 8 * source.dtype.itemsize, 2 * self.shape[-1], source.ndim
        rows = math.prod(cell_shape(self.grid)[:-1]) * (ranks if width > 16 else 1)
        bits = 16 if width > 8 and rows * 8 * 2**16 <= planner.budget // 32 else 8
        search: list[Node] = []
        for known in range(0, width, bits):
            prefixes = [Along("prefixes", _prefixes, search, {last: ranks}, np.uint64)] if search else []
            counts = Reduce(
                [source, *prefixes], self._reduced, DigitCounts(self.name, source.dtype, known, bits, ranks)
            )
            narrow = functools.partial(_narrowed, self._call, bits)
            search = [Along("search", narrow, [counts, *search], {last: 2 * ranks + 2}, np.uint64, self.parameters, 24)]
        finish = functools.partial(_found, self._call, source.dtype, self.dtype)
        return Along(
            self.name, finish, search, {last: self.shape[-1]}, self.dtype, (self.parameters, str(source.dtype))
        )


class DigitCounts(Reducer):
    """For each wanted prefix of a sort key, how many values have each of the next digits. Last, how many are NaN."""

    dtype = state_dtype = np.dtype(np.int64)

    def __init__(self, name: str, source: np.dtype[Any], known: int, bits: int, prefixes: int = 1) -> None:
        self.name, self._known, self._bits, self.parameters = name, known, bits, ("digits", known, bits)
        self.length = self.state_length = ((prefixes if known else 1) << bits) + 1
        self.working = source.itemsize

    def start(self, blocks: Sequence[Values], axes: Index, box: Box) -> Values:
        from arrayflow.kernels.digits import count_digits  # Numba is slow to import.

        block = blocks[0]
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(block.shape))
        by_stride = sorted(axes, key=lambda axis: -abs(block.strides[axis]))
        rows = np.moveaxis(block, by_stride, range(-len(axes), 0)).reshape(math.prod(kept), -1)
        prefixes = blocks[1].reshape(len(rows), -1) if self._known else np.zeros((len(rows), 1), np.uint64)
        return count_digits(rows, prefixes, self._known, self._bits).reshape(*kept, -1)

    def combine(self, first: Values, second: Values) -> Values:
        return np.asarray(np.add(first, second, out=first))


# A search has, along its last axis: for each wanted rank the bits of its key that are known, then for each the rank
# among the values with those bits, then the count of numbers, and the count of NaN.


def _prefixes(search: Values) -> Values:
    return np.sort(search[..., : search.shape[-1] // 2 - 1], -1)


def _narrowed(call: Quantiles, bits: int, counts: Values, search: Values | None = None) -> Values:
    if search is None:
        totals = np.concatenate([counts[..., :-1].sum(-1, keepdims=True), counts[..., -1:]], -1)
        wanted = call.ranks(totals[..., :1])[0]
        search = np.concatenate([np.zeros_like(wanted), wanted, totals], -1).astype(np.uint64)
    found, ranks = search.copy(), search.shape[-1] // 2 - 1
    for row in np.ndindex(search.shape[:-1]):
        below, in_order = counts[row][:-1].reshape(-1, 1 << bits).cumsum(1), _prefixes(search[row])
        for n in range(ranks):
            own, rank = below[np.searchsorted(in_order, search[row][n])], int(search[row][ranks + n])
            digit = min(int(np.searchsorted(own, rank, "right")), len(own) - 1)
            found[row][n] = int(search[row][n]) << bits | digit
            found[row][ranks + n] = max(rank - (int(own[digit - 1]) if digit else 0), 0)
    return found


def _found(call: Quantiles, source: np.dtype[Any], dtype: np.dtype[Any], search: Values) -> Values:
    ends = from_sort_keys(search[..., : search.shape[-1] // 2 - 1], source)
    return call.of_ends(ends, search[..., -2:-1].astype(np.int64), search[..., -1:], dtype)
