"""moto and MinIO, each a process of its own behind a proxy that injects faults.

moto has the errors of AWS, but its conditions are not atomic. MinIO's are, but it ignores the condition of a delete
and accepts If-Match on an absent key.
"""

import http.client
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from urllib.parse import urlencode
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from tests.servers.front import BUCKET, Server

KEY, SECRET = "testing-key-id", "testing-secret-key"
_CODES = {403: "AccessDenied", 409: "ConditionalRequestConflict", 429: "TooManyRequests", 503: "SlowDown"}
_XML = "{http://s3.amazonaws.com/doc/2006-03-01/}"


class Proxy:
    """The fault 401 sends ExpiredToken with the status 400, which is how S3 refuses a token that has run out.

    Two attributes make listings like those of directory buckets and of other servers. They work with moto only,
    because they change a signed query.
    """

    def __init__(self, port):
        self.port = port
        self.order = None  # A function of a name, by which listings are sorted in place of the name itself.
        self.start_after = "honoured"  # or "ignored", or "refused" together with a prefix that is not a folder

    def options(self, url):
        return {"endpoint_url": url, "key": KEY, "secret": SECRET, "client_kwargs": {"region_name": "us-east-1"}}

    def describe(self, request):
        if "list-type" in request.query:
            return "list", request.query.get("prefix", "")
        action = {"GET": "read", "HEAD": "stat", "DELETE": "delete"}.get(request.method, "write")
        return action, request.path.removeprefix(f"/{BUCKET}/")

    def error(self, status, request, code=None):
        status, code = (400, "ExpiredToken") if status == 401 else (status, code or _CODES.get(status, "InternalError"))
        # With all that the client sent, as S3 does for a bad signature.
        message = escape(" ".join(request.headers.get(name, "") for name in ("Authorization", "X-Amz-Security-Token")))
        message = f"{code}. {message}"
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        return status, {"Content-Type": "application/xml"}, body.encode()

    def answer(self, request):
        is_usual = request.action != "list" or (self.order, self.start_after) == (None, "honoured")
        return self._forward(request) if is_usual else self._list(request)

    def _list(self, request):
        """Cut a page of our own from the server's whole listing."""
        query = request.query
        after, prefix = query.pop("start-after", ""), query.get("prefix", "")
        if self.start_after == "refused" and (after or prefix.rpartition("/")[2]):
            return self.error(400, request, "InvalidRequest")
        start = int(query.pop("continuation-token", 0))
        stop = start + int(query.get("max-keys", 1000))
        everything = f"{request.path}?{urlencode(query | {'max-keys': 10**6})}"
        status, headers, body = self._forward(replace(request, target=everything))
        page = ElementTree.fromstring(body)
        items = {}
        for kind, field in (("Contents", "Key"), ("CommonPrefixes", "Prefix")):
            for item in page.findall(_XML + kind):
                page.remove(item)
                items[item.findtext(_XML + field)] = item
        names = sorted((name for name in items if name > after or self.start_after == "ignored"), key=self.order)
        page.extend(items[name] for name in names[start:stop])
        if stop < len(names):
            page.find(f"{_XML}IsTruncated").text = "true"
            ElementTree.SubElement(page, f"{_XML}NextContinuationToken").text = str(stop)
        return status, headers, ElementTree.tostring(page)

    def _forward(self, request):
        # The Host header stays, because it is signed.
        headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(request.method, request.target, request.body or None, headers)
            reply = connection.getresponse()
            dropped = {"connection", "transfer-encoding", *(["content-length"] if request.method != "HEAD" else [])}
            kept = {name.title(): value for name, value in reply.getheaders() if name.lower() not in dropped}
            return reply.status, kept, reply.read()


def moto():
    port = free_port()
    return _serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, {})


def minio(folder):
    port = free_port()
    addresses = ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{free_port()}"]
    settings = {f"MINIO_{name}": "off" for name in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")}
    settings |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    return _serving(["minio", "server", f"{folder}/data", *addresses], port, settings)


@contextmanager
def _serving(command, port, settings):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | settings, **quiet) as process, Server(Proxy(port)) as server:
        try:
            _make_bucket(process, port)
            yield server
        finally:
            process.kill()


def _make_bucket(process, port):
    import botocore.config
    import botocore.exceptions
    import botocore.session

    once = botocore.config.Config(retries={"total_max_attempts": 1})
    login = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}
    deadline = time.monotonic() + 120
    with closing(botocore.session.get_session().create_client("s3", "us-east-1", config=once, **login)) as client:
        while True:
            try:
                return client.create_bucket(Bucket=BUCKET)
            except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
