"""The stages of `blend`. A patch that several blocks share is computed first, and reaches them through scratch.

A block adds up its patches in one order, wherever they came from, so its values do not depend on the blocks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.halo import padded_reach, read_padded
from arrayflow.array.masked import unmasked
from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.expr.mapping import Blocking, MapBlocks
from arrayflow.expr.mask import Mask
from arrayflow.expr.node import Node
from arrayflow.expr.storing import AsStored, as_stored
from arrayflow.geometry import Box, Grid, Index
from arrayflow.ops.blend.windows import Windows
from arrayflow.ops.blocks import grid_stage
from arrayflow.ops.write import Write
from arrayflow.runtime.operation import Part
from arrayflow.runtime.receipts import box_key
from arrayflow.runtime.stage import Arrays, Cost, Stage, Task, TaskIO


@dataclass(eq=False, kw_only=True)
class Blend(Write):
    """It has a Write's blocks and memory, and tasks of its own."""

    node: AsStored
    mapping: MapBlocks
    patch: Index
    overlap: Index
    batch: int | None
    may_overwrite: ClassVar[bool] = False
    fuses_sources: ClassVar[bool] = False

    @classmethod
    def mapping_node(cls, own: Mapping[str, Any]) -> Callable[..., MapBlocks]:
        return functools.partial(_Patches, **own)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.scratch_use = "temporary"
        if self.main.dtype.kind not in "iuf":
            raise ConfigError(f"blend writes means, which {self.main.dtype} cannot hold; use dtype='float32'")

    @property
    def blocking(self) -> Blocking:
        return self.mapping.blocking

    @property
    def inputs(self) -> tuple[View, ...]:
        return self.sources[: len(self.mapping.inputs)]

    @property
    def mask(self) -> Mask | None:
        return self.node.mask

    def fused(self) -> Node | None:
        return None

    def needs(self, region: Box) -> list[Part]:
        core = self.blocking.under(region)
        reach = padded_reach(self.inputs[0].box, self._windows.hull(core), self.blocking.modes) if region.size else core
        return [*((view, reach) for view in self.inputs), *([self.mask.needs(region)] if self.mask else [])]

    def stages(self, region: Box) -> list[Stage]:
        (last,) = super().stages(region)
        whole = self.in_target(self.sizing().grid(self.tiling["block"]))
        blocks = whole.restrict(region)
        sides = zip(self.patch, self.overlap, strict=True)
        scratch = int(region.size * self._floats.itemsize * math.prod(size / (size - n) for size, n in sides))
        cost = Cost(blocks.cell, last.cost.memory, last.cost.read, requests=last.cost.requests, scratch=scratch)
        reach = self.blocking.in_result(self.patch, (0,) * region.ndim)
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
        touched = blocks.restrict(self.blocking.over(patch))
        return blocks.box(touched.cells.start) if touched.count > 1 else None

    def _name(self, blocks: Grid, owner: Box, block: Box) -> str:
        near = self.blocking.over(self.blocking.under(owner).grow(self.patch)).intersect(blocks.bounds)
        return "seams/" + "/".join(box_key(box).replace("/", ",") for box in (owner, near, block))

    def _seams(self, blocks: Grid, box: Box) -> Task:
        patches = [
            patch for patch in self._windows.touching(self.blocking.under(box)) if self._owner(blocks, patch) == box
        ]
        shares: dict[Box, list[Box]] = {}
        for patch in patches:
            for position in blocks.restrict(self.blocking.over(patch)).positions():
                shares.setdefault(blocks.box(position), []).append(patch)
        names = {block: self._name(blocks, box, block) for block in shares}

        def run(io: TaskIO) -> None:
            io.ctx.files()
            wanted = [patch for patch in patches if self._is_kept(blocks, patch, io)]
            results = dict(zip(wanted, self._results(wanted, io), strict=True))
            for block, own in shares.items():
                over = {patch: self.blocking.over(patch) for patch in own if patch in results}
                pieces = {str(p.start): results[p][each.intersect(block).within(each)] for p, each in over.items()}
                reach = padded_reach(self.inputs[0].box, functools.reduce(Box.hull, own), self.blocking.modes)
                parts = [(view, reach) for view in self.inputs]
                parts += [self.mask.needs(self.blocking.over(reach).intersect(blocks.bounds))] if self.mask else []
                io.save(names[block], pieces, carrying=parts)

        return Task(box, run, saves=tuple(names.values()), detail=(patches, list(names.values())))

    def _blending(self, blocks: Grid, box: Box) -> Task:
        def run(io: TaskIO) -> None:
            io.ctx.files()
            keep = self.mask.keep(box, io.ctx) if self.mask else np.ones((), bool)
            if keep is None:
                return io.write(self.main, box, self.main.volume.spec.all_fill(box.shape))
            total = self._total(blocks, box, io)
            total = total if self.main.dtype.kind == "f" else np.rint(total)
            values = as_stored(total, keep, self.main.spec, self.main.volume.url, self.mapping.rounding)
            return io.write(self.main, box, values)

        return Task(box, run, writes=((self.main, box),), detail=self._windows.starts(self.blocking.under(box)))

    def _total(self, blocks: Grid, box: Box, io: TaskIO) -> NDArray[Any]:
        owners = {patch: self._owner(blocks, patch) for patch in self._windows.touching(self.blocking.under(box))}
        inner = dict.fromkeys(p for p, owner in owners.items() if owner is None and self._is_kept(blocks, p, io))
        results, total = self._results(list(inner), io), np.zeros(box.shape)

        @functools.cache
        def seams(owner: Box) -> Arrays:
            return io.load(self._name(blocks, owner, box))

        for patch, owner in owners.items():
            over = self.blocking.over(patch)
            part = over.intersect(box)
            values = (
                next(results)[part.within(over)] if patch in inner else owner and seams(owner).get(str(patch.start))
            )
            if values is not None:  # The mask keeps none of the others.
                weights = self._windows.weights(patch, self.blocking.under(part), self.blocking.axes)
                with np.errstate(invalid="ignore"):
                    total[part.within(box)] += values * weights
        return total

    def _is_kept(self, blocks: Grid, patch: Box, io: TaskIO) -> bool:
        return (
            self.mask is None or self.mask.keep(self.blocking.over(patch).intersect(blocks.bounds), io.ctx) is not None
        )

    def _results(self, patches: list[Box], io: TaskIO) -> Iterator[NDArray[Any]]:
        """The function's values for each patch, with the target's axes."""
        if not patches:
            return
        hull, size = functools.reduce(Box.hull, patches), self.batch or 1
        sources = zip(self.inputs, self.blocking.constants, strict=True)
        blocks = [read_padded(view, hull, self.blocking.modes, constant, io.ctx) for view, constant in sources]
        result = self.blocking.over(patches[0]).shape
        shape = tuple(n for n, axis in zip(result, self.blocking.axes, strict=True) if axis not in self.blocking.per)
        for start in range(0, len(patches), size):
            some = patches[start : start + size]
            boxes = some + some[-1:] * (size - len(some))
            batches = [
                np.stack([block[box.within(hull)].squeeze(self.blocking.per) for box in boxes]) for block in blocks
            ]
            given = batches if self.batch else [each[0] for each in batches]
            values = unmasked(self.mapping.call.invoke(given, boxes if self.batch else boxes[0], io.ctx))
            expected = (size, *shape) if self.batch else shape
            if values.shape != expected or values.dtype.kind not in "biuf":
                raise ConfigError(
                    f"the function returned {values.dtype} of shape {values.shape} for shape {given[0].shape}, but "
                    f"numbers of shape {expected} were expected; see new_axes= and drop_axes= for channels"
                )
            # A copy, since a model may use its buffer again.
            yield from values.astype(self._floats).reshape(size, *result)[: len(some)]


class _Patches(MapBlocks):
    """Gives a Blend the reach and the memory of its tasks. It is never computed."""

    def __init__(self, *arguments: Any, patch: Index, overlap: Index, batch: int | None, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._patch, self._overlap, self._batch = patch, overlap, batch or 1

    def _result_memory(self, box: Box) -> int:
        """The total and its casts, and each patch that starts in the block or reaches it, once more in scratch."""
        blocking, shape, batch = self.blocking, box.shape, self._batch
        core, one = blocking.under(box), blocking.over(Box.of(self._patch))
        patches = math.prod(Windows(blocking.source, self._patch, self._overlap).most(core.shape))
        taken = sum(math.prod(self._patch) * each.dtype.itemsize for each in self.inputs)
        piece = math.prod(map(min, shape, one.shape))
        results = patches * (one.size + 2 * piece) + (2 * batch + 1) * one.size + 6 * piece
        return 24 * box.size + results * np.result_type(self.dtype, np.float32).itemsize + batch * taken
