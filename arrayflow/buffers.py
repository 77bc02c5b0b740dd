"""Working memory that is used again, since fresh pages cost about as much as filling them.

The allocator does not do this for us: Dask starts its workers with one that gives every large block back at once.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from arrayflow.system import on_fork

PAGE = 4096
_LEAST, _SMALL, _MOST = 2**17, 5 * 2**20, 2**27
_small: deque[NDArray[np.uint8]] = deque(maxlen=6)
_large: deque[NDArray[np.uint8]] = deque()
_users: set[object] = set()
_releases: list[Callable[[], None]] = [_large.clear]


def borrow(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """Like `np.empty`, but with reused memory, which returns to the pool when the last view of it is gone."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not _LEAST <= size <= (_MOST if _users else _SMALL) or np.dtype(dtype).kind not in "biufc":
        return np.empty(shape, dtype)
    if (memory := _take(_small if size <= _SMALL else _large, size)) is None:
        if size > _SMALL:
            _large.clear()  # So large buffers never total more than was once in use at the same time.
        memory = aligned(size)
    # Through a memoryview, or else views would refer to `memory` itself and `lent` would go too early.
    lent = np.frombuffer(memory.data[:size], dtype)
    weakref.finalize(lent, _give_back, memory).atexit = False
    return lent.reshape(shape)


def aligned(size: int) -> NDArray[np.uint8]:
    """New memory that is aligned so that JAX can use it without a copy.

    Unless it is small, it also starts at a page boundary, as direct writes need.
    """
    step = PAGE if size >= _LEAST else 64
    memory = np.empty(size + step, np.uint8)
    return memory[-memory.ctypes.data % step :][:size]


@contextmanager
def reusing() -> Iterator[None]:
    """Inside this block, large buffers are reused too. It is for work that needs one after another."""
    _users.add(user := object())
    try:
        yield
    finally:
        _users.discard(user)
        for release in () if _users else _releases:
            release()


def is_reusing() -> bool:
    return bool(_users)


def on_release(release: Callable[[], None]) -> None:
    """Call `release` whenever the last `reusing` block ends, to free other memory that was kept for later tasks."""
    _releases.append(release)


def _take(idle: deque[NDArray[np.uint8]], size: int) -> NDArray[np.uint8] | None:
    for _ in range(len(idle)):
        try:
            memory = idle.popleft()
        except IndexError:  # Another thread has taken the last.
            break
        if size <= len(memory) <= size + size // 4:
            return memory
        idle.append(memory)
    return None


def _give_back(memory: NDArray[np.uint8]) -> None:
    (_small if len(memory) <= _SMALL else _large).append(memory)
    if not _users:
        _large.clear()


def _after_fork() -> None:
    """A forked child lacks the threads that would leave their `reusing` blocks."""
    _users.clear()
    _large.clear()


on_fork(after_in_child=_after_fork)
