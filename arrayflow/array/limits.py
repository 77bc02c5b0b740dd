"""The threads and the memory that one read, write or task may use, and the signal for it to stop."""

from __future__ import annotations

import threading

from arrayflow.stores.concurrency import cores


class Cancelled(Exception):
    """The run was interrupted."""


class Limits:
    """`spare` is the bytes that may be used beyond what the work needs on one thread."""

    def __init__(self, threads: int | None, spare: int, stop: threading.Event | None) -> None:
        self._threads, self.spare, self._stop = threads or cores(), spare, stop

    def concurrency(self, wanted: int, items: int, item_bytes: int) -> int:
        """How many items to have in flight. Beyond the first, they must fit in the spare memory."""
        # Threads that only pass the GIL around are slower than one.
        threads = self._threads if item_bytes >= 2**15 else 1
        return min(max(wanted, threads), items, 1 + self.spare // max(item_bytes, 1))

    @property
    def room(self) -> int:
        """The memory that each of a few threads may take for buffers that only save time."""
        return self.spare // 16

    def check(self) -> None:
        """Raise Cancelled if the run has been interrupted."""
        if self._stop is not None and self._stop.is_set():
            raise Cancelled
