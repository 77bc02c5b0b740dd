"""The user's own function, `setup=` and `kwargs=`, which a plan looks at again for each use."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from arrayflow.identity.bytecode import Uses
from arrayflow.identity.copying import Guard
from arrayflow.identity.fingerprint import Fingerprint, Inspection, NoChecksums
from arrayflow.identity.packages import package_of
from arrayflow.identity.survey import Survey
from arrayflow.identity.watching import Keywords, Standing, edited_array, refresh_caches


class Callables(NamedTuple):
    function: Callable[..., Any]
    setup: Callable[[], Any] | None
    kwargs: dict[str, Any]


class Look(NamedTuple):
    callables: Callables
    code: Inspection  # of the function and its setup
    keywords: Inspection
    is_versioned: bool  # whether the user's `version=` stands for the code

    @property
    def hashed(self) -> list[Inspection]:
        """Those that go into the plan's fingerprint."""
        return [self.keywords] if self.is_versioned else [self.code, self.keywords]

    @property
    def surveys(self) -> list[Survey]:
        return [self.code.survey, self.keywords.survey]

    @property
    def uses(self) -> Uses:
        return Uses().add(self.code.survey.uses).add(self.keywords.survey.uses)

    def guard(self) -> Guard:
        return Guard([each.survey for each in self.hashed], self.uses)

    def difference(self, other: Look) -> str | None:
        """The name of something that differs in the other, if anything does."""
        for ours, theirs in zip(self.hashed, other.hashed, strict=True):
            before, after = ours.fingerprint, theirs.fingerprint
            if before.portable != after.portable:
                changed = (name for name, found in before.parts.items() if after.parts.get(name) != found)
                return next(changed, "something that the function uses")
        return None

    def release(self) -> None:
        """Make xarray forget what the function has read through it, so that the next run reads the store again."""
        for holder, name, lazy in (each for survey in self.surveys for each in survey.lazy_data):
            setattr(holder, name, lazy)


class Definition:
    def __init__(self, given: Callables, *, is_versioned: bool, is_hashed_alone: bool) -> None:
        self._function, self._setup, self._kwargs = given.function, given.setup, Keywords(given.kwargs)
        self._is_versioned, self._is_hashed_alone = is_versioned, is_hashed_alone
        self._code, self._keywords = Standing(), Standing()
        self._running: list[Guard] = []
        self._lock = threading.RLock()

    def kwargs(self) -> dict[str, Any]:
        with self._lock:
            return dict(self._kwargs.values) if self._running else self._kwargs.current()

    def look(self, in_place: bool = False) -> tuple[Look, Fingerprint, Fingerprint]:
        """The objects as they are now, with the fingerprints that stand for the code and for the keywords."""
        with self._lock:
            # While a run is under way, a change that its guard does not see is one of the function's side effects.
            is_running = bool(self._running) and not any(guard.changed() for guard in self._running)
            look = self.inspect(Callables(self._function, self._setup, self.kwargs()), in_place)
            before = self._code.fingerprint
            code = self._code.update(look.code, is_running=is_running, in_place=in_place)
            keywords = self._keywords.update(look.keywords, is_running=is_running, in_place=in_place)
        if not is_running and (before is None or before.hash != code.hash or look.code.survey.arrays):
            refresh_caches(look.code.survey)
        return look, code, keywords

    def inspect(self, callables: Callables, in_place: bool = False) -> Look:
        function, setup, kwargs = callables
        subject: object = function if self._is_hashed_alone else [function, setup]
        is_ours = package_of(getattr(function, "__module__", None)) == "arrayflow"  # as for a filter
        if not self._is_versioned:
            code = Inspection(subject)
        elif is_ours:
            code = Inspection(None)
        else:  # It is looked at only for the Arrays that it captures.
            code = Inspection(subject, None if in_place else NoChecksums())
        keywords = Inspection(kwargs)
        for name, value in () if keywords.fingerprint.opaque else kwargs.items():
            keywords.fingerprint.parts[f"the parameter {name}" if is_ours else f"kwargs[{name!r}]"] = (
                keywords.survey.visit(value)
            )
        return Look(callables, code, keywords, self._is_versioned)

    @contextmanager
    def running(self, before: Look) -> Iterator[None]:
        """Encloses a run, so that the function's side effects are not taken for edits afterwards."""
        guard = before.guard()
        with self._lock:
            self._running.append(guard)
        try:
            yield
        finally:
            before.release()
            after = self.inspect(before.callables)
            is_edited = not before.uses.mutates and edited_array(before.code.survey, after.code.survey)
            with self._lock:
                self._running.remove(guard)
                if not is_edited and not guard.changed():
                    self._kwargs.accept_side_effects()
                    self._code.note_side_effects(after.code.fingerprint)
                    self._keywords.note_side_effects(after.keywords.fingerprint)
        if is_edited and not self._is_versioned:
            warnings.warn(
                "an array that the function uses changed during the run, so the output may mix its old and new "
                "values; run the plan again",
                stacklevel=2,
            )
