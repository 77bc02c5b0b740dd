"""Gives a run's tasks the function as it was when it was fingerprinted: in the user's process, or on a worker."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from typing import NamedTuple

from arrayflow.errors import PlanError
from arrayflow.identity.copying import Guard, copied, is_small
from arrayflow.identity.definition import Callables, Definition, Look
from arrayflow.identity.shipping import Parcel


class InUse(NamedTuple):
    callables: Callables
    guard: Guard
    is_copy: bool = False


class Provider(ABC):
    def __init__(self, first: InUse | None) -> None:
        self._in_use, self._lock = first, threading.RLock()

    def current(self) -> InUse:
        with self._lock:
            if self._in_use is None or self._in_use.guard.changed():
                self._in_use = self._next()
            return self._in_use

    @abstractmethod
    def _next(self) -> InUse:
        """What to call, now that there is nothing in use or someone has changed it."""

    @abstractmethod
    def parcel(self) -> Parcel: ...

    def recheck(self) -> None:  # noqa: B027
        """Called before a run starts."""

    def release(self) -> None:  # noqa: B027
        """Called when a run has ended."""


class Unguarded(Provider):
    """The user's objects as they are at each moment. A plan holds this between runs."""

    def __init__(self, look: Look) -> None:
        super().__init__(InUse(look.callables, Guard()))
        self._callables, self._is_versioned = look.callables, look.is_versioned

    def _next(self) -> InUse:
        return InUse(self._callables, Guard())

    def parcel(self) -> Parcel:
        return Parcel.of(tuple(self._callables), checks_values=not self._is_versioned)


class Snapshot(Provider):
    """The user's objects for as long as nobody changes them, and then a copy that was made at the start."""

    def __init__(self, definition: Definition, look: Look, deferred: bool) -> None:
        """A `deferred` run comes later, as with `to_dask()`, so arrays and other packages' objects are copied too."""
        super().__init__(InUse(look.callables, look.guard()))
        self.look, self._definition, self._is_deferred = look, definition, deferred
        self._parcel: Parcel | None = None
        surveys = [each.survey for each in look.hashed]
        names = ["kwargs"] if look.is_versioned else Callables._fields
        originals = [getattr(look.callables, name) for name in names]
        copies = copied(originals, surveys, code=True, data=deferred and is_small(*surveys))
        self._copy = look.callables._replace(**dict(zip(names, copies, strict=True)))

    def recheck(self) -> None:
        """The guard sees only variables and small containers, and this sees any change."""
        with self._lock:
            if self._is_deferred and self.look.difference(self._definition.inspect(self.current().callables)):
                self._in_use = self._next()

    def release(self) -> None:
        self.look.release()

    def parcel(self) -> Parcel:
        if self._parcel is None:
            self.recheck()
            self._parcel = Parcel.of(tuple(self.current().callables), checks_values=not self.look.is_versioned)
        return self._parcel

    def _next(self) -> InUse:
        copy = self._definition.inspect(self._copy)
        if changed := self.look.difference(copy):
            raise PlanError(
                f"{changed} changed after the run was made, and the run has no copy of it as it was; finished work "
                "is kept, so run the plan again, or call to_dask() or to_beam() again"
            )
        return InUse(self._copy, copy.guard().shared_with(self.look.guard()), is_copy=True)


class Shipped(Provider):
    """It is unpickled only when it is called, so never on a scheduler."""

    def __init__(self, parcel: Parcel) -> None:
        super().__init__(None)
        self._parcel = parcel

    def parcel(self) -> Parcel:
        return self._parcel

    def _next(self) -> InUse:
        callables, guard = self._parcel.open()
        return InUse(Callables(*callables), guard)
