"""The objects of Cloud Storage's JSON API: get, list, multipart insert and delete, with generation conditions.

A download carries no custom metadata, since the real service does not promise it. Every successful GET is cached by
its URL, as the real service caches the downloads of public objects.
"""

import base64
import bisect
import gzip
import hashlib
import json
import re
import threading
import time
from dataclasses import replace
from typing import NamedTuple

import google_crc32c

from tests.servers.cache import Cache
from tests.servers.front import BUCKET, ranged

_PATH = re.compile(r"(/upload|/download)?/storage/v1/b/([^/]+)/o(?:/(.*))?", re.DOTALL)


class Blob(NamedTuple):
    generation: int
    data: bytes
    fields: dict
    md5: str  # The hashes are taken once, at the upload, so that reading a range costs only that range.
    crc32c: str


class Gcs:
    def __init__(self, tokens=None):
        """With `tokens`, which is a Tokens backend, each request needs an access token that it has issued."""
        self.tokens, self.cache = tokens, Cache()
        self.gzip_ranges = True  # Whether a range of a gzip-encoded object gives compressed bytes, or is ignored.
        self.blobs, self._names, self._generation, self._lock = {}, [], 0, threading.Lock()

    def options(self, url):
        return {"endpoint_url": url, "token": "anon"}

    def describe(self, request):
        match = _PATH.fullmatch(request.path)
        if request.method == "POST":
            return "write", request.query.get("name") or _parts(request)[0]["name"]
        if match is None or not match[3]:
            return "list", request.query.get("prefix", "")
        if request.method == "DELETE":
            return "delete", match[3]
        return "read" if request.query.get("alt") == "media" else "stat", match[3]

    def error(self, status, request, message=None):
        message = message or ("Invalid Credentials" if status == 401 else f"Error {status}.")
        # With all that the client sent, as some proxies do, so that tests see whether errors pass it on.
        message = f"{message} {request.headers.get('Authorization', '')}"
        return _json({"error": {"code": status, "message": message, "errors": [{"message": message}]}}, status)

    def answer(self, request):
        if self.tokens and "Authorization" not in request.headers:
            return self.error(401, request, "Anonymous caller does not have storage.objects.get access.")
        if self.tokens and request.headers["Authorization"].removeprefix("Bearer ") not in self.tokens.valid:
            return self.error(401, request)
        return self.cache.answer(request, self._origin)

    def can_flip(self, request):
        """Whether the request moves all the bytes of an object as they are stored, which its crc32c covers."""
        if request.action == "write":
            return bool(_parts(request)[1])
        blob = self.blobs.get(request.name) if request.action == "read" else None
        return bool(blob and blob.data) and "Range" not in request.headers and not _is_transcoded(request, blob)

    def flip(self, request):
        if request.action == "write":
            last = request.body.rindex(b"\n--") - 1  # The closing boundary follows the object's last byte.
            last -= request.body.partition(b"\n")[0].endswith(b"\r")
            return self.answer(replace(request, body=_flipped(request.body, last)))
        status, headers, body = self.answer(request)
        return status, headers, _flipped(body, len(body) // 2) if status == 200 and body else body

    def _origin(self, request):
        match = _PATH.fullmatch(request.path)
        if match is None or match[2] != BUCKET:
            return self.error(404, request)
        with self._lock:
            if request.action == "list":
                return self._list(request.query)
            blob = self.blobs.get(request.name)
            generation = blob.generation if blob else 0
            if request.action != "write" and (
                not blob or int(request.query.get("generation", generation)) != generation
            ):
                return self.error(404, request)
            if int(request.query.get("ifGenerationMatch", generation)) != generation:
                return self.error(412, request)
            if request.action == "write":
                fields, data = _parts(request)
                if (given := fields.get("crc32c")) not in (None, found := _crc32c(data)):
                    message = f'Provided CRC32C "{given}" doesn\'t match calculated CRC32C "{found}".'
                    return self.error(400, request, message)
                return _json(_resource(request.name, self.store(request.name, data, fields)))
            if request.action == "delete":
                del self.blobs[request.name], self._names[bisect.bisect_left(self._names, request.name)]
                return 204, {}, b""
        return _json(_resource(request.name, blob)) if request.action == "stat" else self._download(request, blob)

    def store(self, name, data, fields=None):
        if name not in self.blobs:
            bisect.insort(self._names, name)
        self._generation = max(self._generation + 1, time.time_ns() // 1000)
        self.blobs[name] = Blob(self._generation, data, fields or {}, _md5(data), _crc32c(data))
        return self.blobs[name]

    def _download(self, request, blob):
        encoding = blob.fields.get("contentEncoding", "identity")
        headers = {
            "x-goog-generation": blob.generation,
            "x-goog-metageneration": 1,
            "x-goog-stored-content-encoding": encoding,
            "x-goog-stored-content-length": len(blob.data),
            # These are of the whole object as it is stored, also in a ranged or inflated reply.
            "x-goog-hash": [f"md5={blob.md5}", f"crc32c={blob.crc32c}"],
        }
        if _is_transcoded(request, blob):
            return 200, headers, gzip.decompress(blob.data)  # Transcoding ignores a range.
        if encoding != "identity":
            headers["Content-Encoding"] = encoding
            if not self.gzip_ranges:
                return 200, headers, blob.data
        return ranged(request, headers, blob.data) or self.error(416, request)

    def _list(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        resume = base64.urlsafe_b64decode(query.get("pageToken", "")).decode()
        position = bisect.bisect_left(self._names, max(prefix, query.get("startOffset", ""), resume))
        items, folders, page = [], [], {"kind": "storage#objects"}
        while position < len(self._names) and (name := self._names[position]).startswith(prefix):
            if len(items) + len(folders) >= min(int(query.get("maxResults", 1000)), 1000):
                page["nextPageToken"] = base64.urlsafe_b64encode(name.encode()).decode()
                break
            if delimiter and delimiter in name[len(prefix) :]:
                folders.append(name[: name.index(delimiter, len(prefix)) + 1])
                position = bisect.bisect_left(self._names, folders[-1] + "\U0010ffff")
            else:
                blob = self.blobs[name]
                brief = {"name": name, "generation": str(blob.generation)}
                items.append(brief if "fields" in query else _resource(name, blob))
                position += 1
        return _json(page | {key: value for key, value in (("items", items), ("prefixes", folders)) if value})


def _is_transcoded(request, blob):
    return blob.fields.get("contentEncoding") == "gzip" and "gzip" not in request.headers.get("Accept-Encoding", "")


def _flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def _crc32c(data):
    return base64.b64encode(google_crc32c.value(data).to_bytes(4, "big")).decode()


def _md5(data):
    return base64.b64encode(hashlib.md5(data).digest()).decode()


def _parts(request):
    """The resource and the bytes of a multipart upload."""
    boundary = re.search(r'boundary="?([^";]+)', request.headers["Content-Type"])[1].encode()
    _, resource, media, _ = request.body.split(b"--" + boundary)
    newline = b"\r\n" if resource.startswith(b"\r\n") else b"\n"
    resource, media = (part.partition(newline * 2)[2].removesuffix(newline) for part in (resource, media))
    return json.loads(resource), media


def _resource(name, blob):
    moment = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(blob.generation // 10**6))
    return {
        **blob.fields,
        "kind": "storage#object",
        "bucket": BUCKET,
        "name": name,
        "generation": str(blob.generation),
        "metageneration": "1",
        "size": str(len(blob.data)),
        "md5Hash": blob.md5,
        "crc32c": blob.crc32c,
        "timeCreated": moment,
        "updated": moment,
    }


def _json(document, status=200):
    return status, {"Content-Type": "application/json; charset=UTF-8"}, json.dumps(document).encode()
