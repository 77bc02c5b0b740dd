"""A store on a local or network file system.

A write fills a temporary file, syncs it, and renames it over the key while it holds the key's lock. In a draft, the
sync comes last. The compiled loops and the creation of many files together are only for local disks: see `mounts`.
"""

from __future__ import annotations

import errno
import itertools
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from arrayflow import compiled, system
from arrayflow.errors import ConflictError, StoreError, UnwritableError
from arrayflow.stores import disk, locks, mounts, tags
from arrayflow.stores.base import ABSENT, NOTHING, Buffer, Entry, Store, Version
from arrayflow.stores.bulk import Creation
from arrayflow.stores.draft import Draft
from arrayflow.stores.file_versions import file_version, version_of

# NFS and FUSE give such a name to a file that is removed while it is open.
_REMOVED = re.compile(r"\.(nfs\.?|fuse_hidden)[0-9a-f.]{8,}")
_STALE_RETRIES = 8


class LocalStore(Store):
    """`root` is spelled as by `system.real_path`, so it has "/" between its parts on Windows too."""

    is_shared = walks_all = True

    def __init__(self, root: str, durable: bool = True, draft: Draft | None = None) -> None:
        self.url = root
        self.durable, self._draft = durable, draft  # With a draft it is not durable, since the draft does the syncing.
        self.write_concurrency = 8 if durable or draft else 1  # Threads overlap the waits for the disk.
        self._unsynced: set[str] | None = None
        mounts.refresh()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        mounts.refresh()  # The process that unpickles this may have different mounts.

    def locate(self, key: str) -> str:
        return f"{self.url.removesuffix('/')}/{key}" if key else self.url  # The top folder, "/" or "C:/", ends in one.

    def check_writable(self) -> None:
        self._check_system()
        mounts.warn_once(mounts.of(self.url))

    def get(self, key: str, span: slice | None = None) -> Entry:
        fd, entry = self._open(key, span or slice(None), tagged=False)
        disk.close(fd)
        return entry

    def get_each(self, keys: Sequence[str], usual: int) -> Iterator[tuple[Version, Buffer]]:
        if not (files := compiled.loops.files) or len(keys) < 2 or not mounts.is_all_disk(self.url):
            return super().get_each(keys, usual)
        found = zip(keys, files.read(list(map(self.locate, keys)), len(keys) * usual), strict=True)
        return (self._whole(key) if facts is None else (version_of(facts), data) for key, (facts, data) in found)

    def head(self, key: str) -> Entry:
        fd, entry = self._open(key, slice(0), tagged=True)
        disk.close(fd)
        return entry

    @contextmanager
    def editing(self, key: str) -> Iterator[Entry]:
        # Keep the file open, so that no other file can reuse its inode. Otherwise two writes by another library within
        # one tick of the clock could produce this same version again.
        fd, entry = self._open(key, slice(None), tagged=True)
        if not mounts.of(self.locate(key)).replaces_open_files:
            disk.close(fd)
            fd = None
        try:
            yield entry
        finally:
            disk.close(fd)

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        found = dict.fromkeys(keys, ABSENT)
        files = compiled.loops.files if len(found) > 3 and mounts.is_all_disk(self.url) else None
        for folder, group in itertools.groupby(found, lambda key: key.rpartition("/")[0]):
            # In a sparse or new array, one look at a folder answers for all of its keys.
            if len(row := list(group)) < 3 or disk.look(self.locate(folder)):
                paths = list(map(self.locate, row))
                quick = files.look(paths) if files and len(row) > 3 else [None] * len(row)
                for key, path, facts in zip(row, paths, quick, strict=True):
                    found[key] = file_version(path, disk.look(path)) if facts is None else version_of(facts)
        return found

    def put(self, key: str, data: Buffer, *, expect: Version, tag: str | None = None) -> Version:
        self._check_system()
        path = self.locate(key)
        # A writer that has lost a race finds out here, before it pays for a write and a sync.
        old = None if expect == ABSENT else disk.checked(path, expect)
        temporary = disk.temporary(path)
        version = ABSENT
        try:
            version, attached = self._fill(temporary, data, tag, old)
            with locks.KeyLock(path):
                disk.checked(path, expect)
                if not attached and (tag is not None or tags.may_mislead(path)):
                    self._write_sidecar(path, tags.sidecar({expect: self.head(key).tag, version: tag}))
                os.rename(temporary, path)
            self.sync_folders(path)
        except BaseException as error:
            with suppress(OSError):
                os.unlink(temporary)
            if isinstance(error, FileNotFoundError) and version:
                raise ConflictError(f"the temporary file of {path} was removed during a write") from error
            if isinstance(error, OSError):
                raise disk.failure("write", path, error) from error
            raise
        if self._draft:
            self._draft.add_content(path, len(data))
        return version

    def create(self, objects: Iterable[tuple[str, Buffer]]) -> dict[str, Version]:
        self._check_system()
        if self._draft or not mounts.is_all_disk(self.url):
            return super().create(objects)
        return Creation(self).run(objects)

    def delete(self, key: str, *, expect: Version) -> None:
        self._check_system()
        path = self.locate(key)
        if disk.checked(path, expect) is None:
            return
        try:
            with locks.KeyLock(path):
                disk.checked(path, expect)
                os.unlink(path)
                with suppress(FileNotFoundError):
                    os.unlink(path + tags.SUFFIX)
            self.sync_folders(path)
        except OSError as error:
            raise disk.failure("delete", path, error) from error

    def walk(self, folder: str = "") -> Iterator[tuple[str, Version]]:
        status = disk.look(self.locate(folder))
        if status is not None and stat.S_ISDIR(status.st_mode):
            for name in self.names(folder):
                yield from self.walk(f"{folder}/{name}" if folder else name)
        elif status is not None:
            yield folder, file_version(self.locate(folder), status)

    def names(self, folder: str = "") -> list[str]:
        path = self.locate(folder)
        try:
            mounts.revalidate(path)
            names = os.listdir(path)
        except OSError as error:
            if system.is_absent(error):
                return []
            raise disk.failure("list", path, error) from error
        if mounts.of(path) != mounts.DISK:
            names = [name for name in names if not _REMOVED.fullmatch(name)]
        return sorted(name for name in names if not name.endswith((disk.TEMPORARY, locks.SUFFIX, tags.SUFFIX)))

    def check_removable(self) -> None:
        for kept in (os.getcwd(), os.path.expanduser("~")):
            if self.holds(LocalStore(system.real_path(kept))):
                raise StoreError(f"refusing to remove {self.url}, which holds {kept}; use a folder of its own")

    def clear(self, folder: str = "") -> None:
        self._check_system()
        path = self.locate(folder)
        self.child(folder).check_removable()
        while True:
            try:
                mounts.revalidate(path)
                if not os.path.lexists(path):
                    return
                if os.path.isdir(path) and not os.path.islink(path):
                    shutil.rmtree(path)
                else:
                    os.unlink(path)
            except OSError as error:
                # Another process may be clearing the same folder, or finishing a write in it.
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                    raise disk.failure("remove", path, error) from error

    def drop_folder(self, folder: str) -> None:
        self._check_system()
        with suppress(OSError):
            os.rmdir(self.locate(folder))

    def sweep(self) -> int:
        self._check_system()
        removed = 0
        for folder, folders, names in os.walk(self.url):
            staged = [name for name in folders if name.endswith(disk.TEMPORARY)]
            for path in (os.path.join(folder, name) for name in (*staged, *names)):
                try:
                    if path.endswith(disk.TEMPORARY) and os.path.isdir(path):
                        # Rename the folder first. Otherwise a live writer could publish it with some files missing.
                        os.rename(path, moved := disk.temporary(os.path.join(folder, "")))
                        shutil.rmtree(moved, ignore_errors=True)
                        removed += 1
                    elif path.endswith(disk.TEMPORARY):
                        os.unlink(path)  # A live writer treats this as a conflict, and writes again.
                        removed += 1
                    elif path.endswith(locks.SUFFIX):
                        with locks.KeyLock(path.removesuffix(locks.SUFFIX)):  # Only its holder may remove a lock.
                            removed += 1
                except FileNotFoundError:
                    pass
                except OSError as error:
                    raise disk.failure("remove", path, error) from error
        return removed

    def child(self, path: str, *, durable: bool | None = None) -> Store:
        if durable is None:
            return LocalStore(self.locate(path), self.durable, self._draft)
        return LocalStore(self.locate(path), durable)

    def parent(self) -> Store | None:
        folder = os.path.dirname(self.url)
        return None if folder == self.url else LocalStore(folder, self.durable or self._draft is not None)

    @contextmanager
    def batch(self) -> Iterator[Store]:
        batched = LocalStore(self.url, self.durable, self._draft)
        batched._unsynced = set()
        yield batched
        try:
            for folder in batched._unsynced:
                disk.sync_folder(folder)
        except OSError as error:
            raise disk.failure("sync", self.url, error) from error

    @contextmanager
    def draft(self) -> Iterator[Store]:
        if not self.durable:  # With no sync to wait for, ordinary writes through the page cache are quicker.
            yield self
            return
        yield LocalStore(self.url, False, draft := Draft(self.url))
        draft.sync(self.write_concurrency)

    def _check_system(self) -> None:
        if not system.WRITES_FILES:
            raise UnwritableError(
                f"cannot write to {self.url}: on Windows, arrayflow reads local files but does not write them; "
                "write to a gs:// or s3:// bucket, or run it in WSL"
            )

    def _open(self, key: str, span: slice, tagged: bool, retries: int = _STALE_RETRIES) -> tuple[int | None, Entry]:
        path, fd = self.locate(key), None
        try:
            mounts.revalidate(path)
            fd = system.open_to_read(path)
            status = os.stat(path) if fd is None else os.fstat(fd)
            version, (start, stop, _) = file_version(path, status), span.indices(status.st_size)
            if fd is None or stat.S_ISDIR(status.st_mode):
                if key and span != slice(0):
                    raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
                # A store that is a folder has no object at its own path.
                return fd, Entry(version, status.st_size) if key else NOTHING
            data = disk.read(fd, start, stop)
            return fd, Entry(version, status.st_size, tags.read(fd, path, version) if tagged else None, data)
        except OSError as error:
            disk.close(fd)
            if error.errno == errno.ESTALE and retries and mounts.of(path).caches:
                return self._open(key, span, tagged, retries - 1)  # Another machine replaced the file meanwhile.
            if not system.is_absent(error):
                raise disk.failure("read", path, error) from error
            # Data managers such as git-annex leave a dangling link for content that is not fetched.
            if os.path.islink(path):
                raise StoreError(f"cannot read {path}: it links to a file that is not there; restore that") from None
            return None, NOTHING

    def _write_sidecar(self, path: str, content: bytes) -> None:
        temporary = disk.temporary(path)
        try:
            self._fill(temporary, content, None, None)
            os.rename(temporary, path + tags.SUFFIX)
        finally:
            with suppress(OSError):
                os.unlink(temporary)
        if self._draft:
            self._draft.add_content(path + tags.SUFFIX, len(content))
        elif self.durable:
            disk.sync_folder(os.path.dirname(path))

    def _fill(self, path: str, data: Buffer, tag: str | None, old: os.stat_result | None) -> tuple[Version, bool]:
        sync = system.sync if self.durable else None
        direct = self._draft is not None
        try:
            return disk.fill(path, data, tag, old, sync, direct)
        except FileNotFoundError:
            self.make_folder(os.path.dirname(path))
            return disk.fill(path, data, tag, old, sync, direct)

    def make_folder(self, folder: str) -> None:
        parent = os.path.dirname(folder)
        if not os.path.exists(parent):
            self.make_folder(parent)
        with suppress(FileExistsError):
            os.mkdir(folder)
        mounts.revalidate(folder)  # Another machine may have made it.
        if self._draft:
            self._draft.add_name(folder)
        elif self.durable and not folder.startswith(self.url + "/"):
            disk.sync_folder(parent)

    def sync_folders(self, path: str) -> None:
        if self._draft:
            self._draft.add_name(path)
        elif self.durable:
            for folder in disk.folders_to_sync(path, self.url):
                if self._unsynced is None:
                    disk.sync_folder(folder)
                else:
                    self._unsynced.add(folder)
