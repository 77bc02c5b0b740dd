"""Loops over files, for Linux. They keep to the same protocol as the local store's Python."""

from __future__ import annotations

import ctypes
import errno
import os
import stat
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.buffers import borrow
from arrayflow.compiled.compiling import inline, kernel
from arrayflow.compiled.foreign import INT, INT_POINTER, WORD, Addresses, UnavailableError, function, locate

if sys.platform != "linux":
    raise UnavailableError(sys.platform)

_libc = ctypes.CDLL(None)
_open = function(_libc, "open", INT, WORD, INT, INT)
_close = function(_libc, "close", INT, INT)
_read = function(_libc, "read", WORD, INT, WORD, WORD)
_write = function(_libc, "write", WORD, INT, WORD, WORD)
_statx = function(_libc, "statx", INT, INT, WORD, INT, INT, WORD)  # Unlike stat's, its layout is the same everywhere.
_now = function(_libc, "clock_gettime", INT, INT, WORD)
_set_times = function(_libc, "futimens", INT, INT, WORD)
_start_sync = function(_libc, "sync_file_range", INT, INT, WORD, WORD, INT)
_link = function(_libc, "link", INT, WORD, WORD)
_rename = function(_libc, "rename", INT, WORD, WORD)
_unlink = function(_libc, "unlink", INT, WORD)
_errno = function(_libc, "__errno_location", INT_POINTER)

_HERE, _NO_FOLLOW, _EMPTY_PATH = -100, 0x100, 0x1000
_FIELDS = 0x341  # the type, modification time, inode and size
_READING, _CREATING = os.O_RDONLY | os.O_CLOEXEC, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC
_ENOENT, _REGULAR = errno.ENOENT, stat.S_IFREG
_STATX = np.dtype(
    {
        "names": ["mask", "mode", "inode", "size", "seconds", "nanoseconds"],
        "formats": ["u4", "u2", "u8", "i8", "i8", "u4"],
        "offsets": [0, 28, 32, 40, 112, 120],
        "itemsize": 256,
    }
)
_LEFT, _ABSENT, _DONE = range(3)

Paths = NDArray[np.uint8]  # a row for each, ending in NUL
States = NDArray[np.int8]

Status = tuple[int, int, int] | tuple[()] | None
"""A file's inode, modification time in nanoseconds and size; () if there is none; None if it is left to the caller."""


class Files:
    def look(self, paths: Sequence[str]) -> list[Status]:
        found = np.zeros(len(paths), _STATX)
        return _statuses(_look(_packed(paths), found), found)

    def read(self, paths: Sequence[str], most: int) -> list[tuple[Status, memoryview]]:
        """Whole files, as far as they fit in `most` bytes together."""
        found, room = np.zeros(len(paths), _STATX), borrow((most,))
        states, ends = _read_each(_packed(paths), found, room)
        whole, ends = room.data, ends.tolist()
        spans = zip(_statuses(states, found), [0, *ends], ends, strict=False)
        return [(status, whole[start:end]) for status, start, end in spans]

    def fill(self, paths: Sequence[str], contents: Sequence[Any], syncs: bool) -> list[Status]:
        """Write new files, stamped with the exact time. With `syncs`, the disk begins on each."""
        found = np.zeros(len(paths), _STATX)
        return _statuses(_fill(_packed(paths), locate(contents), syncs, found), found)

    def publish(self, files: Sequence[str], paths: Sequence[str], locks: Sequence[str], held: str) -> list[bool]:
        """Rename each file to its path if nothing is there, while the locked file `held` is linked as its lock."""
        found = np.zeros(1, _STATX)
        done: list[bool] = _publish(_packed(files), _packed(paths), _packed(locks), _packed([held]), found).tolist()
        return done


def _packed(paths: Sequence[str]) -> Paths:
    encoded = os.fsencode("\0".join(paths)).split(b"\0") if paths else []
    if len(encoded) != len(paths):
        raise ValueError("embedded null byte")
    width = max(map(len, encoded), default=0) + 1
    return np.array(encoded, f"S{width}").view(np.uint8).reshape(len(paths), width)


def _statuses(states: States, found: NDArray[Any]) -> list[Status]:
    return [
        (inode, seconds * 10**9 + nanoseconds, size) if state == _DONE else () if state == _ABSENT else None
        for state, (_, _, inode, size, seconds, nanoseconds) in zip(states.tolist(), found.tolist(), strict=True)
    ]


@inline
def _state(fd: int, path: int, flags: int, found: NDArray[Any], n: int) -> int:
    if _statx(fd, path, flags, _FIELDS, found[n:].ctypes.data) != 0:
        return _ABSENT if _errno()[0] == _ENOENT else _LEFT
    return _DONE if found[n]["mask"] & _FIELDS == _FIELDS and found[n]["mode"] & 0o170000 == _REGULAR else _LEFT


@inline
def _is_open_file(fd: int, paths: Paths, found: NDArray[Any], n: int) -> bool:
    return _state(fd, paths[n, -1:].ctypes.data, _EMPTY_PATH, found, n) == _DONE


@kernel
def _look(paths: Paths, found: NDArray[Any]) -> States:
    states = np.zeros(len(paths), np.int8)
    for n in range(len(paths)):
        states[n] = _state(_HERE, paths[n].ctypes.data, 0, found, n)
    return states


@kernel
def _read_each(paths: Paths, found: NDArray[Any], room: NDArray[np.uint8]) -> tuple[States, Any]:
    states, ends, end = np.zeros(len(paths), np.int8), np.zeros(len(paths), np.int64), 0
    for n in range(len(paths)):
        fd = _open(paths[n].ctypes.data, _READING, 0)
        if fd >= 0:
            size = found[n]["size"] if _is_open_file(fd, paths, found, n) else -1
            if 0 <= size <= len(room) - end and _read(fd, room.ctypes.data + end, size) == size:
                states[n], end = _DONE, end + size
            _close(fd)
        elif _errno()[0] == _ENOENT and _state(_HERE, paths[n].ctypes.data, _NO_FOLLOW, found, n) == _ABSENT:
            states[n] = _ABSENT  # It is no dangling link.
        ends[n] = end
    return states, ends


@kernel
def _fill(paths: Paths, contents: Addresses, syncs: bool, found: NDArray[Any]) -> States:
    states = np.zeros(len(paths), np.int8)
    for n in range(len(paths)):
        fd = _open(paths[n].ctypes.data, _CREATING, 0o666)
        if fd < 0:
            continue
        times = found[n:].ctypes.data  # Two timespecs fit where the status will go.
        done = _write(fd, contents[n, 0], contents[n, 1]) == contents[n, 1]
        done = done and _now(0, times) == 0 and _now(0, times + 16) == 0 and _set_times(fd, times) == 0
        done = done and _is_open_file(fd, paths, found, n) and found[n]["seconds"] > 0
        if done and syncs:
            _start_sync(fd, 0, 0, 2)  # SYNC_FILE_RANGE_WRITE
        if _close(fd) == 0 and done:
            states[n] = _DONE
        else:
            _unlink(paths[n].ctypes.data)
    return states


@kernel
def _publish(files: Paths, paths: Paths, locks: Paths, held: Paths, found: NDArray[Any]) -> NDArray[np.bool_]:
    done = np.zeros(len(paths), np.bool_)
    for n in range(len(paths)):
        if _link(held.ctypes.data, locks[n].ctypes.data) != 0:
            break
        if _state(_HERE, paths[n].ctypes.data, _NO_FOLLOW, found, 0) == _ABSENT:
            done[n] = _rename(files[n].ctypes.data, paths[n].ctypes.data) == 0
        if _unlink(locks[n].ctypes.data) != 0:
            break  # `held` must never be the lock of two files.
    return done
