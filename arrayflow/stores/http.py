"""A read-only store on a web server. A version is the ETag, or else the date and size, or else a hash."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn
from urllib.parse import quote, unquote, urlencode, urlsplit

import aiohttp
import xxhash
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from arrayflow.errors import ConfigError, StoreError, UnwritableError
from arrayflow.stores import gcs_transfer
from arrayflow.stores.base import ABSENT, NOTHING, Entry, Version
from arrayflow.stores.connection import BROKEN, HOPELESS, BadReply, Connection, awaited
from arrayflow.stores.ranges import UNSATISFIABLE, range_header, wanted_part
from arrayflow.stores.readonly import RefusesWrites
from arrayflow.stores.remote import RemoteStore

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
_PLAIN = "/:@!$&'()*+,;="
_GCS_HOST = re.compile(r"(.+\.)?storage\.googleapis\.com")


class _HttpConnection(Connection):
    denied_advice = (
        "check the credentials in the URL or in storage_options={'headers': ...}; "
        "some servers answer this for absent files too"
    )

    def connect(self) -> Any:
        session = {"timeout": _TIMEOUT, "trust_env": True, **(self.options.get("client_kwargs") or {})}
        return HTTPFileSystem(**{**self.options, "client_kwargs": session, "skip_instance_cache": True})


class HttpStore(RefusesWrites, RemoteStore):
    """The URL's user, password and query go with every request, and are left out of `url`."""

    is_shared = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        try:
            parts = urlsplit(url)
            if not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise ConfigError(
                "the URL has no valid host and port; write it as https://host/path, with any password %-encoded"
            ) from None
        self._query = f"?{quote(parts.query, safe=_PLAIN + '%?')}" if parts.query else ""
        # A signature covers the whole query, so nothing may be added to it.
        is_signed = re.search(r"(^|&)(x-goog-|x-amz-)?signature=", parts.query, re.IGNORECASE)
        self._avoids_cache = bool(_GCS_HOST.fullmatch(parts.hostname)) and not is_signed
        self._login = {}
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        if user or password:
            self._login = {"Authorization": f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"}
        root = f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}"
        super().__init__(_HttpConnection(options, password, parts.query), root, unquote(parts.path))

    @property
    def identity(self) -> str:
        """The URL with a hash of its query. The query may select the data, but may also be a credential."""
        return f"{self.url}?{xxhash.xxh3_128_hexdigest(self._query.encode())}" if self._query else self.url

    def head(self, key: str) -> Entry:
        async def request(client: Any) -> Entry | None:
            async with await self._request(client, "HEAD", key, {}) as reply:
                _check(reply)
                size = None if _is_encoded(reply) else reply.content_length
                return Entry(version, size) if size is not None and (version := _version(reply, size)) else None

        found = self._connection.send("read", self.locate(key), awaited(request), (403, 404, 405, 501))
        if isinstance(found, Entry) or found == 404:
            return found if isinstance(found, Entry) else NOTHING
        # Some servers take no HEAD, or say too little in it. A signed URL is good for one method only.
        found = self._download(key, slice(1))
        found = self._download(key, None) if found == UNSATISFIABLE else found
        return NOTHING if isinstance(found, int) else found._replace(data=b"")

    def walk(self, folder: str = "") -> Iterator[tuple[str, Version]]:
        """HTTP has no listings, so this finds only a file at exactly that path."""
        if version := self.head(folder).version:
            yield folder, version

    def names(self, folder: str = "") -> list[str]:
        raise StoreError(f"cannot list {self.locate(folder)}: HTTP has no listings; give the URL of an array")

    def check_writable(self) -> NoReturn:
        raise UnwritableError(f"{self.url} is served over HTTP, which is read-only; write to a path, gs:// or s3://")

    def _download(self, key: str, span: slice | None) -> Entry | int:
        async def fetch(client: Any, asked: dict[str, str]) -> Entry:
            async with await self._request(client, "GET", key, asked) as reply:
                _check(reply)
                partial = reply.status == 206
                if partial and (_is_encoded(reply) or not _version(reply, 0)):
                    # Fetch the whole file: a part of a compressed one cannot be inflated, and without an ETag or a date
                    # the version is a hash of all the bytes.
                    if not asked:
                        raise BadReply(HOPELESS, "the server sent a part when asked for the whole")
                    return await fetch(client, {})
                body = await reply.read()
                if not partial and not _is_encoded(reply):
                    gcs_transfer.check(reply.headers, body)
                if partial and "Content-Range" not in reply.headers:
                    raise BadReply(BROKEN, "the reply is a part, and does not say which")
                size, data = wanted_part(body, reply.headers["Content-Range"] if partial else None, span)
                return Entry(_version(reply, size) or xxhash.xxh3_128_hexdigest(body), size, None, data)

        request = awaited(lambda client: fetch(client, range_header(span)))
        return self._connection.send("read", self.locate(key), request, (404, UNSATISFIABLE))

    async def _request(self, client: Any, method: str, key: str, headers: dict[str, str]) -> aiohttp.ClientResponse:
        url = URL(str(URL(self._root).with_path("/")) + quote(self._name(key), _PLAIN) + self._query, encoded=True)
        if self._avoids_cache:
            url = URL(f"{url}{'&' if self._query else '?'}{urlencode(gcs_transfer.unique_query())}", encoded=True)
        # Servers give a compressed reply another ETag than a plain one.
        headers = {**self._login, **client.kwargs.get("headers", {}), "Accept-Encoding": "identity", **headers}
        session: aiohttp.ClientSession = await client.set_session()
        return await session.request(method, url, **{**client.kwargs, "headers": headers, "raise_for_status": False})


def _check(reply: aiohttp.ClientResponse) -> None:
    if reply.status not in (200, 203, 206):
        raise BadReply(reply.status)


def _is_encoded(reply: aiohttp.ClientResponse) -> bool:
    return reply.headers.get("Content-Encoding", "identity") != "identity"


def _version(reply: aiohttp.ClientResponse, size: int) -> Version:
    if tag := reply.headers.get("ETag", "").removeprefix("W/").strip('"'):
        return tag
    return f"{reply.headers['Last-Modified']} {size}" if "Last-Modified" in reply.headers else ABSENT
