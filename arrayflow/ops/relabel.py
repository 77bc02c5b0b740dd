"""The operation that replaces labels."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from arrayflow.array.casting import cast
from arrayflow.array.io_context import IOContext
from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.expr.functions import UserFunction
from arrayflow.identity.definition import Look
from arrayflow.ops.lookup import Ids, Lookup, LookupVolume
from arrayflow.ops.write import Write
from arrayflow.runtime.operation import Operation, producer_of


@dataclass(eq=False, kw_only=True)
class Relabel(Write):
    @property
    def relabelling(self) -> Relabelling:
        assert isinstance(self.function, Relabelling)
        return self.function

    def check(self) -> None:
        lookup = self.relabelling.table.lookup
        if self.main.dtype.kind not in "iu":
            raise ConfigError(f"labels are integers, but the target is {self.main.dtype}; use {lookup.dtype}")
        cast(lookup.extremes, self.main.dtype, self.main.volume.url)


class Relabelling(UserFunction):
    """The function that relabels a block. Its version is a hash of the mapping, whose file may change between runs.

    Args:
        version: What the user gave to stand for the mapping.
        producer: The step that writes the mapping, if one does.
    """

    def __init__(self, lookup: Lookup, version: str | int | None, producer: Operation | None = None) -> None:
        self.table, self.is_tracked = LookupVolume(lookup), version is None
        self._view = replace(View.of(self.table), producer=producer)
        super().__init__(_relabelled, version=lookup.version if version is None else version)
        self.version_name = "the hash of the mapping" if version is None else self.version_name

    @property
    def producer(self) -> Operation | None:
        return producer_of(self._view)

    def snapshot(self, **how: bool) -> UserFunction:
        self.table.lookup.refresh()
        made = Relabelling(copy.copy(self.table.lookup), None if self.is_tracked else self.given_version)
        if how.get("in_place"):  # Such a task never runs again, so its receipt need not list its ids.
            made.is_tracked = False
        return UserFunction.snapshot(made, **how)

    def __call__(self, ctx: IOContext, variant: object, /, *arguments: Any, **keywords: Any) -> Any:
        return _relabelled(arguments[0], self.table, ctx if self.is_tracked else IOContext())

    def _look(self, in_place: bool = False) -> Look:
        look = super()._look(in_place)
        self.captured = (self._view,) if self.is_tracked else ()
        return look


def _relabelled(block: Ids, table: LookupVolume, ctx: IOContext) -> Ids:
    from arrayflow.kernels.lookup import distinct, places

    ids = distinct(block)
    return np.asarray(table.look_up(np.insert(ids, 0, 0), ctx)[places(block, ids)])
