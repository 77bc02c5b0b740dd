"""Any other file system that fsspec knows. None of them offers a conditional write."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Self, TypeVar

import aiohttp
import fsspec
import xxhash

from arrayflow.errors import ConfigError, ConflictError, StoreError, UnwritableError, suggest
from arrayflow.stores.base import NOTHING, Buffer, Entry, Store, Version
from arrayflow.stores.connection import BROKEN, HOPELESS, BadReply, Connection
from arrayflow.stores.redaction import public_url
from arrayflow.stores.remote import RemoteStore

T = TypeVar("T")

OPT_IN = "unconditional_writes"

# The fields of `info` that change with a file's content, in the spellings that file systems use.
_CHANGING = re.compile(r"e_?tag|generation|version_?id|crc|md5|sha\d*|oid|blob_id|hash|mtime|.*modif.*|updated", re.I)


class _GenericConnection(Connection):
    def __init__(self, url: str, options: Mapping[str, Any], container: Store | None) -> None:
        super().__init__(options, url, *re.findall(r"://[^/:]*:([^/]*)@", url))
        self._container = container

    def connect(self) -> tuple[Any, AbstractContextManager[Any]]:
        fresh = {"use_listings_cache": False, "skip_instance_cache": True}
        try:
            system = fsspec.core.url_to_fs(self._secrets[0], **self.options | fresh)[0]
        except FileNotFoundError as error:
            raise OSError(f"{error} cannot be opened") from error  # Or it would be mistaken for an absent object.
        # A synchronous file system may have a single connection or a single open archive, so it needs a lock.
        return system, nullcontext() if system.async_impl else threading.Lock()

    def stamp(self) -> object:
        """The archive's version. A file system reads its archive's index once, so a new archive needs a new client."""
        return self._container and self._container.head("").version

    def status(self, error: Exception) -> int:
        # Some file systems report any failure as an absent file, with the true error as its cause.
        cause: BaseException | None = error
        while isinstance(cause, Exception):
            status = getattr(cause, "status", None) or getattr(cause, "status_code", None)
            if isinstance(cause, PermissionError):
                return 403
            if (status := status if isinstance(status, int) else super().status(cause)) not in (404, HOPELESS):
                return status
            if isinstance(cause, aiohttp.ClientSSLError):
                return HOPELESS
            cause = cause.__cause__
        return 404 if isinstance(error, FileNotFoundError | NotADirectoryError) else HOPELESS


class GenericStore(RemoteStore):
    """`url` may be a chain, such as zip://scan.zarr::data.zip. Keys go into the path of its first link."""

    conditional = deletes_conditionally = False

    def __init__(self, url: str, options: Mapping[str, Any], open_store: Callable[..., Store]) -> None:
        """`open_store` opens the archive that the rest of a chain names."""
        links = url.split("::")
        if "://" not in links[-1]:
            links[-1] = f"file://{os.path.realpath(os.path.expanduser(links[-1]))}"
        for link in links:
            _check_protocol(link.partition("://")[0])
        url = "::".join(links)
        self._opted_in = options.get(OPT_IN) is True
        first = next(n for n, link in enumerate(links) if "://" in link)
        options = {name: value for name, value in options.items() if name != OPT_IN}
        self._connection = _GenericConnection(
            url, options, _container("::".join(links[first + 1 :]), options, open_store)
        )
        self.variant = xxhash.xxh3_64_hexdigest(repr(options).encode()) if options else ""
        self._head = "".join(f"{link}::" for link in links[:first])
        self._tail = "".join(f"::{public_url(link)}" for link in links[first + 1 :])
        shown = public_url(links[first]).partition("?")[0].rstrip("/")
        path = fsspec.get_filesystem_class(links[first].partition("://")[0])._strip_protocol(links[first]).rstrip("/")
        shown = f"{shown}//" if shown.endswith(":") else shown
        self._root = shown.removesuffix(path) if shown.endswith(path) else f"{shown.partition('://')[0]}://"
        self._move(path)

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    def locate(self, key: str) -> str:
        joint = "" if self._root.endswith("/") or self._name(key).startswith("/") or not self._name(key) else "/"
        return f"{self._head}{self._root}{joint}{self._name(key)}{self._tail}"

    def holds(self, other: Store) -> bool:
        if not isinstance(other, GenericStore) or (other._root, other._tail) != (self._root, self._tail):
            return False
        return not self._path or f"{other._path}/".startswith(f"{self._path}/")

    def parent(self) -> Self | None:
        # The top of a file system is no place for a group, and "" would be its working directory.
        return super().parent() if self._path.rfind("/") else None

    def head(self, key: str) -> Entry:
        if not key:
            self._connection.renew()
        found = self._send("read", key, lambda system: _look(system, self._name(key)), 404)
        return NOTHING if isinstance(found, int) else found

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        self._connection.renew()  # Each read and each check starts here, and so sees an archive that has been replaced.
        return super().versions(keys)

    def check_writable(self) -> None:
        if not self._opted_in:
            raise UnwritableError(
                f"{self.url} has no conditional writes, so two writers could undo each other; if only one run writes "
                f"at a time, pass storage_options={{{OPT_IN!r}: True}}, or else write to a path, gs:// or s3://"
            )

    def put(self, key: str, data: Buffer, *, expect: Version, tag: str | None = None) -> Version:
        if tag is not None:
            raise UnwritableError(f"{self.url} keeps no tags, so an update could take effect twice; copy it first")
        self._check(key, expect)

        def write(system: Any) -> Version:
            with suppress(FileExistsError):
                system.makedirs(self._name(key).rpartition("/")[0], exist_ok=True)
            system.pipe_file(self._name(key), bytes(data))
            return _look(system, self._name(key)).version

        return str(self._send("write", key, write))

    def delete(self, key: str, *, expect: Version) -> None:
        self._check(key, expect)
        if expect:
            self._send("delete", key, lambda system: system.rm(self._name(key)), 404)

    def walk(self, folder: str = "") -> Iterator[tuple[str, Version]]:
        if version := self.head(folder).version:
            yield folder, version
            return
        for name in self.names(folder):
            yield from self.walk(f"{folder}/{name}" if folder else name)

    def names(self, folder: str = "") -> list[str]:
        path = self._name(folder)
        listed = self._send("list", folder, lambda system: system.ls(path, detail=False), 404)
        inside = [] if isinstance(listed, int) else [name for name in listed if name.strip("/") != path.strip("/")]
        return sorted({name.rstrip("/").rpartition("/")[2] for name in inside})

    def check_removable(self) -> None:
        if "/" not in self._path.strip("/"):
            raise StoreError(f"refusing to remove {self.url}, which may be a whole bucket; use a folder in it")

    def clear(self, folder: str = "") -> None:
        self.check_writable()
        self.child(folder).check_removable()
        # File by file, because a recursive `rm` takes its path for a pattern.
        for key, _ in self.walk(folder):
            self._send("delete", key, lambda system, key=key: system.rm_file(self._name(key)), 404)  # type: ignore[misc]
        self._remove_folders(folder)

    def _remove_folders(self, folder: str) -> None:
        for name in self.names(folder):
            self._remove_folders(f"{folder}/{name}" if folder else name)
        with suppress(StoreError):  # Many file systems have no folders of their own.
            self._send("delete", folder, lambda system: system.rmdir(self._name(folder)), 404)

    def _download(self, key: str, span: slice | None) -> Entry | int:
        def read(system: Any) -> Entry:
            path = self._name(key)
            before = _look(system, path)
            start, stop, _ = (span or slice(None)).indices(before.size)
            if start >= stop:
                return before
            data = system.cat_file(path) if stop - start == before.size else system.cat_file(path, start, stop)
            if len(data) != stop - start or _look(system, path) != before:
                raise BadReply(BROKEN, "it changed while it was read")
            return before._replace(data=data)

        return self._send("read", key, read, 404)

    def _move(self, path: str) -> Self:
        self._path = path
        self.url = self.locate("")
        return self

    def _check(self, key: str, expect: Version) -> None:
        """Check the version before a write. This catches an earlier writer, but not a simultaneous one."""
        self.check_writable()
        if self.head(key).version != expect:
            raise ConflictError(f"{self.locate(key)} was changed by another writer")

    def _send(self, action: str, key: str, request: Callable[[Any], T], *answers: int) -> T | int:
        def locked(client: tuple[Any, AbstractContextManager[Any]]) -> T:
            with client[1]:
                return request(client[0])

        return self._connection.send(action, self.locate(key), locked, answers)


def _container(rest: str, options: Mapping[str, Any], open_store: Callable[..., Store]) -> Store | None:
    """The archive or list of references that a file system is made from."""
    url = rest or options.get("fo")
    if not isinstance(url, str):
        return None
    by_scheme = {name: options[name] for name in re.findall(r"(?:^|::)(\w+)", url) if name in options}
    return open_store(url, options=by_scheme or options.get("target_options"))


def _look(system: Any, path: str) -> Entry:
    try:
        info = system.info(path)
    except FileNotFoundError as error:
        if path in getattr(system, "references", ()):
            raise OSError("the file that it refers to cannot be read") from error
        raise
    if info["type"] == "directory":
        return NOTHING
    marks = sorted((name, str(value)) for name, value in info.items() if value and _CHANGING.fullmatch(name))
    if marks and info.get("size") is not None:
        return Entry(xxhash.xxh3_128_hexdigest(repr((marks, info["size"])).encode()), int(info["size"]))
    content = system.cat_file(path)
    return Entry(xxhash.xxh3_128_hexdigest(content), len(content))


def _check_protocol(protocol: str) -> None:
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise ConfigError(f"{protocol}:// needs another package: {error}") from error
    except ValueError:
        raise ConfigError(
            f"arrayflow has no store for {protocol}:// URLs; {suggest(protocol, fsspec.available_protocols())}"
        ) from None
