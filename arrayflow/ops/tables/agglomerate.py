"""The operation that merges fragments by mean affinity, and writes the table from each fragment to its object.

It follows Lu, Zlateski and Seung (arXiv 2106.10795). Each box of a tree makes the merges that nothing outside it could
change, and passes the rest of its graph up. The objects' ids then travel down, and the rows are sorted on the way up.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from arrayflow.formats.parquet import encode_table
from arrayflow.geometry import Box, Grid
from arrayflow.ops.labelling.merging import scratch_name
from arrayflow.ops.tables.columns import VERSION
from arrayflow.ops.tables.contacts import RegionGraph, Values
from arrayflow.ops.tables.records import Records
from arrayflow.runtime.stage import Arrays, Cost, Stage, Task, TaskIO

_IN_PIECES = (
    "the fragment {} is in pieces that do not touch, which blocks cannot agglomerate as one; give each piece an id of "
    "its own, as af.plan.segment(..., multilabel=True) does. A region or a mask may have cut it"
)


@dataclass(eq=False, kw_only=True)
class Agglomerate(RegionGraph):
    """In scratch, a graph has for each node its id (`ids`), a box around it (`starts`, `stops`), and whether a smaller
    box has held all of it (`is_listed`). Each edge has its `ends`, its `sums` and `counts`, and the lowest pair of
    fragments that it stands for (`ties`). A node's box is exact only where it reaches a block's face.
    """

    threshold: float
    counted = "fragments"

    @cached_property
    def contents(self) -> list[str]:
        """The threshold is no part of the fingerprint, so that the blocks' graphs stay good for another."""
        return [*super().contents, repr(self.threshold)]

    def stages(self, region: Box) -> list[Stage]:
        tree = self._tree

        def over(name: str, level: int, task: functools.partial[Task]) -> Stage:
            cost = Cost(tuple(map(min, tree[level].cell, self.region.shape)), None, requests=2 * tree[level].count)
            return Stage(name, tree[level].count, lambda index: task(tree[level][index]), cost)

        levels = range(len(tree))
        rows, *sorting = super().stages(region)
        return [
            Stage("graph", tree[0].count, lambda index: self._listing(tree[0][index]), self._cost),
            *(over(f"agglomerate-{n}", n, functools.partial(self._agglomerating, n)) for n in levels),
            *(over(f"name-{n}", n, functools.partial(self._naming, n)) for n in reversed(levels[1:])),
            replace(rows, name="rows", cost=Cost(self.tiling["block"], None, requests=2 * tree[0].count)),
            *sorting,
        ]

    @cached_property
    def _tree(self) -> list[Grid]:
        """Boxes grow along their shortest axes, which keeps their faces small."""
        block = self.tiling["block"]
        tree = [Grid(self.region, block, self._sizing().grid(block).corner)]
        while len(tree) < 2 or tree[-1].count > 1:
            grid = tree[-1]
            for _ in range(3):
                growing = [axis for axis, n in enumerate(grid.cells.shape) if n > 1]
                axis = min(growing, key=grid.cell.__getitem__, default=None)
                grid = replace(grid, cell=tuple(n * (1 + (each == axis)) for each, n in enumerate(grid.cell)))
            tree.append(grid)
        return tree

    def _listing(self, box: Box) -> Task:
        name = scratch_name("graph", 0, box)

        def run(io: TaskIO) -> None:
            graph = self._graph(box, io)
            ids, (a, b, sums, counts) = (
                (graph.ids, graph.edges) if graph else (np.zeros(0, "u8"), np.zeros((4, 0), "i8"))
            )
            starts, stops = (
                np.tile(np.add(each, n), (len(ids) + 1, 1)) for each, n in ((box.start, 1), (box.stop, -1))
            )
            for axis in range(box.ndim) if graph else ():
                assert graph
                layers = np.moveaxis(graph.places, axis, 0)
                starts[layers[: len(layers) - box.shape[axis] + 1], axis] = box.start[axis]
                stops[layers[-1], axis] = box.stop[axis]
            ends = np.stack([ids[a - 1], ids[b - 1]], 1)
            nodes = {"ids": ids, "starts": starts[1:], "stops": stops[1:], "is_listed": np.zeros(len(ids), bool)}
            io.save(name, nodes | {"ends": ends, "sums": sums, "counts": counts, "ties": ends})

        return Task(box, run, saves=(name,), detail=self._graph_detail)

    def _agglomerating(self, level: int, box: Box) -> Task:
        names = scratch_name("rest", level, box), scratch_name("merged", level, box)

        def run(io: TaskIO) -> None:
            below = [scratch_name("rest", level - 1, each) for each in self._tree[level - 1].restrict(box) if level]
            graph = _joined([dict(io.load(name)) for name in (below if level else [scratch_name("graph", 0, box)])])
            for name, arrays in zip(names, self._agglomerated(graph, box), strict=True):
                io.save(name, arrays)

        return Task(box, run, saves=names, detail=(self._detail, self._tree))

    def _agglomerated(self, graph: dict[str, Values], box: Box) -> tuple[Arrays, Arrays]:
        """The graph that is left for the next level, and what each node has become."""
        from arrayflow.kernels.merging import merge

        ids, ties = graph["ids"], graph["ties"]
        at_start = (graph["starts"] <= box.start) & np.greater(box.start, self.region.start)
        at_stop = (graph["stops"] >= box.stop) & np.less(box.stop, self.region.stop)
        is_open = np.asarray((at_start | at_stop).any(1))
        order = np.lexsort(ties.T[::-1])
        ranks = np.empty(len(order), np.int64)
        ranks[order] = np.arange(len(order))
        ends, sums, counts, is_frozen = (
            np.searchsorted(ids, graph["ends"]),
            graph["sums"],
            graph["counts"],
            is_open.copy(),
        )
        roots = merge(ends, sums, counts, ranks, is_frozen, float(self._scale), self.threshold)
        lowest = ids.copy()
        np.minimum.at(lowest, roots, ids)
        # A node that is not frozen has only edges below the threshold, and no mean of those can reach it.
        is_left = (counts > 0) & is_frozen[ends].all(1)
        nodes = {"ids": lowest, "starts": graph["starts"], "stops": graph["stops"], "is_listed": ~is_open}
        rest = {name: values[is_frozen] for name, values in nodes.items()}
        rest |= {"ends": lowest[ends[is_left]], "sums": sums[is_left], "counts": counts[is_left]}
        rest["ties"] = ties[order[ranks[is_left]]]
        is_new = ~is_open & ~graph["is_listed"]
        return rest, {"ids": ids, "objects": lowest[roots], "is_passed": is_frozen[roots], "is_new": is_new}

    def _objects(self, level: int, box: Box, io: TaskIO) -> tuple[Arrays, Values]:
        """What a box merged, and the final object of each of its nodes."""
        merged = io.load(scratch_name("merged", level, box))
        objects, is_passed = merged["objects"].copy(), merged["is_passed"]
        if is_passed.any():
            above = io.load(scratch_name("objects", level + 1, self._tree[level + 1].box(self._parent(level, box))))
            objects[is_passed] = above["objects"][np.searchsorted(above["ids"], objects[is_passed])]
        return merged, objects

    def _parent(self, level: int, box: Box) -> tuple[int, ...]:
        return self._tree[level + 1].restrict(box).cells.start

    def _naming(self, level: int, box: Box) -> Task:
        name = scratch_name("objects", level, box)

        def run(io: TaskIO) -> None:
            merged, objects = self._objects(level, box, io)
            io.save(name, {"ids": merged["ids"], "objects": objects})

        return Task(box, run, saves=(name,), detail=(self._detail, self._tree))

    def _rows(self, box: Box, io: TaskIO) -> Iterator[Records]:
        return self._listed(0, box, io)

    def _own_rows(self, level: int, box: Box, io: TaskIO) -> list[Iterator[Records]]:
        return [self._listed(level, box, io)]

    def _listed(self, level: int, box: Box, io: TaskIO) -> Iterator[Records]:
        """A fragment's row comes from the smallest box that holds all of it."""
        merged, objects = self._objects(level, box, io)
        if (is_new := merged["is_new"]).any():
            yield replace(self._none, columns={"fragment": merged["ids"][is_new], "object": objects[is_new]})

    def _encoded(self, page: Records) -> bytes:
        columns = {name: column.astype(self.inputs[0].dtype) for name, column in page.columns.items()}
        return encode_table(columns, {"version": VERSION, "threshold": self.threshold})

    @property
    def _none(self) -> Records:
        return Records(dict.fromkeys(("fragment", "object"), np.zeros(0, np.uint64)), ("fragment",), refusal=_IN_PIECES)

    @property
    def _graph_detail(self) -> object:
        return super()._detail

    @property
    def _detail(self) -> object:
        return self._graph_detail, self.threshold

    def _detail_of(self, block: Box) -> object:
        return self._detail, self._tree


def _joined(graphs: list[dict[str, Values]]) -> dict[str, Values]:
    """One graph, with its ids in order, and one edge for each pair of nodes."""
    all_of = {name: np.concatenate([each[name] for each in graphs]) for name in graphs[0]}
    if len(graphs) == 1 and (all_of["ids"][1:] > all_of["ids"][:-1]).all():
        return all_of
    all_of["ends"].sort(1)
    nodes: dict[str, np.ufunc | None] = {"starts": np.minimum, "stops": np.maximum, "is_listed": np.logical_and}
    found = _reduced(all_of, "ids", np.argsort(all_of["ids"]), nodes)
    order = np.lexsort([*all_of["ties"].T[::-1], *all_of["ends"].T[::-1]])
    return found | _reduced(all_of, "ends", order, {"sums": np.add, "counts": np.add, "ties": None})


def _reduced(arrays: Arrays, key: str, order: Values, how: dict[str, np.ufunc | None]) -> dict[str, Values]:
    """A row for each key, which is the first in that order, or a reduction of all."""
    keys = arrays[key][order]
    is_first = np.ones(len(keys), bool)
    is_first[1:] = (keys[1:] != keys[:-1]).any(tuple(range(1, keys.ndim)))
    starts = np.flatnonzero(is_first)
    found = {
        n: f.reduceat(arrays[n][order], starts) if f and len(keys) else arrays[n][order[starts]] for n, f in how.items()
    }
    return {key: keys[starts], **found}
