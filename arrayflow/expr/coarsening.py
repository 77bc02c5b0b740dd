"""Downsampling, as a node."""

from __future__ import annotations

import math

from arrayflow.array.reduction import Reduction
from arrayflow.expr.node import Need, Node, Reader, Values
from arrayflow.geometry import Box, Grid, Index


class Coarsen(Node):
    """One element for each window of `factors`. Windows follow the absolute coordinates of the input."""

    name = "downsample"
    depends_on_shape = False

    def __init__(self, node: Node, factors: Index, reduction: Reduction) -> None:
        self._factors, self._reduction, self._source = factors, reduction, node.spec.box
        # A mean of equal floats may round to another.
        is_exact = node.fill is not None and (node.dtype.kind in "biu" or node.fill == 0 or node.fill != node.fill)
        parameters = factors, reduction, reduction.meaning, node.spec.origin
        spec = reduction.coarser(node.spec, factors)
        super().__init__([node], parameters, spec=spec, fill=node.fill if is_exact and not reduction.meaning else None)

    def needs(self, box: Box) -> list[Need]:
        under = box.shift(self.spec.origin).scale(self._factors).intersect(self._source)
        return [(0, under.shift(-first for first in self._source.start))]

    def compute(self, box: Box, read: Reader) -> Values:
        ((_, under),) = self.needs(box)
        return self._reduction(read(0, under), self._factors, under.shift(self._source.start).start)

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
