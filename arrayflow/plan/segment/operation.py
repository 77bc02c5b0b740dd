"""The stages of `segment`: label each block, merge the blocks, and write."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.digest import checksum
from arrayflow.geometry import Box, Grid, Index
from arrayflow.plan.blocks import Sizing, grid_stage, keep_or_choose
from arrayflow.plan.mask import Mask, masked
from arrayflow.plan.segment import faces
from arrayflow.plan.segment.merging import SCRATCH_FORMAT, Merging, scratch_name
from arrayflow.plan.segment.tables import Column, Numbering, SourceChangedError, Table
from arrayflow.plan.segment.tree import Shaping
from arrayflow.runtime.operation import Cost, Operation, Part, Stage, Task, TaskIO

if TYPE_CHECKING:
    from arrayflow.kernels.components import Components

_MOST_ELEMENTS = 2**30  # The kernel counts a block's runs in 32 bits.
_OBJECT_BYTES = 84  # for its run, and its row in each table and temporary
_PIECE_BYTES, _OWN_PIECE_BYTES = 32, 300  # for a piece on a face while it is stitched, as measured
_SLACK = 2**21  # So little is not worth refusing a small budget for.


class Labelled(NamedTuple):
    components: Components
    rows: Table  # one for each component
    groups: Column
    boundary: dict[str, Column]  # what `faces.links` takes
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
        return self._reads(self.region)

    def _reads(self, box: Box) -> list[Part]:
        return [(self.sources[0], box), *([self.mask.needs(box)] if self.mask else [])]

    def stages(self, region: Box) -> list[Stage]:
        merging, source = self._merging(), self.sources[0]
        parts, blocks = merging.tree[0], self._sizing().grid(self.tiling["block"])
        memory = self._sizing(parts.cell).peak(blocks.cell)
        surface = sum(2 * self.region.size // size for size, free in zip(parts.cell, self.joined, strict=True) if free)

        def reading(grid: Grid, cost: Cost) -> Cost:
            read = source.chunks.touched_by(grid) * source.volume.spec.chunk_bytes
            return replace(cost, read=read, requests=cost.requests + source.requests(grid) + grid.count)

        bits = 0 if self.multilabel else self.region.size // 8
        labelling = reading(parts, Cost(parts.cell, memory, scratch=4 * surface + bits))
        written = region.size * self.main.dtype.itemsize
        writing = Cost(blocks.cell, memory, written=written, requests=self.main.objects.restrict(region).count)
        if self.multilabel:
            writing = reading(parts.restrict(region), writing)
        else:
            writing = replace(writing, requests=writing.requests + 3 * parts.restrict(region).count)
        return [
            Stage("label", parts.count, lambda index: self._label(parts[index]), labelling),
            *merging.stages(),
            grid_stage("write", blocks, region, partial(self._write, merging), writing),
        ]

    def _merging(self) -> Merging:
        blocks = self._sizing().grid(self.tiling["block"])
        first = Box.of(blocks.cell, blocks.anchor).shift(map(int.__mul__, blocks.cells.start, blocks.cell)).start
        shaping = Shaping(self.region.shape, self.joined, self.stable, self.budget)
        tree = shaping.tree(Grid(self.region, self.tiling["part"], first))
        return Merging(tree, self.numbering, self.joined, self.connectivity)

    def _label(self, box: Box) -> Task:
        table_name, bits_name = scratch_name("table", 0, box), scratch_name("bits", 0, box)

        def run(io: TaskIO) -> None:
            values = self._foreground(box, io)
            found = self._labelled(values, box)
            table = self.numbering.summary(found.rows, found.groups)
            io.save(table_name, {**table, **found.boundary, "content": found.content})
            if not self.multilabel:
                # One bit for each element spares reading the source again.
                bits = np.packbits(values) if len(found.groups) else np.zeros(0, np.uint8)
                io.save(bits_name, {"bits": bits}, carrying=self._reads(box))

        saves = (table_name,) if self.multilabel else (table_name, bits_name)
        return Task(box, run, saves=saves, detail=self._detail(box))

    def _write(self, merging: Merging, box: Box) -> Task:
        parts = merging.tree[0]
        wholes = {parts.box(position): position for position in parts.restrict(box).positions()}

        def paint(part: Box, io: TaskIO) -> NDArray[Any]:
            found = self._labelled(self._foreground_again(part, io), part)
            table = io.load(scratch_name("table", 0, part))
            if not np.array_equal(table["content"], found.content):
                raise SourceChangedError
            given = merging.ids(wholes[part], table["open"], io)
            ids = self.numbering.ids(found.rows, found.groups, given).astype(self.main.dtype)
            wanted = part.intersect(box)
            painted = found.components.paint(ids, wanted.shift(-start for start in part.start))
            fill = self.main.volume.spec.fill_value
            if not (self.mask and fill):
                return painted
            keep = self.mask.keep(wanted, io.trace)
            return masked(painted, np.zeros((), bool) if keep is None else keep, fill)

        def run(io: TaskIO) -> None:
            if len(wholes) == 1:
                return io.write(self.main, box, paint(next(iter(wholes)), io))
            out = np.empty(box.shape, self.main.dtype)
            for part in wholes:
                out[part.intersect(box).within(box)] = paint(part, io)
            return io.write(self.main, box, out)

        return Task(box, run, writes=((self.main, box),), detail=list(map(self._detail, wholes)))

    def _labelled(self, values: NDArray[Any], box: Box) -> Labelled:
        from arrayflow.kernels.components import label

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
        return Labelled(components, rows, self.numbering.groups(first, open, box), boundary, content)

    def _foreground_again(self, box: Box, io: TaskIO) -> NDArray[Any]:
        if self.multilabel:
            return self._foreground(box, io)
        if not len(bits := io.load(scratch_name("bits", 0, box))["bits"]):
            return np.broadcast_to(False, box.shape)
        return np.unpackbits(bits, count=box.size).view(bool).reshape(box.shape)

    def _foreground(self, box: Box, io: TaskIO) -> NDArray[Any]:
        """Booleans, or the labels of a multilabel source."""
        source = self.sources[0]
        keep = self.mask.keep(box, io.trace) if self.mask else None
        nothing = np.broadcast_to(np.zeros((), source.dtype if self.multilabel else bool), box.shape)
        if self.mask and keep is None:
            return nothing
        fill = source.fill_value
        if not (fill != 0 if self.threshold is None else fill >= self.threshold) and source.is_absent(box, io.trace):
            return nothing
        data = source.read(box, io.trace)
        if self.multilabel and self.threshold is None and keep is None:
            return data
        inside = data != 0 if self.threshold is None else data >= self.threshold
        if keep is not None:
            inside &= keep
        return masked(data, inside, 0) if self.multilabel else inside

    def _detail(self, part: Box) -> object:
        """A domain that grows along its first axis keeps its flat indices, so only its last parts change."""
        is_last = part.stop[0] == self.region.stop[0]
        return SCRATCH_FORMAT, part, self.region.start, self.region.shape[1:], self.tiling, is_last

    def _sizing(self, part: Index | None = None) -> Sizing:
        """For blocks that are labelled in parts of that shape, or else whole."""
        objects, chunks = (self.main.objects.restrict(self.region), self.sources[0].chunks.restrict(self.region))
        itemsize = max(self.sources[0].dtype.itemsize, self.main.dtype.itemsize)
        return Sizing(
            objects,
            chunks,
            itemsize,
            lambda shape: self._memory(shape, tuple(map(min, shape, part or shape))),
            versioned=self.sources[0].has_chunk_versions,
        )

    def _memory(self, block: Index, part: Index) -> int:
        """For the worst data: every other element is an object, or with multilabel every one."""
        source = self.sources[0]
        objects = _OBJECT_BYTES if self.multilabel or not self.joined[-1] else _OBJECT_BYTES // 2
        labelling = math.prod(part) * (source.dtype.itemsize + source.cast_bytes + 1 + objects)
        labelling += source.volume.read_overhead + (self.mask.memory(part) if self.mask else 0)
        painting = math.prod(block) * self.main.dtype.itemsize + max(labelling, self.targets[0].volume.write_overhead)
        return max(painting, self._stitching_memory(part))

    def _stitching_memory(self, part: Index) -> int:
        """For the worst data again. A part's task then holds the pieces on the faces of all its neighbours."""
        sides = [(n, whole) for n, whole, free in zip(part, self.region.shape, self.joined, strict=True) if free]
        around = math.prod(min(-(-whole // max(n, 1)), 3) for n, whole in sides)
        surface = min(sum(2 * math.prod(part) // n for n, whole in sides if 0 < n < whole), math.prod(part))
        pieces = surface if self.multilabel else surface // 2
        each = _PIECE_BYTES * (2 if self.multilabel and self.connectivity > 1 else 1)
        return pieces * (around * each + _OWN_PIECE_BYTES) - _SLACK
