"""Finds out what a folder holds: an array, a group or neither. This is where formats are told apart."""

from __future__ import annotations

from dataclasses import dataclass

from arrayflow.errors import CorruptDataError
from arrayflow.formats.documents import Document, read_document
from arrayflow.formats.layout import Layout
from arrayflow.formats.spec import Spec
from arrayflow.stores import Store

METADATA_KEYS = ("zarr.json", ".zarray", ".zgroup", ".zattrs")


@dataclass(frozen=True, slots=True)
class Node:
    format: str
    is_group: bool
    document: Document
    attributes: Document

    def layout(self, url: str) -> Layout:
        from arrayflow.formats.zarr.layout import ZarrLayout  # zarr is slow to import

        return ZarrLayout(self.document, self.attributes, url)


def read_node(store: Store, format: str | None = None) -> Node | None:
    node = None
    if format != "zarr2" and (document := read_document(store, "zarr.json")) is not None:
        attributes = document.get("attributes")
        node = Node("zarr3", document.get("node_type") == "group", document, {} if attributes is None else attributes)
    elif format != "zarr3":
        for key in (".zarray", ".zgroup"):
            if (document := read_document(store, key)) is not None:
                node = Node("zarr2", key == ".zgroup", document, read_document(store, ".zattrs") or {})
                break
    if node is not None and not isinstance(node.attributes, dict):
        raise CorruptDataError(f"the attributes of {store.url} are not a JSON object; restore them from a copy")
    return node


def new_array(spec: Spec, attributes: Document, url: str) -> tuple[Layout, dict[str, Document]]:
    """The layout that a new array will have, and its metadata by key, in the order to write it."""
    from arrayflow.formats.zarr.writing import array_documents

    documents = array_documents(spec, attributes)
    main = documents.get("zarr.json") or documents[".zarray"]
    stored = main.get("attributes") or documents.get(".zattrs", {})
    return Node(spec.format, False, main, stored).layout(url), documents


def new_group(format: str) -> dict[str, Document]:
    from arrayflow.formats.zarr.writing import group_documents

    return group_documents(format)
