"""Stores a local file's tag, which names the update that wrote the file.

The tag is an extended attribute, so that one rename publishes it with the bytes. On a file system without extended
attributes it is in a sidecar file, which maps the file's versions to tags. The sidecar is written before the rename,
and read after the file.
"""

from __future__ import annotations

import json
import os

from arrayflow import system
from arrayflow.errors import CorruptDataError
from arrayflow.stores import mounts
from arrayflow.stores.base import Version
from arrayflow.stores.file_versions import without_inode

SUFFIX = ".__tag"
VERSION = 1

_NAME = "user.arrayflow.tag"


def read(fd: int, path: str, version: Version) -> str | None:
    if (attached := system.get_attribute(fd, _NAME)) is not None:
        return attached.decode()
    mounts.revalidate(path + SUFFIX)
    try:
        with open(path + SUFFIX, "rb") as file:
            document = json.load(file)
        if document["version"] != VERSION:
            raise CorruptDataError(f"a newer arrayflow wrote {path}{SUFFIX}; upgrade arrayflow")
        tags: dict[Version, str] = document["tags"]
        if mounts.of(path).renumbers:
            return {without_inode(key): tag for key, tag in tags.items()}.get(without_inode(version))
        return tags.get(version)
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorruptDataError(
            f"{path}{SUFFIX} is damaged; delete it, after which that object's last update may apply again"
        ) from error


def attach(fd: int, tag: str) -> bool:
    """Set the tag as an extended attribute, and return whether that worked. If not, the file needs a sidecar."""
    return system.set_attribute(fd, _NAME, tag.encode())


def may_mislead(path: str) -> bool:
    """Whether a new file without a tag could be taken for one that a killed writer listed in the sidecar.

    Without inode numbers, the two have the same version if they have the same size and the clock is coarse.
    """
    return mounts.of(path).renumbers and os.path.exists(path + SUFFIX)


def sidecar(tags: dict[Version, str | None]) -> bytes:
    """The content of a sidecar. `tags` includes the old file, which stays if the writer dies before its rename."""
    return json.dumps({"version": VERSION, "tags": {key: tag for key, tag in tags.items() if tag}}).encode()
