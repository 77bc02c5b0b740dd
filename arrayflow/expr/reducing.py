"""Nodes that combine all the elements along some axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.expr.broadcasting import Spreading, broadcast_spec, unsharded
from arrayflow.expr.node import (
    Need,
    Node,
    Planner,
    Reader,
    Values,
    common_layout,
    compact,
    count,
    spread_from,
    with_item,
    with_whole_axes,
)
from arrayflow.expr.reducers import Fold, Merge, Reducer
from arrayflow.expr.slicing import along
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Grid, Index


class Reduce(Spreading):
    """A reduction that keeps its axes, with length 1. A result of several numbers has them along one more axis.

    The inputs broadcast to the domain, which is what is reduced. An input may have one more axis, which is read whole.
    """

    depends_on_shape = False

    def __init__(self, inputs: Sequence[Node], axes: Index, reducer: Reducer, domain: Spec | None = None) -> None:
        self.axes, self.reducer, self.name = axes, reducer, reducer.name
        self.over = domain or broadcast_spec([each for each in inputs if each.ndim == inputs[0].ndim], None)
        spec, ndim = collapsed(self.over, axes), len(self.over.shape)
        if reducer.length is not None:
            spec, self.whole_axes = extended(spec, reducer.length), (ndim,)
        spec = replace(spec, kind=spec.kind if reducer.picks else "image")
        fill = reducer.of_fill(inputs[0].fill) if len(inputs) == 1 and count(self.over.shape, axes) else None
        super().__init__(inputs, (axes, reducer.parameters), dtype=reducer.dtype, spec=spec, fill=fill)

    @property
    def domain(self) -> Grid:
        return self._domain

    def needs(self, box: Box) -> list[Need]:
        return self.parts(self._under(box))

    def parts(self, part: Box) -> list[Need]:
        """What a box of the domain takes of each input."""
        return [(number, spread_from(each, part)) for number, each in enumerate(self.inputs)]

    def state(self, part: Box, blocks: Sequence[Values], memo: dict[object, Any]) -> Values:
        """The partial result of a box of the domain. Blocks that hold one value, as absent ones do, are done once."""
        if not self.reducer.is_positional and (first := compact(blocks[0])).size == 1 == len(blocks):
            if (known := (self.key, part.shape, first.tobytes())) not in memo:
                memo[known] = self.reducer.start(blocks, self.axes, part)
            return np.array(memo[known])
        return self.reducer.start(blocks, self.axes, part)

    def compute(self, box: Box, read: Reader) -> Values:
        part = self._under(box)
        blocks = [read(*need) for need in self.parts(part)]
        if not self.reducer.is_positional and len(blocks) == 1 and blocks[0].ndim == part.ndim:
            # Along the axes that are kept, repeats of one value need to be reduced only once.
            index = [slice(1 if not n and axis not in self.axes else None) for axis, n in enumerate(blocks[0].strides)]
            blocks = [blocks[0][(*index, ...)]]
        values = np.asarray(self.reducer.reduce(blocks, self.axes, part), self.dtype)
        if self.whole_axes:
            values = values[..., box.start[-1] : box.stop[-1]]
        return values if values.shape == box.shape else np.broadcast_to(values, box.shape)

    def memory(self, box: Box) -> int:
        return self.working(self._under(box))

    def working(self, part: Box) -> int:
        """The bytes that reducing a box of the domain takes, besides its inputs."""
        largest = max(box.size for _, box in self.parts(part))
        kept = math.prod(n for axis, n in enumerate(part.shape) if axis not in self.axes)
        return largest * self.reducer.working + 3 * kept * self.reducer.state_bytes

    def planned(self, planner: Planner) -> Node:
        made = super().planned(planner)
        assert isinstance(made, Reduce)
        if not planner.splits(made):
            return made
        states = planner.keep_states(made, f"the {self.label} is over more than one block")
        domain = states.spec.take(tuple(range(len(self.over.shape))))
        merged = Reduce([states], self.axes, Merge(self.reducer), domain)
        return planner.plan(merged)

    def _under(self, box: Box) -> Box:
        part = box.take(range(len(self.over.shape)))
        return functools.reduce(lambda part, axis: part.with_axis(axis, 0, self.over.shape[axis]), self.axes, part)

    def _layout(self) -> tuple[Grid, Index]:
        self._domain, self.domain_halo = common_layout(self.inputs, self.over)
        cell, anchor, halo = (
            tuple(other if axis in self.axes else n for axis, n in enumerate(values))
            for values, other in ((self._domain.cell, 1), (self._domain.anchor, 0), (self.domain_halo, 0))
        )
        more = self.shape[len(cell) :]
        return Grid(self.box, (*cell, *more), anchor + (0,) * len(more)), halo + (0,) * len(more)

    def _shrinks(self, source: Node) -> int:
        return max(count(source.shape, self.axes) * math.prod(source.shape[len(self.over.shape) :]), 1)


class Along(Spreading):
    """A function that gets some axes of its inputs whole, and treats each index of the other axes alone.

    Args:
        function: It has no code in a fingerprint, so `name` and `parameters` must say all that it does.
        lengths: The axes that it gets whole, each with its length in the result.
        working: The bytes that the function takes, for each element of its largest input or of its result.
    """

    depends_on_shape = False

    def __init__(
        self,
        name: str,
        function: Callable[..., Values],
        inputs: Sequence[Node],
        lengths: dict[int, int],
        dtype: Any,
        parameters: object = (),
        working: int = 16,
    ) -> None:
        self.name, self._function, self._axes, self._working = name, function, tuple(lengths), working
        spec = inputs[0].spec
        spec = collapsed(spec, tuple(axis for axis, n in lengths.items() if n != spec.shape[axis]))
        shape = tuple(lengths.get(axis, n) for axis, n in enumerate(spec.shape))
        chunks = tuple(
            chunk if n == m else max(n, 1) for chunk, n, m in zip(spec.chunks, shape, spec.shape, strict=True)
        )
        self.whole_axes = tuple(axis for axis, n in lengths.items() if n > 1)
        spec = unsharded(spec, shape=shape, chunks=chunks, kind="image")
        super().__init__(inputs, (lengths, parameters), dtype=dtype, spec=spec)

    def needs(self, box: Box) -> list[Need]:
        return [(number, self._whole(spread_from(each, box), each)) for number, each in enumerate(self.inputs)]

    def compute(self, box: Box, read: Reader) -> Values:
        values = np.asarray(self._function(*(read(*need) for need in self.needs(box))), self.dtype)
        return np.asarray(values[box.within(self._whole(box, self))])

    def memory(self, box: Box) -> int:
        largest = max(self._whole(box, self).size, *(part.size for _, part in self.needs(box)))
        return self.result_bytes(box) + largest * self._working

    def result_bytes(self, box: Box) -> int:
        return self._whole(box, self).size * self.dtype.itemsize

    def _whole(self, box: Box, node: Node) -> Box:
        return functools.reduce(lambda box, axis: box.with_axis(axis, 0, node.shape[axis]), self._axes, box)

    def _layout(self) -> tuple[Grid, Index]:
        grid, halo = common_layout(self.inputs, self.spec)
        return with_whole_axes(grid, self._axes), tuple(n * (axis not in self._axes) for axis, n in enumerate(halo))

    def _shrinks(self, source: Node) -> int:
        return max(count(source.shape, self._axes) // max(count(self.shape, self._axes), 1), 1)


class Accumulate(Node):
    """`cumsum` or `cumprod`. Over a long axis, each slab starts from a stored total of the slabs before it."""

    depends_on_shape = False

    def __init__(self, inputs: Sequence[Node], axis: int, ufunc: np.ufunc, dtype: Any, slab: int | None = None) -> None:
        """With a `slab` length, a second input has the running totals at the slabs' ends."""
        self._axis, self._ufunc, self._slab = axis, ufunc, slab
        self.name, self.whole_axes = "cumsum" if ufunc is np.add else "cumprod", () if slab else (axis,)
        is_zero = inputs[0].fill is not None and not any(inputs[0].spec.filled(()).tobytes())  # -0.0 is not
        fill = 0 if is_zero and not slab else None
        super().__init__(inputs, (axis, slab), dtype=dtype, spec=replace(inputs[0].spec, kind="image"), fill=fill)

    def needs(self, box: Box) -> list[Need]:
        axis, slab = self._axis, self._slab or max(self.shape[self._axis], 1)
        first, last = box.start[axis] // slab, (box.stop[axis] - 1) // slab
        own = (0, box.with_axis(axis, first * slab, box.stop[axis]))
        return [own, (1, box.with_axis(axis, max(first - 1, 0), last))] if last > 0 else [own]

    def compute(self, box: Box, read: Reader) -> Values:
        (_, part), *others = self.needs(box)
        axis, slab = self._axis, self._slab or self.shape[self._axis]
        source, values = read(0, part), np.empty(part.shape, self.dtype)
        totals = read(*others[0]) if others else values
        for own in Grid(part, with_item(part.shape, axis, slab), part.start):
            out, number = values[own.within(part)], own.start[axis] // slab
            self._ufunc.accumulate(source[own.within(part)], axis, self.dtype.type, out)
            if number:
                self._ufunc(
                    out, totals[own.with_axis(axis, number - 1, number).within(others[0][1])], out, casting="unsafe"
                )
        return np.asarray(values[box.within(part)])

    def memory(self, box: Box) -> int:
        return self.result_bytes(box)

    def result_bytes(self, box: Box) -> int:
        return self.needs(box)[0][1].size * self.dtype.itemsize

    def planned(self, planner: Planner) -> Node:
        axis, source = self._axis, self.inputs[0]
        totals = Reduce([source], (axis,), Fold(self._ufunc, self.dtype, source.dtype))
        if self._slab or (planner.fits(self) and not planner.splits(totals)) or self.shape[axis] <= 2:
            return self
        slab = planner.slab_of(totals)
        if slab[axis] >= self.shape[axis]:
            slab = with_item(slab, axis, -(-self.shape[axis] // 2))
        states = planner.keep_states(totals, f"the {self.label} is over more than one block", slab)
        running: Node = Accumulate([along(states, self.ndim, 0)], axis, self._ufunc, states.dtype)
        running = running if planner.fits(running) else planner.plan(running)
        starts = planner.keep(running, f"each block of the {self.label} starts from these totals")
        return Accumulate([source, starts], axis, self._ufunc, self.dtype, slab[axis])

    def _layout(self) -> tuple[Grid, Index]:
        grid, axis = with_whole_axes(self.inputs[0].grid, [self._axis]), self._axis
        cell = with_item(grid.cell, axis, self._slab or grid.cell[axis])
        return replace(grid, cell=cell), self.inputs[0].halo


def collapsed(spec: Spec, axes: Index) -> Spec:
    """The spec with length 1 on those axes."""

    def ones(values: Index, one: int = 1) -> Index:
        return tuple(one if axis in axes else n for axis, n in enumerate(values))

    shards = spec.shards and not spec.hashing and ones(spec.shards)
    changes: dict[str, Any] = {"shape": ones(spec.shape), "chunks": ones(spec.chunks), "origin": ones(spec.origin, 0)}
    return replace(spec, **changes, shards=shards or None, hashing=None)


def extended(spec: Spec, length: int) -> Spec:
    """The spec with one more axis, at the end, in one chunk."""
    own = spec.take((*range(len(spec.shape)), None))
    return unsharded(own, shape=(*spec.shape, length), chunks=(*spec.chunks, max(length, 1)))
