"""Convert, rechunk, reshard and crop."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.casting import cast
from arrayflow.array.view import View
from arrayflow.geometry import Box, Grid, Index
from arrayflow.plan.blocks import Sizing, grid_stage, keep_or_choose
from arrayflow.plan.mask import Mask, masked
from arrayflow.plan.request import Destination, Options, Request, Source
from arrayflow.runtime.operation import Cost, Operation, Part, Stage, Task, TaskIO
from arrayflow.runtime.plan import Plan
from arrayflow.runtime.receipts import box_key

# Going through scratch reads the data twice and writes it once more.
_MOST_REREADS = 3


def copy(source: Source, target: Destination, **options: Unpack[Options]) -> Plan:
    """Copy `source` to `target`, with its attributes, in the format, chunks and shards that `options` give.

    Where no block within the budget suits both grids, the data goes through scratch in two stages.
    """
    with Request(copy, options, target, source) as request:
        view = request.source(source)
        out = request.target(target, view.spec, carry=view)
        request.per(view.frame.dims)
        mask = request.mask(out.view.box, view.frame)
        operation = Copy(
            **request.common(),
            sources=(view, mask.view) if mask else (view,),
            targets=(out,),
            region=request.region(out, view.frame.dims),
            parameters=(request.rounding, mask and mask.parameters),
            mask=mask,
            rounding=request.rounding,
        )
        request.check(operation.sources, [out])
        operation.tile(request.block(out.view, view.frame.dims))
        return request.plan(operation)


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

        slabs = self._reading().grid(self.tiling["read"]).restrict(region)
        pieces = blocks.restrict(region).touched_by(slabs)
        first = Cost(slabs.cell, self._reading().peak(slabs.cell), requests=pieces, scratch=size)
        return [
            Stage("split", slabs.count, lambda i: self._split(slabs[i], blocks), self._with_reads(first, slabs)),
            grid_stage(
                "join", blocks, region, partial(self._join, slabs), replace(cost, read=size, requests=objects + pieces)
            ),
        ]

    def _values(self, box: Box, io: TaskIO) -> NDArray[Any]:
        spec = self.main.volume.spec
        keep = self.mask.keep(box, io.trace) if self.mask else np.ones((), bool)
        if keep is None:
            return spec.filled(box.shape)
        # Masked elements are zeroed first, since they need not fit the target's dtype.
        data = masked(self.source.read(box, io.trace), keep, np.zeros((), self.source.dtype))
        return masked(cast(data, spec.dtype, self.main.volume.url, rounding=self.rounding), keep, spec.fill_value)

    def _copy(self, box: Box) -> Task:
        return Task(box, lambda io: io.write(self.main, box, self._values(box, io)), writes=((self.main, box),))

    def _split(self, slab: Box, blocks: Grid) -> Task:
        pieces = list(blocks.restrict(slab))

        def run(io: TaskIO) -> None:
            data = self._values(slab, io)
            for piece in pieces:
                io.save(box_key(piece), {"data": data[piece.within(slab)]}, carrying=self.needs(piece))

        return Task(slab, run, saves=tuple(map(box_key, pieces)), detail=blocks.cell)

    def _join(self, slabs: Grid, box: Box) -> Task:
        def run(io: TaskIO) -> None:
            data = np.empty(box.shape, self.main.dtype)
            for piece in slabs.restrict(box):
                data[piece.within(box)] = io.load(box_key(piece))["data"]
            io.write(self.main, box, data)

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
        return Sizing(self.main.objects, self.source.chunks, self.main.dtype.itemsize, partial(self._memory, overhead))

    def _reading(self) -> Sizing:
        """Slabs of whole source chunks, which are cut into as few pieces as the budget allows."""
        blocks, itemsize = self._writing().grid(self.tiling["block"]), self.main.dtype.itemsize

        def memory(shape: Index) -> int:
            piece = math.prod(map(min, shape, blocks.cell)) * itemsize
            return self._memory(max(self.source.volume.read_overhead, 3 * piece), shape)

        return Sizing(self.source.chunks, blocks, itemsize, memory)
