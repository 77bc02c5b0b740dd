"""The one binding of the zstd library inside numcodecs. Using their build keeps the stored bytes the same.

`compress` calls it from Python, without loading Numba. The loops in `memory.py` link to the same functions.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from contextlib import nullcontext
from ctypes import c_int, c_size_t, c_ssize_t, c_void_p

import numpy as np
from numcodecs import zstd

from arrayflow.buffers import borrow
from arrayflow.system import cores, on_fork

LEVEL, CHECKSUM = 100, 201  # values of ZSTD_cParameter

# Results are declared as signed, so that zstd's error codes are negative.
_SIGNATURES = {
    "ZSTD_createCCtx": (c_void_p, []),
    "ZSTD_freeCCtx": (c_ssize_t, [c_void_p]),
    "ZSTD_CCtx_setParameter": (c_ssize_t, [c_void_p, c_int, c_int]),
    "ZSTD_compress2": (c_ssize_t, [c_void_p, c_void_p, c_size_t, c_void_p, c_size_t]),
    "ZSTD_createDCtx": (c_void_p, []),
    "ZSTD_freeDCtx": (c_ssize_t, [c_void_p]),
    "ZSTD_decompressDCtx": (c_ssize_t, [c_void_p, c_void_p, c_size_t, c_void_p, c_size_t]),
}


@functools.cache
def load() -> ctypes.CDLL | None:
    """The library with its functions' types declared, or None if this build of numcodecs does not export them."""
    try:
        library = ctypes.CDLL(zstd.__file__)
    except (OSError, AttributeError):
        return None
    for name, signature in _SIGNATURES.items():
        if (function := getattr(library, name, None)) is None:
            return None
        function.restype, function.argtypes = signature
    return library


def compress_bound(size: int) -> int:
    """Enough room for the frame of `size` bytes, after ZSTD_COMPRESSBOUND."""
    return size + size // 256 + 64


def compress(data: bytes | bytearray | memoryview, level: int, checksum: bool) -> memoryview | None:
    """The frame that numcodecs would make, but in a reused buffer, where numcodecs takes fresh pages twice.

    None means that the caller should use numcodecs, which also reports any error.
    """
    # Other writers' metadata may hold anything, and ctypes would silently truncate a large number.
    if not (isinstance(level, int) and abs(level) < 2**31 and isinstance(checksum, bool) and (library := load())):
        return None
    # The main thread takes no turn, because signals arrive there. Ctrl-C could lose its turn for good, and a signal
    # handler could wait for the turn that the interrupted code holds.
    with nullcontext() if threading.current_thread() is threading.main_thread() else _turns(cores()):
        return _frame(library, data, level, checksum)


def _frame(library: ctypes.CDLL, data: bytes | bytearray | memoryview, level: int, checksum: bool) -> memoryview | None:
    source = np.frombuffer(data, np.uint8)
    frame = borrow((compress_bound(source.size),))
    if not (encoder := library.ZSTD_createCCtx()):
        return None
    try:
        if any(library.ZSTD_CCtx_setParameter(encoder, *each) < 0 for each in ((LEVEL, level), (CHECKSUM, checksum))):
            return None
        size = library.ZSTD_compress2(encoder, frame.ctypes.data, frame.size, source.ctypes.data, source.size)
    finally:
        library.ZSTD_freeCCtx(encoder)
    return frame.data[:size] if size > 0 else None


@functools.cache
def _turns(count: int) -> threading.Semaphore:
    """Allows one frame at a time for each core.

    More frames would share the cores and all end together, so the disk and the cores would take turns at being idle.
    """
    return threading.Semaphore(count)


on_fork(after_in_child=_turns.cache_clear)  # A forked child lacks the threads that would release their turns.
