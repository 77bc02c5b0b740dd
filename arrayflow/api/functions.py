"""The NumPy functions that work on a Lazy. Each takes NumPy's arguments and gives nodes. An axis may be a name."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from arrayflow.api.operands import Expression, as_node, operand
from arrayflow.errors import PlanError, UnsupportedFunctionError
from arrayflow.expr import padding
from arrayflow.expr.broadcasting import Full, aligned, broadcast_spec, broadcast_to
from arrayflow.expr.elementwise import Elementwise, Kernel, apply, astype, where
from arrayflow.expr.indexing import indexed
from arrayflow.expr.node import Node
from arrayflow.expr.products import contracted, einsum_labels
from arrayflow.expr.reshaping import Windows, concatenated, reshaped
from arrayflow.expr.slicing import along, sliced, transposed, without
from arrayflow.geometry import Index
from arrayflow.geometry.axes import find_axes, find_axis, is_sequence

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""By their names in NumPy."""

_UNUSED = {"out": None, "where": True, "order": ("C", "K"), "subok": (True, False), "copy": (True, False, None)}
"""Keywords of NumPy's that change nothing if they have these values."""


def implements(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def call(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A listed function's nodes, or an error that names what is not supported."""
    if name not in FUNCTIONS:
        raise UnsupportedFunctionError(
            f"np.{name} is not supported for a Lazy; if it works on blocks, give it to map_blocks, and otherwise "
            "call read() on a part that fits in memory"
        )
    keywords = {key: value for key, value in keywords.items() if not _is_unused(key, value)}
    try:
        inspect.signature(FUNCTIONS[name]).bind(*arguments, **keywords)
    except TypeError as error:
        raise UnsupportedFunctionError(f"np.{name} on a Lazy does not take these arguments: {error}") from None
    return FUNCTIONS[name](*arguments, **keywords)


def _is_unused(key: str, value: object) -> bool:
    choices = _UNUSED.get(key, ())
    return any(
        type(value) is type(each) and value == each for each in (choices if type(choices) is tuple else [choices])
    )


def axis_of(node: Node, axis: Any, added: int = 0) -> int:
    return find_axis("axis", axis, (*node.spec.frame.dims, *[None] * added))


def axes_of(node: Node, axis: Any) -> Index:
    """In order. None stands for all."""
    if isinstance(axis, Expression):
        raise PlanError("an axis is a number or a name, not an array; to compare two arrays, use maximum or minimum")
    return tuple(range(node.ndim)) if axis is None else tuple(sorted(find_axes("axis", axis, node.spec.frame.dims)))


def _elementwise(name: str, function: Callable[..., Any], arguments: Sequence[Any], **keywords: Any) -> Node:
    kernel = Kernel(name, function, tuple(keywords.items()), takes_out=function is np.clip)
    return Elementwise(kernel, list(map(operand, arguments)))


@implements("where")
def _where(condition: Any, *choices: Any) -> Node:
    if len(choices) != 2:
        raise UnsupportedFunctionError("where on a Lazy needs a condition and two choices; the indices are not lazy")
    return where(*map(operand, (condition, *choices)))


@implements("clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Node:
    return _elementwise("clip", np.clip, [a, min if a_min is None else a_min, max if a_max is None else a_max])


@implements("astype")
def _astype(a: Any, dtype: Any, casting: Any = "unsafe") -> Node:
    np.empty(0, (node := as_node(a)).dtype).real.astype(dtype, casting=casting)  # NumPy refuses what it would.
    return astype(node, np.dtype(dtype))


@implements("round", "around")
def _round(a: Any, decimals: int = 0) -> Node:
    return _elementwise("round", np.round, [a], decimals=operator.index(decimals))


@implements("nan_to_num")
def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Node:
    return _elementwise("nan_to_num", np.nan_to_num, [x], nan=nan, posinf=posinf, neginf=neginf)


@implements("isclose")
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Node:
    return _elementwise("isclose", np.isclose, [a, b], rtol=float(rtol), atol=float(atol), equal_nan=bool(equal_nan))


@implements("isin")
def _isin(element: Any, test_elements: Any, *, invert: bool = False) -> Node:
    if not isinstance(test_elements, np.ndarray | list | tuple | range | int | float):
        raise UnsupportedFunctionError("isin on a Lazy looks among values in memory; call read() on them first")
    among = np.unique(test_elements)
    return _elementwise("isin", _is_among, [element], among=among.tobytes(), dtype=among.dtype, invert=bool(invert))


def _is_among(values: Any, among: bytes, dtype: np.dtype[Any], invert: bool) -> Any:
    return np.isin(values, np.frombuffer(among, dtype), invert=invert)


for _name in ("real", "imag", "angle", "isposinf", "isneginf", "sinc"):
    FUNCTIONS[_name] = functools.partial(lambda name, a: _elementwise(name, getattr(np, name), [a]), _name)

for _name, _ask in {"shape": lambda n: n.shape, "ndim": lambda n: n.ndim, "size": lambda n: n.box.size}.items():
    FUNCTIONS[_name] = functools.partial(lambda ask, a: ask(as_node(a)), _ask)


@implements("result_type")
def _result_type(*values: Any) -> np.dtype[Any]:
    return np.result_type(*(getattr(each, "dtype", each) if not isinstance(each, type) else each for each in values))


@implements("can_cast")
def _can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    return bool(np.can_cast(from_.dtype, to, casting))


@implements("iscomplexobj")
def _iscomplexobj(x: Any) -> bool:
    return as_node(x).dtype.kind == "c"


@implements("copy")
def _copy(a: Any) -> Node:
    return as_node(a)


@implements("full_like")
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Node:
    node = as_node(a)
    return Full(node.spec, fill_value, node.dtype if dtype is None else np.dtype(dtype))


FUNCTIONS["zeros_like"] = lambda a, dtype=None: _full_like(a, 0, dtype)
FUNCTIONS["ones_like"] = lambda a, dtype=None: _full_like(a, 1, dtype)


@implements("transpose", "permute_dims")
def _transpose(a: Any, axes: Any = None) -> Node:
    node = as_node(a)
    order = find_axes("transpose", range(node.ndim)[::-1] if axes is None else axes, node.spec.frame.dims)
    if len(order) != node.ndim:
        raise PlanError(f"transpose got {len(order)} axes, but the array has {node.ndim}; name them all")
    return transposed(node, order)


@implements("moveaxis")
def _moveaxis(a: Any, source: Any, destination: Any) -> Node:
    node = as_node(a)
    old, new = (find_axes("moveaxis", each, node.spec.frame.dims) for each in (source, destination))
    if len(old) != len(new):
        raise PlanError(f"moveaxis needs a destination for each axis, but got {source} and {destination}")
    order = [axis for axis in range(node.ndim) if axis not in old]
    for at, axis in sorted(zip(new, old, strict=True)):
        order.insert(at, axis)
    return transposed(node, tuple(order))


@implements("swapaxes")
def _swapaxes(a: Any, axis1: Any, axis2: Any) -> Node:
    one, other = axis_of(node := as_node(a), axis1), axis_of(node, axis2)
    return transposed(node, tuple({one: other, other: one}.get(axis, axis) for axis in range(node.ndim)))


@implements("squeeze")
def _squeeze(a: Any, axis: Any = None) -> Node:
    node = as_node(a)
    axes = tuple(each for each in axes_of(node, axis) if axis is not None or node.shape[each] == 1)
    if any(node.shape[each] != 1 for each in axes):
        raise PlanError(f"squeeze removes only axes of length 1, but the shape is {node.shape}")
    return without(node, axes)


@implements("expand_dims")
def _expand_dims(a: Any, axis: Any) -> Node:
    ndim = (node := as_node(a)).ndim + (len(axis) if is_sequence(axis) else 1)
    added = find_axes("axis", axis, (None,) * ndim)
    return sliced(node, tuple(None if each in added else slice(None) for each in range(ndim)))


@implements("flip")
def _flip(m: Any, axis: Any = None) -> Node:
    axes = axes_of(node := as_node(m), axis)
    return sliced(node, tuple(slice(None, None, -1 if each in axes else 1) for each in range(node.ndim)))


@implements("take")
def _take(a: Any, indices: Any, axis: Any = None) -> Node:
    node = _ravel(a) if axis is None else as_node(a)
    return indexed(node, (*[slice(None)] * axis_of(node, axis or 0), indices))


@implements("broadcast_to")
def _broadcast_to(array: Any, shape: Any) -> Node:
    return broadcast_to(as_node(array), _shape(shape))


@implements("broadcast_arrays")
def _broadcast_arrays(*arrays: Any) -> tuple[Node, ...]:
    nodes = aligned(list(map(as_node, arrays)))
    return tuple(broadcast_to(node, broadcast_spec(nodes, "broadcast_arrays").shape) for node in nodes)


@implements("reshape")
def _reshape(a: Any, shape: Any = None, *, newshape: Any = None) -> Node:
    return reshaped(as_node(a), _shape(newshape if shape is None else shape))


@implements("ravel")
def _ravel(a: Any) -> Node:
    return reshaped(node := as_node(a), (node.box.size,))


@implements("concatenate", "concat")
def _concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Node:
    nodes = [_ravel(each) if axis is None else as_node(each) for each in arrays]
    nodes = nodes if dtype is None else [astype(node, np.dtype(dtype)) for node in nodes]
    return concatenated(nodes, axis_of(nodes[0], axis or 0), next((each for each in nodes if not each.is_held), None))


@implements("stack")
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Node:
    nodes = list(map(as_node, arrays))
    if len(shapes := {node.shape for node in nodes}) > 1:
        raise PlanError(
            f"stack needs arrays of one shape, but got {' and '.join(map(str, shapes))}; slice them to match"
        )
    at = axis_of(nodes[0], axis, added=1)
    return _concatenate([along(node, at, None) for node in nodes], at, dtype=dtype)


@implements("pad")
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Node:
    node = as_node(array)
    if isinstance(pad_width, dict):
        given = {axis_of(node, axis): np.broadcast_to(width, 2) for axis, width in pad_width.items()}
        pad_width = [given.get(axis, (0, 0)) for axis in range(node.ndim)]
    widths, constants = (np.broadcast_to(each, (node.ndim, 2)).tolist() for each in (pad_width, constant_values))
    for axis in range(node.ndim):
        node = padding.padded(node, axis, (*_shape(widths[axis]),), mode, (*constants[axis],))  # type: ignore[arg-type]
    return node


@implements("roll")
def _roll(a: Any, shift: Any, axis: Any = None) -> Node:
    node = as_node(a)
    if axis is None:
        return reshaped(padding.rolled(_ravel(node), 0, int(np.sum(shift))), node.shape)
    for own, each in np.broadcast(shift, np.array(axis, object)):
        node = padding.rolled(node, axis_of(node, each), operator.index(own))
    return node


@implements("diff")
def _diff(a: Any, n: int = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Node:
    at = axis_of(node := as_node(a), axis)
    if not 0 <= n <= 64:
        raise PlanError(f"diff on a Lazy takes n from 0 to 64, not {n}")
    if n and (prepend is not None or append is not None):
        edge = (*node.shape[:at], 1, *node.shape[at + 1 :])
        parts = [as_node(each) for each in (prepend, node, append) if each is not None]
        node = concatenated([each if each.ndim else broadcast_to(each, edge) for each in parts], at, node)
    return functools.reduce(lambda node, _: padding.differences(node, at), range(n), node)


@implements("gradient")
def _gradient(f: Any, *spacing: Any, axis: Any = None, edge_order: int = 1) -> Node | tuple[Node, ...]:
    node = as_node(f)
    axes = tuple(range(node.ndim)) if axis is None else find_axes("axis", axis, node.spec.frame.dims)
    if len(spacing) != len(axes) and (len(spacing) > 1 or any(map(np.ndim, spacing))):
        raise PlanError("gradient takes one number as the spacing, or else a number or the coordinates for each axis")
    steps = spacing if len(spacing) == len(axes) else (spacing or (1.0,)) * len(axes)
    found = tuple(
        padding.gradient(node, axis, step, edge_order, as_node) for axis, step in zip(axes, steps, strict=True)
    )
    return found[0] if len(found) == 1 else found


@implements("sliding_window_view")
def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None, *, writeable: bool = False) -> Node:
    node, sizes = as_node(x), _shape(window_shape)
    axes = [
        axis_of(node, each) for each in (range(node.ndim) if axis is None else axis if is_sequence(axis) else [axis])
    ]
    if len(axes) != len(sizes) or writeable:
        raise PlanError(f"sliding_window_view needs a window length for each of {len(axes)} axes, and is read-only")
    return functools.reduce(lambda node, pair: Windows(node, *pair), zip(axes, sizes, strict=True), node)


@implements("einsum")
def _einsum(subscripts: Any, *operands: Any, dtype: Any = None, optimize: Any = False) -> Node:
    if not isinstance(subscripts, str):
        raise UnsupportedFunctionError("einsum on a Lazy takes its subscripts as text, such as 'ij,j->i'")
    nodes = list(map(as_node, operands))
    return contracted(nodes, *einsum_labels(subscripts, [node.ndim for node in nodes]), dtype)


@implements("tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Node:
    left, right = as_node(a), as_node(b)
    pairs = axes if is_sequence(axes) else (range(-axes, 0), range(axes))
    ours, theirs = (
        find_axes("axes", own, node.spec.frame.dims) for own, node in zip(pairs, (left, right), strict=True)
    )
    if [left.shape[axis] for axis in ours] != [right.shape[axis] for axis in theirs]:
        raise PlanError(f"the shapes {left.shape} and {right.shape} differ on the axes that are summed; check them")
    labels = [ours[theirs.index(axis)] if axis in theirs else left.ndim + axis for axis in range(right.ndim)]
    result = [label for label in (*range(left.ndim), *labels) if label not in ours]
    return contracted([left, right], [range(left.ndim), labels], result)


@implements("dot")
def _dot(a: Any, b: Any) -> Node:
    left, right = as_node(a), as_node(b)
    if not left.ndim or not right.ndim:
        return apply(np.multiply, left, right)
    return _tensordot(left, right, (-1, max(right.ndim - 2, 0)))


@implements("matmul")
def _matmul(a: Any, b: Any) -> Node:
    left, right = as_node(a), as_node(b)
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[max(right.ndim - 2, 0)]:
        raise PlanError(f"the shapes {left.shape} and {right.shape} do not fit a matrix product; check them")
    row, column = "i" * (left.ndim > 1), "k" * (right.ndim > 1)
    return _einsum(f"...{row}j,...j{column}->...{row}{column}", left, right)


def _shape(shape: Any) -> Index:
    found = tuple(map(operator.index, shape if is_sequence(shape) else [shape]))
    if math.prod(map(abs, found)) >= 2**63:
        raise PlanError(f"the shape {found} has over 2**63 elements")
    return found
