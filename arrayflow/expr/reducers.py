"""What each reduction does to a block, and how the partial results of two blocks become one.

A partial result is a state: an array with the block's axes, of length 1 where they are reduced, and a last axis for the
state's numbers.
"""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from arrayflow.expr.node import Values, count
from arrayflow.geometry import Box, Index

_WORTH_COMPILING = 2**16


class Reducer(ABC):
    name: str
    dtype: np.dtype[Any]  # of the result
    state_dtype: np.dtype[Any]
    state_length = 1
    length: int | None = None  # of the result's last axis, if it has several numbers for each element
    parameters: object = ()
    working = 0  # the bytes that it takes for each element of a block
    picks = False  # whether each result is one of the input's values
    is_positional = False  # whether a result depends on where its block lies
    takes_states = False  # whether its input is another reducer's states, with their last axis
    skips_nan = False
    direct: Callable[..., Any] | None = None
    """NumPy's own function, for a block that spans the reduced axes."""

    @abstractmethod
    def start(self, blocks: Sequence[Values], axes: Index, box: Box) -> Values:
        """The state of one block of each input. `box` is where they lie."""

    @abstractmethod
    def combine(self, first: Values, second: Values) -> Values:
        """One state for both. It may change `first`."""

    def finish(self, state: Values) -> Values:
        return state[..., 0] if self.length is None else state

    def reduce(self, blocks: Sequence[Values], axes: Index, box: Box) -> Values:
        if self.direct is None or self.skips_nan:  # NumPy's nan functions are slow, and warn of empty slices.
            return self.finish(self.start(blocks, axes, box))
        return np.asarray(self.direct(blocks[0], axis=axes, keepdims=True))

    def of_fill(self, fill: Any) -> Any:
        """The result for any number of elements that all have this value, if there is one."""
        if fill is None or self.direct is None or not (self.picks or fill == 0 or fill != fill):
            return None
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            found = [np.asarray(self.direct(np.full(n, fill), axis=0)) for n in (1, 2, 64)]
        return found[0][()] if len({each.tobytes() for each in found}) == 1 else None

    @property
    def state_bytes(self) -> int:
        return self.state_length * self.state_dtype.itemsize


def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type to add up floats in, so that the order of the blocks hardly matters."""
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


class Fold(Reducer):
    """A reduction by a ufunc, such as a sum or a maximum. With `skipped`, that value stands in for NaN."""

    def __init__(
        self,
        ufunc: np.ufunc,
        dtype: np.dtype[Any],
        source: np.dtype[Any],
        name: str = "",
        direct: Callable[..., Any] | None = None,
        skipped: int | None = None,
    ) -> None:
        self.name, self.dtype, self.direct, self.ufunc = name or ufunc.__name__, dtype, direct, ufunc
        self.skips_nan = name.startswith("nan") and source.kind in "fc"
        self.picks = ufunc.identity is None
        self.state_dtype = dtype if self.picks else widened(dtype)
        self._skipped = skipped if source.kind in "fc" else None
        self.working = 0 if self._skipped is None else source.itemsize + 1

    def start(self, blocks: Sequence[Values], axes: Index, box: Box) -> Values:
        (block,) = blocks
        if self._skipped == 0 and self.state_dtype == "f8" and (state := _compiled_sums(block, axes)) is not None:
            return state[..., 1:]
        if self._skipped is not None:
            block = np.where(np.isnan(block), self._skipped, block)
        dtype = self.state_dtype if self.state_dtype.kind in "biufc" else None
        return np.asarray(self.ufunc.reduce(block, axes, dtype, keepdims=True))[..., None]

    def combine(self, first: Values, second: Values) -> Values:
        return np.asarray(self.ufunc(first, second, out=first))


class Moments(Reducer):
    """A mean, a variance or a standard deviation. The state has the count, the sum and the squared deviations."""

    def __init__(
        self, name: str, dtype: np.dtype[Any], source: np.dtype[Any], direct: Callable[..., Any], ddof: float = 0
    ) -> None:
        self.name, self.dtype, self.direct, self.parameters = name, dtype, direct, ddof
        self._ddof, self.skips_nan = ddof, name.startswith("nan") and source.kind in "fc"
        self.state_dtype, self.state_length = np.promote_types(source, np.float64), 2 if "mean" in name else 3
        self.working = (source.itemsize + 2) * self.skips_nan + 2 * self.state_dtype.itemsize * (self.state_length - 2)

    def start(self, blocks: Sequence[Values], axes: Index, box: Box) -> Values:
        (block,), present, counted = blocks, None, count(blocks[0].shape, axes)
        if self.skips_nan and self.state_length == 2 and (state := _compiled_sums(block, axes)) is not None:
            return state
        if self.skips_nan:
            present = ~np.isnan(block)
            block, counted = np.where(present, block, 0), present.sum(axes, keepdims=True)
        total = np.asarray(block.sum(axes, self.state_dtype, keepdims=True))
        # Each of the state's numbers lies together in memory, so that combining runs along whole rows.
        state = np.moveaxis(np.empty((self.state_length, *total.shape), self.state_dtype), 0, -1)
        state[..., 0], state[..., 1] = counted, total
        if self.state_length == 3:
            deviations = np.abs(block - total / np.maximum(counted, 1))
            state[..., 2] = np.square(deviations).sum(axes, keepdims=True, where=True if present is None else present)
        return state

    def combine(self, first: Values, second: Values) -> Values:
        if self.state_length == 3:  # by Chan, Golub and LeVeque's formula
            m, n = first[..., 0].real, second[..., 0].real
            gap = np.abs(first[..., 1] / np.maximum(m, 1) - second[..., 1] / np.maximum(n, 1))
            first[..., 2] += gap * gap * (m * n / np.maximum(m + n, 1))
        first += second
        return first

    def finish(self, state: Values) -> Values:
        counted = state[..., 0].real
        with np.errstate(invalid="ignore", divide="ignore"):
            if self.state_length == 2:
                return np.asarray(state[..., 1] / counted)
            variance = state[..., 2].real / np.maximum(counted - self._ddof, 0)
        variance = np.where(counted > self._ddof, variance, np.nan) if self.skips_nan else variance
        return np.asarray(np.sqrt(variance) if "std" in self.name else variance)


class Extreme(Reducer):
    """`argmax` and its kin. The state has a key that is smallest for the best value, and that value's flat index."""

    dtype, state_dtype, state_length, is_positional, working = np.dtype(np.intp), np.dtype(np.uint64), 2, True, 28

    def __init__(self, name: str, lengths: Index) -> None:
        """`lengths` are those of the reduced axes."""
        self.name, self._lengths, self.parameters = name, lengths, lengths[1:]

    def start(self, blocks: Sequence[Values], axes: Index, box: Box) -> Values:
        (block,), skips = blocks, self.name.startswith("nan")
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(block.shape))
        rows = np.moveaxis(block, axes, range(-len(axes), 0)).reshape(math.prod(kept), -1)
        is_largest, gaps = self.name.endswith("max"), np.zeros(len(rows), bool)
        if skips and block.dtype.kind == "f":
            gaps[:] = np.isnan(rows).all(1)
            rows = np.where(np.isnan(rows), -np.inf if is_largest else np.inf, rows)
        best = rows.argmax(1) if is_largest else rows.argmin(1)
        values = rows[np.arange(len(rows)), best]
        keys = sort_keys(values.astype({"f": "f8", "i": "i8"}.get(values.dtype.kind, "u8")) + 0)
        keys = np.where(values != values, 0, ~keys if is_largest else keys)
        places = np.unravel_index(best, box.take(axes).shape or (1,))
        index = sum(
            (at + box.start[axis]) * math.prod(self._lengths[n + 1 :])
            for n, (at, axis) in enumerate(zip(places, axes, strict=False))
        )
        # The lowest bit says that all were NaN.
        state = np.stack([keys, np.broadcast_to(index, keys.shape).astype(np.uint64) * 2 + gaps], -1, dtype=np.uint64)
        return state.reshape(*kept, 2)

    def combine(self, first: Values, second: Values) -> Values:
        (key, index), (other, its_index) = np.moveaxis(first, -1, 0), np.moveaxis(second, -1, 0)
        is_better = (other < key) | ((other == key) & (its_index < index))
        found = np.where(np.asarray(is_better)[..., None], second, first)
        found[..., 1] = found[..., 1] >> 1 << 1 | (index & its_index & 1)
        return found

    def finish(self, state: Values) -> Values:
        if (state[..., 1] & 1).any():
            raise ValueError("All-NaN slice encountered")
        return np.asarray(state[..., 1] >> 1)


class States(Reducer):
    """Gives the states of another reducer as they are, for a `Merge` to finish."""

    def __init__(self, inner: Reducer) -> None:
        self._inner, self.name, self.parameters = inner, inner.name, ("states", inner.parameters, str(inner.dtype))
        self.dtype = self.state_dtype = inner.state_dtype
        self.length = self.state_length = inner.state_length
        self.working, self.takes_states = inner.working, inner.takes_states

    def start(self, blocks: Sequence[Values], axes: Index, box: Box) -> Values:
        return self._inner.start(blocks, axes, box)

    def combine(self, first: Values, second: Values) -> Values:
        return self._inner.combine(first, second)


class Merge(Reducer):
    """Combines the states of another reducer, which lie along the reduced axes."""

    takes_states = True

    def __init__(self, inner: Reducer) -> None:
        self._inner: Reducer = inner._inner if isinstance(inner, Merge) else inner
        self.name, self.parameters = self._inner.name, ("merge", self._inner.parameters)
        self.dtype, self.state_dtype, self.state_length = inner.dtype, inner.state_dtype, inner.state_length
        self.length, self.picks, self.working = inner.length, inner.picks, 2 * inner.state_dtype.itemsize

    def start(self, blocks: Sequence[Values], axes: Index, box: Box) -> Values:
        states = blocks[0]
        for axis in axes:
            states = np.moveaxis(states, axis, 0)
            while (half := len(states) // 2) > 0:
                merged = self.combine(states[:half].copy(), states[half : 2 * half])
                if len(states) % 2:
                    merged[-1:] = self.combine(merged[-1:], states[-1:])
                states = merged
            states = np.moveaxis(states, 0, axis)
        return np.array(states)

    def combine(self, first: Values, second: Values) -> Values:
        return self._inner.combine(first, second)

    def finish(self, state: Values) -> Values:
        return self._inner.finish(state)


def _compiled_sums(block: Values, axes: Index) -> Values | None:
    """The count and the sum of what is not NaN, along a last axis. It is None where Numba is not worth loading."""
    if block.dtype not in ("f4", "f8") or block.size < _WORTH_COMPILING or not axes:
        return None
    from arrayflow.kernels.moments import counts_and_sums

    state = np.empty((2, *(1 if axis in axes else n for axis, n in enumerate(block.shape))))
    counts_and_sums(block, axes, state)
    return np.moveaxis(state, 0, -1)


def sort_keys(values: Values) -> Values:
    """Unsigned integers of the same size that sort as the values do. NaN is beyond both infinities."""
    bits = values.view(f"u{values.itemsize}")
    sign = bits.dtype.type(1 << 8 * values.itemsize - 1)
    if values.dtype.kind == "f":
        return np.where(bits & sign, ~bits, bits | sign)
    return bits ^ sign if values.dtype.kind == "i" else bits


def from_sort_keys(keys: Values, dtype: np.dtype[Any]) -> Values:
    bits = keys.astype(f"u{dtype.itemsize}")
    sign = bits.dtype.type(1 << 8 * dtype.itemsize - 1)
    if dtype.kind == "f":
        bits = np.where(bits & sign, bits ^ sign, ~bits)
    return (bits ^ sign if dtype.kind == "i" else bits).view(dtype)
