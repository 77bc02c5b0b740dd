"""The context of one read, write or task, and the one that a user's function reads in."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from numpy.typing import NDArray

from arrayflow.array.access_log import AccessLog, Stamp
from arrayflow.array.limits import Limits
from arrayflow.array.patches import Edit
from arrayflow.array.relay import Relay
from arrayflow.geometry import Box, Index, Ranges
from arrayflow.stores import Buffer

_ambient: ContextVar[IOContext | None] = ContextVar("io_context", default=None)
_listeners: set[IOContext] = set()


class IOContext(AccessLog, Limits):
    """Passed to every read and write. Besides the log and the limits, it holds a task's instructions to volumes."""

    def __init__(self, *, threads: int | None = None, spare: int = 2**28, stop: threading.Event | None = None) -> None:
        AccessLog.__init__(self)
        Limits.__init__(self, threads, spare, stop)
        self.pinned: dict[str, dict[str, Stamp]] = {}  # A write to one of these objects fails if its version differs.
        self.relay: Relay | None = None
        self.inspect: Callable[[str, Buffer | None], None] | None = None  # sees each chunk's key and bytes, or raises
        self.held: list[Edit] | None = None  # Writes to a hashed shard wait here, to be committed together.
        self.has_halo = False  # whether neighbouring tasks read parts of the same chunks
        self.needs_latest = False  # whether a cache has to check its chunks, whatever staleness it allows
        self.shapes: dict[object, Index] = {}  # of the arrays that have been confirmed
        self.is_unlisted: Callable[[Any, Ranges], bool] | None = None
        """If set, it answers from listings whether a stored array has nothing there, and nothing is read."""
        self.staged: Callable[[Any, Box, NDArray[Any] | None], NDArray[Any] | None] | None = None
        """If set, it gets each read of a view first, and gives the values if it has them in scratch."""
        self.files: Callable[[], Mapping[str, str]] = dict
        """Gives the versions of the files in `depends_on`, which a task then depends on."""

    def helper(self) -> IOContext:
        """A context for part of this one's reads, on one thread."""
        own = IOContext(threads=1)
        own.needs_latest, own.aliases = self.needs_latest, self.aliases
        return own

    def shared(self) -> IOContext:
        """A context for the reads that this one's task shares with other tasks."""
        own = IOContext(threads=1, spare=self.spare, stop=self._stop)
        own.needs_latest, own.aliases = self.needs_latest, self.aliases
        return own


@contextmanager
def listening(ctx: IOContext) -> Iterator[None]:
    """Note in `ctx` what a user's function reads of Arrays in this block."""
    token = _ambient.set(ctx)
    _listeners.add(ctx)
    try:
        yield
    finally:
        _listeners.discard(ctx)
        _ambient.reset(token)


@contextmanager
def users_read() -> Iterator[IOContext]:
    """The context for a read of an Array.

    A thread that a user's function has started cannot be told from any other. So a read that belongs to no call
    counts for all the calls that are under way.
    """
    if ctx := _ambient.get():
        yield ctx
        return
    listeners = list(_listeners)
    yield (ctx := listeners[0].helper() if listeners else IOContext())
    for listener in listeners:
        listener.take(ctx)
