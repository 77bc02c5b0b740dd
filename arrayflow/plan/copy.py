"""Convert, rechunk, reshard and crop."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.casting import cast
from arrayflow.array.inheriting import Inheritance
from arrayflow.array.view import View
from arrayflow.datasets.dataset import Dataset
from arrayflow.geometry import Box, Grid, Index
from arrayflow.identity.encoding import Named
from arrayflow.plan.blocks import Sizing, grid_stage, keep_or_choose
from arrayflow.plan.following import following
from arrayflow.plan.mask import Mask, masked
from arrayflow.plan.request import Destination, Labelled, Options, Request
from arrayflow.plan.sparse import shares_fill
from arrayflow.runtime.operation import Cost, Operation, Part, Stage, Task, TaskIO
from arrayflow.runtime.plan import Plan
from arrayflow.runtime.receipts import box_key

# Going through scratch reads the data twice and writes it once more.
_MOST_REREADS = 3
# A task that would cut its block into more pieces than this, of under this size, gets a stage between.
MOST_PIECES, _PIECE_BYTES = 256, 2**20


@following
def copy(
    source: Labelled, target: Destination, *, variables: str | Sequence[str] | None = None, **options: Unpack[Options]
) -> Plan:
    """Copy an array or a dataset, with its attributes, in the format, chunks and shards that `options` give.

    Where no block within the budget suits both grids, the data goes through scratch, in two stages or more.

    Args:
        variables: those of a dataset to copy, with their coordinates. By default, all.
    """
    with Request(copy, options, target, source) as request:
        view = request.either(source, target, variables=variables)
        if isinstance(view, Dataset):
            from arrayflow.plan.datasets.writing import copy_dataset

            return copy_dataset(request, view, target)
        return request.plan(copying(request, view, target))


def copying(request: Request, view: View, target: Destination, **parameters: object) -> Operation:
    out = request.target(target, view.spec, Inheritance(view))
    request.per(view.frame.dims)
    mask = request.mask(out.view.box, view.frame)
    operation = Copy(
        **request.common(),
        sources=(view, mask.view) if mask else (view,),
        targets=(out,),
        region=request.region(out, view.frame.dims),
        parameters=Named(dtype=request.rounding, mask=mask and mask.parameters, **parameters),
        mask=mask,
        rounding=request.rounding,
    )
    request.check(operation.sources, [out])
    operation.tile(request.block(out.view, view.frame.dims))
    return operation


@dataclass(eq=False, kw_only=True)
class Copy(Operation):
    mask: Mask | None
    rounding: bool

    @property
    def source(self) -> View:
        return self.sources[0]

    def tile(self, given: Index | None) -> None:
        block = keep_or_choose(self, self._writing(), given)
        plain = self.main.dtype.kind not in "OTV"
        if given is None and plain and self._writing().rereads(block) > _MOST_REREADS:
            reading = self._reading()
            if reading.peak(reading.unit.cell) <= self.budget:
                keep_or_choose(self, reading, None, "read")
                self.scratch_use = "temporary"

    def needs(self, region: Box) -> list[Part]:
        return [(self.source, region), *([self.mask.needs(region)] if self.mask else [])]

    def stages(self, region: Box) -> list[Stage]:
        writing, size = self._writing(), region.size * self.main.dtype.itemsize
        blocks = writing.grid(self.tiling["block"])
        objects = self.main.objects.restrict(region).count
        cost = Cost(blocks.cell, writing.peak(blocks.cell), written=size, requests=objects)
        if not self.scratch_use:
            return [grid_stage("copy", blocks, region, self._copy, self._with_reads(cost, blocks.restrict(region)))]

        grids = self._ladder(self._reading().grid(self.tiling["read"]).restrict(region), blocks.restrict(region))
        slabs, pieces = grids[0], [after.touched_by(before) for before, after in itertools.pairwise(grids)]
        first = self._with_reads(
            Cost(slabs.cell, self._reading().peak(slabs.cell), requests=pieces[0], scratch=size), slabs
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
        spec = self.main.volume.spec
        keep = self.mask.keep(box, io.trace) if self.mask else np.ones((), bool)
        if keep is None or (shares_fill(self.source, self.main) and self.source.is_absent(box, io.trace)):
            return spec.all_fill(box.shape)
        # Masked elements are zeroed first, since they need not fit the target's dtype.
        data = masked(self.source.read_in_any_order(box, io.trace), keep, np.zeros((), self.source.dtype))
        return masked(cast(data, spec.dtype, self.main.volume.url, rounding=self.rounding), keep, spec.fill_value)

    def _copy(self, box: Box) -> Task:
        def run(io: TaskIO) -> None:
            # Encoded chunks are passed on, if there is room to hold them beside their values.
            has_room = io.trace.spare >= 2 * box.size * self.source.dtype.itemsize
            io.trace.relay = self.source.relay_to(self.main) if has_room and not self.mask else None
            io.write(self.main, box, self._values(box, io))

        return Task(box, run, writes=((self.main, box),))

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
        chunks, spec = self.source.chunks.touched_by(blocks), self.source.volume.spec
        return replace(cost, read=chunks * spec.chunk_bytes, requests=cost.requests + self.source.requests(blocks))

    def _memory(self, overhead: int, shape: Index) -> int:
        before, after = self.source.dtype.itemsize, self.main.dtype.itemsize
        each = before if self.source.dtype == self.main.dtype else 2 * before + after + 3
        mask = self.mask.memory(shape) + math.prod(shape) * max(before, after) if self.mask else 0
        return math.prod(shape) * (each + self.source.cast_bytes) + mask + overhead

    def _writing(self) -> Sizing:
        overhead = max(self.source.volume.read_overhead, self.targets[0].volume.write_overhead)
        memory, versioned = partial(self._memory, overhead), self.source.has_chunk_versions
        return Sizing(
            self.main.objects,
            self.source.chunks,
            self.main.dtype.itemsize,
            memory,
            None,
            versioned,
            self.source.file_lengths,
        )

    def _reading(self) -> Sizing:
        """Slabs of whole source chunks, which are cut into as few pieces as the budget allows."""
        blocks, itemsize = self._writing().grid(self.tiling["block"]), self.main.dtype.itemsize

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
