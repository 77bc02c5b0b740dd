"""Trees as JSON. A node is an object with one key, which says what it is."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from arrayflow.errors import ConfigError

Path = tuple[str | int, ...]
Node = dict[str, Any]

MOST_NESTING, MOST_LEAVES = 64, 1_000_000
BRANCHES = ("dict", "list", "tuple")


def named(path: Path) -> str:
    """For messages: "a/b", or the keys themselves where that would be ambiguous."""
    is_plain = all(str(key) and "/" not in str(key) and str(key).isprintable() for key in path)
    return "the tree" if not path else repr("/".join(map(str, path))) if is_plain else repr(path)


def branch_of(tree: Any) -> tuple[str, dict[Any, Any]] | None:
    if isinstance(tree, Mapping):
        return "dict", dict(tree)
    return (
        ("tuple" if isinstance(tree, tuple) else "list", dict(enumerate(tree)))
        if isinstance(tree, list | tuple)
        else None
    )


def kind_of(node: Node) -> str:
    return next(iter(node))


def children(node: Node) -> dict[Any, Node]:
    kind = kind_of(node)
    return dict(node[kind]) if kind == "dict" else dict(enumerate(node[kind]))


def joined(kind: str, parts: Mapping[Any, Node]) -> Node:
    return {kind: list(map(list, parts.items())) if kind == "dict" else list(parts.values())}


def encode(tree: Any, array: Callable[[Path, Any], Any]) -> Node:
    """`array` describes each leaf that is no plain value."""
    count = 0

    def visit(part: Any, path: Path) -> Node:
        nonlocal count
        if (count := count + 1) > MOST_LEAVES or len(path) > MOST_NESTING:
            raise ConfigError(
                f"a tree has at most {MOST_LEAVES:,} parts, {MOST_NESTING} deep, but this one goes on at "
                f"{named(path[:8])}; put long lists in arrays, and let no part hold itself"
            )
        if branch := branch_of(part):
            for key in branch[1]:
                if type(key) not in (str, int):
                    raise ConfigError(f"{named(path)} has the key {key!r}; use str or int")
            return joined(branch[0], {key: visit(each, (*path, key)) for key, each in branch[1].items()})
        return _plain(part) or {"array": array(path, part)}

    return visit(tree, ())


def value_of(node: Node) -> Any:
    ((kind, value),) = node.items()
    readers: dict[str, Callable[[Any], Any]] = {"float": float, "complex": complex, "bytes": base64.b64decode}
    return value if kind == "value" else readers[kind](value)


def leaves(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """An empty branch is one too."""
    parts = children(node) if kind_of(node) in BRANCHES else {}
    if not parts:
        yield path, node
    for key, child in parts.items():
        yield from leaves(child, (*path, key))


def merge(nodes: Mapping[int, Node], array: Callable[[Path, dict[int, Any]], Any], path: Path = ()) -> Node:
    """The trees of several ranks as one. Their dicts may have different keys, and all else must agree."""
    (first, node), *others = nodes.items()
    kind = kind_of(node)
    for rank, other in others:
        if kind_of(other) != kind or _essence(other) != _essence(node):
            raise ConfigError(
                f"{named(path)} differs between ranks {first} and {rank}; make it the same, or give each rank's own "
                "value a key of its own"
            )
    if kind == "array":
        return {kind: array(path, {rank: each[kind] for rank, each in nodes.items()})}
    if kind not in BRANCHES:
        return node
    parts: dict[Any, dict[int, Node]] = {}
    for rank, each in nodes.items():
        for key, child in children(each).items():
            parts.setdefault(key, {})[rank] = child
    return joined(kind, {key: merge(own, array, (*path, key)) for key, own in parts.items()})


def _essence(node: Node) -> object:
    kind = kind_of(node)
    return None if kind in ("dict", "array") else len(node[kind]) if kind in BRANCHES else json.dumps(node)


def _plain(value: Any) -> Node | None:
    if isinstance(value, np.generic):  # Some of them are floats or str too.
        return {"value": str(value)} if isinstance(value, str) else None
    if value is None or isinstance(value, bool | int | str):
        return {"value": value}
    if isinstance(value, float | complex):  # As text, since JSON has no NaN.
        return {"float": repr(float(value))} if isinstance(value, float) else {"complex": repr(complex(value))}
    return {"bytes": base64.b64encode(value).decode()} if isinstance(value, bytes) else None
