"""The lock that local writers hold while they compare and replace a file.

It is TensorStore's protocol, so the two libraries exclude each other: lock `<key>.__lock`, and check that the
path still names the locked file. Readers take no lock, and the kernel frees it when its holder dies.
"""

from __future__ import annotations

import fcntl
import os
import struct
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress

from arrayflow.stores import disk

SUFFIX = ".__lock"

# On Linux TensorStore takes open-file-description locks, which flock does not see.
_OFD_WAIT: int | None = getattr(fcntl, "F_OFD_SETLKW", None)
_TAKE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_FREE = struct.pack("hhqqi4x", fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0)


class KeyLock:
    """Holds the lock of `path`. The lock file stays empty: old TensorStore would publish what it found there."""

    __slots__ = ("_fd", "_path")

    def __init__(self, path: str) -> None:
        self._path = path + SUFFIX

    def __enter__(self) -> None:
        while True:
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                _set(self._fd, held=True)
                if os.path.samestat(os.fstat(self._fd), os.stat(self._path)):
                    return
            except FileNotFoundError:
                pass  # The holder before us removed the file that we waited on.
            except BaseException:
                os.close(self._fd)
                raise
            self._release()

    def __exit__(self, *_: object) -> None:
        try:
            os.unlink(self._path)
        finally:
            self._release()

    def _release(self) -> None:
        try:
            # Closing is not enough: a child that was forked meanwhile shares the descriptor.
            _set(self._fd, held=False)
        finally:
            os.close(self._fd)


def _set(fd: int, held: bool) -> None:
    if _OFD_WAIT is None:
        fcntl.flock(fd, fcntl.LOCK_EX if held else fcntl.LOCK_UN)
    else:
        fcntl.fcntl(fd, _OFD_WAIT, _TAKE if held else _FREE)


@contextmanager
def held(beside: str) -> Iterator[str]:
    """A new, empty and locked file. Whoever links it as a lock file holds that lock.

    Making and removing a lock file costs about as much as writing a small chunk, so this serves for many in turn. It
    must never be the lock file of two at once, since after a kill TensorStore would write both objects into it.
    """
    fd = os.open(path := disk.temporary(beside), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        _set(fd, held=True)
        yield path
    finally:
        try:
            _set(fd, held=False)
        finally:
            os.close(fd)
            with suppress(FileNotFoundError):
                os.unlink(path)


def each_locked(paths: list[str]) -> Generator[str, None, None]:
    """Give each path while its lock is held."""
    done = 0
    if len(paths) > 1:
        with held(paths[0]) as temporary:
            for path in paths:
                try:
                    os.link(temporary, path + SUFFIX)
                except OSError:
                    break  # Someone has that lock, or there are no hard links here. Nobody waits while holding ours.
                try:
                    yield path
                finally:
                    os.unlink(path + SUFFIX)
                done += 1
    for path in paths[done:]:
        with KeyLock(path):
            yield path
