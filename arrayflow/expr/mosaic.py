"""The node that lays overlapping tiles into one array."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from arrayflow.buffers import borrow
from arrayflow.expr.node import Need, Node, Reader, Values
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Grid, Index
from arrayflow.identity.encoding import checksum

BLENDS = ("linear", "first", "max")


class Mosaic(Node):
    """A tile has no say where it is NaN. What no tile covers is `spec`'s fill value."""

    name = "mosaic"
    depends_on_shape = False
    streams = True

    def __init__(self, tiles: Sequence[Node], starts: Values, blend: str, spec: Spec) -> None:
        self._starts, self._stops, self._blend = starts, starts + [tile.shape for tile in tiles], blend
        # Along an axis where all tiles have the same ends, their weights would cancel.
        self._fading = np.flatnonzero(np.ptp(starts, axis=0) + np.ptp(self._stops, axis=0)).tolist()
        self.content = checksum(starts.data)
        fill = 0 if not spec.fill_value and all(tile.fill == 0 for tile in tiles) else None
        super().__init__(tiles, (blend, self._fading, str(spec.fill_value)), spec=spec, fill=fill)
        self.place, self._blank = None, spec.fill_value

    def needs(self, box: Box) -> list[Need]:
        return [(number, box.intersect(tile).shift(-n for n in tile.start)) for number, tile in self._touching(box)]

    def costliest_needs(self, box: Box) -> list[Need]:
        number = int((self._stops - self._starts).clip(None, box.shape).prod(1).argmax())
        return [(number, Box.of(tuple(map(min, box.shape, self.inputs[number].shape))))]

    def detail(self, box: Box) -> object:
        return list(self._touching(box))

    def memory(self, box: Box) -> int:
        return self.result_bytes(box) + box.size * (44 if self._blend == "linear" else 4)

    def compute(self, box: Box, read: Reader) -> Values:
        if not (tiles := list(self._touching(box))):
            return np.broadcast_to(self._blank, box.shape)
        out, is_set = borrow(box.shape, self.dtype), np.zeros(box.shape, bool)
        out[...] = self._blank
        shared = self._overlap([tile.intersect(box) for _, tile in tiles]) if self._blend == "linear" else None
        totals, weights = np.zeros((2, *shared.shape)) if shared else (out, out)
        is_mixed = np.zeros(box.shape if shared else (), bool)
        for number, tile in tiles:
            part = box.intersect(tile)
            values, place = read(number, part.shift(-n for n in tile.start)), part.within(box)
            present: Any = ~np.isnan(values) if self.dtype.kind == "f" else np.True_
            is_better = ~is_set[place] | (values > out[place] if self._blend == "max" else np.False_)
            np.copyto(out[place], values, where=is_better & present)
            if shared and (own := part.intersect(shared)).size:
                is_mixed[place] |= is_set[place] & present
                weight, values = self._weights(tile, own), values[own.within(part)]
                if present.ndim and not (known := present[own.within(part)]).all():
                    weight, values = weight * known, np.where(known, values, 0)
                totals[own.within(shared)] += weight * values
                weights[own.within(shared)] += weight
            is_set[place] |= present
        if shared:
            totals /= np.maximum(weights, 1, out=weights)
            means = totals if self.dtype.kind == "f" else np.rint(totals, out=totals)
            if self.dtype in ("i8", "u8"):  # The largest of these round up to a float that does not fit.
                np.minimum(means, np.nextafter(np.iinfo(self.dtype).max, 0), out=means)
            np.copyto(out[shared.within(box)], means, "unsafe", is_mixed[shared.within(box)])
        return out

    def _touching(self, box: Box) -> Iterator[tuple[int, Box]]:
        numbers = np.flatnonzero(((self._starts < box.stop) & (self._stops > box.start)).all(1)).tolist()
        return ((number, Box(self._starts[number].tolist(), self._stops[number].tolist())) for number in numbers)

    @staticmethod
    def _overlap(parts: list[Box]) -> Box | None:
        """A box around all that two of them share."""
        shared = [one.intersect(other) for n, one in enumerate(parts) for other in parts[:n] if one.overlaps(other)]
        return functools.reduce(Box.hull, shared) if shared else None

    def _weights(self, tile: Box, part: Box) -> Values:
        """The product of the distances to the tile's edges, where its outermost elements have 1."""
        indices, found = np.ix_(*map(np.arange, part.start, part.stop)), np.ones((1,) * tile.ndim)
        for axis in self._fading:
            found = found * np.minimum(indices[axis] - tile.start[axis] + 1, tile.stop[axis] - indices[axis])
        return found

    def _layout(self) -> tuple[Grid, Index]:
        # The tiles' chunks do not line up with the result's, so larger blocks read less twice, as with a halo.
        return Grid.over(self.box, self.spec.chunks), tuple(int(axis in self._fading) for axis in range(self.ndim))
