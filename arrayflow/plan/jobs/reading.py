"""Reads the YAML of a job file the way its author meant it."""

from __future__ import annotations

import codecs
import re
from collections.abc import Mapping
from typing import Any

import yaml

from arrayflow.errors import ConfigError
from arrayflow.plan.jobs.variables import hidden, shown, substituted

MOST_BYTES = 2**20
MOST_VALUES = 100_000
MOST_DEPTH = 32


class _Loader(yaml.SafeLoader):
    """Scalars follow YAML 1.2. In 1.1, 1e3 is text, 010 is eight, 10:20 is 620, and `no` is false."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MOST_DEPTH:
            raise ConfigError(f"it is nested more than {MOST_DEPTH} deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]+)*",
    "float": r"[-+]?((\.[0-9]+|[0-9]+\.?[0-9]*)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda loader, node: int(node.value))


def read_yaml(path: str, variables: Mapping[str, str]) -> Any:
    """Raises ConfigError with a message that goes after the file's name."""
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the job file: {error.strerror}; check the path") from None
    if len(data) > MOST_BYTES:
        raise ConfigError("it is over the limit of 1 MiB for a job file")
    try:
        loader = _Loader(hidden(_decoded(data)))
        root = loader.get_single_node()
        if root is None:
            return None
        _check(root)
        _substitute(root, loader, variables, set())
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        line = data.splitlines()[mark.line : mark.line + 1] if mark else []
        for sign, name in ((b"\t", "a tab"), ("\N{NO-BREAK SPACE}".encode(), "a no-break space")):
            if any(sign in text for text in line):
                raise ConfigError(f"{place}this line has {name}; use plain spaces") from None
        problem = " ".join(filter(None, [error.context, error.problem]))
        if b"storage_options" in data:  # What it quotes may be a credential.
            problem = re.sub(r"'[^']{3,}'", "'...'", problem)
        raise ConfigError(f"{place}this is not valid YAML: {problem}") from None
    except (yaml.YAMLError, UnicodeError):
        raise ConfigError("it is not text; save the job as UTF-8") from None
    except ConfigError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ConfigError(f"a value does not fit its YAML type: {error}") from None


def _decoded(data: bytes) -> str:
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


def _substitute(node: yaml.Node, loader: Any, variables: Mapping[str, str], done: set[int]) -> None:
    if id(node) in done:  # An alias is the same node again.
        return
    done.add(id(node))
    if isinstance(node, yaml.ScalarNode) and "$" in node.value:
        node.value = substituted(node.value, variables, node.start_mark.line + 1)
        # Unquoted, it is a number or a truth value if it reads as one, but 007 stays what it was.
        kind = loader.resolve(yaml.ScalarNode, node.value, (True, False))
        if node.style is None and not kind.endswith("merge") and not re.fullmatch(r"0[0-9]+|.*_.*", node.value):
            node.tag = kind
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _substitute(item, loader, variables, done)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            key.value = shown(key.value) if isinstance(key, yaml.ScalarNode) else key.value
            _substitute(value, loader, variables, done)


def _check(root: yaml.Node) -> None:
    """Refuse duplicate keys, and aliases that expand without bound."""
    pending = [(root, 0)]
    for count, (node, depth) in enumerate(pending):
        if count > MOST_VALUES or len(pending) > MOST_VALUES or depth > MOST_DEPTH:
            raise ConfigError(f"with its aliases expanded it has over {MOST_VALUES:,} values or {MOST_DEPTH} levels")
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value in seen:
                    raise ConfigError(f"line {key.start_mark.line + 1}: the key {key.value!r} is given twice; keep one")
                seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
                pending += [(key, depth + 1), (value, depth + 1)]
