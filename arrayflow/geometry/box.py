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
    """A rectangular block of elements, in absolute coordinates. `array[box]` is a view of it.

    Boxes are immutable and hashable. The methods that return a Box make a new one.

    Args:
        start: The index of the first element on each axis.
        stop: The index after the last element on each axis. A stop below its start is raised to it, which gives an
            empty box.

    Example:
        >>> box = af.Box((0, 10), (4, 16))
        >>> print(box, box.shape, box.size)
        [0:4, 10:16] (4, 6) 24
    """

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
        """Make a box from its shape.

        Args:
            shape: The number of elements along each axis.
            origin: The index of the first element; zeros by default.

        Returns:
            The box of an array with that shape and origin.

        Example:
            >>> print(af.Box.of((4, 6), origin=(0, 10)))
            [0:4, 10:16]
        """
        start = (0,) * len(shape) if origin is None else origin
        return cls(start, map(operator.add, start, shape))

    @property
    def shape(self) -> Index:
        """The number of elements along each axis."""
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.start)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def shift(self, offset: Iterable[int]) -> Box:
        """Move the box.

        Args:
            offset: How far to move it along each axis.

        Returns:
            A box of the same shape.

        Example:
            >>> print(af.Box((0, 0), (4, 6)).shift((1, -2)))
            [1:5, -2:4]
        """
        return Box.of(self.shape, tuple(map(operator.add, self.start, offset)))

    def grow(self, halo: Index) -> Box:
        """Add a margin around the box.

        Args:
            halo: For each axis, how many elements to add on both sides.

        Returns:
            The box with its margin.

        Example:
            >>> print(af.Box((0, 0), (4, 6)).grow((1, 0)))
            [-1:5, 0:6]
        """
        return Box(map(operator.sub, self.start, halo), map(operator.add, self.stop, halo))

    def scale(self, factors: Index) -> Box:
        """Convert the box to the coordinates of a finer array.

        Args:
            factors: How many times finer that array is along each axis.

        Returns:
            The elements of the finer array that lie under this box.

        Example:
            >>> print(af.Box((1, 1), (2, 3)).scale((2, 4)))
            [2:4, 4:12]
        """
        return Box(map(operator.mul, self.start, factors), map(operator.mul, self.stop, factors))

    def coarsen(self, factors: Index) -> Box:
        """Convert the box to the coordinates of a coarser array.

        Args:
            factors: How many times coarser that array is along each axis.

        Returns:
            The elements of the coarser array that this box touches, even in part.

        Example:
            >>> print(af.Box((0, 3), (4, 9)).coarsen((2, 4)))
            [0:2, 0:3]
        """
        start = tuple(map(operator.floordiv, self.start, factors))
        ends = zip(start, self.stop, self.shape, factors, strict=True)
        return Box(start, (-(-stop // factor) if size else first for first, stop, size, factor in ends))

    def intersect(self, other: Box) -> Box:
        """Find the elements that two boxes share.

        Args:
            other: A box with the same number of axes.

        Returns:
            Their common box, whose size is 0 if they do not overlap.

        Example:
            >>> print(af.Box([0], [5]).intersect(af.Box([3], [9])))
            [3:5]
        """
        return Box(map(max, self.start, other.start), map(min, self.stop, other.stop))

    def hull(self, other: Box) -> Box:
        """Find the bounding box of two boxes.

        Args:
            other: A box with the same number of axes.

        Returns:
            The smallest box that holds the elements of both. An empty box adds nothing to it.

        Example:
            >>> print(af.Box([0], [2]).hull(af.Box([7], [9])))
            [0:9]
        """
        if not self.size or not other.size:
            return self if self.size else other
        return Box(map(min, self.start, other.start), map(max, self.stop, other.stop))

    def overlaps(self, other: Box) -> bool:
        """Check whether two boxes share an element.

        Args:
            other: A box with the same number of axes.

        Returns:
            True if they do. Boxes that only touch do not overlap.

        Example:
            >>> af.Box([0], [5]).overlaps(af.Box([5], [9]))
            False
        """
        return self.intersect(other).size > 0

    def contains(self, other: Box) -> bool:
        """Check whether another box lies inside this one.

        Args:
            other: A box with the same number of axes.

        Returns:
            True if every element of `other` is in this box, or `other` is empty.

        Example:
            >>> af.Box([0], [5]).contains(af.Box([3], [5]))
            True
        """
        return not other.size or self.intersect(other) == other

    def take(self, axes: Iterable[int]) -> Box:
        """Keep some of the axes.

        Args:
            axes: The numbers of the axes to keep, in their new order.

        Returns:
            The box on those axes alone.

        Example:
            >>> print(af.Box((0, 1, 2), (7, 8, 9)).take([2, 0]))
            [2:9, 0:7]
        """
        axes = tuple(axes)
        return Box((self.start[a] for a in axes), (self.stop[a] for a in axes))

    def with_axis(self, axis: int, start: int, stop: int) -> Box:
        """Replace the range of one axis.

        Args:
            axis: The number of the axis, counted from 0.
            start, stop: Its new range.

        Returns:
            A box that equals this one on the other axes.

        Example:
            >>> print(af.Box((0, 0), (4, 6)).with_axis(1, 2, 3))
            [0:4, 2:3]
        """
        return Box(
            (*self.start[:axis], start, *self.start[axis + 1 :]), (*self.stop[:axis], stop, *self.stop[axis + 1 :])
        )

    def within(self, outer: Box) -> tuple[Any, ...]:
        """Find this box in a NumPy array that holds a larger box.

        Args:
            outer: The box that the NumPy array holds. It must contain this one.

        Returns:
            A tuple to index the NumPy array with, which gives a view of this box.

        Example:
            >>> values = np.array([10, 11, 12, 13])
            >>> values[af.Box([11], [13]).within(af.Box([10], [14]))]
            array([11, 12])
        """
        parts = zip(self.start, self.stop, outer.start, strict=True)
        return (*(slice(a - first, b - first) for a, b, first in parts), ...)

    def __str__(self) -> str:
        return "[" + ", ".join(f"{a}:{b}" for a, b in zip(self.start, self.stop, strict=True)) + "]"
