"""What `resample` and `mosaic` share. Their values are those of their sources, on another grid."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from arrayflow.api.array import Array
from arrayflow.api.lazy import node_of
from arrayflow.api.plan import Plan
from arrayflow.array.inheriting import view_attributes, warn_of_lost
from arrayflow.array.interpreting import coding_of
from arrayflow.expr.elementwise import apply, where
from arrayflow.expr.node import Node
from arrayflow.expr.slicing import Described
from arrayflow.expr.volume import attributes_of
from arrayflow.formats.positions import CHANNELS, placing
from arrayflow.geometry import Frame
from arrayflow.plan.arrays.copy import copy_operation
from arrayflow.plan.expressions import source_lazy
from arrayflow.plan.fills import spec_of_expression
from arrayflow.plan.request import Destination, Request, Source


def source_node(request: Request, source: Source) -> Node:
    """Its values. Missing ones are NaN, and missing labels are 0."""
    given = node = node_of(source_lazy(request, source))
    if given.spec.kind != "labels" or given.place is None:
        return given
    for missing in coding_of(given.place).missing:
        node = where(apply(np.equal, node, missing), node.dtype.type(0), node)
    return given if node is given else Described(node, replace(node.spec, kind="labels"), given.place)


def regridded(request: Request, node: Node, like: Node, target: Destination | None, frame: Frame | None = None) -> Plan:
    """The plan that stores the node, with the names and colours of `like`'s channels, and with `frame` if given."""
    found, attributes = view_attributes(like.place)[0] if like.place else {}, attributes_of(node)
    if lost := [name for name in placing(found) if name not in attributes]:
        warn_of_lost(lost, like.place.volume.url if like.place else "the source")
    channels = [axis for axis in range(node.ndim) if like.spec.frame.role(axis) == "channel"]
    if isinstance(found.get(CHANNELS), dict) and all(like.shape[axis] == node.shape[axis] for axis in channels):
        attributes[CHANNELS] = {key: value for key, value in found[CHANNELS].items() if key != "rdefs"}
    spec = spec_of_expression(node, request.options.get("mask") is not None)
    view = request.barriers.view(node, attributes, replace(spec, frame=frame or spec.frame))
    return request.plan(copy_operation(request, request.source(Array(view)), target))
