"""What a parameter's annotation allows in a job file or on the command line, where values are written as text."""

from __future__ import annotations

import enum
import os
import types
from collections import abc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from numpy.typing import ArrayLike

from arrayflow.api.plan import Plan


class Role(enum.Enum):
    """What a piece of text in a job file or on the command line stands for. It usually follows from the type.

    Example:
        >>> from typing import Annotated
        >>> from arrayflow.extend import Role, Source
        >>> Template = Annotated[Source, Role.TEMPLATE]  # an array of which only the metadata is used
    """

    ARRAY = "array"
    """An array to read: a path, another step, or a part of either."""
    TEMPLATE = "template"
    """An array of which only the metadata is used. `Annotated[Source, Role.TEMPLATE]` asks for this role."""
    PATH = "path"
    TABLE = "table"
    """A table to read: a path, or another step. `Annotated[Location, Role.TABLE]` asks for this role."""
    FUNCTION = "function"


@dataclass(frozen=True)
class WrittenAs:
    """In `Annotated`, the type for job files and the command line, where that is narrower or wider than Python's.

    Args:
        annotation: The type that may be written there.

    Example:
        >>> from typing import Annotated
        >>> from arrayflow.extend import WrittenAs
        >>> Weights = Annotated[np.ndarray, WrittenAs(list[float])]
    """

    annotation: Any


@dataclass(frozen=True)
class CommandDefault:
    """In `Annotated`, the value that the command line supplies for a keyword that Python and job files require.

    Args:
        value: The keyword's value when its flag is left out.

    Example:
        >>> from typing import Annotated
        >>> from arrayflow.extend import CommandDefault
        >>> Factor = Annotated[int, CommandDefault(2)]
    """

    value: Any


@dataclass(frozen=True)
class ValueType:
    """The forms that a value may take. A union has several, and a class that text cannot express has none."""

    is_any: bool = False
    is_optional: bool = False
    scalars: tuple[type, ...] = ()
    """Those of bool, int, float and str that it may be."""
    choices: tuple[Any, ...] = ()
    role: Role | None = None
    items: ValueType | None = None
    """Set if it may be a list."""
    entries: tuple[ValueType, ValueType] | None = None
    """The types of the keys and of the values, if it may be a dict."""

    @property
    def is_array(self) -> bool:
        return self.role in (Role.ARRAY, Role.TEMPLATE)

    @property
    def has_role(self) -> bool:
        """Whether it is, or may hold, an array, a path or a function."""
        return bool(self.role or (self.items and self.items.has_role) or (self.entries and self.entries[1].has_role))

    @property
    def may_be_single(self) -> bool:
        """Whether it may be something other than a list or a dict."""
        return bool(self.is_any or self.scalars or self.choices or self.role)

    @property
    def is_writable(self) -> bool:
        return bool(self.may_be_single or self.items or self.entries)

    def in_words(self) -> str:
        """The forms for an error message, such as "a whole number, a list or a dict"."""
        forms = [*(_WORDS[each] for each in (*self.scalars, self.role) if each), *map(repr, self.choices)]
        forms += ["'step:NAME'", "{path: ...}"] * self.is_array
        forms += ["a list"] * bool(self.items) + ["a dict"] * bool(self.entries)
        return " or ".join(filter(None, [", ".join(forms[:-1]), *forms[-1:]]))


_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Role.ARRAY: "a path",
    Role.TEMPLATE: "a path",
    Role.PATH: "a path or URL",
    Role.TABLE: "a path or 'step:NAME'",
    Role.FUNCTION: "'module:function'",
}
_SEQUENCES = (list, tuple, abc.Sequence, abc.Collection, abc.Iterable)
_MAPPINGS = (dict, abc.Mapping)


def value_type(*annotations: Any) -> ValueType:
    """The forms that any of these annotations allows."""
    members = [member for annotation in annotations for member in _members(annotation)]
    if all(each in members for each in _members(ArrayLike)):
        members.append(list)
    role = _role(members)
    if Any in members and role is None:
        return ValueType(is_any=True, is_optional=True)
    items = [each for args in _arguments(members, _SEQUENCES) for each in args or [Any] if each is not ...]
    if Any in members and role is Role.ARRAY:  # `Labelled`, which may be a list of NetCDF files
        items.append(str | os.PathLike)
    pairs = [args or (Any, Any) for args in _arguments(members, _MAPPINGS)]
    keys = [str | int if key is Any else key for key, _ in pairs]
    entries = (value_type(*keys), value_type(*(value for _, value in pairs))) if pairs else None
    item = value_type(*items) if items else None
    covered = {str: role is not None, int: float in members}
    return ValueType(
        is_optional=type(None) in members,
        scalars=tuple(each for each in (bool, int, float, str) if each in members and not covered.get(each)),
        choices=tuple(choice for args in _arguments(members, (Literal,)) for choice in args),
        role=role,
        items=item if item and item.is_writable else None,
        entries=entries if entries and all(each.is_writable for each in entries) else None,
    )


def _members(annotation: Any) -> Iterator[Any]:
    """The alternatives of a union, with aliases and `Annotated` taken apart."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        written = [each.annotation for each in arguments[1:] if isinstance(each, WrittenAs)]
        yield from _members(written[-1] if written else arguments[0])
        yield from (each for each in arguments[1:] if isinstance(each, Role))
    elif origin in (Union, types.UnionType):
        for argument in arguments:
            yield from _members(argument)
    elif hasattr(annotation, "__value__"):  # made by a `type` statement
        yield from _members(annotation.__value__[arguments] if arguments else annotation.__value__)
    elif annotation is object or isinstance(annotation, TypeVar):
        yield Any
    else:
        yield type(None) if annotation is None else annotation


def _arguments(members: list[Any], origins: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    return [get_args(member) for member in members if (get_origin(member) or member) in origins]


def _role(members: list[Any]) -> Role | None:
    if stated := [member for member in members if isinstance(member, Role)]:
        return stated[0]
    if Plan in members:
        return Role.ARRAY
    if str in members and _arguments(members, (os.PathLike,)):
        return Role.PATH
    return Role.FUNCTION if _arguments(members, (abc.Callable,)) else None


def map_roles(value: Any, kind: ValueType, convert: Callable[[Any, Role, str], Any], where: str) -> Any:
    """The value with each array, path and function in it replaced by `convert(it, its role, its place)`."""
    if isinstance(value, list) and kind.items:
        return [map_roles(item, kind.items, convert, f"{where}.{number}") for number, item in enumerate(value)]
    if isinstance(value, dict) and kind.entries and not (kind.is_array and "path" in value):
        return {key: map_roles(item, kind.entries[1], convert, f"{where}.{key}") for key, item in value.items()}
    if kind.role and value not in kind.choices and isinstance(value, str | dict if kind.is_array else str):
        return convert(value, kind.role, where)
    return value
