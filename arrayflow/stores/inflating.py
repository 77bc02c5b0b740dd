"""Objects that are stored with a Content-Encoding, such as gzip. Readers want their inflated bytes."""

from __future__ import annotations

import gzip
import io
import threading
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable

import urllib3

from arrayflow.errors import CorruptDataError, UnsupportedError
from arrayflow.stores.base import Entry, Version
from arrayflow.system import on_fork

ENCODINGS = ("gzip", "deflate", "br", "zstd")
"""The Content-Encodings that are inflated. An object with any other is read as it is stored."""

MOST_BYTES = 2**31
"""The most bytes that one object may inflate to."""

KEPT_BYTES = 2**28
"""The most bytes of inflated objects that a process keeps, not counting the largest object."""

_MOST_KEPT, _MOST_NOTED = 2**10, 2**15


def inflate(data: bytes, encoding: str, url: str) -> bytes:
    if encoding not in urllib3.HTTPResponse.CONTENT_DECODERS:
        raise UnsupportedError(f"{url} has the Content-Encoding {encoding}; install urllib3[brotli,zstd] to read it")
    source, whole = io.BytesIO(data), io.BytesIO()
    # urllib3 reads gzip too, but does not notice that a stream is cut off.
    stream = (
        gzip.GzipFile(fileobj=source)
        if encoding == "gzip"
        else urllib3.HTTPResponse(source, {"Content-Encoding": encoding}, preload_content=False)
    )
    try:
        while whole.write(stream.read(2**20)):
            if whole.tell() > MOST_BYTES:
                raise UnsupportedError(
                    f"{url} inflates to over {MOST_BYTES:,} bytes; store it without a Content-Encoding, so that it "
                    "can be read by ranges"
                )
    except (OSError, EOFError, zlib.error, urllib3.exceptions.HTTPError) as error:
        raise CorruptDataError(
            f"{url} has the Content-Encoding {encoding}, but does not inflate ({error}); restore it, or correct its "
            "metadata"
        ) from error
    return whole.getvalue()


class Inflated:
    """What this process has seen of encoded objects, by a name that differs for each object on each server.

    A part of a compressed stream cannot be inflated, so ranges are cut from a copy of the whole object.
    """

    def __init__(self) -> None:
        self._encodings: OrderedDict[tuple[Hashable, Version | None], str] = OrderedDict()
        self._copies: OrderedDict[Hashable, Entry] = OrderedDict()
        self._renew_locks()
        on_fork(after_in_child=self._renew_locks)

    def note(self, name: Hashable, version: Version, encoding: str) -> None:
        """Remember the encoding that a version of an object was seen with."""
        with self._lock:
            for key in ((name, version), (name, None)):
                self._encodings.pop(key, None)
                if encoding in ENCODINGS:
                    self._encodings[key] = encoding
            while len(self._encodings) > _MOST_NOTED:
                self._encodings.popitem(last=False)

    def encoding(self, name: Hashable, version: Version | None = None) -> str:
        """The encoding of that version, or of the version that was seen last. It is "" if none has been noted."""
        with self._lock:
            return self._encodings.get((name, version), "")

    def copy(self, name: Hashable, version: Version, download: Callable[[], Entry]) -> Entry:
        """The whole object: the kept copy if it is at `version`, or else what `download` gives."""
        with self._lock:
            turn = self._turns.setdefault(name, threading.Lock())
        with turn:  # Readers of other ranges wait for this download, and make none of their own.
            kept = self._copies.get(name)
            whole = kept if kept and kept.version == version else download()
            self.keep(name, whole)
        return whole

    def keep(self, name: Hashable, whole: Entry) -> None:
        """Keep a copy of an inflated object, and drop the least recently used copies to make room."""
        with self._lock:
            is_new = self._copies.pop(name, None) is not whole
            self._copies[name] = whole
            while is_new and self._is_full():
                self._copies.popitem(last=False)

    def _is_full(self) -> bool:
        sizes = [entry.size for entry in self._copies.values()]
        return len(sizes) > _MOST_KEPT or sum(sizes) - max(sizes) > KEPT_BYTES

    def _renew_locks(self) -> None:
        self._lock = threading.Lock()
        self._turns: weakref.WeakValueDictionary[Hashable, threading.Lock] = weakref.WeakValueDictionary()


inflated = Inflated()
