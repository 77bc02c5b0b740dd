"""Single files that open as read-only sources."""

from __future__ import annotations

from arrayflow.formats.files.npy import open_npy
from arrayflow.formats.files.reader import FileReader
from arrayflow.formats.files.tiff import open_tiff

OPENERS = {"npy": open_npy, "tiff": open_tiff}
_MAGIC = {b"\x93NUM": "npy", b"II*\0": "tiff", b"MM\0*": "tiff", b"II+\0": "tiff", b"MM\0+": "tiff"}


def detect_file(path: str) -> str | None:
    with open(path, "rb") as file:
        return _MAGIC.get(file.read(4))


__all__ = ["OPENERS", "FileReader", "detect_file"]
