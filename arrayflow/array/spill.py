"""The cache's tier on a local disk. Any number of processes may share it, and losing any of it costs only time."""

from __future__ import annotations

import os
import re
import threading
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from arrayflow.errors import ConfigError
from arrayflow.identity.encoding import checksum
from arrayflow.system import on_fork

_FOLDER = "arrayflow-cache-1"  # The number is the version of the format.
_NAME = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{32})?")
_BLOCK = 4096
_writing = threading.Lock()


def _after_fork() -> None:
    global _writing
    _writing = threading.Lock()


on_fork(after_in_child=_after_fork)


@dataclass(slots=True)
class Spill:
    """A folder with a file for each cached chunk.

    A file holds a checksum of the rest, the chunk's version on a line, and its values in zstd. Its modification time is
    that of its last use.
    """

    folder: Path
    size: int
    _room: int = 0  # the bytes that may be written before the folder is measured again

    @classmethod
    def at(cls, folder: object, size: int) -> Spill:
        if not isinstance(folder, str | os.PathLike) or "://" in os.fspath(folder):
            raise ConfigError("disk= takes the path of a local folder")
        path = Path(folder).expanduser().resolve() / _FOLDER
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot make the cache folder {path}: {error.strerror}; choose another disk=") from None
        return cls(path, size)

    def get(self, name: str) -> tuple[str, bytes] | None:
        from numcodecs import zstd  # slow to import

        with suppress(OSError):
            data = (self.folder / name).read_bytes()
            if checksum(data[32:]).encode() == data[:32]:
                os.utime(self.folder / name)
                version, _, values = data[32:].partition(b"\n")
                return version.decode(), zstd.decompress(values)
        return None

    def put(self, name: str, version: str, values: bytes) -> None:
        from numcodecs import zstd

        body = version.encode() + b"\n" + zstd.compress(values, 1)
        size, temporary = _on_disk(len(body) + 32), self.folder / f"{name}.{uuid.uuid4().hex}"
        with _writing, suppress(OSError):  # Unlocked, each thread would measure the folder without the others' files.
            if size <= self.size:
                self._room -= size
                if self._room < 0:
                    self._evict(size)
                temporary.write_bytes(checksum(body).encode() + body)
                temporary.replace(self.folder / name)

    def _evict(self, wanted: int) -> None:
        """Remove the least recently used files to make room, plus a tenth of the size so that this is rarely needed."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        files = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if _NAME.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime_ns, _on_disk(entry.stat().st_size), entry.path))
        free = self.size - wanted - sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if free >= self.size // 10:
                break
            Path(path).unlink(missing_ok=True)
            free += size
        self._room = min(free, self.size // 10)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
