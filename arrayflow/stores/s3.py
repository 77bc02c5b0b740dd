"""Amazon S3 and compatible services, through s3fs. A version is an object's ETag."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

import botocore.exceptions as boto
import fsspec.asyn
import fsspec.config
from botocore.parsers import ResponseParserError
from s3fs import S3FileSystem

from arrayflow.errors import StoreError
from arrayflow.stores.base import Buffer, Entry, Version
from arrayflow.stores.bucket import TAG, BucketStore, Metadata, Page
from arrayflow.stores.connection import BAD_TOKEN, BROKEN, HOPELESS, IN_FLIGHT, UNREACHED, Connection
from arrayflow.stores.ranges import UNSATISFIABLE, range_header, wanted_part

MOST_BYTES = 5 * 2**30

_NO_BUCKET = 4
_CODES = {
    "NoSuchBucket": _NO_BUCKET,
    "RequestTimeout": 408,
    **dict.fromkeys(("IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"), BROKEN),
    # The reply to a HEAD has no body, so an expired token shows there only as the status 400.
    **dict.fromkeys(("ExpiredToken", "TokenRefreshRequired", "400"), BAD_TOKEN),
}
_BROKEN = boto.HTTPClientError | boto.IncompleteReadError | boto.FlexibleChecksumError | ResponseParserError


class _S3Connection(Connection):
    denied_advice = (
        "check the credentials, or pass storage_options={'anon': True} for a public bucket; "
        "without s3:ListBucket, S3 answers this for absent objects too"
    )

    def connect(self) -> Any:
        options = fsspec.config.apply_config(S3FileSystem, self.options)
        config = {"max_pool_connections": 4 * IN_FLIGHT, **(options.get("config_kwargs") or {})}
        options["config_kwargs"] = {**config, "retries": {"total_max_attempts": 1}}
        client = S3FileSystem(**options | {"use_listings_cache": False, "skip_instance_cache": True})
        client.retries = 1
        return client

    def is_signed_in(self, client: Any) -> bool:
        return not client.anon

    def needs_reconnecting(self, client: Any) -> bool:
        # botocore reads a file of credentials only once. Keys that were passed as options cannot change.
        return not (client.anon or client.key or client.client_kwargs.get("aws_access_key_id"))

    def status(self, error: Exception) -> int:
        # s3fs turns botocore's errors into OSErrors, by a table that loses the status.
        cause = error if isinstance(error, boto.ClientError) else error.__cause__
        if isinstance(cause, boto.ClientError):
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", HOPELESS)
            return _CODES.get(cause.response.get("Error", {}).get("Code"), int(status))
        if isinstance(error, boto.NoCredentialsError | boto.CredentialRetrievalError):
            return 401
        if isinstance(error, boto.HTTPClientError) and isinstance(error.kwargs.get("error"), ValueError):
            return HOPELESS  # The request could not be formed.
        if isinstance(error, boto.ConnectionError):
            return HOPELESS if isinstance(error, boto.SSLError) else UNREACHED
        return BROKEN if isinstance(error, _BROKEN) else super().status(error)


class S3Store(BucketStore):
    scheme = "s3"
    deletes_conditionally = False  # MinIO, for one, takes the condition and ignores it.
    versions_repeat = True

    def __init__(self, location: str, options: Mapping[str, Any]) -> None:
        super().__init__(_S3Connection(options), location)
        self.service = str(options.get("endpoint_url") or (options.get("client_kwargs") or {}).get("endpoint_url", ""))

    @contextmanager
    def editing(self, key: str) -> Iterator[Entry]:
        yield self._fetch(key, None)

    def _download(self, key: str, span: slice | None) -> Entry | int:
        # Not `cat_file`, which reads a large object in ranges that may come from different versions.
        def request(client: Any) -> Entry:
            reply = client.call_s3("get_object", Bucket=self._bucket, Key=self._name(key), **range_header(span))
            size, data = wanted_part(fsspec.asyn.sync(client.loop, _body, reply), reply.get("ContentRange"), span)
            return Entry(_version(reply), size, _metadata(reply).get(TAG), data)

        return self._send("read", self.locate(key), request, 404, UNSATISFIABLE) if self._name(key) else 404

    def _stat(self, key: str) -> tuple[Version, int, Metadata] | None:
        reply = self._call("read", key, "head_object", {}, 404)
        return None if reply == 404 else (_version(reply), reply["ContentLength"], _metadata(reply))

    def _upload(self, key: str, data: Buffer, expect: Version, metadata: Metadata) -> Version | None:
        # Not `pipe_file`, which drops the condition when it uploads in parts.
        if memoryview(data).nbytes > MOST_BYTES:
            raise StoreError(f"{self.locate(key)} is over S3's limit of 5 GiB for one request; use smaller shards")
        condition = {"IfMatch": f'"{expect}"'} if expect else {"IfNoneMatch": "*"}
        where, body, tries = {"Bucket": self._bucket, "Key": self._name(key)}, bytes(data), itertools.count()

        def request(client: Any) -> Any:
            # A server may refuse a large body by hanging up, which looks like a network fault on every try. So before
            # sending it again, check whether the condition has failed.
            if next(tries) and len(body) > 2**20:
                with suppress(FileNotFoundError):
                    if _version(client.call_s3("head_object", **where)) != expect:
                        return 412
            return client.call_s3("put_object", **where, Body=body, Metadata=dict(metadata), **condition)

        reply = self._send("write", self.locate(key), request, 404, 412)
        return None if isinstance(reply, int) else _version(reply)

    def _remove(self, key: str, expect: Version | None) -> bool:
        condition = {"IfMatch": f'"{expect}"'} if expect else {}
        return not isinstance(self._call("delete", key, "delete_object", condition, 404, 412), int)

    def _page(self, prefix: str, *, size: int, after: str = "", token: str | None = None, flat: bool = True) -> Page:
        optional = {"StartAfter": after, "ContinuationToken": token, "Delimiter": "" if flat else "/"}
        fields = {"Bucket": self._bucket, "Prefix": prefix, "MaxKeys": size} | {k: v for k, v in optional.items() if v}
        reply = self._send("list", f"{self._root}/{prefix}", lambda client: client.call_s3("list_objects_v2", **fields))
        objects = {item["Key"]: _version(item) for item in reply.get("Contents", ())}
        folders = [item["Prefix"] for item in reply.get("CommonPrefixes", ())]
        return Page(objects, folders, reply["NextContinuationToken"] if reply["IsTruncated"] else None)

    def _call(self, action: str, key: str, method: str, fields: dict[str, Any], *answers: int) -> Any:
        fields = {"Bucket": self._bucket, "Key": self._name(key), **fields}
        return self._send(action, self.locate(key), lambda client: client.call_s3(method, **fields), *answers)

    def _send(self, action: str, url: str, request: Callable[[Any], Any], *answers: int) -> Any:
        reply = self._connection.send(action, url, request, (_NO_BUCKET, *answers))
        if reply == _NO_BUCKET:
            raise self._no_bucket()
        return reply


async def _body(reply: Mapping[str, Any]) -> bytes:
    with closing(reply["Body"]) as stream:
        body: bytes = await stream.read()
    return body


def _version(reply: Mapping[str, Any]) -> Version:
    return str(reply["ETag"]).strip('"')


def _metadata(reply: Mapping[str, Any]) -> Metadata:
    return {name.lower(): value for name, value in reply.get("Metadata", {}).items()}
