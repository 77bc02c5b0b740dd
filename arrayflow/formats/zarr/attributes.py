"""Zarr attributes, and the part of them that holds what Zarr has no field for."""

from __future__ import annotations

from arrayflow.errors import CorruptDataError
from arrayflow.formats.documents import Document
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame, Index
from arrayflow.geometry.axes import per_axis, real_numbers, whole_numbers

VERSION = 1
OURS = "arrayflow"
XARRAY_DIMS = "_ARRAY_DIMENSIONS"
RESERVED = (OURS, XARRAY_DIMS)


def attributes_key(format: str) -> str:
    return "zarr.json" if format == "zarr3" else ".zattrs"


def attributes_in(document: Document, format: str) -> Document:
    """The attributes inside the document at `attributes_key`. Changing them changes the document."""
    if format == "zarr3" and document.get("attributes") is None:
        document["attributes"] = {}
    attributes: Document = document["attributes"] if format == "zarr3" else document
    return attributes


def read_placement(document: Document, attributes: Document, ndim: int) -> tuple[Index, Frame, str]:
    """An array's origin, frame and kind."""
    ours = attributes.get(OURS, {})
    if ours.get("version", VERSION) > VERSION:
        raise CorruptDataError("a newer arrayflow wrote it; upgrade arrayflow")
    plain = Frame.plain(ndim)
    dims = document.get("dimension_names") or attributes.get(XARRAY_DIMS) or ours.get("dims") or plain.dims

    def field(name: str, default: object) -> tuple[object, ...]:
        return per_axis(name, ours.get(name), plain.dims, [default] * ndim)

    frame = Frame(
        tuple(dim or None for dim in dims) if len(dims) == ndim else plain.dims,
        real_numbers("voxel_size", field("voxel_size", 1.0)),
        tuple(None if unit is None else str(unit) for unit in field("units", None)),
        real_numbers("translation", field("translation", 0.0)),
    )
    return whole_numbers("origin", field("origin", 0), None), frame, ours.get("kind", "image")


def placement_attributes(spec: Spec) -> Document:
    """The attributes that `read_placement` reads. An array with nothing but defaults has none."""
    plain, frame = Frame.plain(len(spec.shape)), spec.frame
    named = spec.format == "zarr2" and any(frame.dims)
    fields = {
        "dims": named and not all(frame.dims) and frame.dims,
        "origin": any(spec.origin) and spec.origin,
        "voxel_size": frame.voxel_size != plain.voxel_size and frame.voxel_size,
        "units": any(frame.units) and frame.units,
        "translation": any(frame.translation) and frame.translation,
        "kind": spec.kind != "image" and spec.kind,
    }
    ours = {name: value for name, value in fields.items() if value}
    attributes: Document = {OURS: {"version": VERSION, **ours}} if ours else {}
    if named and all(frame.dims):
        attributes[XARRAY_DIMS] = frame.dims
    return attributes
