"""Runs the tasks of one phase on threads."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterable

from arrayflow.array.limits import Cancelled
from arrayflow.runtime.tally import MOST_FAILURES, Tally

_GRACE_SECONDS = 1.0


class Queue:
    """The indices that are left of a phase, and the tally of those that are done. Any thread may use it."""

    def __init__(self, indices: Iterable[int]) -> None:
        self.tally, self.stop, self.taken = Tally(), threading.Event(), 0
        self._indices, self._lock = iter(indices), threading.Lock()

    @property
    def is_over(self) -> bool:
        """Whether the phase has been stopped, or has had too many failures."""
        return self.stop.is_set() or len(self.tally.failures) >= MOST_FAILURES

    def take(self, count: int = 1) -> list[int]:
        with self._lock:
            found = [] if self.is_over else list(itertools.islice(self._indices, count))
            self.taken += len(found)
            return found

    def add(self, tally: Tally) -> None:
        with self._lock:
            self.tally.add(tally)


def work_through(
    queue: Queue, work: Callable[[int], None], count: int, watch: Callable[[], None] = lambda: None
) -> Tally:
    """Call `work` with its number on each of `count` threads, and `watch` now and then until they have ended."""
    ended, escaped = threading.Semaphore(0), list[BaseException]()

    def guarded(number: int) -> None:
        try:
            work(number)
        except Cancelled:
            pass
        except BaseException as error:
            escaped.append(error)
        finally:
            ended.release()

    # Daemons, because nothing can interrupt a user's function. Once `stop` is set, they commit no more.
    threads = [threading.Thread(target=guarded, args=[n], name=f"arrayflow-{n}", daemon=True) for n in range(count)]
    try:
        for thread in threads:
            thread.start()
        for _ in threads:
            # With a timeout, since a signal that another thread receives does not wake this one.
            while not ended.acquire(timeout=0.2):
                watch()
            if escaped:
                raise escaped[0]
    except BaseException:
        queue.stop.set()
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(deadline - time.monotonic(), 0))
        raise
    return queue.tally
