"""Working memory that is used again, since fresh pages cost about as much as filling them.

The allocator does not do this for us: Dask starts its workers with one that gives every large block back at once.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_LEAST, _MOST = 2**17, 5 * 2**20  # NumPy gets larger ones in huge pages, which are cheap.
_idle: deque[NDArray[np.uint8]] = deque(maxlen=6)


def borrow(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """Like `np.empty`. The memory comes back here when the last view of it is gone."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not _LEAST <= size <= _MOST or np.dtype(dtype).kind not in "biufc":
        return np.empty(shape, dtype)
    memory = _take(size)
    # Through a memoryview, or else views would refer to `memory` itself and `lent` would go too early.
    lent = np.frombuffer(memory.data[:size], dtype)
    weakref.finalize(lent, _idle.append, memory).atexit = False
    return lent.reshape(shape)


def _take(size: int) -> NDArray[np.uint8]:
    for _ in range(len(_idle)):
        try:
            memory = _idle.popleft()
        except IndexError:  # Another thread has taken the last.
            break
        if size <= len(memory) <= size + size // 4:
            return memory
        _idle.append(memory)
    return np.empty(size, np.uint8)
