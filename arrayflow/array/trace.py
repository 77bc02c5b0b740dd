"""The record of one read, write or task: what it saw, what it stored, and how much it may have in flight."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from arrayflow.array.patches import Edit
from arrayflow.array.relay import Relay
from arrayflow.geometry import Index
from arrayflow.identity.encoding import Aliases
from arrayflow.stores import Buffer, Version
from arrayflow.stores.lanes import cores

CHANGED: Version = "changed while it was read"
UNKNOWN = "?"
"""Stands among an object's checksums for a read that had none."""


class Stamp(NamedTuple):
    """An object's version, and the checksum and size of its bytes at that version if they are known."""

    version: Version
    checksum: str | None = None
    size: int | None = None


class Cancelled(Exception):
    """The run was interrupted."""


_ambient: ContextVar[Trace | None] = ContextVar("trace", default=None)
_listeners: set[Trace] = set()


class Trace:
    """The tables are by volume identity, then by key."""

    def __init__(self, *, threads: int | None = None, spare: int = 2**28, stop: threading.Event | None = None) -> None:
        self.seen: defaultdict[str, dict[str, Version]] = defaultdict(dict)
        self.checksums: defaultdict[str, dict[str, str]] = defaultdict(dict)  # of what was read, with spaces between
        self.aliases: Aliases | None = None  # Only a task has them, and only then do reads take checksums.
        self.stored: defaultdict[str, dict[str, Stamp]] = defaultdict(dict)
        self.pinned: dict[str, dict[str, Stamp]] = {}  # A write to one of these fails if it has moved on.
        self.relay: Relay | None = None
        self.inspect: Callable[[str, Buffer | None], None] | None = None  # sees each chunk's key and bytes, or raises
        self.held: list[Edit] | None = None  # Writes to shards that are no boxes wait here, to be committed together.
        self.needs_latest = False  # whether a cache has to check its chunks, whatever staleness it allows
        self.shapes: dict[object, Index] = {}  # of the arrays that have been confirmed
        self.counts: Counter[str] = Counter()
        self.files: Callable[[], Mapping[str, str]] = dict
        """Gives the versions of the files in `depends_on`, which a task then depends on."""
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

    @property
    def takes_checksums(self) -> bool:
        return self.aliases is not None

    def saw(self, volume: str, versions: Mapping[str, Version], checksums: Mapping[str, str] | None = None) -> None:
        """Note a read. A checksum is any text without spaces that the volume's `reread` understands."""
        with self._lock:
            seen = self.seen[volume]
            for key, version in versions.items():
                seen[key] = version if seen.get(key, version) == version else CHANGED
            if checksums or self.takes_checksums:
                known, checksums = self.checksums[volume], checksums or {}
                for key in filter(versions.get, versions):
                    new = checksums.get(key) or UNKNOWN
                    if known.setdefault(key, new) != new:
                        known[key] = " ".join(sorted({*known[key].split(), *new.split()}))

    def helper(self) -> Trace:
        """A trace for part of this one's reads, on one thread."""
        own = Trace(threads=1)
        own.needs_latest, own.aliases = self.needs_latest, self.aliases
        return own

    def shared(self) -> Trace:
        """A trace for the reads that this one's task shares with other tasks."""
        own = Trace(threads=1, spare=self.spare, stop=self._stop)
        own.needs_latest, own.aliases = self.needs_latest, self.aliases
        return own

    def take(self, other: Trace, volumes: Iterable[str] | None = None) -> None:
        """Note what another trace has seen of those volumes, or of all."""
        with other._lock:
            names = [name for name in (other.seen if volumes is None else volumes) if name in other.seen]
            found = [(name, dict(other.seen[name]), dict(other.checksums.get(name, {}))) for name in names]
        for reads in found:
            self.saw(*reads)

    def wrote(self, volume: str, stamps: Mapping[str, Stamp]) -> None:
        with self._lock:
            self.stored[volume].update(stamps)

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[name] += amount

    def check(self) -> None:
        if self._stop is not None and self._stop.is_set():
            raise Cancelled


@contextmanager
def listening(trace: Trace) -> Iterator[None]:
    """Note in `trace` what a user's function reads of Arrays in this block."""
    token = _ambient.set(trace)
    _listeners.add(trace)
    try:
        yield
    finally:
        _listeners.discard(trace)
        _ambient.reset(token)


@contextmanager
def users_read() -> Iterator[Trace]:
    """The trace for a read of an Array.

    A thread that a user's function has started cannot be told from any other. So a read that belongs to no call
    counts for all the calls that are under way.
    """
    if trace := _ambient.get():
        yield trace
        return
    listeners = list(_listeners)
    yield (trace := listeners[0].helper() if listeners else Trace())
    for listener in listeners:
        listener.take(trace)
