"""A local file's tag, kept in an extended attribute so that one rename publishes it with the bytes."""

from __future__ import annotations

import errno
import os

from arrayflow.errors import StoreError

_NAME = "user.arrayflow.tag"
_AVAILABLE = hasattr(os, "getxattr")


def read_tag(fd: int) -> str | None:
    try:
        return os.getxattr(fd, _NAME).decode() if _AVAILABLE else None
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return None
        raise


def write_tag(fd: int, tag: str, url: str) -> None:
    try:
        if _AVAILABLE:
            return os.setxattr(fd, _NAME, tag.encode())
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
    raise StoreError(
        f"{url} has no extended attributes, so an update in place could take effect twice; write to a different target"
    )
