"""The stages of `reduce`.

Tasks keep each slab's partial results in scratch, a tree
merges them, and the last stage writes the target. Where partial results would be nearly as large as the source, as
over three channels or by day of the year, each task reads what it needs and writes it directly instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.casting import cast
from arrayflow.errors import ConfigError
from arrayflow.expr.mask import masked
from arrayflow.geometry import Box, Grid
from arrayflow.geometry.grid import round_up
from arrayflow.identity.encoding import checksum
from arrayflow.ops.blocks import grid_stage
from arrayflow.ops.reduce.tiling import Tiled
from arrayflow.runtime.operation import Part
from arrayflow.runtime.receipts import box_key
from arrayflow.runtime.stage import Cost, Stage, Task, TaskIO

FAN_IN = 256

States = dict[int, NDArray[Any]]
"""By group. With no groups, all is in group 0."""


@dataclass(eq=False, kw_only=True)
class Reduce(Tiled):
    def needs(self, region: Box) -> list[Part]:
        return [
            (self._source, _joined(self._reduced, self._kept(region))),
            *([self.mask.needs(region)] if self.mask else []),
        ]

    def stages(self, region: Box) -> list[Stage]:
        slab, block = self.tiling["slab"] or None, self.tiling["block"]
        sizing = self._sizing(slab)
        blocks, memory = sizing.grid(block).restrict(self._kept(region)), sizing.peak(block)
        reads = Grid(
            self.needs(region)[0][1],
            (*(slab or round_up(self._reduced.shape, (1,) * self.rank)), *block),
            (*self._reduced.start, *blocks.anchor),
        )
        (read, requests), objects = self._source.cost(reads), self.main.objects
        held = self._bundle if slab else self._held(sizing.cut(block), self.budget - memory)
        whole = Grid(self.main.box, (held, *block)[1 - self._lead :], objects.anchor)
        written = Cost(
            whole.cell, memory, written=region.size * self.main.dtype.itemsize, requests=objects.restrict(region).count
        )
        if slab is None:
            memory += (
                (held - self._bundle)
                * blocks.restrict(Box.of(block, blocks.bounds.start)).bounds.size
                * self._state_bytes
            )
            cost = replace(written, memory=memory, read=read, requests=requests + written.requests)
            return [grid_stage("reduce", whole, region, self._direct, cost)]

        size, count, stages = self._scratch_bytes(slab), self._slabs(slab).count, list[Stage]()
        while not stages or count > FAN_IN:
            level = len(stages)
            count = -(-count // FAN_IN) if level else count
            cost = Cost(reads.cell, memory, size if level else read, 0, requests, size // FAN_IN**level)
            task = functools.partial(self._merging if level else self._partial, level, blocks)
            stages.append(Stage(f"merge-{level}" if level else "partial", count * blocks.count, task, cost))
        last = functools.partial(self._final, len(stages) - 1, count)
        return [*stages, grid_stage("combine", whole, region, last, replace(written, read=size // FAN_IN**level))]

    def _direct(self, box: Box) -> Task:
        groups, kept = self._groups(box), self._kept(box)

        def run(io: TaskIO) -> None:
            self._write(box, io, lambda: self._accumulate(self._reduced, kept, groups, io))

        if self.codes is None:
            return Task(box, run, ((self.main, box),), detail=self._reduced)
        members = np.flatnonzero((self.codes >= groups.start) & (self.codes < groups.stop))
        detail = checksum(members.tobytes() + self.codes[members].tobytes()), self._reduced.shape[1:]
        return Task(box, run, ((self.main, box),), detail=detail)

    def _partial(self, level: int, blocks: Grid, index: int) -> Task:
        node, number = divmod(index, blocks.count)
        slab, kept = self._slabs(self.tiling["slab"])[node], blocks[number]
        bundles, everything = self._bundles(0, node), range(self._group_count)

        def run(io: TaskIO) -> None:
            box = _joined(Box.of((len(everything),) * self._lead), kept)
            is_masked = self.mask is not None and self.mask.keep(box, io.ctx) is None
            states = {} if is_masked else self._accumulate(slab, kept, everything, io)
            for bundle in bundles:
                self._save(0, node, bundle, kept, states, io)

        saves = tuple(_name(0, node, bundle, kept) for bundle in bundles)
        return Task(_joined(slab, kept), run, saves=saves, detail=(node, checksum(self._codes(slab).tobytes())))

    def _merging(self, level: int, blocks: Grid, index: int) -> Task:
        node, number = divmod(index, blocks.count)
        count, kept = -(-self._slabs(self.tiling["slab"]).count // FAN_IN ** (level - 1)), blocks[number]
        children = range(node * FAN_IN, min((node + 1) * FAN_IN, count))
        holders = {child: self._bundles(level - 1, child) for child in children}
        bundles = sorted(set().union(*holders.values()))

        def run(io: TaskIO) -> None:
            for bundle in bundles:
                own = (child for child in children if bundle in holders[child])
                self._save(level, node, bundle, kept, self._gather(level - 1, own, bundle, kept, io), io)

        saves = tuple(_name(level, node, bundle, kept) for bundle in bundles)
        return Task(_joined(Box.of((1,), (node,)), kept), run, saves=saves, detail=holders)

    def _final(self, level: int, count: int, box: Box) -> Task:
        bundle, kept = self._groups(box).start // self._bundle, self._kept(box)
        nodes = [node for node in range(count) if bundle in self._bundles(level, node)]

        def run(io: TaskIO) -> None:
            self._write(box, io, lambda: self._gather(level, nodes, bundle, kept, io))

        return Task(box, run, ((self.main, box),), detail=(level, nodes))

    def _accumulate(self, slab: Box, kept: Box, groups: range, io: TaskIO) -> States:
        totals, states, source = _totals(), States(), self._source
        for tile in self._tiles(slab, kept.size, groups):
            box = _joined(tile, kept)
            data = source.read_in_any_order(box, io.ctx)
            if source.meaning:
                data = source.meaning.replaced(data, np.nan if self.nodata is None else self.nodata)
            codes = self._codes(tile)
            for group in (group for group in np.unique(codes).tolist() if group in groups):
                rows = data if (codes == group).all() else data[codes == group]
                if group not in states:
                    states[group] = totals.start(self.method, source.dtype, kept.size, self.nodata)
                totals.add(self.method, states[group], rows.reshape(-1, kept.size), self.nodata)
        return states

    def _tiles(self, slab: Box, width: int, groups: range) -> Iterator[Box]:
        """The parts to read one after another. Chunks that hold none of the groups are left out."""
        grid = replace(self._slabs(self._tile(width, len(groups) < self._group_count)), bounds=slab)
        if self.codes is None:
            yield from grid
            return
        codes = self._codes(slab)
        members = slab.start[0] + np.flatnonzero((codes >= groups.start) & (codes < groups.stop))
        for run in np.split(members, 1 + np.flatnonzero(np.diff((members - grid.anchor[0]) // grid.cell[0]))):
            yield from grid.restrict(slab.with_axis(0, run[0], run[-1] + 1)) if run.size else ()

    def _save(self, level: int, node: int, bundle: int, kept: Box, states: States, io: TaskIO) -> None:
        own = {str(group): states[group] for group in sorted(states) if group // self._bundle == bundle}
        io.save(_name(level, node, bundle, kept), own)

    def _gather(self, level: int, nodes: Iterable[int], bundle: int, kept: Box, io: TaskIO) -> States:
        states: States = {}
        for node in nodes:
            for group, state in io.load(_name(level, node, bundle, kept)).items():
                if int(group) in states:
                    _totals().merge(self.method, states[int(group)], state, self.nodata)
                else:
                    states[int(group)] = state.copy()
        return states

    def _write(self, box: Box, io: TaskIO, compute: Callable[[], States]) -> None:
        totals, spec, url = _totals(), self.main.volume.spec, self.main.volume.url
        keep = self.mask.keep(box, io.ctx) if self.mask else np.ones((), bool)
        if keep is None:
            return io.write(self.main, box, spec.all_fill(box.shape))
        states, groups, width = compute(), self._groups(box), self._kept(box).size
        values = np.empty((len(groups), width), self.dtype)
        for row, group in enumerate(groups):
            state = (
                states.pop(group)
                if group in states
                else totals.start(self.method, self._source.dtype, width, self.nodata)
            )
            try:
                values[row] = totals.finish(self.method, state, self.dtype)
            except OverflowError:
                raise ConfigError(f"a sum for {url} is beyond {self.dtype}; reduce astype('float64') of it") from None
        result = masked(values.reshape(box.shape), keep, np.zeros((), self.dtype))
        return io.write(
            self.main, box, masked(cast(result, spec.dtype, url, rounding=self.rounding), keep, spec.fill_value)
        )

    def _bundles(self, level: int, node: int) -> list[int]:
        """Those that a node of the tree has scratch for."""
        slabs, span = self._slabs(self.tiling["slab"]), FAN_IN**level
        if self.codes is None:
            return [0]
        codes = self._codes(slabs[node * span].hull(slabs[min((node + 1) * span, slabs.count) - 1]))
        return [int(bundle) for bundle in np.unique(codes[codes >= 0] // self._bundle)]


def _totals() -> ModuleType:
    from arrayflow.kernels import totals  # Numba is slow to import.

    return totals


def _joined(first: Box, rest: Box) -> Box:
    return Box((*first.start, *rest.start), (*first.stop, *rest.stop))


def _name(level: int, node: int, bundle: int, kept: Box) -> str:
    return f"level-{level}/{node}/{bundle}/{box_key(kept)}"
