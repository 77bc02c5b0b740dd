"""Arrays that a plan stores only for its own later steps.

Such an array has no place when its operation is built. It gets one when the plan is used: in the scratch of the first
step that reads it. So two steps that need the same array share it, whichever builders made them.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.formats.layout import Layout
from arrayflow.formats.spec import Spec
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.target import Target, new_target
from arrayflow.stores import Store, open_store

NOWHERE = "memory://arrayflow-intermediate"
"""Where they all are until they have a place. Nothing is ever written there."""


class Intermediate(StoredVolume):
    is_intermediate = True

    def __init__(self, store: Store, layout: Layout, name: str = "", reason: str = "") -> None:
        super().__init__(store, layout, writable=True)
        self.name, self.reason = name, reason  # The name is that of its folder.

    def meaning(self, own: Container[str] = ()) -> tuple[object, ...]:
        """Its place is left out, so that fingerprints are the same before and after it has one."""
        return self.identity in own or self.name, self.encoding


def nowhere(key: str) -> Store:
    return open_store(f"{NOWHERE}/{key}")


def intermediate_target(spec: Spec, key: str) -> Target:
    """The target for an array that `key` identifies within this process."""
    return as_intermediate(new_target(spec, nowhere(key)))


def as_intermediate(target: Target) -> Target:
    """The same new target, in scratch. What an earlier plan left there in another shape gives way."""
    volume = Intermediate(target.store, target.volume.layout)
    return replace(target, view=replace(target.view, volume=volume), overwrite=True, is_member=True)


def named(operation: Operation, reason: str) -> View:
    """Name an operation's intermediate target after what it holds, and give the view to read it by."""
    volume = operation.targets[0].volume
    assert isinstance(volume, Intermediate)
    volume.name, volume.reason = f"{operation.name}-{operation.portable[:8]}", reason
    return replace(View.of(volume), producer=operation)
