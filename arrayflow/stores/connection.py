"""The connection to one remote service: its client, its credentials, and the retries of its requests."""

from __future__ import annotations

import json
import logging
import os
import pickle
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Container, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp
import fsspec.asyn
import fsspec.config

from arrayflow.errors import ArrayflowError, StoreError, TransientError
from arrayflow.stores import retry
from arrayflow.stores.redaction import guard_logs, own_request, redact, remember
from arrayflow.system import on_fork

T = TypeVar("T")

IN_FLIGHT = 32
"""The requests that one read or write has under way at once."""

# Our own statuses, beside those of HTTP: no connection, an incomplete reply, and a request that can never work.
UNREACHED, BROKEN, HOPELESS = 1, 2, 3

BAD_TOKEN = 5
"""An access token was refused or could not be renewed. That may pass, or the credentials may be wrong."""

TRANSIENT = {UNREACHED, BROKEN, 408, 409, 429, 499, 500, 502, 503, 504}
_SETTINGS = ("AWS_", "GOOGLE_", "GCSFS_", "STORAGE_EMULATOR_")
_MOST_CLIENTS = 64

_log = logging.getLogger("arrayflow")
_slots: dict[object, _Slot] = {}
_lock = threading.Lock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


on_fork(after_in_child=_renew_lock)


class BadReply(Exception):
    def __init__(self, status: int, text: str = "") -> None:
        super().__init__(text)
        self.status = status


@dataclass
class _Slot:
    """The client that all connections of one process share if their options are equal."""

    options: Mapping[str, Any]
    client: Any = None
    credentials_work: bool | None = None  # None until a request has shown it


class Connection(ABC):
    """Sends the requests of all stores from one opened URL. It pickles as its options, and survives a fork."""

    denied_advice = "check the credentials in storage_options, and what they may do"

    def __init__(self, options: Mapping[str, Any], *secrets: str) -> None:
        self.options, self._secrets = dict(options), secrets
        self._reached = False
        self._credentials_work = False  # This is pickled, so a worker knows it before its first request.
        self._gave_up: float | None = None
        self._held: tuple[int, _Slot] | None = None

    @abstractmethod
    def connect(self) -> Any:
        """A new fsspec file system that caches nothing and retries nothing."""

    def stamp(self) -> object:
        """A value whose change, like a change of the options, means that a new client is needed."""
        return None

    def renew(self) -> None:
        self._held = None

    def is_signed_in(self, client: Any) -> bool:
        """Whether the client sends credentials of a kind that a server may refuse for a while and then accept."""
        return False

    def needs_reconnecting(self, client: Any) -> bool:
        """Whether a new client may find better credentials than this one, whose request was refused for them."""
        return False

    def status(self, error: Exception) -> int:
        """The HTTP status behind an error, or one of our own statuses if the server gave none."""
        if isinstance(error, BadReply):
            return error.status
        if isinstance(error, aiohttp.ClientSSLError):
            return HOPELESS
        if isinstance(error, aiohttp.ClientConnectorError | ConnectionRefusedError):
            return UNREACHED
        broken = aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | ConnectionError | TimeoutError
        return BROKEN if isinstance(error, broken | json.JSONDecodeError) else HOPELESS

    def send(self, action: str, url: str, request: Callable[[Any], T], answers: Container[int] = ()) -> T | int:
        """Call `request` with the client, with retries. If it fails with a status in `answers`, return that status.

        Credentials that have worked before are retried until the policy's deadline. Otherwise a BAD_TOKEN gets only the
        policy's least number of tries, and a 401, which means that there are no credentials, gets one try.
        """
        started, slot = time.monotonic(), self._slot()
        trusted = self._credentials_work if slot.credentials_work is None else slot.credentials_work
        for attempt in retry.attempts():
            if attempt:
                retry.announce()
            client = None
            try:
                with own_request():
                    result = request(client := self._client(slot))
            except ArrayflowError:
                raise
            except Exception as error:
                # Only its text is kept: the exception may hold the request, with its credentials.
                status, text = self.status(error), str(error) or type(error).__name__
            else:
                self._note_accepted(slot, client)
                return result
            self._reached |= status not in (UNREACHED, HOPELESS)
            if status in answers:
                self._note_accepted(slot, client)
                return status
            if refused := status == BAD_TOKEN or (status == 401 and trusted):
                self._reconnect(slot, client)
            elif status not in TRANSIENT:
                advice = self.denied_advice if status in (401, 403) else "check the URL and storage_options"
                raise StoreError(f"cannot {action} {url}: {self._explain(status, text)}; {advice}")
            if attempt + 1 >= retry.POLICY.least and not (self._is_worth_waiting() and (trusted or not refused)):
                break
            if _log.isEnabledFor(logging.INFO):
                _log.info("try %d to %s %s failed: %s", attempt + 1, action, url, self._explain(status, text))
        else:
            self._gave_up = time.monotonic()
        waited = f"{time.monotonic() - started:.0f} s"
        if self._gave_up is not None and time.monotonic() - started < retry.POLICY.seconds:
            waited += f", and an earlier request's {retry.POLICY.seconds:g} s"
        advice = f"try again later, or raise {retry.SETTING}" if self._reached else "check the address and the network"
        if refused:
            # No other request of this process waits for these credentials, until they have worked again.
            slot.credentials_work, advice = False, self.denied_advice
        problem = self._explain(status, text)
        raise TransientError(f"cannot {action} {url}: {problem}, after {attempt + 1} tries in {waited}; {advice}")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held": None, "_gave_up": None}

    def _is_worth_waiting(self) -> bool:
        """Whether to retry until the deadline.

        That is pointless for an address that has never answered. It is also skipped just after another request has
        waited in vain, so that a long outage does not make every request wait.
        """
        return self._reached and (self._gave_up is None or time.monotonic() > self._gave_up + retry.POLICY.seconds)

    def _explain(self, status: int, text: str) -> str:
        text = " ".join(redact(text, self.options, self._secrets, fsspec.config.conf).split())[:300]
        if status < 100:
            return text
        phrase = next((known.phrase for known in HTTPStatus if known == status), "")
        return f"the server answered {status} {phrase}" + (f" ({text})" if text else "")

    def _note_accepted(self, slot: _Slot, client: Any) -> None:
        self._reached = True
        if client is not None and self.is_signed_in(client):
            self._credentials_work = slot.credentials_work = True

    def _slot(self) -> _Slot:
        held = self._held
        if held is None or held[0] != os.getpid():
            settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
            key = (
                os.getpid(),
                type(self),
                self.stamp(),
                _frozen([self.options, self._secrets, settings, fsspec.config.conf]),
            )
            with _lock:
                held = self._held = os.getpid(), _slots.setdefault(key, _Slot(self.options))
                if len(_slots) > _MOST_CLIENTS:
                    del _slots[next(iter(_slots))]
        return held[1]

    def _client(self, slot: _Slot) -> Any:
        if (client := slot.client) is None:
            with _lock:
                if slot.client is None:
                    guard_logs()
                    remember(self.options, self._secrets, fsspec.config.conf)
                    slot.client = self.connect()
                client = slot.client
        return client

    def _reconnect(self, slot: _Slot, client: Any) -> None:
        """Have the next try make a new client. Requests that fail together replace their client only once."""
        if client is not None and self.needs_reconnecting(client):
            with _lock:
                if slot.client is client:
                    slot.client = None


def awaited(request: Callable[[Any], Awaitable[T]]) -> Callable[[Any], T]:
    """A request that runs on the client's event loop."""
    return lambda client: fsspec.asyn.sync(client.loop, request, client)


def _frozen(value: object) -> object:
    try:
        return pickle.dumps(value)
    except Exception:
        return repr(value)  # The slot keeps the options alive, so no other object can get an address in this text.
