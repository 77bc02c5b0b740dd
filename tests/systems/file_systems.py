"""Models of network file systems, which patch `os` and add a mount at `root` to the system's table.

`patch` is a `pytest.MonkeyPatch`. The models know nothing of arrayflow's code, so a release can run on them too.
"""

import builtins
import errno
import fcntl
import glob
import os
import shutil
import stat
import sys
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil

_real = SimpleNamespace(**vars(os), open_file=builtins.open)


def _refuse(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse


def forget_mounts():
    if mounts := sys.modules.get("arrayflow.stores.mounts"):
        mounts._read_at = float("-inf")
        mounts.warn_once.cache_clear()


def mount(patch, root, kind, options="rw"):
    os.makedirs(root, exist_ok=True)
    table = [*psutil.disk_partitions(all=True), SimpleNamespace(mountpoint=root, fstype=kind, opts=options)]
    patch.setattr(psutil, "disk_partitions", lambda all: table)
    for call in ("getxattr", "setxattr"):
        patch.setattr(os, call, _refuse(errno.ENOTSUP))
    forget_mounts()


def _change_inodes(patch, number):
    """This holds for files outside the mount too."""

    def changed(call):
        def status(*arguments, **options):
            fields, extra = call(*arguments, **options).__reduce__()[1]
            return os.stat_result((fields[0], number(fields[1]), *fields[2:]), extra)

        return status

    patch.setattr(shutil, "_use_fd_functions", False)  # It would compare these numbers with those of `scandir`.
    for name in ("stat", "lstat", "fstat"):
        patch.setattr(os, name, changed(getattr(_real, name)))


class Fuse:
    """As gcsfuse's "semantics" describes: inode numbers belong to one mount, and there are no hard links."""

    def __init__(self, patch, root, kind="fuse.gcsfuse"):
        self.mounts = 1
        mount(patch, root, kind)
        _change_inodes(patch, lambda inode: inode + self.mounts * 2**40)
        patch.setattr(os, "link", _refuse(errno.ENOTSUP))

    def remount(self):
        self.mounts += 1


class Cifs:
    """A share whose files belong to another user. The server stamps a file as it is closed, by a coarse clock."""

    TICK = 2 * 10**7

    def __init__(self, patch, root):
        self.now = time.time_ns
        mount(patch, root, "cifs", "rw,serverino,actimeo=0")
        _change_inodes(patch, lambda inode: 1)  # The worst that reuse can do.
        patch.setattr(os, "utime", _refuse(errno.EPERM))
        patch.setattr(os, "close", self._close)
        patch.setattr(os, "rename", self._rename)

    def _close(self, fd):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_WRONLY and stat.S_ISREG(_real.fstat(fd).st_mode):
            _real.utime(fd, ns=(self.now() // self.TICK * self.TICK,) * 2)
        _real.close(fd)

    def _rename(self, old, new):
        for link in glob.glob("/proc/self/fd/*"):
            with suppress(FileNotFoundError):
                if os.readlink(link) == new:
                    raise PermissionError(errno.EACCES, "the file to replace is open")
        _real.rename(old, new)


class Nfs:
    """Clients with the caches that nfs(5) describes, in a time too short for any entry to expire.

    A client remembers which file each name stands for, or that there is none, until it opens the name's folder. It
    remembers a file's attributes until it opens the file. Files that others have replaced stay readable.
    """

    def __init__(self, patch, root):
        self.root, self.client, self.thread = root, "a", threading.local()
        self._caches, self._lock = {}, threading.RLock()
        mount(patch, root, "nfs")
        calls = {"open": self._open, "stat": self._stat, "lstat": self._stat, "listdir": self._listdir}
        for name, call in calls.items():
            patch.setattr(os, name, self._inside(call, getattr(_real, name)))
        for name in ("mkdir", "unlink", "rename", "link"):
            patch.setattr(os, name, self._inside(self._changing(getattr(_real, name)), getattr(_real, name)))
        patch.setattr(os, "access", self._inside(lambda path, *_, **__: os.path.exists(path), _real.access))
        patch.setattr(builtins, "open", self._inside(self._open_file, _real.open_file))

    def close(self):
        for cache in self._caches.values():
            for entry in filter(None, cache.values()):
                _real.close(entry.fd)

    @property
    def _cache(self):
        return self._caches.setdefault(getattr(self.thread, "client", self.client), {})

    def _inside(self, modelled, real):
        def call(path, *arguments, **options):
            if not (isinstance(path, str) and f"{path}/".startswith(f"{self.root}/")):
                return real(path, *arguments, **options)
            with self._lock:
                return modelled(path.rstrip("/"), *arguments, **options)

        return call

    def _forget(self, path):
        for name in [name for name in self._cache if f"{name}/".startswith(f"{path}/")]:
            if entry := self._cache.pop(name):
                _real.close(entry.fd)

    def _forget_if_changed(self, path):
        entry, inode = self._cache[path], None
        with suppress(FileNotFoundError, NotADirectoryError):
            inode = _real.stat(path).st_ino
        if inode != (entry and entry.status.st_ino):
            self._forget(path)

    def _find(self, path):
        if path != self.root:
            self._find(os.path.dirname(path))
        if (entry := self._cache.get(path)) and stat.S_ISDIR(entry.status.st_mode):
            self._forget_if_changed(path)  # The kernel looks a name up again if its handle is stale.
        if path not in self._cache:
            self._cache[path] = None
            with suppress(FileNotFoundError, NotADirectoryError):
                fd = _real.open(path, os.O_PATH)
                self._cache[path] = SimpleNamespace(fd=fd, status=_real.fstat(fd))
        if not (entry := self._cache[path]):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
        return entry

    def _opened(self, path):
        entry = self._find(path)
        entry.status = _real.fstat(entry.fd)
        for name in [name for name in self._cache if os.path.dirname(name) == path]:
            self._forget_if_changed(name)
        return f"/proc/self/fd/{entry.fd}"

    def _stat(self, path, **_):
        return self._find(path).status

    def _listdir(self, path):
        return _real.listdir(self._opened(path))

    def _open_file(self, path, *arguments, **options):
        return _real.open_file(self._opened(path), *arguments, **options)

    def _open(self, path, flags, mode=0o777, **_):
        if not flags & os.O_CREAT or (self._cache.get(path) and not flags & os.O_EXCL):
            return _real.open(self._opened(path), flags & ~os.O_CREAT)
        self._find(os.path.dirname(path))
        self._forget(path)
        fd = _real.open(path, flags, mode)
        self._find(path)
        return fd

    def _changing(self, real):
        def change(*arguments, **options):
            paths = [each for each in arguments if isinstance(each, str)]
            for path in paths:
                if path != self.root:
                    self._find(os.path.dirname(path))
            real(*arguments, **options)
            for path in paths:
                self._forget(path)

        return change
