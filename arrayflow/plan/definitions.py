"""Derives what job files and the command line know of an operation from its builder's signature and docstring."""

from __future__ import annotations

import inspect
import re
import typing
from collections import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_type_hints

from arrayflow.api.plan import Plan
from arrayflow.errors import ConfigError
from arrayflow.geometry import axes
from arrayflow.plan import request
from arrayflow.plan.docstrings import docstring_of
from arrayflow.plan.options import DESCRIPTIONS
from arrayflow.plan.request import Options, Source
from arrayflow.plan.value_types import CommandDefault, Role, ValueType, value_type
from arrayflow.stores import Location

NO_DEFAULT = inspect.Parameter.empty

# How these are written, where their annotations say too little. The same `WrittenAs` in an annotation does as well.
_OPTIONS_WRITTEN_AS = {
    "dims": str | Sequence[str | None] | None,
    "dtype": str | None,
    "format": get_type_hints(Options)["format"] | str,  # The builder takes "" for the default.
    "like": Annotated[Source | None, Role.TEMPLATE],
    "memory": float | str | None,
    "region": str | Sequence[Any] | Mapping[Any, Any] | None,
}
_KEYWORDS_WRITTEN_AS = [
    ("cval", Any, float),
    ("nodata", Any, float | None),
    ("mapping", Any, Annotated[Location, Role.TABLE] | Mapping[int, int] | None),
    ("version", str | int | None, str | float | None),
]


@dataclass(frozen=True, eq=False)
class Parameter:
    name: str
    kind: ValueType
    description: str
    default: Any = NO_DEFAULT
    command_default: Any = NO_DEFAULT
    is_positional: bool = False
    is_shared: bool = False
    """Whether it is one of the `**options`."""

    @property
    def key(self) -> str:
        """Its name in a job file and on the command line."""
        return "function" if self.name == "fn" else self.name

    @property
    def is_required(self) -> bool:
        return self.default is NO_DEFAULT and not self.is_shared


@dataclass(frozen=True)
class Definition:
    name: str
    builder: Callable[..., Plan]
    description: str
    parameters: tuple[Parameter, ...]
    """Those that can be written as text: the builder's own, and then the shared options."""

    @property
    def source(self) -> Parameter | None:
        """The main input, which is the first positional array. A job file may always call it `source`."""
        named = [each for each in self.parameters if each.name == "source"]
        arrays = (each for each in self.parameters if each.is_positional and each.kind.is_array)
        return named[0] if named else next(arrays, None)

    @property
    def target(self) -> Parameter | None:
        """The output, which is the first positional path."""
        return next((each for each in self.parameters if each.is_positional and each.kind.role is Role.PATH), None)


def define(name: str, builder: Callable[..., Plan], others: Mapping[str, Callable[..., Plan]]) -> Definition:
    """`others` are the builders that a description such as "as for `map_blocks`" may refer to."""
    try:
        parameters = tuple(_parameters(builder, others))
    except ConfigError as error:
        origin = f"the operation {name!r} ({builder.__module__}:{builder.__name__})"
        raise ConfigError(f"{origin} can be used only from Python: {error}") from error.__cause__
    return Definition(name, builder, docstring_of(builder).description, parameters)


def _parameters(builder: Callable[..., Plan], others: Mapping[str, Callable[..., Plan]]) -> Iterator[Parameter]:
    hints, own = _type_hints(builder), inspect.signature(builder).parameters
    docstring = docstring_of(builder)
    for name, each in own.items():
        annotation = hints.get(name, Any)
        if each.kind is each.VAR_KEYWORD:
            yield from (option for option in _shared_options(annotation) if option.name not in own)
            continue
        if each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL) or name == "op":
            raise ConfigError(f"a step gives arguments by name, which {name!r} does not allow; make it a keyword")
        written = (new for key, old, new in _KEYWORDS_WRITTEN_AS if (key, old) == (name, annotation))
        kind = value_type(next(written, annotation))
        if not kind.is_writable:
            if each.default is NO_DEFAULT:
                raise ConfigError(
                    f"{name!r} cannot be written as text; annotate it as Source, Location or a plain type"
                )
            continue
        text = docstring.of_argument(name)
        if (reference := re.fullmatch(r"[Aa]s for `(?:af\.plan\.)?(\w+)`\.?", text)) and reference[1] in others:
            text = docstring_of(others[reference[1]]).of_argument(name) or text
        defaults = (mark.value for mark in get_args(annotation) if isinstance(mark, CommandDefault))
        yield Parameter(
            name,
            kind,
            text,
            each.default,
            next(defaults, NO_DEFAULT),
            each.kind is each.POSITIONAL_OR_KEYWORD and (each.default is NO_DEFAULT or kind.role is Role.PATH),
        )


def _shared_options(annotation: Any) -> Iterator[Parameter]:
    """`**options` with no `Unpack[...]` is taken to be passed on to a built-in builder."""
    unpacked = next(filter(typing.is_typeddict, get_args(annotation)), Options)
    hints = _type_hints(unpacked)
    for name in dict.fromkeys([*DESCRIPTIONS, *hints]):
        if name in hints and (kind := value_type(_OPTIONS_WRITTEN_AS.get(name, hints[name]))).is_writable:
            yield Parameter(name, kind, DESCRIPTIONS.get(name, ""), is_shared=True)


def _type_hints(owner: Any) -> dict[str, Any]:
    """A name that was imported only for type checkers is one of ours, or else a class that text cannot express."""
    known, missing = vars(typing) | vars(abc) | vars(axes) | vars(request), dict[str, Any]()
    while True:
        try:
            return get_type_hints(owner, localns=missing or None, include_extras=True)
        except Exception as error:
            if not isinstance(error, NameError) or not error.name or error.name in missing:
                raise ConfigError(f"its annotations do not evaluate ({type(error).__name__}: {error})") from error
            missing[error.name] = known.get(error.name) or type(error.name, (), {})
