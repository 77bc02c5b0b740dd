"""Opens a file with tifffile."""

from __future__ import annotations

from typing import Any

from arrayflow.errors import require
from arrayflow.stores import Store
from arrayflow.stores.local import LocalStore
from arrayflow.stores.reading import ObjectFile


def tiff_file(file: ObjectFile) -> Any:
    # By its path, tifffile finds the other files of a series, so that we can refuse it.
    source = file.store.url if isinstance(file.store, LocalStore) else file.buffered()
    return require("tifffile", "files", "Reading TIFF").TiffFile(source)


def description_of(store: Store) -> str:
    with tiff_file(ObjectFile(store)) as tiff:
        return str(tiff.pages.first.description)
