"""Our record of an array's coordinates, for whatever its format has no field for."""

from __future__ import annotations

from typing import NamedTuple

from arrayflow.errors import CorruptDataError
from arrayflow.formats.conventions import are_categories
from arrayflow.formats.documents import Document
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame, Index
from arrayflow.geometry.axes import per_axis, real_numbers, whole_numbers

VERSION = 1
OURS = "arrayflow"


class Placement(NamedTuple):
    origin: Index
    frame: Frame
    kind: str


def record(spec: Spec) -> Document:
    """The record for an array. It lists only the fields that differ from their defaults."""
    plain, frame = Frame.plain(len(spec.shape)), spec.frame
    fields = {
        "dims": any(frame.dims) and frame.dims,
        "origin": any(spec.origin) and spec.origin,
        "voxel_size": frame.voxel_size != plain.voxel_size and frame.voxel_size,
        "units": any(frame.units) and frame.units,
        "translation": any(frame.translation) and frame.translation,
        "roles": dict(frame.roles),
        "kind": spec.kind != "image" and spec.kind,
    }
    return {"version": VERSION, **{name: value for name, value in fields.items() if value}}


def read_record(holder: Document, ndim: int) -> Placement:
    ours = holder.get(OURS, {})
    if ours.get("version", VERSION) > VERSION:
        raise CorruptDataError("a newer arrayflow wrote it; upgrade arrayflow")

    def field(name: str, default: object) -> tuple[object, ...]:
        return per_axis(name, ours.get(name), (None,) * ndim, [default] * ndim)

    frame = Frame(
        names(field("dims", None)),
        real_numbers("voxel_size", field("voxel_size", 1.0)),
        names(field("units", None)),
        real_numbers("translation", field("translation", 0.0)),
        tuple((str(dim), str(role)) for dim, role in ours.get("roles", {}).items()),
    )
    kind = ours.get("kind", "labels" if are_categories(holder) else "image")
    return Placement(whole_numbers("origin", field("origin", 0), None), frame, kind)


def names(values: tuple[object, ...]) -> tuple[str | None, ...]:
    return tuple(str(value) if value else None for value in values)
