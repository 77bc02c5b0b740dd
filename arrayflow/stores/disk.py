"""The small steps that the local store takes on one file."""

from __future__ import annotations

import errno
import functools
import os
import secrets
import time
from typing import Any

from arrayflow.errors import ConflictError, StoreError, TransientError
from arrayflow.stores.base import ABSENT, Version

TEMPORARY = ".__tmp"
NOT_THERE = (FileNotFoundError, NotADirectoryError)
_PASSING = {errno.EAGAIN, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOLCK, errno.ESTALE, errno.ETIMEDOUT}


def version_of(facts: tuple[int, int, int] | tuple[()]) -> Version:
    """From a file's inode, modification time and size, or from nothing for no file."""
    return "%x-%x-%x" % facts if facts else ABSENT  # noqa: UP031


def file_version(status: os.stat_result | None) -> Version:
    return version_of((status.st_ino, status.st_mtime_ns, status.st_size) if status else ())


def temporary(path: str) -> str:
    return f"{path}.{secrets.token_hex(6)}{TEMPORARY}"


def close(fd: int | None) -> None:
    if fd is not None:
        os.close(fd)


def stamp(fd: int, after: int) -> Version:
    """Give a new file a later time than the one it replaces: inodes are reused, and clocks can be coarse."""
    for tick in (1, 10**3, 10**7, 2 * 10**9):
        moment = max(time.time_ns(), after + tick)
        os.utime(fd, ns=(moment, moment))
        status = os.fstat(fd)
        if status.st_mtime_ns > after:
            return file_version(status)
    raise OSError(errno.ENOTSUP, "the file system does not keep modification times")


def look(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except NOT_THERE:
        return None
    except OSError as error:
        raise failure("read", path, error) from error


def checked(path: str, expect: Version) -> os.stat_result | None:
    status = look(path)
    if file_version(status) != expect:
        raise ConflictError(f"{path} was changed by another writer")
    return status


def read(fd: int, start: int, stop: int) -> bytes:
    parts = []
    while start < stop and (part := os.pread(fd, stop - start, start)):
        parts.append(part)
        start += len(part)
    return b"".join(parts)


def sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def start_sync(fd: int) -> None:
    """Have the disk begin on a file. Only Linux can, and the sync that follows is what counts."""
    if start := _sync_file_range():
        start(fd, 0, 0, 2)  # SYNC_FILE_RANGE_WRITE


@functools.cache
def _sync_file_range() -> Any:
    import ctypes

    function = getattr(ctypes.CDLL(None), "sync_file_range", None)
    if function:
        function.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
    return function


def sync_folder(folder: str) -> None:
    try:
        sync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems sync no folders.
            raise


def failure(action: str, path: str, error: OSError) -> StoreError:
    kind = TransientError if error.errno in _PASSING else StoreError
    advice = "; free some space and run it again" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return kind(f"cannot {action} {path}: {error.strerror or error}{advice}")
