"""Any index that NumPy takes, except one whose result has a shape that depends on the data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from arrayflow.array.gathering import selected_spec, selection_digest
from arrayflow.expr.elementwise import Elementwise
from arrayflow.expr.node import Need, Node, Read, Reader, Values, ordered, part_of
from arrayflow.expr.slicing import indexed_map, sliced
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.keys import split_key
from arrayflow.geometry.selection import Line, Selection, Share

_POINT_BYTES = 64  # for sorting a point by its chunk


def indexed(node: Node, key: Any, outer: bool = False) -> Node:
    """`node[key]`. With `outer`, each array in the key picks along its own axis."""
    basic, selection = split_key(key, node.shape, outer)
    node = _basic(node, basic)
    return node if selection is None else Select(node, selection)


def _basic(node: Node, key: tuple[Any, ...]) -> Node:
    at = key.index(...) if ... in key else len(key)
    rest = node.ndim - sum(item is not None and item is not ... for item in key)
    key = (*key[:at], *[slice(None)] * rest, *key[at + 1 :])
    strided = [isinstance(item, slice) and abs(item.step or 1) > 1 for item in key]
    if not any(strided):
        return sliced(node, key)
    steps = tuple(item if own else slice(None) for item, own in zip(key, strided, strict=True) if item is not None)
    return sliced(
        _strided(node, steps), tuple(slice(None) if own else item for item, own in zip(key, strided, strict=True))
    )


def _strided(root: Node, steps: tuple[slice, ...]) -> Node:
    """Steps are taken before elementwise nodes and by the read itself, so that skipped elements cost nothing."""
    done: dict[str, Node] = {}
    for node in ordered([root], lambda each: not isinstance(each, Elementwise)):
        key = tuple(step if n == m else slice(None) for step, n, m in zip(steps, node.shape, root.shape, strict=True))
        if isinstance(node, Elementwise):
            done[node.key] = Elementwise(node.kernel, node.arguments([done[each.key] for each in node.inputs]))
        elif isinstance(node, Read):
            done[node.key] = Read(node.view.remap(indexed_map(node.view.map, key)))
        else:
            done[node.key] = sliced(node, key)
    return done[root.key]


class Select(Node):
    """An index with arrays. It reads only those cells of its input that hold its elements."""

    name = "select"
    is_cheap = True

    def __init__(self, node: Node, selection: Selection) -> None:
        self._selection = selection
        spec = selected_spec(node.spec, node.grid.cell, selection)
        super().__init__([node], selection_digest(selection), spec=spec, fill=node.fill)
        self.place = None

    def needs(self, box: Box) -> list[Need]:
        return [(0, hull) for hull, _ in self._shares(self._cropped(box))]

    def compute(self, box: Box, read: Reader) -> Values:
        out, selection = np.empty(box.shape, self.dtype), self._cropped(box)
        for hull, share in self._shares(selection):
            block = part_of(read(0, hull), (slice(None, None, each.step) for each in share.ranges))
            selection.as_result(out)[share.places] = selection.as_source(block)[share.within]
        return out

    def memory(self, box: Box) -> int:
        lines = [item.axis for item in self._selection.items if isinstance(item, Line)]
        points = math.prod(n for axis, n in enumerate(box.shape) if axis not in lines)
        return 2 * self.result_bytes(box) + points * _POINT_BYTES * len(self._selection.items)

    def _cropped(self, box: Box) -> Selection:
        return self._selection.crop(tuple(map(range, box.start, box.stop)))

    def _shares(self, selection: Selection) -> Iterator[tuple[Box, Share]]:
        source = self.inputs[0]
        sides = zip(selection.items, source.shape, source.grid.cell, strict=True)
        for share in selection.shares(tuple(max(n, 1) if isinstance(item, Line) else cell for item, n, cell in sides)):
            yield Box((each[0] for each in share.ranges), (each[-1] + 1 for each in share.ranges)), share

    def _layout(self) -> tuple[Grid, Index]:
        cell, anchor, halo, source = list(self.spec.chunks), [0] * self.ndim, [0] * self.ndim, self.inputs[0]
        for old, item in enumerate(self._selection.items):
            if isinstance(item, Line):
                cell[item.axis], anchor[item.axis] = source.grid.cell[old], source.grid.anchor[old]
                halo[item.axis] = source.halo[old]
        return Grid(self.box, tuple(cell), tuple(anchor)), tuple(halo)
