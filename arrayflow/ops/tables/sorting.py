"""The stages of a table that is made from blocks: each block's rows, merged up a tree whose root writes the table."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

from arrayflow.array.view import View
from arrayflow.expr.mask import Mask
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.grid import SparseGrid
from arrayflow.ops.blocks import Sizing, halved, keep_or_choose
from arrayflow.ops.labelling.merging import SCRATCH_FORMAT, scratch_name
from arrayflow.ops.labelling.tree import Shaping
from arrayflow.ops.tables import pages
from arrayflow.runtime.occupancy import Occupancy
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.stage import Cost, Reading, Stage, Task, TaskIO
from arrayflow.runtime.table import ParquetTarget, TableTarget

_PAGES = 256  # that fit the budget. A merge holds a few for each of up to 32 children.
PASS_PAGES = 16  # that one pass over a block fills, and that make a file of the table
_FEWEST_ROWS, _MOST_ROWS = 16, 2**15  # of a page


@dataclass(eq=False, kw_only=True)
class SortedTable(Operation):
    """Its rows are sorted, so the table does not depend on the blocks. A subclass gives the rows of a block."""

    table: TableTarget
    inputs: tuple[View, ...]
    mask: Mask | None
    busy: tuple[Box, ...] = ()  # If set, the blocks that may have rows. No other has a task.
    counted: ClassVar[str] = "rows"
    """What the report's result calls them."""

    @abstractmethod
    def _rows(self, box: Box, io: TaskIO) -> Iterator[Any]:
        """The pages of a block, in order."""

    def _encoded(self, page: Any) -> bytes:
        """A file of the table, if it `_writes_rows`."""
        raise NotImplementedError

    @abstractmethod
    def _sizing(self) -> Sizing: ...

    @property
    @abstractmethod
    def _none(self) -> Any:
        """A page with no rows."""

    @property
    @abstractmethod
    def _row_bytes(self) -> int: ...

    def tile(self, given: Index | None) -> None:
        keep_or_choose(self, self._sizing(), given)
        self.tiling["page"] = (self._page,)

    def claimed(self, region: Box) -> Box:
        return super().claimed(self.table.box)

    def finish(self) -> None:
        self.table.store.sweep()  # Readers would take what a killed writer left for a part.

    def stages(self, region: Box) -> list[Stage]:
        tree = self._tree
        halo, views = (0,) * region.ndim, [view for view in self.inputs if view.box == self.inputs[0].box]
        readings = tuple(Reading(view, tree[0], halo, lambda task: task.box) for view in views)
        stages = [
            Stage(
                self._first_stage,
                tree[0].count,
                lambda n: self._first(tree[0][n]),
                self._cost,
                readings=lambda: readings,
            )
        ]
        for level, grid in enumerate(tree[1:], 1):
            shape = tuple(map(min, grid.cell, self.region.shape))
            cost = Cost(shape, _PAGES * self._page * self._row_bytes, requests=tree[level - 1].count)
            name = "write" if grid is tree[-1] else f"merge-{level}"
            stages.append(Stage(name, grid.count, partial(self._merging, tree, level), cost, is_light=True))
        return stages

    @property
    def _first_stage(self) -> str:
        return self.name

    @property
    def _cost(self) -> Cost:
        """That of the stage that reads the blocks."""
        sizing, block = self._sizing(), self.tiling["block"]
        read, requests = map(sum, zip(*(view.cost(sizing.grid(block)) for view in self.inputs), strict=True))
        return Cost(block, sizing.peak(block), read, requests=requests)

    def _smallest_blocks(self, memory: Callable[[Index], int]) -> Grid:
        """The chunks of the first input, or parts of them if a whole one is over the budget."""
        chunks = self.inputs[0].chunks.restrict(self.region)
        fits = memory(tuple(map(min, chunks.cell, self.region.shape))) <= self.budget
        return chunks if fits else replace(chunks, cell=tuple(map(halved, chunks.cell)))

    @cached_property
    def _tree(self) -> list[Grid]:
        blocks = SparseGrid.around(self._blocks, self.busy) if self.busy else self._blocks
        return Shaping(self.region.shape, (False,) * self.region.ndim, True, 2**30).tree(blocks)

    @property
    def _blocks(self) -> Grid:
        return Grid(self.region, self.tiling["block"], self._sizing().grid(self.tiling["block"]).corner)

    def _without_empty_blocks(self, occupancy: Occupancy, halo: int = 0) -> Self | None:
        """For a table of labels, which has no rows where the first input is 0, that far around."""
        labels = self.inputs[0]

        def is_idle(block: Box) -> bool:
            box = block.grow((halo,) * block.ndim).intersect(self.region)
            return occupancy.is_masked(self.mask, box) or (not labels.fill_value and occupancy.is_absent(labels, box))

        busy = occupancy.busy_blocks(self._blocks, is_idle)
        return self.without_caches(busy=busy) if busy else None

    @property
    def _writes_rows(self) -> bool:
        """Or else the root leaves them in scratch, as the other merges do."""
        return True

    def _first(self, box: Box) -> Task:
        name = scratch_name("rows", 0, box)

        def run(io: TaskIO) -> None:
            pages.save(pages.paged(self._rows(box, io), self._none, self._page), name, io)

        return Task(box, run, saves=(name,), detail=self._detail_of(box))

    def _own_rows(self, level: int, box: Box, io: TaskIO) -> list[Iterator[Any]]:
        """The streams of pages that a merge adds to those of its children."""
        return []

    def _merging(self, tree: list[Grid], level: int, index: int) -> Task:
        box, is_top = tree[level][index], level == len(tree) - 1 and self._writes_rows
        name = scratch_name("rows", level, box)

        def run(io: TaskIO) -> None:
            names = [scratch_name("rows", level - 1, child) for child in tree[level - 1].restrict(box)]
            rows = pages.merged([pages.load(each, self._none, io) for each in names] + self._own_rows(level, box, io))
            if not is_top:
                return pages.save(pages.paged(rows, self._none, self._page), name, io)

            def encoded(page: Any) -> bytes:
                io.figures[self.counted] = io.figures.get(self.counted, 0) + page.length
                return self._encoded(page)

            files = map(encoded, pages.paged(rows, self._none, PASS_PAGES * self._page))
            named = ((ParquetTarget.key(number), data) for number, data in enumerate(files))
            return io.publish(self.table, named, self._encoded(self._none))

        if is_top:
            return Task(box, run, tabulates=box, detail=(self._detail, tree))
        return Task(box, run, saves=(name,), detail=(self._detail, tree))

    @property
    def _detail(self) -> object:
        """What all its scratch depends on, beside the plan's fingerprint."""
        return SCRATCH_FORMAT, self.tiling

    def _detail_of(self, block: Box) -> object:
        return self._detail

    @property
    def _page(self) -> int:
        return min(max(self.budget // (_PAGES * self._row_bytes), _FEWEST_ROWS), _MOST_ROWS)
