"""OME-Zarr multiscale metadata: version 0.5 on Zarr v3, and 0.4 on Zarr v2."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from arrayflow.errors import ConfigError, CorruptDataError
from arrayflow.formats.documents import Document
from arrayflow.formats.spec import Spec
from arrayflow.formats.units import spelled_out
from arrayflow.geometry import Dims, Frame

LABELS = "labels"
"""The group in an image that holds its label images."""


@dataclass(frozen=True, slots=True)
class Level:
    path: str
    frame: Frame  # its translation is the position of the level's first element

    def place(self, spec: Spec) -> Spec:
        """The spec of the level's array, with the coordinates that the group gives it."""
        if len(self.frame.dims) != len(spec.shape):
            raise CorruptDataError(f"level {self.path!r} lacks the axes {self.frame.dims} that its group names")
        frame = self.frame.resample((1,) * len(spec.shape), (-index for index in spec.origin))
        mine, theirs = spec.frame.voxel_size + spec.frame.translation, frame.voxel_size + frame.translation
        if all(map(math.isclose, mine, theirs)):
            # The array's own record has not been through the arithmetic, and spells units as the user did.
            units = tuple(a or b for a, b in zip(spec.frame.units, frame.units, strict=True))
            frame = replace(spec.frame, dims=frame.dims, units=units)
        return replace(spec, frame=frame)


def image_dims(dims: Dims) -> Dims:
    """Names for an image's axes. Unnamed ones take theirs from t, c, z, y, x, counting from the end."""
    if not 2 <= len(dims) <= 5:
        raise ConfigError(f"an OME-Zarr image has 2 to 5 axes, not {len(dims)}; use downsample for other arrays")
    spare = [name for name in "tczyx" if name not in dims]
    return tuple(reversed([dim or spare.pop() for dim in reversed(dims)]))


def axis_types(frame: Frame) -> list[str]:
    """OME's type for each axis, which must come in the order: time, channel or other, then 2 or 3 of space."""
    types = [frame.role(axis) for axis in range(len(frame.dims))]
    for axis in [axis for axis, role in enumerate(types) if role == "space"][:-3]:
        types[axis] = "other"
    ranks = [{"time": 0, "space": 2}.get(role, 1) for role in types]
    if ranks != sorted(ranks) or ranks.count(0) > 1 or ranks.count(1) > 1 or ranks.count(2) < 2:
        raise ConfigError(
            f"OME-Zarr takes at most one time axis, then at most one channel axis, then 2 or 3 space axes, but "
            f"the axes are {frame.dims}; transpose() the source, rename its axes with dims=, or use downsample"
        )
    return types


def usual_order(frame: Frame) -> tuple[int, ...]:
    """The axes as time, channel, and then space with x last."""
    ranks = {"time": 0, "channel": 1, "space": 2}
    places = [(ranks[frame.role(axis)], "zyx".find((dim or "?").lower())) for axis, dim in enumerate(frame.dims)]
    return tuple(sorted(range(len(places)), key=places.__getitem__))


def read_levels(attributes: Document, url: str) -> list[Level]:
    """The levels of a group's first multiscale image, finest first; none if it is no image."""
    try:
        images = attributes.get("ome", attributes).get("multiscales")
        return [_level(images[0], dataset) for dataset in images[0]["datasets"]] if images else []
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CorruptDataError(
            f"cannot read the multiscale metadata of {url} ({error!r}); open a level's array by its own path"
        ) from error


def write_levels(attributes: Document, paths: Sequence[str], specs: Sequence[Spec], method: str) -> None:
    """Make `attributes` list these levels. What else they say of the image stays."""
    frame = specs[0].frame
    modern = specs[0].format == "zarr3"
    holder = attributes.setdefault("ome", {"version": "0.5"}) if modern else attributes
    if not holder.get("multiscales"):
        holder["multiscales"] = [{"name": "image"}]
    image = holder["multiscales"][0]
    if not modern:
        image["version"] = "0.4"
    image["axes"] = [
        {"name": name, "type": role, **({"unit": spelled_out(unit)} if unit else {})}
        for name, role, unit in zip(frame.dims, axis_types(frame), frame.units, strict=True)
    ]
    image["datasets"] = [_dataset(path, spec) for path, spec in zip(paths, specs, strict=True)]
    image["type"] = method
    image.pop("coordinateTransformations", None)  # `read_levels` has folded it into each level's frame.


def describe_labels(attributes: Document, format: str) -> None:
    """Say of an image that it labels the one around it."""
    holder, version = (attributes["ome"], "0.5") if format == "zarr3" else (attributes, "0.4")
    holder.setdefault("image-label", {"version": version, "source": {"image": "../../"}})


def list_labels(attributes: Document, format: str, name: str) -> None:
    holder = attributes.setdefault("ome", {"version": "0.5"}) if format == "zarr3" else attributes
    holder[LABELS] = list(dict.fromkeys([*holder.get(LABELS, ()), name]))


def _dataset(path: str, spec: Spec) -> Document:
    first = spec.frame.resample((1,) * len(spec.shape), spec.origin)
    transforms = [
        {"type": "scale", "scale": list(first.voxel_size)},
        {"type": "translation", "translation": list(first.translation)},
    ]
    return {"path": path, "coordinateTransformations": transforms}


def _level(image: Document, dataset: Document) -> Level:
    path = dataset["path"]
    if {"", ".", ".."} & set(path.split("/")) or "\0" in path:
        raise ValueError(f"the path {path!r} is not inside the group")
    axes: list[Any] = [{"name": axis} if isinstance(axis, str) else axis for axis in image.get("axes", "tczyx")]
    sizes, shifts = [1.0] * len(axes), [0.0] * len(axes)
    for step in dataset.get("coordinateTransformations", []) + (image.get("coordinateTransformations") or []):
        if step["type"] == "scale":
            sizes = [a * float(b) for a, b in zip(sizes, step["scale"], strict=True)]
            shifts = [a * float(b) for a, b in zip(shifts, step["scale"], strict=True)]
        elif step["type"] == "translation":
            shifts = [a + float(b) for a, b in zip(shifts, step["translation"], strict=True)]
    dims, units = tuple(axis["name"] for axis in axes), tuple(axis.get("unit") for axis in axes)
    if not all(isinstance(text, str | None) for text in dims + units) or not all(map(math.isfinite, sizes + shifts)):
        raise ValueError("an axis has a name or unit that is no text, or a coordinate that is not finite")
    return Level(path, Frame(dims, tuple(sizes), units, tuple(shifts)))
