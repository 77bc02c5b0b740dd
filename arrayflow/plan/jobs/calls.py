"""A call of a builder whose arguments were written as text, in a job file or on the command line."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from arrayflow.api.plan import Plan
from arrayflow.errors import ConfigError
from arrayflow.plan.definitions import Definition, Parameter
from arrayflow.plan.jobs.functions import import_function
from arrayflow.plan.jobs.sources import STEP_PREFIX, ArrayReference
from arrayflow.plan.value_types import Role, map_roles
from arrayflow.stores.urls import shared_options


class Call:
    """Adding an argument only checks how it is written. Arrays are opened, and functions imported, by `build`."""

    def __init__(self, definition: Definition, *, in_job: bool) -> None:
        self._definition, self._in_job = definition, in_job
        self._arguments: dict[Parameter, Any] = {}
        self._arrays: list[tuple[ArrayReference, Role]] = []
        self._paths: list[str] = []

    def add(self, parameter: Parameter, value: Any, where: str) -> None:
        """`where` is the argument's place, for error messages."""
        self._arguments[parameter] = map_roles(value, parameter.kind, self._parsed, where)

    def steps(self, *roles: Role) -> list[str]:
        """The names of the steps that it uses in these roles."""
        return [array.step for array, role in self._arrays if array.step is not None and role in roles]

    def build(self, plans: Mapping[str, Plan]) -> Plan:
        """`plans` are those of the steps that it uses."""
        keywords = {parameter.name: value for parameter, value in self._arguments.items()}
        source, target = (each and each.name for each in (self._definition.source, self._definition.target))
        main = keywords.get(source or "")
        is_opened_here = isinstance(main, ArrayReference) and main.step is None and not main.is_plain
        if source and is_opened_here and keywords[source].series is None:  # A builder takes `series` only for a path.
            keywords[source] = replace(keywords[source], series=keywords.pop("series", None))
        credentials = shared_options(keywords.get("storage_options"), keywords.get(target or ""), *self._paths)

        def resolved(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(resolved, value))
            if isinstance(value, dict):
                return {key: resolved(each) for key, each in value.items()}
            if isinstance(value, ArrayReference):
                return value.resolve(plans, credentials(value.path))
            return import_function(value) if isinstance(value, _FunctionName) else value

        for name in [each.name for each in self._arguments if each.kind.has_role]:
            keywords[name] = resolved(keywords[name])
        plan = self._definition.builder(**keywords)
        if not isinstance(plan, Plan):
            raise ConfigError(f"the operation {self._definition.name!r} must return a plan, not {type(plan).__name__}")
        return plan

    def _parsed(self, value: Any, role: Role, where: str) -> Any:
        if role is Role.FUNCTION:
            return _FunctionName(value)
        if role is Role.PATH:
            if self._in_job and value.startswith(STEP_PREFIX):
                raise ConfigError(f"{where}: this is a path or URL, not another step; give this step its own")
            self._paths.append(value)
            return value
        array = ArrayReference.parse(value, where, self._in_job)
        self._arrays.append((array, role))
        self._paths += [array.path] * (array.step is None)
        return array


class _FunctionName(str):
    """Text of the form `module:function`."""
