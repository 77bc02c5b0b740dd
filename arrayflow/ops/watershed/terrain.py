"""Reads a part's heights with their halo, and finds the neighbour to which each element descends."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from arrayflow.array.casting import cast
from arrayflow.errors import ConfigError
from arrayflow.geometry import Box, Index
from arrayflow.ops.labelling.blockwise import BlockwiseLabelling
from arrayflow.ops.labelling.tables import Column
from arrayflow.runtime.stage import TaskIO


class Terrain(NamedTuple):
    """The flat arrays of `kernels.descent`. They cover the part and its whole halo, even beyond the domain."""

    box: Box
    heights: Column
    weights: Column
    seeds: Column | None
    links: Column
    exits: Column
    steps: Column

    def of(self, values: Column, part: Box) -> Column:
        """A view of the elements of `part` in one of the flat arrays."""
        own: Column = values.reshape(self.box.shape)[part.within(self.box)]
        return own


@dataclass(eq=False, kw_only=True)
class SteepestDescent(BlockwiseLabelling):
    """The base of all watersheds: each element of a part is linked to its lowest neighbour."""

    connectivity: int
    invert: bool
    threshold: float | None

    @property
    def _offsets(self) -> list[Index]:
        from arrayflow.kernels.components import neighbours

        return neighbours(self.joined, self.connectivity)

    @property
    def _floats(self) -> np.dtype[np.floating]:
        return np.dtype(np.float32 if np.can_cast(self.inputs[0].dtype, np.float32) else np.float64)

    def _terrain(self, part: Box, io: TaskIO, heights: Column | None = None) -> Terrain | None:
        """The terrain of a part, from the source or else from the given `heights`. None if it is all background."""
        from arrayflow.kernels import descent

        box, weights = part.grow(self.halo), np.zeros((0, 0), self._floats)
        if heights is None and self.dropped:
            heights, weights = self._edges(part, io)
        elif heights is None:
            heights = self._heights(part, io)
        if heights is None or np.isnan(heights[part.within(box)]).all():
            return None
        steps = descent.steps_of(self._offsets, box.shape)
        links, seeds = descent.descend(heights.reshape(-1), weights, steps), self._seeds(part, io)
        if seeds is not None:
            seeds[links == 0] = 0
            (chosen,) = np.nonzero(seeds)
            links[chosen] = descent.INSIDE
            for k, step in enumerate(steps):  # Seeds of one label are joined only to make fewer pieces.
                links[chosen[seeds[chosen + step] == seeds[chosen]]] |= 1 << descent.FLAGS + k
        return Terrain(box, heights.reshape(-1), weights, seeds, links, descent.take_exits(links, steps), steps)

    def _heights(self, part: Box, io: TaskIO) -> Column | None:
        box, around = part.grow(self.halo), self._around(part)
        if (keep := self._keep(part, io)) is None:
            return None
        heights = np.full(box.shape, np.nan, self._floats)
        self._put(self.inputs[0].read(around, io.ctx), keep, heights[around.within(box)], around)
        return heights

    def _edges(self, part: Box, io: TaskIO) -> tuple[Column | None, Column]:
        """Read affinities as heights and weights.

        The weights are those of each element's edges to the elements before it. An element's height is the least weight
        among all its edges.
        """
        box, around = part.grow(self.halo), self._around(part)
        weights = np.full((sum(self.joined), *box.shape), np.nan, self._floats)
        if (keep := self._keep(part, io)) is None:
            return None, weights
        values = np.moveaxis(self.inputs[0].read(self._under(around), io.ctx), self.dropped[0], 0)
        heights = np.full(box.shape, np.nan, self._floats)
        for channel, axis in enumerate(axis for axis, free in enumerate(self.joined) if free):
            later = around.with_axis(axis, around.start[axis] + 1, around.stop[axis])
            earlier = around.with_axis(axis, around.start[axis], around.stop[axis] - 1)
            own, exists = weights[channel][later.within(box)], keep[later.within(around)] & keep[earlier.within(around)]
            self._put(values[channel][later.within(around)], exists, own, later)
            for end in (heights[later.within(box)], heights[earlier.within(box)]):
                np.fmin(end, own, out=end)
        if self.threshold is None:  # An element with no neighbours is then a basin of its own.
            inside = heights[around.within(box)]
            inside[np.isnan(inside) & keep] = 0
        return heights, weights.reshape(len(weights), -1)

    def _keep(self, part: Box, io: TaskIO) -> Column | None:
        around = self._around(part)
        keep = self.mask.keep(around, io.ctx) if self.mask else np.broadcast_to(True, around.shape)
        return keep if self.mask is None or (keep is not None and keep[part.within(around)].any()) else None

    def _put(self, values: Column, keep: Column, out: Column, box: Box) -> None:
        """Write source values into `out` as heights, which are finite, or NaN for background."""
        source, url = self.inputs[0], self.inputs[0].volume.url
        keep = keep & source.present(values) if source.meaning else keep
        if values.dtype.kind == "f" and (unknown := np.isnan(values) & keep).any():
            at = tuple(map(int, np.add(np.unravel_index(unknown.argmax(), box.shape), box.start)))
            raise ConfigError(f"{url} has NaN at {at}, which is no height; replace it, or leave it out with mask=")
        if values.dtype.kind != "f" and values.itemsize == 8:
            values = cast(np.where(keep, values, 0), out.dtype, f"the heights of {url}")
        out[...] = values
        if self.threshold is not None:
            out[values < self.threshold if self.invert else values > self.threshold] = np.nan
        if self.invert:
            np.negative(out, out=out)
        if values.dtype.kind == "f":
            np.clip(out, np.finfo(out.dtype).min, np.finfo(out.dtype).max, out=out)
        if self.mask or source.meaning:
            out[~keep] = np.nan

    def _seeds(self, part: Box, io: TaskIO) -> Column | None:
        if len(self.inputs) == 1:
            return None
        box, around, view = part.grow(self.halo), self._around(part), self.inputs[1]
        seeds = np.zeros(box.shape, view.dtype)
        view.read(around, io.ctx, seeds[around.within(box)])
        seeds = view.meaning.replaced(seeds, 0) if view.meaning else seeds
        if seeds.min() < 0:
            raise ConfigError(f"the seeds in {view.volume.url} have the label {seeds.min()}; use labels above 0")
        return seeds.reshape(-1)

    def _terrain_memory(self, part: Index) -> int:
        floats = 1 + len(self.dropped) * sum(self.joined)
        return math.prod(Box.of(part).grow(self.halo).shape) * (floats * self._floats.itemsize + 12)
