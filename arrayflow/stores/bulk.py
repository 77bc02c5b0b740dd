"""Creates many local files together, for far less than a `put` of each.

All are filled first, so that the disk is at work on them by the time they are synced. Those of a folder that is not
there yet are filled in a temporary folder, and one rename publishes them all. That takes no lock: a rival's lock
file would be in the folder, and the rename fails if the folder has appeared.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, NamedTuple

from arrayflow import compiled
from arrayflow.stores import disk, locks
from arrayflow.stores.base import ABSENT, Buffer, Version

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
        self._path = store.url  # the one to name in an error
        self._waiting: dict[str, Filled] = {}  # by path
        self._staged: dict[str, list[str]] = {}  # each new folder's paths
        self._created: dict[str, Version] = {}

    def run(self, objects: Iterable[tuple[str, Buffer]]) -> dict[str, Version]:
        store, files = self._store, compiled.loops.files
        try:
            for key, data in self._fill_together(files, list(objects)) if files else objects:
                self._path = path = store.locate(key)
                self._waiting[path] = filled = Filled(key, path + self._suffix)
                version, _ = store.fill(filled.temporary, data, None, None, disk.start_sync)
                self._waiting[path] = filled._replace(version=version)
            neighbours = {os.path.dirname(path): path for path in self._waiting} if store.durable else {}
            if store.durable:
                self._sync()
            if files:
                self._publish_together(files)
            self._publish()
            for path in neighbours.values():
                store.sync_folders(path)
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

    def _fill_together(self, files: Files, objects: list[tuple[str, Buffer]]) -> Iterable[tuple[str, Buffer]]:
        """Gives the objects that are left to Python."""
        left = []
        for name, group in itertools.groupby(objects, lambda each: each[0].rpartition("/")[0]):
            keys, contents = zip(*group, strict=True)
            self._path = folder = self._store.locate(name)
            paths = list(map(self._store.locate, keys))
            temporaries = [path + self._suffix for path in paths]
            if name and len(keys) > 2 and folder not in self._staged and not os.path.lexists(folder):
                self._staged[folder] = paths
                self._store.make_folder(folder + self._suffix)
                temporaries = [folder + self._suffix + path[len(folder) :] for path in paths]
            elif not os.path.isdir(folder):
                self._store.make_folder(folder)
            self._waiting.update(zip(paths, map(Filled, keys, temporaries), strict=True))
            found = files.fill(temporaries, contents, self._store.durable)
            for key, data, path, temporary, facts in zip(keys, contents, paths, temporaries, found, strict=True):
                if facts:
                    self._waiting[path] = Filled(key, temporary, disk.version_of(facts))
                else:
                    left.append((key, data))  # It is filled in the real folder, which then rules out the rename.
        return left

    def _sync(self) -> None:
        # What was cleaned away meanwhile, the rename finds missing too.
        for filled in self._waiting.values():
            with suppress(FileNotFoundError):
                disk.sync(filled.temporary)
        for folder in self._staged:
            with suppress(FileNotFoundError):
                disk.sync_folder(folder + self._suffix)

    def _publish_together(self, files: Files) -> None:
        for folder, paths in list(self._staged.items()):
            whole = all(not self._waiting[path].temporary.endswith(self._suffix) for path in paths)
            if whole and files.rename_if_absent(folder + self._suffix, folder):
                self._done(self._staged.pop(folder))
            else:
                self._store.make_folder(folder)
        if len(paths := list(self._waiting)) > 1:
            temporaries = [filled.temporary for filled in self._waiting.values()]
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
