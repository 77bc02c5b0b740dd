"""Chooses block shapes from geometry and budget alone, so that every engine and run has the same tasks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from arrayflow.errors import PlanError
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.grid import round_up
from arrayflow.geometry.sizes import format_bytes
from arrayflow.runtime.claims import stored_tiling
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.stage import Cost, Stage, Task
from arrayflow.runtime.staging import MOST_REREADS, SLAB_COPIES

BLOCK_BYTES = 32 * 2**20
FEWEST_TASKS = 64
MOST_CHUNKS = 4096
_SHORT_SIDE = 64
_RECORD_BYTES = 400  # what a task keeps for each object, for its receipt
_FEW_RECORDS = 1024  # These take less than the thread that runs the task, which no budget counts either.


@dataclass(frozen=True, slots=True)
class Sizing:
    unit: Grid  # the smallest blocks there can be
    source: Grid  # the chunks that blocks read, in the same coordinates
    itemsize: int
    memory: Callable[[Index], int]  # the peak of a task whose block, cut to the array, has this shape
    halo: Index | None = None
    versioned: bool = False  # whether each source chunk has a version of its own for the receipt
    limits: Index = ()
    """Where not 0, a block grows for its size's sake only to lengths that divide these. So it spans no more files."""

    def grid(self, block: Index) -> Grid:
        return replace(self.unit, cell=block)

    def cut(self, block: Index) -> Index:
        return tuple(map(min, block, self.unit.bounds.shape))

    def peak(self, block: Index) -> int:
        shape = Box.of(self.cut(block))
        read = max(shape.coarsen(self.source.cell).size - _FEW_RECORDS, 0) if self.versioned else 0
        return self.memory(shape.shape) + _RECORD_BYTES * (shape.coarsen(self.unit.cell).size + read)

    def rereads(self, block: Index) -> float:
        """How often the average source chunk is read, halos aside."""
        return self.source.touched_by(self.grid(block)) / max(self.source.count, 1)

    def choose(self, budget: int, given: Index | None = None) -> Index:
        block = self.unit.cell if given is None else round_up(given, self.unit.cell)
        if self.peak(block) > budget:
            smaller = "smaller chunks or shards" if block == self.unit.cell else "a smaller block="
            # With less than this, each block would read a large source chunk for a small part of it.
            chunk = math.prod(self.cut(self.source.cell)) * self.itemsize
            advised = self.peak(block) + SLAB_COPIES * chunk * (self.rereads(block) > MOST_REREADS)
            raise PlanError(
                f"a task needs {format_bytes(self.peak(block))} for a block of {block}, but its budget is "
                f"{format_bytes(budget)}; pass memory='{format_bytes(advised)}' or more, or use {smaller}"
            )
        if given is not None:
            return block

        def cost(shape: Index) -> tuple[int, int]:
            return self.source.touched_by(self.grid(shape), self.halo), max(shape, default=0)

        # First cover whole source chunks, whatever the size. Then grow to a size that is worth a task.
        while self.rereads(block) > 1.5:
            better = [shape for shape in self._larger(block, budget) if self.rereads(shape) < self.rereads(block)]
            if not better:
                break
            block = min(better, key=self.rereads)
        # Halos make small blocks costly, so there fewer tasks will do.
        fewest, most = (FEWEST_TASKS // 8, 2 * BLOCK_BYTES) if any(self.halo or ()) else (FEWEST_TASKS, BLOCK_BYTES)
        while larger := [
            shape
            for shape in self._larger(block, budget, self.limits)
            if math.prod(self.cut(shape)) * self.itemsize <= most and self.grid(shape).count >= fewest
        ]:
            block = min(larger, key=cost)
        return block

    def _larger(self, block: Index, budget: int, limits: Index = ()) -> list[Index]:
        """The blocks within the budget that are twice as long on one axis, the last axis first."""
        found = []
        for axis in reversed(range(len(block))):
            unit, size = self.unit.cell[axis], block[axis]
            whole = -(-(self.unit.bounds.stop[axis] - self.unit.anchor[axis]) // unit) * unit
            longer, limit = min(2 * size, whole), limits[axis] if limits else 0
            if limit:
                longer = next((n for n in range(2 * size, min(limit, 64 * size) + 1, size) if limit % n == 0), size)
            shape = (*block[:axis], longer, *block[axis + 1 :])
            few = math.prod(shape) <= MOST_CHUNKS * math.prod(self.unit.cell)
            if size < min(longer, whole) and few and self.peak(shape) <= budget:
                found.append(shape)
        return found


def keep_or_choose(operation: Operation, sizing: Sizing, given: Index | None, name: str = "block") -> Index:
    """Set one of the operation's block shapes: the one that its target already has, while that fits the budget."""
    if operation.scatters and name != "read":
        given = sizing.unit.cell  # A larger block would span several shards.
    kept = (stored_tiling(operation) or {}).get(name) if given is None else None
    usable = kept and round_up(kept, sizing.unit.cell) == kept and sizing.peak(kept) <= operation.budget
    block = operation.tiling[name] = kept if kept and usable else sizing.choose(operation.budget, given)
    return block


def grid_stage(name: str, blocks: Grid, region: Box, task: Callable[[Box], Task], cost: Cost) -> Stage:
    """The stage with one task for each block that `region` touches."""
    cut = blocks.restrict(region)

    def task_at(index: int) -> Task:
        position = cut.position(index)
        box, whole = cut.box(position), blocks.box(position)
        return task(box) if box == whole else replace(task(box), whole=partial(task, whole))

    return Stage(name, cut.count, task_at, cost, blocks=cut)


def halved(size: int) -> int:
    """The side of a part of a chunk that is too large for the budget."""
    return halved(size // 2) if size > _SHORT_SIDE and size % 2 == 0 else size
