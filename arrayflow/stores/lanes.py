"""Many requests at once, on one shared pool of threads."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_pool: ThreadPoolExecutor


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(256, thread_name_prefix="arrayflow-io")


_new_pool()
os.register_at_fork(after_in_child=_new_pool)  # A child has the pool, but none of its threads.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_each(work: Callable[[T], object], items: Iterable[T], lanes: int) -> None:
    """Call `work` on every item, `lanes` at a time, and stop at the first error.

    The caller is one of the lanes, so nested calls cannot wait on each other for a thread.
    """
    pending = iter(items)
    if lanes <= 1:
        for item in pending:
            work(item)
        return
    lock, stop = threading.Lock(), threading.Event()

    def lane() -> None:
        try:
            while not stop.is_set():
                with lock:
                    try:
                        item = next(pending)
                    except StopIteration:
                        return
                work(item)
        finally:
            stop.set()

    helpers: list[Future[None]] = []
    try:
        with suppress(RuntimeError):  # The pool takes no work while the interpreter exits.
            helpers.extend(_pool.submit(lane) for _ in range(lanes - 1))
        lane()
    finally:
        stop.set()
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in errors:
        if error is not None:
            raise error
