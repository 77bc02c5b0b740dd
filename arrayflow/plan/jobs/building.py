"""From the steps of a job file to a plan."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress

from arrayflow.api.plan import Plan, only_step
from arrayflow.errors import ArrayflowError, ConfigError, PlanError, suggest
from arrayflow.plan.jobs.calls import Call
from arrayflow.plan.jobs.reading import read_yaml
from arrayflow.plan.jobs.steps import parse_steps
from arrayflow.plan.together import together
from arrayflow.plan.value_types import Role
from arrayflow.runtime.ordering import MOST_STEPS
from arrayflow.stores import Location
from arrayflow.stores.redaction import public_url


def build_job(path: Location, variables: Mapping[str, str]) -> Plan:
    try:
        steps = parse_steps(read_yaml(os.fspath(path), variables))
        if len(steps) > MOST_STEPS:
            raise ConfigError(f"it has {len(steps)} steps, over the limit of {MOST_STEPS}; split it")
        plans: dict[str, Plan] = {}
        for name in _in_order(steps):
            plans[name] = _build(name, steps[name], plans)
        # A step that another one reads is run by that one, so that a region can limit both.
        read = {name for step in steps.values() for name in step.steps(Role.ARRAY)}
        return together(*(plans[name] for name in steps if name not in read))
    except ArrayflowError as error:
        raise type(error)(f"{public_url(str(path))}: {error}") from error.__cause__


def _in_order(steps: dict[str, Call]) -> list[str]:
    order: list[str] = []

    def visit(name: str, trail: list[str]) -> None:
        if name in trail:
            raise ConfigError(f"steps read each other in a circle: {' -> '.join([*trail, name])}; break it")
        if name not in order:
            for other in steps[name].steps(Role.ARRAY, Role.TEMPLATE, Role.TABLE):
                if other not in steps:
                    raise ConfigError(f"steps.{name}: there is no step {other!r}; {suggest(other, steps)}")
                visit(other, [*trail, name])
            order.append(name)

    for name in steps:
        visit(name, [])
    return order


def _build(name: str, step: Call, plans: dict[str, Plan]) -> Plan:
    try:
        plan = step.build(plans)
    except ArrayflowError as error:
        raise type(error)(f"steps.{name}: {error}") from error.__cause__
    with suppress(PlanError):  # Another package's operation may have several outputs, which keep their own names.
        only_step(plan).step = name
    return plan
