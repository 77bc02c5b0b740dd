"""The operations by name: arrayflow's own builders, and those of other packages."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from arrayflow import catalog
from arrayflow.api.plan import Plan
from arrayflow.errors import ConfigError, suggest, warn
from arrayflow.plan.definitions import Definition, define
from arrayflow.plan.options import document_options

Builder = Callable[..., Plan]

_BUILT_IN: dict[str, Builder] = {}


class UnknownOperationError(ConfigError, AttributeError):
    """No operation has this name, or its package is broken. Callers catch it as either parent."""


def register(namespace: Mapping[str, Any]) -> list[str]:
    """Take the public functions in the namespace of `af.plan` as the built-in builders, and return their names."""
    functions = {name: each for name, each in namespace.items() if inspect.isfunction(each) and name[0] != "_"}
    for name, function in functions.items():
        document_options(function)
        if name not in catalog.NOT_OPERATIONS:
            _BUILT_IN[name] = function
    return sorted(functions)


def names() -> list[str]:
    """The names of all operations. No other package is imported for this, so one may yet turn out to be broken."""
    return sorted({*_BUILT_IN, *(name for name, plugin in catalog.plugins().items() if not plugin.problem)})


def is_offered(name: str) -> bool:
    """Whether arrayflow or another package has an operation of this name, even one that cannot be used."""
    return name in _BUILT_IN or name in catalog.plugins()


def builder(name: str) -> Builder:
    """The function of an operation. That of another package is imported now."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if (plugin := catalog.plugins().get(name)) is None:
        raise UnknownOperationError(f"{name!r} is not an operation; {suggest(name, names())}")
    if plugin.problem:
        raise UnknownOperationError(plugin.problem)
    origin = f"the operation {name!r} of {plugin.package} cannot be used: {plugin.entry_point.value}"
    try:
        function: Builder = plugin.entry_point.load()
    except (Exception, SystemExit) as error:
        raise UnknownOperationError(
            f"{origin} does not load ({type(error).__name__}: {error}); repair or uninstall that package"
        ) from error
    if not inspect.isfunction(function):
        raise UnknownOperationError(f"{origin} is not a function; the entry point must be 'module:builder'")
    document_options(function)
    return function


def attribute(name: str) -> Builder:
    """What `af.plan` has besides its own names."""
    if name.startswith("_"):
        raise AttributeError(f"module 'arrayflow.plan' has no attribute {name!r}")
    return builder(name)


def definition(name: str) -> Definition:
    """What job files and the command line need to know of an operation."""
    return define(name, builder(name), _BUILT_IN)


def definitions(*, plugins: bool = True) -> list[Definition]:
    """The definitions of all operations. One of another package that cannot be used is left out, with a warning."""
    found = [definition(name) for name in sorted(_BUILT_IN)]
    for name, plugin in catalog.plugins().items() if plugins else ():
        try:
            if plugin.problem:
                raise UnknownOperationError(plugin.problem)
            found.append(definition(name))
        except ConfigError as error:
            warn(str(error))
    return found
