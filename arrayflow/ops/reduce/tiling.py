"""How `reduce` cuts its work, so that a task fits its budget and scratch stays small beside the source."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.view import View
from arrayflow.expr.mask import Mask
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.grid import round_up
from arrayflow.ops.blocks import BLOCK_BYTES, FEWEST_TASKS, Sizing, keep_or_choose
from arrayflow.runtime.claims import stored_tiling
from arrayflow.runtime.operation import Operation

FREE_SCRATCH = 16 * 2**20
_TILE_BYTES, _RECORD_BYTES = 16 * 2**20, 400


@dataclass(eq=False, kw_only=True)
class Tiled(Operation):
    """The source's reduced axes come first, and are cut into slabs. The others are kept, and cut into blocks."""

    method: str
    rank: int  # how many axes are reduced
    codes: NDArray[np.int32] | None  # the group of each index on the first axis
    dtype: np.dtype[Any]  # of the results, before any cast
    mask: Mask | None
    rounding: bool

    def tile(self, given: Index | None) -> None:
        unit = self._sizing(None).grid(self._kept_grid(self.main.objects).cell)
        width = math.prod(map(min, map(max, unit.cell, self._kept_grid(self._source.chunks).cell), unit.bounds.shape))
        slab, kept = self._choose_slab(width), (stored_tiling(self) or {}).get("slab")
        # A grid that was chosen for a small source is given up once that has far outgrown it.
        if kept and self._is_cheap(kept) and self._memory(kept, width) <= self.budget:
            slab = kept if self._slabs(kept).count <= 16 * (self._slabs(slab).count if slab else 2) else slab
        self.tiling["slab"], self.scratch_use = slab or (), "kept" if slab else None
        keep_or_choose(self, self._sizing(slab), given and given[self._lead :])

    @property
    def _source(self) -> View:
        return self.sources[0]

    @property
    def nodata(self) -> int | None:
        """The number that stands for missing integers. Floats have NaN."""
        meaning, dtype = self._source.meaning, self._source.dtype
        return meaning.nodata(dtype) if meaning and dtype.kind != "f" else None

    @property
    def _lead(self) -> int:
        return int(self.codes is not None)

    @property
    def _reduced(self) -> Box:
        return self._source.box.take(range(self.rank))

    @property
    def _group_count(self) -> int:
        return self.main.box.shape[0] if self._lead else 1

    @property
    def _bundle(self) -> int:
        """How many groups share a stored object of the target, and so a piece of scratch."""
        return self.main.objects.cell[0] if self._lead else 1

    @property
    def _state_bytes(self) -> int:
        return {"count": 8, "sum": 24, "mean": 24, "std": 40}.get(self.method, self._source.dtype.itemsize)

    def _kept(self, box: Box) -> Box:
        return box.take(range(self._lead, box.ndim))

    def _kept_grid(self, grid: Grid) -> Grid:
        first = grid.bounds.ndim - (self.main.box.ndim - self._lead)
        return Grid(grid.bounds.take(range(first, grid.bounds.ndim)), grid.cell[first:], grid.anchor[first:])

    def _groups(self, box: Box) -> range:
        return range(box.start[0], box.stop[0]) if self._lead else range(1)

    def _codes(self, part: Box) -> NDArray[np.int32]:
        """The groups of a part of the reduced axes."""
        if self.codes is None:
            return np.zeros(1, np.int32)
        return self.codes[part.start[0] - self._reduced.start[0] : part.stop[0] - self._reduced.start[0]]

    def _slabs(self, slab: Index) -> Grid:
        return Grid(self._reduced, slab, self._source.chunks.anchor[: self.rank])

    def _groups_by_part(self, length: int, together: int = 1) -> NDArray[Any]:
        """How many groups, `together` counting as one, are in each part of that length on the first axis."""
        if self.codes is None:
            return np.ones(1, int)
        first, members = self._reduced.start[0] - self._source.chunks.anchor[0], np.flatnonzero(self.codes >= 0)
        pairs = np.unique((members + first % length) // length * self._group_count + self.codes[members] // together)
        return np.unique(pairs // self._group_count, return_counts=True)[1]

    def _scratch_bytes(self, slab: Index) -> int:
        each = float(self._groups_by_part(slab[0]).mean()) * self._kept(self.main.box).size * self._state_bytes
        return math.ceil(each * self._slabs(slab).count)

    def _is_cheap(self, slab: Index) -> bool:
        share = self._source.box.size * self._source.dtype.itemsize // (2 if self._lead else 16)
        return self._scratch_bytes(slab) <= max(FREE_SCRATCH, share)

    def _choose_slab(self, width: int) -> Index | None:
        """None to write directly."""
        if not self.rank or not self._source.box.size:
            return None
        slab, blocks = self._source.chunks.cell[: self.rank], self._kept(self.main.box).size // width
        while growing := [axis for axis in range(self.rank) if slab[axis] < self._reduced.shape[axis]]:
            longer = tuple(2 * n if axis == growing[-1] else n for axis, n in enumerate(slab))
            is_small = math.prod(longer) * width * self._source.dtype.itemsize <= BLOCK_BYTES
            is_wanted = not self._is_cheap(slab) or (is_small and self._slabs(longer).count * blocks >= FEWEST_TASKS)
            if not is_wanted or self._memory(longer, width) > self.budget:
                break
            slab = longer
        fits = self._memory(slab, width) <= self.budget
        return slab if fits and self._is_cheap(slab) and self._slabs(slab).count > 1 else None

    def _held(self, block: Index, spare: int) -> int:
        """The groups of a direct task: those of one object, or as many as fit if that would read chunks again."""
        parts = self._groups_by_part(self._source.chunks.cell[0], self._bundle) if self._lead else np.ones(1)
        fitting = 1 + spare // max(self._bundle * math.prod(block) * (self._state_bytes + 3 * self.dtype.itemsize), 1)
        return self._bundle * (1 if parts.mean() <= 1.5 else min(fitting, -(-self._group_count // self._bundle)))

    def _tile(self, width: int, is_sparse: bool = False) -> Index:
        """Whole chunks of the source, unless they take over half of the budget."""
        tile = list(map(min, self._source.chunks.cell[: self.rank], round_up(self._reduced.shape, (1,) * self.rank)))
        each = width * self._element_bytes
        while math.prod(tile) * each > self.budget // 2 and max(tile, default=1) > 1:
            tile[tile.index(max(tile))] = -(-max(tile) // 2)
        for axis in reversed(range(is_sparse, self.rank)):
            while tile[axis] < self._reduced.shape[axis] and 2 * math.prod(tile) * each <= min(
                _TILE_BYTES, self.budget // 8
            ):
                tile[axis] *= 2
        return tuple(tile)

    @property
    def _element_bytes(self) -> int:
        """As it is read, as one group's rows, and as floats."""
        size = self._source.dtype.itemsize
        return self._source.cast_bytes + 2 * size + (0 if self._source.dtype.kind == "f" and size > 2 else 3 * size)

    def _memory(self, slab: Index | None, width: int, groups: int | None = None) -> int:
        extent = Box.of(tuple(map(min, slab or self._reduced.shape, self._reduced.shape)))
        groups = groups or max(
            int(self._groups_by_part(slab[0]).max()) if slab else 1, min(self._bundle, self._group_count)
        )
        tile = math.prod(map(min, self._tile(width), extent.shape)) * width * self._element_bytes
        # Saving, merging and finishing each take a few more states for a moment.
        states = width * (
            (groups + 2 * min(groups, self._bundle) + 3) * self._state_bytes + 3 * groups * self.dtype.itemsize
        )
        chunks = extent.coarsen(self._source.chunks.cell[: self.rank]).size
        chunks *= -(-width // math.prod(self._source.chunks.cell[self.rank :])) * self._source.has_chunk_versions
        overhead = max(self._source.volume.read_overhead, self.targets[0].volume.write_overhead)
        return (
            tile + states + overhead + _RECORD_BYTES * chunks + (self.mask.memory((groups, width)) if self.mask else 0)
        )

    def _sizing(self, slab: Index | None) -> Sizing:
        depth = math.prod(map(min, slab or self._reduced.shape, self._reduced.shape))
        memory = functools.cache(lambda shape: self._memory(slab, max(math.prod(shape), 1)))
        unit, chunks = self._kept_grid(self.main.objects), self._kept_grid(self._source.chunks)
        return Sizing(unit, chunks, depth * self._source.dtype.itemsize, memory)
