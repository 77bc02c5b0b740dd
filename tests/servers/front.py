"""An HTTP server that logs requests and injects faults, in front of a backend that answers them."""

import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote

BUCKET = "bucket"


@dataclass
class Request:
    method: str
    target: str  # as it was sent
    headers: object
    body: bytes
    name: str = ""  # of the object
    action: str = ""  # read, stat, list, write or delete
    status: int = 0
    sent: int = 0

    @property
    def path(self):
        return unquote(self.target.partition("?")[0])

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))


class Server:
    """A fault is one of:

    - a status, which is sent in place of doing the request;
    - "reset": hang up without doing it;
    - "drop": do it, then hang up with no reply;
    - "cut": do it, and send half of the reply's body, or no reply if it has none;
    - "flip": change one byte of the object that it uploads or downloads. This strikes only the requests for which
      the backend's `can_flip` says that a checksum covers the object. Others are left alone, and are not in `faults`;
    - "slow": do it late, so that later requests overtake it;
    - a function, which gets a function that does the request, and gives the reply or None to hang up.
    """

    SLOW = 0.1

    def __init__(self, backend):
        self.backend, self._lock = backend, threading.Lock()
        self.reset()
        self._http = _Listener(("127.0.0.1", 0), _Handler)
        self._http.front = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self.options = backend.options(self.url)

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def reset(self):
        self.log, self.faults, self.latency, self.most_in_flight = [], [], 0, 0
        self.choose = lambda request: None  # gives the fault for a request that no script takes
        self._scripts, self._in_flight = [], set()

    def inject(self, fault, action=".*", name="", times=1):
        """Fail the next requests whose action matches, and in whose object's name the pattern `name` is found."""
        self._scripts.append([fault, action, name, times])

    def requests(self, action=".*", name=""):
        return [request for request in self.log if _matches(request, action, name)]

    def settle(self):
        """Wait for the requests that killed clients left behind."""
        while self._in_flight:
            time.sleep(0.01)

    def handle(self, request):
        request.action, request.name = self.backend.describe(request)
        with self._lock:
            self.log.append(request)
            self._in_flight.add(id(request))
            self.most_in_flight = max(self.most_in_flight, len(self._in_flight))
            scripts = (s for s in self._scripts if s[3] > 0 and _matches(request, s[1], s[2]))
            script = next((s for s in scripts if self._can_strike(s[0], request)), None)
            if script:
                script[3] -= 1
            fault = script[0] if script else self.choose(request)
            fault = fault if self._can_strike(fault, request) else None
            if fault:
                self.faults.append(fault)
        try:
            if self.latency or fault == "slow":
                time.sleep(self.latency + self.SLOW * (fault == "slow"))
            if isinstance(fault, int):
                return fault, self.backend.error(fault, request)
            if callable(fault):
                return fault, fault(lambda: self.backend.answer(request))
            if fault == "flip":
                return fault, self.backend.flip(request)
            reply = None if fault == "reset" else self.backend.answer(request)
            return fault, None if fault == "drop" or (fault == "cut" and not reply[2]) else reply
        finally:
            self._in_flight.discard(id(request))

    def _can_strike(self, fault, request):
        return fault != "flip" or (hasattr(self.backend, "can_flip") and self.backend.can_flip(request))


def ranged(request, headers, data):
    """The reply to a GET of `data`, or None if its range cannot be satisfied."""
    match = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("Range", ""))
    if match is None:
        return 200, headers, data
    first, last = match.groups()
    start = int(first) if first else max(len(data) - int(last), 0)
    stop = min(int(last) + 1, len(data)) if first and last else len(data)
    if start >= stop:
        return None
    return 206, {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]


def _lines(headers):
    """A header whose value is a list is sent once for each item."""
    return [(name, item) for name, value in headers.items() for item in (value if isinstance(value, list) else [value])]


def _matches(request, action, name):
    return re.fullmatch(action, request.action) and re.search(name, request.name)


class _Listener(ThreadingHTTPServer):
    request_queue_size = 512

    def server_bind(self):
        # HTTPServer's own looks up the host's name.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # The client was killed, or gave up.
            super().handle()

    def _serve(self):
        length = int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, self.headers, self.rfile.read(length))
        fault, reply = self.server.front.handle(request) if len(request.body) == length else (None, None)
        self.close_connection = self.close_connection or reply is None or fault == "cut"
        if reply is None:
            return
        status, headers, body = reply
        head = [f"HTTP/1.1 {status} X", *(f"{k}: {v}" for k, v in _lines({"Content-Length": len(body), **headers}))]
        body = b"" if self.command == "HEAD" else body[: len(body) // 2] if fault == "cut" else body
        request.status, request.sent = status, len(body)
        self.wfile.write("\r\n".join([*head, "", ""]).encode() + body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def log_message(self, *_):
        pass
