"""How every kernel is compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    try:
        return cast(F, numba.njit(nogil=True, cache=True, error_model="numpy")(function))
    except RuntimeError:
        # No folder to cache in, as in a read-only container: compile in each process.
        return cast(F, numba.njit(nogil=True, error_model="numpy")(function))


def inline(function: F) -> F:
    """A helper that is pasted into its callers. The cache notices edits only to the file of the kernel itself."""
    return cast(F, numba.njit(inline="always", error_model="numpy")(function))
