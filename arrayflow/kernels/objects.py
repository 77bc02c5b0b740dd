"""The figures of labelled objects, as rows that merge in any order.

A row's integers are its index along `per`, its label, its size, and the start and then the stop of its box. Its floats
are its least and greatest value, and then pairs as in `totals`: the sums of its values, of their squares, and of each
coordinate. With several channels of values, the floats have an axis for those in the middle.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import inline, kernel
from arrayflow.geometry import Box
from arrayflow.kernels.joining import advance
from arrayflow.kernels.totals import exact_product, exact_sum

Values = NDArray[Any]

INDEX, LABEL, SIZE, START = 0, 1, 2, 3
LEAST, GREATEST, SUM, SQUARES, COORDINATES = 0, 1, 2, 4, 6


class Rows(NamedTuple):
    """In the order of their indices, and then of their labels as unsigned numbers."""

    integers: Values
    floats: Values

    @classmethod
    def none(cls, ndim: int, has_gaps: bool = False, channels: int = 1) -> Rows:
        one = cls(np.zeros((0, START + 2 * ndim), np.int64), np.zeros((0, COORDINATES + 2 * ndim + 2 * has_gaps)))
        return cls.stack([one] * channels)

    @classmethod
    def stack(cls, channels: list[Rows]) -> Rows:
        """From the rows of the same objects in each channel."""
        return (
            cls(channels[0].integers, np.stack([each.floats for each in channels], 1)) if channels[1:] else channels[0]
        )

    @property
    def channels(self) -> list[Values]:
        return [self.floats] if self.floats.ndim == 2 else list(np.ascontiguousarray(self.floats.swapaxes(0, 1)))

    @classmethod
    def join(cls, parts: list[Rows]) -> Rows:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def of(cls, arrays: Mapping[str, Values]) -> Rows:
        return cls(arrays["integers"], arrays["floats"])

    def arrays(self) -> dict[str, Values]:
        return self._asdict()

    @property
    def length(self) -> int:
        return len(self.integers)

    def cut(self, start: int, stop: int | None = None) -> Rows:
        return Rows(self.integers[start:stop], self.floats[start:stop])

    @property
    def last(self) -> tuple[int, int]:
        return int(self.integers[-1, INDEX]), int(self.integers[-1, LABEL]) % 2**64

    def count_up_to(self, key: tuple[int, int]) -> int:
        index, labels = self.integers[:, INDEX], self.integers[:, LABEL].view(np.uint64)
        return int(np.count_nonzero((index < key[0]) | ((index == key[0]) & (labels <= key[1]))))

    def merged(self) -> Rows:
        """Sorted, with one row for each object."""
        order = np.lexsort((self.integers[:, LABEL].view(np.uint64), self.integers[:, INDEX]))
        return Rows.stack([Rows(*_merged(order, self.integers, floats)) for floats in self.channels])


def measured(places: Values, keys: Values, index: int, box: Box, values: Values | None, has_gaps: bool = False) -> Rows:
    """The rows of `keys`, where `places` is what `lookup.places` gives for them in `box`.

    With `has_gaps`, NaN is left out of the values, and a last sum among the floats counts how often that was.
    """
    width, shape = box.shape[-1], np.array(box.shape[:-1], np.int64)
    flat = np.zeros((0, 0), np.float32) if values is None else np.require(values, None, ["C", "W"]).reshape(-1, width)
    rows = Rows(*_measured(places.reshape(-1, width), flat, len(keys), shape, np.array(box.start, np.int64), has_gaps))
    rows.integers[:, INDEX], rows.integers[:, LABEL] = index, keys.view(np.int64)
    return rows


@kernel
def _measured(
    places: Values, values: Values, count: int, shape: Values, origin: Values, has_gaps: bool
) -> tuple[Values, Values]:
    ndim, width = len(origin), places.shape[1]
    integers, floats = (
        np.zeros((count, START + 2 * ndim), np.int64),
        np.zeros((count, COORDINATES + 2 * ndim + 2 * has_gaps)),
    )
    for row in range(count):
        floats[row, LEAST], floats[row, GREATEST] = np.inf, -np.inf
        for axis in range(ndim):
            integers[row, START + axis], integers[row, START + ndim + axis] = 2**62, -(2**62)
    position = np.zeros(len(shape), np.int64)
    for y in range(len(places)):
        stop = 0
        while stop < width:
            start, place = stop, places[y, stop]
            while stop < width and places[y, stop] == place:
                stop += 1
            if not place:
                continue
            row, length = place - 1, stop - start
            integers[row, SIZE] += length
            for axis in range(ndim):
                first, extent = (start, length) if axis == ndim - 1 else (position[axis], 1)
                first += origin[axis]
                integers[row, START + axis] = min(integers[row, START + axis], first)
                integers[row, START + ndim + axis] = max(integers[row, START + ndim + axis], first + extent)
                _add(floats, row, COORDINATES + 2 * axis, length * (first + (extent - 1) / 2), 0.0)
            for x in range(start, stop if len(values) else start):
                value = np.float64(values[y, x])
                if has_gaps and value != value:
                    floats[row, -2] += 1
                    continue
                _widen(floats, row, value, value)
                _add(floats, row, SUM, value, 0.0)
                square, rest = exact_product(value, value)
                _add(floats, row, SQUARES, square, rest)
        advance(position, shape)
    return integers, floats


@kernel
def _merged(order: Values, integers: Values, floats: Values) -> tuple[Values, Values]:
    whole, real, row = np.empty_like(integers), np.empty_like(floats), -1
    ndim = (integers.shape[1] - START) // 2
    for at in order:
        if row < 0 or whole[row, LABEL] != integers[at, LABEL] or whole[row, INDEX] != integers[at, INDEX]:
            row += 1
            for column in range(integers.shape[1]):  # Assigning whole rows takes Numba seconds to compile.
                whole[row, column] = integers[at, column]
            for column in range(floats.shape[1]):
                real[row, column] = floats[at, column]
            continue
        whole[row, SIZE] += integers[at, SIZE]
        for column in range(START, START + ndim):
            whole[row, column] = min(whole[row, column], integers[at, column])
            whole[row, column + ndim] = max(whole[row, column + ndim], integers[at, column + ndim])
        _widen(real, row, floats[at, LEAST], floats[at, GREATEST])
        for column in range(SUM, floats.shape[1], 2):
            _add(real, row, column, floats[at, column], floats[at, column + 1])
    return whole[: row + 1], real[: row + 1]


@inline
def _add(floats: Values, row: Any, column: Any, value: Any, rest: Any) -> None:
    total, lost = exact_sum(floats[row, column], value)
    floats[row, column] = total
    floats[row, column + 1] += lost + rest


@inline
def _widen(floats: Values, row: Any, least: Any, greatest: Any) -> None:
    """A NaN stays."""
    floats[row, LEAST] = np.minimum(floats[row, LEAST], least)
    floats[row, GREATEST] = np.maximum(floats[row, GREATEST], greatest)
