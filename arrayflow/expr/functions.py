"""A user's function as an operation holds it: with its fingerprints, and the Arrays that it captures."""

from __future__ import annotations

import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from arrayflow.array.commit import OvertakenError
from arrayflow.array.io_context import IOContext
from arrayflow.array.view import Capturable, View
from arrayflow.array.volume import Volume
from arrayflow.expr.captures import CapturedReads, set_up_once
from arrayflow.identity.definition import Callables, Definition, Look
from arrayflow.identity.fingerprint import Fingerprint
from arrayflow.identity.packages import environment, package_of
from arrayflow.identity.providers import Provider, Shipped, Snapshot, Unguarded
from arrayflow.stores import Store


class UserFunction:
    """A function with its `setup=` and `kwargs=`. A plan holds one, and each use of the plan takes a `snapshot`."""

    code: Fingerprint  # of the function and its setup
    keywords: Fingerprint
    captured: tuple[View, ...]
    is_movable: bool  # whether nobody could tell if it ran in another process on this machine
    version_name = "version="  # what `status` calls the version that was given
    is_tracked = False
    """Whether each task notes all that it takes of what `version` stands for, so that it may outlast a new version."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        setup: Callable[[], Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        version: object = None,
        is_hashed_alone: bool = False,
    ) -> None:
        """`is_hashed_alone` is for `af.virtual`, whose fingerprint has no place for a `setup`."""
        name = getattr(function, "__name__", "<lambda>")
        self.name = "the function" if name == "<lambda>" else name
        self.given_version = None if version is None else str(version)
        self.warned: set[str] = set()  # of the objects that we cannot see into; snapshots share it
        self.environment: dict[str, str] = {}  # the versions of all imported packages, for a plan that works in place
        self.setup_key = uuid.uuid4().hex  # Snapshots with one key and version share the result of `setup`.
        self.is_hashed_alone = is_hashed_alone
        self._definition: Definition | None = self._define(Callables(function, setup, dict(kwargs or {})))
        self.provider: Provider = Unguarded(self._look())

    @property
    def version(self) -> str:
        """What stands for the function and its setup. Passing it as `version=` keeps a plan's fingerprint."""
        return self.code.hash if self.given_version is None else self.given_version

    @property
    def fingerprints(self) -> list[Fingerprint]:
        """Those whose context and opaque objects count. A version that the user gave stands for all of that."""
        return [self.code, self.keywords] if self.given_version is None else []

    @property
    def definition(self) -> Definition:
        """A plan that has been unpickled makes it when it is first used."""
        if self._definition is None:
            self._definition = self._define(self.provider.current().callables)
        return self._definition

    def latest_version(self) -> str:
        """`version`, after a new look at the user's objects unless this is a snapshot."""
        if isinstance(self.provider, Unguarded) and self.given_version is None:
            self._look()
        return self.version

    def snapshot(self, *, deferred: bool = False, in_place: bool = False) -> UserFunction:
        """The function as it is now.

        Args:
            deferred: whether the run comes later, as with `to_dask()`.
            in_place: whether to work out what a plan that works in place is recognised by.
        """
        made, definition = object.__new__(type(self)), self.definition
        vars(made).update(vars(self))
        made.provider = Snapshot(definition, made._look(in_place), deferred)
        made.environment = environment() if in_place else {}
        if made.given_version is None and made.code.opaque:
            made.setup_key = uuid.uuid4().hex
        return made

    def is_alike_here(self) -> bool:
        """On a worker: whether the packages that it uses have the versions and the settings that its sender had."""
        look = self.definition.inspect(self.provider.current().callables)
        return look.code.fingerprint.context == self.code.context

    def running(self) -> AbstractContextManager[None]:
        assert isinstance(self.provider, Snapshot)
        return self.definition.running(self.provider.look)

    def __call__(self, ctx: IOContext, variant: object, /, *arguments: Any, **keywords: Any) -> Any:
        """Call it, and note in `ctx` what it reads of captured arrays. `setup` runs anew for each `variant`."""
        (function, setup, kwargs), guard, is_copy = self.provider.current()
        if setup is not None:
            keywords["state"] = set_up_once((self.setup_key, self.version, variant, is_copy), setup, self._reads, ctx)

        def call() -> Any:
            result = function(*arguments, **{**kwargs, **keywords})
            return _loaded(result) if self.captured else result

        result = self._reads.call(call, ctx)
        if name := guard.changed():
            raise OvertakenError(f"{name} changed while {self.name} ran")  # The task starts over, with the copy.
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_definition": None, "_reads": None, "provider": self.provider.parcel()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, provider=Shipped(state["provider"]))
        self._reads = CapturedReads(self.captured, self._has_cache)

    def _define(self, callables: Callables) -> Definition:
        return Definition(callables, is_versioned=self.given_version is not None, is_hashed_alone=self.is_hashed_alone)

    def _look(self, in_place: bool = False) -> Look:
        look, self.code, self.keywords = self.definition.look(in_place)
        arrays = (each for survey in look.surveys for each in survey.arrays)
        self.captured = tuple(each._captured() for each in arrays if isinstance(each, Capturable))
        function, setup, kwargs = look.callables
        is_ours = package_of(getattr(function, "__module__", None)) == "arrayflow"
        is_tied = any(survey.is_tied_to_process(look.uses, kwargs.values()) for survey in look.surveys)
        self.is_movable = setup is None and (is_ours or not is_tied)
        self.reads_attributes = "attrs" in look.uses.names
        self._has_cache: bool = any(survey.may_cache for survey in look.surveys)
        self._reads = CapturedReads(self.captured, self._has_cache)
        return look


class FunctionVolume(Volume):
    """A volume whose values may come from users' functions."""

    is_computed = True

    @property
    @abstractmethod
    def functions(self) -> list[UserFunction]: ...

    @property
    def files(self) -> list[Store]:
        """Those that its functions open by path."""
        return []

    @property
    def resources(self) -> dict[str, Any]:
        return {}


def function_volumes(view: View) -> list[FunctionVolume]:
    return [volume for volume in view.volumes if isinstance(volume, FunctionVolume)]


def functions_of(view: View) -> list[UserFunction]:
    return [function for volume in function_volumes(view) for function in volume.functions]


def _loaded(result: Any) -> Any:
    """A function may return a lazy view of an array that it captures, which has to be read while reads are noted."""
    if isinstance(result, Capturable | Iterator):
        return result.read() if isinstance(result, Capturable) else list(result)
    is_lazy = package_of(type(result).__module__) in ("xarray", "dask") and hasattr(result, "compute")
    return result.compute() if is_lazy else result
