"""The stages of `measure`: the rows of each block, merged up a tree whose root writes the table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from arrayflow.array.casting import cast
from arrayflow.array.view import View
from arrayflow.expr.calling import each_index
from arrayflow.expr.mask import Mask, masked
from arrayflow.geometry import Box, Grid, Index
from arrayflow.ops.blocks import Sizing, halved, keep_or_choose
from arrayflow.ops.labelling.merging import SCRATCH_FORMAT, scratch_name
from arrayflow.ops.labelling.tree import Shaping
from arrayflow.ops.tables.columns import Columns
from arrayflow.runtime.operation import Cost, Operation, Part, Stage, Task, TaskIO
from arrayflow.runtime.table import ParquetTarget, TableTarget

if TYPE_CHECKING:
    from arrayflow.kernels.objects import Rows

_PAGES = 256  # that fit the budget. A merge holds a few for each of up to 32 children.
_PASS_PAGES = 16  # that one pass over a block fills, and that make a file of the table
_FEWEST_ROWS, _MOST_ROWS = 16, 2**15  # of a page


@dataclass(eq=False, kw_only=True)
class Measure(Operation):
    table: TableTarget
    inputs: tuple[View, ...]
    mask: Mask | None
    columns: Columns

    def tile(self, given: Index | None) -> None:
        keep_or_choose(self, self._sizing(), given)
        self.tiling["page"] = (self._page,)

    def needs(self, region: Box) -> list[Part]:
        return [*((view, region) for view in self.inputs), *([self.mask.needs(region)] if self.mask else [])]

    def claimed(self, region: Box) -> Box:
        return super().claimed(self.table.box)

    def finish(self) -> None:
        self.table.store.sweep()  # Readers would take what a killed writer left for a part.

    def stages(self, region: Box) -> list[Stage]:
        sizing, block = self._sizing(), self.tiling["block"]
        blocks, tree = sizing.grid(block), self._tree
        read, requests = map(sum, zip(*(view.cost(blocks) for view in self.inputs), strict=True))
        cost = Cost(block, sizing.peak(block), read, requests=requests)
        stages = [Stage("measure", blocks.count, lambda index: self._measuring(tree[0][index]), cost)]
        for level, grid in enumerate(tree[1:], 1):
            cost = Cost(sizing.cut(grid.cell), _PAGES * self._page * self._row_bytes, requests=tree[level - 1].count)
            name = "write" if grid is tree[-1] else f"merge-{level}"
            stages.append(Stage(name, grid.count, partial(self._merging, tree, level), cost))
        return stages

    @cached_property
    def _tree(self) -> list[Grid]:
        block = self.tiling["block"]
        blocks = Grid(self.region, block, self._sizing().grid(block).corner)
        return Shaping(self.region.shape, (False,) * len(block), True, 2**30).tree(blocks)

    @property
    def _measured(self) -> tuple[View, ...]:
        return self.inputs

    @property
    def _writes_rows(self) -> bool:
        """Or else the root leaves them in scratch, as the other merges do."""
        return True

    def _measuring(self, box: Box) -> Task:
        name = scratch_name("rows", 0, box)

        def run(io: TaskIO) -> None:
            from arrayflow.ops.tables import pages

            pages.save(pages.paged(self._rows(box, io), self._none, self._page), name, io)

        return Task(box, run, saves=(name,), detail=self._detail)

    def _rows(self, box: Box, io: TaskIO) -> Iterator[Rows]:
        from arrayflow.kernels import lookup, objects

        source, keep = self.inputs[0], self.mask.keep(box, io.ctx) if self.mask else np.ones((), bool)
        if keep is None or (not source.fill_value and source.is_absent(box, io.ctx)):
            return
        labels, values, has_gaps = source.read(box, io.ctx), None, self.columns.has_gaps
        labels = masked(labels, keep & source.present(labels) if source.meaning else keep, 0)
        for view in self._measured[1:] if labels.any() else ():
            values = view.read(box, io.ctx)
            present = view.present(values)
            if values.itemsize == 8 and values.dtype.kind != "f":
                values = cast(
                    np.where((labels != 0) & present, values, 0), np.dtype(float), f"the sums of {view.volume.url}"
                )
            values = masked(values.astype(np.result_type(values.dtype, np.float32), copy=False), present, np.nan)
        for part in each_index(box, tuple(sorted(self.columns.per))):
            own, index = np.ascontiguousarray(labels[part.within(box)]), self.columns.index(part)
            keys, under = lookup.distinct(own), None if values is None else values[part.within(box)]
            for start in range(0, len(keys), _PASS_PAGES * self._page):
                some = keys[start : start + _PASS_PAGES * self._page]
                yield objects.measured(
                    lookup.places(own, some), some, index, part.take(self.columns.axes), under, has_gaps
                )

    def _merging(self, tree: list[Grid], level: int, index: int) -> Task:
        box, is_top = tree[level][index], level == len(tree) - 1 and self._writes_rows
        name = scratch_name("rows", level, box)

        def run(io: TaskIO) -> None:
            from arrayflow.ops.tables import pages

            children = tree[level - 1].restrict(box)
            rows = pages.merged([pages.load(scratch_name("rows", level - 1, child), io) for child in children])
            if not is_top:
                return pages.save(pages.paged(rows, self._none, self._page), name, io)

            def encoded(page: Rows) -> bytes:
                io.figures["objects"] = io.figures.get("objects", 0) + len(page.integers)
                return self.columns.encode(page)

            assert isinstance(self.table, ParquetTarget)
            files = map(encoded, pages.paged(rows, self._none, _PASS_PAGES * self._page))
            return io.publish(self.table, files, self.columns.encode(self._none))

        if is_top:
            return Task(box, run, tabulates=box, detail=(self._detail, tree))
        return Task(box, run, saves=(name,), detail=(self._detail, tree))

    @property
    def _detail(self) -> object:
        """What the index of a row depends on, beside the scratch's own form."""
        later = [self.region.shape[axis] for axis in sorted(self.columns.per)[1:]]
        return SCRATCH_FORMAT, self.tiling, self.region.start, later, *["gaps"] * self.columns.has_gaps

    @property
    def _none(self) -> Rows:
        from arrayflow.kernels.objects import Rows

        return Rows.none(len(self.columns.axes), self.columns.has_gaps)

    @property
    def _row_bytes(self) -> int:
        return 8 * (9 + 4 * len(self.columns.axes))

    @property
    def _page(self) -> int:
        return min(max(self.budget // (_PAGES * self._row_bytes), _FEWEST_ROWS), _MOST_ROWS)

    def _sizing(self) -> Sizing:
        source = self.inputs[0]
        each = sum(view.dtype.itemsize + view.cast_bytes for view in self.inputs) + 2 * source.dtype.itemsize + 12
        each += 16 * (len(self.inputs) - 1)

        def memory(shape: Index) -> int:
            held = math.prod(shape) * each + max(view.volume.read_overhead for view in self.inputs)
            held += self.mask.memory(shape) if self.mask else 0
            # The rows take a quarter of any budget, and so also of the one that a refusal names.
            return held + max(4 * _PASS_PAGES * self._page * self._row_bytes, -(-held // 3))

        chunks = source.chunks.restrict(self.region)
        if memory(tuple(map(min, chunks.cell, self.region.shape))) > self.budget:
            chunks = replace(chunks, cell=tuple(map(halved, chunks.cell)))
        coarsest = max((view.chunks.restrict(self.region) for view in self.inputs), key=lambda grid: -grid.count)
        return Sizing(chunks, coarsest, source.dtype.itemsize, memory, versioned=source.has_chunk_versions)
