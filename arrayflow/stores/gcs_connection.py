"""Requests to the JSON API of Google Cloud Storage. gcsfs provides the credentials, the endpoint and the session.

The requests do not go through gcsfs's `call`. It retries by its own policy, inflates replies before their checksum
can be checked, and loses the status of some errors.
"""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import fsspec.asyn
import fsspec.config
import google.auth.exceptions as auth
import google.auth.transport.requests
import requests
from gcsfs.core import GCSFileSystem
from yarl import URL

from arrayflow.stores.connection import BAD_TOKEN, BROKEN, BadReply, Connection
from arrayflow.stores.gcs_transfer import unique_query


class Reply(NamedTuple):
    headers: Mapping[str, str]
    body: bytes  # as it was sent, so perhaps compressed


class GcsConnection(Connection):
    denied_advice = "check which account is logged in or is named by storage_options={'token': ...}, and its roles"

    def connect(self) -> Any:
        fixed = {"use_listings_cache": False, "skip_instance_cache": True, "asynchronous": False}
        try:
            # This is not gcsfs's default class, which calls a gRPC control API as well.
            return GCSFileSystem(**fsspec.config.apply_config(GCSFileSystem, self.options) | fixed)
        except Exception as error:
            if isinstance(cause := error.__cause__ or error, auth.GoogleAuthError):
                raise BadReply(401, f"no credentials were found: {cause}") from None
            raise

    def is_signed_in(self, client: Any) -> bool:
        return client.credentials.credentials is not None

    def needs_reconnecting(self, client: Any) -> bool:
        # gcsfs becomes anonymous for good if the metadata server is busy while it looks for credentials.
        found = client.credentials.credentials
        return bool(client.credentials.token != "anon" if found is None else not found.valid)

    def status(self, error: Exception) -> int:
        if isinstance(error, requests.ConnectionError | requests.Timeout | auth.TransportError):
            return BROKEN
        return super().status(error)


def call(
    client: Any,
    method: str,
    path: str,
    query: Mapping[str, object],
    headers: Mapping[str, str] | None = None,
    body: bytes | None = None,
) -> Reply:
    """Send one request, once. `path` is %-encoded, and parameters that are None are left out of `query`."""
    payer = client.project if client.requester_pays is True else client.requester_pays or None
    query = {**query, "userProject": payer, **(unique_query() if method == "GET" else {})}
    url = URL(str(URL(client.base.removesuffix("/storage/v1/"))).rstrip("/") + path, encoded=True)
    url = url.with_query({name: str(value) for name, value in query.items() if value is not None})
    headers = {"Accept-Encoding": "identity", "User-Agent": "arrayflow", **(headers or {})}
    token = _authorize(client.credentials, headers)

    async def exchange() -> tuple[int, Reply]:
        session = await client._set_session()
        # aiohttp sends a file in pieces, and warns of large plain bytes.
        data = io.BytesIO(body) if body and len(body) > 2**20 else body
        fixed = {"timeout": client.requests_timeout, "auto_decompress": False, "raise_for_status": False}
        async with session.request(method, url, headers=headers, data=data, **fixed) as response:
            return response.status, Reply(response.headers, await response.read())

    status: int
    reply: Reply
    status, reply = fsspec.asyn.sync(client.loop, exchange)
    if status < 300:
        return reply
    message = _message(reply.body)
    if status == 401 and not message.startswith("Anonymous"):
        _refresh(client.credentials, token)
        raise BadReply(BAD_TOKEN, f"the server answered 401 Unauthorized ({message})")
    if status == 400 and "match calculated CRC32C" in message:
        raise BadReply(BROKEN, f"the bytes were damaged on the way ({message})")
    if status == 400 and "requester pays" in message:
        message += " Pass storage_options={'requester_pays': True}."
    raise BadReply(status, message)


def _authorize(login: Any, headers: dict[str, str]) -> object:
    """Add the access token to `headers`, and return it. gcsfs first renews a token that is about to expire."""
    try:
        login.apply(headers)
    except Exception as error:
        cause = error.__cause__
        if not isinstance(cause, auth.RefreshError):
            raise
        # Only some kinds of credentials say that their token server was busy. The others report it as a refusal.
        is_busy = cause.retryable or isinstance(cause.__cause__, auth.TransportError)
        raise BadReply(BROKEN if is_busy else BAD_TOKEN, f"the access token was not renewed: {cause}") from None
    return login.credentials and login.credentials.token


def _refresh(login: Any, refused: object) -> None:
    """Replace an access token that GCS has refused, unless another request has done so.

    If no new token can be had, the old one stays, because GCS may accept it again.
    """
    with login.lock, suppress(auth.GoogleAuthError), requests.Session() as session:
        if login.credentials is not None and login.credentials.token == refused:
            login.credentials.refresh(google.auth.transport.requests.Request(session))


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body[:1000].decode(errors="replace")
