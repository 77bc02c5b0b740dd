"""Tables of samples of any shape, such as crops of objects, with versions and a shuffled stream for training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from arrayflow.array.cache import Cache, as_cache
from arrayflow.array.creating import erase, is_occupied
from arrayflow.errors import ConfigError, ExistsError
from arrayflow.geometry.sizes import parse_bytes
from arrayflow.samples.columns import Column
from arrayflow.samples.history import MAIN, Commit, Diff, History
from arrayflow.samples.objects import Objects
from arrayflow.samples.schema import parse_schema
from arrayflow.samples.streaming import Stream
from arrayflow.samples.table import Selection, Table
from arrayflow.stores import Location, open_store

__all__ = ["Column", "Commit", "Diff", "Selection", "Stream", "Table", "create", "open"]


def create(
    url: Location,
    columns: Mapping[str, Any],
    *,
    chunk_size: int | str | tuple[int | str, int | str] = "8MB",
    strict: bool = True,
    overwrite: bool = False,
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Table:
    """Create a table with no rows, and open it for writing.

    Args:
        url: A path or URL for the new table.
        columns: A dict from each column's name to its kind: "generic", "image", "class_label", "bbox", "mask", "text",
            "audio", "video", "dicom", or a list of one of those, as in "sequence[image]". In place of a kind, give a
            dict with `kind` and any of `dtype`, `ndim`, `thumbnails` and `class_names`. A "/" in a name puts the column
            in a group.
        chunk_size: The most bytes that a chunk holds, or a pair of the least and the most. The least is half the most
            by default.
        strict: Whether an assignment past the last row is an error. If False, it adds empty rows.
        overwrite: Whether to delete whatever is at `url`.
        durable: Whether local files are synced to disk.
        storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.

    Returns:
        The new Table. Others see its rows once you call `commit`.

    Raises:
        ExistsError: Something is already stored at `url`, and `overwrite` is False.

    Example:
        >>> label = {"kind": "class_label", "class_names": ["cat", "dog"]}
        >>> table = af.samples.create("pets", {"image": "image", "label": label})
        >>> table.append({"image": np.zeros((20, 30), "uint8"), "label": "dog"})
        >>> version = table.commit("first load")
        >>> len(af.samples.open("pets"))
        1
    """
    given = chunk_size if isinstance(chunk_size, tuple | list) else [chunk_size]
    sizes = [parse_bytes("chunk_size", each) for each in given]
    if len(sizes) not in (1, 2) or not sizes[0] <= sizes[-1] <= 2**30:
        raise ConfigError(f"chunk_size={chunk_size!r} must be a size up to 1 GiB, or the least and the most")
    schema, store = parse_schema(columns), open_store(url, durable=durable, options=storage_options)
    history = History(Objects(store))
    history.check_writable()
    if is_occupied(store):
        if not overwrite:
            raise ExistsError(f"{store.url} already exists; open it with mode='r+', or pass overwrite=True")
        erase(store)
    first = history.begin(schema, (sizes[0] // (3 - len(sizes)), sizes[-1]))
    return Table(history, first, MAIN, writable=True, strict=strict)


def open(
    url: Location,
    mode: Literal["r", "r+"] = "r",
    *,
    version: str | None = None,
    branch: str = MAIN,
    strict: bool = True,
    cache: Cache | int | str | None = None,
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Table:
    """Open the latest version of a table's branch, or an older version.

    Args:
        url: The path or URL of the table.
        mode: "r" to read, or "r+" to read and write.
        version: A version that `commit` returned. To write after an old version, start a `branch` from it.
        branch: The branch whose latest version to open. It cannot be combined with `version`.
        strict: Whether an assignment past the last row is an error. If False, it adds empty rows.
        cache: A size such as "1GiB", or an `af.Cache`. With a cache, chunks are fetched whole and kept.
        durable: Whether local files are synced to disk.
        storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.

    Returns:
        A Table, which stays at that version whatever others commit.

    Raises:
        NotFoundError: There is no such table, branch or version.

    Example:
        >>> table = af.samples.create("notes", {"note": "text"})
        >>> table.append({"note": "draft"})
        >>> first = table.commit()
        >>> table["note"][0] = "final"
        >>> second = table.commit()
        >>> af.samples.open("notes")[0], af.samples.open("notes", version=first)[0]
        ({'note': 'final'}, {'note': 'draft'})
    """
    if mode not in ("r", "r+"):
        raise ConfigError(f"mode={mode!r} is not known to samples.open; choose from r, r+")
    if version is not None and branch != MAIN:
        raise ConfigError("give version= or branch=, not both")
    history = History(Objects(open_store(url, durable=durable, options=storage_options), as_cache(cache)))
    if mode == "r+":
        history.check_writable()
    commit = history.head(branch)[0] if version is None else history.commit(version)
    return Table(history, commit, branch if version is None else None, writable=mode == "r+", strict=strict)
