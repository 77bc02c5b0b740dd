"""NumPy's reductions for a Lazy. Importing this module adds them to the table of functions."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from arrayflow.api.functions import FUNCTIONS, axes_of, axis_of, implements
from arrayflow.api.operands import Expression, as_node
from arrayflow.errors import PlanError, UnsupportedFunctionError
from arrayflow.expr import histograms
from arrayflow.expr.broadcasting import Full, broadcast_to
from arrayflow.expr.elementwise import apply, astype, where
from arrayflow.expr.node import Node, count
from arrayflow.expr.padding import differences
from arrayflow.expr.quantiles import METHODS, Quantile, Quantiles
from arrayflow.expr.reducers import Extreme, Fold, Moments, Reducer
from arrayflow.expr.reducing import Accumulate, Reduce
from arrayflow.expr.reshaping import reshaped
from arrayflow.expr.rolling import rolled_up
from arrayflow.expr.slicing import along, sliced, transposed, without
from arrayflow.geometry import Index

_MOST_QUANTILES = 4096


def _dtype(function: Callable[..., Any], node: Node, *arguments: Any, **keywords: Any) -> np.dtype[Any]:
    """NumPy's dtype for the result. It raises its own error for values that it does not take."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return np.asarray(function(np.ones((2, 2), node.dtype), *arguments, axis=0, **keywords)).dtype


def _checked(name: str, node: Node, axes: Index, kinds: str, needs_values: bool = False) -> None:
    if node.dtype.kind not in kinds:
        raise UnsupportedFunctionError(f"{name} on a Lazy does not take {node.dtype}; convert it with astype()")
    if needs_values and not count(node.shape, axes):
        raise PlanError(f"an axis of length 0 has no {name}; check the shape {node.shape}")


def _reduced(node: Node, axes: Index, reducer: Reducer, keepdims: bool) -> Node:
    is_plain = (reducer.picks or not reducer.skips_nan) and not keepdims
    if isinstance(reducer, Fold) and is_plain and (rolling := rolled_up(node, axes, reducer.ufunc, reducer.dtype)):
        return rolling
    made = Reduce([node], axes, reducer)
    return made if keepdims else without(made, axes)


def _total(name: str, ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Node:
    axes = axes_of(node := as_node(a), axis)
    _checked(name, node, axes, "biufcm")
    if name == "sum" and (bare := _unmasked(node)):
        name, node = "nansum", bare
    direct = getattr(np, name) if dtype is None else functools.partial(getattr(np, name), dtype=dtype)
    skipped = int(ufunc.identity) if name.startswith("nan") else None
    return _reduced(node, axes, Fold(ufunc, _dtype(direct, node), node.dtype, name, direct, skipped), keepdims)


def _unmasked(node: Node) -> Node | None:
    """`x`, if the node is `where(isnan(x), zeros_like(x), x)`, which is how xarray leaves NaN out of a sum."""
    match node.name, node.inputs:
        case "where", (Node(name="isnan", inputs=(tested,)), Full(fill=0), kept) if tested.key == kept.key:
            return kept if (kept.shape, kept.dtype) == (node.shape, node.dtype) else None
    return None


def _pick(name: str, ufunc: np.ufunc, a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    axes, direct = axes_of(node := as_node(a), axis), getattr(np, name)
    _checked(name, node, axes, "biufcmM", needs_values=ufunc.identity is None)
    return _reduced(node, axes, Fold(ufunc, _dtype(direct, node), node.dtype, name, direct), keepdims)


def _moment(name: str, a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Node:
    axes = axes_of(node := as_node(a), axis)
    _checked(name, node, axes, "biufc")
    if dtype is not None and np.dtype(dtype).kind not in "fc":
        raise UnsupportedFunctionError(f"{name} on a Lazy is computed in floats; use astype() on its result")
    keywords = {"dtype": dtype} | ({"ddof": ddof} if ddof else {})
    direct = functools.partial(getattr(np, name), **keywords)
    return _reduced(node, axes, Moments(name, _dtype(direct, node), node.dtype, direct, ddof), keepdims)


def _position(name: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    node = as_node(a)
    axes = axes_of(node, None) if axis is None else (axis_of(node, axis),)
    _checked(name, node, axes, "biuf", needs_values=True)
    return _reduced(node, axes, Extreme(name, tuple(node.shape[each] for each in axes)), keepdims)


def _running(name: str, ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None) -> Node:
    node = as_node(a)
    node = reshaped(node, (node.box.size,)) if axis is None else node
    _checked(name, node, (), "biufcm")
    own = _dtype(getattr(np, name), node, dtype=dtype)
    if name.startswith("nan") and node.dtype.kind in "fc":
        node = where(apply(np.isnan, node), ufunc.identity, node)
    return Accumulate([node if dtype is None else astype(node, own)], axis_of(node, axis or 0), ufunc, own)


def _quantile(name: str, a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Node:
    axes = axes_of(node := as_node(a), axis)
    _checked(name, node, axes, "biuf", needs_values=True)
    if method not in METHODS:
        raise UnsupportedFunctionError(f"{name} on a Lazy has no method={method!r}; choose from {', '.join(METHODS)}")
    if isinstance(q, Expression) or np.ndim(q) > 1 or not 0 < np.size(q) <= _MOST_QUANTILES:
        raise UnsupportedFunctionError(f"{name} on a Lazy takes a number, or a list of 1 to {_MOST_QUANTILES:,}")
    call = Quantiles(name, q if q is None or type(q) in (int, float) else np.array(q), method)
    with warnings.catch_warnings(action="ignore"):
        dtype = call(np.ones((2, 1), node.dtype), (0,)).dtype
    made: Node = Quantile(sliced(node, (..., None)), axes, call, dtype)
    made = made if keepdims else without(made, axes)
    last = made.ndim - 1
    return transposed(made, (last, *range(last))) if np.ndim(q) else along(made, last, 0)


def _median(name: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    return _quantile(name, a, None, axis, keepdims=keepdims)


for _nan in ("", "nan"):
    for _name, _ufunc in (("sum", np.add), ("prod", np.multiply)):
        FUNCTIONS[_nan + _name] = functools.partial(_total, _nan + _name, _ufunc)
        FUNCTIONS[f"{_nan}cum{_name}"] = functools.partial(_running, f"{_nan}cum{_name}", _ufunc)
    for _names, _function in (
        (("mean", "var", "std"), _moment),
        (("argmin", "argmax"), _position),
        (("percentile", "quantile"), _quantile),
        (("median",), _median),
    ):
        FUNCTIONS.update({_nan + name: functools.partial(_function, _nan + name) for name in _names})

PICKS: dict[str, np.ufunc] = {"min": np.minimum, "max": np.maximum, "nanmin": np.fmin, "nanmax": np.fmax}
PICKS |= {"any": np.logical_or, "all": np.logical_and}
FUNCTIONS.update({name: functools.partial(_pick, name, ufunc) for name, ufunc in PICKS.items()})
FUNCTIONS.update(amin=FUNCTIONS["min"], amax=FUNCTIONS["max"])


@implements("ptp")
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    return apply(np.subtract, *(FUNCTIONS[name](a, axis, keepdims=keepdims) for name in ("max", "min")))


@implements("count_nonzero")
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    return _total("sum", np.add, astype(as_node(a), np.dtype(bool)), axis, np.intp, keepdims=keepdims)


@implements("average")
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Node:
    if weights is None:
        return _moment("mean", a, axis, keepdims=keepdims)
    axes, own = axes_of(node := as_node(a), axis), as_node(weights)
    if own.shape != node.shape:
        if axis is None or len(axes) != 1 or own.shape != (node.shape[axes[0]],):
            raise PlanError(f"weights of shape {own.shape} fit neither the shape {node.shape} nor one axis= of it")
        own = sliced(own, tuple(slice(None) if each in axes else None for each in range(node.ndim)))
    dtype = np.result_type(node.dtype, own.dtype, *([float] if node.dtype.kind in "biu" else []))
    weighted, own = apply(np.multiply, astype(node, dtype), astype(own, dtype)), astype(own, dtype)
    return apply(np.true_divide, *(_total("sum", np.add, each, axes, keepdims=keepdims) for each in (weighted, own)))


@implements("histogram")
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Node, Node]:
    _checked("histogram", node := as_node(a), (), "biuf")
    if isinstance(bins, Expression):
        raise UnsupportedFunctionError("histogram on a Lazy takes its edges in memory; call read() on them first")
    if range is not None and any(isinstance(end, Expression) for end in range):
        range = [reshaped(as_node(end), ()) for end in range]
    own = None if weights is None else broadcast_to(as_node(weights), node.shape)
    counts, edges = histograms.histogram(node, bins, range, own)
    if density:
        widths = astype(differences(edges, 0), np.dtype(float))
        counts = apply(np.true_divide, apply(np.true_divide, counts, widths), _total("sum", np.add, counts))
    return counts, edges
