"""A local file's version: its inode number, modification time and size."""

from __future__ import annotations

import os
import re

from arrayflow.stores import mounts
from arrayflow.stores.base import ABSENT, Version


class _AnyInode(str):
    """A version whose inode number is 0, for a mount that numbers its files anew each time.

    It equals a version with the same time and size and any inode number, because stored receipts may have one.
    """

    __slots__ = ()
    HASHED_AS = "{text}"

    @property
    def text(self) -> str:
        return str(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and without_inode(other) == self.text

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def version_of(facts: tuple[int, int, int] | tuple[()]) -> Version:
    """The version for a file's (inode number, modification time, size). An empty tuple means that there is no file."""
    return "%x-%x-%x" % facts if facts else ABSENT  # noqa: UP031


def file_version(path: str, status: os.stat_result | None) -> Version:
    if status is None:
        return ABSENT
    mount = mounts.of(path)
    # Where times are whole seconds, only the inode number tells apart two files that were written in one second.
    if mount.renumbers and (mount.has_fine_clock or status.st_mtime_ns % 10**9):
        return _AnyInode(version_of((0, status.st_mtime_ns, status.st_size)))
    return version_of((status.st_ino, status.st_mtime_ns, status.st_size))


def without_inode(version: Version) -> str:
    return re.sub("[0-9a-f]+-", "0-", version, count=1)
