"""The lock that local writers hold while they compare and replace a file.

It is TensorStore's protocol, so the two libraries exclude each other: lock `<key>.__lock`, and check that the
path still names the locked file. Readers take no lock, and the kernel frees it when its holder dies.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress

from arrayflow import system
from arrayflow.stores import disk, mounts

SUFFIX = ".__lock"


class KeyLock:
    """Holds the lock of `path`. The lock file stays empty: old TensorStore would publish what it found there."""

    __slots__ = ("_fd", "_path")

    def __init__(self, path: str) -> None:
        self._path = path + SUFFIX

    def __enter__(self) -> None:
        while True:
            self._fd = system.open_file(self._path, os.O_WRONLY | os.O_CREAT)
            try:
                system.set_lock(self._fd, held=True)
                mounts.revalidate(self._path)
                if os.path.samestat(os.fstat(self._fd), os.stat(self._path)):
                    return
            except BaseException as error:
                if not _is_removed(error):  # The previous holder removes the lock file that we waited on.
                    os.close(self._fd)
                    raise
            _release(self._fd)

    def __exit__(self, *_: object) -> None:
        try:
            os.unlink(self._path)
        finally:
            _release(self._fd)


def _release(fd: int) -> None:
    try:
        # Closing is not enough: a child that was forked meanwhile shares the descriptor.
        system.set_lock(fd, held=False)
    except OSError as error:
        if not _is_removed(error):
            raise
    finally:
        os.close(fd)


def _is_removed(error: BaseException) -> bool:
    """NFS reports a stale handle for an open file that another machine has removed."""
    return isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.ESTALE)


@contextmanager
def held(beside: str) -> Iterator[str]:
    """Yield the path of a new, empty and locked file. Hard-linking it as a key's lock file takes that key's lock.

    Making and removing a lock file costs about as much as writing a small chunk, so this one file serves many keys in
    turn. It must never be the lock file of two keys at once: after a kill, TensorStore would write both objects into
    it.
    """
    fd = os.open(path := disk.temporary(beside), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        system.set_lock(fd, held=True)
        yield path
    finally:
        try:
            _release(fd)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(path)


def each_locked(paths: list[str]) -> Generator[str, None, None]:
    """Yield each path in turn, holding its lock until the next one is asked for."""
    done = 0
    if len(paths) > 1:
        with held(paths[0]) as temporary:
            for path in paths:
                try:
                    os.link(temporary, path + SUFFIX)
                except OSError:
                    break  # Someone has that lock, or there are no hard links here. Release our file before waiting.
                try:
                    yield path
                finally:
                    os.unlink(path + SUFFIX)
                done += 1
    for path in paths[done:]:
        with KeyLock(path):
            yield path
