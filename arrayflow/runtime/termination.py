"""Ends a run in good order on SIGTERM, which is how SLURM, Kubernetes and systemd ask a job to stop."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from arrayflow.errors import Terminated

STATUS = 128 + signal.SIGTERM


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Meanwhile SIGTERM raises SystemExit, unless the program has a handler of its own. A second one kills at once."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    owner, received = os.getpid(), threading.Event()

    def stop(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() != owner:  # A child that the user's function forked has inherited this handler.
            signal.raise_signal(number)
        received.set()
        raise Terminated(STATUS)

    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is stop:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received.is_set():
            print("arrayflow: stopped by SIGTERM; finished work is kept, so run it again to resume", file=sys.stderr)
            raise SystemExit(STATUS) from None  # An engine may have turned the first one into an error of its own.
