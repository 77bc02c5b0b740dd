"""N5 has no standard for coordinates and levels. These are the attributes of Neuroglancer, N5 Viewer and COSEM."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from arrayflow.formats.documents import Document
from arrayflow.formats.placement import OURS, Placement, names, read_record
from arrayflow.formats.spec import Spec
from arrayflow.formats.units import symbol
from arrayflow.geometry import Frame, Index
from arrayflow.geometry.axes import real_numbers

_FIELDS = ("axes", "resolution", "units", "offset")


def fields(origin: Index, frame: Frame) -> Document:
    """What other readers see of these coordinates."""
    first = frame.resample((1,) * len(origin), origin).translation
    found = {
        "axes": any(frame.dims) and [dim or "" for dim in frame.dims],
        "resolution": (any(frame.units) or set(frame.voxel_size) != {1.0}) and list(frame.voxel_size),
        "units": any(frame.units) and [symbol(unit) if unit else "" for unit in frame.units],
        "offset": any(first) and list(first),
    }
    return {name: value for name, value in found.items() if value}


def placement(dataset: Document, group: Document | None = None, path: str = "") -> Placement:
    """A dataset's coordinates. What it does not say of them itself, its group may."""
    ndim = len(dataset["dimensions"])
    ours, own = read_record(dataset, ndim), {name: dataset[name] for name in _FIELDS if name in dataset}
    # Our record is exact, but another tool may have changed the fields since.
    is_ours = OURS in dataset and fields(ours.origin, ours.frame) == own
    frame = (
        ours.frame if is_ours else _frame(dataset, group or {}, path).resample((1,) * ndim, (-n for n in ours.origin))
    )
    if ndim in (2, 3) and not any(frame.dims):
        frame = Frame(tuple("xyz"[:ndim]), frame.voxel_size, frame.units, frame.translation)
    return ours._replace(frame=frame)


def level_paths(group: Document) -> Iterator[str]:
    """Those that the group lists, or else all that it could have."""
    if (images := group.get("multiscales")) and not _all_factors(group):
        return (dataset["path"] for dataset in images[0]["datasets"])
    return (f"s{level}" for level in itertools.islice(itertools.count(), len(_all_factors(group)) or None))


def group_fields(specs: Sequence[Spec]) -> Document:
    base = specs[0]
    factors = [level_fields(base, spec)["downsamplingFactors"] for spec in specs]
    return {**fields(base.origin, base.frame), "downsamplingFactors": factors, "scales": factors}


def level_fields(base: Spec, level: Spec) -> Document:
    """Viewers multiply `pixelResolution` by the factors. TensorStore reads `resolution`, which is the level's own."""
    sizes = base.frame.voxel_size
    factors = [round(a / b) for a, b in zip(level.frame.voxel_size, sizes, strict=True)]
    unit = next(filter(None, base.frame.units), "nm")  # Neuroglancer assumes that, and needs one here.
    return {"downsamplingFactors": factors, "pixelResolution": {"dimensions": list(sizes), "unit": symbol(unit)}}


def _all_factors(group: Document) -> list[Any]:
    listed = group.get("scales") or group.get("downsamplingFactors")
    return listed if isinstance(listed, list) and listed and isinstance(listed[0], list) else []


def _frame(dataset: Document, group: Document, path: str) -> Frame:
    ndim = len(dataset["dimensions"])

    def each(value: Any, default: Any) -> tuple[Any, ...]:
        """Other tools use these names for other things, which are passed over."""
        kind = str | None if default is None else int | float
        fits = isinstance(value, list) and len(value) == ndim and all(isinstance(item, kind) for item in value)
        return tuple(value) if fits else (default,) * ndim

    if isinstance(transform := dataset.get("transform"), dict) and "scale" in transform:
        step = 1 if transform.get("ordering") == "F" else -1
        axes, units = (names(each(transform.get(name), None)[::step]) for name in ("axes", "units"))
        sizes, shifts = each(transform["scale"], 1.0)[::step], each(transform.get("translate"), 0.0)[::step]
        return Frame(axes, real_numbers("scale", sizes), units, real_numbers("translate", shifts))

    merged = group | dataset
    pixel = merged.get("pixelResolution")
    pixel = pixel if isinstance(pixel, dict) else {"dimensions": pixel}
    listed = dict(zip(level_paths(group), _all_factors(group), strict=False))
    factors = each(dataset.get("downsamplingFactors") or listed.get(path), 1)
    base = Frame(
        names(each(merged.get("axes"), None)),
        real_numbers("resolution", each(pixel.get("dimensions") or merged.get("resolution"), 1.0)),
        names(each(merged.get("units") or [pixel.get("unit")] * ndim, None)),
        real_numbers("offset", each(merged.get("offset"), 0.0)),
    )
    return base.resample(factors, ((factor - 1) / 2 * ("offset" not in dataset) for factor in factors))
