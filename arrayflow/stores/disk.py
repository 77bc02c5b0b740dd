"""The small steps that the local store takes on one file."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import functools
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

from arrayflow.buffers import PAGE
from arrayflow.errors import ConflictError, StoreError, TransientError
from arrayflow.stores import tags
from arrayflow.stores.base import ABSENT, Buffer, Version

TEMPORARY = ".__tmp"
NOT_THERE = (FileNotFoundError, NotADirectoryError)
_DIRECT_BYTES = 2**20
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


def fill(
    path: str,
    data: Buffer,
    tag: str | None = None,
    old: os.stat_result | None = None,
    sync: Callable[[int], None] | None = None,
    direct: bool = False,
) -> tuple[Version, bool]:
    """Write a new file, to replace `old`. The result is its version, and whether it carries the tag."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        rest = memoryview(data).cast("B")
        if direct and len(rest) >= _DIRECT_BYTES:
            rest = rest[_write_directly(fd, rest) :]
        while rest:
            rest = rest[os.write(fd, rest) :]
        attached = tag is not None and tags.attach(fd, tag)
        version = _stamp(fd, 0 if old is None else old.st_mtime_ns)
        if sync:
            sync(fd)
        return version, attached
    finally:
        os.close(fd)


def _write_directly(fd: int, data: memoryview) -> int:
    """Write whole pages past the system's cache, and say how many bytes. Not every file system or address allows it."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
        return os.write(fd, data[: len(data) - len(data) % PAGE])
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
        return os.lseek(fd, 0, os.SEEK_CUR)
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)


def _stamp(fd: int, after: int) -> Version:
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
    if start := _in_libc("sync_file_range"):
        start(fd, ctypes.c_int64(0), ctypes.c_int64(0), 2)  # SYNC_FILE_RANGE_WRITE


def can_rename_if_absent() -> bool:
    return _in_libc("renameat2") is not None


def rename_if_absent(old: str, new: str) -> bool:
    """Whether it was done. Some file systems cannot do it at all."""
    here, no_replace = -100, 1
    return bool(_in_libc("renameat2")(here, os.fsencode(old), here, os.fsencode(new), no_replace) == 0)


@functools.cache
def _in_libc(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None)


def folders_to_sync(path: str, root: str) -> list[str]:
    """Every folder above `path` up to `root`, because whoever made one may not have synced it yet."""
    folders = [os.path.dirname(path)]
    while len(folders[-1]) > len(root):
        folders.append(os.path.dirname(folders[-1]))
    return folders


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
