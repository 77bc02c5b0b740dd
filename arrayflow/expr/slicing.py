"""Basic indexing and transposing. A slice of a slice is one node."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.array.view import View
from arrayflow.expr.node import Need, Node, Planner, Read, Reader, Values
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Grid, Index, IndexMap


class Slice(Node):
    name = "slice"
    label = ""
    depends_on_shape = False
    is_cheap = True

    def __init__(self, node: Node, map: IndexMap) -> None:
        self.map, spec = map, node.spec
        own = replace(
            spec.take(map.axes), shape=map.box.shape, origin=map.box.start, frame=map.frame(spec.frame, spec.origin)
        )
        super().__init__([node], (map.axes, map.start, map.step), spec=own, fill=node.fill)

    def needs(self, box: Box) -> list[Need]:
        return [(0, self.map.crop(box.shift(self.map.box.start)).stored_box())]

    def compute(self, box: Box, read: Reader) -> Values:
        axes = self.map.axes
        steps: list[Any] = [slice(None, None, step) if n in axes else 0 for n, step in enumerate(self.map.step)]
        values = read(*self.needs(box)[0])[(*steps, ...)]
        values = values.transpose(np.argsort(np.argsort([axis for axis in axes if axis is not None])))
        added: list[Any] = [None if axis is None else slice(None) for axis in axes]
        return values[(*added, ...)]

    def memory(self, box: Box) -> int:
        return 0

    def result_bytes(self, box: Box) -> int:
        return self.inputs[0].result_bytes(self.needs(box)[0][1])

    def _layout(self) -> tuple[Grid, Index]:
        source, axes = self.inputs[0], self.map.axes
        self.whole_axes = tuple(axis for axis, old in enumerate(axes) if old in source.whole_axes)
        grid = self.map.move_to((0,) * self.ndim).grid(source.grid.cell, source.grid.anchor)
        return grid, tuple(0 if axis is None else source.halo[axis] for axis in axes)

    def _shrinks(self, source: Node) -> int:
        return int(np.prod(np.abs(self.map.steps), dtype=object))


class Described(Node):
    """The same values, with other chunks or coordinates."""

    name = "described"
    label = ""
    depends_on_shape = False
    is_cheap = True

    def __init__(self, node: Node, spec: Spec, place: View | None = None) -> None:
        super().__init__([node], spec=spec, fill=node.fill)
        self.place, self.whole_axes = place, node.whole_axes

    def needs(self, box: Box) -> list[Need]:
        return [(0, box)]

    def compute(self, box: Box, read: Reader) -> Values:
        return read(0, box)

    def memory(self, box: Box) -> int:
        return 0


class Persisted(Described):
    """The same values, from scratch."""

    name = "persisted"

    def planned(self, planner: Planner) -> Node:
        source = self.inputs[0]
        return source if isinstance(source, Read) else planner.keep(source, "persist() asks for it")


def remapped(node: Node, change: Callable[[IndexMap], IndexMap]) -> Node:
    source, before = (node.inputs[0], node.map) if isinstance(node, Slice) else (node, IndexMap.identity(node.spec.box))
    after = change(before)
    return source if after == IndexMap.identity(source.spec.box) else Slice(source, after)


def sliced(node: Node, key: tuple[Any, ...]) -> Node:
    """`node[key]`, for integers, slices, None and an ellipsis."""
    return remapped(node, lambda map: indexed_map(map, key))


def indexed_map(map: IndexMap, key: tuple[Any, ...]) -> IndexMap:
    """A flipped axis starts at 0. An Array's starts below it, which would shift the windows of a downsampling."""
    new = map.index(key)
    is_flipped = [old is not None and new.step[old] * map.step[old] < 0 for old in new.axes]
    return new.move_to(tuple(0 if flips else at for flips, at in zip(is_flipped, new.box.start, strict=True)))


def along(node: Node, axis: int, item: Any) -> Node:
    """The node with that index on one axis."""
    return sliced(node, (*[slice(None)] * axis, item))


def transposed(node: Node, order: Index) -> Node:
    return remapped(node, lambda map: map.transpose(order))


def without(node: Node, axes: Index) -> Node:
    """The node less those axes, which have length 1."""
    return sliced(node, tuple(0 if axis in axes else slice(None) for axis in range(node.ndim)))
