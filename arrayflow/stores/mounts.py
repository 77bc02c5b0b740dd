"""How the file system under a path differs from a local disk. Asking makes no system call for the path."""

from __future__ import annotations

import functools
import math
import os
import re
import time
from typing import NamedTuple

from arrayflow import system
from arrayflow.errors import warn

# These FUSE file systems keep their inode numbers, and are either local or pass locks between machines.
_SOUND_FUSE = re.compile(r"fuse\.(bindfs|ceph.*|fuse-overlayfs|glusterfs|gocryptfs|juicefs|mergerfs)")
_FUSE = re.compile(r"fuse(\..*)?|macfuse|osxfuse")
_SMB = ("cifs", "smb3", "smbfs")
_NFS = ("nfs", "nfs4", "autofs")  # An automounted folder is listed as autofs while it is not in use.
_PRIVATE_OPTIONS = {"nolock", "local_lock=all", "local_lock=posix", "nocto", "nobrl", "localflock"}


class Mount(NamedTuple):
    caches: bool = False
    """Whether `stat` and "not found" may come from a cache that lacks what other machines have written."""

    renumbers: bool = False
    """Whether a file has another inode number after a remount, or on another machine."""

    has_fine_clock: bool = False
    """Whether it is known to keep fractions of a second, so that a time without one does not show a coarse clock."""

    replaces_open_files: bool = True

    warning: str = ""


DISK = Mount()

_table: list[tuple[str, Mount]] = []  # by folder with a final "/", and deepest first
_unusual: tuple[str, ...] = ()  # the folders of those that are not like a disk
_read_at = -math.inf


def refresh() -> None:
    """Read the system's table of mounts, unless that was done within the last second. Each new store calls this."""
    global _table, _unusual, _read_at
    if abs((now := time.monotonic()) - _read_at) >= 1:
        found = {f"{folder.rstrip('/')}/": _described(folder, *rest) for folder, *rest in system.mount_table()}
        _table = sorted(found.items(), reverse=True)
        _unusual, _read_at = tuple(folder for folder, mount in found.items() if mount != DISK), now


def of(path: str) -> Mount:
    """The mount that holds a path, as `system.real_path` spells it."""
    if _unusual and (inside := f"{path}/").startswith(_unusual):
        for folder, mount in _table:
            if inside.startswith(folder):
                return mount
    return DISK


def is_all_disk(folder: str) -> bool:
    """Whether everything in a folder behaves as on a local disk."""
    inside = f"{folder.rstrip('/')}/"
    return of(folder) == DISK and not any(each.startswith(inside) for each in _unusual)


def revalidate(path: str, *, attributes: bool = False) -> None:
    """Make the next use of a path see which file other machines have left there, and with `attributes` its `stat`.

    An NFS client trusts what it knows of a name, "not found" included, until it sees that the folder has changed.
    It looks at that only when the folder is opened, or after up to a minute.
    """
    if of(path).caches:
        _reopen(os.path.dirname(path))
        if attributes:
            _opens(path)


def _reopen(folder: str) -> None:
    # A folder that seems absent may be a cached "not found" itself.
    if not _opens(folder) and (parent := os.path.dirname(folder)) != folder:
        _reopen(parent)
        _opens(folder)


def _opens(path: str) -> bool:
    try:
        system.refresh_attributes(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    return True


@functools.cache
def warn_once(mount: Mount) -> None:
    if mount.warning:
        warn(mount.warning)


def _described(folder: str, kind: str, options: str) -> Mount:
    given, warning = set(options.split(",")), ""
    is_fuse = bool(_FUSE.fullmatch(kind)) and not _SOUND_FUSE.fullmatch(kind)
    if is_fuse:
        warning = (
            f"{folder} is a {kind} mount, whose locks and caches may not reach other machines, so writers on two "
            "machines can undo each other's writes; use it from one machine at a time, or give a gs:// or s3:// URL"
        )
    elif private := ",".join(sorted(given & _PRIVATE_OPTIONS)):
        warning = (
            f"{folder} is mounted with {private}, so writers on two machines can undo each other's writes; "
            "use it from one machine at a time, or mount it without that"
        )
    elif kind in ("cifs", "smb3") and "actimeo=0" not in given:
        warning = (
            f"{folder} is a {kind} mount that caches attributes, so one machine can miss what another has just "
            "written; use it from one machine at a time, or mount it with actimeo=0"
        )
    return Mount(
        caches=kind in (*_NFS, *_SMB),
        renumbers=is_fuse or (kind in ("cifs", "smb3") and "serverino" not in given),
        has_fine_clock=kind == "fuse.gcsfuse",
        replaces_open_files=kind not in _SMB,
        warning=warning,
    )
