"""How every kernel is compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

cached: list[Any] = []
"""The kernels that are kept on disk once they are compiled."""


def kernel(function: F) -> F:
    try:
        cached.append(numba.njit(cache=True, **_OPTIONS)(function))
        return cast(F, cached[-1])
    except RuntimeError:
        # No folder to cache in, as in a read-only container: compile in each process.
        return cast(F, numba.njit(**_OPTIONS)(function))


def inline(function: F) -> F:
    """A helper that LLVM pastes into its callers. The cache notices edits only to the file of the kernel itself."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))
