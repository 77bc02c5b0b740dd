"""Several plans as one."""

from __future__ import annotations

import functools

from arrayflow.api.plan import Plan, check_targets, follow_with, is_renewable, operations_of, renewed
from arrayflow.errors import PlanError


def together(*plans: Plan) -> Plan:
    """Join several plans into one. A step that several of them read runs once.

    Args:
        plans: One or more plans. Write `together(*plans)` for a list.

    Returns:
        A plan that does all of them. It has several outputs, so take `output` from one of its parts.

    Raises:
        PlanError: An argument is not a plan, or two of the plans write to the same place.

    Example:
        >>> raw = af.plan.copy(np.arange(4), "raw.zarr")
        >>> first, last = af.plan.copy(raw.output[:2], "first.zarr"), af.plan.copy(raw.output[2:], "last.zarr")
        >>> report = af.plan.together(first, last).run()
        >>> first.output.read().tolist(), last.output.read().tolist()
        ([0, 1], [2, 3])
    """
    if not plans or not all(isinstance(plan, Plan) for plan in plans):
        raise PlanError("together takes one or more plans, as in together(p1, p2); write together(*plans) for a list")
    operations = dict.fromkeys(operation for plan in plans for operation in operations_of(plan))
    check_targets(list(operations))
    again = functools.partial(_again, plans)
    return follow_with(Plan(tuple(operations), again if any(map(is_renewable, plans)) else None), again)


def _again(plans: tuple[Plan, ...]) -> Plan:
    return together(*map(renewed, plans))
