"""Reads and writes that go on while their caller does something else."""

from __future__ import annotations

import concurrent.futures
import logging
import os
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from arrayflow.array.view import View
from arrayflow.geometry import Box

T = TypeVar("T")

MOST_BYTES = 2**28
MOST_WRITES = 256
_THREADS = 32


class Future(concurrent.futures.Future[T]):
    """Take its outcome with `result()`, or with `await`."""

    _is_seen = False

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # slow to import

        return asyncio.wrap_future(self).__await__()

    def result(self, timeout: float | None = None) -> T:
        self._is_seen = self._is_seen or bool(concurrent.futures.wait([self], timeout).done)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._is_seen = True
        return error

    def __del__(self) -> None:
        if not self._is_seen and self.done() and not self.cancelled() and (error := super().exception()):
            logging.getLogger("arrayflow").error("a read or write failed, and nobody asked for its result: %s", error)

    def settle(self, work: Callable[[], T]) -> Future[T]:
        if self.set_running_or_notify_cancel():
            try:
                self.set_result(work())
            except BaseException as error:
                self.set_exception(error)
        return self


class _Queue:
    """Work starts in order, so whatever waits for an earlier write waits for one that has a thread."""

    def __init__(self) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(_THREADS, thread_name_prefix="arrayflow-async")
        self._room = threading.Condition()
        self._writes: dict[threading.Event, tuple[int, dict[str, Box]]] = {}

    def read(self, view: View, work: Callable[[], T]) -> Future[T]:
        with self._room:
            return self._start(_places(view), work, None)

    def write(self, view: View, size: int, prepare: Callable[[], Callable[[], None]]) -> Future[None]:
        """Waits until `size` more bytes may be in flight. `prepare` then copies them, and gives the work."""

        def has_room() -> bool:
            held = sum(size for size, _ in self._writes.values())
            return not self._writes or (len(self._writes) < MOST_WRITES and held + size <= MOST_BYTES)

        places, ended = _places(view), threading.Event()
        with self._room:
            self._room.wait_for(has_room)
            future = self._start(places, prepare(), ended)
            self._writes[ended] = size, places
        return future

    def _start(self, places: dict[str, Box], work: Callable[[], T], ended: threading.Event | None) -> Future[T]:
        earlier = [
            event
            for event, (_, theirs) in self._writes.items()
            if any(name in theirs and box.overlaps(theirs[name]) for name, box in places.items())
        ]

        def finish() -> None:
            if ended and not ended.is_set():
                with self._room:
                    del self._writes[ended]
                    self._room.notify_all()
                ended.set()

        def run() -> T:
            try:
                return work()
            finally:
                finish()  # Before the future's callbacks, which may want to write.

        def wait_and_run() -> None:
            for event in earlier:
                event.wait()
            future.settle(run)
            finish()

        future = Future[T]()
        self._pool.submit(wait_and_run)
        return future


def _places(view: View) -> dict[str, Box]:
    found: dict[str, Box] = {}
    for base, box in view.reach(view.box):
        name, stored = base.volume.identity, base.stored_box(box)
        found[name] = stored.hull(found.get(name, stored))
    return found


def _reset() -> None:
    global queue
    queue = _Queue()


queue = _Queue()
os.register_at_fork(after_in_child=_reset)  # A child has the pool, but none of its threads.
