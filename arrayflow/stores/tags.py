"""A local file's tag.

It is an extended attribute, so that one rename publishes it with the bytes. On a file system without those it is
in a sidecar file, which is written before the rename, read after the file, and gives tags by the file's version.
"""

from __future__ import annotations

import errno
import json
import os

from arrayflow.errors import CorruptDataError
from arrayflow.stores.base import Version

SUFFIX = ".__tag"
VERSION = 1

_NAME = "user.arrayflow.tag"
_UNSUPPORTED = (errno.ENOTSUP, errno.ENOSYS, errno.EPERM)


def read(fd: int, path: str, version: Version) -> str | None:
    try:
        if hasattr(os, "getxattr"):
            return os.getxattr(fd, _NAME).decode()
    except OSError as error:
        if error.errno not in (errno.ENODATA, *_UNSUPPORTED):
            raise
    try:
        with open(path + SUFFIX, "rb") as file:
            document = json.load(file)
        if document["version"] != VERSION:
            raise CorruptDataError(f"a newer arrayflow wrote {path}{SUFFIX}; upgrade arrayflow")
        tag: str | None = document["tags"].get(version)
        return tag
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorruptDataError(
            f"{path}{SUFFIX} is damaged; delete it, after which that object's last update may apply again"
        ) from error


def attach(fd: int, tag: str) -> bool:
    """Whether the file took the tag. If not, it needs a sidecar."""
    try:
        if hasattr(os, "setxattr"):
            os.setxattr(fd, _NAME, tag.encode())
            return True
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    return False


def sidecar(tags: dict[Version, str | None]) -> bytes:
    """It lists the file that is being replaced too, which stays if the writer dies before its rename."""
    return json.dumps({"version": VERSION, "tags": {key: tag for key, tag in tags.items() if tag}}).encode()
