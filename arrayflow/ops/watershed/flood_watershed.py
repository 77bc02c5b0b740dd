"""The watersheds in which some basins overflow into others: the one with `seeds`, and the one with `min_depth`."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from arrayflow.array.casting import cast
from arrayflow.geometry import Box, Index
from arrayflow.ops.labelling import faces
from arrayflow.ops.labelling.global_ids import Found, GlobalIds
from arrayflow.ops.labelling.merging import scratch_name
from arrayflow.ops.labelling.rims import from_rims, rims
from arrayflow.ops.labelling.tables import Column, Numbering, Table
from arrayflow.ops.labelling.tree import Shaping
from arrayflow.ops.watershed.flooding import Flooding, Graph, graph_of, settle, water
from arrayflow.ops.watershed.terrain import SteepestDescent, Terrain
from arrayflow.runtime.stage import Stage, TaskIO

if TYPE_CHECKING:
    from arrayflow.kernels.components import Components, Painted

_NODE_BYTES, _CROSSING_BYTES = 240, 160
_FACE_ELEMENTS = 1  # elements on a face for each row that goes up the tree, in noisy data


@dataclass(eq=False, kw_only=True)
class FloodWatershed(SteepestDescent):
    """A watershed that finds the basins of each part by descent, and then floods them as `flooding.py` describes."""

    @abstractmethod
    def _sources(self, terrain: Terrain, pieces: Painted, part: Box) -> tuple[Column, Column, Column]:
        """The pieces from which water starts, with the weight and the label of each one's edge to the ground."""

    def _flooding(self, prefix: str = "") -> Flooding:
        tree = Shaping(self.region.shape, self.joined, True, self.budget, _FACE_ELEMENTS).tree(self.parts)
        return Flooding(tree, self.joined, self.connectivity, prefix)

    def _flood(self, prefix: str = "", on_lakes: bool = False) -> list[Stage]:
        flooding = self._flooding(prefix)

        def descend(position: Index, io: TaskIO) -> None:
            part = self.parts.box(position)
            terrain = self._terrain(part, io, self._lakes(part, io) if on_lakes else None)
            pieces, graph = self._graph(terrain, part)
            parent, fates = settle(len(pieces.first), graph)
            io.save(flooding.name("graph", 0, part), parent)
            io.save(flooding.name("pieces", 0, part), fates | {"pieces": pieces.labels})

        kinds = f"{prefix}graph", f"{prefix}pieces"
        first = self._over_parts(f"{prefix}descend", descend, kinds, not on_lakes, 4 * self.region.size)
        return [first, *flooding.stages()]

    def _flooded(self, part: Box, io: TaskIO, prefix: str = "") -> tuple[Column, Column, Column]:
        """The part's array of pieces, numbered from 1, and the label and the water level of each piece.

        Index 0 of the labels and the levels is for the elements that belong to no piece.
        """
        stored, given = (io.load(scratch_name(prefix + kind, 0, part)) for kind in ("pieces", "water"))
        labels, levels = water(stored, given)
        return stored["pieces"], np.insert(labels, 0, 0), np.insert(levels, 0, np.inf)

    def _lakes(self, part: Box, io: TaskIO) -> Column:
        """The heights of a part and its halo after the stage "fill" has raised them to the water level."""
        box = part.grow(self.halo)
        heights: Column = np.full(box.shape, np.nan, self._floats)
        heights[part.within(box)] = io.load(scratch_name("lakes", 0, part))["heights"]
        for position in self.parts.restrict(box).positions():
            if (other := self.parts.box(position)) != part:
                table, wanted = io.load(scratch_name("shores", 0, other)), other.intersect(box)
                heights[wanted.within(box)] = from_rims(table, other, self.halo, wanted)
        return np.asarray(heights)

    def _graph(self, terrain: Terrain | None, part: Box) -> tuple[Painted, Graph]:
        from arrayflow.kernels import descent, forests
        from arrayflow.kernels.components import Painted

        none, no_weights = np.zeros(0, np.int64), np.zeros(0)
        if terrain is None:
            edges: list[Column] = [none, none, no_weights, none, none.astype(np.uint64)]
            graph = graph_of(edges, (none, none, no_weights, none, none.astype(bool)))
            return Painted(np.zeros(part.shape, np.uint8), none, none), graph
        numbering, seeds, steps = Numbering(self.region, 0, True), terrain.seeds, terrain.steps
        pieces = descent.components(terrain.of(terrain.links, part), self._offsets, descent.INSIDE)
        placed = np.zeros(terrain.box.size, np.uint32)
        terrain.of(placed, part)[...] = pieces.labels
        shared = terrain.heights, terrain.weights, terrain.exits, steps

        def in_domain(numbers: Column) -> Column:
            owner, step = np.divmod(numbers, forests.STEPS)
            return np.asarray(numbering.flat(owner, terrain.box) * forests.STEPS + step)

        def nodes(at: Column) -> Column:
            return np.asarray(placed[at].astype(np.int64) - 1)

        sources, floors, labels = self._sources(terrain, pieces, part)
        parents = np.arange(len(pieces.first) + 1, dtype=np.uint32)
        if seeds is not None:  # No edge between two seeds is ever taken.
            parents[sources + 1] = sources[:1] + 1
        numbers, weights = forests.spanning(placed, parents, *shared)
        owners, ground = numbers // forests.STEPS, np.full(len(sources), forests.GROUND)
        passes = nodes(owners), nodes(owners + steps[numbers % forests.STEPS]), weights, in_domain(numbers)
        own = (*passes, np.zeros(len(numbers), np.uint64)), (sources, ground, floors, ground, labels)
        edges = [np.concatenate(pair) for pair in zip(*own, strict=True)]

        on_face = np.zeros(terrain.box.size, bool)
        for _, face in faces.shared_faces(part, self.region, self.joined):
            terrain.of(on_face, face)[...] = terrain.of(placed, face) > 0
        near, far, numbers, weights, linked = forests.leaving(np.flatnonzero(on_face), placed, terrain.links, *shared)
        order = np.argsort(numbers)
        if seeds is not None:
            order = order[(seeds[near[order]] == 0) | (seeds[far[order]] == 0)]
        crossings = nodes(near), numbering.flat(far, terrain.box), weights, in_domain(numbers), linked
        return pieces, graph_of(edges, [column[order] for column in crossings])

    def _part_memory(self, part: Index) -> int:
        """In the worst case every second element is a minimum."""
        across = sum(math.comb(sum(self.joined) - 1, n) * 2**n for n in range(self.connectivity))
        crossings = across * faces.surface(part, self.region.shape, self.joined)
        return self._terrain_memory(part) + math.prod(part) * (20 + _NODE_BYTES // 2) + crossings * _CROSSING_BYTES


@dataclass(eq=False, kw_only=True)
class DeepBasins(FloodWatershed, GlobalIds):
    """The watershed with `min_depth`.

    Each piece is a source whose water starts `min_depth` above its floor. A piece that other water reaches below that
    level takes the other water's label.
    """

    min_depth: float

    def stages(self, region: Box) -> list[Stage]:
        return [*self._flood(), *self._labelling(region, (False, False), 0)]

    def _sources(self, terrain: Terrain, pieces: Painted, part: Box) -> tuple[Column, Column, Column]:
        from arrayflow.kernels.descent import least

        count = len(pieces.first)
        floors = least(pieces.labels.reshape(-1), terrain.of(terrain.heights, part).reshape(-1), count)
        with np.errstate(over="ignore"):
            starts = np.maximum(floors + self.min_depth, np.nextafter(floors, np.inf))
        return np.arange(count), starts, self.numbering.flat(pieces.first, part).astype(np.uint64) + 1

    def _find(self, position: Index, io: TaskIO) -> Found:
        part = self.parts.box(position)
        basins, values = self._basins(part, io)
        border = faces.border_of(basins, part, self.region, self.joined)
        border.arrays["values"] = values.flat[basins.first[border.open]]
        return Found(basins, border)

    def _find_again(self, position: Index, saved: Table, io: TaskIO) -> Components:
        return self._basins(self.parts.box(position), io)[0]

    def _basins(self, part: Box, io: TaskIO) -> tuple[Components, Column]:
        from arrayflow.kernels.components import label

        pieces, labels, _ = self._flooded(part, io)
        values = labels[pieces]
        return label(values, self.joined, self.connectivity), values


@dataclass(eq=False, kw_only=True)
class Seeded(FloodWatershed):
    """The watershed with `seeds`.

    An element on a slope goes to the seed whose water reaches it first from below, which may not be along its steepest
    descent. So a first flood fills the basins that have no seed, which makes them lakes, and a second flood follows the
    descent on the filled heights. Affinities need only one flood.
    """

    def stages(self, region: Box) -> list[Stage]:
        if self.dropped:
            return [*self._flood(), self._writing(region, self._paint)]
        filling = self._over_parts("fill", self._fill, ("lakes", "shores"), True, 4 * self.region.size)
        return [*self._flood("lake-"), filling, *self._flood(on_lakes=True), self._writing(region, self._paint)]

    def _sources(self, terrain: Terrain, pieces: Painted, part: Box) -> tuple[Column, Column, Column]:
        assert terrain.seeds is not None
        seeds = terrain.of(terrain.seeds, part)
        labels = np.zeros(len(pieces.first) + 1, np.uint64)
        labels[pieces.labels[seeds != 0]] = seeds[seeds != 0]
        (sources,) = np.nonzero(labels[1:])
        return sources, np.full(len(sources), -np.inf), labels[1:][sources]

    def _fill(self, position: Index, io: TaskIO) -> None:
        part = self.parts.box(position)
        (pieces, labels, levels), heights = self._flooded(part, io, "lake-"), self._heights(part, io)
        lakes = np.where(labels, levels, np.nan).astype(self._floats)[pieces]
        if heights is not None:
            np.maximum(lakes, heights[part.within(part.grow(self.halo))], out=lakes)
        io.save(scratch_name("lakes", 0, part), {"heights": lakes})
        io.save(scratch_name("shores", 0, part), rims(lakes, part, self.halo))

    def _paint(self, position: Index, wanted: Box, io: TaskIO) -> Column:
        pieces, labels, _ = self._flooded(self.parts.box(position), io)
        ids = cast(labels, self.main.dtype, self.main.volume.url)
        return ids[pieces[wanted.within(Box.of(pieces.shape))]]  # type: ignore[no-any-return]
