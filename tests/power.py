"""What a power cut could lose, on a file system that keeps nothing but what was synced."""

import os
import stat
from pathlib import Path


def _content(status):
    return status.st_ino, status.st_mtime_ns, status.st_size


class Syncs:
    def __init__(self, monkeypatch):
        self.contents, self.names, sync = set(), set(), os.fsync

        def noting(fd):
            status = os.fstat(fd)
            if stat.S_ISDIR(status.st_mode):
                self.names.update([(status.st_ino, each.name, each.inode()) for each in os.scandir(fd)])
            else:
                self.contents.add(_content(status))
            sync(fd)

        monkeypatch.setattr(os, "fsync", noting)

    def at_risk(self, paths):
        """Those of the files, given from the working folder, whose bytes or any part of whose path is not synced."""
        return sorted(str(path) for path in map(Path, paths) if not self._is_safe(path))

    def _is_safe(self, path):
        names = {(each.parent.stat().st_ino, each.name, each.stat().st_ino) for each in (path, *path.parents[:-1])}
        return names <= self.names and _content(path.stat()) in self.contents
