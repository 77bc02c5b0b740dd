"""Turns the text of a flag into the value that a builder takes, by the parameter's type."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from arrayflow.errors import ConfigError
from arrayflow.plan.value_types import Role, ValueType

_PLACEHOLDERS = {
    bool: "true|false",
    int: "N",
    float: "X",
    str: "TEXT",
    Role.ARRAY: "URL",
    Role.TEMPLATE: "URL",
    Role.PATH: "URL",
    Role.TABLE: "URL",
    Role.FUNCTION: "MODULE:NAME",
}


def is_repeated(kind: ValueType) -> bool:
    """Whether its flag is given once for each item. Paths are, since they may have commas in them."""
    inner = kind.items or (kind.entries and kind.entries[1])
    return bool(inner and inner.role)


def placeholder(kind: ValueType) -> str:
    """What the help shows after the flag."""
    types = [each for each in (*kind.scalars, kind.role) if each and not (each is str and kind.choices)]
    forms = [*(_PLACEHOLDERS[each] for each in types), *map(str, kind.choices)]
    single = "|".join(forms) or "VALUE"
    if _is_free_form(kind):
        return "|".join([*forms, "JSON"])
    if is_repeated(kind):
        return placeholder(kind.items) if kind.items else f"NAME={placeholder(kind.entries[1])}" if kind.entries else ""
    if kind.items:
        return single if kind.items.is_any and not kind.entries and forms else f"{single.split('|')[-1]}[,...]"
    if kind.entries:
        return "|".join([*forms, f"KEY={placeholder(kind.entries[1])}[,...]"])
    return single


def parse(flag: str, text: str, kind: ValueType) -> Any:
    """One value, `A,B,...` for a list, `NAME=A,...` for a dict, or JSON for any of those."""
    if text.lstrip().startswith(("[", "{")) and (kind.items or kind.entries or kind.is_array or kind.is_any):
        try:
            return _from_json(flag, json.loads(text), kind)
        except json.JSONDecodeError:
            if not kind.role or re.match(r'\s*[\[{]\s*"', text):  # Otherwise it is a pattern, such as [ab]*.nc.
                raise _not_json(flag) from None
    if _is_free_form(kind) and not kind.may_be_single:
        if text.strip() == "null":
            return None
        raise _not_json(flag)
    if is_repeated(kind):
        is_named = re.match(r"\w+=", text) and not os.path.exists(text)
        return text if kind.role and not kind.items and not is_named else _from_items(flag, [text], kind)
    if kind.role and kind.entries and "=" in text:
        with suppress(ConfigError):  # Otherwise it is a path with = in it.
            return _from_items(flag, text.split(","), kind)
    if kind.role or _is_free_form(kind) or not (kind.items or kind.entries):
        return _single(flag, text, kind)
    if kind.items and kind.items.is_any and not kind.entries and str in kind.scalars and "," not in text:
        return text  # ArrayLike, or the name of something
    return _from_items(flag, [item.strip() for item in text.split(",")], kind)


def parse_repeated(flag: str, texts: Sequence[str], kind: ValueType) -> Any:
    return parse(flag, texts[0], kind) if len(texts) == 1 else _from_items(flag, texts, kind)


def _is_free_form(kind: ValueType) -> bool:
    """Whether it is a dict of anything, which only JSON can express."""
    return bool(kind.entries and kind.entries[1].is_any and not kind.items)


def _not_json(flag: str) -> ConfigError:
    return ConfigError(f"""{flag} is not JSON; write it like '{{"anon": true}}'""")  # The text may be a credential.


def _from_json(flag: str, value: Any, kind: ValueType) -> Any:
    if kind.is_any or (kind.items if isinstance(value, list) else kind.is_array):
        return value
    if not isinstance(value, dict) or not kind.entries:
        raise ConfigError(f"{flag} takes {kind.in_words()}, not a {type(value).__name__}")
    return {_single(flag, key, kind.entries[0]): item for key, item in value.items()}


def _from_items(flag: str, items: Sequence[str], kind: ValueType) -> Any:
    if kind.entries and (not kind.items or any("=" in item for item in items)):
        pairs = [item.partition("=") for item in items]
        keys = [key.strip() for key, equals, _ in pairs if equals]
        if len(set(keys) - {""}) < len(items):
            if kind.items:
                raise ConfigError(f"{flag} {','.join(items)} must name each axis once, or name none")
            raise ConfigError(f"{flag} takes NAME=VALUE, with each name once")
        key_kind, value_kind = kind.entries
        return {
            _single(flag, key, key_kind): _item(flag, value.strip(), value_kind)
            for key, (_, _, value) in zip(keys, pairs, strict=True)
        }
    assert kind.items is not None
    values = [_item(flag, item, kind.items) for item in items]
    # One value stands for all axes, and one array for itself. One name is a list of one.
    return values[0] if len(values) == 1 and kind.may_be_single and (kind.entries or kind.role) else values


def _item(flag: str, text: str, kind: ValueType) -> Any:
    if kind.is_array:
        return parse(flag, text, kind)
    try:
        return _single(flag, text, kind)
    except ConfigError:
        if not {int, float} & set(kind.scalars):
            raise
        raise ConfigError(
            f"{flag} takes numbers with commas between them, or NAME=N,..., and {text!r} is not {kind.in_words()}"
        ) from None


def _single(flag: str, text: str, kind: ValueType) -> Any:
    if kind.is_any:
        try:
            return json.loads(text)
        except ValueError:
            return text
    for choice in kind.choices:
        if str(choice) == text:
            return choice
    if bool in kind.scalars and text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float) if float in kind.scalars else (int,) * (int in kind.scalars):
        with suppress(ValueError):
            return number(text)  # A whole number stays exact.
    if str in kind.scalars or kind.role or (kind.choices and not kind.scalars):
        return text  # The builder says what is wrong with a choice, and suggests the nearest.
    raise ConfigError(f"{flag} takes {kind.in_words()}, not {text!r}")
