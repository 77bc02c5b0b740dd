"""How a user's function is checked, fingerprinted and called on a block."""

from __future__ import annotations

import functools
import inspect
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import ConfigError
from arrayflow.geometry import Box, Index
from arrayflow.runtime.fingerprint import fingerprint
from arrayflow.runtime.functions import UserFunction
from arrayflow.runtime.operation import TaskIO
from arrayflow.runtime.resources import beam_hints


@dataclass(frozen=True, slots=True)
class Call:
    function: UserFunction
    setup: UserFunction | None
    takes_box: bool
    fingerprint: str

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
        signature = _signature(function)
        takes_box = signature is not None and "box" in signature.parameters and "box" not in kwargs
        given = {**kwargs, **({"box": None} if takes_box else {}), **({"state": None} if setup else {})}
        _check_call(function, arguments, given)
        if setup is not None:
            _check_call(setup, 0, {})
        try:
            code = fingerprint([function, setup] if version is None else str(version))
            mark = fingerprint([code, dict(sorted(kwargs.items()))])
        except RecursionError:
            raise ConfigError("the function holds objects too deeply nested to fingerprint; pass version=") from None
        bound = functools.partial(function, **kwargs) if kwargs else function
        return cls(UserFunction(bound), UserFunction(setup) if setup else None, takes_box, mark)

    def __call__(self, blocks: Sequence[NDArray[Any]], box: Box, shape: Index, io: TaskIO) -> NDArray[Any]:
        """The function's result, which must have `shape`."""
        io.trace.check()
        files = tuple(io.files().items())
        keywords: dict[str, Any] = {"box": box} if self.takes_box else {}
        if self.setup is not None:
            keywords["state"] = self.setup.once(files)
        result = self.function(*blocks, **keywords)
        if result is None:
            raise ConfigError("the function returned None; return the new values")
        values = np.asarray(result)
        if values.shape != shape:
            raise ConfigError(
                f"the function returned shape {values.shape} for a block of shape {blocks[0].shape}, but shape "
                f"{shape} was expected; see trim=, new_axes= and drop_axes= if it is meant to change the shape"
            )
        return values


def each_index(box: Box, per: Index) -> list[Box]:
    """The box, cut into one box for each index of the axes in `per`."""
    boxes = []
    for indices in itertools.product(*(range(box.start[axis], box.stop[axis]) for axis in per)):
        part = box
        for axis, index in zip(per, indices, strict=True):
            part = part.with_axis(axis, index, index + 1)
        boxes.append(part)
    return boxes


def checked_resources(resources: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(resources, Mapping | None):
        raise ConfigError(f"resources={resources!r} must be a dict, such as {{'GPU': 1}}")
    for name, amount in (resources or {}).items():
        if not beam_hints({name: amount}) and not (isinstance(amount, numbers.Real) and float(amount) > 0):
            raise ConfigError(
                f"resources: {name!r} is no Beam hint, so it is a Dask resource and takes a number above 0"
            )
    return dict(resources or {})


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function, follow_wrapped=True)
    except (TypeError, ValueError):  # Some compiled functions have none.
        return None


def _check_call(function: Callable[..., Any], arguments: int, keywords: Mapping[str, Any]) -> None:
    try:
        # A decorator may supply arguments of its own, so what it wraps says nothing of how to call it.
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*range(arguments), **keywords)
    except TypeError as error:
        call = ", ".join(["block"] * arguments + [f"{name}=..." for name in keywords])
        name = getattr(function, "__name__", "the function")
        raise ConfigError(f"{name} cannot be called as {name}({call}): {error}; change it, or its kwargs=") from None
