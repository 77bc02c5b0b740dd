"""Views that index with arrays. A selection of a selection is one selection."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.geometry.box import Box, Index
from arrayflow.geometry.grid import split_range
from arrayflow.geometry.indexmap import IndexMap, Ranges

Indices = NDArray[np.int64]
_Bucket = tuple[dict[int, Indices], list[Indices]]  # points' indices by source axis, and their places by result axis


class Line(NamedTuple):
    """Evenly spaced indices, along one axis of the result that nothing else uses."""

    axis: int
    indices: range

    @property
    def HASHED_AS(self) -> str:
        return "Line(axis={axis}, indices={indices})"


class Share(NamedTuple):
    """The elements of a selection that lie in one cell."""

    ranges: Ranges  # of the source, around them
    within: tuple[Any, ...]  # their index in `as_source` of those ranges
    places: tuple[Any, ...]  # their index in `as_result` of the whole result


@dataclass(frozen=True, slots=True, eq=False)
class Selection:
    """For each axis of the source, the index that each element of the result has there. Arrays broadcast to `shape`."""

    shape: Index
    items: tuple[Line | Indices, ...]

    @classmethod
    def of(cls, map: IndexMap) -> Selection:
        items: list[Line | Indices] = []
        for stored, (start, step) in enumerate(zip(map.start, map.step, strict=True)):
            if stored in map.axes:
                axis = map.axes.index(stored)
                items.append(Line(axis, range(start, start + map.box.shape[axis] * step, step)))
            else:
                items.append(np.full((1,) * map.box.ndim, start, np.int64))
        return cls(map.box.shape, tuple(items))

    def through(self, inner: Selection) -> Selection:
        """This selection of the result of `inner`, as one of its source."""
        flat = (1,) * len(self.shape)
        if not math.prod(self.shape):
            return Selection(self.shape, (np.zeros(flat, np.int64),) * len(inner.items))

        def follow(item: Line | Indices) -> Line | Indices:
            if not isinstance(item, Line):
                found = item[tuple(0 if n == 1 else self._spread(axis) for axis, n in enumerate(item.shape))]
                return np.asarray(found) if np.ndim(found) else np.full(flat, found)
            (start, step), own = (item.indices.start, item.indices.step), self.items[item.axis]
            if not isinstance(own, Line):
                return (
                    own if (start, step) == (0, 1) else np.asarray(start + own * (step if len(item.indices) > 1 else 0))
                )
            r = own.indices
            return Line(own.axis, range(start + r.start * step, start + r.stop * step, r.step * step))

        return Selection(self.shape, tuple(map(follow, inner.items)))

    def crop(self, ranges: Ranges) -> Selection:
        if tuple(map(len, ranges)) == self.shape:
            return self
        return Selection(tuple(map(len, ranges)), tuple(itertools.starmap(Line, enumerate(ranges)))).through(self)

    def bounds(self) -> Box:
        """Around the elements in the source. There must be some."""
        ends = [np.array([i.indices[0], i.indices[-1]]) if isinstance(i, Line) else i for i in self.items]
        return Box((int(each.min()) for each in ends), (int(each.max()) + 1 for each in ends))

    def as_source(self, block: NDArray[Any]) -> NDArray[Any]:
        """A view with a spare axis first and the lines last, so that NumPy copies rows and not elements."""
        return block.transpose(sorted(range(block.ndim), key=lambda axis: isinstance(self.items[axis], Line)))[None]

    def as_result(self, data: NDArray[Any]) -> NDArray[Any]:
        """The same of the result, with its lines ascending."""
        lines = [item for item in self.items if isinstance(item, Line)]
        data = np.flip(data, tuple(axis for axis, indices in lines if indices.step < 0)) if lines else data
        return data.transpose([*itertools.chain(*self._groups()), *(line.axis for line in lines)])[None]

    def shares(self, cell: Index) -> Iterator[Share]:
        """By the cells of a grid over the source. Elements keep their order, so the last of equal ones wins."""
        groups = self._groups()
        lines = {n: item.indices for n, item in enumerate(self.items) if isinstance(item, Line)}
        lines = {n: indices[:: 1 if indices.step > 0 else -1] for n, indices in lines.items()}
        single = {n: int(i.item()) for n, i in enumerate(self.items) if not isinstance(i, Line) and i.size == 1}
        buckets = [self._buckets(axes, cell, len(groups) - 1 - n) for n, axes in enumerate(groups)]
        cuts = [[places for _, _, places in split_range(indices, cell[n])] for n, indices in lines.items()]
        for makers in itertools.product(*buckets):
            chosen = [make() for make in makers]
            points: dict[int, Any] = single | {n: found for indices, _ in chosen for n, found in indices.items()}
            spans = {n: range(int(np.min(found)), int(np.max(found)) + 1) for n, found in points.items()}
            spare = np.broadcast_to(0, tuple(places[0].size for _, places in chosen))
            within = (spare, *(points[n] - spans[n].start for n in sorted(points)))
            where = (spare, *(each for _, places in chosen for each in places))
            for slices in itertools.product(*cuts):
                spans |= {n: lines[n][cut] for n, cut in zip(lines, slices, strict=True)}
                yield Share(tuple(spans[n] for n in range(len(self.items))), within, (*where, *slices))

    def _spread(self, source_axis: int) -> Indices:
        if not isinstance(item := self.items[source_axis], Line):
            return item
        indices = item.indices[:1] if len(item.indices) == 1 else item.indices
        along = np.array(indices) if len(indices) == 1 else np.arange(indices.start, indices.stop, indices.step)
        return along.astype(np.int64).reshape([-1 if axis == item.axis else 1 for axis in range(len(self.shape))])

    def _groups(self) -> list[list[int]]:
        """The result's axes that are no lines, in groups that no array connects."""
        lines = {item.axis for item in self.items if isinstance(item, Line)}
        groups = [{axis} for axis in range(len(self.shape)) if axis not in lines]
        for item in self.items:
            if not isinstance(item, Line) and (used := {axis for axis, n in enumerate(item.shape) if n > 1}):
                joined = used.union(*(group for group in groups if group & used))
                groups = [*(group for group in groups if not group & used), joined]
        return sorted(map(sorted, groups))

    def _buckets(self, axes: list[int], cell: Index, after: int) -> list[Callable[[], _Bucket]]:
        """A group's points by cell."""
        shape = tuple(n if axis in axes else 1 for axis, n in enumerate(self.shape))
        flat = {
            n: np.broadcast_to(item, shape).reshape(-1)
            for n, item in enumerate(self.items)
            if not isinstance(item, Line) and any(item.shape[axis] > 1 for axis in axes)
        }
        cells = [
            (indices // cell[n]).astype(np.min_scalar_type(indices.max() // cell[n])) for n, indices in flat.items()
        ]
        order = np.lexsort(cells[::-1]) if cells else np.arange(math.prod(shape))
        starts = np.flatnonzero(np.any([np.diff(each[order]) != 0 for each in cells], axis=0)) + 1
        sizes, column = [shape[axis] for axis in axes], (-1, *[1] * after)

        def bucket(points: Indices) -> _Bucket:
            places = [each.reshape(column) for each in np.unravel_index(points, sizes)]
            return {n: indices[points].reshape(column) for n, indices in flat.items()}, places

        return [functools.partial(bucket, points) for points in np.split(order, starts)]
