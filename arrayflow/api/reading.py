"""Computes an expression into memory."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence

import numpy as np

from arrayflow.api.plan import Plan, without_stored_steps
from arrayflow.array.io_context import users_read
from arrayflow.array.view import View
from arrayflow.errors import PlanError
from arrayflow.expr.functions import function_volumes
from arrayflow.expr.node import Node, Values, part_of
from arrayflow.geometry import Box
from arrayflow.ops.barriers import Barriers
from arrayflow.ops.delivering import Delivery, delivering
from arrayflow.stores import open_store

BUDGET = 512 * 2**20


def read(node: Node, budget: int) -> Values:
    return read_all([node], budget)[0]


def read_all(nodes: Sequence[Node], budget: int) -> list[Values]:
    """The values of each node. Several of them share their reads."""
    if len(nodes) == 1 and _is_direct(view := Barriers(budget, is_lasting=False).view(nodes[0], {})):
        with users_read() as ctx:
            return [view.read(view.box, ctx)]
    results = [np.empty(node.shape, node.dtype) for node in nodes]
    deliver([Delivery(node, _filling(out)) for node, out in zip(nodes, results, strict=True)], budget)
    return results


def deliver(deliveries: Sequence[Delivery], budget: int) -> None:
    """Run them as a plan, whose barriers lie in a temporary folder."""
    if deliveries := [each for each in deliveries if each.node.box.size]:
        with tempfile.TemporaryDirectory(prefix="arrayflow-") as folder:
            operations = delivering(deliveries, Barriers(budget, is_lasting=False), open_store(folder, durable=False))
            without_stored_steps(Plan(tuple(operations))).run()


def _filling(out: Values) -> Callable[[Box, Values], None]:
    def put(box: Box, values: Values) -> None:
        part_of(out, map(slice, box.start, box.stop))[...] = values

    return put


def direct_view(node: Node) -> View:
    """The view that a user's function reads when it holds this expression."""
    if not _is_direct(view := Barriers(BUDGET, is_lasting=False).view(node, {})):
        raise PlanError(
            "the function holds a Lazy that needs a pass of its own over the data, which every block would repeat; "
            "give that Lazy to map_blocks as one more input, or call read() on it first"
        )
    return view


def _is_direct(view: View) -> bool:
    has_files = any(volume.files for volume in function_volumes(view))
    return not has_files and not any(base.volume.is_intermediate for base in view.bases)
