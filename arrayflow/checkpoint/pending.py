"""Saves in the background, whose failures always reach someone."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401
import sys
import threading
from collections.abc import Callable

from arrayflow.system import on_fork

_last: dict[object, Pending] = {}


class Pending:
    """A save that is under way, from `checkpoint.save`. The process does not exit before the save has ended.

    Example:
        >>> pending = af.checkpoint.save("run", {"weights": np.ones(3)}, step=100)
        >>> pending.result()
        >>> pending.done()
        True
    """

    def __init__(self, what: str, work: Callable[[], None]) -> None:
        self._what, self._is_seen = what, False
        self._error: BaseException | None = None
        self._ended = threading.Event()
        threading.Thread(target=self._run, args=(work,), name="arrayflow-checkpoint", daemon=False).start()

    def done(self) -> bool:
        """Return whether the save has ended, in success or in failure, without waiting for it."""
        return self._ended.is_set()

    def result(self, timeout: float | None = None) -> None:
        """Wait until the step is published. If the save failed, raise its error.

        Args:
            timeout: The most seconds to wait; by default there is no limit.

        Raises:
            TimeoutError: The save has not ended within `timeout`. It goes on in the background.

        Example:
            >>> af.checkpoint.save("run", {"weights": np.ones(3)}, step=100).result(timeout=60)
            >>> af.checkpoint.steps("run")
            [100]
        """
        if not self._ended.wait(timeout):
            raise TimeoutError(f"{self._what} is still being saved")
        self._is_seen = True
        if self._error is not None:
            raise self._error

    def __repr__(self) -> str:
        return f"<Pending {self._what}: {'failed' if self._error else 'saved' if self.done() else 'saving'}>"

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            error.add_note(f"while saving {self._what} in the background")
            self._error = error
        finally:
            self._ended.set()


def start(key: object, what: str, prepare: Callable[[], None], work: Callable[[], None]) -> Pending:
    """One at a time for each key, so that a host never holds two snapshots."""
    if (last := _last.get(key)) and not last._is_seen:
        last.result()
    prepare()
    pending = _last[key] = Pending(what, work)
    return pending


def _finish_all() -> None:
    for pending in list(_last.values()):
        pending._ended.wait()
        if pending._error is not None and not pending._is_seen:
            print(f"arrayflow: saving {pending._what} failed: {pending._error}", file=sys.stderr)


# Not atexit: that comes after the thread pools have closed, which name lookups need, and multiprocessing skips it.
# These hooks run in reverse, so this one is before that of the pools, which are imported above.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
on_fork(after_in_child=_last.clear)  # A child has none of their threads.
