"""Time and memory of work in a process of its own."""

from __future__ import annotations

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def warm(size: int) -> None:
    """Use and free so much memory, or half of what is free.

    A virtual machine may hand idle pages to its host, and then the first use of each costs ten times as much. That
    would fall on whichever tool comes after a slow one.
    """
    np.ones(min(size, os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2), np.uint8)


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def resident(peak: bool = False) -> int:
    """The bytes that this process has in memory, or the most that it has had since `forget_peak`."""
    found = re.findall(rf"^{'VmHWM' if peak else 'VmRSS'}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.M)
    return int(found[0]) * 1024
