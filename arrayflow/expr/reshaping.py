"""Nodes that arrange the same values otherwise: joined, reshaped, or as overlapping windows."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from arrayflow.buffers import borrow
from arrayflow.errors import PlanError
from arrayflow.expr.broadcasting import broadcast_spec, unsharded
from arrayflow.expr.elementwise import astype
from arrayflow.expr.node import Need, Node, Reader, Values, common_layout, compact, is_uniform, part_of, with_item
from arrayflow.expr.slicing import along
from arrayflow.geometry import Box, Grid, Index

_Group = tuple[range, range]  # axes of a reshape's input, and the axes of its result that hold the same elements


def concatenated(nodes: Sequence[Node], axis: int, like: Node | None = None) -> Node:
    """The nodes end to end. The result has the chunks and coordinates of `like`, by default of the first."""
    if len({(node.ndim, node.shape[:axis], node.shape[axis + 1 :]) for node in nodes}) > 1:
        shapes = ", ".join(map(str, dict.fromkeys(node.shape for node in nodes)))
        raise PlanError(f"the shapes {shapes} differ on other axes than {axis}; slice them to match")
    dtype = np.result_type(*{node.dtype for node in nodes})
    parts = [astype(node, dtype) for node in nodes if node.shape[axis]] or [astype(nodes[0], dtype)]
    return parts[0] if len(parts) == 1 else Concatenate(parts, axis, like or parts[0])


class Concatenate(Node):
    name = "concatenate"
    depends_on_shape = False
    is_cheap = True

    def __init__(self, nodes: Sequence[Node], axis: int, like: Node) -> None:
        self._axis, self._ends = axis, list(itertools.accumulate(node.shape[axis] for node in nodes))
        named = {node.spec.frame.dims: along(node, axis, slice(0)) for node in (like, *nodes)}
        dims = broadcast_spec(list(named.values()), "concatenate").frame.dims
        shape = with_item(like.shape, axis, self._ends[-1])
        spec = replace(like.spec, shape=shape, frame=replace(like.spec.frame, dims=dims), hashing=None)
        fills = {None if node.fill is None else node.spec.filled(()).tobytes() for node in nodes}
        fill = nodes[0].fill if len(fills) == 1 else None
        super().__init__(nodes, axis, dtype=nodes[0].dtype, spec=spec, fill=fill)
        self.place = like.place if like.shape == shape else None

    def needs(self, box: Box) -> list[Need]:
        axis, found = self._axis, []
        for number in range(bisect.bisect_right(self._ends, box.start[axis]), len(self._ends)):
            end = self._ends[number]
            if (first := end - self.inputs[number].shape[axis]) >= box.stop[axis]:
                break
            found.append(
                (number, box.with_axis(axis, max(box.start[axis] - first, 0), min(box.stop[axis], end) - first))
            )
        return found

    def costliest_needs(self, box: Box) -> list[Need]:
        """As much of its deepest input as a block of this shape can read."""
        number = max(range(len(self.inputs)), key=lambda n: (self.inputs[n].height, self.inputs[n].density))
        length = min(box.shape[self._axis], self.inputs[number].shape[self._axis])
        needs = self.needs(box)
        is_deeper = self.inputs[number].height > max(self.inputs[n].height for n, _ in needs)
        return needs + [(number, box.with_axis(self._axis, 0, length))] * is_deeper

    def compute(self, box: Box, read: Reader) -> Values:
        parts = [read(*need) for need in self.needs(box)]
        if len(parts) == 1:
            return parts[0]
        if all(compact(part).size == 1 for part in parts) and len({compact(part).tobytes() for part in parts}) == 1:
            return np.broadcast_to(compact(parts[0]), box.shape)
        return np.concatenate(parts, self._axis, out=borrow(box.shape, self.dtype))

    def memory(self, box: Box) -> int:
        return self.result_bytes(box)

    def _layout(self) -> tuple[Grid, Index]:
        grid, halo = common_layout(self.inputs, self.spec)
        axis = self._axis
        number = max(range(len(self.inputs)), key=lambda n: (not self.inputs[n].is_held, self.inputs[n].shape[axis]))
        longest = self.inputs[number]
        length = min(longest.grid.cell[axis], max(longest.shape[axis], 1))
        start = self._ends[number] - longest.shape[axis] + longest.grid.anchor[axis]

        grid = Grid(self.box, with_item(grid.cell, axis, length), with_item(grid.anchor, axis, -(-start % length)))
        return grid, with_item(halo, axis, longest.halo[axis])


def reshaped(node: Node, wanted: Index) -> Node:
    size, known = math.prod(node.shape), math.prod(n for n in wanted if n != -1)
    shape = tuple(size // known if n == -1 and known else n for n in wanted)
    if wanted.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != size:
        raise PlanError(f"an array of shape {node.shape} cannot be reshaped to {wanted}; keep the number of elements")
    return node if shape == node.shape else Reshape(node, shape)


class Reshape(Node):
    """In C order. Within each group of axes that it splits or merges, a block reads one run of elements."""

    name = "reshape"
    depends_on_shape = False
    is_cheap = True

    def __init__(self, node: Node, shape: Index) -> None:
        self._groups = _groups(node.shape, shape)
        self._kept = {new[0]: old[0] for old, new in self._groups if len(old) == len(new) == 1}
        spec = node.spec.take(tuple(map(self._kept.get, range(len(shape)))))
        chunks = self._cells(node.shape, node.spec.chunks, shape)
        while math.prod(chunks) > 4 * math.prod(node.spec.chunks):
            longest = max((axis for axis in range(len(shape)) if axis not in self._kept), key=chunks.__getitem__)
            chunks = with_item(chunks, longest, -(-chunks[longest] // 2))
        # The first axis of a group may grow without moving any element.
        inner = [
            (len(a), len(b), node.shape[a.start + 1 : a.stop], shape[b.start + 1 : b.stop]) for a, b in self._groups
        ]
        super().__init__([node], inner, spec=unsharded(spec, shape=shape, chunks=chunks), fill=node.fill)
        self.place = None

    def needs(self, box: Box) -> list[Need]:
        return [(0, self._spans(box)[0])]

    def compute(self, box: Box, read: Reader) -> Values:
        source, whole, lengths, runs = self._spans(box)
        if is_uniform(values := read(0, source)):
            return np.broadcast_to(values.flat[0], box.shape)
        return np.asarray(part_of(values.reshape(lengths), runs).reshape(whole.shape)[box.within(whole)])

    def memory(self, box: Box) -> int:
        return 2 * self.result_bytes(box)

    def result_bytes(self, box: Box) -> int:
        return self._spans(box)[0].size * self.dtype.itemsize

    def _spans(self, box: Box) -> tuple[Box, Box, list[int], list[slice]]:
        """The input's box, the widened `box`, and for each group the length of the former and where the latter is."""
        source, whole, lengths, runs = self.inputs[0].box, self.box, [], []
        for old, new in self._groups:
            first, last = (_flat(corner, self.shape, new) for corner in (box.start, tuple(n - 1 for n in box.stop)))
            whole, start, stop = _around(whole, new, first, last)
            source, low, high = _around(source, old, start, stop - 1)
            lengths.append(high - low)
            runs.append(slice(start - low, stop - low))
        return source, whole, lengths, runs

    def _cells(self, before: Index, cell: Index, after: Index) -> Index:
        """The cells of the result that hold a cell of the input."""
        found = [1] * len(after)
        for old, new in self._groups:
            run = min(cell[old[0]], before[old[0]]) * math.prod(before[axis] for axis in old[1:]) if old else 1
            for axis in reversed(new):
                found[axis] = max(min(run, after[axis]), 1)
                run = -(-run // found[axis])
        return tuple(cell[self._kept[axis]] if axis in self._kept else n for axis, n in enumerate(found))

    def _layout(self) -> tuple[Grid, Index]:
        source = self.inputs[0]
        anchor, halo = (
            tuple(values[self._kept[axis]] if axis in self._kept else 0 for axis in range(self.ndim))
            for values in (source.grid.anchor, source.halo)
        )
        return Grid(self.box, self._cells(source.shape, source.grid.cell, self.shape), anchor), halo


def _groups(before: Index, after: Index) -> list[_Group]:
    if not math.prod(before):
        return [(range(len(before)), range(len(after)))]
    groups, i, j = [], 0, 0
    while i < len(before) or j < len(after):
        is_old_one, is_new_one = before[i : i + 1] == (1,), after[j : j + 1] == (1,)
        m, n = i + (is_old_one or not is_new_one), j + (is_new_one or not is_old_one)
        while (left := math.prod(before[i:m])) != (right := math.prod(after[j:n])):
            m, n = m + (left < right), n + (left > right)
        groups.append((range(i, m), range(j, n)))
        i, j = m, n
    return groups


def _flat(index: Index, shape: Index, axes: range) -> int:
    return sum(index[axis] * math.prod(shape[axis + 1 : axes.stop]) for axis in axes)


def _around(box: Box, axes: range, first: int, last: int) -> tuple[Box, int, int]:
    """Narrow a box, whole on those axes, to the least that holds a run of flat indices. Also its own run."""
    shape, start, stop = box.shape, 0, 1
    for axis in axes:
        size = math.prod(shape[axis + 1 : axes.stop])
        low, high = (first - start) // size, (last - start) // size
        box, start, stop = box.with_axis(axis, low, high + 1), start + low * size, start + (high + 1) * size
        if low != high:
            break
    return box, start, stop


class Windows(Node):
    """`sliding_window_view` along one axis. Its values are a view of its input, so they take no memory."""

    name = "windows"
    depends_on_shape = False
    is_cheap = True

    def __init__(self, node: Node, axis: int, size: int) -> None:
        if not 0 <= size <= node.shape[axis]:
            raise PlanError(f"a window of {size} does not fit an axis of length {node.shape[axis]}; shorten it")
        self.axis, self.whole_axes = axis, (node.ndim,)
        self.own_halo = tuple(size // 2 * (each == axis) for each in range(node.ndim + 1))
        shape = (*node.shape[:axis], node.shape[axis] - size + 1, *node.shape[axis + 1 :], size)
        spec = unsharded(node.spec.take((*range(node.ndim), None)), shape=shape, chunks=(*node.spec.chunks, size or 1))
        super().__init__([node], axis, spec=spec, fill=node.fill)

    def needs(self, box: Box) -> list[Need]:
        start, stop = box.start[self.axis] + box.start[-1], box.stop[self.axis] + box.stop[-1] - 1
        return [(0, box.take(range(box.ndim - 1)).with_axis(self.axis, start, stop))]

    def compute(self, box: Box, read: Reader) -> Values:
        return np.lib.stride_tricks.sliding_window_view(read(*self.needs(box)[0]), box.shape[-1], self.axis)

    def memory(self, box: Box) -> int:
        return 0

    def result_bytes(self, box: Box) -> int:
        return self.inputs[0].result_bytes(self.needs(box)[0][1])

    def _layout(self) -> tuple[Grid, Index]:
        grid = self.inputs[0].grid
        return Grid(self.box, (*grid.cell, self.spec.chunks[-1]), (*grid.anchor, 0)), (*self.inputs[0].halo, 0)
