"""The operation that computes blocks of a node and stores them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

from arrayflow.array.view import Part, View
from arrayflow.expr.functions import UserFunction, functions_of
from arrayflow.expr.graph import Graph, Wanted, placings
from arrayflow.expr.mapping import MapBlocks
from arrayflow.expr.mask import Mask
from arrayflow.expr.node import Node, Read, Values, with_item
from arrayflow.expr.storing import AsStored
from arrayflow.expr.volume import Computed, node_of_view
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.estimates import Costs, estimated, summed
from arrayflow.geometry.grid import round_up
from arrayflow.ops.blocks import Sizing, grid_stage, keep_or_choose
from arrayflow.runtime.claims import stored_tiling
from arrayflow.runtime.occupancy import Occupancy
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.stage import Cost, Idleness, Reading, Stage, Task, TaskIO

_TILE_BYTES = 2**22


@dataclass(eq=False, kw_only=True)
class Write(Operation):
    """Each task computes one block of `node`, in tiles if that saves memory, and writes it to the target.

    Writes that read the same arrays can be joined into one pass. Their tasks then run together and share their reads
    and their common nodes, while each keeps its own receipts.
    """

    node: Node
    stage_name: str = "compute"
    mapping: Node | None = None
    """The node of the builder's own function, if it has one. That function gets whole blocks."""
    others: list[Write] = field(default_factory=list)
    """For the first write of a pass: the rest of it."""
    leader: Write | None = None
    is_pinned: bool = False  # whether the user chose its blocks
    writes_tiles: ClassVar[bool] = True  # False if it writes only when its whole block is done
    may_overwrite: ClassVar[bool] = True
    fuses_sources: ClassVar[bool] = True

    @classmethod
    def mapping_node(cls, own: Mapping[str, Any]) -> Callable[..., MapBlocks]:
        """What makes the node for its function, given its own fields."""
        return MapBlocks

    @property
    def function(self) -> UserFunction | None:
        return self.mapping.function if self.mapping else None

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.roots)

    @property
    def roots(self) -> list[Node]:
        return [self.node]

    @property
    def domain(self) -> Grid:
        """The smallest blocks that there can be. Like all boxes of nodes, they count from zero."""
        objects, start = self.main.objects, self.main.box.start
        anchor = tuple(map(int.__sub__, objects.anchor, start))
        # A function makes a new axis all at once, so no block may cut one.
        whole = round_up(tuple(map(int.__sub__, self.node.shape, anchor)), objects.cell)
        axes = self.mapping.whole_axes if self.mapping else ()
        return Grid(self.node.box, tuple(whole[a] if a in axes else n for a, n in enumerate(objects.cell)), anchor)

    @property
    def layout(self) -> tuple[Grid, Index, int]:
        """The domain's cells that read no chunk twice, its halo, and the bytes for each of its elements."""
        return self.node.grid, self.node.halo, self.node.density

    def wanted(self, box: Box) -> Wanted:
        """What a box of the domain takes of the roots."""
        return [(self.node, box)]

    def in_domain(self, box: Box) -> Box:
        """The box of the domain that a box of the target is made from."""
        return box.shift(-first for first in self.main.box.start)

    def in_target(self, blocks: Grid) -> Grid:
        start = self.main.box.start
        return Grid(self.main.box, blocks.cell, tuple(map(int.__add__, blocks.anchor, start)))

    def writes(self, box: Box) -> tuple[Part, ...]:
        """What the task for a box of the first target writes."""
        return ((self.main, box),)

    def extent(self, box: Box) -> object:
        """What the function gets for a box of the target. A task runs again if that changes, as when an input grows."""
        return self.mapping.blocking.reach(box) if isinstance(self.mapping, MapBlocks) else None

    def held_bytes(self, block: Index, tile: Index) -> int:
        """What a task takes besides evaluating a tile."""
        return self.node.mask.memory(tile) if isinstance(self.node, AsStored) and self.node.mask else 0

    def working_bytes(self, tile: Box) -> int:
        """What its sink takes for a moment, for one tile."""
        return 0

    def sink(self, box: Box, io: TaskIO) -> Sink:
        return Sink(self, io)

    def needs(self, region: Box) -> list[Part]:
        captured = [each for view in self.sources for function in functions_of(view) for each in function.captured]
        return [*self.graph.reach(self.wanted(self.in_domain(region))), *((view, view.box) for view in captured)]

    def tile(self, given: Index | None) -> None:
        """Choose the blocks, or take those that the user asked for."""
        self.is_pinned = given is not None
        keep_or_choose(self, self.sizing(), given)

    def sizing(self) -> Sizing:
        return self._pass.sizing()

    def stages(self, region: Box) -> list[Stage]:
        joint, block = (self.leader or self)._pass, self.tiling["block"]
        blocks, tile = replace(self.domain, cell=block), joint.tile(block)
        read, requests = (0, 0) if self.leader else joint.cost(blocks.restrict(self.in_domain(region)), tile)
        parts = self.writes(region)
        size = sum(box.size * view.dtype.itemsize for view, box in parts)
        stored = sum(view.objects.restrict(box).count for view, box in parts)
        cost = Cost(block, joint.sizing(tile).peak(block), read, size, requests + stored)
        cost = replace(cost, written=0, scratch=size) if self.is_intermediate else cost
        task = functools.partial(self._task, tile)
        stage = grid_stage(self.stage_name, self.in_target(blocks), region, task, cost)
        own = blocks.restrict(self.in_domain(region))
        is_plain = type(self).sink is Write.sink and isinstance(self.node, AsStored)
        idleness = Idleness(own.cells, functools.partial(self._is_idle, own)) if is_plain else None
        return [replace(stage, place=own.cells, idleness=idleness, readings=lambda: self._readings(own, tile))]

    @property
    def runs_alone(self) -> bool:
        return super().runs_alone and not self.others

    def fused(self) -> Node | None:
        return None if self.is_pinned or self.resources else self.node

    def join(self, others: Sequence[Operation]) -> list[Operation]:
        taken: list[Write] = []
        pending, count = [other for other in others if isinstance(other, Write)], -1
        while count < len(taken):  # One that is taken may read an array that another needs.
            count = len(taken)
            for other in [each for each in pending if each not in taken]:
                if _Pass([self, *taken]).takes(other):
                    taken.append(other)
        taken = [each for each in pending if each in taken]
        if taken:
            self.others, sizing = taken, _Pass([self, *taken]).sizing()
            vars(self).pop("_pass", None)
            # The blocks that one of them already has receipts for are kept, if they suit the others.
            keeper = next((each for each in (self, *taken) if stored_tiling(each)), self)
            block = keep_or_choose(keeper, sizing, None)
            for each in (self, *taken):
                each.tiling, each.leader = {"block": block}, None if each is self else self
        elif self.is_intermediate and not self.is_pinned:
            self.tile(None)  # Only now does it have its place, where its earlier blocks are noted.
        return list(taken)

    def run_together(self, tasks: Sequence[tuple[Operation, Task, TaskIO]]) -> None:
        members = [(operation, task.box, io) for operation, task, io in tasks if isinstance(operation, Write)]
        _run(members, (self.leader or self)._pass.tile(self.tiling["block"]))

    @cached_property
    def _pass(self) -> _Pass:
        return _Pass([self, *self.others])

    def _is_idle(self, blocks: Grid, cells: Box, occupancy: Occupancy) -> bool:
        node, box = self.node, cells.scale(blocks.cell).shift(blocks.anchor).intersect(blocks.bounds)
        assert isinstance(node, AsStored)
        is_blank = occupancy.is_masked(node.mask, box.shift(node.spec.origin))
        if not is_blank and node.fill is not None and self.main.spec.is_fill(node.spec.filled(())):
            is_blank = all(occupancy.is_absent(*part) for part in self._unmasked.reads([(node.inputs[0], box)]))
        return is_blank and occupancy.is_unwritten(self.main, box.shift(self.main.box.start))

    @cached_property
    def _unmasked(self) -> Graph:
        return Graph(self.node.inputs[:1])

    def _readings(self, blocks: Grid, tile: Index) -> Iterator[Reading]:
        cell, halo = tuple(map(min, tile, blocks.cell)), self.layout[1]
        tiles = Grid(blocks.bounds, cell, blocks.anchor if cell == blocks.cell else self._pass.tile_anchor)

        def reads(box: Box) -> dict[View, Box]:
            found: dict[View, Box] = {}
            for view, part in self.graph.reads(self.wanted(box)):
                found[view] = part.hull(found.get(view, part))
            return found

        def under(view: View, task: Task) -> Box:
            return reads(self.in_domain(task.box)).get(view, Box(view.box.start, view.box.start))

        whole, second = (
            reads(blocks.bounds),
            tuple(a + (b - a > 2) for a, b in zip(tiles.cells.start, tiles.cells.stop, strict=True)),
        )
        for view, part in reads(tiles.box(second)).items():
            if view.box.shape == self.domain.bounds.shape and any(halo):
                anchor = tuple(map(int.__add__, tiles.anchor, view.box.start))
                grid, margin = Grid(blocks.bounds.shift(view.box.start), cell, anchor), halo
            else:  # It may be sliced, turned or reduced on the way. What one whole tile reads stands for all.
                grid, margin = Grid(whole[view], part.shape, part.start), (0,) * part.ndim
            yield Reading(view, grid, margin, functools.partial(under, view))

    def _task(self, tile: Index, box: Box) -> Task:
        def run(io: TaskIO) -> None:
            if self.in_place:
                io.update(self.main, box, lambda part, values: self._changed(part, values, io))
            else:
                _run([(self, box, io)], tile)

        detail = self.extent(box)
        if any(isinstance(view.volume, Computed) for view in self.sources):
            detail = detail, self.graph.geometry(self.wanted(self.in_domain(box)))
        return Task(box, run, writes=self.writes(box), detail=detail)

    def _changed(self, box: Box, values: Values, io: TaskIO) -> Values:
        given = {leaf.key: values for leaf in self.graph.leaves if is_same(leaf.view, self.main)}
        (changed,) = self.graph.evaluate(self.wanted(self.in_domain(box)), io.ctx, given=given)
        return changed


class Sink:
    """Takes the tiles of one task."""

    def __init__(self, operation: Write, io: TaskIO) -> None:
        self.operation, self.io = operation, io

    def add(self, tile: Box, values: Iterator[Values]) -> None:
        """`values` gives those that `wanted` asked for, and must be taken that far."""
        main = self.operation.main
        self.io.write(main, tile.shift(main.box.start), next(values))

    def close(self) -> None:
        pass


def _run(members: Sequence[tuple[Write, Box, TaskIO]], tile: Index) -> None:
    first, _, io = members[0]
    graph, ctx = first.graph, io.ctx
    if len(members) > 1:
        graph, ctx = Graph([root for each, _, _ in members for root in each.roots]), io.ctx.shared()
        files = {name: version for _, _, each in members for name, version in each.ctx.files().items()}
        ctx.files = lambda: files
    elif (source := _copied(first)) and io.ctx.spare >= 2 * members[0][1].size * source.dtype.itemsize:
        ctx.relay = source.relay_to(first.main)  # Encoded chunks are passed on, since there is room to hold them.
    ctx.has_halo = any(any(each.layout[1]) for each, _, _ in members)
    sinks = [(each.sink(box, own), each.in_domain(box)) for each, box, own in members]
    block = functools.reduce(Box.hull, (box for _, box in sinks))
    try:
        for part in Grid(block, tile, (first.leader or first)._pass.tile_anchor):
            parts = [(sink, box.intersect(part)) for sink, box in sinks if box.overlaps(part)]
            values = graph.evaluate([each for sink, own in parts for each in sink.operation.wanted(own)], ctx)
            for sink, own in parts:
                sink.add(own, values)
        for sink, _ in sinks:
            sink.close()
    finally:
        if ctx is not io.ctx:
            io.ctx.counts.update(ctx.counts)
            for each, _, its_io in members:
                its_io.ctx.take(ctx, each.volumes)


class _Pass:
    """The blocks, the tiles and the costs of some writes that run together."""

    def __init__(self, members: Sequence[Write]) -> None:
        self._members, self._first = members, members[0]
        self._graph = members[0].graph if len(members) == 1 else Graph([r for each in members for r in each.roots])
        # The memory of a stored mask is in `held_bytes`.
        masks = [each.node.inputs[1] for each in members if isinstance(each.node, AsStored) and each.node.mask]
        read = {i.key for node in self._graph.nodes for i in node.inputs[: 1 if isinstance(node, AsStored) else None]}
        self._free = {node.key for node in masks if isinstance(node, Read)} - read
        domains = [each.domain for each in members]
        self._unit = replace(domains[0], cell=tuple(map(math.lcm, *(each.cell for each in domains))))
        self._layouts = [each.layout for each in members]
        self._peaks: dict[Index, int] = {}

    def takes(self, other: Write) -> bool:
        first, own = self._first, other.domain
        is_plain = not any(each.mapping or each.scatters or each.in_place or each.is_pinned for each in (first, other))
        stored = {leaf.key for leaf in self._graph.leaves if not leaf.is_held}
        is_alike = (own.bounds, own.anchor, other.budget) == (self._unit.bounds, self._unit.anchor, first.budget)
        if not is_plain or not is_alike or stored.isdisjoint(leaf.key for leaf in other.graph.leaves):
            return False
        sizing = _Pass([*self._members, other]).sizing()
        return sizing.peak(sizing.unit.cell) <= first.budget

    def sizing(self, tile: Index | None = None) -> Sizing:
        first, leaves = self._first, [leaf for leaf in self._graph.leaves if leaf.key not in self._free]
        overhead = max(
            [
                *(target.volume.write_overhead for each in self._members for target in each.targets),
                *(leaf.view.volume.read_overhead for leaf in leaves),
            ]
        )

        def memory(block: Index) -> int:
            own = tuple(map(min, tile or self._least_tile or block, block))
            return self._peak(own) + overhead + sum(each.held_bytes(block, own) for each in self._members)

        source = _copied(first, masked=True) if len(self._members) == 1 else None
        grid = max((grid for grid, _, _ in self._layouts), key=lambda grid: math.prod(grid.cell))
        return Sizing(
            self._unit,
            grid,
            first.main.dtype.itemsize if source else max(density for _, _, density in self._layouts),
            memory,
            self._halo,
            any(leaf.view.has_chunk_versions for leaf in (leaves[:1] if first.mapping else leaves)),
            source.file_lengths if source else (),
        )

    def tile(self, block: Index) -> Index:
        """The part of a block to compute at a time."""
        if self._least_tile is None:
            return block
        tile = self._least_tile
        density = max(density for _, _, density in self._layouts)
        while growing := [
            axis for axis in range(len(tile)) if tile[axis] < min(block[axis], self._unit.bounds.shape[axis])
        ]:
            axis = max(reversed(growing), key=lambda axis: self._halo[axis] / tile[axis])
            larger = with_item(tile, axis, min(2 * tile[axis], round_up(block, tile)[axis]))
            is_wanted = self._halo[axis] or math.prod(larger) * density <= _TILE_BYTES
            if not is_wanted or self.sizing(larger).peak(block) > self._first.budget:
                break
            tile = larger
        return tile

    @cached_property
    def tile_anchor(self) -> Index:
        return self._unit.anchor if self._objects or self._least_tile is None else self._layouts[0][0].anchor

    def cost(self, blocks: Grid, tile: Index) -> tuple[int, int]:
        def cost(box: Box) -> Costs:
            return self._graph.cost([pair for each in self._members for pair in each.wanted(box)])

        is_tiled = any(map(int.__lt__, tile, blocks.cell))
        tiles = Grid(blocks.bounds, tuple(map(min, tile, blocks.cell)), self.tile_anchor) if is_tiled else blocks
        return summed(estimated(cost, tiles))

    @cached_property
    def _halo(self) -> Index:
        return tuple(map(max, zip(*(halo for _, halo, _ in self._layouts), strict=True)))

    @cached_property
    def _objects(self) -> list[Index]:
        """The cells that tiles must not cut, since each is stored at once."""
        return [each.domain.cell for each in self._members if each.writes_tiles]

    @cached_property
    def _least_tile(self) -> Index | None:
        """The smallest tile that reads no chunk twice, or None if blocks are computed whole."""
        if not self._objects:
            tile = self._layouts[0][0].cell
            least = math.prod(tile := tuple(map(min, tile, round_up(self._unit.bounds.shape, (1,) * len(tile))))) // 64
            while self._peak(tile) > self._first.budget // 2 and math.prod(tile) > max(least, 1):
                halved = [with_item(tile, a, -(-n // 2)) for a, n in enumerate(tile) if n > 1]
                tile = min(halved, key=self._peak)
            return tile
        # An expression is computed in tiles, so that its memory does not grow with its blocks.
        is_expression = all(isinstance(each.sources[0].volume, Computed) for each in self._members)
        has_function = self._first.mapping or any(isinstance(node, MapBlocks) for node in self._graph.nodes)
        if len(self._objects) == len(self._members) and (not is_expression or has_function or any(self._halo)):
            return None
        return tuple(map(math.lcm, *self._objects)) if self._is_aligned else None

    @property
    def _is_aligned(self) -> bool:
        """Whether tiles that are the targets' own objects hold whole cells of the sources."""
        tile, shape = tuple(map(math.lcm, *self._objects)), self._unit.bounds.shape
        return all(
            n >= length or (n % cell == 0 == (at - start) % cell)
            for grid, _, _ in self._layouts
            for n, length, cell, at, start in zip(tile, shape, grid.cell, grid.anchor, self._unit.anchor, strict=True)
        )

    def _peak(self, shape: Index) -> int:
        def peak(box: Box) -> int:
            wanted = [pair for each in self._members for pair in each.wanted(box)]
            return self._graph.peak(wanted, self._free) + max(each.working_bytes(box) for each in self._members)

        if shape not in self._peaks:
            self._peaks[shape] = max(map(peak, placings(shape, self._unit.bounds)))
        return self._peaks[shape]


def stored_in(target: View, node: Node, rounding: bool, mask: Mask | None) -> AsStored:
    """The node's values as a target holds them."""
    return AsStored(node, target.spec, target.volume.url, rounding, mask, node_of_view(mask.view) if mask else None)


def _copied(operation: Write, masked: bool = False) -> View | None:
    """The source, if the operation only copies one."""
    node = operation.node
    is_plain = isinstance(node, AsStored) and (masked or not node.mask)
    return node.inputs[0].view if is_plain and isinstance(node.inputs[0], Read) else None


def is_same(source: View, target: View) -> bool:
    return source.volume.url == target.volume.url and source.map == target.map and not source.casts
