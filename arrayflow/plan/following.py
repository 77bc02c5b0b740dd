"""Lets a plan follow a source that grows, by making the call that built it once more."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, ParamSpec

from arrayflow.api.plan import Plan, follow_with, operations_of, renewed
from arrayflow.array.volume import HeldVolume
from arrayflow.errors import PlanError
from arrayflow.runtime.operation import Operation

P = ParamSpec("P")

_PATHS = {
    "source",
    "target",
    "labels",
    "image",
    "intensity",
    "seeds",
    "mask",
    "like",
    "scratch",
    "depends_on",
    "mapping",
    "inputs",
    "tiles",
    "fragments",
    "affinities",
    "boundaries",
    "table",
}


def following(builder: Callable[P, Plan]) -> Callable[P, Plan]:
    @functools.wraps(builder)
    def build(*args: P.args, **keywords: P.kwargs) -> Plan:
        plan = builder(*args, **keywords)
        given = inspect.signature(builder).bind(*args, **keywords).arguments
        given |= given.pop("options", {})
        kept = {
            name: _kept(value, name in _PATHS) if name != "mapping" or _is_path(value) else value
            for name, value in given.items()
        }
        first = operations_of(plan)[0]

        def again() -> Plan:
            arguments = {
                name: _renewed(value) if name in _PATHS and (name != "mapping" or isinstance(value, Plan)) else value
                for name, value in kept.items()
            }
            if arguments.get("kwargs") and first.function:
                arguments["kwargs"] = first.function.definition.kwargs()
            rebuilt: Plan = builder(**arguments)  # type: ignore[call-arg]
            if _held(operations_of(rebuilt)[0]) != _held(first):
                raise PlanError("a NumPy array or a mapping that it was given has changed too")
            return rebuilt

        # In place, the larger array would make it another plan, which would change the old part twice.
        return plan if first.in_place else follow_with(plan, again)

    return build


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and "://" not in str(value)


def _kept(value: Any, is_path: bool) -> Any:
    """The argument as it is now, whatever becomes of the working directory or of the caller's lists."""
    if type(value) in (list, tuple):
        return type(value)(_kept(each, is_path) for each in value)
    if type(value) is dict:
        return {key: _kept(each, is_path) for key, each in value.items()} if is_path else dict(value)
    return os.path.abspath(os.path.expanduser(value)) if is_path and _is_path(value) else value


def _renewed(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_renewed, value))
    if type(value) is dict:
        return {key: _renewed(each) if isinstance(each, Plan) else each for key, each in value.items()}
    return renewed(value) if isinstance(value, Plan) else value


def _held(operation: Operation) -> object:
    """What the operation took from arguments that the caller may since have changed."""
    arrays = [view.volume.identity for view in operation.bases if isinstance(view.volume, HeldVolume)]
    return arrays, operation.function and operation.function.given_version
