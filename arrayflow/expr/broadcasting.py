"""NumPy's broadcasting, for nodes and for their coordinates."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.errors import PlanError
from arrayflow.expr.node import Node, Planner, Reader, Values, with_whole_axes
from arrayflow.expr.slicing import sliced
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Frame, Grid, Index
from arrayflow.identity.encoding import encode

_FEW_CELLS = 8


class Spreading(Node):
    """A node that uses one element of an input for many of its own, where that input has an axis of length 1."""

    @property
    def domain(self) -> Grid:
        """The grid that its inputs broadcast to."""
        return self.grid

    def planned(self, planner: Planner) -> Node:
        """A costly input would be computed again by each block along the axes that it lacks."""
        inputs, grid, whole = list(self.inputs), self.domain, set[int]()
        for number, each in enumerate(inputs):
            axes = {axis for axis, n in enumerate(grid.cells.shape) if each.shape[axis] == 1 < n}
            if each.is_costly and axes:
                is_few = math.prod(grid.cells.shape[axis] for axis in axes | whole) <= _FEW_CELLS
                if is_few and grid is self.grid and planner.fits(self, with_whole_axes(grid, axes | whole).cell):
                    whole |= axes  # Blocks can span those axes instead.
                else:
                    inputs[number] = planner.keep(each, "many blocks use each of its values")
        made = copy.copy(self.with_inputs(inputs))
        made.grid = with_whole_axes(made.grid, whole)
        return made


class Broadcast(Spreading):
    name = "broadcast"
    depends_on_shape = False
    is_cheap = True

    def __init__(self, node: Node, shape: Index) -> None:
        node = with_axes(node, len(shape))
        if node.ndim != len(shape) or any(n not in (1, m) or m < 0 for n, m in zip(node.shape, shape, strict=True)):
            raise PlanError(f"an array of shape {node.shape} cannot be broadcast to {shape}; check the shape")
        chunks = tuple(
            c if n == m else max(min(m, 64), 1) for c, n, m in zip(node.spec.chunks, node.shape, shape, strict=True)
        )
        super().__init__([node], spec=unsharded(node.spec, shape=shape, chunks=chunks), fill=node.fill)

    def compute(self, box: Box, read: Reader) -> Values:
        return np.broadcast_to(read(*self.needs(box)[0]), box.shape)

    def memory(self, box: Box) -> int:
        return 0


class Full(Node):
    """One value everywhere, with the shape and coordinates of `spec`."""

    name = "full"
    depends_on_shape = False
    is_cheap = True

    def __init__(self, spec: Spec, value: Any, dtype: np.dtype[Any]) -> None:
        fill = np.full((), value, dtype)[()]
        super().__init__((), encode(fill), dtype=dtype, spec=spec, fill=fill)

    def compute(self, box: Box, read: Reader) -> Values:
        return self.spec.all_fill(box.shape)

    def memory(self, box: Box) -> int:
        return 0


def unsharded(spec: Spec, **changes: Any) -> Spec:
    """A changed spec. Shards would no longer fit its chunks."""
    return replace(spec, shards=None, hashing=None, **changes)


def broadcast_to(node: Node, shape: Index) -> Node:
    return node if node.shape == shape else Broadcast(node, shape)


def with_axes(node: Node, ndim: int) -> Node:
    """The node with new axes in front, up to that many."""
    return sliced(node, (None,) * (ndim - node.ndim)) if node.ndim < ndim else node


def aligned(nodes: Sequence[Node]) -> list[Node]:
    """The nodes with one number of axes, after a check that they broadcast."""
    try:
        ndim = len(np.broadcast_shapes(*{(*(min(n, 2) for n in node.shape),) for node in nodes}))
        found = [with_axes(node, ndim) for node in nodes]
        if any(len({node.shape[axis] for node in found} - {1}) > 1 for axis in range(ndim)):
            raise ValueError
    except ValueError:
        shapes = " and ".join(str(shape) for shape in dict.fromkeys(node.shape for node in nodes))
        raise PlanError(
            f"the shapes {shapes} do not broadcast; as in NumPy, axes are matched from the last, and must have equal "
            "lengths or length 1, so slice, transpose or add axes with [:, None]"
        ) from None
    return found


def broadcast_spec(nodes: Sequence[Node], what: str | None) -> Spec:
    """The spec that aligned nodes broadcast to. Each axis is described by a stored input that has all of it.

    `what` names the operation in the error for axis names that disagree. With None, such axes lose their names.
    """
    ranked = sorted(nodes, key=lambda node: (node.is_held, -math.prod(node.shape)))
    if len(nodes) == 1:
        return nodes[0].spec
    shape = tuple(next((n for n in lengths if n != 1), 1) for lengths in zip(*(n.shape for n in nodes), strict=True))
    owners = [next(node.spec for node in ranked if node.shape[axis] == n) for axis, n in enumerate(shape)]
    names = [{node.spec.frame.dims[axis] for node in nodes} - {None} for axis in range(len(shape))]
    is_clear = [len(own) <= 1 and sum(bool(own & other) for other in names) <= 1 for own in names]
    if what and not all(is_clear):
        found = " and ".join(str(dims) for dims in dict.fromkeys(node.spec.frame.dims for node in nodes) if any(dims))
        raise PlanError(
            f"{what} matches axes by position, but their names disagree: {found}; put them in one order with "
            "transpose(), or rename them with af.open(..., dims=)"
        )
    dims = tuple(next(iter(own), None) if clear else None for own, clear in zip(names, is_clear, strict=True))
    frame = Frame(
        dims,
        tuple(spec.frame.voxel_size[axis] for axis, spec in enumerate(owners)),
        tuple(spec.frame.units[axis] for axis, spec in enumerate(owners)),
        tuple(spec.frame.translation[axis] for axis, spec in enumerate(owners)),
        tuple(dict(role for node in ranked for role in node.spec.frame.roles if role[0] in dims).items()),
    )
    if ranked[0].shape == shape:
        return replace(ranked[0].spec, frame=frame)
    chunks, origin = (tuple(getattr(s, name)[axis] for axis, s in enumerate(owners)) for name in ("chunks", "origin"))
    return unsharded(ranked[0].spec, shape=shape, chunks=chunks, origin=origin, frame=frame)
