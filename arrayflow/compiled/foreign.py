"""Calls from compiled code to C libraries that are already loaded."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba import types
from numpy.typing import NDArray

Addresses = NDArray[np.int64]

INT, WORD, INT_POINTER = types.int32, types.int64, types.CPointer(types.int32)
_FROM_CTYPES = {ctypes.c_int: INT, ctypes.c_void_p: WORD, ctypes.c_size_t: WORD, ctypes.c_ssize_t: WORD}


class UnavailableError(Exception):
    """This system lacks what a loop needs."""


def function(library: ctypes.CDLL | None, name: str, *signature: Any) -> Any:
    """A C function for compiled code to call. It is linked by name, so that Numba can cache its callers.

    `signature` is the type of the result and then those of the arguments, with WORD for pointers and sizes. Leave it
    out to use the types that the library has declared to ctypes.
    """
    found = getattr(library, name, None)
    if found is None or numba.config.DISABLE_JIT or ctypes.sizeof(ctypes.c_void_p) != 8:
        raise UnavailableError(name)
    result, *arguments = signature or [_FROM_CTYPES[each] for each in (found.restype, *found.argtypes)]
    binding.add_symbol(f"arrayflow_{name}", ctypes.cast(found, ctypes.c_void_p).value)
    return types.ExternalFunction(f"arrayflow_{name}", result(*arguments))


def locate(buffers: Sequence[Any]) -> Addresses:
    """The address and size of each contiguous buffer, or 0 and 0 for None. The caller keeps them alive."""
    return np.array([_locate(buffer) for buffer in buffers], np.int64).reshape(-1, 2)


def _locate(buffer: Any) -> tuple[int, int]:
    if buffer is None:
        return 0, 0
    if type(buffer) is memoryview and buffer.nbytes and not buffer.readonly:
        return ctypes.addressof(ctypes.c_char.from_buffer(buffer)), buffer.nbytes  # It is five times as quick.
    array = np.frombuffer(buffer, np.uint8)
    return array.ctypes.data, array.size
