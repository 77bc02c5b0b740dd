"""Where each format keeps the user's attributes. N5 and precomputed mix them with their own fields."""

from __future__ import annotations

from arrayflow.formats.documents import Document
from arrayflow.formats.placement import OURS, VERSION
from arrayflow.formats.zarr.attributes import XARRAY_DIMS

RESERVED = (OURS, XARRAY_DIMS)
LINKS = ("mesh", "skeletons", "segment_properties")
"""These name folders of a precomputed volume, so they mean nothing on a copy."""

_KEYS = {"zarr3": "zarr.json", "zarr2": ".zattrs", "n5": "attributes.json", "precomputed": "info"}
_FIELDS = {
    "n5": {
        *("n5", "dimensions", "blockSize", "dataType", "compression", "compressionType", "axes", "units"),
        *("resolution", "pixelResolution", "offset", "transform", "downsamplingFactors", "scales"),
    },
    "precomputed": {"@type", "type", "data_type", "num_channels", "scales"},
}


def attributes_key(format: str) -> str:
    return _KEYS[format]


def read_attributes(document: Document, format: str) -> Document:
    """The user's attributes in the document at `attributes_key`."""
    holder, taken = _holder(document, format), _FIELDS.get(format, ())
    plain = {name: value for name, value in holder.items() if name not in RESERVED and name not in taken}
    return plain | (holder.get(OURS, {}).get("attributes", {}) if taken else {})


def write_attributes(document: Document, format: str, attributes: Document) -> None:
    """Replace them. Those with the name of one of the format's fields go into our own record."""
    holder, taken = _holder(document, format), _FIELDS.get(format, ())
    for name in set(holder) - {*RESERVED, *taken, *attributes}:
        del holder[name]
    holder.update({name: value for name, value in attributes.items() if name not in taken})
    if clashing := {name: value for name, value in attributes.items() if name in taken}:
        holder.setdefault(OURS, {"version": VERSION})["attributes"] = clashing
    elif taken:
        holder.get(OURS, {}).pop("attributes", None)


def _holder(document: Document, format: str) -> Document:
    if format == "zarr3" and document.get("attributes") is None:
        document["attributes"] = {}
    holder: Document = document["attributes"] if format == "zarr3" else document
    return holder
