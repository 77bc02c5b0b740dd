"""How a user's function is checked and called on a block."""

from __future__ import annotations

import inspect
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from arrayflow.array.io_context import IOContext
from arrayflow.array.masked import unmasked
from arrayflow.errors import ConfigError, Terminated
from arrayflow.expr.functions import UserFunction
from arrayflow.expr.resources import beam_hints
from arrayflow.geometry import Box, Index
from arrayflow.stores import Location, Store


@dataclass(frozen=True, slots=True)
class Call:
    function: UserFunction
    takes_box: bool

    HASHED_AS = "{keywords}"

    @property
    def keywords(self) -> str:
        """The fingerprint of `kwargs=`, which is how a call stands among an operation's parameters."""
        return self.function.keywords.hash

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
        return cls(UserFunction(function, setup=setup, kwargs=kwargs, version=version), takes_box)

    def invoke(self, blocks: Sequence[Any], box: Box | list[Box], ctx: IOContext, may_be_none: bool = False) -> Any:
        ctx.check()
        keywords: dict[str, Any] = {"box": box} if self.takes_box else {}
        try:
            result = self.function(ctx, tuple(ctx.files().items()), *blocks, **keywords)
        except Terminated:
            raise
        except SystemExit as error:  # It would end the run with a status that says all is well.
            raise ConfigError(f"the function called sys.exit({error.code!r}); return values, or raise") from error
        if result is None and not may_be_none:
            raise ConfigError("the function returned None; return the new values")
        return result

    def __call__(self, blocks: Sequence[NDArray[Any]], box: Box, shape: Index, ctx: IOContext) -> NDArray[Any]:
        """The function's result, which must have `shape`."""
        values = unmasked(self.invoke(blocks, box, ctx))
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


def listed_files(depends_on: Location | Sequence[Location] | None) -> list[Location]:
    return [depends_on] if isinstance(depends_on, str | os.PathLike) else list(depends_on or ())


def checked_files(stores: Iterable[Store]) -> tuple[Store, ...]:
    """Those of `depends_on`."""
    found = tuple(stores)
    for store in found:
        if next(store.walk(), None) is None:
            raise ConfigError(f"depends_on names {store.url}, which does not exist; check the path")
    return found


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
