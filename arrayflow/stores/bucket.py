"""What GCS and S3 share: folders and versions come from listings, and a retried write recognises its first copy."""

from __future__ import annotations

import itertools
import re
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from arrayflow.errors import ConfigError, ConflictError, NoBucketError, StoreError, TransientError
from arrayflow.stores.base import ABSENT, NOTHING, Buffer, Entry, Version
from arrayflow.stores.concurrency import for_each
from arrayflow.stores.connection import Connection
from arrayflow.stores.remote import RemoteStore

TAG, WRITE = "arrayflow-tag", "arrayflow-write"
PAGE = 1000

# A listing costs about as much as ten requests for single objects.
_WORTH_LISTING = 8

Metadata = Mapping[str, str]


class Page(NamedTuple):
    objects: dict[str, Version]  # by their names in the bucket
    folders: list[str]
    token: str | None  # asks for the next page


class BucketStore(RemoteStore):
    is_shared = walks_all = True
    scheme: str
    lists = True

    _sorts: bool | None = None
    """Whether listings are in the order of their names and can start at any name. None until a listing shows it."""

    def __init__(self, connection: Connection, location: str) -> None:
        self._bucket, _, path = location.partition("/")
        if not re.fullmatch(r"\w[\w.-]*", self._bucket, re.ASCII) or re.search(r"\?.*(sig|token|key)\w*=", path, re.I):
            raise ConfigError(
                f"a {self.scheme}:// URL is a bucket's name and a path, as in {self.scheme}://bucket/scan.zarr; "
                "credentials and endpoints go in storage_options"
            )
        super().__init__(connection, f"{self.scheme}://{self._bucket}", path)
        self._may_list = self._may_seek = True

    @abstractmethod
    def _stat(self, key: str) -> tuple[Version, int, Metadata] | None:
        """An object's version, size and metadata, or None if it is absent."""

    @abstractmethod
    def _upload(self, key: str, data: Buffer, expect: Version, metadata: Metadata) -> Version | None:
        """Write an object if its version is `expect`. Returns the new version, or None if the condition failed."""

    @abstractmethod
    def _remove(self, key: str, expect: Version | None) -> bool:
        """Delete an object, and return whether it was there and, if `expect` is given, had that version."""

    @abstractmethod
    def _page(self, prefix: str, *, size: int, after: str = "", token: str | None = None, flat: bool = True) -> Page:
        """One page of the names that start with `prefix`. Unless `flat` is set, names are cut at the next "/".

        The names come in the server's order. `after` asks to leave out the names up to it, but a server may ignore or
        refuse that.
        """

    def head(self, key: str) -> Entry:
        found = self._stat(key) if self._name(key) else None
        return NOTHING if found is None else Entry(found[0], found[1], found[2].get(TAG))

    def put(self, key: str, data: Buffer, *, expect: Version, tag: str | None = None) -> Version:
        write = uuid.uuid4().hex
        version = self._upload(key, data, expect, {WRITE: write} if tag is None else {WRITE: write, TAG: tag})
        if version is not None:
            return version
        # After a lost reply the request is sent again, and is refused because of its own first copy.
        found = self._stat(key)
        if found is None or found[2].get(WRITE) != write:
            raise ConflictError(f"{self.locate(key)} was changed by another writer")
        return found[0]

    def delete(self, key: str, *, expect: Version) -> None:
        # If the server may ignore the condition, the best we can do is to check the version just before.
        stale = (expect == ABSENT or not self.deletes_conditionally) and self._version(key) != expect
        if stale or (expect != ABSENT and not self._remove(key, expect)):
            raise ConflictError(f"{self.locate(key)} was changed by another writer")

    def walk(self, folder: str = "") -> Iterator[tuple[str, Version]]:
        if version := self._version(folder):
            yield folder, version
        for page in self._pages(folder):
            # Consoles show an empty object whose name ends in "/" as a folder.
            yield from ((self._key(name), version) for name, version in page.objects.items() if name[-1] != "/")

    def names(self, folder: str = "") -> list[str]:
        skipped = len(self._prefix(folder))
        pages = self._pages(folder, flat=False)
        return sorted({name[skipped:].rstrip("/") for page in pages for name in (*page.objects, *page.folders)} - {""})

    def check_removable(self) -> None:
        if not self._path:
            raise StoreError(f"refusing to empty the whole bucket {self.url}; use a folder in it")

    def clear(self, folder: str = "") -> None:
        self.child(folder).check_removable()
        self._remove(folder, None)
        bucket = self.child("")._move("")
        for page in self._pages(folder):
            for_each(
                lambda name: bucket._remove(name, None), page.objects, min(self.write_concurrency, len(page.objects))
            )

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        """Look up versions by listing: all keys at once if the array is small, or else one row of chunks at a time."""
        keys = list(keys)
        found = self._listed(sorted(keys))
        rest = sorted(key for key in keys if key not in found)
        rows = [list(row) for _, row in itertools.groupby(rest, lambda key: key.rstrip("0123456789"))]
        if rows := [row for row in rows if _WORTH_LISTING <= len(row) < len(keys)]:
            for_each(lambda row: found.update(self._listed(row)), rows, min(self.read_concurrency, len(rows)))
        return found | super().versions(key for key in rest if key not in found)

    def _version(self, key: str) -> Version:
        found = self._stat(key) if self._name(key) else None
        return ABSENT if found is None else found[0]

    def _listed(self, keys: list[str]) -> dict[str, Version]:
        """The versions of those of the sorted `keys` that one page shows to be present or absent."""
        if len(keys) < _WORTH_LISTING or not self._may_list:
            return {}
        names, seeks = [self._name(key) for key in keys], self._may_seek
        shared = next(names[0][:n] for n in range(len(names[0]), -1, -1) if names[-1].startswith(names[0][:n]))
        # S3's directory buckets list only whole folders, and only from their start.
        prefix = shared if seeks else shared[: shared.rfind("/") + 1]
        before = f"{names[0][:-1]}{chr(ord(names[0][-1]) - 1)}~" if seeks else ""
        try:
            page = self._page(prefix, size=min(4 * len(keys), PAGE), after=before)
            # A name that the page lacks may be on a later page, unless it is known to belong before the page's end.
            last = max(page.objects, default="") if page.token else names[-1]
            missing = {name for name in names if name <= last and name not in page.objects}
            if missing and page.token and not (seeks and self._is_sorted(page, prefix, before)):
                missing = set()
        except TransientError:
            raise
        except StoreError:
            # Listing and reading need different permissions, so we may still be allowed to read each object.
            self._may_seek, self._may_list = False, seeks and self._may_list
            return self._listed(keys)
        known = dict.fromkeys(missing, ABSENT) | page.objects
        return {key: known[name] for key, name in zip(keys, names, strict=True) if name in known}

    def _is_sorted(self, page: Page, prefix: str, after: str) -> bool:
        """Whether the server lists in the order of names, given a page that it has cut short."""
        if any(first >= second for first, second in itertools.pairwise([after, *page.objects])):
            self._sorts = False
        elif self._sorts is None:
            # One page may be in order by chance, so ask for what follows all of these names. A server that keeps
            # no order cannot start there, and lists from the start again.
            probe = self._page(prefix, size=1, after=f"{prefix}~")
            self._sorts = not (probe.objects or probe.token)
        return self._sorts

    def _pages(self, folder: str, flat: bool = True) -> Iterator[Page]:
        page = self._page(self._prefix(folder), size=PAGE, flat=flat)
        yield page
        while page.token:
            yield (page := self._page(self._prefix(folder), size=PAGE, token=page.token, flat=flat))

    def _prefix(self, folder: str) -> str:
        return f"{name}/" if (name := self._name(folder)) else ""

    def _key(self, name: str) -> str:
        return name[len(self._prefix("")) :]

    def _no_bucket(self) -> StoreError:
        return NoBucketError(f"there is no bucket {self._root}; check its name, or create it first")
