"""The base of `segment`, `segment_with` and `watershed`.

The region is labelled as one domain. It is cut into **parts**, each of which one task labels in memory. The result is
written in **blocks**, each of which holds whole stored objects and one or more parts.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.view import View
from arrayflow.expr.mask import Mask, masked
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.grid import SparseGrid, round_up
from arrayflow.ops.blocks import Sizing, grid_stage, halved, keep_or_choose
from arrayflow.ops.labelling.merging import SCRATCH_FORMAT, scratch_name
from arrayflow.runtime.occupancy import Occupancy
from arrayflow.runtime.operation import Operation, Part
from arrayflow.runtime.stage import Cost, Reading, Stage, Task, TaskIO

_MOST_ELEMENTS = 2**30  # in a part, since the kernels count its runs in 32 bits
_LARGE_CHUNK = 2**18  # A smaller chunk is never split: merging its parts would take more memory than it saves.

Paint = Callable[[Index, Box, TaskIO], NDArray[Any]]
"""Takes a part's position in the grid and a box relative to the part's corner, and returns the labels in that box."""


@dataclass(eq=False, kw_only=True)
class BlockwiseLabelling(Operation):
    """An operation that labels each part alone, reconciles the parts through scratch, and then writes blocks."""

    # The bits of an element's flat index. The remaining bits leave room for a direction beside it.
    INDEX_BITS: ClassVar[int] = 56

    inputs: tuple[View, ...]
    joined: tuple[bool, ...]
    mask: Mask | None
    halo: Index
    dropped: Index = ()  # the axes of the first input that the target lacks
    uncut: Index = ()  # the axes along which the region is not cut into parts
    busy: tuple[Box, ...] = ()  # If set, the blocks that may hold an object, or have held one. No other has tasks.

    @abstractmethod
    def _part_memory(self, part: Index) -> int:
        """The peak memory, in bytes, of labelling one part of this shape, for the worst data."""

    def _merge_memory(self, part: Index) -> int:
        return 0

    def tile(self, given: Index | None) -> None:
        """Choose the shapes of blocks and parts. A block that is too large to label at once gets several parts."""
        sizing, chunk = self._sizing(), self._widened(self.main.chunks).cell
        least = self._sizing(chunk).peak(round_up(given or sizing.unit.cell, sizing.unit.cell))
        if least > self.budget and math.prod(chunk) >= _LARGE_CHUNK:
            chunk = tuple(n if axis in self.uncut else halved(n) for axis, n in enumerate(chunk))
        if given is None and sizing.peak(sizing.unit.cell) <= self.budget:
            block = part = keep_or_choose(self, sizing, None)
        else:
            block = part = self._sizing(chunk).choose(self.budget, given or sizing.unit.cell)
        chunk = tuple(block[axis] if axis in self.uncut else n for axis, n in enumerate(chunk))
        while part != chunk and (
            math.prod(sizing.cut(part)) > _MOST_ELEMENTS or self._sizing(part).peak(block) > self.budget
        ):
            axis = max(range(len(part)), key=lambda a: part[a] // chunk[a])
            chunks = part[axis] // chunk[axis]
            fewer = next(n for n in range(chunks // 2, 0, -1) if chunks % n == 0)
            part = (*part[:axis], fewer * chunk[axis], *part[axis + 1 :])
        self.tiling = {"block": block, "part": part}

    def needs(self, region: Box) -> list[Part]:
        """The whole domain, whatever `region` is, since any id may depend on any element."""
        return self._reads(self.region)

    @cached_property
    def parts(self) -> Grid:
        return self._thin(Grid(self.region, self.tiling["part"], self._sizing().grid(self.tiling["block"]).corner))

    def _thin(self, grid: Grid) -> Grid:
        return SparseGrid.around(grid, self.busy) if self.busy else grid

    def _thinned(self, occupancy: Occupancy, is_background: Callable[[Box], bool]) -> Self | None:
        def is_idle(box: Box) -> bool:
            is_blank = occupancy.is_masked(self.mask, box) or (is_background(box) and not self.main.fill_value)
            return is_blank and occupancy.is_unwritten(self.main, box)

        busy = occupancy.busy_blocks(self._sizing().grid(self.tiling["block"]), is_idle)
        return self.without_caches(busy=busy) if busy else None

    def _around(self, box: Box) -> Box:
        return box.grow(self.halo).intersect(self.region)

    def _under(self, box: Box) -> Box:
        """The box of the first input that lies under a box of the target. It has the whole of each dropped axis."""
        under = self.inputs[0].box
        for axis, start, stop in zip(self._kept, box.start, box.stop, strict=True):
            under = under.with_axis(axis, start, stop)
        return under

    @property
    def _kept(self) -> list[int]:
        return [axis for axis in range(self.inputs[0].box.ndim) if axis not in self.dropped]

    def _reads(self, box: Box) -> list[Part]:
        around = self._around(box)
        others = [(view, around) for view in self.inputs[1:]]
        return [(self.inputs[0], self._under(around)), *others, *([self.mask.needs(around)] if self.mask else [])]

    def _over_parts(
        self, name: str, work: Callable[[Index, TaskIO], None], kinds: Sequence[str], reads: bool, scratch: int
    ) -> Stage:
        """A stage that calls `work` for each part, which saves one scratch object of each of the `kinds`."""
        parts = self.parts

        def task(index: int) -> Task:
            box, saves = parts[index], tuple(scratch_name(kind, 0, parts[index]) for kind in kinds)
            return Task(box, partial(work, parts.position(index)), saves=saves, detail=self._detail(box))

        cost = Cost(parts.cell, self._peak, scratch=scratch, requests=len(kinds) * parts.count)
        if not reads:
            return Stage(name, parts.count, task, cost)
        return Stage(name, parts.count, task, self._reading(parts, cost), readings=partial(self._readings, parts))

    def _readings(self, parts: Grid) -> tuple[Reading, ...]:
        first, whole = self.inputs[0], self._under(self.region)

        def spread(values: Index, others: Index) -> Index:
            own = dict(zip(self._kept, values, strict=True))
            return tuple(own.get(axis, other) for axis, other in enumerate(others))

        grid = Grid(whole, spread(parts.cell, whole.shape), spread(parts.anchor, whole.start))
        halo = spread(self.halo, (0,) * whole.ndim)
        others = (Reading(view, parts, self.halo, lambda task: self._around(task.box)) for view in self.inputs[1:])
        return Reading(first, grid, halo, lambda task: self._under(self._around(task.box))), *others

    def _writing(self, region: Box, paint: Paint, reads: bool = False) -> Stage:
        parts, blocks = self.parts, self._thin(self._sizing().grid(self.tiling["block"]))
        requests = self.main.objects.restrict(region).count + 3 * parts.restrict(region).count
        cost = Cost(blocks.cell, self._peak, written=region.size * self.main.dtype.itemsize, requests=requests)
        cost = self._reading(parts.restrict(region), cost) if reads else cost
        return replace(grid_stage("write", blocks, region, partial(self._write, paint), cost), is_light=True)

    def _write(self, paint: Paint, box: Box) -> Task:
        parts = self.parts
        wholes = {parts.box(position): position for position in parts.restrict(box).positions()}

        def values(part: Box, io: TaskIO) -> NDArray[Any]:
            wanted, fill = part.intersect(box), self.main.volume.spec.fill_value
            painted = paint(wholes[part], wanted.shift(-start for start in part.start), io)
            if not (self.mask and fill):
                return painted
            keep = self.mask.keep(wanted, io.ctx)
            return masked(painted, np.zeros((), bool) if keep is None else keep, fill)

        def run(io: TaskIO) -> None:
            if len(wholes) == 1:
                return io.write(self.main, box, values(next(iter(wholes)), io))
            out = np.empty(box.shape, self.main.dtype)
            for part in wholes:
                out[part.intersect(box).within(box)] = values(part, io)
            return io.write(self.main, box, out)

        return Task(box, run, writes=((self.main, box),), detail=list(map(self._detail, wholes)))

    def _reading(self, grid: Grid, cost: Cost) -> Cost:
        source, chunks = self.inputs[0], self._source_chunks
        grid = Grid(grid.bounds, grid.cell, grid.anchor)  # Estimates sample any cells, so they need them all.
        if not self.dropped:
            read, requests = source.cost(grid, self.halo)
            return replace(cost, read=read, requests=cost.requests + requests)
        read, requests = source.cost(source.chunks.restrict(self._under(self.region)))
        times = chunks.touched_by(grid, self.halo) / max(chunks.count, 1)
        return replace(cost, read=round(read * times), requests=cost.requests + round(requests * times))

    def _detail(self, part: Box) -> object:
        """What a part's receipt depends on, besides its reads.

        It leaves out the domain's length along the first axis. Growth along that axis keeps all flat indices, so only
        the last parts have to be labelled again.
        """
        beyond = min(self.region.stop[0] - part.stop[0], self.halo[0] + 1)
        whole = self.inputs[0].box.take(self.dropped)
        return SCRATCH_FORMAT, part, self.region.start, self.region.shape[1:], self.tiling, beyond, whole

    @property
    def _peak(self) -> int:
        return self._sizing(self.tiling["part"]).peak(self.tiling["block"])

    @property
    def _source_chunks(self) -> Grid:
        chunks, kept = self.inputs[0].chunks, self._kept
        return Grid(self.region, tuple(chunks.cell[a] for a in kept), tuple(chunks.anchor[a] for a in kept))

    def _widened(self, grid: Grid) -> Grid:
        whole = round_up(tuple(map(int.__sub__, self.region.stop, grid.anchor)), grid.cell)
        return replace(grid, cell=tuple(whole[a] if a in self.uncut else n for a, n in enumerate(grid.cell)))

    def _sizing(self, part: Index | None = None) -> Sizing:
        """The memory model for blocks that are labelled in parts of the shape `part`, or whole if that is None."""
        return Sizing(
            self._widened(self.main.objects.restrict(self.region)),
            self._source_chunks,
            max(self.inputs[0].dtype.itemsize, self.main.dtype.itemsize),
            lambda shape: self._memory(shape, tuple(map(min, shape, part or shape))),
            self.halo,
            self.inputs[0].has_chunk_versions,
        )

    def _memory(self, block: Index, part: Index) -> int:
        around = tuple(map(min, Box.of(part).grow(self.halo).shape, self.region.shape))
        counts = [self._under(Box.of(around)).size, *[math.prod(around)] * (len(self.inputs) - 1)]
        held = sum(n * (view.dtype.itemsize + view.cast_bytes) for n, view in zip(counts, self.inputs, strict=True))
        working = held + self._part_memory(part) + (self.mask.memory(around) if self.mask else 0)
        working += max(view.volume.read_overhead for view in self.inputs)
        painting = math.prod(block) * self.main.dtype.itemsize + max(working, self.targets[0].volume.write_overhead)
        return max(painting, self._merge_memory(part))
