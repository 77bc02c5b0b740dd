"""From a URL or path to its store. The remote stores are imported only when a URL needs them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from arrayflow import system
from arrayflow.errors import ConfigError, require
from arrayflow.stores.base import Store
from arrayflow.stores.local import LocalStore
from arrayflow.stores.memory import MemoryStore

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any]

_SCHEME = re.compile(r"((?:\w+::)*[A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_SAME = {"": "file", "local": "file", "gcs": "gs", "s3a": "s3", "https": "http"}
# fsspec's caches give old bytes beside the new version, which would make a stale output pass for current.
_CACHES = re.compile(r"(?:^|(?<=::))(?:simplecache|filecache|blockcache|cached)(?:://)?::")
_NEARBY = ("file", "memory")


def open_store(url: Location, *, durable: bool = True, options: StorageOptions | None = None) -> Store:
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigError(f"this {type(url).__name__} is not a path or URL; give one such as 'out/raw.zarr'")
    if lost := re.match(r"(gs|gcs|s3|https?):/(?!/)", text):
        raise ConfigError(f"a {lost[1]}: URL needs two slashes; pass it as text, since pathlib.Path drops one")
    if "://" in text and not _SCHEME.fullmatch(text):
        raise ConfigError("this is neither a path nor a URL; remove what stands before the scheme, such as a space")
    text = _CACHES.sub("", text) if "://" in text else text
    scheme, path = _split(text)
    options = _options_for(text, options)
    if scheme not in _NEARBY:
        return _open_remote(scheme, path, text, options)
    if options:
        raise ConfigError(f"local and memory stores take no storage_options; remove {', '.join(options)}")
    if scheme == "memory":
        if not path.strip("/"):
            raise ConfigError("a memory store needs a name, as in memory://scan")
        return MemoryStore(f"memory://{path.strip('/')}")
    if path != text:
        path = system.path_in_url(unquote(re.sub("^localhost/", "/", path)))
    # Resolve symbolic links, so that a target that links to its own source is recognised as the same folder.
    return LocalStore(system.real_path(os.path.expanduser(path)), durable)


def shared_options(
    options: StorageOptions | None, target: object, *others: object
) -> Callable[[object], StorageOptions | None]:
    """A function that gives the `storage_options` for each URL of one call, so no service gets another's credentials.

    Options that are not keyed by scheme go to the target's kind of store. If the target is not remote, they go to the
    only remote kind among the other URLs.
    """
    if _is_by_scheme(options) or not options:
        return lambda _: options
    owners = {_remote_scheme(target)} - {None} or set(map(_remote_scheme, others)) - {None}
    if len(owners) > 1:
        example = ", ".join(f"{owner!r}: {{...}}" for owner in sorted(map(str, owners)))
        raise ConfigError(f"storage_options could be for several stores; give them by scheme, as {{{example}}}")
    return lambda url: options if _remote_scheme(url) in owners else None


def _remote_scheme(url: object) -> str | None:
    scheme = _split(url)[0] if isinstance(url, str) else "file"
    return None if scheme in _NEARBY else scheme


def _is_by_scheme(options: StorageOptions | None) -> bool:
    """Whether the options are like {"gs": {...}, "s3": {...}}, rather than those of one store."""
    if options is not None and not (isinstance(options, Mapping) and all(isinstance(name, str) for name in options)):
        raise ConfigError(f"storage_options must be a dict of names and values, not {type(options).__name__}")
    if not all(re.fullmatch(r"[\w+-]+", name) for name in options or ()):
        raise ConfigError("a name in storage_options is not a plain word; in YAML, put a space after each colon")
    if not options or not all(isinstance(value, Mapping) for value in options.values()):
        return False
    import fsspec

    return {*fsspec.available_protocols(), *fsspec.registry}.issuperset(options)


def _options_for(url: str, options: StorageOptions | None) -> StorageOptions:
    scheme = _split(url)[0]
    if not _is_by_scheme(options) or not options or (scheme not in ("gs", "s3", "http", *_NEARBY) and "::" in url):
        return options or {}  # fsspec itself hands each link of a chain its options.
    return next((own for name, own in options.items() if _SAME.get(name, name) == scheme), {})


def _split(url: str) -> tuple[str, str]:
    match = _SCHEME.fullmatch(_CACHES.sub("", url))
    scheme, path = (match[1].lower(), match[2]) if match and not system.has_drive(url) else ("", url)
    return _SAME.get(scheme, scheme), path


def _open_remote(scheme: str, path: str, url: str, options: StorageOptions) -> Store:
    if scheme == "gs":
        require("gcsfs", "gcs", "A gs:// URL")
        from arrayflow.stores.gcs import GcsStore

        return GcsStore(path, options)
    if scheme == "s3":
        require("s3fs", "s3", "An s3:// URL")
        from arrayflow.stores.s3 import S3Store

        return S3Store(path, options)
    if scheme == "http":
        from arrayflow.stores.http import HttpStore

        return HttpStore(url, options)
    from arrayflow.stores.generic import GenericStore

    return GenericStore(url, options, open_store)
