"""Google Cloud Storage, through its JSON API. A version is an object's generation."""

from __future__ import annotations

import gzip
import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

from arrayflow.errors import ConflictError, CorruptDataError
from arrayflow.stores import retry
from arrayflow.stores.base import NOTHING, Buffer, Entry, Version
from arrayflow.stores.bucket import BucketStore, Metadata, Page
from arrayflow.stores.connection import BROKEN, BadReply
from arrayflow.stores.gcs_connection import GcsConnection, call
from arrayflow.stores.gcs_transfer import check, crc32c, sent_encoding, stored_encoding
from arrayflow.stores.inflating import ENCODINGS, inflate, inflated
from arrayflow.stores.ranges import UNSATISFIABLE, range_header, wanted_part


class GcsStore(BucketStore):
    """For an object that is stored with a Content-Encoding, this store reports the inflated bytes and size."""

    scheme = "gs"
    _sorts = True

    def __init__(self, location: str, options: Mapping[str, Any]) -> None:
        super().__init__(GcsConnection(options), location)
        self.service = str(options.get("endpoint_url") or "")

    def head(self, key: str) -> Entry:
        for _ in retry.attempts():
            head = super().head(key)
            if not self._encoding(key, head.version):
                return head
            # GCS knows only the stored size. If the object does not inflate, report that size, so that the object can
            # still be replaced.
            with suppress(CorruptDataError):
                whole = self._copy(key, head.version)
                if whole.version != head.version:
                    continue
                head = head._replace(size=whole.size)
            return head
        raise self._kept_changing(key)

    @contextmanager
    def editing(self, key: str) -> Iterator[Entry]:
        # A download does not bring the object's metadata, so the two are matched by their generation.
        for _ in retry.attempts():
            head = super().head(key)
            found = self.get(key) if head.version else head
            if found.version == head.version:
                yield found._replace(tag=head.tag)
                return
        raise self._kept_changing(key)

    def _download(self, key: str, span: slice | None) -> Entry | int:
        if not self._name(key):
            return 404
        # A range of an encoded object is cut from an inflated copy, after checking that the copy is still current.
        was_encoded = span is not None and self._encoding(key)
        if not was_encoded or not self._encoding(key, version := self._version(key)):
            found = self._get(key, span)
            if not isinstance(found, Version):
                return found
            version = found
        whole = self._copy(key, version)
        return whole._replace(data=whole.data[span or slice(None)])

    def _get(self, key: str, span: slice | None) -> Entry | int | Version:
        """Download once. If the reply is only a part of a compressed stream, return just the object's version."""

        def request(client: Any) -> Entry | Version:
            # Without this header GCS would inflate the object itself, and its checksum would no longer apply.
            asked = {"Accept-Encoding": "gzip", **range_header(span)}
            headers, body = call(client, "GET", f"/download{self._resource(key)}", {"alt": "media"}, asked)
            if "x-goog-generation" not in headers:
                raise BadReply(BROKEN, "the reply names no generation")
            version, part, encoding = headers["x-goog-generation"], headers.get("Content-Range"), sent_encoding(headers)
            inflated.note(self._where(key), version, stored_encoding(headers))
            if part is None or part == f"bytes 0-{len(body) - 1}/{len(body)}":
                check(headers, body)
                if encoding in ENCODINGS:
                    body, part = inflate(body, encoding, self.locate(key)), None
                if span is not None and stored_encoding(headers) in ENCODINGS:
                    inflated.keep(self._where(key), Entry(version, len(body), None, body))
            elif encoding in ENCODINGS:
                if span is None:
                    raise BadReply(BROKEN, "the server sent a part when asked for the whole")
                return version
            size, data = wanted_part(body, part, span)
            return Entry(version, size, None, data)

        return self._connection.send("read", self.locate(key), request, (404, UNSATISFIABLE))

    def _copy(self, key: str, version: Version) -> Entry:
        """The whole inflated content of an encoded object, at `version` or at a later one."""

        def download() -> Entry:
            found = self._get(key, None)
            return found if isinstance(found, Entry) else NOTHING

        return inflated.copy(self._where(key), version, download)

    def _stat(self, key: str) -> tuple[Version, int, Metadata] | None:
        def request(client: Any) -> tuple[Version, int, Metadata]:
            query = {"fields": "generation,size,metadata,contentEncoding"}
            found = json.loads(call(client, "GET", self._resource(key), query).body)
            inflated.note(self._where(key), str(found["generation"]), (found.get("contentEncoding") or "").lower())
            return str(found["generation"]), int(found["size"]), found.get("metadata") or {}

        found = self._connection.send("read", self.locate(key), request, (404,))
        return None if isinstance(found, int) else found

    def _upload(self, key: str, data: Buffer, expect: Version, metadata: Metadata) -> Version | None:
        if expect and not expect.isdigit():
            return None
        # The commit loop has just looked at the object that it replaces, so that object's encoding is known.
        gzipped = self._encoding(key, expect) == "gzip"
        data = gzip.compress(data, 6, mtime=0) if gzipped else bytes(data)
        resource = {"name": self._name(key), "metadata": dict(metadata), "crc32c": crc32c(data)}
        kind, body = _multipart(resource | ({"contentEncoding": "gzip"} if gzipped else {}), data)
        del data  # The body holds a copy, and a shard may be large.

        def request(client: Any) -> Version:
            path, query = f"/upload{self._resource()}", {"uploadType": "multipart", "ifGenerationMatch": expect or 0}
            return str(json.loads(call(client, "POST", path, query, {"Content-Type": kind}, body).body)["generation"])

        made = self._connection.send("write", self.locate(key), request, (404, 412))
        if made == 404 and not expect:
            raise self._no_bucket()
        return None if isinstance(made, int) else made

    def _remove(self, key: str, expect: Version | None) -> bool:
        def request(client: Any) -> None:
            call(client, "DELETE", self._resource(key), {"ifGenerationMatch": expect})

        return self._connection.send("delete", self.locate(key), request, (404, 412)) is None

    def _page(self, prefix: str, *, size: int, after: str = "", token: str | None = None, flat: bool = True) -> Page:
        query = {
            "prefix": prefix or None,
            "delimiter": None if flat else "/",
            "startOffset": after or None,
            "maxResults": size,
            "pageToken": token,
            "fields": "items(name,generation),prefixes,nextPageToken",
        }

        def request(client: Any) -> Page:
            found = json.loads(call(client, "GET", self._resource(), query).body)
            objects = {item["name"]: str(item["generation"]) for item in found.get("items", ())}
            return Page(objects, found.get("prefixes", []), found.get("nextPageToken"))

        page = self._connection.send("list", f"{self._root}/{prefix}", request, (404,))
        if isinstance(page, int):
            raise self._no_bucket()
        return page

    def _resource(self, key: str | None = None) -> str:
        """The path of an object in the API, or of the bucket's list of objects."""
        objects = f"/storage/v1/b/{self._bucket}/o"
        return objects if key is None else f"{objects}/{quote(self._name(key), safe='')}"

    def _where(self, key: str) -> tuple[str, str]:
        return self.service, self.locate(key)

    def _encoding(self, key: str, version: Version | None = None) -> str:
        return inflated.encoding(self._where(key), version)

    def _kept_changing(self, key: str) -> ConflictError:
        return ConflictError(f"other writers kept changing {self.locate(key)}; give each writer whole chunks or shards")


def _multipart(resource: Mapping[str, object], data: bytes) -> tuple[str, bytes]:
    """The Content-Type and the body of a request that uploads an object's metadata and bytes together."""
    boundary = uuid.uuid4().hex
    start = (
        f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{json.dumps(resource)}\r\n"
        f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
    )
    return f'multipart/related; boundary="{boundary}"', b"".join((start.encode(), data, f"\r\n--{boundary}--".encode()))
