"""JSON documents in a store."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from arrayflow.errors import ConfigError, CorruptDataError
from arrayflow.stores import Store

Document = dict[str, Any]

LIMIT = 64 * 2**20


def parse_document(data: bytes, url: str) -> Document:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CorruptDataError(f"{url} is not valid JSON ({error}); restore it from a copy") from error
    if not isinstance(document, dict):
        raise CorruptDataError(f"{url} does not hold a JSON object; restore it from a copy")
    return document


def read_document(store: Store, key: str) -> Document | None:
    entry = store.get(key, slice(LIMIT))
    if entry.size > LIMIT:
        raise CorruptDataError(f"{store.locate(key)} is over the limit of 64 MiB; move large attributes to arrays")
    return parse_document(entry.data, store.locate(key)) if entry.version else None


def dump_document(document: Document) -> bytes:
    try:
        return json.dumps(document, indent=2, default=_plain).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"attributes must be JSON: numbers, text, lists and dicts ({error})") from error


def _plain(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is none of them")
