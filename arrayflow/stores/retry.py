"""The one retry policy: bounded, jittered, exponential backoff."""

from __future__ import annotations

import math
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from arrayflow.errors import ConfigError

SETTING = "ARRAYFLOW_RETRY_SECONDS"

# Users seed the global generator, and forked processes copy its state, so with it their retries would stay in step.
_jitter = random.SystemRandom()
_watchers: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("watchers", default=())


@dataclass(frozen=True, slots=True)
class Backoff:
    first: float = 0.002
    longest: float = 2.0
    deadline: float | None = None  # by default the environment's, or a minute
    least: int = 8  # tries that are made however long each one takes

    @property
    def seconds(self) -> float:
        if self.deadline is not None:
            return self.deadline
        text = os.environ.get(SETTING) or "60"
        try:
            if 0 <= float(text) < math.inf:
                return float(text)
        except ValueError:
            pass
        raise ConfigError(f"{SETTING}={text} is not a number of seconds; set it to one such as 300, or unset it")

    def attempts(self) -> Iterator[int]:
        """Count tries from 0, with a random wait before each retry, until the deadline has passed."""
        start = time.monotonic()
        yield 0
        attempt, end = 1, start + self.seconds
        while attempt < self.least or time.monotonic() < end:
            self.wait(attempt)
            yield attempt
            attempt += 1

    def wait(self, attempt: int) -> None:
        time.sleep(_jitter.uniform(0, min(self.longest, self.first * 2 ** min(attempt, 30))))


POLICY = Backoff()


def attempts() -> Iterator[int]:
    return POLICY.attempts()


def wait(failures: int) -> None:
    """Sleep before a whole task is tried again. The backoff continues from where a request's first tries left it."""
    POLICY.wait(POLICY.least + failures - 1)


@contextmanager
def watched(watcher: Callable[[], None]) -> Iterator[None]:
    """Call `watcher` before each failed request in this block is sent again. It may count the retry, or raise."""
    before = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(before)


def announce() -> None:
    for watcher in _watchers.get():
        watcher()
