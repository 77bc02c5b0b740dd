"""How a user's function is checked, fingerprinted and called on a block."""

from __future__ import annotations

import functools
import inspect
import itertools
import numbers
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import ConfigError
from arrayflow.geometry import Box, Index
from arrayflow.runtime.fingerprint import checked_fingerprint
from arrayflow.runtime.functions import UserFunction
from arrayflow.runtime.operation import Operation, TaskIO
from arrayflow.runtime.resources import beam_hints
from arrayflow.stores import Location

_lock = threading.RLock()


class _Bound(functools.partial[Any]):
    """A function with its `kwargs=`, as opposed to a partial of the user's own."""


@dataclass(slots=True)
class Call:
    function: UserFunction
    setup: UserFunction | None
    takes_box: bool
    version: str  # the user's, or else the fingerprint of the function and its setup
    keywords: str  # their fingerprint
    follows_code: bool
    _last_seen: str = ""
    _users: int = 0

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        arguments: int,
        kwargs: Mapping[str, Any],
        setup: Callable[[], Any] | None,
        version: object,
    ) -> Call:
        if not callable(function) or not (setup is None or callable(setup)):
            raise ConfigError("the first argument, and setup= if it is given, must be functions")
        signature = _signature(function, follow_wrapped=True)
        takes_box = signature is not None and "box" in signature.parameters and "box" not in kwargs
        given = {**kwargs, **({"box": None} if takes_box else {}), **({"state": None} if setup else {})}
        _check_call(function, arguments, given)
        if setup is not None:
            _check_call(setup, 0, {})
        # The keywords are copied, so that they stay what the fingerprint says.
        kwargs = {
            name: value.copy() if isinstance(value, np.ndarray) else value for name, value in sorted(kwargs.items())
        }
        bound = _Bound(function, **kwargs) if kwargs else function
        call = cls(
            UserFunction(bound),
            UserFunction(setup) if setup else None,
            takes_box,
            str(version),
            checked_fingerprint(kwargs),
            version is None,
        )
        if call.follows_code:
            call.version = call._last_seen = checked_fingerprint([function, setup])
        return call

    @contextmanager
    def current(self) -> Iterator[None]:
        """Follow edits to what the function captures, made between uses. Its own side effects do not count."""
        with _lock:
            if not self._users and (now := self._look()) != self._last_seen:
                self.version = now
            self._users += 1
        try:
            yield
        finally:
            with _lock:
                self._users -= 1
                self._last_seen = self._look()

    def _look(self) -> str:
        if not self.follows_code:
            return self._last_seen
        function = self.function.load()
        if isinstance(function, _Bound):
            function = function.func
        return checked_fingerprint([function, self.setup and self.setup.load()])

    def invoke(self, blocks: Sequence[Any], box: Box | list[Box], io: TaskIO, may_be_none: bool = False) -> Any:
        io.trace.check()
        files = tuple(io.files().items())
        keywords: dict[str, Any] = {"box": box} if self.takes_box else {}
        try:
            if self.setup is not None:
                keywords["state"] = self.setup.once((files, self.version))
            result = self.function(*blocks, **keywords)
        except SystemExit as error:  # It would end the run with a status that says all is well.
            raise ConfigError(f"the function called sys.exit({error.code!r}); return values, or raise") from error
        if result is None and not may_be_none:
            raise ConfigError("the function returned None; return the new values")
        return result

    def __call__(self, blocks: Sequence[NDArray[Any]], box: Box, shape: Index, io: TaskIO) -> NDArray[Any]:
        """The function's result, which must have `shape`."""
        values = np.asarray(self.invoke(blocks, box, io))
        if values.shape != shape:
            raise ConfigError(
                f"the function returned shape {values.shape} for a block of shape {blocks[0].shape}, but shape "
                f"{shape} was expected; see trim=, new_axes= and drop_axes= if it is meant to change the shape"
            )
        return values


@dataclass(eq=False, kw_only=True)
class Calling(Operation):
    """An operation that calls a user's function."""

    call: Call

    @property
    def version(self) -> str:
        return self.call.version

    @contextmanager
    def current(self) -> Iterator[None]:
        before = self.version
        with self.call.current():
            if self.version != before:
                vars(self).pop("fingerprint", None)
            yield


def each_index(box: Box, per: Index) -> list[Box]:
    """The box, cut into one box for each index of the axes in `per`."""
    boxes = []
    for indices in itertools.product(*(range(box.start[axis], box.stop[axis]) for axis in per)):
        part = box
        for axis, index in zip(per, indices, strict=True):
            part = part.with_axis(axis, index, index + 1)
        boxes.append(part)
    return boxes


def listed_files(depends_on: Location | Sequence[Location] | None) -> list[Location]:
    return [depends_on] if isinstance(depends_on, str | os.PathLike) else list(depends_on or ())


def checked_resources(resources: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(resources, Mapping | None):
        raise ConfigError(f"resources={resources!r} must be a dict, such as {{'GPU': 1}}")
    for name, amount in (resources or {}).items():
        if not beam_hints({name: amount}) and not (isinstance(amount, numbers.Real) and float(amount) > 0):
            raise ConfigError(
                f"resources: {name!r} is no Beam hint, so it is a Dask resource and takes a number above 0"
            )
    return dict(resources or {})


def _signature(function: Callable[..., Any], follow_wrapped: bool) -> inspect.Signature | None:
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):  # Some compiled functions have none.
        return None


def _check_call(function: Callable[..., Any], arguments: int, keywords: Mapping[str, Any]) -> None:
    # A decorator may supply arguments of its own, so what it wraps says nothing of how to call it.
    signature = _signature(function, follow_wrapped=False)
    if signature is None:
        return
    try:
        signature.bind(*range(arguments), **keywords)
    except TypeError as error:
        call = ", ".join(["block"] * arguments + [f"{name}=..." for name in keywords])
        name = getattr(function, "__name__", "the function")
        raise ConfigError(f"{name} cannot be called as {name}({call}): {error}; change it, or its kwargs=") from None
