"""Several plans as one."""

from __future__ import annotations

import functools

from arrayflow.errors import PlanError
from arrayflow.runtime.plan import Plan, check_targets, follow_with, is_renewable, operations_of, renewed


def together(*plans: Plan) -> Plan:
    """One plan that does all of these. A step that several of them read runs once."""
    if not plans or not all(isinstance(plan, Plan) for plan in plans):
        raise PlanError("together takes one or more plans, as in together(p1, p2); write together(*plans) for a list")
    operations = dict.fromkeys(operation for plan in plans for operation in operations_of(plan))
    check_targets(list(operations))
    again = functools.partial(_again, plans)
    return follow_with(Plan(tuple(operations), again if any(map(is_renewable, plans)) else None), again)


def _again(plans: tuple[Plan, ...]) -> Plan:
    return together(*map(renewed, plans))
