"""Where Zarr keeps the names of the axes, and our record of the coordinates."""

from __future__ import annotations

from dataclasses import replace

from arrayflow.formats.documents import Document
from arrayflow.formats.placement import OURS, VERSION, Placement, read_record, record
from arrayflow.formats.spec import Spec

XARRAY_DIMS = "_ARRAY_DIMENSIONS"


def placement(document: Document, attributes: Document, ndim: int) -> Placement:
    found = read_record(attributes, ndim)
    dims = document.get("dimension_names") or attributes.get(XARRAY_DIMS) or ()
    if len(dims) != ndim:
        return found
    return found._replace(frame=replace(found.frame, dims=tuple(dim or None for dim in dims)))


def placement_attributes(spec: Spec) -> Document:
    """The attributes that `placement` reads. An array with nothing but defaults has none."""
    ours, dims = record(spec), spec.frame.dims
    if spec.format == "zarr3" or all(dims):
        ours.pop("dims", None)
    attributes: Document = {} if ours == {"version": VERSION} else {OURS: ours}
    if spec.format == "zarr2" and all(dims):
        attributes[XARRAY_DIMS] = dims
    return attributes
