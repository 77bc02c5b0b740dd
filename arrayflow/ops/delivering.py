"""Computes expressions into arrays that are not ours, such as NumPy's or zarr-python's, on this machine's threads."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from arrayflow.array.view import View
from arrayflow.expr.node import Node, Values
from arrayflow.expr.volume import Computed
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Frame, Index
from arrayflow.geometry.grid import round_up
from arrayflow.ops.barriers import Barriers, chunks_for
from arrayflow.ops.write import Sink, Write
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.stage import TaskIO
from arrayflow.runtime.staging import MOST_REREADS
from arrayflow.runtime.target import new_target
from arrayflow.stores import Store


class Delivery(NamedTuple):
    node: Node
    put: Callable[[Box, Values], None]
    """Gets each box of the node with its values, from several threads at once."""
    cell: Index | None = None
    """If set, no two boxes share a cell of this shape."""
    start: Index | None = None
    """Where the node's first element lies in the grid of those cells."""


def delivering(deliveries: Sequence[Delivery], barriers: Barriers, folder: Store) -> list[Operation]:
    """The operations, which share their reads. Their receipts and barriers go into `folder`."""
    barriers.share_reads([each.node for each in deliveries])
    group, operations = uuid.uuid4().hex, list[Operation]()
    for number, each in enumerate(deliveries):
        store = folder.child(str(number))
        operation = _operation(each._replace(node=barriers.plan(each.node)), barriers.budget, store)
        if each.cell and operation.sizing().rereads(operation.tiling["block"]) > MOST_REREADS:
            rechunked = barriers.keep(operation.node, "the target has other chunks", each.cell)
            operation = _operation(each._replace(node=rechunked), barriers.budget, store)
        operation.group = group if deliveries[1:] else ""
        operations.append(operation)
    return operations


def _operation(delivery: Delivery, budget: int, store: Store) -> Deliver:
    node = delivery.node
    cell = delivery.cell or chunks_for(node, budget)
    box = Box.of(node.shape, delivery.start or (0,) * node.ndim)
    target = new_target(Spec.plain("zarr3", round_up(box.stop, cell), node.dtype, cell, Frame.plain(node.ndim)), store)
    view = target.view.remap(target.view.map.index(tuple(map(slice, box.start, box.stop)))).move_to(node.box.start)
    operation = Deliver(
        name="compute",
        sources=(View.of(Computed(node, budget)),),
        targets=(replace(target, view=view),),
        region=node.box,
        budget=budget,
        node=node,
        put=delivery.put,
    )
    operation.tile(None)
    return operation


@dataclass(eq=False, kw_only=True)
class Deliver(Write):
    """Its target only lays out the blocks, and gets no chunk."""

    put: Callable[[Box, Values], None]
    needs_this_process = True

    def sink(self, box: Box, io: TaskIO) -> Sink:
        return _Handing(self, io)


class _Handing(Sink):
    operation: Deliver

    def add(self, tile: Box, values: Iterator[Values]) -> None:
        self.operation.put(tile, next(values))
