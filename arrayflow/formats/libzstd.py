"""The zstd inside numcodecs, called directly, since numcodecs takes fresh pages twice for each frame."""

from __future__ import annotations

import ctypes
import functools
import threading
from contextlib import nullcontext
from ctypes import c_int, c_size_t, c_ssize_t, c_void_p

import numpy as np
from numcodecs import zstd

from arrayflow.buffers import borrow
from arrayflow.stores import Buffer
from arrayflow.stores.lanes import cores
from arrayflow.system import on_fork

_LEVEL, _CHECKSUM = 100, 201  # ZSTD_cParameter
_SIGNATURES = {  # A size that is negative is an error.
    "ZSTD_createCCtx": (c_void_p, []),
    "ZSTD_freeCCtx": (c_ssize_t, [c_void_p]),
    "ZSTD_CCtx_setParameter": (c_ssize_t, [c_void_p, c_int, c_int]),
    "ZSTD_compress2": (c_ssize_t, [c_void_p, c_void_p, c_size_t, c_void_p, c_size_t]),
}


@functools.cache
def _turns(count: int) -> threading.Semaphore:
    """One frame for each core. More would share the cores and end together, so disk and cores would idle in turn."""
    return threading.Semaphore(count)


on_fork(after_in_child=_turns.cache_clear)  # A child has none of the threads that would give theirs back.


def compress(data: Buffer, level: int, checksum: bool) -> Buffer | None:
    """The frame that numcodecs would make, in borrowed memory. None leaves it to numcodecs, errors included."""
    # Other writers' metadata may hold anything, and ctypes would cut a large number short.
    if not (isinstance(level, int) and abs(level) < 2**31 and isinstance(checksum, bool) and (library := _library())):
        return None
    # Signals come to the main thread. Ctrl-C there could lose a turn for good, and a handler could wait for that turn.
    with nullcontext() if threading.current_thread() is threading.main_thread() else _turns(cores()):
        return _frame(library, data, level, checksum)


def _frame(library: ctypes.CDLL, data: Buffer, level: int, checksum: bool) -> Buffer | None:
    source = np.frombuffer(data, np.uint8)
    frame = borrow((source.size + source.size // 256 + 64,))  # as in ZSTD_COMPRESSBOUND
    if not (encoder := library.ZSTD_createCCtx()):
        return None
    try:
        if any(library.ZSTD_CCtx_setParameter(encoder, *each) < 0 for each in ((_LEVEL, level), (_CHECKSUM, checksum))):
            return None
        size = library.ZSTD_compress2(encoder, frame.ctypes.data, frame.size, source.ctypes.data, source.size)
    finally:
        library.ZSTD_freeCCtx(encoder)
    return frame.data[:size] if size > 0 else None


@functools.cache
def _library() -> ctypes.CDLL | None:
    """Not every build of numcodecs exports these functions."""
    try:
        library = ctypes.CDLL(zstd.__file__)
    except (OSError, AttributeError):
        return None
    for name, signature in _SIGNATURES.items():
        if (function := getattr(library, name, None)) is None:
            return None
        function.restype, function.argtypes = signature
    return library
