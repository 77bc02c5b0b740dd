"""The one retry policy: bounded, jittered, exponential backoff."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass

# Not the global generator: users seed it, and forked rivals would wait in step.
_jitter = random.SystemRandom()


@dataclass(frozen=True, slots=True)
class Backoff:
    first: float = 0.002
    longest: float = 0.5
    deadline: float = 60.0
    least: int = 8  # tries that are made however long each one takes

    def attempts(self) -> Iterator[int]:
        """Count tries from 0, with a random wait before each retry, until the deadline has passed."""
        end = time.monotonic() + self.deadline
        attempt = 0
        while attempt < self.least or time.monotonic() < end:
            if attempt:
                time.sleep(_jitter.uniform(0, min(self.longest, self.first * 2 ** min(attempt, 30))))
            yield attempt
            attempt += 1


POLICY = Backoff()


def attempts() -> Iterator[int]:
    return POLICY.attempts()
