"""Gives each use of a plan its own operations, which hold the user's functions as they are at that moment."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from arrayflow.array.view import View
from arrayflow.array.volume import Volume
from arrayflow.expr.functions import UserFunction
from arrayflow.expr.node import Node
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Frame, Grid, IndexMap
from arrayflow.identity.encoding import Named
from arrayflow.identity.packages import package_of
from arrayflow.runtime.bundle import Bundle
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.workload import Workload

_PLAIN = Box | Frame | Grid | IndexMap | Spec


def snapshot(workloads: list[Workload], *, deferred: bool = False) -> list[Workload]:
    """New workloads, in the same order. Their views name no producers, since the order is settled."""
    operations = [workload.operation for workload in workloads]
    if any(operation.functions for operation in operations):
        in_place = {function for each in operations if each.in_place for function in each.functions}
        operations = _Copier(lambda each: each.snapshot(deferred=deferred, in_place=each in in_place), {}).copy(
            operations
        )
    for operation in operations:
        # Workers get these ready-made. Pickle changes how a dtype spells its byte order, and that is hashed.
        _ = operation.fingerprint, operation.portable, operation.general
    return [
        dataclasses.replace(workload, operation=operation)
        for operation, workload in zip(operations, workloads, strict=True)
    ]


def with_volumes(operations: list[Operation], volumes: Mapping[str, Volume]) -> list[Operation]:
    """Copies of the operations, with these volumes in place of those of the same identities."""
    copies: list[Operation] = _Copier(None, volumes).copy(operations)
    return copies


class _Copier:
    """Copies our own objects on the way from an operation to its functions and volumes, and shares all others."""

    def __init__(self, snapshot: Callable[[UserFunction], UserFunction] | None, volumes: Mapping[str, Volume]) -> None:
        self._snapshot, self._volumes = snapshot, volumes
        self._copies: dict[int, Any] = {}
        self._kept: list[object] = []  # so that no id among those is given to another object

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            return kind(map(self.copy, value))
        if kind is dict:
            return {key: self.copy(item) for key, item in value.items()}
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Volume) and value.is_intermediate:
            return self._volumes.get(value.identity, value)
        if isinstance(value, UserFunction) and self._snapshot:
            made = self._copies[id(value)] = self._snapshot(value)
            self._kept.append(made.captured)
            made.captured = self.copy(made.captured)
            return made
        return self._fields(value) if _may_hold_functions(value) else value

    def _fields(self, value: Any) -> Any:
        made = self._copies[id(value)] = copy.copy(value)
        names = list(vars(value)) if hasattr(value, "__dict__") else [each.name for each in dataclasses.fields(value)]
        for name in names:
            if isinstance(getattr(type(value), name, None), cached_property):
                del vars(made)[name]
            else:
                is_producer = isinstance(value, View) and name == "producer"
                object.__setattr__(made, name, None if is_producer else self.copy(getattr(value, name)))
        return made


def _may_hold_functions(value: object) -> bool:
    if isinstance(value, Volume):
        return bool(value.inputs) or value.is_computed
    is_record = dataclasses.is_dataclass(value) and package_of(type(value).__module__) == "arrayflow"
    return (is_record and not isinstance(value, _PLAIN)) or isinstance(value, Operation | Bundle | Named | Node)
