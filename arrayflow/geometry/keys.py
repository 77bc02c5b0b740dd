"""NumPy's rules for an index with arrays in it."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from arrayflow.geometry.box import Box, Index
from arrayflow.geometry.selection import Indices, Line, Selection

MOST_AXES = 64  # NumPy's own limit


class _Arrays(NamedTuple):
    """One item of an index, as an array for each axis that it takes."""

    place: int  # how many axes of the result come before it
    shape: Index
    indices: dict[int, Indices]  # by axis of the sliced view


def split_key(key: Any, shape: Index, outer: bool = False) -> tuple[tuple[Any, ...], Selection | None]:
    """An index as a basic one, and the selection of its result that the arrays then make.

    With `outer`, each array has axes of its own in the result, where NumPy broadcasts them together.
    """
    items = _items(key, len(shape))
    if not any(isinstance(item, np.ndarray) for item in items):
        return tuple(items), None
    basic, arrays, lines = list[Any](), list[_Arrays](), list[tuple[int, int]]()
    axis = sliced = 0
    numbers = []  # of the items that are in `arrays`
    for number, item in enumerate(items):
        if isinstance(item, np.ndarray) or (isinstance(item, int) and not outer):
            own, found = _checked(item, shape, axis)
            arrays.append(_Arrays(len(lines), own, dict(enumerate(found, sliced))))
            basic += [slice(None)] * len(found)
            numbers.append(number)
            axis, sliced = axis + len(found), sliced + len(found)
            continue
        for each in [slice(None)] * (len(shape) - sum(map(_width, items))) if item is ... else [item]:
            basic.append(each)
            if not isinstance(each, int):
                lines.append((sliced, 1 if each is None else len(range(shape[axis])[each])))
            axis, sliced = axis + (each is not None), sliced + (not isinstance(each, int))
    if not outer:
        place = arrays[0].place if numbers[-1] - numbers[0] < len(numbers) else 0
        indices = {axis: each for item in arrays for axis, each in item.indices.items()}
        arrays = [_Arrays(place, _broadcast([item.shape for item in arrays]), indices)]
    sizes = [size for item, size in _along(basic, shape) if not isinstance(item, int)]
    return tuple(basic), _selection(arrays, lines, sizes)


def relative_key(key: Any, box: Box) -> tuple[Any, ...]:
    """From absolute indices, which do not count from the end, to relative ones."""
    items, axis, found = _items(key, box.ndim), 0, []
    for item in items:
        is_plain = item is None or item is ... or _is_mask(item)
        found.append(item if is_plain else _relative(item, box.start[axis], box.stop[axis]))
        axis += box.ndim - sum(map(_width, items)) if item is ... else _width(item)
    return tuple(found)


def _items(key: Any, ndim: int) -> list[Any]:
    """With exactly one ellipsis."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    if (ellipses := sum(item is ... for item in items)) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if (used := sum(map(_width, items))) > ndim:
        raise IndexError(f"too many indices: the array has {ndim} axes, but {used} were indexed")
    if ndim + sum(item is None for item in items) - sum(isinstance(item, int) for item in items) > MOST_AXES:
        raise IndexError(f"a view has at most {MOST_AXES} axes")
    return items if ellipses else [*items, ...]


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if (
        hasattr(item, "__index__")
        and not isinstance(item, bool | np.bool_)
        and not np.ndim(item)
        and not _is_mask(item)
    ):
        try:
            return operator.index(item)
        except TypeError:
            pass
    array = np.array(item)  # A copy, so that the view stays what it is.
    if not array.size and not isinstance(item, np.ndarray) and array.dtype.kind == "f":
        return array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise IndexError(f"an index is made of integers, slices, None, '...' and arrays of those, not {array.dtype}")
    return array


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind == "b"


def _width(item: Any) -> int:
    """How many axes it takes."""
    return int(item.ndim) if _is_mask(item) else int(item is not None and item is not ...)


def _along(basic: list[Any], shape: Index) -> list[tuple[Any, int]]:
    sizes = iter(shape)
    return [(item, 1 if item is None else next(sizes)) for item in basic]


def _checked(item: Any, shape: Index, axis: int) -> tuple[Index, list[Indices]]:
    if isinstance(item, int) and not -shape[axis] <= item < shape[axis]:
        raise IndexError(f"index {item} is out of bounds for axis {axis} with size {shape[axis]}")
    if not _is_mask(item):
        if np.asarray(item).dtype == np.uint64 and np.size(item) and np.max(item) >= 2**63:
            raise IndexError(f"index {np.max(item)} is out of bounds for axis {axis} with size {shape[axis]}")
        return np.shape(item), [np.asarray(item, np.int64)]
    if any(n and n != size for n, size in zip(item.shape, shape[axis:], strict=False)):
        raise IndexError(
            f"a boolean index of shape {item.shape} does not match the axes {shape[axis : axis + item.ndim]}"
        )
    return (int(np.count_nonzero(item)),), list(np.nonzero(item)) if item.ndim else []


def _broadcast(shapes: list[Index]) -> Index:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"index arrays of shapes {shapes} do not broadcast together; see .oindex") from None


def _selection(arrays: list[_Arrays], lines: list[tuple[int, int]], sizes: list[int]) -> Selection:
    ndim = len(lines) + sum(len(item.shape) for item in arrays)
    shape, items = list[int](), dict[int, Line | Indices]()
    for place in range(len(lines) + 1):
        for item in (item for item in arrays if item.place == place):
            shape += item.shape
            for axis, indices in item.indices.items():
                size = sizes[axis]
                low, high = (indices.min(), indices.max()) if math.prod(item.shape) else (0, -1)
                if low < -size or high >= size:
                    raise IndexError(
                        f"index {low if low < -size else high} is out of bounds for an axis with size {size}"
                    )
                padded = (1,) * (len(shape) - indices.ndim) + indices.shape + (1,) * (ndim - len(shape))
                items[axis] = (indices % size if low < 0 else indices).reshape(padded)
        for axis, size in lines[place : place + 1]:
            items[axis] = Line(len(shape), range(size))
            shape.append(size)
    return Selection(tuple(shape), tuple(items[axis] for axis in range(len(items))))


def _relative(item: Any, start: int, stop: int) -> Any:
    def shifted(index: Any, lowest: int, highest: int) -> int:
        if not lowest <= operator.index(index) <= highest:
            raise IndexError(f"the absolute index {index} is outside {start}:{stop}")
        return operator.index(index) - start

    if isinstance(item, np.ndarray):
        for end in (item.min(), item.max()) if item.size else ():
            shifted(end, start, stop - 1)
        return item.astype(np.int64) - start
    if not isinstance(item, slice):
        return shifted(item, start, stop - 1)
    back = item.step is not None and item.step < 0
    ends = [None if end is None else shifted(end, start - back, stop - back) for end in (item.start, item.stop)]
    # Just before the first element is -1, which a relative slice would read as the last.
    return slice(0, 0) if ends[0] == -1 else slice(ends[0], None if ends[1] == -1 else ends[1], item.step)
