"""Any index that NumPy takes, except one whose result has a shape that depends on the data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.array.gathering import selected_spec, selection_digest
from arrayflow.buffers import borrow
from arrayflow.expr.broadcasting import unsharded
from arrayflow.expr.elementwise import Elementwise
from arrayflow.expr.node import Need, Node, Planner, Read, Reader, Values, ordered, part_of, with_item
from arrayflow.expr.slicing import indexed_map, sliced
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.keys import split_key
from arrayflow.geometry.selection import Indices, Line, Selection, Share
from arrayflow.identity.encoding import checksum

_POINT_BYTES = 64  # for sorting a point by its chunk


def indexed(node: Node, key: Any, outer: bool = False) -> Node:
    """`node[key]`. With `outer`, each array in the key picks along its own axis."""
    basic, selection = split_key(key, node.shape, outer)
    node = _basic(node, basic)
    if selection is None:
        return node
    # Arrays that each pick along their own axis, as those of `np.ix_` do, are applied one after another.
    items = dict(enumerate(selection.items))
    picks = {axis: item for axis, item in items.items() if not isinstance(item, Line)}
    is_outer = all(item.axis == axis for axis, item in items.items() if isinstance(item, Line))
    is_outer = is_outer and len(selection.shape) == node.ndim and 0 not in selection.shape
    if not is_outer or any(not item.size == item.shape[n] == selection.shape[n] for n, item in picks.items()):
        return Select(node, selection)
    for axis, item in sorted(picks.items(), key=lambda each: each[1].size / node.shape[each[0]]):
        if len(picks) == 1 or not np.array_equal(item.ravel(), np.arange(node.shape[axis])):
            node = Take(node, axis, item.ravel())
    return node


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


class Take(Node):
    """An array of indices along one axis. Blocks stay done when more indices are appended."""

    name = "take"
    depends_on_shape = False
    is_cheap = True

    def __init__(self, node: Node, axis: int, indices: Indices) -> None:
        self._axis, self._indices, spec = axis, np.ascontiguousarray(indices), node.spec
        own = spec.take(tuple(None if each == axis else each for each in range(node.ndim)))
        shape = with_item(spec.shape, axis, len(indices))
        chunks = with_item(spec.chunks, axis, min(spec.chunks[axis], len(indices)))
        own = unsharded(own, shape=shape, chunks=chunks, frame=replace(own.frame, dims=spec.frame.dims))
        self.content = checksum(self._indices.data)
        super().__init__([node], axis, spec=own, fill=node.fill)
        self.place = None

    def needs(self, box: Box) -> list[Need]:
        return [(0, part) for part, _, _ in self._shares(box)]

    def detail(self, box: Box) -> object:
        return checksum(self._indices[box.start[self._axis] : box.stop[self._axis]].data)

    def compute(self, box: Box, read: Reader) -> Values:
        shares = list(self._shares(box))
        if len(shares) == 1 and shares[0][0].shape[self._axis] == 1:
            return np.broadcast_to(read(0, shares[0][0]), box.shape)
        out = borrow(box.shape, self.dtype)
        before: tuple[Any, ...] = (slice(None),) * self._axis
        for part, places, indices in shares:
            values = read(0, part)
            where = slice(places[0], places[-1] + 1) if places[-1] - places[0] < len(places) else places
            out[(*before, where)] = values if part.shape[self._axis] == 1 else values[(*before, indices)]
        return out

    def memory(self, box: Box) -> int:
        return 2 * self.result_bytes(box) + box.shape[self._axis] * _POINT_BYTES

    def planned(self, planner: Planner) -> Node:
        source = self.inputs[0]
        visits = np.count_nonzero(np.diff(self._indices // source.grid.cell[self._axis])) + 1
        is_repeated = (
            len(self._indices) > 2 * source.shape[self._axis] or visits > 2 * source.grid.cells.shape[self._axis]
        )
        if source.is_costly and is_repeated:
            return self.with_inputs([planner.keep(source, "many blocks use each of its values")])
        return self

    def _shares(self, box: Box) -> Iterator[tuple[Box, Indices, Indices]]:
        """For each cell of the input: the box to read, and where its elements lie in the result and in that box."""
        axis, grid = self._axis, self.inputs[0].grid
        indices = self._indices[box.start[axis] : box.stop[axis]]
        order = np.argsort(cells := (indices - grid.anchor[axis]) // grid.cell[axis], kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(cells[order])) + 1):
            low, high = int(indices[places].min()), int(indices[places].max())
            yield box.with_axis(axis, low, high + 1), places, indices[places] - low

    def _layout(self) -> tuple[Grid, Index]:
        grid, halo, axis = self.inputs[0].grid, self.inputs[0].halo, self._axis
        return Grid(self.box, grid.cell, with_item(grid.anchor, axis, 0)), with_item(halo, axis, 0)


class Select(Node):
    """Any other index with arrays. It reads only those cells of its input that hold its elements."""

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
