"""Ensures that a download from Google Cloud Storage is current and undamaged, by its JSON API or by a plain URL."""

from __future__ import annotations

import base64
import re
import uuid
from collections.abc import Mapping

import google_crc32c

from arrayflow.stores.connection import BROKEN, BadReply


def unique_query() -> dict[str, str]:
    """A parameter that makes a URL unique. GCS caches a public object by URL, whatever the request's headers say."""
    return {"arrayflow": uuid.uuid4().hex}


def crc32c(data: bytes) -> str:
    """The checksum in the form that GCS uses."""
    return base64.b64encode(google_crc32c.value(data).to_bytes(4, "big")).decode()


def stored_encoding(headers: Mapping[str, str]) -> str:
    return headers.get("x-goog-stored-content-encoding", "identity").lower()


def sent_encoding(headers: Mapping[str, str]) -> str:
    return headers.get("Content-Encoding", "identity").lower()


def check(headers: Mapping[str, str], body: bytes) -> None:
    """Raise BadReply if the body of a whole object differs from the size or the checksum that the reply states."""
    if sent_encoding(headers) != stored_encoding(headers):
        return  # The size and the checksum are those of the stored bytes.
    if len(body) != int(headers.get("x-goog-stored-content-length", len(body))):
        raise BadReply(BROKEN, "the reply was cut off")
    hashes = ",".join(value for name, value in headers.items() if name.lower() == "x-goog-hash")
    if (stated := re.search(r"crc32c=([^,\s]+)", hashes)) and stated[1] != crc32c(body):
        raise BadReply(BROKEN, "the bytes were damaged on the way, since they do not match the object's crc32c")
