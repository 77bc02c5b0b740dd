"""Notes what a user's function reads of the Arrays that it captures, so that an edit there reruns the task."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from arrayflow.array.io_context import IOContext, listening
from arrayflow.array.view import View
from arrayflow.system import on_fork

T = TypeVar("T")

_MOST_STATES = 8
_MOST_REMEMBERED = 1024  # stored objects of one array

_states: dict[object, tuple[Any, IOContext]] = {}
_lock = threading.RLock()


def _reset() -> None:
    global _lock
    _lock = threading.RLock()
    _states.clear()


on_fork(after_in_child=_reset)


class CapturedReads:
    """The reads of one run in one process."""

    def __init__(self, captured: Iterable[View], has_cache: bool) -> None:
        self._has_cache, self._active = has_cache, set[IOContext]()
        self._volumes = {volume.identity: volume for view in captured for volume in view.volumes}
        self._earlier = IOContext()
        self._confirmed: set[IOContext] = set()

    def call(self, function: Callable[[], T], ctx: IOContext) -> T:
        """A call may use what another call read and kept, as xarray and `lru_cache` do.

        So if it reads nothing of an array, or has a cache, it depends on what the others have read of that array.
        """
        if not self._volumes:
            return function()
        self._active.add(own := ctx.helper())
        try:
            with listening(own):
                result = function()
        finally:
            roomy = [name for name in self._volumes if len(self._earlier.seen.get(name, ())) < _MOST_REMEMBERED]
            self._earlier.take(own, roomy)
            self._active.discard(own)
        ctx.count("bytes_read", own.counts["bytes_read"])
        ctx.take(own, self._volumes)
        borrowed = [name for name in self._volumes if self._has_cache or not own.seen.get(name)]
        for other in (*self._active.copy(), self._earlier) if borrowed else ():
            ctx.take(other, borrowed)
        return result

    def are_current(self, reads: IOContext) -> bool:
        """Whether what was read then is unchanged. A run asks the store only once."""
        if reads not in self._confirmed:
            for identity, seen in reads.seen.items():
                if identity not in self._volumes or self._volumes[identity].versions(seen) != seen:
                    return False
            self._confirmed.add(reads)
        return True


def set_up_once(key: object, setup: Callable[[], Any], reads: CapturedReads, ctx: IOContext) -> Any:
    """The result of `setup`, which runs once in this process for each key. The task depends on what it read."""
    with _lock:
        if key not in _states or not reads.are_current(_states[key][1]):
            _states.pop(key, None)
            if len(_states) == _MOST_STATES:
                del _states[next(iter(_states))]
            own = ctx.helper()
            _states[key] = reads.call(setup, own), own
        state, own = _states[key]
    ctx.take(own)
    return state
