"""Local files that are synced after they are renamed, many at a time.

A sync before each rename makes the writer wait for the file system's journal, and holds up the other writers too.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from arrayflow.errors import StoreError
from arrayflow.stores import disk
from arrayflow.stores.concurrency import for_each

_PACE_BYTES = 2**26


class Draft:
    """The files and folders under `root` that have changed, and may not be on the disk yet."""

    def __init__(self, root: str) -> None:
        self._root, self._lock = root, threading.Lock()
        self._files: set[str] = set()
        self._folders: set[str] = set()
        self._bytes = 0
        self._failure: StoreError | None = None

    def add_name(self, path: str) -> None:
        """Note that `path` was created or removed, so that the folders above it get synced."""
        with self._lock:
            self._folders.update(disk.folders_to_sync(path, self._root))

    def add_content(self, path: str, size: int) -> None:
        with self._lock:
            self._files.add(path)
            self._bytes += size
            if self._bytes < _PACE_BYTES:
                return
            self._bytes = 0
        # An occasional sync makes the disk empty its own cache while the other threads still compress, and not only
        # after the last of them has finished.
        self._sync(disk.sync, path)

    def sync(self, concurrency: int) -> None:
        if self._failure:  # The system reports lost data only once, so a second sync would wrongly succeed.
            raise self._failure
        for_each(lambda path: self._sync(disk.sync, path), self._files, concurrency)
        for_each(lambda path: self._sync(disk.sync_folder, path), self._folders, concurrency)

    def _sync(self, sync: Callable[[str], None], path: str) -> None:
        try:
            sync(path)
        except disk.NOT_THERE:
            pass  # What has been removed since needs no sync.
        except OSError as error:
            self._failure = disk.failure("sync", path, error)
            raise self._failure from error
