"""Compiled loops over many chunks, which give up the GIL once and not at each system call.

They only save time. Each does the usual case and leaves the rest, errors included, to its caller's Python. Loading
Numba takes over a second and over 100 MiB, so a process does that only once it has enough chunks to gain by it,
and never within a budget that has no room for it.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, NamedTuple

from arrayflow.errors import ConfigError

if TYPE_CHECKING:
    from arrayflow.compiled.files import Files
    from arrayflow.compiled.memory import Memory

SETTING = "ARRAYFLOW_COMPILED"
_WORTH_NUMBA, _WORTH_LOOPS = 8192, 512  # chunks
_NUMBA_BYTES = 160 * 2**20


class Loops(NamedTuple):
    files: Files | None = None
    memory: Memory | None = None


loops = Loops()
_chunks: int | None = 0  # None once the choice is made


def expect(chunks: int, spare: int = 0) -> None:
    """Announce work on so many more chunks, by a caller that has so much memory to spare."""
    global loops, _chunks
    if (before := _chunks) is None:
        return
    wanted = os.environ.get(SETTING, "")
    if wanted not in ("", "0", "1"):
        raise ConfigError(f"{SETTING}={wanted} is not known; set it to 1 for always or 0 for never, or unset it")
    total = before + chunks
    if wanted or (total >= _WORTH_LOOPS if "numba" in sys.modules else total >= _WORTH_NUMBA and spare >= _NUMBA_BYTES):
        loops, _chunks = Loops() if wanted == "0" else load(), None
    else:
        _chunks = total


def load() -> Loops:
    """The loops that this system has the functions for."""
    from arrayflow.compiled.foreign import UnavailableError

    found = Loops()
    try:
        from arrayflow.compiled.memory import Memory

        found = Loops(memory=Memory())
    except UnavailableError:
        pass
    try:
        from arrayflow.compiled.files import Files

        return found._replace(files=Files())
    except UnavailableError:
        return found
