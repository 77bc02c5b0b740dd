"""Floods the pieces of all parts from their sources, in a tree of boxes.

The pieces are the nodes of a graph, whose edges are the passes between them. A source is a labelled edge to one extra
node, the **ground**. In the minimum spanning forest each node has one path to the ground. That path gives the node its
label, and its highest edge is the node's water level. Each box settles the nodes that it can, and hands its parent a
forest of the nodes on its faces.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from arrayflow.geometry import Box, Grid, Index
from arrayflow.ops.labelling.merging import SCRATCH_FORMAT, scratch_name
from arrayflow.ops.labelling.tables import Column, Numbering, SourceChangedError, Table
from arrayflow.runtime.stage import Cost, Stage, Task, TaskIO

EDGES = ("a", "b", "weight", "number", "label")
"""The columns of the edges between nodes of one box. Edges of equal weight are ordered by `number`, so the edges of
sources, whose number is -1, come first.
"""

CROSSINGS = ("node", "far", "cost", "name", "linked")
"""The columns of the edges that leave a box, each to the element `far`. Both boxes list such an edge, with the same
`cost` (its weight) and `name` (its number).
"""

Graph = dict[str, Column]


@dataclass(frozen=True, slots=True)
class Flooding:
    """The stages that turn each part's scratch "graph-0" into its scratch "water-0"."""

    tree: list[Grid]
    joined: tuple[bool, ...]
    connectivity: int
    prefix: str

    def stages(self) -> list[Stage]:
        def over(name: str, level: int, task: Callable[[int, Box], Task]) -> Stage:
            grid, requests = self.tree[level], 2 * self.tree[level - 1].count
            cost = Cost(tuple(map(min, grid.cell, grid.bounds.shape)), None, requests=requests)
            return Stage(f"{self.prefix}{name}-{level}", grid.count, lambda index: task(level, grid[index]), cost)

        levels = range(1, len(self.tree))
        return [*(over("join", n, self._join) for n in levels), *(over("flood", n, self._flood) for n in levels[::-1])]

    def name(self, kind: str, level: int, box: Box) -> str:
        return scratch_name(self.prefix + kind, level, box)

    def _join(self, level: int, box: Box) -> Task:
        children, is_top = self.tree[level - 1].restrict(box), level == len(self.tree) - 1
        saves = self.name("fates", level, box), self.name("water" if is_top else "graph", level, box)

        def run(io: TaskIO) -> None:
            if level == 1:
                graphs = [self._thinned(position, io) for position in children.positions()]
            else:
                graphs = [dict(io.load(self.name("graph", level - 1, child))) for child in children]
            counts = np.array([graph["count"] for graph in graphs])
            graph, fates = settle(*self._united(graphs, counts, box))
            io.save(saves[0], fates | {"counts": counts})
            io.save(saves[1], {"label": np.zeros(0, np.uint64), "level": np.zeros(0)} if is_top else graph)

        return Task(box, run, saves=saves, detail=(SCRATCH_FORMAT, self.tree))

    def _flood(self, level: int, box: Box) -> Task:
        saves = tuple(self.name("water", level - 1, child) for child in self.tree[level - 1].restrict(box))

        def run(io: TaskIO) -> None:
            fates, given = (io.load(self.name(kind, level, box)) for kind in ("fates", "water"))
            labels, levels = (np.split(each, np.cumsum(fates["counts"])[:-1]) for each in water(fates, given))
            for name, label, height in zip(saves, labels, levels, strict=True):
                io.save(name, {"label": label, "level": height})

        return Task(box, run, saves=saves, detail=(SCRATCH_FORMAT, self.tree))

    def _thinned(self, position: Index, io: TaskIO) -> Graph:
        """A part's graph, keeping only the best crossing between each of its pieces and each piece of a neighbour."""
        from arrayflow.kernels.components import neighbours

        parts = self.tree[0]
        graph, kept = dict(io.load(self.name("graph", 0, parts.box(position)))), [np.zeros(0, np.int64)]
        for offset in neighbours(self.joined, self.connectivity):
            box = parts.neighbour(position, offset)
            (mine,) = np.nonzero(self._inside(graph["far"], box))
            if not len(mine):
                continue
            other = io.load(self.name("graph", 0, box))
            names = other["name"]  # They are sorted.
            places = np.searchsorted(names, graph["name"][mine])
            if places[-1] >= len(names) or not np.array_equal(names[places], graph["name"][mine]):
                raise SourceChangedError
            pairs = graph["node"][mine] << 32 | other["node"][places]
            order = np.lexsort((graph["cost"][mine], ~graph["linked"][mine], pairs))
            kept.append(mine[order[np.diff(pairs[order], prepend=-1) != 0]])
        chosen = np.concatenate(kept)
        return graph | {name: graph[name][chosen] for name in CROSSINGS}

    def _united(self, graphs: list[Graph], counts: Column, box: Box) -> tuple[int, Graph, tuple[Column, Column]]:
        """Combine the children's graphs, and return the count of nodes, the graph and the links for `settle`.

        A crossing between two children becomes an edge, or a link if it joins two pieces of one basin. To save memory,
        this empties the dicts in `graphs`.
        """
        for graph, start in zip(graphs, np.cumsum(counts) - counts, strict=True):
            graph |= {name: np.where(graph[name] < 0, graph[name], graph[name] + start) for name in ("a", "b", "node")}
        whole = {name: np.concatenate([graph.pop(name) for graph in graphs]) for name in (*EDGES, *CROSSINGS)}
        is_inner = self._inside(whole["far"], box)
        (inner,) = np.nonzero(is_inner)
        inner = inner[np.argsort(whole["name"][inner], kind="stable")]
        one, other = inner[::2], inner[1::2]
        if not np.array_equal(whole["name"][one], whole["name"][other]):
            raise SourceChangedError
        a, b, linked = whole["node"][one], whole["node"][other], whole["linked"][one]
        passes = a, b, whole["cost"][one], whole["name"][one], np.zeros(len(a), np.uint64)
        whole |= {name: np.concatenate([whole[name], new[~linked]]) for name, new in zip(EDGES, passes, strict=True)}
        return int(counts.sum()), whole | {name: whole[name][~is_inner] for name in CROSSINGS}, (a[linked], b[linked])

    def _inside(self, flat: Column, box: Box) -> Column:
        return Numbering(self.tree[0].bounds, 0, True).inside(flat, box)


def graph_of(edges: Sequence[Column], crossings: Sequence[Column]) -> Graph:
    return dict(zip((*EDGES, *CROSSINGS), (*edges, *crossings), strict=True))


def settle(count: int, graph: Graph, links: tuple[Column, Column] | None = None) -> tuple[Graph, Graph]:
    """Contract a box's graph to the nodes on its faces. Each pair of nodes in `links` counts as one node.

    Returns the graph for the parent, and the fate of each node, from which `water` later works out its label.
    """
    from arrayflow.kernels.components import roots
    from arrayflow.kernels.forests import GROUND, contract

    same = np.append(np.arange(count) if links is None else roots(count, *links), GROUND)  # Index -1 is the ground.
    a, b, node = (same[graph[name]] for name in ("a", "b", "node"))
    is_open = np.zeros(count, bool)
    is_open[node] = True
    order = np.lexsort((graph["number"], graph["weight"]))
    anchors, labels, levels, kept = contract(order, a, b, graph["weight"], graph["label"], is_open)
    anchors = np.append(np.cumsum(is_open) - 1, GROUND)[np.append(anchors, GROUND)]
    a, b = a[kept], b[kept]
    # An edge to a settled node becomes an edge to the ground, with that node's label.
    label = np.where(b == GROUND, graph["label"][kept], np.where(anchors[a] == GROUND, labels[a], labels[b]))
    ends = np.maximum(anchors[a], anchors[b]), np.minimum(anchors[a], anchors[b])
    edges = *ends, graph["weight"][kept], graph["number"][kept], label
    parent = graph_of(edges, [anchors[node], *(graph[name] for name in CROSSINGS[1:])])
    fates = {"anchor": anchors[same[:-1]], "label": labels[same[:-1]], "level": levels[same[:-1]]}
    return parent | {"count": np.array(is_open.sum())}, fates


def water(fates: Table, given: Table) -> tuple[Column, Column]:
    """The label and the water level of each node of a box, from those that its parent has `given` to the open nodes."""
    anchors, labels, levels = fates["anchor"], given["label"], given["level"]
    if anchors.max(initial=-1) + 1 != len(labels):
        raise SourceChangedError
    label = np.where(anchors < 0, fates["label"], np.append(labels, np.uint64(0))[anchors])
    return label, np.maximum(fates["level"], np.append(levels, -np.inf)[anchors])
