"""Sums of products: `einsum`, and so `dot` and `matmul`. The products are never all in memory."""

from __future__ import annotations

import functools
import string
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from arrayflow.errors import PlanError, UnsupportedFunctionError
from arrayflow.expr.broadcasting import aligned, broadcast_spec
from arrayflow.expr.node import Node, Values
from arrayflow.expr.reducers import Reducer, widened
from arrayflow.expr.reducing import Reduce
from arrayflow.expr.slicing import sliced, transposed, without
from arrayflow.geometry import Box, Index

Labels = Sequence[Hashable]
_WORTH_BLAS = 2**16


class Products(Reducer):
    name = "einsum"

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype, self.state_dtype, self.working, self.is_positional = dtype, widened(dtype), 3 * dtype.itemsize, True
        self.working *= 2 if dtype == np.float16 else 1

    def start(self, blocks: Sequence[Values], axes: Index, box: Box) -> Values:
        operands: list[Any] = []
        dtype = np.float32 if self.dtype == np.float16 else self.dtype  # as in NumPy, or a part may overflow
        for block in blocks:
            # An axis that only this input has is summed first, as is longitude under weights by latitude.
            alone = tuple(a for a in axes if block.shape[a] > 1 and sum(each.shape[a] > 1 for each in blocks) == 1)
            if alone and self.dtype.kind == "f" and block.size >= _WORTH_BLAS:
                block = _summed(block, alone)
            operands += [
                block.squeeze().astype(dtype, copy=False),
                [a for a, n in enumerate(block.shape) if n != 1],
            ]
        kept = [axis for axis, n in enumerate(box.shape) if n != 1 and axis not in axes]
        # Where the inputs have all the axes, a matrix product would only add copies.
        is_matrix = box.size >= max(_WORTH_BLAS, 4 * max(block.size for block in blocks))
        found = np.einsum(*operands, kept, optimize=is_matrix)
        return np.array(found, self.state_dtype).reshape([1 if a in axes else n for a, n in enumerate(box.shape)] + [1])

    def combine(self, first: Values, second: Values) -> Values:
        return np.asarray(np.add(first, second, out=first))


def _summed(block: Values, axes: Index) -> Values:
    if block.dtype.kind == "b" and len(axes) == 1 and block.shape[axes[0]] < 2**16:
        return np.asarray(block.view(np.uint8).sum(axes, np.uint16, keepdims=True))
    return np.asarray(block.sum(axes, np.promote_types(block.dtype, np.float64), keepdims=True))


def contracted(nodes: Sequence[Node], labels: Sequence[Labels], result: Labels, dtype: Any = None) -> Node:
    """The sum of the products over the axes whose labels the result lacks."""
    order = list(dict.fromkeys([*result, *(label for own in labels for label in own)]))
    spread = []
    for node, own in zip(nodes, labels, strict=True):
        if len(set(own)) < len(own):
            raise UnsupportedFunctionError("einsum on a Lazy takes no diagonal; index it with [i, i] first")
        node = transposed(node, tuple(own.index(label) for label in order if label in own))
        spread.append(sliced(node, tuple(slice(None) if label in own else None for label in order)))
    try:
        domain = broadcast_spec(aligned(spread), None)
    except PlanError:
        shapes = " and ".join(str(node.shape) for node in nodes)
        raise PlanError(f"the shapes {shapes} have different lengths on axes that are multiplied; check them") from None
    summed = tuple(range(len(result), len(order)))
    own_dtype = functools.reduce(np.promote_types, (node.dtype for node in nodes)) if dtype is None else np.dtype(dtype)
    made = Reduce(spread, summed, Products(own_dtype), domain)
    made.place = None
    return without(made, summed)


def einsum_labels(subscripts: str, ndims: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of each operand's axes and of the result's. Those under an ellipsis are numbers from its end."""
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")

    def labels(text: str, spread: int) -> list[Hashable]:
        before, dots, after = text.partition("...")
        return [*before, *(range(-spread, 0) if dots else ()), *after]

    # NumPy checks the subscripts, and raises its own errors.
    np.einsum(subscripts, *(np.empty((1,) * ndim) for ndim in ndims))
    found = [
        labels(text, ndim - len(text.replace("...", ""))) for text, ndim in zip(given.split(","), ndims, strict=True)
    ]
    most = max(sum(isinstance(label, int) for label in own) for own in found)
    once = sorted(letter for letter in string.ascii_letters if given.count(letter) == 1)
    return list(found), labels(wanted if arrow else "..." + "".join(once), most)
