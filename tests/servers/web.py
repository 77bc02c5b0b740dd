"""A web server for a folder, with the habits of real ones to switch on."""

import gzip
import hashlib
from email.utils import formatdate
from pathlib import Path

from tests.servers.front import ranged


class Web:
    def __init__(self, folder, *, ranges=True, validator="ETag", head=True, compress=False, admit=lambda request: True):
        self.folder, self.ranges, self.validator, self.head = Path(folder).resolve(), ranges, validator, head
        self.compress, self.admit = compress, admit

    def options(self, url):
        return {}

    def describe(self, request):
        return {"GET": "read", "HEAD": "stat"}.get(request.method, "write"), request.path.lstrip("/")

    def error(self, status, request):
        return status, {}, f"{request.target}\n{request.headers}".encode()

    def answer(self, request):
        path = self.folder / request.name
        if request.action == "write" or (request.action == "stat" and not self.head):
            return self.error(405, request)
        if not self.admit(request):
            return self.error(401, request)
        if not path.is_file() or not path.resolve().is_relative_to(self.folder):
            return self.error(404, request)
        data = path.read_bytes()
        validators = {
            "ETag": f'"{hashlib.md5(data).hexdigest()}"',
            "Last-Modified": formatdate(path.stat().st_mtime, usegmt=True),
        }
        headers = {self.validator: validators[self.validator]} if self.validator else {}
        if self.compress:  # Stored that way, so whatever the client accepts.
            data, headers["Content-Encoding"] = gzip.compress(data, mtime=0), "gzip"
        return (ranged(request, headers, data) if self.ranges else (200, headers, data)) or self.error(416, request)
