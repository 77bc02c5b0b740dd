"""A half-open range of elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Index = tuple[int, ...]


@dataclass(frozen=True, slots=True, init=False, eq=False)
class Box:
    """The elements from `start` up to `stop`, in absolute coordinates."""

    start: Index
    stop: Index

    HASHED_AS = "Box(start={start}, stop={stop})"

    def __init__(self, start: Iterable[int], stop: Iterable[int]) -> None:
        # Plain ints never overflow, and NumPy's are not valid as Beam keys or JSON.
        low = tuple(map(operator.index, start))
        high = tuple(map(operator.index, stop))
        if len(low) != len(high):
            raise ValueError(f"the corners {low} and {high} of a box differ in rank")
        high = tuple(map(max, low, high))
        object.__setattr__(self, "start", low)
        object.__setattr__(self, "stop", high)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and self.start == other.start and self.stop == other.stop

    def __hash__(self) -> int:
        return hash((self.start, self.stop))

    @classmethod
    def of(cls, shape: Index, origin: Index | None = None) -> Box:
        """The box of an array of `shape` whose first element is at `origin`."""
        start = (0,) * len(shape) if origin is None else origin
        return cls(start, map(operator.add, start, shape))

    @property
    def shape(self) -> Index:
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def ndim(self) -> int:
        return len(self.start)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def shift(self, offset: Iterable[int]) -> Box:
        return Box.of(self.shape, tuple(map(operator.add, self.start, offset)))

    def grow(self, halo: Index) -> Box:
        return Box(map(operator.sub, self.start, halo), map(operator.add, self.stop, halo))

    def scale(self, factors: Index) -> Box:
        """The elements under this box in an array that is `factors` times finer."""
        return Box(map(operator.mul, self.start, factors), map(operator.mul, self.stop, factors))

    def coarsen(self, factors: Index) -> Box:
        """The windows of shape `factors` that this box touches."""
        start = tuple(map(operator.floordiv, self.start, factors))
        ends = zip(start, self.stop, self.shape, factors, strict=True)
        return Box(start, (-(-stop // factor) if size else first for first, stop, size, factor in ends))

    def intersect(self, other: Box) -> Box:
        return Box(map(max, self.start, other.start), map(min, self.stop, other.stop))

    def hull(self, other: Box) -> Box:
        """The smallest box that holds the elements of both."""
        if not self.size or not other.size:
            return self if self.size else other
        return Box(map(min, self.start, other.start), map(max, self.stop, other.stop))

    def overlaps(self, other: Box) -> bool:
        return self.intersect(other).size > 0

    def contains(self, other: Box) -> bool:
        return not other.size or self.intersect(other) == other

    def take(self, axes: Iterable[int]) -> Box:
        """The box on those axes alone."""
        axes = tuple(axes)
        return Box((self.start[a] for a in axes), (self.stop[a] for a in axes))

    def with_axis(self, axis: int, start: int, stop: int) -> Box:
        return Box(
            (*self.start[:axis], start, *self.start[axis + 1 :]), (*self.stop[:axis], stop, *self.stop[axis + 1 :])
        )

    def within(self, outer: Box) -> tuple[Any, ...]:
        """The index that gives a view of this box in an ndarray holding `outer`."""
        parts = zip(self.start, self.stop, outer.start, strict=True)
        return (*(slice(a - first, b - first) for a, b, first in parts), ...)

    def __str__(self) -> str:
        return "[" + ", ".join(f"{a}:{b}" for a, b in zip(self.start, self.stop, strict=True)) + "]"
