"""Turns packed numbers into their values, and missing ones into NaN, so that arithmetic on them is right."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from arrayflow.array.coding import Coding
from arrayflow.array.interpreting import coding_of, default_fill, meaning_of, value_attributes
from arrayflow.array.meaning import Meaning
from arrayflow.array.view import View
from arrayflow.expr.elementwise import Elementwise, Kernel, astype
from arrayflow.expr.node import Node, Values
from arrayflow.expr.slicing import Described
from arrayflow.expr.volume import node_of_view


def decoded(view: View) -> Node:
    """The view's values, as xarray would give them. Labels stay the integers that they are."""
    node, coding = node_of_view(view), coding_of(view)
    # As in xarray, NetCDF's default fill value alone does not turn integers into floats.
    default = default_fill(view) if view.dtype.kind == "f" or coding.is_packed else None
    meaning = meaning_of(view.dtype, value_attributes(view), default) or Meaning()
    if view.spec.kind == "labels" or not (meaning.has_gaps or coding.is_packed):
        return astype(node, coding.signed)
    if coding.is_packed or coding.dtype.kind != "f" or replace(meaning, period=None).without_nan():
        kernel = Kernel("decode", _decoded, (("coding", coding), ("meaning", meaning)), takes_out=False)
        node = Elementwise(kernel, [node])
    node = Described(node, node.spec, node.place)
    node.has_gaps = meaning.has_gaps
    return node


def _decoded(stored: Values, coding: Coding, meaning: Meaning) -> Values:
    values = coding.decode(stored)
    values = values.astype(values.dtype if values.dtype.kind == "f" else "f4" if values.itemsize <= 2 else "f8")
    np.copyto(values, np.nan, where=meaning.absent(stored.view(coding.signed)))
    return values
