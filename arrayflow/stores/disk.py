"""The small steps that the local store takes on one file."""

from __future__ import annotations

import errno
import os
import secrets
import time
from collections.abc import Callable

from arrayflow import system
from arrayflow.buffers import PAGE
from arrayflow.errors import ConflictError, StoreError, TransientError
from arrayflow.stores import mounts, tags
from arrayflow.stores.base import Buffer, Version
from arrayflow.stores.file_versions import file_version

TEMPORARY = ".__tmp"
NOT_THERE = (FileNotFoundError, NotADirectoryError)
_DIRECT_BYTES = 2**20
_COARSEST_TICK = 2 * 10**9  # nanoseconds
_PAUSES = (0.002, 0.02, 0.2, 1, 1, 2, 0)  # seconds, which add up to more than two such ticks
_NO_TIMES = "the file system does not keep modification times"
_PASSING = {errno.EAGAIN, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOLCK, errno.ESTALE, errno.ETIMEDOUT}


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
    """Write a new file that is to replace the file `old`. Returns its version, and whether the tag was attached.

    The file gets a later modification time than `old`. Otherwise the two could have one version, because inodes are
    reused and clocks can be coarse.
    """
    after = 0 if old is None else old.st_mtime_ns
    for pause in _PAUSES:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            _write(fd, memoryview(data).cast("B"), direct)
            attached = tag is not None and tags.attach(fd, tag)
            status = _stamp(fd, after)
            if sync:
                sync(fd)
        finally:
            os.close(fd)
        if status is None:  # The time is the server's, and may change until the file is closed.
            mounts.revalidate(path, attributes=True)
            status = os.stat(path)
        # If the old file's time is far ahead of the server's clock, the times differ anyway, so do not wait for it.
        if not after - _COARSEST_TICK <= status.st_mtime_ns <= after:
            return file_version(path, status), attached
        os.unlink(path)
        time.sleep(pause)
    raise OSError(errno.ENOTSUP, _NO_TIMES)


def _write(fd: int, rest: memoryview, direct: bool) -> None:
    if direct and len(rest) >= _DIRECT_BYTES:
        rest = rest[_write_directly(fd, rest) :]
    while rest:
        rest = rest[os.write(fd, rest) :]


def _write_directly(fd: int, data: memoryview) -> int:
    return system.write_directly(fd, data[: len(data) - len(data) % PAGE])


def _stamp(fd: int, after: int) -> os.stat_result | None:
    """Set a file's modification time to now, or at least later than `after`, and return its status.

    Returns None if only the file's owner may set its time, as on many CIFS mounts.
    """
    for tick in (1, 10**3, 10**7, _COARSEST_TICK):
        moment = max(time.time_ns(), after + tick)
        try:
            os.utime(fd, ns=(moment, moment))
        except PermissionError:
            return None
        status = os.fstat(fd)
        if status.st_mtime_ns > after:
            return status
    raise OSError(errno.ENOTSUP, _NO_TIMES)


def look(path: str) -> os.stat_result | None:
    """The present status of a file or folder, or None if there is none."""
    try:
        mounts.revalidate(path, attributes=True)
        return os.stat(path)
    except OSError as error:
        if system.is_absent(error):
            return None
        raise failure("read", path, error) from error


def checked(path: str, expect: Version) -> os.stat_result | None:
    status = look(path)
    if file_version(path, status) != expect:
        raise ConflictError(f"{path} was changed by another writer")
    return status


def read(fd: int, start: int, stop: int) -> bytes:
    parts = []
    while start < stop and (part := system.read_at(fd, start, stop - start)):
        parts.append(part)
        start += len(part)
    return b"".join(parts)


def sync(path: str) -> None:
    fd = system.open_file(path, os.O_RDONLY)
    try:
        system.sync(fd)
    finally:
        os.close(fd)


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
        if error.errno not in system.UNSUPPORTED:  # Some network file systems sync no folders.
            raise


def failure(action: str, path: str, error: OSError) -> StoreError:
    kind = TransientError if error.errno in _PASSING else StoreError
    advice = "; free some space and run it again" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return kind(f"cannot {action} {path}: {error.strerror or error}{advice}")
