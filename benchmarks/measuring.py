"""Time and memory of work in a process of its own."""

from __future__ import annotations

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def resident(peak: bool = False) -> int:
    """The bytes that this process has in memory, or the most that it has had since `forget_peak`."""
    found = re.findall(rf"^{'VmHWM' if peak else 'VmRSS'}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.M)
    return int(found[0]) * 1024
