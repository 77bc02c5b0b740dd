"""The first half of a large reduction: one partial result for each slab, stored in scratch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from arrayflow.expr.graph import Wanted
from arrayflow.expr.node import Node, Values
from arrayflow.expr.reducing import Reduce
from arrayflow.geometry import Box, Grid, Index
from arrayflow.ops.write import Sink, Write
from arrayflow.runtime.stage import TaskIO


@dataclass(eq=False, kw_only=True)
class WritePartials(Write):
    """The target has one index for each slab along the reduced axes, and a last axis for the state's numbers."""

    node: Reduce
    slab: Index
    writes_tiles: ClassVar[bool] = False

    @property
    def roots(self) -> list[Node]:
        return list(self.node.inputs)

    @property
    def domain(self) -> Grid:
        return Grid.over(self.node.domain.bounds, self.slab)

    @property
    def layout(self) -> tuple[Grid, Index, int]:
        shape = self.node.over.shape
        own = [
            each.density * math.prod(each.shape[len(shape) :])
            for each in self.node.inputs
            if each.shape[: len(shape)] == shape
        ]
        return self.node.domain, self.node.domain_halo, max(own, default=1)

    @property
    def factors(self) -> Index:
        """How many elements of the domain go into one index of the target."""
        return tuple(n if axis in self.node.axes else 1 for axis, n in enumerate(self.slab))

    def wanted(self, box: Box) -> Wanted:
        return [(self.node.inputs[number], part) for number, part in self.node.parts(box)]

    def in_domain(self, box: Box) -> Box:
        part = box.take(range(len(self.slab))).scale(self.factors).intersect(self.node.domain.bounds)
        return part if box.size else Box(part.start, part.start)

    def in_target(self, blocks: Grid) -> Grid:
        cell = Box.of(blocks.cell).coarsen(self.factors).shape
        return Grid.over(self.main.box, (*cell, self.main.box.shape[-1]))

    def held_bytes(self, block: Index, tile: Index) -> int:
        return 2 * math.prod(Box.of(block).coarsen(self.factors).shape) * self.node.reducer.state_bytes

    def working_bytes(self, tile: Box) -> int:
        return self.node.working(tile)

    def sink(self, box: Box, io: TaskIO) -> Sink:
        return _Totals(self, box, io)


class _Totals(Sink):
    operation: WritePartials

    def __init__(self, operation: WritePartials, box: Box, io: TaskIO) -> None:
        super().__init__(operation, io)
        self._box, self._states = box, dict[Box, Values]()  # by their boxes in the target, less its last axis

    def add(self, tile: Box, values: Iterator[Values]) -> None:
        operation, node = self.operation, self.operation.node
        wanted = node.parts(tile)
        blocks = [next(values) for _ in wanted]
        for part in operation.domain.restrict(tile):
            own = [
                block[box.within(held)]
                for block, (_, held), (_, box) in zip(blocks, wanted, node.parts(part), strict=True)
            ]
            state, place = node.state(part, own, operation.graph.memo), part.coarsen(operation.factors)
            self._states[place] = node.reducer.combine(self._states[place], state) if place in self._states else state

    def close(self) -> None:
        main, box = self.operation.main, self._box
        whole = box.with_axis(box.ndim - 1, 0, main.box.shape[-1])
        out = np.empty(whole.shape, main.dtype)
        while self._states:
            place, state = self._states.popitem()
            out[place.within(whole.take(range(place.ndim)))] = state
        self.io.write(main, box, out[box.within(whole)])
