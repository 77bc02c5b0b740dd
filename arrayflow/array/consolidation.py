"""Keeps Zarr's consolidated metadata up to date. A reader that finds it ignores the metadata of the members."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from arrayflow.array.commit import edit_document
from arrayflow.array.levels import if_readable
from arrayflow.formats.documents import Document, read_document
from arrayflow.formats.nodes import new_group
from arrayflow.formats.spec import ZARR_FORMATS
from arrayflow.stores import Store
from arrayflow.stores.concurrency import each_result

V2_KEY = ".zmetadata"
_V2_DOCUMENTS = (".zarray", ".zgroup", ".zattrs")
_INLINE = {"kind": "inline", "must_understand": False}


def refresh(store: Store, format: str, members: Sequence[str] = (), *, complete: bool = True) -> None:
    """Update the consolidated metadata of each group above a node, after the node or its `members` have changed.

    `complete` says that the node has no other members, so entries for any others are removed.
    """
    group, path = (store, "") if members else (store.parent(), store.name)
    while group is not None and format in ZARR_FORMATS:
        name, is_group, is_consolidated = group.name, False, False
        with if_readable():
            is_group, is_consolidated = _look(group, format)
        if not is_group:
            return
        if is_consolidated:
            _record(group, format, path, members, complete)
        group, path = group.parent(), _join(name, path)


def publish(group: Store, format: str, members: Sequence[str], edit: Callable[[Document], object]) -> None:
    """Create or update a group, with `edit` of its attributes, and consolidate it. In v3 that is one commit."""
    if format == "zarr2":
        edit_document(group, ".zattrs", edit)
        edit_document(group, ".zgroup", lambda document: document.update(new_group(format)[".zgroup"]))
    _record(group, format, "", members, True, edit)


def listed(group: Store, format: str) -> list[str]:
    """The members that the group's consolidated metadata names."""
    document = read_document(group, V2_KEY if format == "zarr2" else "zarr.json") or {}
    table = (document if format == "zarr2" else document.get("consolidated_metadata") or {}).get("metadata") or {}
    return sorted({key.partition("/")[0] for key in table} - set(_V2_DOCUMENTS))


def _look(store: Store, format: str) -> tuple[bool, bool]:
    """Whether `store` is a group, and whether it has consolidated metadata."""
    if format == "zarr2":
        is_group = bool(store.head(".zgroup").version)
        return is_group, is_group and bool(store.head(V2_KEY).version)
    document = read_document(store, "zarr.json") or {}
    return document.get("node_type") == "group", bool(document.get("consolidated_metadata"))


def _record(
    group: Store,
    format: str,
    path: str,
    members: Sequence[str],
    complete: bool,
    edit: Callable[[Document], object] | None = None,
) -> None:
    def change(document: Document) -> None:
        if format == "zarr3" and edit:
            document.update(new_group(format)["zarr.json"] | document)
            edit(document["attributes"])
        if format == "zarr2":
            document.setdefault("zarr_consolidated_format", 1)
        elif not document.get("consolidated_metadata"):
            document["consolidated_metadata"] = dict(_INLINE)
        table = (document if format == "zarr2" else document["consolidated_metadata"]).setdefault("metadata", {})
        # Read the members after the table, so that of two racing writers the later one has seen both changes.
        found = _entries(group, format, [*_lineage(path), *(_join(path, member) for member in members)])
        inside = [key for key in table if complete and key.startswith(f"{path}/" if path else "")]
        for key in {*inside, *found}:
            if found.get(key) is None:
                table.pop(key, None)
        table.update((key, entry) for key, entry in found.items() if entry is not None)

    edit_document(group, V2_KEY if format == "zarr2" else "zarr.json", change)


def _entries(group: Store, format: str, paths: list[str]) -> dict[str, Document | None]:
    def read(key: str) -> Document | None:
        if format == "zarr2":
            return read_document(group, key)
        document = read_document(group, f"{key}/zarr.json")
        if document and document.get("node_type") == "group":  # Its members are entries of their own.
            document["consolidated_metadata"] = {**_INLINE, "metadata": {}}
        return document

    names: Iterable[str] = _V2_DOCUMENTS if format == "zarr2" else ("",)
    keys = [key for path in paths for name in names if (key := _join(path, name))]
    return dict(zip(keys, each_result(read, keys, group.read_concurrency), strict=True))


def _lineage(path: str) -> list[str]:
    parts = path.split("/") if path else []
    return ["/".join(parts[:count]) for count in range(len(parts) + 1)]


def _join(*parts: str) -> str:
    return "/".join(filter(None, parts))
