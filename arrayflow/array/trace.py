"""The record of one read, write or task: what it saw, what it stored, and how much it may have in flight."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from arrayflow.array.patches import Edit
from arrayflow.array.relay import Relay
from arrayflow.geometry import Index
from arrayflow.stores import Buffer, Version
from arrayflow.stores.lanes import cores

CHANGED: Version = "changed while it was read"


class Stamp(NamedTuple):
    """An object's version, and the checksum of its bytes at that version if it is known."""

    version: Version
    checksum: str | None = None


class Cancelled(Exception):
    """The run was interrupted."""


AMBIENT: ContextVar[Trace | None] = ContextVar("trace", default=None)
"""The trace for what a user's function reads, where that counts as an input."""


class Trace:
    """The tables are by volume identity, then by key."""

    def __init__(self, *, threads: int | None = None, spare: int = 2**28, stop: threading.Event | None = None) -> None:
        self.seen: defaultdict[str, dict[str, Version]] = defaultdict(dict)
        self.stored: defaultdict[str, dict[str, Stamp]] = defaultdict(dict)
        self.pinned: dict[str, dict[str, Stamp]] = {}  # A write to one of these fails if it has moved on.
        self.relay: Relay | None = None
        self.inspect: Callable[[str, Buffer | None], None] | None = None  # sees each chunk's key and bytes, or raises
        self.held: list[Edit] | None = None  # Writes to shards that are no boxes wait here, to be committed together.
        self.needs_latest = False  # whether a cache has to check its chunks, whatever staleness it allows
        self.shapes: dict[object, Index] = {}  # of the arrays that have been confirmed
        self.counts: Counter[str] = Counter()
        self._threads = threads or cores()
        self.spare = spare
        self._stop = stop
        self._lock = threading.Lock()

    def lanes(self, wanted: int, items: int, item_bytes: int) -> int:
        """How many items to have in flight. Beyond the first, they must fit in the spare memory."""
        # Threads that only pass the GIL around are slower than one.
        threads = self._threads if item_bytes >= 2**15 else 1
        return min(max(wanted, threads), items, 1 + self.spare // max(item_bytes, 1))

    @property
    def room(self) -> int:
        """The memory that each of a few lanes may take for buffers that only save time."""
        return self.spare // 16

    def saw(self, volume: str, versions: Mapping[str, Version]) -> None:
        with self._lock:
            seen = self.seen[volume]
            for key, version in versions.items():
                seen[key] = version if seen.get(key, version) == version else CHANGED

    def wrote(self, volume: str, stamps: Mapping[str, Stamp]) -> None:
        with self._lock:
            self.stored[volume].update(stamps)

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[name] += amount

    def check(self) -> None:
        if self._stop is not None and self._stop.is_set():
            raise Cancelled
