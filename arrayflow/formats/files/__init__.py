"""Single files that open as read-only sources."""

from __future__ import annotations

from arrayflow.formats.files.npy import open_npy
from arrayflow.formats.files.reader import FileReader
from arrayflow.formats.files.tiff import open_tiff
from arrayflow.stores.reading import ObjectFile

OPENERS = {"npy": open_npy, "tiff": open_tiff}
SUFFIXES = (".npy", ".tif", ".tiff")
_MAGIC = {b"\x93NUM": "npy", b"II*\0": "tiff", b"MM\0*": "tiff", b"II+\0": "tiff", b"MM\0+": "tiff"}


def detect_file(file: ObjectFile) -> str | None:
    return _MAGIC.get(file.read_at(0, 4))


__all__ = ["OPENERS", "SUFFIXES", "FileReader", "detect_file"]
