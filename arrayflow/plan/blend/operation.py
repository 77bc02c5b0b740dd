"""The stages of `blend`. A patch that several blocks share is computed first, and reaches them through scratch.

A block adds up its patches in one order, wherever they came from, so its values do not depend on the blocks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.halo import padded_reach, read_padded
from arrayflow.array.masked import unmasked
from arrayflow.errors import ConfigError
from arrayflow.geometry import Box, Grid, Index
from arrayflow.plan.blend.windows import Windows
from arrayflow.plan.blocks import grid_stage
from arrayflow.plan.map_blocks import MapBlocks
from arrayflow.runtime.operation import Arrays, Cost, Part, Stage, Task, TaskIO
from arrayflow.runtime.receipts import box_key


@dataclass(eq=False, kw_only=True)
class Blend(MapBlocks):
    patch: Index
    overlap: Index
    batch: int | None
    may_overwrite: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.scratch_use = "temporary"
        if self.main.dtype.kind not in "iuf":
            raise ConfigError(f"blend writes means, which {self.main.dtype} cannot hold; use dtype='float32'")

    def needs(self, region: Box) -> list[Part]:
        core = self._core(region)
        reach = padded_reach(self.inputs[0].box, self._windows.hull(core), self.modes) if region.size else core
        return [*((view, reach) for view in self.inputs), *([self.mask.needs(region)] if self.mask else [])]

    def stages(self, region: Box) -> list[Stage]:
        (last,) = super().stages(region)
        whole = self.sizing().grid(self.tiling["block"])
        blocks = whole.restrict(region)
        sides = zip(self.patch, self.overlap, strict=True)
        scratch = int(region.size * self._floats.itemsize * math.prod(size / (size - n) for size, n in sides))
        cost = Cost(blocks.cell, last.cost.memory, last.cost.read, requests=last.cost.requests, scratch=scratch)
        reach = self._in_target(self.patch, (0,) * region.ndim)
        return [
            Stage("seams", blocks.count, lambda n: self._seams(blocks, blocks[n]), cost, lambda box: box.grow(reach)),
            grid_stage("blend", whole, region, functools.partial(self._blending, blocks), last.cost),
        ]

    @property
    def _windows(self) -> Windows:
        return Windows(self.inputs[0].box, self.patch, self.overlap)

    @property
    def _floats(self) -> np.dtype[Any]:
        return np.result_type(self.main.dtype, np.float32)

    def _owner(self, blocks: Grid, patch: Box) -> Box | None:
        """The block that computes a patch for several, or None if it lies in one."""
        touched = blocks.restrict(self._over(patch))
        return blocks.box(touched.cells.start) if touched.count > 1 else None

    def _name(self, blocks: Grid, owner: Box, block: Box) -> str:
        near = self._over(self._core(owner).grow(self.patch)).intersect(blocks.bounds)
        return "seams/" + "/".join(box_key(box).replace("/", ",") for box in (owner, near, block))

    def _seams(self, blocks: Grid, box: Box) -> Task:
        patches = [patch for patch in self._windows.touching(self._core(box)) if self._owner(blocks, patch) == box]
        shares: dict[Box, list[Box]] = {}
        for patch in patches:
            for position in blocks.restrict(self._over(patch)).positions():
                shares.setdefault(blocks.box(position), []).append(patch)
        names = {block: self._name(blocks, box, block) for block in shares}

        def run(io: TaskIO) -> None:
            io.files()
            wanted = [patch for patch in patches if self._is_kept(blocks, patch, io)]
            results = dict(zip(wanted, self._results(wanted, io), strict=True))
            for block, own in shares.items():
                over = {patch: self._over(patch) for patch in own if patch in results}
                pieces = {str(p.start): results[p][each.intersect(block).within(each)] for p, each in over.items()}
                reach = padded_reach(self.inputs[0].box, functools.reduce(Box.hull, own), self.modes)
                parts = [(view, reach) for view in self.inputs]
                parts += [self.mask.needs(self._over(reach).intersect(blocks.bounds))] if self.mask else []
                io.save(names[block], pieces, carrying=parts)

        return Task(box, run, saves=tuple(names.values()), detail=(patches, list(names.values())))

    def _blending(self, blocks: Grid, box: Box) -> Task:
        def run(io: TaskIO) -> None:
            io.files()
            keep = self.mask.keep(box, io.trace) if self.mask else np.ones((), bool)
            if keep is None:
                return io.write(self.main, box, self.main.volume.spec.all_fill(box.shape))
            total = self._total(blocks, box, io)
            return io.write(
                self.main, box, self._stored(total if self.main.dtype.kind == "f" else np.rint(total), keep)
            )

        return Task(box, run, writes=((self.main, box),), detail=self._windows.starts(self._core(box)))

    def _total(self, blocks: Grid, box: Box, io: TaskIO) -> NDArray[Any]:
        owners = {patch: self._owner(blocks, patch) for patch in self._windows.touching(self._core(box))}
        inner = dict.fromkeys(p for p, owner in owners.items() if owner is None and self._is_kept(blocks, p, io))
        results, total = self._results(list(inner), io), np.zeros(box.shape)

        @functools.cache
        def seams(owner: Box) -> Arrays:
            return io.load(self._name(blocks, owner, box))

        for patch, owner in owners.items():
            over = self._over(patch)
            part = over.intersect(box)
            values = (
                next(results)[part.within(over)] if patch in inner else owner and seams(owner).get(str(patch.start))
            )
            if values is not None:  # The mask keeps none of the others.
                weights = self._windows.weights(patch, self._core(part), self.axes)
                with np.errstate(invalid="ignore"):
                    total[part.within(box)] += values * weights
        return total

    def _is_kept(self, blocks: Grid, patch: Box, io: TaskIO) -> bool:
        return self.mask is None or self.mask.keep(self._over(patch).intersect(blocks.bounds), io.trace) is not None

    def _results(self, patches: list[Box], io: TaskIO) -> Iterator[NDArray[Any]]:
        """The function's values for each patch, with the target's axes."""
        if not patches:
            return
        hull, size = functools.reduce(Box.hull, patches), self.batch or 1
        sources = zip(self.inputs, self.constants, strict=True)
        blocks = [read_padded(view, hull, self.modes, constant, io.trace) for view, constant in sources]
        result = self._over(patches[0]).shape
        shape = tuple(n for n, axis in zip(result, self.axes, strict=True) if axis not in self.per)
        for start in range(0, len(patches), size):
            some = patches[start : start + size]
            boxes = some + some[-1:] * (size - len(some))
            batches = [np.stack([block[box.within(hull)].squeeze(self.per) for box in boxes]) for block in blocks]
            given = batches if self.batch else [each[0] for each in batches]
            values = unmasked(self.call.invoke(given, boxes if self.batch else boxes[0], io))
            expected = (size, *shape) if self.batch else shape
            if values.shape != expected or values.dtype.kind not in "biuf":
                raise ConfigError(
                    f"the function returned {values.dtype} of shape {values.shape} for shape {given[0].shape}, but "
                    f"numbers of shape {expected} were expected; see new_axes= and drop_axes= for channels"
                )
            # A copy, since a model may use its buffer again.
            yield from values.astype(self._floats).reshape(size, *result)[: len(some)]

    def _result_memory(self, shape: Index, halo: Index) -> int:
        """The total and its casts, and each patch that starts in the block or reaches it, once more in scratch."""
        core, one = self._core(Box.of(shape)), self._over(Box.of(self.patch)).size
        patches, batch = math.prod(self._windows.most(core.shape)), self.batch or 1
        taken = sum(math.prod(self.patch) * view.dtype.itemsize for view in self.inputs)
        piece = math.prod(map(min, shape, self._over(Box.of(self.patch)).shape))
        results = patches * (one + 2 * piece) + (2 * batch + 1) * one + 6 * piece
        return 24 * math.prod(shape) + results * self._floats.itemsize + batch * taken
