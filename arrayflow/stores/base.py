"""The contract that every store keeps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from arrayflow.errors import ConflictError

Buffer = bytes | bytearray | memoryview

Version = str
"""Opaque, and changed by every write of other bytes."""

ABSENT: Version = ""
"""The version of a key that holds nothing."""


class Entry(NamedTuple):
    """One state of one object. All of its fields belong to that same state."""

    version: Version
    size: int
    tag: str | None = None
    data: bytes = b""


NOTHING = Entry(ABSENT, 0)


class Store(ABC):
    """A folder of objects. Keys are relative paths with "/"; the key "" is the path of the store itself."""

    url: str
    """Absolute, and free of credentials."""

    service: str = ""
    """The server that the user named for this URL, if any."""

    durable: bool = True

    conditional: bool = True
    """Whether `put` checks its condition atomically. If not, the commit loop merges into no object."""

    deletes_conditionally: bool = True
    """Whether `delete` does. If not, the commit loop stores an all-fill object in place of deleting one."""

    versions_repeat: bool = False
    """Whether a version follows the bytes alone, so that it comes back with them and does not guard the tag."""

    lists: bool = False
    """Whether `versions` of many neighbours takes far fewer requests than a `head` of each."""

    read_lanes: int = 1
    write_lanes: int = 1
    """How many requests in flight at once are worth having, beyond one for each core."""

    @abstractmethod
    def get(self, key: str, span: slice | None = None) -> Entry:
        """The object or the slice `span` of its bytes, without its tag; NOTHING if absent. A failed read raises."""

    @abstractmethod
    def head(self, key: str) -> Entry:
        """Like `get`, with the tag and without the bytes."""

    @contextmanager
    def editing(self, key: str) -> Iterator[Entry]:
        """The object with both bytes and tag, for a conditional write that follows inside the block."""
        yield self.get(key)

    @abstractmethod
    def put(self, key: str, data: Buffer, *, expect: Version, tag: str | None = None) -> Version:
        """Replace `key` atomically, bytes and tag, or raise ConflictError if it is no longer at `expect`."""

    @abstractmethod
    def delete(self, key: str, *, expect: Version) -> None:
        """Remove `key`, or raise ConflictError if it is no longer at `expect`."""

    @abstractmethod
    def walk(self, folder: str = "") -> Iterator[tuple[str, Version]]:
        """Every object at or under `folder`, in any order."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """The sorted names of the objects and folders directly in `folder`."""

    @abstractmethod
    def clear(self, folder: str = "") -> None:
        """Remove everything at or under `folder`, whatever its version."""

    @abstractmethod
    def child(self, path: str, *, durable: bool | None = None) -> Store:
        """The store of a folder inside this one."""

    @abstractmethod
    def parent(self) -> Store | None:
        """The store of the folder that holds this one."""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def get_each(self, keys: Sequence[str], usual: int) -> Iterator[tuple[Version, Buffer]]:
        """The version and bytes of several objects, which are mostly no larger than `usual`."""
        return map(self._whole, keys)

    def _whole(self, key: str) -> tuple[Version, Buffer]:
        entry = self.get(key)
        return entry.version, entry.data

    def create(self, objects: Iterable[tuple[str, Buffer]]) -> dict[str, Version]:
        """Put those of the objects that are absent."""
        created = {}
        for key, data in objects:
            with suppress(ConflictError):
                created[key] = self.put(key, data, expect=ABSENT)
        return created

    def check_writable(self) -> None:  # noqa: B027
        """Raise UnwritableError if this store takes no writes at all."""

    def check_removable(self) -> None:  # noqa: B027
        """Raise StoreError if this folder is too much for `clear`, as a home directory or a whole bucket is."""

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return {key: self.head(key).version for key in keys}

    def drop_folder(self, folder: str) -> None:  # noqa: B027
        """Remove a folder if it is empty, where the store has such things."""

    def sweep(self) -> int:
        """Remove what killed writers left behind, and say how many files that was. Live writers lose nothing."""
        return 0

    @contextmanager
    def batch(self) -> Iterator[Store]:
        """A store whose writes are sure to be durable only once the block ends, which can be much cheaper."""
        yield self

    @contextmanager
    def draft(self) -> Iterator[Store]:
        """Like `batch`, for a folder that counts only once the block has ended and that nobody will read soon.

        Until then a power cut may damage its objects, in any order, so it is not for updates with tokens. They may be
        written past the system's cache. Nothing syncs a write to it after the block.
        """
        yield self

    @property
    def identity(self) -> str:
        """Differs for two stores that may hold different objects."""
        return self.url

    def locate(self, key: str) -> str:
        return f"{self.url}/{key}" if key else self.url

    def holds(self, other: Store) -> bool:
        """Whether `other` is this folder or lies inside it."""
        return f"{other.url}/".startswith(f"{self.url.rstrip('/')}/")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"
