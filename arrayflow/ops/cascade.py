"""One stage of downsampling: read an array once, and write a copy of it and several coarser levels.

A task streams its block in tiles, and keeps only the first reduced level in memory. Each level's blocks start on
its own stored objects, so where an origin is not a multiple of the factors, a task reads a little past its block.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import typing
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.attributes import writable
from arrayflow.array.casting import cast
from arrayflow.array.downsampling import Downsampler, survives_downsampling
from arrayflow.array.view import View
from arrayflow.expr.mask import Mask, masked
from arrayflow.geometry import Box, Grid, Index
from arrayflow.ops.blocks import Sizing
from arrayflow.runtime.occupancy import Occupancy
from arrayflow.runtime.stage import Cost, Idleness, Reading, Stage, Task, TaskIO

_TILE_BYTES = 4 * 2**20


@dataclass(frozen=True, slots=True)
class Cascade:
    source: View
    copy: View | None
    levels: tuple[View, ...]
    factors: tuple[Index, ...]  # from each level's predecessor to it
    downsampler: Downsampler
    source_mask: Mask | None = None  # Masked elements become fill before they are downsampled.
    result_mask: Mask | None = None  # Masked results become fill. It is only for a single level.
    casts_first: bool = False  # whether the source gets the levels' dtype before it is reduced, as a copy does

    @property
    def outputs(self) -> list[tuple[View, Index]]:
        """Each array that is written, and how much coarser than the source it is."""
        scales = itertools.accumulate(self.factors, _times, initial=(1,) * self.source.box.ndim)
        return [(view, scale) for view, scale in zip((self.copy, *self.levels), scales, strict=True) if view]

    def sizing(self) -> Sizing:
        """Blocks are measured in the source, and hold whole stored objects of every output."""
        cells = [_times(view.objects.cell, scale) for view, scale in self.outputs]
        view, scale = self.outputs[0]
        unit = Grid(self.source.box, tuple(map(math.lcm, *cells)), _times(view.objects.anchor, scale))
        return Sizing(
            unit,
            self.source.chunks,
            self.source.dtype.itemsize,
            lambda shape: self._memory(shape, self._least_tile()),
            versioned=self.source.has_chunk_versions,
            limits=self.source.file_lengths,
        )

    def stage(self, name: str, block: Index, regions: list[Box], budget: int) -> Stage:
        """`regions` is what to write of each output."""
        whole = [replace(view.objects, cell=_over(block, scale)) for view, scale in self.outputs]
        grids = [grid.restrict(region) for grid, region in zip(whole, regions, strict=True)]
        positions = Grid.over(functools.reduce(Box.hull, (grid.cells for grid in grids)), (1,) * len(block))
        sizing = self.sizing()
        tile = self._tile(sizing.cut(block), sizing.unit.anchor, budget - sizing.peak(block))

        def task(index: int) -> Task:
            position = positions[index].start
            owned, uncut = ([grid.box(position) for grid in each] for each in (grids, whole))
            found = self._task(owned, tile)
            return found if owned == uncut else replace(found, whole=lambda: self._task(uncut, tile))

        reads = replace(sizing.unit, cell=tile).restrict(self.reads(regions))
        read, requests = self.source.cost(reads)
        cost = Cost(
            whole[0].cell,
            sizing.peak(block) + self._memory(block, tile) - self._memory(block, self._least_tile()),
            read=read,
            written=sum(
                grid.bounds.size * view.dtype.itemsize for grid, (view, _) in zip(grids, self.outputs, strict=True)
            ),
            requests=requests
            + sum(view.objects.restrict(region).count for (view, _), region in zip(self.outputs, regions, strict=True)),
        )

        def is_idle(cells: Box, occupancy: Occupancy) -> bool:
            owned = [cells.scale(grid.cell).shift(grid.anchor).intersect(grid.bounds) for grid in grids]
            is_blank = self._is_all_fill(owned, occupancy.is_masked, occupancy.is_absent)
            return is_blank and all(map(occupancy.is_unwritten, (view for view, _ in self.outputs), owned))

        return Stage(
            name,
            positions.count,
            task,
            cost,
            blocks=grids[0] if len(grids) == 1 else None,
            idleness=Idleness(positions.bounds, is_idle),
            readings=lambda: [
                Reading(self.source, reads, (0,) * len(block), lambda task: typing.cast(Box, task.detail))
            ],
        )

    def reads(self, owned: list[Box]) -> Box:
        """The box of the source that these boxes of the outputs are made from."""
        under = [
            box.scale(scale).intersect(self.source.box) for box, (_, scale) in zip(owned, self.outputs, strict=True)
        ]
        return functools.reduce(Box.hull, under)

    def _task(self, owned: list[Box], tile: Index) -> Task:
        writes = tuple((view, box) for (view, _), box in zip(self.outputs, owned, strict=True))
        reads = self.reads(owned)
        return Task(
            owned[0] if len(owned) == 1 else reads, functools.partial(self._run, owned, tile), writes, detail=reads
        )

    def _run(self, owned: list[Box], tile: Index, io: TaskIO) -> None:
        def is_masked(mask: Mask | None, box: Box) -> bool:
            return mask is not None and mask.is_empty(box, io.ctx, math.prod(tile))

        if self._is_all_fill(owned, is_masked, lambda view, box: view.is_absent(box, io.ctx)):
            for (view, _), box in zip(self.outputs, owned, strict=True):
                io.write(view, box, view.volume.spec.all_fill(box.shape))
            return
        reduced = owned[1:] if self.copy else owned
        # What each level must hold: its own box, and whatever the next level is made from.
        needed = list(reduced)
        for n in reversed(range(len(needed) - 1)):
            needed[n] = needed[n].hull(needed[n + 1].scale(self.factors[n + 1]).intersect(self.levels[n].box))
        data = self._stream(owned[0] if self.copy else None, needed[0] if needed else None, tile, io)
        for n, (view, box) in enumerate(zip(self.levels, reduced, strict=True)):
            if n:
                data = self._reduce(data, needed[n - 1], n, needed[n])
            if box.size:
                io.write(view, box, data[box.within(needed[n])])

    def _is_all_fill(
        self, owned: list[Box], is_masked: Callable[[Mask | None, Box], bool], is_absent: Callable[[View, Box], bool]
    ) -> bool:
        reads, views = self.reads(owned), [view for view, _ in self.outputs]
        if is_masked(self.result_mask, owned[0]):
            return True
        if not all(_keeps_fill(views[0], view) for view in views):
            return False
        if is_masked(self.source_mask, reads):
            return True
        return _keeps_fill(self.source, views[0]) and is_absent(self.source, reads)

    def _stream(self, copied: Box | None, first: Box | None, tile: Index, io: TaskIO) -> NDArray[Any]:
        """Write `copied` to the copy, and return the box `first` of the first level."""
        nothing = Box(self.source.box.start, self.source.box.start)
        anchor = self.sizing().unit.anchor
        fine = Grid(copied or nothing, tile, anchor)
        factors = self.factors[0] if self.factors else (1,) * len(tile)
        coarse = Grid(first or nothing, _over(tile, factors), _over(anchor, factors))
        out = (self.levels[0] if self.levels else self.source).empty(coarse.bounds)
        for position in Grid(fine.cells.hull(coarse.cells), (1,) * len(tile), (0,) * len(tile)).positions():
            part, result = fine.box(position), coarse.box(position)
            box = (
                (part if self.copy else nothing).hull(result.scale(factors).intersect(self.source.box))
                if tile
                else part
            )
            keep = self.result_mask.keep(result, io.ctx) if self.result_mask else None
            if self.result_mask and keep is None:
                out[result.within(coarse.bounds)] = self.levels[0].volume.spec.fill_value
                continue
            io.ctx.relay = self.source.relay_to(self.copy) if self.copy and not self.source_mask else None
            data = self._read(box, io)
            if self.copy and part.size:
                io.write(self.copy, part, data[part.within(box)])
            io.ctx.relay = None
            if self.levels and result.size:
                values = self._reduce(data, box, 0, result)
                fill = self.levels[0].volume.spec.fill_value
                out[result.within(coarse.bounds)] = values if keep is None else masked(values, keep, fill)
        return out

    def _read(self, box: Box, io: TaskIO) -> NDArray[Any]:
        spec = (self.copy or self.levels[0]).volume.spec
        keep = self.source_mask.keep(box, io.ctx) if self.source_mask else np.ones((), bool)
        if keep is None:
            return spec.filled(box.shape)
        data = self.source.read_in_any_order(box, io.ctx)
        if self.copy or self.casts_first or np.can_cast(data.dtype, spec.dtype) or spec.dtype.kind in "fc":
            # A wider target gets the mean that it can hold, not one rounded to the source's type.
            data = self._cast(data, self.copy or self.levels[0])
        return masked(data, keep, spec.fill_value)

    def _reduce(self, data: NDArray[Any], held: Box, level: int, wanted: Box) -> NDArray[Any]:
        if not wanted.size:
            return np.empty(wanted.shape, self.levels[level].dtype)
        under = wanted.scale(self.factors[level]).intersect(held)
        return self._cast(
            self.downsampler(data[under.within(held)], self.factors[level], under.start), self.levels[level]
        )

    def _cast(self, data: NDArray[Any], view: View) -> NDArray[Any]:
        return cast(data, view.dtype, view.volume.url, rounding=self.downsampler.rounding)

    def _least_tile(self) -> Index:
        window = self.factors[0] if self.factors else (1,) * self.source.box.ndim
        return tuple(map(math.lcm, window, self.copy.objects.cell)) if self.copy else window

    def _tile(self, block: Index, anchor: Index, spare: int) -> Index:
        """The shape to read at a time: small enough for the processor's cache, unless that reads a chunk twice."""
        least, chunks = self._least_tile(), self.source.chunks
        tile = [
            min(
                math.lcm(unit, chunk) if (start - first) % chunk == 0 == start % window else 2**62,
                -(-n // unit) * unit or unit,
            )
            for unit, chunk, start, first, n, window in zip(
                least,
                chunks.cell,
                anchor,
                chunks.anchor,
                block,
                self.factors[0] if self.factors else (1,) * len(block),
                strict=True,
            )
        ]
        for axis in reversed(range(len(tile))):
            while (
                block[axis] % (2 * tile[axis]) == 0 < block[axis]
                and 2 * math.prod(tile) * self.source.dtype.itemsize <= _TILE_BYTES
            ):
                tile[axis] *= 2
        while self._memory(block, tuple(tile)) - self._memory(block, least) > spare and tuple(tile) != least:
            axis = max(range(len(tile)), key=lambda a: tile[a] // least[a])
            tile[axis] = tile[axis] // least[axis] // 2 * least[axis]
        return tuple(tile)

    def _memory(self, block: Index, tile: Index) -> int:
        outputs = self.outputs
        itemsize = max(self.source.dtype.itemsize, outputs[0][0].dtype.itemsize)
        levels = sum(math.prod(Box.of(block).coarsen(scale).shape) for view, scale in outputs if view is not self.copy)
        tile = tuple(map(min, tile, self.source.box.shape))
        mask = self.source_mask or self.result_mask
        streamed = math.prod(tile) * (3 * itemsize + self.source.cast_bytes) + (mask.memory(tile) if mask else 0)
        overhead = max(self.source.volume.read_overhead, writable(outputs[0][0].volume).write_overhead)
        return 2 * levels * itemsize + streamed + overhead


def _keeps_fill(source: View, target: View) -> bool:
    """Whether the source's fill value, cast and downsampled, is surely the target's."""
    ours, theirs = np.asarray(source.fill_value), np.asarray(target.fill_value)
    if not (survives_downsampling(ours) and survives_downsampling(theirs)):
        return False
    return not (ours or theirs) or (ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes())


def _times(a: Index, b: Index) -> Index:
    return tuple(map(operator.mul, a, b))


def _over(a: Index, b: Index) -> Index:
    return tuple(map(operator.floordiv, a, b))
