"""The contract that every store keeps."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from arrayflow.errors import ConflictError

Buffer = bytes | bytearray | memoryview

Version = str
"""An opaque name for one state of an object. It changes whenever different bytes are written."""

ABSENT: Version = ""
"""The version of a key that holds nothing."""


class Entry(NamedTuple):
    """An object as it was at one moment. The version, size, tag and data all come from that same state."""

    version: Version
    size: int
    tag: str | None = None
    data: bytes = b""


NOTHING = Entry(ABSENT, 0)


class Store(ABC):
    """A folder of objects. Keys are relative paths with "/"; the key "" is the path of the store itself."""

    url: str
    """The absolute path or URL of the folder, without any credentials."""

    service: str = ""
    """The endpoint that the user gave in `storage_options`, or "" for the scheme's usual one."""

    variant: str = ""
    """Tells apart stores that are open at once with one `identity`, such as two with different `storage_options`."""

    durable: bool = True

    is_shared: bool = False
    """Whether another process on this machine is sure to find the same objects in it."""

    conditional: bool = True
    """Whether `put` checks its condition atomically. If not, the commit loop refuses to merge into an object."""

    deletes_conditionally: bool = True
    """Whether `delete` checks its condition atomically. If not, the commit loop stores an all-fill object in place of
    deleting one.
    """

    versions_repeat: bool = False
    """Whether the version depends on the bytes alone, as S3's ETag does. Writing the old bytes again then restores the
    old version, and a conditional write does not notice that only the tag has changed.
    """

    walks_all: bool = False
    """Whether a key that `walk` does not give is sure to be absent."""

    lists: bool = False
    """Whether `versions` uses listings, so that many neighbouring keys take far fewer requests than a `head` of each.
    """

    read_concurrency: int = 1
    write_concurrency: int = 1
    """How many requests in flight at once are worth having, beyond one for each core."""

    @abstractmethod
    def get(self, key: str, span: slice | None = None) -> Entry:
        """Read an object, or the slice `span` of its bytes, without its tag.

        An absent object gives NOTHING. A read that fails raises an error.
        """

    @abstractmethod
    def head(self, key: str) -> Entry:
        """An object's version, size and tag, without its bytes. An absent object gives NOTHING."""

    @contextmanager
    def editing(self, key: str) -> Iterator[Entry]:
        """The object with both bytes and tag, for a conditional write that follows inside the block."""
        yield self.get(key)

    @abstractmethod
    def put(self, key: str, data: Buffer, *, expect: Version, tag: str | None = None) -> Version:
        """Replace the bytes and the tag of `key` atomically, and return the new version.

        Raises ConflictError if the object's version is no longer `expect`.
        """

    @abstractmethod
    def delete(self, key: str, *, expect: Version) -> None:
        """Remove `key`, or raise ConflictError if its version is no longer `expect`."""

    @abstractmethod
    def walk(self, folder: str = "") -> Iterator[tuple[str, Version]]:
        """The key and version of every object at or under `folder`, in any order."""

    def listing(self, most: int) -> dict[str, Version] | None:
        """Every object's version by its key, or None as soon as there prove to be more than `most`."""
        found = dict(itertools.islice(self.walk(), most + 1))
        return found if len(found) <= most else None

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
        """The version and the bytes of each of several objects. `usual` is a size in bytes that most do not exceed."""
        return map(self._whole, keys)

    def _whole(self, key: str) -> tuple[Version, Buffer]:
        entry = self.get(key)
        return entry.version, entry.data

    def create(self, objects: Iterable[tuple[str, Buffer]]) -> dict[str, Version]:
        """Store each object whose key is absent, and return the versions of those that were created."""
        created = {}
        for key, data in objects:
            with suppress(ConflictError):
                created[key] = self.put(key, data, expect=ABSENT)
        return created

    def check_writable(self) -> None:  # noqa: B027
        """Raise UnwritableError if this store takes no writes at all."""

    def check_removable(self) -> None:  # noqa: B027
        """Raise StoreError if `clear` must not empty this folder, such as a home directory or a whole bucket."""

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return {key: self.head(key).version for key in keys}

    def drop_folder(self, folder: str) -> None:  # noqa: B027
        """Remove a folder if it is empty. This does nothing in a store that has no real folders."""

    def sweep(self) -> int:
        """Remove what killed writers left behind, and say how many files that was. Live writers lose nothing."""
        return 0

    @contextmanager
    def batch(self) -> Iterator[Store]:
        """A store whose writes are sure to be durable only once the block ends, which can be much cheaper."""
        yield self

    @contextmanager
    def draft(self) -> Iterator[Store]:
        """Like `batch`, for a folder that nobody relies on before the block ends, and that nobody will read soon.

        Until the block ends, a power cut may damage any of its objects, in any order. So it must not be used for
        updates with tokens. Objects may be written past the page cache. A write to the yielded store after the block is
        never synced.
        """
        yield self

    @property
    def identity(self) -> str:
        """A name for this folder, which differs between any two stores that may hold different objects."""
        return self.url

    def locate(self, key: str) -> str:
        return f"{self.url}/{key}" if key else self.url

    def holds(self, other: Store) -> bool:
        """Whether `other` is this folder or lies inside it."""
        return f"{other.url}/".startswith(f"{self.url.rstrip('/')}/")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"
