"""NumPy's ufuncs, and their methods, on nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from arrayflow.api.functions import call
from arrayflow.api.operands import as_node, operand
from arrayflow.api.statistics import PICKS
from arrayflow.errors import UnsupportedFunctionError
from arrayflow.expr.elementwise import Elementwise, Kernel
from arrayflow.expr.node import Node
from arrayflow.expr.slicing import sliced

_METHODS: dict[tuple[np.ufunc, str], str] = {
    (np.add, "reduce"): "sum",
    (np.multiply, "reduce"): "prod",
    (np.add, "accumulate"): "cumsum",
    (np.multiply, "accumulate"): "cumprod",
    **{(ufunc, "reduce"): name for name, ufunc in PICKS.items()},
}


def call_ufunc(ufunc: np.ufunc, method: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[Node, ...]:
    if name := _METHODS.get((ufunc, method)):
        given = {key: value for key, value in keywords.items() if (key, value) != ("dtype", None)}
        return (call(name, arguments, {"axis": 0, **given}),)
    if ufunc is np.matmul and method == "__call__":
        return (call("matmul", arguments, keywords),)
    if method not in ("__call__", "outer") or ufunc.signature:
        name = ufunc.__name__ + f".{method}" * (method != "__call__")
        raise UnsupportedFunctionError(f"np.{name} is not supported for a Lazy; if it works on blocks, use map_blocks")
    if others := set(keywords) - {"dtype", "casting"}:
        raise UnsupportedFunctionError(
            f"np.{ufunc.__name__} on a Lazy does not take {min(others)}=; leave it out, or choose values with np.where"
        )
    operands = list(map(operand, arguments))
    if method == "outer":
        left, right = map(as_node, arguments)
        operands = [sliced(left, (..., *[None] * right.ndim)), right]
    keywords = {
        key: np.dtype(value) if key == "dtype" else value for key, value in keywords.items() if value is not None
    }
    return tuple(Elementwise(Kernel.of_ufunc(ufunc, output, **keywords), operands) for output in range(ufunc.nout))
