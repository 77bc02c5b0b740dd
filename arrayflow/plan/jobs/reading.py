"""Reads the YAML of a job file, within limits, and fills in its variables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import Reader

from arrayflow.errors import ConfigError
from arrayflow.plan.jobs.dialect import JobResolver, JobScanner
from arrayflow.plan.jobs.variables import hidden, shown, substituted

MOST_BYTES = 2**20
MOST_VALUES = 100_000
MOST_DEPTH = 32


def read_yaml(path: str, variables: Mapping[str, str]) -> Any:
    """Raises ConfigError with a message that goes after the file's name."""
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the job file: {error.strerror}; check the path") from None
    if len(data) > MOST_BYTES:
        raise ConfigError("it is over the limit of 1 MiB for a job file")
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Scanner, yaml.max_depth = JobResolver, JobScanner, MOST_DEPTH
    yaml.composer.warn_double_anchors = False  # YAML allows it: an alias means the latest anchor of its name.
    try:
        # The library finds the encoding. It parses the text only once the braces of variables are hidden.
        text = data.decode(Reader(data).encoding or "utf-8")
        if (root := yaml.compose(hidden(text))) is None:
            return None
        _check(root)
        _substitute(root, yaml.resolver, variables, set())
        return yaml.constructor.construct_document(root)
    except MaxDepthExceededError:
        raise ConfigError(f"it is nested more than {MOST_DEPTH} deep") from None
    except MarkedYAMLError as error:
        raise ConfigError(_syntax_problem(error, text)) from None
    except (YAMLError, UnicodeError):
        raise ConfigError("it is not text; save the job as UTF-8") from None
    except ConfigError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        raise ConfigError(f"a value does not fit its YAML type: {error}") from None


def _syntax_problem(error: MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark
    place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
    if isinstance(error, DuplicateKeyError):  # Spelt in two ways, as 1 and 01. The library's message has the values.
        return f"{place}this key is given twice; keep one"
    line = "".join(text.splitlines()[mark.line : mark.line + 1]) if mark else ""
    for sign, name in (("\t", "a tab"), ("\N{NO-BREAK SPACE}", "a no-break space")):
        if sign in line:
            return f"{place}this line has {name}; use plain spaces"
    problem = " ".join(filter(None, [error.context, error.problem]))
    if "storage_options" in text:  # What it quotes may be a credential.
        problem = re.sub(r"'[^']{3,}'", "'...'", problem)
    return f"{place}this is not valid YAML: {problem}"


def _substitute(node: Node, resolver: JobResolver, variables: Mapping[str, str], done: set[int]) -> None:
    if id(node) in done:  # An alias is the same node again.
        return
    done.add(id(node))
    if isinstance(node, ScalarNode) and "$" in node.value:
        node.value = substituted(node.value, variables, node.start_mark.line + 1)
        # Unquoted, it is a number or a truth value if it reads as one, but 007 stays what it was.
        tag = str(resolver.resolve(ScalarNode, node.value, (True, False)))
        if node.style is None and not tag.endswith("merge") and not re.fullmatch(r"0[0-9]+|.*_.*", node.value):
            node.tag = tag
    elif isinstance(node, SequenceNode):
        for item in node.value:
            _substitute(item, resolver, variables, done)
    elif isinstance(node, MappingNode):
        for key, value in node.value:
            key.value = shown(key.value) if isinstance(key, ScalarNode) else key.value
            _substitute(value, resolver, variables, done)


def _check(root: Node) -> None:
    """Refuse duplicate keys, and aliases that expand without bound."""
    pending = [(root, 0)]
    for count, (node, depth) in enumerate(pending):
        if count > MOST_VALUES or len(pending) > MOST_VALUES or depth > MOST_DEPTH:
            raise ConfigError(f"with its aliases expanded it has over {MOST_VALUES:,} values or {MOST_DEPTH} levels")
        if isinstance(node, SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key, ScalarNode) and key.value in seen:
                    raise ConfigError(f"line {key.start_mark.line + 1}: the key {key.value!r} is given twice; keep one")
                seen.add(key.value if isinstance(key, ScalarNode) else None)
                pending += [(key, depth + 1), (value, depth + 1)]
