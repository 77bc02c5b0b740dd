"""Finds out what a folder holds: an array, a group or neither. This is where formats are told apart.

A precomputed volume is a group, and each of its scales is an array whose metadata lies in the group's `info`.
"""

from __future__ import annotations

from dataclasses import dataclass

from arrayflow.errors import CorruptDataError
from arrayflow.formats.attributes import RESERVED, attributes_key, write_attributes
from arrayflow.formats.documents import Document, read_document
from arrayflow.formats.layout import Layout
from arrayflow.formats.spec import WRITABLE_FORMATS, Spec
from arrayflow.stores import Store

METADATA_KEYS = (".zmetadata", "zarr.json", ".zarray", ".zgroup", ".zattrs", "attributes.json", "info")
N5_VERSION = {"n5": "2.5.1"}  # Readers refuse a major version later than their own.


@dataclass(frozen=True, slots=True)
class Node:
    format: str
    is_group: bool
    document: Document
    attributes: Document
    path: str = ""  # the key of a precomputed scale

    def layout(self, url: str) -> Layout:
        # The codecs are slow to import, and zarr very slow.
        if self.format == "n5":
            from arrayflow.formats.n5.layout import N5Layout

            return N5Layout(self.document, url)
        if self.format == "precomputed":
            from arrayflow.formats.precomputed.layout import PrecomputedLayout

            return PrecomputedLayout(self.document, self.path, url)
        from arrayflow.formats.zarr.layout import ZarrLayout

        return ZarrLayout(self.document, self.attributes, url)


def read_node(store: Store, *formats: str) -> Node | None:
    """The node of the first of `formats` that is there. With none given, all are tried."""
    for format in formats or WRITABLE_FORMATS:
        if node := _read(store, format):
            if not isinstance(node.attributes, dict):
                raise CorruptDataError(f"the attributes of {store.url} are not a JSON object; restore them from a copy")
            return node
    return None


def read_scale(volume: Store, path: str) -> Node | None:
    """The scale with that key in a precomputed volume."""
    node = read_node(volume, "precomputed")
    scales = node.document["scales"] if node else ()
    if node and any(scale.get("key") == path for scale in scales):
        return Node(node.format, False, node.document, node.attributes, path)
    return None


def stored_node(store: Store, layout: Layout, *formats: str) -> Node | None:
    """What is now in the place of the array that `layout` describes."""
    return read_scale(layout.home(store), layout.path) if layout.path else read_node(store, *formats)


def new_array(spec: Spec, attributes: Document, url: str, path: str = "") -> tuple[Layout, dict[str, Document]]:
    """The layout that a new array will have, and its metadata by key, in the order to write it."""
    if spec.format == "n5":
        from arrayflow.formats.n5.new_metadata import dataset_document

        main = N5_VERSION | dataset_document(spec)
    elif spec.format == "precomputed":
        from arrayflow.formats.precomputed.new_metadata import info_document

        main = info_document(spec, path)
        path = main["scales"][0]["key"]
    else:
        from arrayflow.formats.zarr.new_metadata import array_documents

        documents = array_documents(spec, attributes)
        main = documents.get("zarr.json") or documents[".zarray"]
        stored = main.get("attributes") or documents.get(".zattrs", {})
        return Node(spec.format, False, main, stored).layout(url), documents
    write_attributes(main, spec.format, attributes)
    return Node(spec.format, False, main, main, path).layout(url), {attributes_key(spec.format): main}


def redescribe(key: str, new: Document, stored: Document) -> None:
    """Give a stored document of a Zarr or N5 array the coordinates of a new one. Other attributes stay."""
    fields = {"zarr.json": ("dimension_names",), "attributes.json": ("axes", "resolution", "units", "offset")}
    holders = [(stored, new, fields.get(key, ()))]
    if key == "zarr.json":
        stored, new = stored.setdefault("attributes", {}), new["attributes"]
    for old, wanted, names in (*holders, (stored, new, RESERVED)):
        for name in names:
            old.pop(name, None)
        old.update({name: wanted[name] for name in names if name in wanted})


def new_group(format: str) -> dict[str, Document]:
    """The metadata of a new group, by key. A precomputed volume has none: its first scale creates the `info`."""
    groups: dict[str, dict[str, Document]] = {
        "zarr3": {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": {}}},
        "zarr2": {".zgroup": {"zarr_format": 2}},
        "n5": {"attributes.json": dict(N5_VERSION)},
    }
    return groups.get(format, {})


def _read(store: Store, format: str) -> Node | None:
    if format == "zarr2":
        for key in (".zarray", ".zgroup"):
            if (document := read_document(store, key)) is not None:
                return Node(format, key == ".zgroup", document, read_document(store, ".zattrs") or {})
        return None
    if (document := read_document(store, attributes_key(format))) is None:
        return None
    if format == "zarr3":
        attributes = document.get("attributes")
        return Node(format, document.get("node_type") == "group", document, {} if attributes is None else attributes)
    if format == "n5":
        return Node(format, not {"dimensions", "blockSize", "dataType"} & set(document), document, document)
    scales = document.get("scales")
    if not scales or not isinstance(scales, list) or not all(isinstance(scale, dict) for scale in scales):
        raise CorruptDataError(
            f"{store.locate('info')} lists no scales; restore it, or if it is a mesh's, give the volume's folder"
        )
    return Node(format, True, document, document)
