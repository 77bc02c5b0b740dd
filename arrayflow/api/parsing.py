"""Expressions written as text, as in job files. The text is parsed, and can call nothing but the listed functions."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from arrayflow.api.functions import FUNCTIONS
from arrayflow.api.lazy import Lazy, otsu
from arrayflow.errors import PlanError, suggest
from arrayflow.syntax import despite_threads

MOST_CHARACTERS, MOST_DEPTH = 10_000, 100

_CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan, "newaxis": None}
_DTYPES = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
_DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Invert: operator.invert,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_ADVICE: dict[type[ast.AST], str] = {
    ast.BoolOp: "write (a) & (b) or (a) | (b)",
    ast.Not: "write ~(a)",
    ast.Compare: "write (a < b) & (b < c)",
    ast.IfExp: "write where(condition, a, b)",
}


def functions() -> dict[str, Callable[..., Any]]:
    """All that an expression may call, by name."""
    found: dict[str, Callable[..., Any]] = {name: each for name, each in vars(np).items() if isinstance(each, np.ufunc)}
    found |= {name: getattr(np, name) for name in FUNCTIONS if hasattr(np, name)}
    own: dict[str, Any] = {
        "otsu": otsu,
        "astype": Lazy.astype,
        "sliding_window_view": np.lib.stride_tricks.sliding_window_view,
    }
    return {
        name: each for name, each in found.items() if name not in ("result_type", "copy", "can_cast", "iscomplexobj")
    } | own


def parsed(text: str, inputs: Mapping[str, Lazy]) -> Lazy:
    if not isinstance(text, str) or len(text) > MOST_CHARACTERS:
        raise PlanError(f"an expression is text of at most {MOST_CHARACTERS:,} characters; split it into several steps")
    try:
        tree = despite_threads(lambda: ast.parse(f"({text}\n)", mode="eval"))  # Brackets allow several lines.
    except (SyntaxError, ValueError) as error:
        cause = str(getattr(error, "msg", error))
        cause = "its brackets do not match" if "parenthesis" in cause or "never closed" in cause else cause
        raise PlanError(f"the expression is not valid: {cause}") from None
    except (RecursionError, MemoryError):
        raise PlanError(f"an expression is nested at most {MOST_DEPTH} deep; split it into several steps") from None
    if not isinstance(found := _Evaluator(inputs).value(tree.body, 0), Lazy):
        raise PlanError("the expression must give one array that is made from its inputs; check it")
    return found


class _Evaluator:
    def __init__(self, inputs: Mapping[str, Lazy]) -> None:
        self._names = {**_CONSTANTS, **{name: name for name in _DTYPES}, **inputs}
        self._inputs, self._functions = inputs, functions()

    def value(self, node: ast.AST | None, depth: int) -> Any:
        if depth > MOST_DEPTH:
            raise PlanError(f"an expression is nested at most {MOST_DEPTH} deep; split it into several steps")

        def of(child: ast.AST | None) -> Any:
            return self.value(child, depth + 1)

        match node:
            case None:
                return None
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="np"), attr=name):
                if name not in self._names:
                    raise PlanError(f"the expression has no input {name!r}; {suggest(name, self._inputs)}")
                return self._names[name]
            case ast.Attribute(value=array, attr="T" | "real" | "imag" as name):
                return _applied(node, getattr, _array(node, of(array)), name)
            case ast.Tuple(elts=items):
                return tuple(map(of, items))
            case ast.List(elts=items):
                return list(map(of, items))
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(of(lower), of(upper), of(step))
            case ast.Subscript(value=array, slice=key):
                return _applied(node, operator.getitem, of(array), of(key))
            case ast.UnaryOp(op=op, operand=one) if type(op) in _OPERATORS:
                return _operated(node, _OPERATORS[type(op)], of(one))
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]) if (
                type(op) in _OPERATORS
            ):
                return _operated(node, _OPERATORS[type(op)], of(left), of(right))
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(value=ast.Name(id="np"), attr=name)):
                return self._call(node, name, list(map(of, node.args)), of)
            case ast.Call(func=ast.Attribute(value=array, attr=name)):
                arguments = list(map(of, node.args))
                is_listed = name in ("reshape", "transpose") and len(arguments) > 1
                return self._call(node, name, [of(array), *([arguments] if is_listed else arguments)], of)
        advice = _ADVICE.get(type(getattr(node, "op", None))) or _ADVICE.get(type(node))  # type: ignore[arg-type]
        raise PlanError(
            f"{_quoted(node)} is not allowed in an expression; {advice or 'use NumPy operators and functions'}"
        )

    def _call(self, node: ast.Call, name: str, arguments: list[Any], of: Callable[[ast.AST], Any]) -> Any:
        if name in _DTYPES and len(arguments) == 1:
            return _applied(node, Lazy.astype if isinstance(arguments[0], Lazy) else _scalar, arguments[0], name)
        if name not in self._functions:
            advice = suggest(name, self._functions)
            advice = advice if advice.startswith("did") else "see docs/expressions.md for the list"
            raise PlanError(f"an expression cannot call {name!r}; {advice}")
        function, keywords = self._functions[name], {str(each.arg): of(each.value) for each in node.keywords}
        if isinstance(function, np.ufunc) and (len(arguments) != function.nin or "out" in keywords):
            raise PlanError(f"{_quoted(node)}: {name} takes {function.nin} arguments")
        if isinstance(function, np.ufunc) and all(isinstance(each, int | float) for each in arguments):
            # A Python number, so that sqrt(2) does not turn float32 into float64.
            return _applied(node, lambda: function(*arguments).item())
        first = arguments[0] if arguments else None
        if name == "einsum" or name == "where" or isinstance(function, np.ufunc):
            first = arguments
        if not any(isinstance(each, Lazy) for each in (first if isinstance(first, list | tuple) else [first])):
            raise PlanError(f"{_quoted(node)}: {name} must be given an input, or something made from one")
        return _applied(node, lambda: function(*arguments, **keywords))


def _scalar(value: Any, dtype: str) -> Any:
    return np.dtype(dtype).type(value)


def _array(node: ast.AST, value: Any) -> Lazy:
    if not isinstance(value, Lazy):
        raise PlanError(f"{_quoted(node)} needs an array")
    return value


def _operated(node: ast.AST, function: Callable[..., Any], *values: Any) -> Any:
    """Plain numbers must stay small, or `9 ** 9 ** 9` would never end."""
    if not any(isinstance(each, Lazy) for each in values):
        if not all(isinstance(each, int | float | complex | np.generic) for each in values):
            raise PlanError(f"{_quoted(node)}: an operator takes arrays and numbers")
        is_growing = function in (operator.pow, operator.lshift) and all(isinstance(each, int) for each in values)
        if any(isinstance(each, int) and abs(each) > 2**128 for each in values) or (is_growing and values[1] > 128):
            raise PlanError(f"{_quoted(node)} is too large a number; write it as a float")
    return _applied(node, function, *values)


def _applied(node: ast.AST, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        raise PlanError(f"{_quoted(node)}: {error}") from None


def _quoted(node: ast.AST) -> str:
    try:
        text = ast.unparse(node)
    except RecursionError:
        return "a part of the expression"
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
