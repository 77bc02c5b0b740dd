"""Everything that depends on the operating system. docs/platforms.md says what works on each."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import re
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

if sys.platform != "win32":
    import fcntl

_LINUX, _MACOS, _WINDOWS = (sys.platform == name for name in ("linux", "darwin", "win32"))

WRITES_FILES = not _WINDOWS
"""Whether a local store can be written. Windows cannot rename a file over one that is open, as each commit does."""

UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)
"""The errors with which a file system refuses a kind of call."""

_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_LONGEST_READ = 2**31 - 4096  # Linux reads no more at once, and macOS refuses 2 GiB.
_NO_ATTRIBUTES = (errno.ENOTSUP, errno.ENOSYS, errno.EPERM)


# Processes


def on_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where processes can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def cores() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def clock() -> float:
    """Seconds on a clock that tells which of two events came first. Windows' `monotonic` ticks only every 16 ms."""
    return time.perf_counter() if _WINDOWS else time.monotonic()


# Paths


def cache_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "arrayflow")


def temporary_folder() -> str:
    return os.environ.get("TMPDIR") or (_WINDOWS and os.environ.get("TEMP")) or "/tmp"


def with_slashes(path: str) -> str:
    """The path with "/" between its parts, which Windows accepts too."""
    return path.replace(os.sep, "/")


def real_path(path: str) -> str:
    """The one name of a file or folder: absolute, through no link, and with "/" between its parts."""
    path = with_slashes(os.path.realpath(path))
    return _in_stored_case(path) if _MACOS else path


def _in_stored_case(path: str) -> str:
    """macOS takes "Scan" and "scan" for one folder, and its `realpath` keeps whichever was typed."""
    with suppress(OSError):
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return os.fsdecode(fcntl.fcntl(fd, getattr(fcntl, "F_GETPATH", 50), bytes(1024)).partition(b"\0")[0])
        finally:
            os.close(fd)
    folder, name = os.path.split(path)
    return os.path.join(_in_stored_case(folder), name) if name else path


def has_drive(path: str) -> bool:
    return _WINDOWS and bool(re.match("[A-Za-z]:", path))


def path_in_url(rest: str) -> str:
    """The path that follows `file://`. On Windows, a drive may follow a slash, and a host names a network share."""
    if has_drive(drive_first := rest.removeprefix("/")):
        return drive_first
    return f"//{rest}" if _WINDOWS and not rest.startswith(("/", ".", "~")) else rest


def mount_table() -> list[tuple[str, str, str]]:
    """The folder, type and options of each mounted file system. A later one hides an earlier one at its folder."""
    if not _WINDOWS:
        import psutil

        with suppress(OSError):  # Some sandboxes have no table.
            return [(each.mountpoint, each.fstype, each.opts) for each in psutil.disk_partitions(all=True)]
    return []


# Reading


def is_absent(error: OSError) -> bool:
    """Whether the error says that nothing is at its path. Windows calls a name with a wildcard invalid instead."""
    if _WINDOWS and error.errno == errno.EINVAL:
        return bool(re.search(r'[*?<>|"]', str(error.filename).removeprefix("//?/")))
    return isinstance(error, FileNotFoundError | NotADirectoryError)


def open_file(path: str, flags: int) -> int:
    # On macOS, `open` can fail with ENOENT or EPERM while another process removes or replaces the file.
    for _ in range(9) if _MACOS else ():
        with suppress(FileNotFoundError, PermissionError):
            return os.open(path, flags, 0o666)
    return os.open(path, flags, 0o666)


def open_to_read(path: str) -> int | None:
    """A descriptor that gives the bytes unchanged, or None for a folder on Windows, which opens no folders."""
    try:
        return open_file(path, _READING)
    except PermissionError:
        if _WINDOWS and os.path.isdir(path):
            return None
        raise


def read_at(fd: int, offset: int, length: int) -> bytes:
    """At most `length` bytes. Threads must not share the descriptor, since on Windows this moves its position."""
    if _WINDOWS:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.read(fd, min(length, _LONGEST_READ))
    return os.pread(fd, min(length, _LONGEST_READ), offset)


def refresh_attributes(path: str) -> None:
    """Open and close a file or folder, which makes an NFS client ask its server for the present attributes."""
    os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))


def get_attribute(fd: int, name: str) -> bytes | None:
    """An extended attribute, or None if it is not set. Python has these on Linux only."""
    try:
        return os.getxattr(fd, name) if hasattr(os, "getxattr") else None
    except OSError as error:
        if error.errno not in (errno.ENODATA, *_NO_ATTRIBUTES):
            raise
        return None


# Writing, which needs WRITES_FILES


def set_attribute(fd: int, name: str, value: bytes) -> bool:
    """Set an extended attribute, and say whether the file system took it."""
    try:
        if hasattr(os, "setxattr"):
            os.setxattr(fd, name, value)
            return True
    except OSError as error:
        if error.errno not in _NO_ATTRIBUTES:
            raise
    return False


def set_lock(fd: int, held: bool) -> None:
    """Wait for an exclusive lock on an open file, or free it. The lock is of the kind that TensorStore's excludes."""
    if _LINUX:
        # This is an open-file-description lock, which `flock` does not see on Linux. The structure is Linux's own.
        request = struct.pack("hhqqi4x", fcntl.F_WRLCK if held else fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0)
        fcntl.fcntl(fd, getattr(fcntl, "F_OFD_SETLKW", 38), request)
    else:
        fcntl.flock(fd, fcntl.LOCK_EX if held else fcntl.LOCK_UN)  # On macOS, all kinds of lock see each other.


def sync(fd: int) -> None:
    """Wait until a file or folder is on the disk. On macOS, `fsync` leaves it in the drive's own cache."""
    if _MACOS:
        try:
            fcntl.fcntl(fd, getattr(fcntl, "F_FULLFSYNC", 51))
            return
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
    os.fsync(fd)


def start_sync(fd: int) -> None:
    """Have the disk begin to write a file, where the system can. Only a later `sync` makes it durable."""
    if start := _linux_call("sync_file_range"):
        start(fd, ctypes.c_int64(0), ctypes.c_int64(0), 2)  # SYNC_FILE_RANGE_WRITE


def write_directly(fd: int, pages: memoryview) -> int:
    """Write past the system's cache, and say how many bytes. That is none where the system or the address forbids."""
    if not hasattr(os, "O_DIRECT"):
        return 0
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT)
        return os.write(fd, pages)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return os.lseek(fd, 0, os.SEEK_CUR)
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)


def can_rename_if_absent() -> bool:
    return _linux_call("renameat2") is not None


def rename_if_absent(old: str, new: str) -> bool:
    """Rename unless something is at `new`, and say whether it was done. Some file systems cannot do this at all."""
    here, no_replace = -100, 1
    return bool(_linux_call("renameat2")(here, os.fsencode(old), here, os.fsencode(new), no_replace) == 0)


@functools.cache
def _linux_call(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None) if _LINUX else None
