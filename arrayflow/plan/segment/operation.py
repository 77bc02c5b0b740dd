"""The stages of `segment`: label each block, merge up a tree, hand ids back down, and write."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.digest import checksum
from arrayflow.geometry import Box, Grid, Index
from arrayflow.plan.blocks import Sizing, grid_stage, keep_or_choose
from arrayflow.plan.mask import Keep, Mask, masked
from arrayflow.plan.segment import faces
from arrayflow.plan.segment.tables import ROWS, Column, Numbering, SourceChangedError, Table
from arrayflow.runtime.operation import Cost, Operation, Part, Stage, Task, TaskIO
from arrayflow.runtime.receipts import box_key

if TYPE_CHECKING:
    from arrayflow.kernels.components import Components

FAN_IN = 32
_MOST_ELEMENTS = 2**30  # The kernel counts a block's runs in 32 bits.
_OBJECT_BYTES = 84  # for its run, and its row in each table and temporary


class Labelled(NamedTuple):
    components: Components
    rows: Table  # one for each component
    groups: Column
    boundary: dict[str, Column]  # what `faces.edges` takes
    content: Column  # a hash, to tell whether a second labelling saw the same source


@dataclass(eq=False, kw_only=True)
class Segment(Operation):
    threshold: float | None
    joined: tuple[bool, ...]
    connectivity: int
    multilabel: bool
    min_size: int
    stable: bool
    mask: Mask | None

    @property
    def numbering(self) -> Numbering:
        return Numbering(self.region, self.min_size, self.stable)

    def tile(self, given: Index | None) -> None:
        """A block holds whole stored objects. Where that is too much to label at once, it is labelled in parts."""
        sizing, chunk = self._sizing(), self.main.chunks.cell
        if given is None and sizing.peak(sizing.unit.cell) <= self.budget:
            block = part = keep_or_choose(self, sizing, None)
        else:
            block = part = self._sizing(chunk).choose(self.budget, given or sizing.unit.cell)
        while part != chunk and (
            math.prod(sizing.cut(part)) > _MOST_ELEMENTS or self._sizing(part).peak(block) > self.budget
        ):
            axis = max(range(len(part)), key=lambda a: part[a] // chunk[a])
            chunks = part[axis] // chunk[axis]
            fewer = next(n for n in range(chunks // 2, 0, -1) if chunks % n == 0)
            part = (*part[:axis], fewer * chunk[axis], *part[axis + 1 :])
        self.tiling = {"block": block, "part": part}

    def needs(self, region: Box) -> list[Part]:
        """Any id may depend on any element."""
        return [(self.sources[0], self.region), *([self.mask.needs(self.region)] if self.mask else [])]

    def stages(self, region: Box) -> list[Stage]:
        tree, source = self._tree(), self.sources[0]
        parts, blocks, top = tree[0], self._sizing().grid(self.tiling["block"]), len(tree) - 1
        memory = self._sizing(parts.cell).peak(blocks.cell)
        surface = sum(2 * self.region.size // size for size, free in zip(parts.cell, self.joined, strict=True) if free)

        def reading(grid: Grid, cost: Cost) -> Cost:
            read = source.chunks.touched_by(grid) * source.volume.spec.chunk_bytes
            return replace(cost, read=read, requests=cost.requests + source.requests(grid) + grid.count)

        def over(name: str, level: int, task: Any, requests: int) -> Stage:
            grid = tree[level]
            cost = Cost(tuple(map(min, grid.cell, self.region.shape)), None, requests=requests * tree[level - 1].count)
            return Stage(f"{name}-{level}", grid.count, lambda index: task(tree, level, grid[index]), cost)

        labelling = reading(parts, Cost(parts.cell, memory, scratch=4 * surface))
        written = region.size * self.main.dtype.itemsize
        writing = Cost(blocks.cell, memory, written=written, requests=self.main.objects.restrict(region).count)
        return [
            Stage("label", parts.count, lambda index: self._label(parts[index]), labelling),
            *(
                over("merge", level, self._merge, 3 ** sum(self.joined) if level == 1 else 1)
                for level in range(1, top + 1)
            ),
            *(over("number", level, self._number, 1) for level in range(top - 1, 0, -1)),
            grid_stage("write", blocks, region, partial(self._write, parts), reading(parts.restrict(region), writing)),
        ]

    def _tree(self) -> list[Grid]:
        """Grids from the parts up to one box. The last axes merge first, which keeps the tables short."""
        anchor = self._sizing().grid(self.tiling["block"])
        first = Box.of(anchor.cell, anchor.anchor).shift(map(int.__mul__, anchor.cells.start, anchor.cell)).start
        tree = [Grid(self.region, self.tiling["part"], first)]
        while len(tree) == 1 or tree[-1].count > 1:
            cell, room = list(tree[-1].cell), FAN_IN
            for axis, end in reversed(list(enumerate(tree[-1].cells.stop))):
                fan = max(min(end, room), 1)
                cell[axis] *= fan
                room //= fan
            tree.append(replace(tree[-1], cell=tuple(cell)))
        return tree

    def _label(self, box: Box) -> Task:
        def run(io: TaskIO) -> None:
            found, _ = self._labelled(box, io)
            table = self.numbering.summary(found.rows, found.groups)
            io.save(_name("table", 0, box), {**table, **found.boundary, "content": found.content})

        return Task(box, run, saves=(_name("table", 0, box),), detail=self._detail(box))

    def _merge(self, tree: list[Grid], level: int, box: Box) -> Task:
        children, top = tree[level - 1].restrict(box), level == len(tree) - 1

        def run(io: TaskIO) -> None:
            from arrayflow.kernels.components import neighbours

            load = functools.cache(lambda child: io.load(_name("table", level - 1, child)))
            tables = [load(child) for child in children]
            if level == 1:
                offsets = neighbours(self.joined, self.connectivity)
                found = (faces.edges(tree[0], position, offsets, load) for position in children.positions())
                tables = [{name: own[name] for name in ROWS} | edges for own, edges in zip(tables, found, strict=True)]
            table, merged = self.numbering.merge(tables, box)
            if top:
                io.figures["objects"] = int(table["count"].sum())
                self._hand_down(merged, self.numbering.start(table), level, children, io)
            else:
                io.save(_name("table", level, box), table)
                io.save(_name("merged", level, box), merged)

        saves = (
            [_name("ids", level - 1, child) for child in children]
            if top
            else [_name(n, level, box) for n in ("table", "merged")]
        )
        return Task(box, run, saves=tuple(saves), detail=(self.region, self.tiling, FAN_IN))

    def _number(self, tree: list[Grid], level: int, box: Box) -> Task:
        children = tree[level - 1].restrict(box)

        def run(io: TaskIO) -> None:
            merged, given = (dict(io.load(_name("merged", level, box))), io.load(_name("ids", level, box))["ids"])
            self._hand_down(merged, given, level, children, io)

        saves = tuple(_name("ids", level - 1, child) for child in children)
        return Task(box, run, saves=saves, detail=(self.region, self.tiling, FAN_IN))

    def _hand_down(self, merged: Table, given: Column, level: int, children: Grid, io: TaskIO) -> None:
        for child, ids in zip(children, self.numbering.hand_down(merged, given), strict=True):
            io.save(_name("ids", level - 1, child), {"ids": ids})

    def _write(self, parts: Grid, box: Box) -> Task:
        wholes = [parts.box(position) for position in parts.restrict(box).positions()]

        def paint(part: Box, io: TaskIO) -> NDArray[Any]:
            found, keep = self._labelled(part, io)
            given = io.load(_name("ids", 0, part))["ids"]
            if not np.array_equal(io.load(_name("table", 0, part))["content"], found.content):
                raise SourceChangedError
            ids = self.numbering.ids(found.rows, found.groups, given).astype(self.main.dtype)
            wanted = part.intersect(box)
            painted = found.components.paint(ids, wanted.shift(-start for start in part.start))
            fill = self.main.volume.spec.fill_value
            return masked(painted, keep[wanted.within(part)], fill) if keep is not None and fill else painted

        def run(io: TaskIO) -> None:
            if len(wholes) == 1:
                return io.write(self.main, box, paint(wholes[0], io))
            out = np.empty(box.shape, self.main.dtype)
            for part in wholes:
                out[part.intersect(box).within(box)] = paint(part, io)
            return io.write(self.main, box, out)

        return Task(box, run, writes=((self.main, box),), detail=list(map(self._detail, wholes)))

    def _labelled(self, box: Box, io: TaskIO) -> tuple[Labelled, Keep | None]:
        from arrayflow.kernels.components import label

        values, keep = self._foreground(box, io)
        components = label(values, self.joined, self.connectivity)
        numbers = np.arange(1, len(components.first) + 1, dtype=np.uint32)
        relative = tuple(-start for start in box.start)
        shared = faces.shared_faces(box, self.region, self.joined)
        planes = {name: components.paint(numbers, face.shift(relative)) for name, face in shared}
        touched = np.zeros(len(numbers) + 1, bool)
        for plane in planes.values():
            touched[plane if len(numbers) else 0] = True
        touched[0] = False
        open, first = touched[1:], self.numbering.flat(components.first, box)
        renumbered = np.cumsum(touched, dtype=np.uint32)
        boundary = {name: renumbered[plane] if len(numbers) else np.array(plane) for name, plane in planes.items()} | {
            "pieces": first[open]
        }
        if self.multilabel:
            boundary["values"] = values.flat[components.first[open]]
        rows = {
            "first": first,
            "count": ~open & (components.sizes >= self.min_size),
            "size": components.sizes,
            "open": open,
        }
        parts = (components.rows, components.starts, components.stops, components.labels, *boundary.values())
        content = np.frombuffer(
            checksum(
                "".join(checksum(np.ascontiguousarray(part).reshape(-1).data) for part in parts).encode()
            ).encode(),
            np.uint8,
        )
        return Labelled(components, rows, self.numbering.groups(first, open, box), boundary, content), keep

    def _foreground(self, box: Box, io: TaskIO) -> tuple[NDArray[Any], Keep | None]:
        """Booleans, or the labels of a multilabel source, and what a mask keeps if there is one."""
        source = self.sources[0]
        keep = self.mask.keep(box, io.trace) if self.mask else None
        nothing = np.broadcast_to(np.zeros((), source.dtype if self.multilabel else bool), box.shape)
        if self.mask and keep is None:
            return nothing, np.broadcast_to(False, box.shape)
        fill = source.fill_value
        if not (fill != 0 if self.threshold is None else fill >= self.threshold) and source.is_absent(box, io.trace):
            return nothing, keep
        data = source.read(box, io.trace)
        if self.multilabel and self.threshold is None and keep is None:
            return data, None
        inside = data != 0 if self.threshold is None else data >= self.threshold
        if keep is not None:
            inside &= keep
        return (masked(data, inside, 0) if self.multilabel else inside), keep

    def _detail(self, part: Box) -> object:
        """A domain that grows along its first axis keeps its flat indices, so only its last parts change."""
        return (part, self.region.start, self.region.shape[1:], self.tiling, part.stop[0] == self.region.stop[0])

    def _sizing(self, part: Index | None = None) -> Sizing:
        """For blocks that are labelled in parts of that shape, or else whole."""
        objects, chunks = (self.main.objects.restrict(self.region), self.sources[0].chunks.restrict(self.region))
        itemsize = max(self.sources[0].dtype.itemsize, self.main.dtype.itemsize)
        return Sizing(
            objects, chunks, itemsize, lambda shape: self._memory(shape, tuple(map(min, shape, part or shape)))
        )

    def _memory(self, block: Index, part: Index) -> int:
        """For the worst data: every other element is an object, or with multilabel every one."""
        source = self.sources[0]
        objects = _OBJECT_BYTES if self.multilabel or not self.joined[-1] else _OBJECT_BYTES // 2
        labelling = math.prod(part) * (source.dtype.itemsize + source.cast_bytes + 1 + objects)
        labelling += source.volume.read_overhead + (self.mask.memory(part) if self.mask else 0)
        return math.prod(block) * self.main.dtype.itemsize + max(labelling, self.targets[0].volume.write_overhead)


def _name(kind: str, level: int, box: Box) -> str:
    return f"{kind}-{level}/{box_key(box)}"
