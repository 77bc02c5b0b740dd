"""Checks the keys of a job file and their types. Their values are checked by the builders."""

from __future__ import annotations

import functools
import operator
from typing import Any, Literal

from pydantic import Field, create_model

from arrayflow.errors import ConfigError, suggest
from arrayflow.plan import registry
from arrayflow.plan.definitions import Definition, Parameter
from arrayflow.plan.jobs.calls import Call
from arrayflow.plan.jobs.validation import Model, Number, Whole, validated
from arrayflow.plan.value_types import ValueType

_SCALARS: dict[type, Any] = {bool: bool, int: Whole, float: Number, str: str}


class JobFile(Model):
    version: Literal[1] = 1
    storage_options: dict[str, Any] | None = None  # for the steps that have none of their own
    steps: dict[str | int, dict[str, Any]] = Field(min_length=1)


def parse_steps(document: Any) -> dict[str, Call]:
    if not isinstance(document, dict):
        raise ConfigError("a job file starts with 'steps:', and has a step on each line under that")
    job = validated(JobFile, document, "")
    definition_of, model_of = functools.cache(registry.definition), functools.cache(_model)
    steps = {}
    for name, fields in job.steps.items():
        where, fields = f"steps.{name}", dict(fields)
        try:
            if (op := fields.pop("op", None)) is None:
                raise ConfigError(f"is missing; {suggest('', registry.names())}")
            definition = definition_of(str(op))
        except ConfigError as error:
            raise ConfigError(f"{where}.op: {error}") from error.__cause__
        by_key = _parameters_by_key(definition, fields)
        if "storage_options" in by_key:
            fields.setdefault("storage_options", job.storage_options)
        model = model_of(tuple((key, each.kind, each.is_required) for key, each in by_key.items()))
        step = validated(model, fields, where, {key: each.kind.in_words() for key, each in by_key.items()})
        values = dict(zip(by_key, dict(step).values(), strict=True))
        steps[str(name)] = call = Call(definition, in_job=True)
        for key in fields:
            call.add(by_key[key], values[key], f"{where}.{key}")
    return steps


def _parameters_by_key(definition: Definition, fields: dict[str, Any]) -> dict[str, Parameter]:
    """The main input has the key `source`, unless the step uses the builder's own word for it, such as `labels`."""
    source = definition.source
    is_renamed = source and ("source" in fields or source.key not in fields)
    return {"source" if is_renamed and each is source else each.key: each for each in definition.parameters}


def _model(keys: tuple[tuple[str, ValueType, bool], ...]) -> type[Model]:
    # The keys are aliases, since a field may not have the name of a model's attribute, such as `copy` or `schema`.
    fields: dict[str, Any] = {
        f"field_{number}": (_annotation(kind), Field(... if is_required else None, alias=key))
        for number, (key, kind, is_required) in enumerate(keys)
    }
    return create_model("Step", __base__=Model, **fields)


def _annotation(kind: ValueType) -> Any:
    if kind.is_any:
        return Any
    forms: list[Any] = [_SCALARS[each] for each in kind.scalars]
    if kind.choices:
        forms.append(Literal[kind.choices])
    if kind.role:
        forms.append(str | dict[Any, Any] if kind.is_array else str)
    if kind.items:
        forms.append(list[_annotation(kind.items)])  # type: ignore[misc]
    if kind.entries:
        forms.append(dict[_annotation(kind.entries[0]), _annotation(kind.entries[1])])  # type: ignore[misc]
    return functools.reduce(operator.or_, forms + [None] * kind.is_optional)
