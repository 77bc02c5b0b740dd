"""Copies a view to a target: directly, or through scratch where their chunks are too unlike."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.view import View
from arrayflow.expr.graph import Graph
from arrayflow.expr.mask import Mask
from arrayflow.expr.node import Read
from arrayflow.expr.storing import AsStored
from arrayflow.expr.volume import Computed, node_of_view
from arrayflow.geometry import Box, Grid, Index
from arrayflow.identity.encoding import Named
from arrayflow.ops.blocks import Sizing, grid_stage, keep_or_choose
from arrayflow.ops.write import Write, stored_in
from arrayflow.runtime.operation import Operation, Part
from arrayflow.runtime.receipts import box_key
from arrayflow.runtime.stage import Cost, Stage, Task, TaskIO
from arrayflow.runtime.staging import MOST_REREADS

# A task that would cut its block into more pieces than this, of under this size, gets a stage between.
MOST_PIECES, _PIECE_BYTES = 256, 2**20


def copying(
    source: View,
    *,
    rounding: bool,
    mask: Mask | None = None,
    block: Index | None = None,
    parameters: Mapping[str, object] | None = None,
    **fields: Any,
) -> Operation:
    """The operation, with its blocks chosen. `fields` are those of any `Operation`."""
    fields["sources"] = (source, mask.view) if mask else (source,)
    fields["parameters"] = Named(dtype=rounding, mask=mask and mask.parameters, **(parameters or {}))
    (target,), name = fields["targets"], "compute" if isinstance(source.volume, Computed) else "copy"
    unfused = stored_in(target.view, Read(source), rounding, mask)
    direct = Write(**fields, node=stored_in(target.view, node_of_view(source), rounding, mask), stage_name=name)
    if (sizing := direct.sizing()).peak(sizing.unit.cell) > direct.budget and name == "compute":
        # The expression then computes each block in parts.
        direct = min(direct, Write(**fields, node=unfused), key=lambda each: each.sizing().peak(sizing.unit.cell))
    direct.tile(block)
    is_plain = target.view.dtype.kind not in "OTV"
    if block is None and is_plain and direct.sizing().rereads(direct.tiling["block"]) > MOST_REREADS:
        rechunk = Rechunk(**fields, node=unfused, tiling=direct.tiling, scratch_use="temporary")
        if (reading := rechunk.reading()).peak(reading.unit.cell) <= rechunk.budget:
            keep_or_choose(rechunk, reading, None, "read")
            return rechunk
    return direct


@dataclass(eq=False, kw_only=True)
class Rechunk(Operation):
    """Cuts slabs of the source into pieces in scratch, and joins the pieces into the target's blocks."""

    node: AsStored

    @property
    def source(self) -> View:
        return self.sources[0]

    @property
    def mask(self) -> Mask | None:
        return self.node.mask

    @cached_property
    def graph(self) -> Graph:
        return Graph([self.node])

    def needs(self, region: Box) -> list[Part]:
        return [(self.source, region), *([self.mask.needs(region)] if self.mask else [])]

    def stages(self, region: Box) -> list[Stage]:
        size, objects = region.size * self.main.dtype.itemsize, self.main.objects.restrict(region).count
        blocks = self._blocks
        overhead = max(self.source.volume.read_overhead, self.targets[0].volume.write_overhead)
        writing = Sizing(self.main.objects, self.source.chunks, 1, partial(self._memory, overhead))
        cost = Cost(blocks.cell, writing.peak(blocks.cell), written=size, requests=objects)
        grids = self._ladder(self.reading().grid(self.tiling["read"]).restrict(region), blocks.restrict(region))
        slabs, pieces = grids[0], [after.touched_by(before) for before, after in itertools.pairwise(grids)]
        first = self._with_reads(
            Cost(slabs.cell, self.reading().peak(slabs.cell), requests=pieces[0], scratch=size), slabs
        )
        stages = [self._cutting("split", grids, 0, first)]
        for step in range(1, len(grids) - 1):
            cell, requests = grids[step].cell, pieces[step - 1] + pieces[step]
            middle = Cost(cell, max(cost.memory or 0, first.memory or 0), read=size, requests=requests, scratch=size)
            stages.append(self._cutting(f"regroup-{step}", grids, step, middle))
        last = replace(cost, read=size, requests=objects + pieces[-1])
        return [*stages, grid_stage("join", blocks, region, partial(self._join, grids), last)]

    def _ladder(self, slabs: Grid, blocks: Grid) -> list[Grid]:
        """The grids that the data passes through. Each changes the shape of the last by the same factor."""
        first, last = (tuple(map(min, grid.cell, self.main.box.shape)) for grid in (slabs, blocks))
        shared = max(math.prod(map(min, first, last)), 1)
        pieces = max(math.prod(first), math.prod(last)) // shared
        if pieces <= MOST_PIECES or shared * self.main.dtype.itemsize >= _PIECE_BYTES:
            return [slabs, blocks]
        steps = math.ceil(math.log(pieces, MOST_PIECES))

        def rung(step: int) -> Grid:
            # Whole multiples of the shorter side, rounded down, so that no block is larger than both ends.
            sides = zip(first, last, strict=True)
            cell = tuple(
                min(a, b) * int(a ** (1 - step / steps) * b ** (step / steps) / min(a, b) + 1e-9) for a, b in sides
            )
            anchors = zip(first, last, slabs.anchor, blocks.anchor, strict=True)
            return Grid(slabs.bounds, cell, tuple(ours if a < b else theirs for a, b, ours, theirs in anchors))

        return [slabs, *map(rung, range(1, steps)), blocks]

    def _values(self, box: Box, io: TaskIO) -> NDArray[Any]:
        (values,) = self.graph.evaluate([(self.node, box.shift(-first for first in self.main.box.start))], io.ctx)
        return values

    def _cutting(self, name: str, grids: list[Grid], step: int, cost: Cost) -> Stage:
        """Each task cuts one block of this step's grid into its pieces of the next."""

        def task(index: int) -> Task:
            box = grids[step][index]
            pieces = list(grids[step + 1].restrict(box))

            def run(io: TaskIO) -> None:
                data = self._gather(grids, step - 1, box, io) if step else self._values(box, io)
                for piece in pieces:
                    io.save(_name(step, piece), {"data": data[piece.within(box)]}, carrying=self.needs(piece))

            return Task(box, run, saves=tuple(_name(step, piece) for piece in pieces), detail=grids[step + 1].cell)

        def reach(stale: Box) -> Box:
            return functools.reduce(_whole_cells, grids[-2:step:-1], stale)

        return Stage(name, grids[step].count, task, cost, reach)

    def _gather(self, grids: list[Grid], step: int, box: Box, io: TaskIO) -> NDArray[Any]:
        data = np.empty(box.shape, self.main.dtype)
        for piece in grids[step].restrict(box):
            data[piece.within(box)] = io.load(_name(step, piece))["data"]
        return data

    def _join(self, grids: list[Grid], box: Box) -> Task:
        def run(io: TaskIO) -> None:
            io.write(self.main, box, self._gather(grids, len(grids) - 2, box, io))

        return Task(box, run, writes=((self.main, box),))

    def _with_reads(self, cost: Cost, blocks: Grid) -> Cost:
        read, requests = self.source.cost(blocks)
        return replace(cost, read=read, requests=cost.requests + requests)

    def _memory(self, overhead: int, shape: Index) -> int:
        before, after = self.source.dtype.itemsize, self.main.dtype.itemsize
        each = before if self.source.dtype == self.main.dtype else 2 * before + after + 3
        mask = self.mask.memory(shape) + math.prod(shape) * max(before, after) if self.mask else 0
        return math.prod(shape) * (each + self.source.cast_bytes) + mask + overhead

    @property
    def _blocks(self) -> Grid:
        return replace(self.main.objects, cell=self.tiling["block"])

    def reading(self) -> Sizing:
        """Slabs of whole source chunks, which are cut into as few pieces as the budget allows."""
        blocks, itemsize = self._blocks, self.main.dtype.itemsize

        def memory(shape: Index) -> int:
            piece = math.prod(map(min, shape, blocks.cell)) * itemsize
            return self._memory(max(self.source.volume.read_overhead, 3 * piece), shape)

        # A slab that reached into the next block would make a rerun read that one's files too.
        lengths = zip(self.source.file_lengths, blocks.cell, self.source.box.shape, strict=True)
        limits = tuple(block if length and block < whole else 0 for length, block, whole in lengths)
        return Sizing(self.source.chunks, blocks, itemsize, memory, limits=limits)


def _name(step: int, piece: Box) -> str:
    return f"step-{step}/{box_key(piece)}"


def _whole_cells(box: Box, grid: Grid) -> Box:
    return grid.restrict(box).cells.scale(grid.cell).shift(grid.anchor)
