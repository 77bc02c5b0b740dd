"""The node that calls a function on blocks of xarray datasets."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from arrayflow.expr.calling import Call
from arrayflow.expr.node import Need, Node, Reader, Values
from arrayflow.expr.volume import node_of_view
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Grid, Index
from arrayflow.ops.xarray_map.blocks import Blocks, Window


class MapDataset(Node):
    """Its inputs are the variables. Its value all over a box is one object: the Dataset that the function returned.

    Args:
        spec: That of the result's largest variable.
        dims: That variable's dimensions.
        cut: The dimensions that blocks may divide.
    """

    name = "map_dataset"
    depends_on_shape = False

    def __init__(self, call: Call, blocks: Blocks, spec: Spec, dims: tuple[str, ...], cut: tuple[str, ...]) -> None:
        self.call, self.function, self.blocks, self._dims = call, call.function, blocks, dims
        self.label, self.own_halo = f"map_blocks({call.function.name})", blocks.margins(dims)
        self.whole_axes = tuple(axis for axis, dim in enumerate(dims) if dim not in cut)
        self._largest = max(blocks.views.values(), key=lambda view: view.box.size)
        inputs = list(map(node_of_view, blocks.views.values()))
        super().__init__(inputs, blocks.parameters, dtype=object, spec=replace(spec, kind="image"))
        self.density = self._largest.dtype.itemsize

    def window(self, box: Box) -> Window:
        spans = enumerate(zip(self._dims, box.start, box.stop, strict=True))
        return {dim: range(start, stop) for axis, (dim, start, stop) in spans if axis not in self.whole_axes}

    def needs(self, box: Box) -> list[Need]:
        return [need for each in self.blocks.haloed(self.inputs, self.window(box)) for need in each.needs]

    def memory(self, box: Box) -> int:
        """The blocks, and as much again for the function's own use."""
        window = self.window(box)
        sizes = (self.blocks.padded(v.frame.dims, window).size * v.dtype.itemsize for v in self.blocks.views.values())
        return sum(sizes) + sum(each.memory for each in self.blocks.haloed(self.inputs, window))

    def result_bytes(self, box: Box) -> int:
        return 0  # The operation knows the result's variables, and counts them.

    def compute(self, box: Box, read: Reader) -> Values:
        blocks, window, held = self.blocks, self.window(box), np.empty((), object)
        given, padded = blocks.read(self.inputs, window, read), blocks.padded(tuple(blocks.sizes), window)
        held[()] = (blocks.checked(self.call.invoke([each.copy() for each in given], padded, read.ctx), given),)
        return np.broadcast_to(held, box.shape)

    def _layout(self) -> tuple[Grid, Index]:
        chunks = dict(zip(self._largest.frame.dims, self._largest.chunks.cell, strict=True))
        return Grid.over(self.box, tuple(map(chunks.get, self._dims, self.spec.chunks))), (0,) * self.ndim
