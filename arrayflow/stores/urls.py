"""From a URL or path to its store."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from arrayflow.errors import ConfigError
from arrayflow.stores.base import Store
from arrayflow.stores.local import LocalStore
from arrayflow.stores.memory import MemoryStore

Location = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)


def open_store(url: Location, *, durable: bool = True, options: Mapping[str, Any] | None = None) -> Store:
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigError(f"{url!r} is not a path or URL; give one such as 'out/raw.zarr'")
    match = _SCHEME.fullmatch(text)
    scheme, path = (match[1].lower(), match[2]) if match else ("", text)
    if scheme not in ("", "file", "memory"):
        raise ConfigError(f"arrayflow has no store for {scheme}:// URLs; use a path, file:// or memory://")
    if options:
        raise ConfigError(f"local and memory stores take no storage_options; remove {', '.join(options)}")
    if scheme == "memory":
        if not path.strip("/"):
            raise ConfigError("a memory store needs a name, as in memory://scan")
        return MemoryStore(f"memory://{path.strip('/')}")
    if scheme == "file":
        path = unquote(re.sub("^localhost/", "/", path))
    # One name for one folder, so that a target cannot hide behind a link to its source.
    return LocalStore(os.path.realpath(os.path.expanduser(path)), durable)
