"""Checks a part of a job file against a pydantic model, and turns the first failure into one message."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from arrayflow.errors import ConfigError, suggest
from arrayflow.stores.redaction import redact

M = TypeVar("M", bound=BaseModel)

_UNKNOWN_KEY = ("extra_forbidden", "invalid_key")


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[int | float, BeforeValidator(_not_boolean)]
"""A whole number stays exact, as a label of 64 bits must."""


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid")


def validated(model: type[M], fields: dict[Any, Any], where: str, forms: Mapping[str, str] | None = None) -> M:
    """`where` is the place of the fields in the file, and `forms` says in words what each key may be."""
    try:
        return model.model_validate(fields)
    except ValidationError as failure:
        # A misspelt key is also a missing one, and the misspelling is the news.
        errors = sorted(failure.errors(), key=lambda error: error["type"] not in _UNKNOWN_KEY)
        key = errors[0]["loc"][0]
        # Each member of a union complains. The one that got furthest is the one that was meant.
        error = max(
            (each for each in errors if each["loc"][0] == key),
            key=lambda each: (each["input"] is not fields.get(key), len(each["loc"])),
        )
        place = [where, str(key)] if where else map(str, error["loc"][:2])
        if error["type"] in _UNKNOWN_KEY:
            problem = f"unknown key; {suggest(key, [each.alias or name for name, each in model.model_fields.items()])}"
        elif error["type"] == "missing":
            problem = "this key is missing; add it"
        else:
            text = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            if forms and key in forms and error["input"] is fields.get(key):
                text = f"it should be {forms[str(key)]}"
            # A credential in the wrong place is still one.
            private = key in ("storage_options", "steps") or "storage_options" in repr(error["input"])
            problem = f"{'this' if private else redact(repr(error['input']))[:80]} is wrong here: {text}"
        raise ConfigError(f"{'.'.join(place)}: {problem}") from None
