"""The stages between labelling and writing: link neighbours, merge up a tree, and hand ids back down."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from arrayflow.geometry import Box, Grid, Index
from arrayflow.ops.labelling import faces
from arrayflow.ops.labelling.stitching import LOANS, Load, Stitching
from arrayflow.ops.labelling.tables import Column, Numbering, SourceChangedError, Table
from arrayflow.runtime.receipts import box_key
from arrayflow.runtime.stage import Cost, Stage, Task, TaskIO

SCRATCH_FORMAT = 1
"""Part of each task's signature. Raise it when the layout of the scratch changes, so that old receipts stop matching.
"""

_HELD = 81  # how many parts' scratch a task caches, since all neighbours of a part need it
_FEW_EDGES = 8192


@dataclass(frozen=True, slots=True)
class Merging:
    """The stages that turn each part's scratch "table-0" into its scratch "ids-0"."""

    tree: list[Grid]
    numbering: Numbering
    joined: tuple[bool, ...]
    connectivity: int
    pairing: faces.Pairing = faces.touching
    prefix: str = ""  # for the names of the stages and scratch, in a merge that only prepares another
    held: int = _HELD  # how many parts' tables a task caches while it links

    def stages(self) -> list[Stage]:
        def over(name: str, level: int, task: Callable[[int, Box], Task], requests: int) -> Stage:
            grid, below = self.tree[level], self.tree[level - 1]
            cost = Cost(tuple(map(min, grid.cell, grid.bounds.shape)), None, requests=requests * below.count)
            return Stage(self.prefix + name, grid.count, lambda index: task(level, grid[index]), cost, is_light=True)

        levels = range(1, len(self.tree))
        return [
            over("link", 1, self._link, 4),
            *(over(f"merge-{level}", level, self._merge, 6 if level == 1 else 1) for level in levels),
            *(over(f"number-{level}", level, self._number, 2 if level == 1 else 1) for level in reversed(levels)),
        ]

    def ids(self, position: Index, open: Column, io: TaskIO) -> Column:
        """The id for each row of a part's table. `open` flags the rows that are open pieces."""
        load = self._loader("ids", io)
        own = load(self.tree[0].box(position))
        ids, pieces = np.array(own["ids"]), self._stitching.piece_ids(position, own, load)
        if len(ids) != len(open) or len(pieces) != open.sum():
            raise SourceChangedError
        ids[open] = pieces
        return ids

    @property
    def _stitching(self) -> Stitching:
        return Stitching(self.tree[0], self.joined)

    def _link(self, level: int, box: Box) -> Task:
        parts = self.tree[0].restrict(box)

        def run(io: TaskIO) -> None:
            from arrayflow.kernels.components import neighbours

            offsets, load = neighbours(self.joined, self.connectivity), self._loader("table", io)
            for position, part in zip(parts.positions(), parts, strict=True):
                io.save(self._name("links", 0, part), faces.links(self.tree[0], position, offsets, load, self.pairing))

        return self._task(box, run, [self._name("links", 0, part) for part in parts])

    def _merge(self, level: int, box: Box) -> Task:
        children, top = self.tree[level - 1].restrict(box), level == len(self.tree) - 1
        merged_name, result_name = (self._name(kind, level, box) for kind in ("merged", "ids" if top else "table"))

        def run(io: TaskIO) -> None:
            if level == 1:
                links = self._loader("links", io)
                tables = [self._stitched(position, links, io) for position in children.positions()]
            else:
                tables = [io.load(self._name("table", level - 1, child)) for child in children]
            table, merged = self.numbering.merge(tables, box)
            io.save(merged_name, merged)
            io.save(result_name, {"ids": self.numbering.start(table)} if top else table)
            if top and not self.prefix:
                io.figures["objects"] = int(table["count"].sum())

        stitched = [self._name("merged", 0, part) for part in children] if level == 1 else []
        return self._task(box, run, [merged_name, result_name, *stitched])

    def _stitched(self, position: Index, links: Load, io: TaskIO) -> Table:
        """A part's table after its short objects are settled. The tree treats this step as a merge with one child."""
        part, (stitched, loans) = self.tree[0].box(position), self._stitching.stitch(position, links)
        table, merged = self.numbering.merge([stitched], part)
        io.save(self._name("merged", 0, part), merged | loans | {"is_piece": stitched["open"]})
        return table

    def _number(self, level: int, box: Box) -> Task:
        children = self.tree[level - 1].restrict(box)

        def run(io: TaskIO) -> None:
            merged, given = (io.load(self._name(kind, level, box)) for kind in ("merged", "ids"))
            for child, ids in zip(children, self.numbering.hand_down(dict(merged), given["ids"]), strict=True):
                arrays = self._unstitched(child, ids, io) if level == 1 else {"ids": ids}
                io.save(self._name("ids", level - 1, child), arrays)

        return self._task(box, run, [self._name("ids", level - 1, child) for child in children])

    def _unstitched(self, part: Box, given: Column, io: TaskIO) -> Table:
        merged = dict(io.load(self._name("merged", 0, part)))
        (ids,) = self.numbering.hand_down(merged, given)
        return {"ids": ids, "piece_ids": ids[merged["is_piece"]]} | {name: merged[name] for name in LOANS}

    def _task(self, box: Box, run: Callable[[TaskIO], None], saves: list[str]) -> Task:
        return Task(box, run, saves=tuple(saves), detail=(SCRATCH_FORMAT, self.tree))

    def _name(self, kind: str, level: int, box: Box) -> str:
        return scratch_name(self.prefix + kind, level, box)

    def _loader(self, kind: str, io: TaskIO) -> Load:
        @functools.lru_cache(self.held if kind == "table" else _HELD)
        def load(part: Box) -> Table:
            arrays = io.load(self._name(kind, 0, part))
            # Links are looked up dozens of times, so the small ones are kept decompressed.
            small = kind == "links" and arrays["edges"].sum() <= _FEW_EDGES
            return ChainMap({name: arrays[name] for name in faces.LINKS}, arrays) if small else arrays  # type: ignore[arg-type]

        return load


def scratch_name(kind: str, level: int, box: Box) -> str:
    return f"{kind}-{level}/{box_key(box)}"
