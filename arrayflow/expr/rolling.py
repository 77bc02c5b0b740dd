"""Sums and extremes of sliding windows, in a few passes whatever the windows' length."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from arrayflow.buffers import borrow
from arrayflow.expr.broadcasting import unsharded
from arrayflow.expr.node import Need, Node, Reader, Values, compact, part_of, with_item
from arrayflow.expr.reshaping import Windows
from arrayflow.geometry import Box, Grid, Index

_TILE = 2**17


def rolled_up(node: Node, axes: Index, ufunc: np.ufunc, dtype: np.dtype[Any]) -> Node | None:
    """The reduction without its axes, if those are the windows that `sliding_window_view` added."""
    windows, base = list[tuple[int, int]](), node
    while isinstance(base, Windows) and len(windows) < len(axes):
        windows.append((base.axis, base.shape[-1]))
        base = base.inputs[0]
    is_rolling = windows and axes == tuple(range(base.ndim, node.ndim)) and dtype.kind in "biuf" and dtype != "f2"
    if not is_rolling or any(axis >= base.ndim or not size for axis, size in windows):
        return None
    for axis, size in windows:
        base = Rolling(base, axis, size, ufunc, dtype)
    return base


class Rolling(Node):
    """Windows of twice the length are made from two neighbours, so no result depends on where its block starts."""

    depends_on_shape = False

    def __init__(self, node: Node, axis: int, size: int, ufunc: np.ufunc, dtype: np.dtype[Any]) -> None:
        self.name, self._axis, self._size, self._ufunc = f"rolling {ufunc.__name__}", axis, size, ufunc
        self.own_halo = tuple(size // 2 * (each == axis) for each in range(node.ndim))
        # Counts are added up in the narrowest type that holds them.
        is_count = node.dtype.kind == "b" and ufunc is np.add and dtype.kind in "iu"
        self._working = np.min_scalar_type(size) if is_count else dtype
        spec = unsharded(node.spec, shape=with_item(node.shape, axis, node.shape[axis] - size + 1), kind="image")
        with np.errstate(all="ignore"):
            fill = None if node.fill is None else self._along(node.spec.filled((size,)), 0)[0]
        super().__init__([node], (axis, size), dtype=dtype, spec=spec, fill=fill)

    def needs(self, box: Box) -> list[Need]:
        return [(0, box.with_axis(self._axis, box.start[self._axis], box.stop[self._axis] + self._size - 1))]

    def compute(self, box: Box, read: Reader) -> Values:
        values, axis = read(*self.needs(box)[0]), self._axis
        if compact(values).size == 1:
            return np.broadcast_to(self._along(values.flat[: self._size], 0).astype(self.dtype)[0], box.shape)
        out = borrow(box.shape, self.dtype)
        for tile in Grid.over(Box.of(values.shape), self._tile(values.shape)):
            index = with_item(tuple(map(slice, tile.start, tile.stop)), axis, slice(None))
            out[index] = self._along(values[index], axis)
        return out

    def memory(self, box: Box) -> int:
        return self.result_bytes(box) + 4 * math.prod(self._tile(self.needs(box)[0][1].shape)) * self._working.itemsize

    def _tile(self, shape: Index) -> Index:
        """Whole lines, and few enough of them to stay in the processor's cache."""
        for axis in (axis for axis in range(len(shape)) if axis != self._axis):
            shape = with_item(shape, axis, min(max(_TILE * shape[axis] // math.prod(shape), 1), shape[axis]))
        return shape

    def _along(self, values: Values, axis: int) -> Values:
        def part(values: Values, start: int, length: int) -> Values:
            return part_of(values, (*[slice(None)] * axis, slice(start, start + length)))

        length, done, span, total = values.shape[axis] - self._size + 1, 0, 1, None
        spans = np.ascontiguousarray(values, self._working)  # the results for windows of length `span`
        while True:
            if self._size & span:
                total = part(spans, 0, length) if total is None else self._ufunc(total, part(spans, done, length))
                done += span
            if total is not None and done == self._size:
                return total
            count = spans.shape[axis] - span
            spans, span = self._ufunc(part(spans, 0, count), part(spans, span, count)), 2 * span

    def _layout(self) -> tuple[Grid, Index]:
        grid = self.inputs[0].grid
        return Grid(self.box, grid.cell, grid.anchor), self.inputs[0].halo
