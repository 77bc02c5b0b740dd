"""Connected components of one block, found on runs: stretches of one object along the last axis."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import kernel
from arrayflow.geometry import Box, Index
from arrayflow.kernels import bitruns
from arrayflow.kernels.joining import advance, unite

Ints = NDArray[Any]

_STROKE = 8


@dataclass(frozen=True, slots=True)
class Components:
    """Components are numbered from 0, in the order of their first elements."""

    shape: Index
    rows: Ints  # where each row's runs begin, and one more entry for the end
    starts: Ints
    stops: Ints
    labels: Ints  # the component of each run
    first: Ints  # the flat index of each component's first element
    sizes: Ints

    def paint(self, ids: Ints, box: Box | None = None) -> Ints:
        """The block, or the part `box` of it, with `ids[c]` on component `c` and 0 elsewhere."""
        box = box or Box.of(self.shape)
        if not len(self.first):
            return np.broadcast_to(np.zeros((), ids.dtype), box.shape)
        rows = np.zeros(1, np.int64)
        for start, stop, size in zip(box.start[:-1], box.stop[:-1], self.shape[:-1], strict=True):
            rows = (rows[:, None] * size + np.arange(start, stop)).reshape(-1)
        out = np.empty((len(rows), box.shape[-1]), ids.dtype)
        bits = f"u{ids.dtype.itemsize}"
        _paint(self.rows, self.starts, self.stops, self.labels, rows, box.start[-1], ids.view(bits), out.view(bits))
        return out.reshape(box.shape)

    @property
    def content(self) -> list[Ints]:
        return [self.rows, self.starts, self.stops, self.labels]


@dataclass(frozen=True, slots=True)
class Painted:
    """Like Components, for those that are held as a label from 1 on each element."""

    labels: Ints
    first: Ints
    sizes: Ints

    def paint(self, ids: Ints, box: Box | None = None) -> Ints:
        labels = self.labels if box is None else self.labels[box.within(Box.of(self.labels.shape))]
        out, bits = np.empty(labels.shape, ids.dtype), f"u{ids.dtype.itemsize}"
        _take(
            np.insert(ids, 0, 0).view(bits),
            np.require(labels, None, ["C", "W"]).reshape(-1),
            out.reshape(-1).view(bits),
        )
        return out

    @property
    def content(self) -> list[Ints]:
        return [self.labels]


def neighbours(joined: tuple[bool, ...], connectivity: int) -> list[Index]:
    """The offsets to an element's neighbours, which differ from it on up to `connectivity` joined axes."""
    offsets = itertools.product(*((-1, 0, 1) if free else (0,) for free in joined))
    return [offset for offset in offsets if 0 < sum(map(abs, offset)) <= connectivity]


def label(values: NDArray[Any], joined: tuple[bool, ...], connectivity: int) -> Components:
    """Join neighbours with equal non-zero values, which are booleans or integers. The block has under 2**31."""
    if not any(values.strides) and not values.flat[0]:
        rows, runs, none = (
            np.zeros(values.size // values.shape[-1] + 1, np.int32),
            np.zeros(0, np.int32),
            np.zeros(0, np.int64),
        )
        return Components(values.shape, rows, runs, runs, runs, none, none)
    flat = np.ascontiguousarray(values).view(f"u{values.dtype.itemsize}").reshape(-1, values.shape[-1])
    shape = np.array(values.shape[:-1], np.int64)
    words = (
        bitruns.pack(flat) if values.dtype.kind == "b" and joined[-1] and flat.shape[1] >= bitruns.NARROWEST else None
    )
    rows, starts, stops = _find_runs(flat, joined[-1]) if words is None else bitruns.find_runs(words)
    if words is not None and connectivity == 1:
        labels = bitruns.join_faces(words, rows, shape, np.array(joined))
    else:
        # Each earlier row that touches a row, and whether its runs also touch diagonally.
        earlier: dict[Index, int] = {}
        for *across, along in neighbours(joined, connectivity):
            if tuple(across) < (0,) * len(across):
                earlier[tuple(across)] = max(earlier.get(tuple(across), 0), along)
        offsets = np.array(list(earlier), np.int64).reshape(len(earlier), values.ndim - 1)
        reach = np.array(list(earlier.values()), np.int32)
        labels = _join_runs(flat, values.dtype.kind != "b", rows, starts, stops, shape, offsets, reach)
    first, sizes = _number(labels, rows, starts, stops, values.shape[-1])
    return Components(values.shape, rows, starts, stops, labels, first, sizes)


@kernel
def roots(count: int, left: Ints, right: Ints) -> Ints:
    """For each of `count` items, the smallest that a chain of (left, right) pairs joins it to."""
    parents = np.arange(count)
    for k in range(len(left)):
        unite(parents, left[k], right[k])
    for item in range(count):
        parents[item] = parents[parents[item]]
    return parents


@kernel
def _take(ids: Ints, labels: Ints, out: Ints) -> None:
    """NumPy's would first widen the labels."""
    for at in range(len(labels)):
        out[at] = ids[labels[at]]


@kernel
def _find_runs(flat: Ints, joined: bool) -> tuple[Ints, Ints, Ints]:
    height, width = flat.shape
    rows = np.zeros(height + 1, np.int32)
    for y in range(height):
        row, after = flat[y], flat[y, 1:]
        count = np.int64(row[0] != 0)
        for x in range(width - 1):
            count += (after[x] != 0) & ((after[x] != row[x]) | (not joined))
        rows[y + 1] = rows[y] + count
    # One entry more than there are runs, since the loop below writes before it knows whether to keep.
    starts, stops = np.empty(rows[height] + 1, np.int32), np.empty(rows[height] + 1, np.int32)
    for y in range(height):
        if rows[y] == rows[y + 1]:
            continue
        row, after = flat[y], flat[y, 1:]
        starts[rows[y]] = 0
        opened, closed = np.uint64(rows[y]) + np.uint64(row[0] != 0), np.uint64(rows[y])
        for x in range(width - 1):
            edge = (after[x] != row[x]) | (not joined)
            starts[opened], stops[closed] = x + 1, x + 1
            opened += np.uint64(edge & (after[x] != 0))
            closed += np.uint64(edge & (row[x] != 0))
        stops[closed] = width
    return rows, starts[:-1], stops[:-1]


@kernel
def _join_runs(
    flat: Ints, compare: bool, rows: Ints, starts: Ints, stops: Ints, shape: Ints, offsets: Ints, reach: Ints
) -> Ints:
    parents = np.arange(len(starts), dtype=np.int32)
    position = np.zeros(len(shape), np.int64)
    for y in range(len(rows) - 1):
        for k in range(len(offsets) if rows[y] < rows[y + 1] else 0):
            other = 0
            for axis in range(len(shape)):
                index = position[axis] + offsets[k, axis]
                if index < 0 or index >= shape[axis]:
                    break
                other = other * shape[axis] + index
            else:
                theirs, end = rows[other], rows[other + 1]
                for mine in range(rows[y], rows[y + 1]):
                    while theirs < end and stops[theirs] + reach[k] <= starts[mine]:
                        theirs += 1
                    touching = theirs
                    while touching < end and starts[touching] < stops[mine] + reach[k]:
                        if not compare or flat[y, starts[mine]] == flat[other, starts[touching]]:
                            unite(parents, mine, touching)
                        touching += 1
        advance(position, shape)
    return parents


@kernel
def _number(parents: Ints, rows: Ints, starts: Ints, stops: Ints, width: int) -> tuple[Ints, Ints]:
    """Turn each run's parent, which comes before it, into its component's number."""
    count = 0
    for run in range(len(parents)):
        count += parents[run] == run
    first, sizes = np.empty(count, np.int64), np.zeros(count, np.int64)
    count = 0
    for y in range(len(rows) - 1):
        for run in range(rows[y], rows[y + 1]):
            if parents[run] == run:
                first[count] = y * width + starts[run]
                parents[run] = count
                count += 1
            else:
                parents[run] = parents[parents[run]]
            sizes[parents[run]] += stops[run] - starts[run]
    return first, sizes


@kernel
def _paint(rows: Ints, starts: Ints, stops: Ints, labels: Ints, chosen: Ints, left: int, ids: Ints, out: Ints) -> None:
    """A row is drawn in a line that stays in the cache. A run is drawn in whole strokes, and the excess wiped."""
    width = out.shape[1]
    line = np.zeros(width + 2 * _STROKE, out.dtype)
    for y in range(len(chosen)):
        first, last = rows[chosen[y]], rows[chosen[y] + 1]
        if left:
            skipped, first = first, last
            while first > skipped and stops[first - 1] > left:
                first -= 1
        for run in range(first, last):
            if starts[run] - left >= width:
                break
            x, end = np.uint64(max(starts[run] - left, 0)), np.uint64(min(stops[run] - left, width))
            value = ids[np.uint64(labels[run])]
            while x < end:
                for k in range(_STROKE):
                    line[x + np.uint64(k)] = value
                x += np.uint64(_STROKE)
            for k in range(_STROKE):
                line[end + np.uint64(k)] = 0
        row = out[y]
        for at in range(width):
            row[at] = line[at]
        line[:] = 0
