"""Servers for the real clients to talk to, on loopback, with scripted faults."""

from dataclasses import dataclass, field

from tests.servers.front import BUCKET, Request, Server
from tests.servers.gcs import Gcs
from tests.servers.tokens import Tokens
from tests.servers.web import Web

__all__ = ["BUCKET", "OFFLINE", "Gcs", "Place", "Request", "Server", "Tokens", "Web"]

# Without these, cloud clients probe a metadata address, and gcsfs asks Google about any token that it is given.
OFFLINE = {
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GCSFS_NO_TELEMETRY": "true",
    "FETCH_RAW_TOKEN_EXPIRY": "false",
}


@dataclass
class Place:
    kind: str
    url: str
    options: dict = field(default_factory=dict)
    server: Server | None = None
