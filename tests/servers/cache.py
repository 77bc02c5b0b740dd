"""The cache in front of public objects on Cloud Storage."""

import threading

_MOST_REPLIES, _MOST_BYTES = 4096, 2**25


class Cache:
    """Repeats the successful reply to a URL, whatever the request's Cache-Control says. The oldest replies go first."""

    def __init__(self):
        self.cacheable = 0  # replies that were kept
        self.hits = 0  # requests that were answered with a kept reply
        self._replies, self._bytes, self._lock = {}, 0, threading.Lock()

    def answer(self, request, origin):
        """The kept reply to this request, or else the one that the function `origin` gives for it."""
        if request.method not in ("GET", "HEAD"):
            return origin(request)
        key = request.method, request.target, request.headers.get("Range"), request.headers.get("Accept-Encoding")
        with self._lock:
            if key in self._replies:
                self.hits += 1
                return self._replies[key]
        status, _, body = reply = origin(request)
        with self._lock:
            if status in (200, 206) and key not in self._replies:
                self.cacheable += 1
                self._replies[key] = reply
                self._bytes += len(body)
            while len(self._replies) > _MOST_REPLIES or self._bytes > _MOST_BYTES:
                self._bytes -= len(self._replies.pop(next(iter(self._replies)))[2])
        return reply
