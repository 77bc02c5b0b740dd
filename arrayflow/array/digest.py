"""The one hash, for contents and for names."""

from __future__ import annotations

import xxhash

from arrayflow.stores import Buffer


def checksum(data: Buffer) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest(*parts: object) -> str:
    """The hash of values whose repr is the same in every process."""
    return checksum(repr(parts).encode(errors="surrogatepass"))
