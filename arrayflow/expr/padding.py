"""`pad`, `roll`, `diff` and `gradient`, made of slices and concatenations as NumPy makes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.errors import PlanError, UnsupportedFunctionError
from arrayflow.expr.broadcasting import Full, broadcast_to
from arrayflow.expr.elementwise import apply, astype
from arrayflow.expr.node import Node, Values, with_item
from arrayflow.expr.reshaping import concatenated
from arrayflow.expr.slicing import Described, along

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_MOST_REPEATS = 256


def padded(node: Node, axis: int, widths: tuple[int, int], mode: str, constants: tuple[Any, Any]) -> Node:
    """The result's origin moves back, so that each element keeps its coordinates."""
    length = node.shape[axis]
    if mode not in MODES:
        raise UnsupportedFunctionError(f"pad on a Lazy has no mode={mode!r}; choose from {', '.join(MODES)}")
    if min(widths) < 0 or (any(widths) and not length and mode != "constant"):
        raise PlanError(f"an axis of length {length} cannot be padded by {widths} with mode={mode!r}")
    if not any(widths):
        return node
    if mode in ("constant", "edge") or length == 1:
        shapes = [with_item(node.shape, axis, width) for width in widths]
        if mode == "constant":
            ends = [
                Full(replace(node.spec, shape=shape), value, node.dtype)
                for shape, value in zip(shapes, constants, strict=True)
            ]
            parts: list[Node] = [ends[0], node, ends[1]]
        else:
            first, last = along(node, axis, slice(1)), along(node, axis, slice(-1, None))
            parts = [broadcast_to(first, shapes[0]), node, broadcast_to(last, shapes[1])]
    else:
        parts = [
            *_repeats(node, axis, mode, -widths[0], 0),
            node,
            *_repeats(node, axis, mode, length, length + widths[1]),
        ]
    made = concatenated(parts, axis, node)
    origin = tuple(at - widths[0] * (each == axis) for each, at in enumerate(node.spec.origin))
    return Described(made, replace(made.spec, origin=origin), node.place)


def _repeats(node: Node, axis: int, mode: str, start: int, stop: int) -> list[Node]:
    """The slices that give the indices from `start` to `stop` of an axis that repeats for ever."""
    length, parts = node.shape[axis], list[Node]()
    period = {"wrap": length, "symmetric": 2 * length, "reflect": 2 * length - 2}[mode]
    if stop - start > _MOST_REPEATS * period:
        raise PlanError(f"pad repeats an axis at most {_MOST_REPEATS} times; pad by less, or use broadcast_to")
    while start < stop:
        if (at := start % period) < length:
            taken = range(at, min(length, at + stop - start))
        else:
            first = period - at - (mode == "symmetric")
            taken = range(first, first - min(period - at, stop - start), -1)
        parts.append(along(node, axis, slice(taken.start, None if taken.stop < 0 else taken.stop, taken.step)))
        start += len(taken)
    return parts


def rolled(node: Node, axis: int, shift: int) -> Node:
    if not (shift := shift % (node.shape[axis] or 1)):
        return node
    return concatenated([along(node, axis, slice(-shift, None)), along(node, axis, slice(-shift))], axis, node)


def differences(node: Node, axis: int) -> Node:
    """Each has the coordinates of the later of its two elements, as in xarray."""
    ufunc = np.not_equal if node.dtype.kind == "b" else np.subtract
    return apply(ufunc, along(node, axis, slice(1, None)), along(node, axis, slice(-1)))


def gradient(node: Node, axis: int, spacing: Any, edge_order: int, held: Callable[[Values], Node]) -> Node:
    """`spacing` is the distance between elements, or their coordinates. `held` makes the node of a NumPy array."""
    if edge_order not in (1, 2) or node.shape[axis] <= edge_order:
        raise PlanError(f"a gradient needs edge_order 1 or 2, and more elements than that, not {node.shape[axis]}")
    if np.ndim(spacing) and np.shape(spacing) != (node.shape[axis],):
        raise PlanError(f"an axis of length {node.shape[axis]} needs as many coordinates, not {np.shape(spacing)}")
    node = astype(node, np.dtype(float)) if node.dtype.kind in "iu" else node
    steps: Any = [spacing] * 2
    if np.ndim(spacing):
        coordinates = np.asarray(spacing)
        steps = np.diff(coordinates.astype(float) if coordinates.dtype.kind in "iu" else coordinates)

    def at(start: int, stop: int | None = None) -> Node:
        return along(node, axis, slice(start, stop))

    def weighted(parts: Sequence[Node], weights: Sequence[Any]) -> Node:
        a, b, c = (apply(np.multiply, weight, part) for part, weight in zip(parts, weights, strict=True))
        return apply(np.add, apply(np.add, a, b), c)

    # The arithmetic is NumPy's, step for step, so that the last bits are too.
    starts, ends = [at(0, 1), at(1, 2), at(2, 3)], [at(-3, -2), at(-2, -1), at(-1)]
    if np.all(np.equal(steps, step := steps[0])):
        inner = apply(np.true_divide, apply(np.subtract, at(2), at(0, -2)), 2.0 * step)
        opening, closing = (-1.5 / step, 2.0 / step, -0.5 / step), (0.5 / step, -2.0 / step, 1.5 / step)
    else:
        p, q = (np.reshape(each, with_item((1,) * node.ndim, axis, -1)) for each in (steps[:-1], steps[1:]))
        weights = -q / (p * (p + q)), (q - p) / (p * q), p / (q * (p + q))
        inner = weighted([at(0, -2), at(1, -1), at(2)], list(map(held, weights)))
        p, q = steps[:2]
        opening = -(2.0 * p + q) / (p * (p + q)), (p + q) / (p * q), -p / (q * (p + q))
        p, q = steps[-2:]
        closing = q / (p * (p + q)), -(q + p) / (p * q), (2.0 * q + p) / (q * (p + q))
    if edge_order == 1:
        first = apply(np.true_divide, apply(np.subtract, starts[1], starts[0]), steps[0])
        last = apply(np.true_divide, apply(np.subtract, ends[2], ends[1]), steps[-1])
    else:
        first, last = weighted(starts, opening), weighted(ends, closing)
    return concatenated([astype(each, node.dtype) for each in (first, inner, last)], axis, node)
