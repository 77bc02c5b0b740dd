"""What only the source code of the user's modules can tell."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import warnings
from collections.abc import Iterable, Mapping
from numbers import Number
from types import CodeType
from typing import Any, NamedTuple

from arrayflow.identity.bytecode import nested_codes
from arrayflow.identity.encoding import digest
from arrayflow.syntax import despite_threads

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class _Parsed(NamedTuple):
    tree: ast.Module
    codes: list[CodeType]


def syntax_hash(code: CodeType) -> str | None:
    """A hash of the function's syntax tree, which unlike its bytecode is the same in every version of Python.

    It is None if there is no source, or if the source no longer compiles to this code.
    """
    linecache.checkcache(code.co_filename)
    parsed = _parse(_text(code.co_filename))
    on_line = [each for each in parsed.codes if _place(each) == _place(code)] if parsed else []
    if parsed is None or code not in on_line:
        return None
    nodes = [node for node in ast.walk(parsed.tree) if isinstance(node, _DEFINITIONS)]
    own = [node for node in nodes if (getattr(node, "name", "<lambda>"), _first_line(node)) == _place(code)]
    return digest(_outline(own), on_line.index(code))


def is_in_set_order(keys: tuple[Any, ...], namespaces: Iterable[Mapping[str, Any]]) -> bool:
    """Whether a dict seems to have been filled from a set of strings, whose order differs in each process.

    A dict does not remember that. It is taken to be so if one of these modules has a set of just these keys or
    fills a dict from a set, unless the keys stand in this order in a dict display.
    """
    if len(keys) < 2 or all(
        issubclass(kind, Number) for kind in set(map(type, keys))
    ):  # Numbers hash alike in every process.
        return False
    seems_so = False
    for namespace in namespaces:
        cells = namespace.get("_ih")  # A notebook keeps the text of its cells there.
        texts = cells if isinstance(cells, list) else [_text(namespace.get("__file__") or "<string>")]
        fills, displays = _dicts(tuple(texts))
        if keys in displays:
            return False
        sets = (each for each in list(namespace.values()) if type(each) in (set, frozenset))
        seems_so = seems_so or fills or any(len(each) == len(keys) and tuple(each) == keys for each in sets)
    return seems_so


@functools.lru_cache(maxsize=64)
def _dicts(texts: tuple[str, ...]) -> tuple[bool, set[tuple[Any, ...]]]:
    """Whether the program fills a dict while it goes through a set, and the keys of its dict displays."""
    nodes = [node for parsed in filter(None, map(_parse, texts)) for node in ast.walk(parsed.tree)]
    sets = {"set", "frozenset"}

    def has_set(node: ast.AST) -> bool:
        if isinstance(node, ast.Compare) or _called(node) in ("sorted", "len"):
            return False
        sides = (node.left, node.right) if isinstance(node, ast.BinOp) else ()
        is_set = isinstance(node, ast.Set | ast.SetComp) or (isinstance(node, ast.Name) and node.id in sets)
        return is_set or "keys" in map(_called, sides) or any(map(has_set, ast.iter_child_nodes(node)))

    def fills_from_set(node: ast.AST) -> bool:
        if isinstance(node, ast.For):
            stores = (each for each in ast.walk(node) if isinstance(each, ast.Subscript))
            return has_set(node.iter) and any(isinstance(each.ctx, ast.Store) for each in stores)
        if isinstance(node, ast.DictComp):
            return any(has_set(each.iter) for each in node.generators)
        return isinstance(node, ast.Call) and _called(node) in ("dict", "fromkeys") and any(map(has_set, node.args))

    displays: set[tuple[Any, ...]] = set()
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and has_set(node.value):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            sets.update(each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name))
        elif isinstance(node, ast.FunctionDef) and any(has_set(s) for s in node.body if isinstance(s, ast.Return)):
            sets.add(node.name)
        if isinstance(node, ast.Dict):
            displays.add(tuple(getattr(key, "value", None) for key in node.keys))
        elif isinstance(node, ast.Call):
            displays.add(tuple(keyword.arg for keyword in node.keywords))
    return any(map(fills_from_set, nodes)), displays


def _called(node: ast.AST) -> str | None:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", None)


def _text(filename: str) -> str:
    if filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return "".join(linecache.getlines(filename))


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> _Parsed | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it loaded the module.
            tree = despite_threads(lambda: ast.parse(text))
            return _Parsed(tree, list(nested_codes(compile(tree, "<source>", "exec", dont_inherit=True))))
    except (SyntaxError, ValueError, RecursionError):
        return None


def _place(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _first_line(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _outline(node: object) -> object:
    """Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, list):
        return list(map(_outline, node))
    if not isinstance(node, ast.AST):
        return node
    return type(node).__name__, {name: _outline(part) for name, part in ast.iter_fields(node) if part not in (None, [])}
