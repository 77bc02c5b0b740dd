"""`pad`, `roll`, `diff` and `gradient`, made of slices and concatenations as NumPy makes them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.errors import PlanError, UnsupportedFunctionError
from arrayflow.expr.broadcasting import Full, broadcast_to
from arrayflow.expr.elementwise import apply, astype
from arrayflow.expr.node import Node, with_item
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


def gradient(node: Node, axis: int, step: Any, edge_order: int) -> Node:
    """For evenly spaced elements."""
    if edge_order not in (1, 2) or node.shape[axis] <= edge_order:
        raise PlanError(f"a gradient needs edge_order 1 or 2, and more elements than that, not {node.shape[axis]}")
    node = astype(node, np.dtype(float)) if node.dtype.kind in "iu" else node

    def at(start: int, stop: int | None = None) -> Node:
        return along(node, axis, slice(start, stop))

    def weighted(starts: tuple[int, ...], weights: tuple[float, ...]) -> Node:
        a, b, c = (apply(np.multiply, w / step, at(n, n + 1 or None)) for n, w in zip(starts, weights, strict=True))
        return apply(np.add, apply(np.add, a, b), c)

    inner = apply(np.true_divide, apply(np.subtract, at(2), at(0, -2)), 2.0 * step)
    if edge_order == 1:
        first = apply(np.true_divide, apply(np.subtract, at(1, 2), at(0, 1)), step)
        last = apply(np.true_divide, apply(np.subtract, at(-1), at(-2, -1)), step)
    else:
        first, last = weighted((0, 1, 2), (-1.5, 2.0, -0.5)), weighted((-3, -2, -1), (0.5, -2.0, 1.5))
    return concatenated([astype(each, node.dtype) for each in (first, inner, last)], axis, node)
