"""A store on a local or network file system.

A write fills a temporary file, syncs it, and renames it over the key while it holds the key's lock.
"""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from arrayflow.errors import ConflictError, StoreError
from arrayflow.stores import locks
from arrayflow.stores.base import ABSENT, NOTHING, Buffer, Entry, Store, Version
from arrayflow.stores.tags import read_tag, write_tag

TEMPORARY = ".__tmp"
_NOT_THERE = (FileNotFoundError, NotADirectoryError)


class LocalStore(Store):
    def __init__(self, root: str, durable: bool = True) -> None:
        self.url = root
        self.durable = durable
        self.write_lanes = 8 if durable else 1  # Threads overlap the waits for syncs.
        self._unsynced: set[str] | None = None

    def get(self, key: str, span: slice | None = None) -> Entry:
        path = self.locate(key)
        try:
            fd = os.open(path, os.O_RDONLY)
        except _NOT_THERE:
            return self._nothing(path)
        except OSError as error:
            raise _failure("read", path, error) from error
        try:
            status = os.fstat(fd)
            start, stop, _ = (span or slice(None)).indices(status.st_size)
            return Entry(file_version(status), status.st_size, read_tag(fd), _read(fd, start, stop))
        except OSError as error:
            raise _failure("read", path, error) from error
        finally:
            os.close(fd)

    def head(self, key: str) -> Entry:
        return self.get(key, slice(0))

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return {key: file_version(_status(self.locate(key))) for key in keys}

    def put(self, key: str, data: Buffer, *, expect: Version, tag: str | None = None) -> Version:
        path = self.locate(key)
        # A loser of a race finds out here, before it pays for a write and a sync.
        old = None if expect == ABSENT else _checked(path, expect)
        temporary = f"{path}.{secrets.token_hex(6)}{TEMPORARY}"
        version = ABSENT
        try:
            version = self._fill(temporary, data, tag, old)
            with locks.KeyLock(path):
                _checked(path, expect)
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

    def delete(self, key: str, *, expect: Version) -> None:
        path = self.locate(key)
        if _checked(path, expect) is None:
            return
        try:
            with locks.KeyLock(path):
                _checked(path, expect)
                os.unlink(path)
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
        return sorted(name for name in names if not name.endswith((TEMPORARY, locks.SUFFIX)))

    def clear(self, folder: str = "") -> None:
        path = self.locate(folder)
        for kept in (os.getcwd(), os.path.expanduser("~")):
            if LocalStore(path).holds(LocalStore(os.path.realpath(kept))):
                raise StoreError(f"refusing to remove {path}, which holds {kept}; use a folder of its own")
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

    def _nothing(self, path: str) -> Entry:
        # Data managers such as git-annex leave a dangling link for content that is not fetched.
        if os.path.islink(path):
            raise StoreError(f"cannot read {path}: it is a link to a file that is not there; restore that file")
        return NOTHING

    def _fill(self, path: str, data: Buffer, tag: str | None, old: os.stat_result | None) -> Version:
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
            if tag is not None:
                write_tag(fd, tag, self.url)
            version = _stamp(fd, 0 if old is None else old.st_mtime_ns)
            if self.durable:
                os.fsync(fd)
            return version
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


def _sync_folder(folder: str) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems sync no folders.
            raise
    finally:
        os.close(fd)


def _failure(action: str, path: str, error: OSError) -> StoreError:
    return StoreError(f"cannot {action} {path}: {error.strerror or error}")
