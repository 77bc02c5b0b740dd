"""The stages that make meshes.

1. `mesh`: each block makes the fragments of level 0, and stores them in scratch, grouped by their objects' shards.
2. `merge` and `index`: for each shard, list the blocks that have fragments for it, with a checksum of those.
3. `write`: each shard gathers its fragments, makes the coarser levels, and writes one file.

A shard depends on its list alone, so it runs again only if one of its own objects has changed. A task that does run
again takes from its earlier scratch each fragment and level whose input is the same.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import ConfigError, PlanError
from arrayflow.expr.mask import masked
from arrayflow.formats.precomputed import meshes
from arrayflow.formats.precomputed.meshes import Level
from arrayflow.formats.precomputed.morton import locate
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.sizes import format_bytes
from arrayflow.identity.encoding import checksum, digest
from arrayflow.ops.blocks import Sizing
from arrayflow.ops.labelling.merging import scratch_name
from arrayflow.ops.labelling.tables import SourceChangedError
from arrayflow.ops.meshing.surfaces import Surfaces
from arrayflow.ops.meshing.target import MeshTarget
from arrayflow.ops.tables import pages
from arrayflow.ops.tables.records import Records
from arrayflow.ops.tables.sorting import SortedTable
from arrayflow.runtime.occupancy import Occupancy
from arrayflow.runtime.operation import Part
from arrayflow.runtime.stage import Arrays, Cost, Shard, Stage, Task, TaskIO
from arrayflow.stores.concurrency import each_result

_NODE_BYTES = 64  # for each voxel of a node: zmesh's triangles, and its tables for simplifying
_SHARD_COPIES = 6  # of its fragments of level 0, that a shard's task holds at the most
_SHARDS_TO_A_TASK = 256  # of the stage `index`
_LISTING = np.dtype([("id", "<u8"), ("place", "<u4", 4), ("source", "S32"), ("size", "<u8")])
_CORNER = ("x", "y", "z")


class Fragment(NamedTuple):
    id: int
    place: Index  # its level of detail, and its node's position
    source: str  # a checksum of what it was made from
    data: bytes


@dataclass(eq=False, kw_only=True)
class Meshing(SortedTable):
    table: MeshTarget
    surfaces: Surfaces
    axes: Index  # those of the labels that are x, y and z. Any other has one element.

    def needs(self, region: Box) -> list[Part]:
        return [(self.inputs[0], region), *([self.mask.needs(region)] if self.mask else [])]

    def stages(self, region: Box) -> list[Stage]:
        first, *merges = super().stages(region)
        count, cost = 2**self.table.hashing.shard_bits, Cost(self.region.shape, None)
        return [
            replace(first, holds_gil=True),
            *(replace(stage, name=f"merge-{level}") for level, stage in enumerate(merges, 1)),
            Stage("index", -(-count // _SHARDS_TO_A_TASK), self._indexing, merges[-1].cost, is_light=True),
            Stage("write", count, self._writing, cost, is_light=True, holds_gil=True),
        ]

    def thinned(self, occupancy: Occupancy) -> Meshing | None:
        return self._without_empty_blocks(occupancy, halo=1)

    def finish(self) -> None:
        self.table.publish()

    @property
    def _writes_rows(self) -> bool:
        return False

    @property
    def _none(self) -> Records:
        return self._listing([], (0, 0, 0))

    @property
    def _row_bytes(self) -> int:
        return 72

    def _listing(self, rows: list[tuple[int, str, int]], corner: Index) -> Records:
        """For one block: the shards that it has fragments for, with their checksum and their size."""
        columns = {
            name: np.array([row[n] for row in rows], dtype)
            for n, (name, dtype) in enumerate([("shard", "i8"), ("checksum", "S32"), ("size", "i8")])
        }
        places = {name: np.full(len(rows), n, "i8") for name, n in zip(_CORNER, corner, strict=True)}
        return Records(columns | places, ("shard", *_CORNER))

    def _sizing(self) -> Sizing:
        labels, node = self.inputs[0], self._nodes.cell

        def memory(shape: Index) -> int:
            block = math.prod(n + (axis in self.axes) for axis, n in enumerate(shape))
            held = block * (3 * labels.dtype.itemsize + labels.cast_bytes + 2) + labels.volume.read_overhead
            return held + math.prod(map(min, shape, node)) * _NODE_BYTES + (self.mask.memory(shape) if self.mask else 0)

        chunks = labels.chunks.restrict(self.region)
        return Sizing(self._nodes, chunks, labels.dtype.itemsize, memory, versioned=labels.has_chunk_versions)

    @property
    def _nodes(self) -> Grid:
        """A node holds the cubes of marching cubes whose last corner is one of its voxels."""
        lengths = dict(zip(self.axes, self.surfaces.node, strict=True))
        return Grid(self.region, tuple(lengths.get(a, 1) for a in range(self.region.ndim)), self.inputs[0].box.start)

    def _cubes(self, block: Box) -> Box:
        """The blocks at the far edges have one more layer of cubes, which closes the objects there."""
        ends = enumerate(zip(block.stop, self.region.stop, strict=True))
        return Box(block.start, (stop + (axis in self.axes and stop == last) for axis, (stop, last) in ends))

    def _corners(self, cubes: Box) -> Box:
        return Box((first - (axis in self.axes) for axis, first in enumerate(cubes.start)), cubes.stop)

    def _xyz(self, values: Index) -> Index:
        return tuple(values[axis] for axis in self.axes)

    def _detail_of(self, block: Box) -> object:
        return self._detail, self._cubes(block)

    def _first(self, box: Box) -> Task:
        task = super()._first(box)
        return replace(task, saves=(*task.saves, _fragments_name(self._xyz(box.start))))

    def _rows(self, box: Box, io: TaskIO) -> Iterator[Records]:
        corner = self._xyz(box.start)
        known = {each.source: each.data for each in _unpacked(io.peek(_fragments_name(corner)))}
        found = list(self._fragments(box, known, io))
        by_shard = defaultdict[int, list[Fragment]](list)
        for shard, each in zip(locate(self.table.hashing, [each.id for each in found])[0].tolist(), found, strict=True):
            by_shard[shard].append(each)
        packed = {shard: _packed(shard, by_shard[shard]) for shard in sorted(by_shard)}
        arrays = {name: each for own in packed.values() for name, each in own.items()}
        io.save(_fragments_name(corner), arrays, is_ranged=True)
        yield self._listing([(n, _checksum(each), each[f"{n} data"].size) for n, each in packed.items()], corner)

    def _fragments(self, block: Box, known: dict[str, bytes], io: TaskIO) -> Iterator[Fragment]:
        cubes = self._cubes(block)
        if (labels := self._labels(self._corners(cubes), io)) is None:
            return
        nodes, order = replace(self._nodes, bounds=cubes), [*self.axes, *(set(range(cubes.ndim)) - set(self.axes))]
        for position in nodes.positions():
            own = nodes.box(position)
            values = labels[self._corners(own).within(self._corners(cubes))].transpose(order)
            if not values.any():
                continue
            # A region may begin inside a node. What lies before it is then empty.
            gaps = self._xyz(tuple((a - b) % n for a, b, n in zip(own.start, nodes.anchor, nodes.cell, strict=True)))
            values = np.pad(values.reshape(values.shape[:3]), [(gap, 0) for gap in gaps])
            for number, surface in self.surfaces.marched(values):
                io.ctx.check()
                source = checksum(surface.vertices.tobytes() + surface.faces.tobytes())
                data = known.get(source) or self.surfaces.fragment(surface)
                yield Fragment(number, (0, *self._xyz(position)), source, data)

    def _labels(self, box: Box, io: TaskIO) -> NDArray[Any] | None:
        """The labels in a box, with zeros outside the region, or None if it is known to have no object."""
        view, inside = self.inputs[0], box.intersect(self.region)
        keep = self.mask.keep(inside, io.ctx) if self.mask else np.ones((), bool)
        if keep is None or (not view.fill_value and view.is_absent(inside, io.ctx)):
            return None
        found, labels = view.read(inside, io.ctx), np.zeros(box.shape, f"u{view.dtype.itemsize}")
        found = masked(found, keep & view.present(found), 0)
        if found.dtype.kind == "i" and (least := found.min()) < 0:
            raise ConfigError(f"Neuroglancer has no negative ids, but {view.volume.url} holds {least}; relabel it")
        labels[inside.within(box)] = found
        return labels

    def _indexing(self, index: int) -> Task:
        shards = range(2**self.table.hashing.shard_bits)[index * _SHARDS_TO_A_TASK :][:_SHARDS_TO_A_TASK]

        def run(io: TaskIO) -> None:
            top, found = scratch_name("rows", len(self._tree) - 1, self._tree[-1][0]), [self._none]
            for page in pages.load(top, self._none, io):
                found.append(page.picked(slice(*np.searchsorted(page.columns["shard"], [shards.start, shards.stop]))))
                found[-1] = found[-1].join(found[-1:])  # a copy, so that the page can go
            rows = self._none.join(found)
            for shard in shards:
                io.save(f"index/{shard}", rows.picked(rows.columns["shard"] == shard).arrays())

        saves, detail = tuple(f"index/{shard}" for shard in shards), (self._detail, self._tree, index)
        return Task(self.region, run, saves=saves, detail=detail, shard=Shard(str(index), is_whole=True))

    def _writing(self, shard: int) -> Task:
        key, name = self.table.key(shard), f"levels/{shard}"

        def run(io: TaskIO) -> None:
            known, coarse = defaultdict[str, list[Fragment]](list), list[Fragment]()
            for each in _unpacked(io.peek(name)):
                known[each.source].append(each)
            objects, heads = {}, {}
            for number, group in itertools.groupby(sorted(self._gathered(shard, io)), lambda each: each.id):
                io.ctx.check()
                finest = list(group)
                source = digest([each[:3] for each in finest])
                coarse += (own := known.get(source) or self._coarser(finest, source))
                objects[number], heads[number] = self._object([*finest, *own])
            io.save(name, _packed(shard, coarse))
            io.figures["objects"] = len(objects)
            sharding = meshes.sharding(self.table.hashing)
            contents = [(key, bytes(sharding.pack(objects.items(), 0, heads)))] if objects else []
            io.publish(self.table, contents, bytes(sharding.pack([], 0)))

        return Task(
            self.region,
            run,
            saves=(name,),
            detail=(self._detail, shard),
            shard=Shard(key.removesuffix(".shard"), is_whole=True),
            tabulates=self.region,
            files=(key,),
        )

    def _gathered(self, shard: int, io: TaskIO) -> Iterator[Fragment]:
        columns = self._none.of(io.load(f"index/{shard}")).columns
        if (needed := _SHARD_COPIES * int(columns["size"].sum())) > self.budget:
            raise PlanError(
                f"a shard of these meshes needs {format_bytes(needed)}, but a task's budget is "
                f"{format_bytes(self.budget)}; pass more memory=, or a higher shard_bits= with overwrite=True"
            )

        def fetched(row: int) -> Arrays:
            name = _fragments_name(tuple(int(columns[each][row]) for each in _CORNER))
            found = io.peek(name, list(_packed(shard, [])))
            if _checksum(found) != columns["checksum"][row].decode():
                raise SourceChangedError
            return found

        for arrays in each_result(fetched, range(len(columns["size"])), self.table.store.read_concurrency):
            yield from _unpacked(arrays)

    def _coarser(self, finest: list[Fragment], source: str) -> list[Fragment]:
        levels = self.surfaces.coarser({each.place[1:]: each.data for each in finest})
        return [
            Fragment(finest[0].id, (number, *position), source, data)
            for number, level in enumerate(levels, 1)
            for position, data in level.items()
        ]

    def _object(self, fragments: list[Fragment]) -> tuple[bytes, int]:
        levels: list[Level] = [{} for _ in range(fragments[-1].place[0] + 1)]
        for each in fragments:
            levels[each.place[0]][each.place[1:]] = each.data
        # Positions count voxel centres from the labels' first, and the first cube begins one before that.
        return meshes.encoded(levels, self.surfaces.node, (-1, -1, -1), math.sqrt(self.surfaces.simplify))


def _fragments_name(corner: Index) -> str:
    return "fragments/" + "_".join(map(str, corner))


def _packed(shard: int, fragments: Iterable[Fragment]) -> dict[str, NDArray[Any]]:
    fragments = list(fragments)
    listing = np.array([(*each[:3], len(each.data)) for each in fragments], _LISTING)
    data = np.frombuffer(b"".join(each.data for each in fragments), np.uint8)
    return {f"{shard} listing": listing.view(np.uint8), f"{shard} data": data}


def _unpacked(arrays: Arrays) -> Iterator[Fragment]:
    for name in [name for name in arrays if name.endswith("listing")]:
        listing, data = arrays[name].view(_LISTING), arrays[name.replace("listing", "data")].tobytes()
        for (number, place, source, size), end in zip(listing.tolist(), listing["size"].cumsum().tolist(), strict=True):
            yield Fragment(number, tuple(place.tolist()), source.decode(), data[end - size : end])


def _checksum(arrays: Arrays) -> str:
    return checksum(b"".join(each.tobytes() for each in arrays.values()))
