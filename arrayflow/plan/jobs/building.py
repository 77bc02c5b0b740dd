"""From the steps of a job file to a plan."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle

from arrayflow.errors import ArrayflowError, ConfigError, suggest
from arrayflow.identity.packages import is_installed
from arrayflow.plan.jobs.reading import read_yaml
from arrayflow.plan.jobs.schema import OF_LABELS, Step, parse_steps
from arrayflow.plan.together import together
from arrayflow.runtime.ordering import MOST_STEPS
from arrayflow.runtime.plan import Plan, only_step
from arrayflow.stores import Location
from arrayflow.stores.redaction import public_url

_ARRAYS = ("source", "mask", "like", "seeds", "intensity", "image")
_REFERENCE = "step:"


def build_job(path: Location, variables: Mapping[str, str]) -> Plan:
    try:
        steps = parse_steps(read_yaml(os.fspath(path), variables))
        if len(steps) > MOST_STEPS:
            raise ConfigError(f"it has {len(steps)} steps, over the limit of {MOST_STEPS}; split it")
        plans: dict[str, Plan] = {}
        for name in _in_order(steps):
            plans[name] = _build(name, steps[name], plans)
        read = {name for step in steps.values() for name in _references(step.model_copy(update={"like": None}))}
        return together(*(plans[name] for name in steps if name not in read))
    except ArrayflowError as error:
        raise type(error)(f"{public_url(str(path))}: {error}") from error.__cause__


def _references(step: Step) -> list[str]:
    arrays = [
        *(step.source if isinstance(step.source, list) else [step.source]),
        *(getattr(step, key, None) for key in _ARRAYS[1:]),
    ]
    return [each.removeprefix(_REFERENCE).strip() for each in arrays if each and each.startswith(_REFERENCE)]


def _in_order(steps: dict[str, Step]) -> list[str]:
    order: list[str] = []

    def visit(name: str, trail: list[str]) -> None:
        if name in trail:
            raise ConfigError(f"steps read each other in a circle: {' -> '.join([*trail, name])}; break it")
        if name not in order:
            for other in _references(steps[name]):
                if other not in steps:
                    raise ConfigError(f"steps.{name}: there is no step {other!r}; {suggest(other, steps)}")
                visit(other, [*trail, name])
            order.append(name)

    for name in steps:
        visit(name, [])
    return order


def _build(name: str, step: Step, plans: dict[str, Plan]) -> Plan:
    def resolve(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(resolve, value))
        return plans[value.removeprefix(_REFERENCE).strip()] if value and value.startswith(_REFERENCE) else value

    keywords = {key: getattr(step, key) for key in step.model_fields_set - {"op"}}
    try:
        if (step.target or "").startswith(_REFERENCE):
            raise ConfigError("a target is a path or URL, not another step; give this step its own")
        for key in keywords.keys() & _ARRAYS:
            keywords[key] = resolve(keywords[key])
        if "function" in keywords:
            keywords["fn"] = _import(keywords.pop("function"))
        if keywords.get("setup"):
            keywords["setup"] = _import(keywords["setup"])
        if step.op in OF_LABELS:
            keywords["labels"] = keywords.pop("source")
        plan: Plan = getattr(importlib.import_module("arrayflow.plan"), step.op)(**keywords)
    except ArrayflowError as error:
        raise type(error)(f"steps.{name}: {error}") from error.__cause__
    only_step(plan).step = name
    return plan


def _import(reference: str) -> Any:
    module, _, name = reference.partition(":")
    if not module or not name:
        raise ConfigError(f"{reference!r} does not name a function; write it as 'package.module:function'")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    before = set(sys.modules)
    try:
        importlib.invalidate_caches()
        loaded = importlib.import_module(module)
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"cannot import {module!r} ({type(error).__name__}: {error}); "
            "it must be installed, or in the working directory"
        ) from error
    # Workers on other machines lack the modules that are not installed, so those travel with the plan.
    for each in {module, *(set(sys.modules) - before)}:
        if each in sys.modules and not is_installed(each) and sys.modules[each].__name__ == each:
            cloudpickle.register_pickle_by_value(sys.modules[each])
    try:
        return functools.reduce(getattr, name.split("."), loaded)
    except AttributeError:
        public = [each for each in vars(loaded) if not each.startswith("_")]
        raise ConfigError(f"{module!r} has no {name!r}; {suggest(name, public)}") from None
