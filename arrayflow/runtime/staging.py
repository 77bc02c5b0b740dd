"""The one rule on repeated reads: a stage that would read a source over three times gets it through scratch.

An earlier stage reads the source once, in slabs of whole chunks. It stores each slab as one scratch object, cut into
cells where the later tasks' boxes and halos end, so that those fetch only what they need. The object carries the
versions of the source's chunks, so receipts are those of a direct read. It is only a cache: a task that does not find
it reads the source, and it is removed when the run ends.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from arrayflow.expr.functions import functions_of
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.sizes import format_bytes
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.stage import Cost, Reading, Stage, Task, TaskIO

MOST_REREADS = 3
"""Going through scratch reads the data twice and writes it once more."""

FEWEST_BYTES = 2**26  # Repeated reads that come to less are not worth another stage, or a warning.
FOLDER = "staged"
SLAB_COPIES = 3  # that a task holds: the values, their compressed cells, and the object
_WORTH_A_WARNING = 8
_SLAB_BYTES, _CELL_BYTES, _MOST_CELLS = 2**25, 2**21, 4096


@dataclass(frozen=True)
class Staging:
    reading: Reading
    reader: str  # the name of the stage that it is for
    name: str
    slabs: Grid

    @cached_property
    def stage(self) -> Stage:
        view, slabs = self.reading.view, self.slabs
        read, requests = view.cost(slabs)
        size = slabs.bounds.size * view.dtype.itemsize
        cost = Cost(slabs.cell, _memory(self.reading, slabs.cell), read, 0, requests + slabs.count, size)
        return Stage(
            self.name, slabs.count, lambda index: self._task(slabs[index]), cost, is_light=not functions_of(view)
        )

    def key(self, slab: Box) -> str:
        return f"{FOLDER}/{self.name}/{_named(slab)}"

    def cells(self, slab: Box, box: Box) -> Iterator[tuple[str, Box]]:
        """Those of a slab that `box` touches, with their names."""
        spans = [
            [(a, b) for a, b in itertools.pairwise(self._cuts(slab, axis)) if a < stop and b > start]
            for axis, (start, stop) in enumerate(zip(box.start, box.stop, strict=True))
        ]
        for ends in itertools.product(*spans):
            yield _named(cell := Box(*zip(*ends, strict=True))), cell

    def _task(self, slab: Box) -> Task:
        view, key = self.reading.view, self.key(slab)

        def run(io: TaskIO) -> None:
            if view.is_absent(slab, io.ctx):  # Its readers find that out as cheaply by themselves.
                return io.save(key, {})
            values = view.read(slab, io.ctx)
            # The thin cells come first, so that a neighbour finds its halo in one short range.
            cells = sorted(self.cells(slab, slab), key=lambda each: min(each[1].shape) * any(self.reading.halo))
            arrays = {name: values[cell.within(slab)] for name, cell in cells}
            return io.save(key, arrays, carrying=[(view, slab)], is_ranged=True)

        return Task(slab, run, saves=(key,), detail=(self._cell, self.reading.grid.anchor, self.reading.halo))

    def _cuts(self, slab: Box, axis: int) -> list[int]:
        start, stop, halo = slab.start[axis], slab.stop[axis], self.reading.halo[axis]
        anchor, step, block = self.reading.grid.anchor[axis], self._cell[axis], self.reading.grid.cell[axis]

        def edges(length: int) -> range:
            return range(start - halo - (start - halo - anchor) % length, stop + halo + 1, length)

        cuts = {*edges(step), *(edge + side for edge in edges(max(step, block)) for side in (-halo, halo))}
        return [start, *sorted(cut for cut in cuts if start < cut < stop), stop]

    @cached_property
    def _cell(self) -> Index:
        """The readers' boxes, halved while they are large, or doubled while a slab would have too many."""
        cell, slab = list(self.reading.grid.cell), tuple(map(min, self.slabs.cell, self.slabs.bounds.shape))
        while math.prod(own := list(map(min, cell, slab))) * self.reading.view.dtype.itemsize > _CELL_BYTES:
            cell[own.index(max(own))] = -(-max(own) // 2)
        while math.prod(counts := Box.of(slab).coarsen(tuple(cell)).shape) > _MOST_CELLS:
            cell[counts.index(max(counts))] *= 2
        return tuple(cell)


def stagings(operation: Operation, stages: Sequence[Stage]) -> list[Staging]:
    found = list[Staging]()
    for stage, reading, _ in _repeated(operation, stages) if operation.runs_alone and not operation.in_place else ():
        if _memory(reading, reading.view.chunks.cell) <= operation.budget:
            name = "stage" + f"-{len(found) + 1}" * bool(found)
            found.append(Staging(reading, stage.name, name, _slabs(reading, operation.budget)))
    return found


def as_run(staged: Sequence[Staging], stages: Sequence[Stage]) -> list[Stage]:
    """All the stages, with the costs that they have once their sources come from scratch."""

    def cheaper(stage: Stage) -> Stage:
        cost = stage.cost
        for (view, grid, halo, _), size in (
            (e.reading, e.stage.cost.scratch) for e in staged if e.reader == stage.name
        ):
            cost = replace(cost, read=max(cost.read - view.cost(grid, halo)[0], 0) + size)
        return replace(stage, cost=cost)

    return [*(each.stage for each in staged), *map(cheaper, stages)]


def warnings(operation: Operation, stages: Sequence[Stage]) -> Iterator[str]:
    """For each source that is read many times over and cannot go through scratch."""
    for _, reading, times in _repeated(operation, stages):
        view, needed = reading.view, _memory(reading, reading.view.chunks.cell)
        if times > _WORTH_A_WARNING and needed > operation.budget:
            yield (
                f"{operation.name} will read {view.volume.url} {times:,.0f} times over, since its chunks of "
                f"{view.chunks.cell} do not fit the budget; pass memory='{format_bytes(needed)}' to read it once"
            )


def _repeated(operation: Operation, stages: Sequence[Stage]) -> Iterator[tuple[Stage, Reading, float]]:
    """Each source that a stage would read too often, with how often."""
    own = {target.volume.identity for target in operation.targets}
    for stage in (stage for stage in stages if stage.cost.read >= FEWEST_BYTES):
        for reading in stage.readings():
            view, grid, halo, _ = reading
            if view.volume.identity not in own and view.dtype.kind in "biufcmM" and grid.count > 1:
                once = view.cost(view.chunks.restrict(grid.bounds))[0]
                read = min(view.cost(grid, halo)[0], stage.cost.read)
                if read >= FEWEST_BYTES and read > MOST_REREADS * once > 0:
                    yield stage, reading, read / once


def _slabs(reading: Reading, budget: int) -> Grid:
    """Whole chunks, as near to the readers' boxes as a good size allows."""
    view, wanted = reading.view, reading.grid.cell
    slabs = view.chunks.restrict(reading.grid.bounds.grow(reading.halo))
    while short := [axis for axis, n in enumerate(slabs.cell) if n < min(wanted[axis], slabs.bounds.shape[axis])]:
        axis = min(short, key=lambda axis: slabs.cell[axis] / wanted[axis])
        cell = (*slabs.cell[:axis], slabs.cell[axis] + view.chunks.cell[axis], *slabs.cell[axis + 1 :])
        if (
            math.prod(map(min, cell, view.box.shape)) * view.dtype.itemsize > _SLAB_BYTES
            or _memory(reading, cell) > budget
        ):
            break
        slabs = replace(slabs, cell=cell)
    return slabs


def _memory(reading: Reading, slab: Index) -> int:
    view = reading.view
    each = SLAB_COPIES * view.dtype.itemsize + view.cast_bytes
    return math.prod(map(min, slab, view.box.shape)) * each + view.volume.read_overhead


def _named(box: Box) -> str:
    return "_".join(map(str, (*box.start, *box.stop)))
