"""Many requests at once, on one shared pool of threads."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

from arrayflow.stores import retry
from arrayflow.system import cores as cores
from arrayflow.system import on_fork

T = TypeVar("T")
R = TypeVar("R")

_pool: ThreadPoolExecutor


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(256, thread_name_prefix="arrayflow-io")


_new_pool()
on_fork(after_in_child=_new_pool)  # A child has the pool, but none of its threads.


class _Abandoned(BaseException):
    """Another thread has failed, so this one need not retry. Its argument is the event that said so."""


def for_each(work: Callable[[T], object], items: Iterable[T], concurrency: int) -> None:
    """Call `work` on every item, `concurrency` at a time, and stop at the first error.

    The caller is one of the threads, so nested calls cannot wait on each other for a thread.
    """
    pending = iter(items)
    if concurrency <= 1:
        for item in pending:
            work(item)
        return
    lock, failed = threading.Lock(), threading.Event()

    def give_up() -> None:
        if failed.is_set():
            raise _Abandoned(failed)

    def work_through() -> None:
        try:
            with retry.watched(give_up):
                while not failed.is_set():
                    with lock:
                        try:
                            item = next(pending)
                        except StopIteration:
                            return
                    work(item)
        except BaseException as error:
            failed.set()
            if not (isinstance(error, _Abandoned) and error.args[0] is failed):
                raise

    helpers: list[Future[None]] = []
    try:
        with suppress(RuntimeError):  # The pool takes no work while the interpreter exits.
            helpers.extend(_pool.submit(contextvars.copy_context().run, work_through) for _ in range(concurrency - 1))
        work_through()
        wait([helper for helper in helpers if not helper.cancel()])
    finally:
        failed.set()
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in errors:
        if error is not None:
            raise error


def each_result(work: Callable[[T], R], items: Sequence[T], concurrency: int) -> Iterable[R]:
    """Like `for_each`, with the results in order. With one thread, each is worked out only when it is taken."""
    if concurrency <= 1:
        return map(work, items)
    results: dict[int, R] = {}
    for_each(lambda n: results.update({n: work(items[n])}), range(len(items)), concurrency)
    return map(results.pop, range(len(items)))
