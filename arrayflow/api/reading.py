"""Computes an expression into memory."""

from __future__ import annotations

import os
import tempfile

import numpy as np

from arrayflow.api.plan import Plan, without_stored_steps
from arrayflow.array.io_context import users_read
from arrayflow.array.view import View
from arrayflow.errors import PlanError
from arrayflow.expr.functions import function_volumes
from arrayflow.expr.node import Node, Values
from arrayflow.ops.barriers import Barriers
from arrayflow.runtime.target import new_target
from arrayflow.stores import open_store

BUDGET = 512 * 2**20


def read(node: Node, budget: int) -> Values:
    """An expression that has barriers runs as a plan, in a temporary folder."""
    barriers = Barriers(budget, is_lasting=False)
    view = barriers.view(node, {})
    if _is_direct(view) or not view.box.size:
        with users_read() as ctx:
            return view.read(view.box, ctx)
    with tempfile.TemporaryDirectory(prefix="arrayflow-") as folder:
        store = open_store(os.path.join(folder, "result"), durable=False)
        operation = barriers.writing(barriers.plan(node), "read", lambda spec: new_target(spec, store))
        without_stored_steps(Plan((operation,))).run()
        with users_read() as ctx:
            return np.asarray(operation.main.read(operation.main.box, ctx))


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
