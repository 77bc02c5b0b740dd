"""Downsampling as a node, and the volume through which an Array reads that node."""

from __future__ import annotations

import itertools
import math
from typing import Any

from arrayflow.array.downsampling import Downsampler, reducible, survives_downsampling, window_of
from arrayflow.array.io_context import IOContext
from arrayflow.array.view import Part, View
from arrayflow.array.volume import DerivedVolume
from arrayflow.expr.node import Need, Node, Read, Reader, Values
from arrayflow.geometry import Box, Grid, Index, Ranges

_TILE_BYTES = 2**23


class Coarsen(Node):
    """One element for each window of `factors`. Windows follow the absolute coordinates of the input."""

    name = "downsample"
    depends_on_shape = False

    def __init__(self, node: Node, factors: Index, downsampler: Downsampler) -> None:
        self._factors, self._downsampler, self._source = factors, downsampler, node.spec.box
        is_exact = node.fill is not None and survives_downsampling(node.fill)
        parameters = factors, downsampler, downsampler.meaning, node.spec.origin
        spec = downsampler.coarser(node.spec, factors)
        super().__init__(
            [node], parameters, spec=spec, fill=node.fill if is_exact and not downsampler.meaning else None
        )

    def needs(self, box: Box) -> list[Need]:
        under = box.shift(self.spec.origin).scale(self._factors).intersect(self._source)
        return [(0, under.shift(-first for first in self._source.start))]

    def compute(self, box: Box, read: Reader) -> Values:
        ((_, under),) = self.needs(box)
        return self.reduced(read(0, under), under)

    def reduced(self, values: Values, under: Box) -> Values:
        """The result for the values of a box that `needs` gave."""
        return self._downsampler(values, self._factors, under.shift(self._source.start).start)

    def memory(self, box: Box) -> int:
        return 2 * (self.needs(box)[0][1].size + box.size) * self.dtype.itemsize

    def _layout(self) -> tuple[Grid, Index]:
        source, factors = self.inputs[0], self._factors
        cell = tuple(-(-n // factor) for n, factor in zip(source.grid.cell, factors, strict=True))
        ends = zip(source.grid.anchor, self._source.start, factors, self.spec.origin, strict=True)
        anchor = tuple((at + start) // factor - origin for at, start, factor, origin in ends)
        return Grid(self.box, cell, anchor), tuple(-(-n // f) for n, f in zip(source.halo, factors, strict=True))

    def _shrinks(self, source: Node) -> int:
        return math.prod(self._factors)


def downsampled(view: View, factors: Any, method: str | None, nodata: Any) -> View:
    view, method = reducible(view, method, nodata)
    downsampler, window = Downsampler.of(method, nodata, view, None, rounding=False), window_of(factors, view.spec)
    if downsampler.method == "stride":
        steps = tuple(slice(-start % step, None, step) for start, step in zip(view.box.start, window, strict=True))
        return view.remap(view.map.index(steps))
    return View.of(Coarsened(view, window, downsampler))


class Coarsened(DerivedVolume):
    """A `Coarsen` of one view, read in tiles so that a read takes little more memory than its result.

    Unlike a `Computed`, it keeps its source's attributes, and plans know it by the fingerprint of the first release.
    """

    is_resampled = True

    def __init__(self, source: View, factors: Index, downsampler: Downsampler) -> None:
        super().__init__("downsampling", downsampler.coarser(source.spec, factors), [source], (factors, downsampler))
        self._factors, self._node = factors, Coarsen(Read(source), factors, downsampler)
        chunks = source.chunks.cell
        tile = [max(chunk // factor, 1) for chunk, factor in zip(chunks, factors, strict=True)]
        while growing := [axis for axis, n in enumerate(self.spec.shape) if tile[axis] < n]:
            if 2 * math.prod(tile) * math.prod(factors) * source.dtype.itemsize > _TILE_BYTES:
                break
            tile[min(reversed(growing), key=lambda axis: tile[axis] * factors[axis] / chunks[axis])] *= 2
        self._tile = tuple(tile)

    @property
    def read_overhead(self) -> int:
        source = self.inputs[0]
        held = math.prod(map(min, Box.of(self._tile).scale(self._factors).shape, source.box.shape))
        return super().read_overhead + held * (2 * source.dtype.itemsize + source.cast_bytes)

    def under(self, ranges: Ranges) -> list[Part]:
        return [(self.inputs[0], self._needed(ranges).shift(self.inputs[0].box.start))]

    def load(self, ranges: Ranges, out: Values, ctx: IOContext) -> None:
        for cuts in itertools.product(*itertools.starmap(self._cuts, enumerate(ranges))):
            own = tuple(indices[cut] for indices, cut in zip(ranges, cuts, strict=True))
            source, under = self.inputs[0], self._needed(own)
            reduced = self._node.reduced(source.read_in_any_order(under.shift(source.box.start), ctx), under)
            out[cuts] = reduced[tuple(slice(None, None, indices.step) for indices in own)]

    def _needed(self, ranges: Ranges) -> Box:
        return self._node.needs(Box((r[0] for r in ranges), (r[-1] + 1 for r in ranges)))[0][1]

    def _cuts(self, axis: int, indices: range) -> list[slice]:
        """At the source's chunks, as far as windows allow. Windows with a whole chunk between them go alone."""
        grid, factor = self.inputs[0].chunks, self._factors[axis]
        size = 1 if (indices.step - 1) * factor >= grid.cell[axis] else self._tile[axis]
        shift, cuts = self.spec.origin[axis] - grid.anchor[axis] // factor, [0]
        while cuts[-1] < len(indices):
            cuts.append(cuts[-1] - (size - (indices[cuts[-1]] + shift) % size) // -indices.step)
        return list(itertools.starmap(slice, itertools.pairwise(cuts)))
