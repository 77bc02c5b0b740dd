"""Google Cloud Storage, through gcsfs and the JSON API. A version is an object's generation."""

from __future__ import annotations

import inspect
import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import fsspec.config
import google.auth.exceptions
import requests
from gcsfs.core import GCSFileSystem
from gcsfs.retry import GenerationMismatchError, HttpError

from arrayflow.errors import ConflictError
from arrayflow.stores import retry
from arrayflow.stores.base import Buffer, Entry, Version
from arrayflow.stores.bucket import BucketStore, Metadata, Page
from arrayflow.stores.link import BROKEN, TRANSIENT, BadReply, Link
from arrayflow.stores.ranges import UNSATISFIABLE, range_header, wanted_part


class _Client(GCSFileSystem):  # type: ignore[misc]
    """Not gcsfs's default class, which calls a gRPC control API as well."""

    async def _request(self, *arguments: Any, data: Any = None, **options: Any) -> Any:
        # gcsfs's own retries have no switch. They would wait for up to 35 s inside each of ours, and log tracebacks.
        once = inspect.unwrap(GCSFileSystem._request)
        # aiohttp sends a file in pieces, and warns of large plain bytes.
        return await once(self, *arguments, data=io.BytesIO(data) if len(data or "") > 2**20 else data, **options)


async def _raise_if_transient(reply: Any) -> None:
    """gcsfs would take a 499 for success, and a 503 that has the word "invalid" for a bad request."""
    if reply.status in TRANSIENT:
        raise BadReply(reply.status, (await reply.read())[:1000].decode(errors="replace"))


class _GcsLink(Link):
    denied_advice = "check which account is logged in or is named by storage_options={'token': ...}, and its roles"

    def connect(self) -> Any:
        fixed = {"use_listings_cache": False, "skip_instance_cache": True, "version_aware": False}
        options = fsspec.config.apply_config(GCSFileSystem, self.options)
        session = {**(options.get("session_kwargs") or {}), "raise_for_status": _raise_if_transient}
        return _Client(**{**options, **fixed, "asynchronous": False, "session_kwargs": session})

    def status(self, error: Exception) -> int:
        if isinstance(error, HttpError):
            # A token that could not be renewed is reported as 401, even if the token server was only busy.
            return BROKEN if getattr(error.__cause__, "retryable", False) else int(error.code or BROKEN)
        if isinstance(error, FileNotFoundError) and error.errno is None:
            return 404
        if isinstance(error, FileExistsError | GenerationMismatchError):
            return 412
        if isinstance(error, requests.ConnectionError | requests.Timeout | google.auth.exceptions.TransportError):
            return BROKEN
        return 403 if str(error).startswith("Forbidden") else super().status(error)


class GcsStore(BucketStore):
    scheme = "gs"

    def __init__(self, location: str, options: Mapping[str, Any]) -> None:
        super().__init__(_GcsLink(options), location)
        self.service = str(options.get("endpoint_url") or "")

    @contextmanager
    def editing(self, key: str) -> Iterator[Entry]:
        # A download does not bring the object's metadata, so the two are matched by their generation.
        for _ in retry.attempts():
            head = self.head(key)
            found = self.get(key) if head.version else head
            if found.version == head.version:
                yield found._replace(tag=head.tag)
                return
        raise ConflictError(f"other writers kept changing {self.locate(key)}; give each writer whole chunks or shards")

    def _download(self, key: str, span: slice | None) -> Entry | int:
        def request(client: Any) -> Entry:
            # An object that is stored gzipped then arrives whole and inflated, whatever the range.
            asked = {"Accept-Encoding": "identity", **range_header(span)}
            headers, body = client.call("GET", client.url(f"{self._bucket}/{self._name(key)}"), headers=asked)
            if "x-goog-generation" not in headers:
                raise BadReply(BROKEN, "the reply names no generation")
            size, data = wanted_part(body, headers.get("Content-Range"), span)
            as_stored = headers.get("x-goog-stored-content-encoding", "identity") == "identity"
            if as_stored and size != int(headers.get("x-goog-stored-content-length", size)):
                raise BadReply(BROKEN, "the reply was cut off")
            return Entry(headers["x-goog-generation"], size, None, data)

        return self._link.send("read", self.locate(key), request, (404, UNSATISFIABLE)) if self._name(key) else 404

    def _stat(self, key: str) -> tuple[Version, int, Metadata] | None:
        def request(client: Any) -> tuple[Version, int, Metadata]:
            found = client.call("GET", self._resource(key), fields="generation,size,metadata", json_out=True)
            return str(found["generation"]), int(found["size"]), found.get("metadata") or {}

        found = self._link.send("read", self.locate(key), request, (404,))
        return None if isinstance(found, int) else found

    def _upload(self, key: str, data: Buffer, expect: Version, metadata: Metadata) -> Version | None:
        def request(client: Any) -> Version:
            # In one request at any size: an upload in parts does not say which generation it made.
            options = {"if_generation_match": int(expect or 0), "metadata": dict(metadata), "chunksize": sys.maxsize}
            return str(client.pipe_file(f"{self._bucket}/{self._name(key)}", data, **options)["generation"])

        if expect and not expect.isdigit():
            return None
        made = self._link.send("write", self.locate(key), request, (404, 412))
        if made == 404 and not expect:
            raise self._no_bucket()
        return None if isinstance(made, int) else made

    def _remove(self, key: str, expect: Version | None) -> bool:
        def request(client: Any) -> None:
            client.call("DELETE", self._resource(key), ifGenerationMatch=expect)

        return self._link.send("delete", self.locate(key), request, (404, 412)) is None

    def _page(self, prefix: str, *, size: int, after: str = "", token: str | None = None, flat: bool = True) -> Page:
        def request(client: Any) -> Page:
            found = client.call(
                "GET",
                f"b/{self._bucket}/o",
                prefix=prefix or None,
                delimiter=None if flat else "/",
                startOffset=after or None,
                maxResults=size,
                pageToken=token,
                fields="items(name,generation),prefixes,nextPageToken",
                json_out=True,
            )
            objects = {item["name"]: str(item["generation"]) for item in found.get("items", ())}
            return Page(objects, found.get("prefixes", []), found.get("nextPageToken"))

        page = self._link.send("list", f"{self._root}/{prefix}", request, (404,))
        if isinstance(page, int):
            raise self._no_bucket()
        return page

    def _resource(self, key: str) -> str:
        return f"b/{self._bucket}/o/{quote(self._name(key), safe='')}"
