"""A store on a local or network file system.

A write fills a temporary file, syncs it, and renames it over the key while it holds the key's lock.
"""

from __future__ import annotations

import errno
import functools
import itertools
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from arrayflow.errors import ConflictError, StoreError, TransientError
from arrayflow.stores import locks, tags
from arrayflow.stores.base import ABSENT, NOTHING, Buffer, Entry, Store, Version

TEMPORARY = ".__tmp"
_NOT_THERE = (FileNotFoundError, NotADirectoryError)
_PASSING = {errno.EAGAIN, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOLCK, errno.ESTALE, errno.ETIMEDOUT}


class LocalStore(Store):
    def __init__(self, root: str, durable: bool = True) -> None:
        self.url = root
        self.durable = durable
        self.write_lanes = 4 if durable else 1  # Threads overlap the waits for syncs.
        self._unsynced: set[str] | None = None

    def get(self, key: str, span: slice | None = None) -> Entry:
        fd, entry = self._open(key, span or slice(None), tagged=False)
        _close(fd)
        return entry

    def head(self, key: str) -> Entry:
        fd, entry = self._open(key, slice(0), tagged=True)
        _close(fd)
        return entry

    @contextmanager
    def editing(self, key: str) -> Iterator[Entry]:
        # While the file is open, no other gets its inode. Without that, two writes by another library within one
        # tick of the clock could bring this version back.
        fd, entry = self._open(key, slice(None), tagged=True)
        try:
            yield entry
        finally:
            _close(fd)

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        found = dict.fromkeys(keys, ABSENT)
        for folder, group in itertools.groupby(found, lambda key: key.rpartition("/")[0]):
            # In a sparse or new array, one look at a folder answers for all of its keys.
            if len(row := list(group)) < 3 or _status(self.locate(folder)):
                for key in row:
                    found[key] = file_version(_status(self.locate(key)))
        return found

    def put(self, key: str, data: Buffer, *, expect: Version, tag: str | None = None) -> Version:
        path = self.locate(key)
        # A loser of a race finds out here, before it pays for a write and a sync.
        old = None if expect == ABSENT else _checked(path, expect)
        temporary = _temporary(path)
        version = ABSENT
        try:
            version, attached = self._fill(temporary, data, tag, old)
            with locks.KeyLock(path):
                _checked(path, expect)
                if tag is not None and not attached:
                    self._write_sidecar(path, tags.sidecar({expect: self.head(key).tag, version: tag}))
                os.rename(temporary, path)
            self._sync_folders(path)
        except BaseException as error:
            with suppress(OSError):
                os.unlink(temporary)
            if isinstance(error, FileNotFoundError) and version:
                raise ConflictError(f"the temporary file of {path} was removed during a write") from error
            if isinstance(error, OSError):
                raise _failure("write", path, error) from error
            raise
        return version

    def create(self, objects: Iterable[tuple[str, Buffer]]) -> dict[str, Version]:
        """All files are filled first, so that the disk is at work on them by the time they are synced."""
        suffix, path = _temporary(""), self.url
        filled: dict[str, tuple[str, Version]] = {}
        created = {}
        try:
            for key, data in objects:
                filled[path := self.locate(key)] = key, ABSENT
                filled[path] = key, self._fill(path + suffix, data, None, None, _start_sync)[0]
            paths = list(filled)
            for path in paths if self.durable else ():
                with suppress(FileNotFoundError):  # It was cleaned away, which the rename finds too.
                    _sync_path(path + suffix)
            with closing(locks.each_locked(paths, _temporary(path))) as locked:
                for path in locked if paths else ():
                    if not os.access(path, os.F_OK, follow_symlinks=False):
                        with suppress(FileNotFoundError):
                            os.rename(path + suffix, path)
                            key, created[key] = filled.pop(path)
            for path in {os.path.dirname(path): path for path in paths}.values():
                self._sync_folders(path)
        except OSError as error:
            raise _failure("write", path, error) from error
        finally:
            for unused in filled:
                with suppress(OSError):
                    os.unlink(unused + suffix)
        return created

    def delete(self, key: str, *, expect: Version) -> None:
        path = self.locate(key)
        if _checked(path, expect) is None:
            return
        try:
            with locks.KeyLock(path):
                _checked(path, expect)
                os.unlink(path)
                with suppress(FileNotFoundError):
                    os.unlink(path + tags.SUFFIX)
            self._sync_folders(path)
        except OSError as error:
            raise _failure("delete", path, error) from error

    def walk(self, folder: str = "") -> Iterator[tuple[str, Version]]:
        status = _status(self.locate(folder))
        if status is not None and stat.S_ISDIR(status.st_mode):
            for name in self.names(folder):
                yield from self.walk(f"{folder}/{name}" if folder else name)
        elif status is not None:
            yield folder, file_version(status)

    def names(self, folder: str = "") -> list[str]:
        try:
            names = os.listdir(self.locate(folder))
        except _NOT_THERE:
            return []
        except OSError as error:
            raise _failure("list", self.locate(folder), error) from error
        return sorted(name for name in names if not name.endswith((TEMPORARY, locks.SUFFIX, tags.SUFFIX)))

    def check_removable(self) -> None:
        for kept in (os.getcwd(), os.path.expanduser("~")):
            if self.holds(LocalStore(os.path.realpath(kept))):
                raise StoreError(f"refusing to remove {self.url}, which holds {kept}; use a folder of its own")

    def clear(self, folder: str = "") -> None:
        path = self.locate(folder)
        self.child(folder).check_removable()
        while os.path.lexists(path):
            try:
                if os.path.isdir(path) and not os.path.islink(path):
                    shutil.rmtree(path)
                else:
                    os.unlink(path)
            except OSError as error:
                # Another process may be clearing the same folder, or finishing a write in it.
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                    raise _failure("remove", path, error) from error

    def sweep(self) -> int:
        removed = 0
        for folder, _, names in os.walk(self.url):
            for path in (os.path.join(folder, name) for name in names):
                try:
                    if path.endswith(TEMPORARY):
                        os.unlink(path)  # A live writer takes that for a conflict, and writes again.
                        removed += 1
                    elif path.endswith(locks.SUFFIX):
                        with locks.KeyLock(path.removesuffix(locks.SUFFIX)):  # Only its holder may remove a lock.
                            removed += 1
                except FileNotFoundError:
                    pass
                except OSError as error:
                    raise _failure("remove", path, error) from error
        return removed

    def child(self, path: str, *, durable: bool | None = None) -> Store:
        return LocalStore(self.locate(path), self.durable if durable is None else durable)

    def parent(self) -> Store | None:
        folder = os.path.dirname(self.url)
        return None if folder == self.url else LocalStore(folder, self.durable)

    @contextmanager
    def batch(self) -> Iterator[Store]:
        batched = LocalStore(self.url, self.durable)
        batched._unsynced = set()
        yield batched
        try:
            for folder in batched._unsynced:
                _sync_folder(folder)
        except OSError as error:
            raise _failure("sync", self.url, error) from error

    def _open(self, key: str, span: slice, tagged: bool) -> tuple[int | None, Entry]:
        path, fd = self.locate(key), None
        try:
            fd = os.open(path, os.O_RDONLY)
            status = os.fstat(fd)
            if not key and stat.S_ISDIR(status.st_mode):
                return fd, NOTHING  # The store is a folder, so there is no object at its own path.
            version, (start, stop, _) = file_version(status), span.indices(status.st_size)
            data = _read(fd, start, stop)
            return fd, Entry(version, status.st_size, tags.read(fd, path, version) if tagged else None, data)
        except _NOT_THERE:
            _close(fd)
            # Data managers such as git-annex leave a dangling link for content that is not fetched.
            if os.path.islink(path):
                raise StoreError(f"cannot read {path}: it links to a file that is not there; restore that") from None
            return None, NOTHING
        except OSError as error:
            _close(fd)
            raise _failure("read", path, error) from error

    def _write_sidecar(self, path: str, content: bytes) -> None:
        temporary = _temporary(path)
        try:
            self._fill(temporary, content, None, None)
            os.rename(temporary, path + tags.SUFFIX)
        finally:
            with suppress(OSError):
                os.unlink(temporary)
        if self.durable:
            _sync_folder(os.path.dirname(path))

    def _fill(
        self,
        path: str,
        data: Buffer,
        tag: str | None,
        old: os.stat_result | None,
        sync: Callable[[int], None] | None = None,
    ) -> tuple[Version, bool]:
        """Write a new file. The result is its version, and whether it carries the tag."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            fd = os.open(path, flags, 0o666)
        except FileNotFoundError:
            self._make_folder(os.path.dirname(path))
            fd = os.open(path, flags, 0o666)
        try:
            rest = memoryview(data).cast("B")
            while rest:
                rest = rest[os.write(fd, rest) :]
            attached = tag is not None and tags.attach(fd, tag)
            version = _stamp(fd, 0 if old is None else old.st_mtime_ns)
            if self.durable:
                (sync or os.fsync)(fd)
            return version, attached
        finally:
            os.close(fd)

    def _make_folder(self, folder: str) -> None:
        parent = os.path.dirname(folder)
        if not os.path.exists(parent):
            self._make_folder(parent)
        with suppress(FileExistsError):
            os.mkdir(folder)
        if self.durable and not folder.startswith(self.url + "/"):
            _sync_folder(parent)

    def _sync_folders(self, path: str) -> None:
        # Every folder up to the root, because whoever made one may not have synced it yet.
        while self.durable:
            path = os.path.dirname(path)
            if self._unsynced is None:
                _sync_folder(path)
            else:
                self._unsynced.add(path)
            if len(path) <= len(self.url):
                return


def file_version(status: os.stat_result | None) -> Version:
    return ABSENT if status is None else f"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}"


def _temporary(path: str) -> str:
    return f"{path}.{secrets.token_hex(6)}{TEMPORARY}"


def _close(fd: int | None) -> None:
    if fd is not None:
        os.close(fd)


def _stamp(fd: int, after: int) -> Version:
    """Give a new file a later time than the one it replaces: inodes are reused, and clocks can be coarse."""
    for tick in (1, 10**3, 10**7, 2 * 10**9):
        moment = max(time.time_ns(), after + tick)
        os.utime(fd, ns=(moment, moment))
        status = os.fstat(fd)
        if status.st_mtime_ns > after:
            return file_version(status)
    raise OSError(errno.ENOTSUP, "the file system does not keep modification times")


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except _NOT_THERE:
        return None
    except OSError as error:
        raise _failure("read", path, error) from error


def _checked(path: str, expect: Version) -> os.stat_result | None:
    status = _status(path)
    if file_version(status) != expect:
        raise ConflictError(f"{path} was changed by another writer")
    return status


def _read(fd: int, start: int, stop: int) -> bytes:
    parts = []
    while start < stop and (part := os.pread(fd, stop - start, start)):
        parts.append(part)
        start += len(part)
    return b"".join(parts)


def _sync_path(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _start_sync(fd: int) -> None:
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


def _sync_folder(folder: str) -> None:
    try:
        _sync_path(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems sync no folders.
            raise


def _failure(action: str, path: str, error: OSError) -> StoreError:
    kind = TransientError if error.errno in _PASSING else StoreError
    advice = "; free some space and run it again" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return kind(f"cannot {action} {path}: {error.strerror or error}{advice}")
