"""What may stand in an expression beside a Lazy."""

from __future__ import annotations

import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.api.array import Array, view_of
from arrayflow.api.opening import open
from arrayflow.api.plan import Plan, result_view
from arrayflow.array.specs import derive_spec
from arrayflow.array.transactions import is_bound
from arrayflow.array.view import Capturable, View
from arrayflow.array.volume import HeldVolume
from arrayflow.datasets.foreign import foreign_view
from arrayflow.errors import PlanError, require
from arrayflow.expr.broadcasting import broadcast_to
from arrayflow.expr.decoding import decoded
from arrayflow.expr.node import Node, Read, compact
from arrayflow.expr.volume import node_of_view
from arrayflow.geometry import Frame, Index
from arrayflow.identity import pickling
from arrayflow.identity.encoding import checksum
from arrayflow.stores.sources import is_stored


class Expression(Capturable):
    """The part of a Lazy that the functions on it need."""

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node


def is_operand(value: object) -> bool:
    is_array = isinstance(value, Expression | Array | Plan | np.ndarray | list | tuple | range)
    return is_array or is_scalar(value) or is_dask_array(type(value)) or _is_zarr_array(value)


def _is_zarr_array(value: object) -> bool:
    return hasattr(value, "shape") and is_stored(value)


def is_dask_array(kind: type) -> bool:
    return hasattr(kind, "__dask_graph__") and hasattr(kind, "__array_function__")


def foreign_node(data: Any, chunks: Index | None = None) -> Node:
    """The node of a Dask array, or of an array of one of xarray's other backends."""
    xr = require("xarray", "xarray", "A Dask array in an expression")
    variable = xr.Variable([f"dim_{axis}" for axis in range(data.ndim)], data)
    variable.encoding["preferred_chunks"] = dict(zip(variable.dims, chunks or (), strict=False))
    name = data.name if is_dask_array(type(data)) else checksum(pickling.dumps(data))
    view = foreign_view(name, variable)
    return Read(replace(view, frame=Frame.plain(data.ndim)))


def is_scalar(value: object) -> bool:
    return value is None or isinstance(value, numbers.Number | np.generic | str | bytes)


def operand(value: Any) -> Any:
    """A node, or a scalar as it is, since NumPy's rules for dtypes treat Python's scalars in their own way."""
    if type(value) is np.ndarray and not value.ndim and not value.dtype.hasobject:
        return value[()]
    return value if is_scalar(value) else as_node(value)


def as_node(value: Any, decode: bool = True) -> Node:
    if isinstance(value, Expression | Node):
        return value if isinstance(value, Node) else value._node
    value = open(value) if _is_zarr_array(value) else value
    if isinstance(value, Array | Plan):
        view = view_of(value) if isinstance(value, Array) else result_view(value, "an input of an expression")
        if is_bound(view):
            raise PlanError(f"an expression cannot read {view.volume.url} through a transaction; commit that first")
    elif is_dask_array(type(value)):
        return foreign_node(value)
    elif type(value) is np.ndarray and compact(value).shape != value.shape:
        return broadcast_to(as_node(compact(value)), value.shape)
    elif is_operand(value) and not any(isinstance(each, Expression) for each in _items(value)):
        volume = HeldVolume(np.asanyarray(value))
        if volume.spec.dtype.hasobject:
            raise PlanError(f"an expression takes arrays of numbers, not this {type(value).__name__}")
        volume.spec = replace(volume.spec, chunks=derive_spec(volume.spec, {}).chunks)
        view = View.of(volume)
    else:
        raise PlanError(
            f"an expression takes a Lazy, an Array, a plan or a NumPy array, not this {type(value).__name__}; "
            "to join several, use np.stack"
        )
    return decoded(view) if decode else node_of_view(view)


def _items(value: object) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else ()
