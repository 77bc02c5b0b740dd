"""Creates many files on a local disk together, which costs far less than a `put` of each.

All files are written before any is synced, so that the disk is already at work on them by then. The files of a folder
that does not exist yet are written into a temporary folder, and one rename publishes them all. That needs no lock:
another writer's lock file would be in the real folder, and the rename fails if that folder has appeared.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, NamedTuple

from arrayflow import compiled, system
from arrayflow.stores import disk, locks
from arrayflow.stores.base import ABSENT, Buffer, Version
from arrayflow.stores.file_versions import version_of

if TYPE_CHECKING:
    from arrayflow.compiled.files import Files
    from arrayflow.stores.local import LocalStore


class Filled(NamedTuple):
    key: str
    temporary: str
    version: Version = ABSENT


class Creation:
    def __init__(self, store: LocalStore) -> None:
        self._store, self._suffix = store, disk.temporary("")
        self._path = store.url  # the path to name in an error
        self._waiting: dict[str, Filled] = {}  # by path
        self._folders: set[str] = set()
        self._staged: dict[str, list[str]] = {}  # the paths in each new folder that is filled under a temporary name
        self._created: dict[str, Version] = {}

    def run(self, objects: Iterable[tuple[str, Buffer]]) -> dict[str, Version]:
        store, files = self._store, compiled.loops.files
        try:
            for key, data in self._fill_together(files, list(objects)) if files else objects:
                self._fill(key, data)
            if store.durable:
                self._sync()
            self._publish_folders()
            if files and len(self._waiting) > 1:
                self._publish_together(files)
            self._publish()
            for folder in self._folders:
                store.sync_folders(f"{folder}/")
        except OSError as error:
            raise disk.failure("write", self._path, error) from error
        finally:
            for filled in self._waiting.values():
                with suppress(OSError):
                    os.unlink(filled.temporary)
            for folder in self._staged:
                with suppress(OSError):
                    os.rmdir(folder + self._suffix)
        return self._created

    def _place(self, key: str) -> tuple[str, Filled]:
        """Choose the key's temporary file, and make a folder for it."""
        self._path = path = self._store.locate(key)
        if filled := self._waiting.get(path):
            return path, filled
        folder, _, name = path.rpartition("/")
        if folder not in self._folders:
            staged = "/" in key and system.can_rename_if_absent() and not os.path.lexists(folder)
            self._folders.add(folder)
            if staged:
                self._staged[folder] = []
            if staged or not os.path.isdir(folder):
                self._store.make_folder(folder + self._suffix if staged else folder)
        if (paths := self._staged.get(folder)) is not None:
            paths.append(path)
        filled = Filled(key, path + self._suffix if paths is None else f"{folder}{self._suffix}/{name}")
        return path, self._waiting.setdefault(path, filled)

    def _fill(self, key: str, data: Buffer) -> None:
        path, filled = self._place(key)
        # If a clean-up has removed the temporary folder, the rename will fail too. Do not create the folder again: it
        # would lack the earlier files.
        with suppress(FileNotFoundError):
            version, _ = disk.fill(filled.temporary, data, sync=system.start_sync if self._store.durable else None)
            self._waiting[path] = Filled(key, filled.temporary, version)

    def _fill_together(self, files: Files, objects: list[tuple[str, Buffer]]) -> Iterator[tuple[str, Buffer]]:
        """Write the temporary files in one compiled loop, and yield the objects that the loop left to Python."""
        places = [self._place(key) for key, _ in objects]
        temporaries = [filled.temporary for _, filled in places]
        found = files.fill(temporaries, [data for _, data in objects], self._store.durable)
        for (key, data), (path, filled), facts in zip(objects, places, found, strict=True):
            if facts:
                self._waiting[path] = Filled(key, filled.temporary, version_of(facts))
            else:
                yield key, data

    def _sync(self) -> None:
        for filled in self._waiting.values():
            with suppress(FileNotFoundError):
                disk.sync(filled.temporary)
        for folder in self._staged:
            with suppress(FileNotFoundError):
                disk.sync_folder(folder + self._suffix)

    def _publish_folders(self) -> None:
        for folder, paths in list(self._staged.items()):
            if system.rename_if_absent(folder + self._suffix, folder):
                self._done(paths)
                del self._staged[folder]
            else:
                self._store.make_folder(folder)

    def _publish_together(self, files: Files) -> None:
        paths, temporaries = list(self._waiting), [filled.temporary for filled in self._waiting.values()]
        with locks.held(paths[0]) as held:
            done = files.publish(temporaries, paths, [path + locks.SUFFIX for path in paths], held)
        self._done(itertools.compress(paths, done))

    def _publish(self) -> None:
        with closing(locks.each_locked(list(self._waiting))) as locked:
            for path in locked:
                self._path = path
                if not os.access(path, os.F_OK, follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        os.rename(self._waiting[path].temporary, path)
                        self._done([path])

    def _done(self, paths: Iterable[str]) -> None:
        self._created.update((key, version) for key, _, version in map(self._waiting.pop, paths))
