"""A reduction of each group of indices along an axis, as for a daily mean or a monthly climatology."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator

import numpy as np

from arrayflow.buffers import borrow
from arrayflow.expr.broadcasting import unsharded
from arrayflow.expr.node import Need, Node, Planner, Reader, Values, cell_shape, part_of, with_item
from arrayflow.expr.reducers import Merge, Reducer, States
from arrayflow.expr.reducing import Reduce, extended
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.selection import Indices
from arrayflow.identity.encoding import checksum

_PART_BYTES = 2**25
_SLAB, _LONG_RUN, _FEW_GROUPS = 256, 16, 128


def grouped(reduction: Reduce, axis: int, codes: Indices) -> Node:
    """The reduction, for each group of indices along one of its axes. That axis of the result has the groups.

    Args:
        codes: The number of each index's group, or -1 for none. Every number up to the largest must occur.
    """
    (source,), reducer = reduction.inputs, reduction.reducer
    if others := tuple(each for each in reduction.axes if each != axis):
        source, reducer = Reduce([source], others, States(reducer)), Merge(reducer)
    return GroupReduce(source, axis, codes, reducer)


class GroupReduce(Node):
    """It reads its input a part at a time, so a group may be larger than the memory of a task."""

    depends_on_shape = False
    streams = True

    def __init__(self, node: Node, axis: int, codes: Indices, reducer: Reducer) -> None:
        self.name, self._axis, self._codes, self._reducer = f"grouped {reducer.name}", axis, codes, reducer
        self._rank = node.ndim - reducer.takes_states  # the axes that are not those of a state
        # The indices of group n are members[starts[n] : starts[n + 1]], in order.
        self._members = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(codes[codes >= 0]))])
        self._runs = np.flatnonzero(np.diff(codes, prepend=-2))
        cell, count = cell_shape(node.grid), len(self._starts) - 1
        self._part = cell[axis] * max(_PART_BYTES // max(math.prod(cell) * node.density, 1), 1)
        longest = int(np.diff(self._runs, append=len(codes))[codes[self._runs] >= 0].max())
        chunk = min(max(node.grid.cell[axis] // longest, len(np.unique(codes[: cell[axis]]))), count)
        spec = node.spec.take(tuple(None if each == axis else each for each in range(self._rank)))
        shape, chunks = with_item(spec.shape, axis, count), with_item(spec.chunks, axis, chunk)
        spec = unsharded(spec, shape=shape, chunks=chunks, kind=spec.kind if reducer.picks else "image")
        if reducer.length is not None:
            spec, self.whole_axes = extended(spec, reducer.length), (self._rank,)
        self.content = checksum(codes.data)
        super().__init__([node], (axis, reducer.parameters), dtype=reducer.dtype, spec=spec)
        self.place = None

    def needs(self, box: Box) -> list[Need]:
        return [(0, self._under(box, indices[0], indices[-1] + 1)) for indices in self._parts(box)]

    def costliest_needs(self, box: Box) -> list[Need]:
        longest = int(np.diff(self._starts).max())
        length = max(min(longest, self._part), *(part.shape[self._axis] for _, part in self.needs(box)))
        return [(0, self._under(box, 0, length))]

    def detail(self, box: Box) -> object:
        starts = self._starts[box.start[self._axis] : box.stop[self._axis] + 1]
        return checksum(np.diff(starts).data), checksum(self._members[starts[0] : starts[-1]].data)

    def compute(self, box: Box, read: Reader) -> Values:
        axis, reducer, first = self._axis, self._reducer, box.start[self._axis]
        whole = box.with_axis(self._rank, 0, self.shape[-1]) if self.whole_axes else box
        out, states, sizes = borrow(whole.shape, self.dtype), dict[int, Values](), np.diff(self._starts)
        for indices in self._parts(box):
            part = self._under(box, indices[0], indices[-1] + 1)
            for code, block in self._blocks(read(0, part), indices):
                place = part_of(out, (*[slice(None)] * axis, slice(code - first, code - first + 1)))
                if block.shape[axis] == sizes[code]:
                    place[...] = reducer.reduce([block], (axis,), part)
                    continue
                state = reducer.start([block], (axis,), part)
                states[code] = reducer.combine(states[code], state) if code in states else state
                if indices[-1] >= self._members[self._starts[code + 1] - 1]:
                    place[...] = reducer.finish(states.pop(code))
        return np.asarray(out[box.within(whole)])

    def memory(self, box: Box) -> int:
        ((_, part),) = self.costliest_needs(box)
        plane, groups = math.prod(box.shape[: self._rank]) // box.shape[self._axis], box.shape[self._axis]
        held = 1 if len(self._runs) < len(self._starts) else groups  # Groups that interleave are all open at once.
        largest = min(part.shape[self._axis], int(np.diff(self._starts).max())) * part.size // part.shape[self._axis]
        working = largest * (self._reducer.working + self.inputs[0].dtype.itemsize)
        return self.result_bytes(box) + working + (held + 2) * plane * self._reducer.state_bytes

    def planned(self, planner: Planner) -> Node:
        if planner.is_lasting and (pieces := self._pieces()) is not None:
            partial = GroupReduce(self.inputs[0], self._axis, pieces, States(self._reducer))._fitted(planner)
            states = planner.keep(partial, f"a rerun of the {self.label} then reads only the new end of its input")
            codes = self._codes[partial._members[partial._starts[:-1]]]
            return GroupReduce(states, self._axis, codes, Merge(self._reducer))._fitted(planner)
        return self._fitted(planner)

    def _fitted(self, planner: Planner) -> GroupReduce:
        """With parts that are short enough for the budget."""
        made, cell = copy.copy(self), cell_shape(self.inputs[0].grid)[self._axis]
        while made._part > cell and not planner.fits(made):
            made._part = max(made._part // cell // 2, 1) * cell
        return made

    def _pieces(self) -> Indices | None:
        """Finer groups, whose partial results are worth storing. Appending to the axis changes only the last of them.

        Without those, one more day would make a climatology read that month of every year again.
        """
        codes, count, cell = self._codes, len(self._starts) - 1, self.inputs[0].grid.cell[self._axis]
        runs = np.count_nonzero(codes[self._runs] >= 0)
        if len(self._members) >= _LONG_RUN * runs:
            slab = -(-_SLAB // cell) * cell
            is_wanted = np.diff(self._starts).max() > 4 * slab if runs == count else len(codes) > cell
            keys = np.searchsorted(self._runs, np.arange(len(codes)), "right") + np.arange(len(codes)) // slab
        else:  # Of many groups, such as the days of the year, a new step touches too few to matter.
            slab = -(-2 * _LONG_RUN * count // cell) * cell
            is_wanted = runs > count <= _FEW_GROUPS and len(codes) >= 2 * slab
            keys = np.arange(len(codes)) // slab * count + codes
        if not is_wanted:
            return None
        pieces = np.full(len(codes), -1)
        pieces[codes >= 0] = np.unique(keys[codes >= 0], return_inverse=True)[1]
        return pieces

    def _parts(self, box: Box) -> list[Indices]:
        """The indices in the box's groups, in sets that are each read at once."""
        axis, grid = self._axis, self.inputs[0].grid
        indices = np.sort(self._members[self._starts[box.start[axis]] : self._starts[box.stop[axis]]])
        ends = np.diff((indices - grid.anchor[axis]) // grid.cell[axis]) > 1
        if indices[-1] - indices[0] >= self._part:
            ends |= np.diff((indices - grid.anchor[axis]) // self._part) > 0
        return np.split(indices, np.flatnonzero(ends) + 1)

    def _blocks(self, values: Values, indices: Indices) -> Iterator[tuple[int, Values]]:
        """Each group's share of the values of one part."""
        order = np.argsort(codes := self._codes[indices], kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
            at = indices[own] - indices[0]
            key = slice(at[0], at[-1] + 1) if at[-1] - at[0] < len(at) else at
            yield int(codes[own[0]]), part_of(values, (*[slice(None)] * self._axis, key))

    def _under(self, box: Box, start: int, stop: int) -> Box:
        part, more = box.take(range(self._rank)).with_axis(self._axis, int(start), int(stop)), self.inputs[0].shape
        return Box((*part.start, *[0] * len(more[self._rank :])), (*part.stop, *more[self._rank :]))

    def _layout(self) -> tuple[Grid, Index]:
        source, axis, more = self.inputs[0], self._axis, self.shape[self._rank :]
        cell, anchor, halo = (
            with_item(values[: self._rank], axis, own)
            for values, own in ((source.grid.cell, self.spec.chunks[axis]), (source.grid.anchor, 0), (source.halo, 0))
        )
        return Grid(self.box, cell + more, anchor + (0,) * len(more)), halo + (0,) * len(more)

    def _shrinks(self, source: Node) -> int:
        each = len(self._members) * math.prod(source.shape[self._rank :])
        return max(each // ((len(self._starts) - 1) * math.prod(self.shape[self._rank :])), 1)
