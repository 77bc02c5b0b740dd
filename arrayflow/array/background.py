"""Reads and writes that go on while their caller does something else."""

from __future__ import annotations

import concurrent.futures
import logging
import sys
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from arrayflow.array.view import View
from arrayflow.geometry import Box
from arrayflow.system import on_fork

T = TypeVar("T")

MOST_BYTES = 2**28
MOST_WRITES = 256
_THREADS = 32
_READER, _WRITER = "arrayflow-read", "arrayflow-write"


class Future(concurrent.futures.Future[T]):
    """A future whose outcome can be taken with `result()` or with `await`. A failure that nobody takes is logged."""

    _is_seen = False
    _removed: tuple[object, ...] = ()

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # slow to import

        return asyncio.wrap_future(self).__await__()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """A callback that is added inside a running event loop is called in that loop, as `asyncio.wait` expects."""
        asyncio = sys.modules.get("asyncio")
        try:
            loop = asyncio and asyncio.get_running_loop()
        except RuntimeError:
            loop = None

        def call() -> None:
            if fn not in self._removed:
                fn(self)

        super().add_done_callback(
            lambda _: loop.call_soon_threadsafe(call) if loop and not loop.is_closed() else call()
        )

    def remove_done_callback(self, fn: Callable[[Any], object]) -> None:
        self._removed += (fn,)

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
    """Runs reads and writes in the order of their calls.

    So any earlier write that a call waits for already has a thread, and the waiting cannot deadlock.
    """

    def __init__(self) -> None:
        # Two pools, since a read's callback may wait for room that only writes can make.
        self._readers, self._writers = (
            concurrent.futures.ThreadPoolExecutor(_THREADS, thread_name_prefix=name) for name in (_READER, _WRITER)
        )
        self._room = threading.Condition()
        self._writes: dict[threading.Event, tuple[int, dict[str, Box]]] = {}

    def read(self, view: View, work: Callable[[], T]) -> Future[T]:
        with self._room:
            return self._start(_places(view), work, None)

    def write(self, view: View, size: int, prepare: Callable[[], Callable[[], None]]) -> Future[None]:
        """Wait until `size` more bytes may be in flight, and then queue a write.

        `prepare` copies the data, and returns the function that writes the copy.
        """

        def has_room() -> bool:
            held = sum(size for size, _ in self._writes.values())
            return not self._writes or (len(self._writes) < MOST_WRITES and held + size <= MOST_BYTES)

        places, ended = _places(view), threading.Event()
        with self._room:
            # A writer's thread gets here only in the callback of a write that has ended. It must not wait for room.
            if not threading.current_thread().name.startswith(_WRITER):
                self._room.wait_for(has_room)
            future = self._start(places, prepare(), ended)
            self._writes[ended] = size, places
        return future

    def wait_for(self, view: View) -> None:
        """Wait until the writes in flight that overlap `view` have ended."""
        with self._room:
            earlier = self._overlapping(_places(view))
        for event in earlier:
            event.wait()

    def _overlapping(self, places: dict[str, Box]) -> list[threading.Event]:
        return [
            event
            for event, (_, theirs) in self._writes.items()
            if any(name in theirs and box.overlaps(theirs[name]) for name, box in places.items())
        ]

    def _start(self, places: dict[str, Box], work: Callable[[], T], ended: threading.Event | None) -> Future[T]:
        earlier = self._overlapping(places)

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
        (self._writers if ended else self._readers).submit(wait_and_run)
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
on_fork(after_in_child=_reset)  # A forked child inherits the pools, but none of their threads.
