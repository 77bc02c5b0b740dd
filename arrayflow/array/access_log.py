"""The log of what one read, write or task has read and stored. Receipts are made from it."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from arrayflow.identity.encoding import Aliases
from arrayflow.stores import Version

CHANGED: Version = "changed while it was read"
UNKNOWN = "?"
"""Stands among an object's checksums for a read that had none."""


class Stamp(NamedTuple):
    """An object's version, and the checksum and size of its bytes at that version if they are known."""

    version: Version
    checksum: str | None = None
    size: int | None = None


class AccessLog:
    """Its tables are keyed by a volume's identity, and then by an object's key."""

    def __init__(self) -> None:
        self.seen: defaultdict[str, dict[str, Version]] = defaultdict(dict)
        self.checksums: defaultdict[str, dict[str, str]] = defaultdict(dict)  # of what was read, with spaces between
        self.aliases: Aliases | None = None  # Only a task has them, and only then do reads take checksums.
        self.stored: defaultdict[str, dict[str, Stamp]] = defaultdict(dict)
        self.counts: Counter[Any] = Counter()
        self._lock = threading.Lock()

    @property
    def takes_checksums(self) -> bool:
        return self.aliases is not None

    def saw(self, volume: str, versions: Mapping[str, Version], checksums: Mapping[str, str] | None = None) -> None:
        """Note a read. A checksum is any text without spaces that the volume's `reread` understands."""
        with self._lock:
            seen = self.seen[volume]
            for key, version in versions.items():
                seen[key] = version if seen.get(key, version) == version else CHANGED
            if checksums or self.takes_checksums:
                known, checksums = self.checksums[volume], checksums or {}
                for key in filter(versions.get, versions):
                    new = checksums.get(key) or UNKNOWN
                    if known.setdefault(key, new) != new:
                        known[key] = " ".join(sorted({*known[key].split(), *new.split()}))

    def take(self, other: AccessLog, volumes: Iterable[str] | None = None) -> None:
        """Note what another log has seen of those volumes, or of all."""
        with other._lock:
            names = [name for name in (other.seen if volumes is None else volumes) if name in other.seen]
            found = [(name, dict(other.seen[name]), dict(other.checksums.get(name, {}))) for name in names]
        for reads in found:
            self.saw(*reads)

    def wrote(self, volume: str, stamps: Mapping[str, Stamp]) -> None:
        with self._lock:
            self.stored[volume].update(stamps)

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[name] += amount
