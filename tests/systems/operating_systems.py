"""Models of macOS and Windows, for a fresh interpreter that has not imported arrayflow yet.

Only arrayflow's own modules get the modelled `os`, `sys`, `fcntl`, `ctypes` and `time`. Other libraries see Linux.
"""

import builtins
import ctypes
import errno
import fcntl
import itertools
import ntpath
import os
import re
import struct
import sys
import time
from types import ModuleType, SimpleNamespace

_LINUX_ONLY = ("getxattr", "setxattr", "O_DIRECT", "sched_getaffinity", "fdatasync", "posix_fadvise")
_POSIX_ONLY = ("fork", "register_at_fork", "pread", "pwrite", "O_NONBLOCK", "O_DIRECTORY", "O_CLOEXEC", "getuid")


def _changed(module, without=(), **names):
    copy = ModuleType(module.__name__)
    vars(copy).update({name: value for name, value in vars(module).items() if name not in without}, **names)
    return copy


def _install(**modules):
    """A module that is None does not exist."""
    assert "arrayflow" not in sys.modules
    real = builtins.__import__

    def importing(name, globals=None, locals=None, fromlist=(), level=0):
        if name not in modules or (globals or {}).get("__name__", "").partition(".")[0] != "arrayflow":
            return real(name, globals, locals, fromlist, level)
        if modules[name] is None:
            raise ModuleNotFoundError(f"No module named {name!r}")
        return modules[name]

    builtins.__import__ = importing


def _error(number, path=None):
    return OSError(number, os.strerror(number), path)


def _path_of(fd):
    return os.readlink(f"/proc/self/fd/{fd}")


def macos():
    """The result has the paths that got each kind of sync, and switches for faults."""
    mac = SimpleNamespace(full_syncs=[], syncs=[], full_sync_error=None, open_errors=iter(()))
    commands = {"F_GETPATH": 50, "F_FULLFSYNC": 51, "F_OFD_SETLKW": 91, "F_RDLCK": 1, "F_UNLCK": 2, "F_WRLCK": 3}

    def control(fd, command, argument=0):
        if command == commands["F_GETPATH"]:
            return os.fsencode(_path_of(fd)).ljust(len(argument), b"\0")
        if command == commands["F_FULLFSYNC"]:
            if mac.full_sync_error:
                raise _error(mac.full_sync_error)
            return mac.full_syncs.append(_path_of(fd))
        if command == commands["F_OFD_SETLKW"]:
            _start, _length, _pid, kind, _whence = struct.unpack_from("qqihh", argument)
            if kind not in (1, 2, 3):
                raise _error(errno.EINVAL)
            return fcntl.flock(fd, {1: fcntl.LOCK_SH, 2: fcntl.LOCK_UN, 3: fcntl.LOCK_EX}[kind])
        return fcntl.fcntl(fd, command, argument)

    def in_any_case(path):
        folder, name = os.path.split(path)
        if os.path.lexists(path) or not name or not os.path.isdir(folder := in_any_case(folder)):
            return path
        return os.path.join(folder, next((each for each in os.listdir(folder) if each.lower() == name.lower()), name))

    def open_file(path, *arguments):
        if path.endswith(".__lock") and (number := next(mac.open_errors, None)):
            raise _error(number, path)
        return os.open(in_any_case(path), *arguments)

    def pread(fd, length, offset):
        if length >= 2**31:
            raise _error(errno.EINVAL)
        return os.pread(fd, min(length, 2**24), offset)

    _install(
        sys=_changed(sys, platform="darwin"),
        os=_changed(os, _LINUX_ONLY, open=open_file, pread=pread, fsync=lambda fd: mac.syncs.append(_path_of(fd))),
        fcntl=_changed(fcntl, fcntl=control, **commands),
        ctypes=_changed(ctypes, CDLL=lambda name: ctypes.CDLL(name) if name else SimpleNamespace()),
    )
    return mac


def windows():
    """The working folder is C:\\work.

    On Linux, the drive C: is the folder of that name in the real working folder, so that other libraries can open a
    path such as C:/work/a.tif too. The share \\\\server\\share is the folder server/share beside it.
    """
    binary, texts, here = 0x8000, set(), "C:\\work"

    def absolute(path):
        path = ntpath.normpath(ntpath.join(here, os.fspath(path)))
        return path[0].upper() + path[1:]

    def on_linux(path):
        if re.search(r'[*?<>|"]', path := os.fspath(path)) or ":" in absolute(path)[2:]:
            raise _error(errno.EINVAL, path)  # ERROR_INVALID_NAME
        return absolute(path).replace("\\", "/").lstrip("/")

    def taking_paths(call):
        return lambda path, *arguments, **options: call(on_linux(path), *arguments, **options)

    def asking(call):
        return lambda path: not re.search(r'[*?<>|":]', absolute(path)[2:]) and call(on_linux(path))

    def open_file(path, flags, mode=0o777):
        if os.path.isdir(on_linux(path)):
            raise _error(errno.EACCES, path)
        fd = os.open(on_linux(path), flags & ~binary, mode)
        (texts.discard if flags & binary else texts.add)(fd)
        return fd

    def read(fd, length):
        data = os.read(fd, length)
        return data.partition(b"\x1a")[0].replace(b"\r\n", b"\n") if fd in texts else data

    def library(name):
        if name is None:
            raise TypeError("LoadLibrary() argument 1 must be str, not None")
        return SimpleNamespace()  # An extension module exports nothing but its entry point.

    questions = {name: asking(getattr(os.path, name)) for name in ("exists", "lexists", "isdir", "isfile", "islink")}
    calls = {name: taking_paths(getattr(os, name)) for name in ("stat", "listdir", "mkdir", "rmdir", "unlink", "walk")}
    ticks = itertools.count()
    _install(
        sys=_changed(sys, platform="win32"),
        os=_changed(
            os,
            (*_LINUX_ONLY, *_POSIX_ONLY),
            **calls,
            name="nt",
            sep="\\",
            altsep="/",
            O_BINARY=binary,
            environ={**os.environ, "XDG_CACHE_HOME": "C:\\cache"},
            path=_changed(ntpath, realpath=absolute, abspath=absolute, **questions),
            getcwd=lambda: here,
            open=open_file,
            read=read,
        ),
        # Its monotonic clock gives the same time to events that are close together. Here a tick is 1,000 readings.
        time=_changed(time, monotonic=lambda start=time.monotonic(): start + next(ticks) // 1000),  # noqa: B008
        ctypes=_changed(ctypes, CDLL=library),
        **dict.fromkeys(("fcntl", "resource", "pwd", "grp", "termios")),
    )
