"""Turns the data of xarray's variables into Lazies. Their axes have no names, since xarray keeps those."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xarray.core import indexing

from arrayflow.api.lazy import Lazy, node_of
from arrayflow.api.operands import as_node, foreign_node
from arrayflow.array.specs import derive_spec
from arrayflow.datasets.dataset import MOST_HELD
from arrayflow.expr.broadcasting import Full
from arrayflow.expr.elementwise import Elementwise, Kernel
from arrayflow.expr.indexing import indexed
from arrayflow.expr.node import Node, Values
from arrayflow.expr.slicing import Described
from arrayflow.expr.volume import node_of_view
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame, Index
from arrayflow.geometry.chunking import chunk_shape
from arrayflow.identity.fingerprint import fingerprint
from arrayflow.xarray.lazy import BackendView

_PASSING = (indexing.ImplicitToExplicitIndexingAdapter, indexing.CopyOnWriteArray, indexing.MemoryCachedArray)


def chunked(data: Any, chunks: Any) -> Any:
    """A Lazy. Text, times and coordinates are read now if they are small, since xarray needs their values."""
    layers = _layers(data)
    is_label = data.dtype.kind not in "biufc" or getattr(layers[-1], "is_coordinate", False)
    is_planned = isinstance(layers[-1], BackendView) and layers[-1].view.producer and data.dtype.kind in "biufcmM"
    if isinstance(data, _PASSING) and is_label and not is_planned and np.prod(data.shape) <= MOST_HELD:
        return np.asarray(data)
    if data.dtype.kind not in "biufcmM":
        return data.array if isinstance(data, _PASSING) else data
    if (node := _own(layers)) is None:
        is_backend = isinstance(data, indexing.ImplicitToExplicitIndexingAdapter)
        node = foreign_node(data.array, chunk_shape(chunks, data.shape, data.shape)) if is_backend else as_node(data)
    spec = replace(node.spec, frame=Frame.plain(node.ndim), origin=(0,) * node.ndim)
    return Lazy(Described(node, spec)).rechunk(chunks)


def full(shape: Index, fill_value: Any, dtype: Any = None, chunks: Any = None, **_: Any) -> Lazy:
    own = np.asarray(fill_value).dtype if dtype is None else np.dtype(dtype)
    spec = Spec.plain("zarr3", shape, own, chunk_shape(chunks, shape, shape), Frame.plain(len(shape)))
    return Lazy(Full(derive_spec(spec, {"compression": "zstd:1"}), fill_value, own))


def mapped(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any], dtype: Any) -> Lazy:
    """A function of single elements. Its first argument is the Lazy."""
    first, *others = arguments
    return Lazy(_elementwise(node_of(first), _Bound(function, tuple(others), dict(keywords), np.dtype(dtype))))


@dataclass(frozen=True, slots=True)
class _Bound:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    dtype: np.dtype[Any]

    def __call__(self, values: Values, version: str) -> Values:
        if not values.size:
            return np.empty(values.shape, self.dtype)
        return np.asarray(self.function(values, *self.arguments, **self.keywords), self.dtype)


def _elementwise(node: Node, bound: _Bound) -> Node:
    version = fingerprint([bound.function, bound.arguments, bound.keywords, str(bound.dtype)])
    return Elementwise(Kernel("convert", bound, (("version", version),), takes_out=False), [node])


def _layers(data: Any) -> list[Any]:
    """xarray wraps a backend's array in one object for each step of indexing and decoding. The outermost is first."""
    layers = [data]
    while isinstance(layers[-1], (*_PASSING, indexing.ExplicitlyIndexed)) and hasattr(layers[-1], "array"):
        layers.append(layers[-1].array)
    return layers


def _own(layers: list[Any]) -> Node | None:
    """The same steps as nodes, if the backend is ours. A rerun then compares versions, and reads no data."""
    if not isinstance(layers[-1], BackendView):
        return None
    node = node_of_view(layers[-1].view)
    for layer in reversed(layers[:-1]):
        if type(layer) is indexing.LazilyIndexedArray:
            node = indexed(node, layer.key.tuple, outer=True)
        elif callable(function := getattr(layer, "func", None)):
            node = _elementwise(node, _Bound(function, (), {}, layer.dtype))
        elif layer.dtype.kind == "b" and type(layer).__name__.startswith("Bool") and layer.shape == node.shape:
            node = node_of(Lazy(node).astype(bool))
        elif not isinstance(layer, _PASSING):
            return None
    return node
