"""Keeps credentials out of text that users and logs see."""

from __future__ import annotations

import json
import logging
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote

HIDDEN = "***"

_USER = re.compile(r"(?<=://)[^/]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*", re.IGNORECASE)
_HEADER = re.compile(r"\b(Bearer |Basic (?![A-Z]?[a-z]+(?![\w+/=]))|Credential=|Signature=)[^\s,'\"<]+")
_PUBLIC_OPTIONS = {"endpoint_url", "host", "port", "project", "region_name", "protocol", "target_protocol"}
_PUBLIC_VALUES = {"anon", "browser", "cache", "cloud", "google_default"}
_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_CLIENTS = ("aiobotocore", "aiohttp", "botocore", "fsspec", "gcsfs", "google", "s3fs", "urllib3")

_SECRET_NAME = re.compile(r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|(TOKEN|KEY|_PASS|_PWD)S?(?![A-Z])", re.IGNORECASE)
_LEAST_SECRET = 6  # A shorter value of such a variable is a setting, such as USE_TOKEN=false.
_SECRET_FIELDS = ("token", "refresh_token", "client_secret")  # of google-auth's credentials

# Other libraries quote a URL without its scheme, or with a password that is not %-encoded.
_LOOSE_URL = re.compile(r"(?<=\S)\?[\w.-]+=[^\s'\"]*|(?<=://)[^\s/:@]*:\S{0,200}@")

_known: deque[object] = deque(maxlen=256)
_in_request = ContextVar("in_request", default=False)


def guard_logs() -> None:
    """Drop the clients' debug records of our requests, which hold signed headers. Other users' records stay."""
    for name, logger in logging.root.manager.loggerDict.copy().items():
        if name.partition(".")[0] in _CLIENTS and isinstance(logger, logging.Logger):
            logger.addFilter(_is_harmless)


@contextmanager
def own_request() -> Iterator[None]:
    before = _in_request.set(True)
    try:
        yield
    finally:
        _in_request.reset(before)


def _is_harmless(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG or not _in_request.get()


def public_url(url: str) -> str:
    """The URL without its user, password and query."""
    return _QUERY.sub(r"\1", _USER.sub("", url))


def redact(text: str, *private: Any) -> str:
    """`text` without anything that looks like a credential, and without any text that `private` holds."""
    secrets = {*_texts(private), *(os.environ.get(name, "") for name in _VARIABLES)} - _PUBLIC_VALUES
    for secret in list(secrets):
        secrets |= {quote(secret, safe="", errors="replace"), repr(secret)[1:-1], json.dumps(secret)[1:-1]}
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        # A short one counts only as a word, or it would be found inside others.
        text = re.sub(re.escape(secret) if len(secret) > 7 else rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
    text = re.sub(r"://\S*", lambda url: public_url(url[0]), text)
    return _HEADER.sub(rf"\1{HIDDEN}", text)


def remember(*private: Any) -> None:
    """Have `redact_all` hide the text that these options hold, now or once their tokens have been renewed."""
    _known.append([list(_texts(private)), private])


def redact_all(text: str) -> str:
    """`redact` for text from anywhere: it hides the options of every store that this process has used.

    It also hides the values of environment variables that are named like credentials.
    """
    named = [value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) >= _LEAST_SECRET]
    return _LOOSE_URL.sub("", redact(text, list(_known), named))


def _texts(value: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif isinstance(value, Mapping):
        yield from _texts(
            [item for name, item in value.items() if name not in _PUBLIC_OPTIONS or "@" in str(item)], depth
        )
    elif isinstance(value, list | tuple) and depth < 16:
        for item in value:
            yield from _texts(item, depth + 1)
    else:
        yield from (held for name in _SECRET_FIELDS if isinstance(held := getattr(value, name, None), str))
