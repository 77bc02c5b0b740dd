"""The JSON Schema of job files, with which editors complete, explain and check the keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from arrayflow.plan.definitions import Definition, Parameter
from arrayflow.plan.jobs.sources import KEYS
from arrayflow.plan.options import DESCRIPTIONS
from arrayflow.plan.value_types import ValueType

Schema = dict[str, Any]

_NAMES = {bool: "boolean", int: "integer", float: "number"}
_TEXT = {"type": "string"}


def json_schema(definitions: Sequence[Definition]) -> Schema:
    # Each shared option is spelt out once, and the steps refer to it.
    shared = [each for one in definitions for each in one.parameters if each.is_shared and each.key in DESCRIPTIONS]
    options = {each.key: _parameter(each) for each in shared}
    step = {
        "type": "object",
        "required": ["op"],
        "properties": {"op": {"description": "The operation.", "enum": [each.name for each in definitions]}},
        "allOf": [
            {"if": {"properties": {"op": {"const": each.name}}}, "then": _step(each, options)} for each in definitions
        ],
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "arrayflow job",
        "type": "object",
        "additionalProperties": False,
        "required": ["steps"],
        "properties": {
            "version": {"description": "The version of the job file format.", "const": 1},
            "storage_options": {"description": "For each step that has none of its own.", "type": ["object", "null"]},
            "steps": {
                "description": "The steps by name, in any order.",
                "type": "object",
                "minProperties": 1,
                "additionalProperties": step,
            },
        },
        "$defs": _basic_types() | options,
    }


def _reference(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _basic_types() -> dict[str, Schema]:
    """`${NAME}` may stand for any number, truth value or choice."""
    whole, variable = _reference("integer"), _reference("variable")
    index = {"anyOf": [whole, {"type": "string", "pattern": ":"}, {"type": "array", "minItems": 1, "items": whole}]}
    number = {"anyOf": [whole, {"type": "null"}]}
    select = {"type": ["object", "null"], "additionalProperties": index}
    types: dict[str, Schema] = {"path": _TEXT, "level": number, "series": number, "select": select}
    part = {
        "type": "object",
        "additionalProperties": False,
        "required": ["path"],
        "properties": {key: {"description": text, **types[key]} for key, text in KEYS.items()},
    }
    return {
        "variable": {"type": "string", "pattern": r"\$\{"},
        **{name: {"anyOf": [{"type": name}, variable]} for name in _NAMES.values()},
        "array": {"anyOf": [_TEXT, part]},
    }


def _step(definition: Definition, options: Schema) -> Schema:
    properties: Schema = {"op": {"description": definition.description}}
    for each in definition.parameters:
        own = _parameter(each)
        properties[each.key] = _reference(each.key) if own == options.get(each.key) else own
    required = [each.key for each in definition.parameters if each.is_required]
    step: Schema = {"additionalProperties": False, "required": required, "properties": properties}
    if (source := definition.source) and source.key != "source":
        properties["source"] = properties[source.key]
        required.remove(source.key)
        step["oneOf"] = [{"required": ["source"]}, {"required": [source.key]}]
    return step


def _parameter(parameter: Parameter) -> Schema:
    schema = {"description": parameter.description} if parameter.description else {}
    default = parameter.default
    is_json = isinstance(default, str | int) or (isinstance(default, float) and math.isfinite(default))
    return schema | _value(parameter.kind) | ({"default": default} if is_json else {})


def _value(kind: ValueType) -> Schema:
    if kind.is_any:
        return {}
    forms: list[Schema] = [_TEXT if each is str else _reference(_NAMES[each]) for each in kind.scalars]
    if kind.choices:
        forms += [{"enum": list(kind.choices)}, _reference("variable")]
    if kind.role:
        forms.append(_reference("array") if kind.is_array else _TEXT)
    if kind.items:
        forms.append({"type": "array", "items": _value(kind.items)})
    if kind.entries:
        forms.append({"type": "object", "additionalProperties": _value(kind.entries[1])})
    if kind.is_optional:
        forms.append({"type": "null"})
    return dict(forms[0]) if len(forms) == 1 else {"anyOf": forms}
