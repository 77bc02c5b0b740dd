"""Slices of an object as HTTP ranges, and the part of a reply that answers them."""

from __future__ import annotations

import re

from arrayflow.stores.connection import BROKEN, BadReply

UNSATISFIABLE = 416


def is_empty(span: slice | None) -> bool:
    return span is not None and span.stop is not None and 0 <= span.stop <= (span.start or 0)


def range_header(span: slice | None) -> dict[str, str]:
    if span is None or (not span.start and span.stop is None):
        return {}
    start = span.start or 0
    last = "" if span.stop is None or span.stop < 0 else span.stop - 1
    return {"Range": f"bytes={start}" if start < 0 else f"bytes={start}-{last}"}


def wanted_part(body: bytes, content_range: str | None, span: slice | None) -> tuple[int, bytes]:
    """The object's size, and its `span`. A server may send more than it was asked for, but never less."""
    first, size = 0, len(body)
    if content_range is not None and not content_range.endswith("/0"):  # MinIO's "bytes 0--1/0" is an empty object.
        match = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", content_range.strip())
        if match is None:
            raise BadReply(BROKEN, f"the reply has the range {content_range!r}, with no size")
        first, size = map(int, match.groups())
    start, stop, _ = (span or slice(None)).indices(size)
    if start < stop and not first <= start <= stop <= first + len(body):
        raise BadReply(BROKEN, f"the reply lacks some of the bytes {start} to {stop}")
    return size, body[start - first : stop - first] if start < stop else b""
