"""The view that `downsampled` gives."""

from __future__ import annotations

import itertools
import math
from typing import Any

from numpy.typing import NDArray

from arrayflow.array.reduction import Reduction, reducible, window_of
from arrayflow.array.trace import Trace
from arrayflow.array.view import Part, View
from arrayflow.array.volume import DerivedVolume
from arrayflow.geometry import Box, Index, Ranges

_TILE_BYTES = 2**23


def downsampled(view: View, factors: Any, method: str | None, nodata: Any) -> View:
    view, method = reducible(view, method, nodata)
    reduction, window = Reduction.of(method, nodata, view, None, rounding=False), window_of(factors, view.spec)
    if reduction.method == "stride":
        steps = tuple(slice(-start % step, None, step) for start, step in zip(view.box.start, window, strict=True))
        return view.remap(view.map.index(steps))
    return View.of(Coarsened(view, window, reduction))


class Coarsened(DerivedVolume):
    """It reads in tiles, so that a read takes little more memory than its result."""

    def __init__(self, source: View, factors: Index, reduction: Reduction) -> None:
        super().__init__("downsampling", reduction.coarser(source.spec, factors), [source], (factors, reduction))
        self._factors, self._reduction = factors, reduction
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
        box = Box((r[0] for r in ranges), (r[-1] + 1 for r in ranges)).shift(self.spec.origin)
        return [(self.inputs[0], box.scale(self._factors).intersect(self.inputs[0].box))]

    def load(self, ranges: Ranges, out: NDArray[Any], trace: Trace) -> None:
        for cuts in itertools.product(*itertools.starmap(self._cuts, enumerate(ranges))):
            own = tuple(indices[cut] for indices, cut in zip(ranges, cuts, strict=True))
            ((source, box),) = self.under(own)
            reduced = self._reduction(source.read_in_any_order(box, trace), self._factors, box.start)
            out[cuts] = reduced[tuple(slice(None, None, indices.step) for indices in own)]

    def _cuts(self, axis: int, indices: range) -> list[slice]:
        """At the source's chunks, as far as windows allow. Windows with a whole chunk between them go alone."""
        grid, factor = self.inputs[0].chunks, self._factors[axis]
        size = 1 if (indices.step - 1) * factor >= grid.cell[axis] else self._tile[axis]
        shift, cuts = self.spec.origin[axis] - grid.anchor[axis] // factor, [0]
        while cuts[-1] < len(indices):
            cuts.append(cuts[-1] - (size - (indices[cuts[-1]] + shift) % size) // -indices.step)
        return list(itertools.starmap(slice, itertools.pairwise(cuts)))
