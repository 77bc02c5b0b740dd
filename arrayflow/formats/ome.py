"""OME-Zarr multiscale metadata: version 0.5 on Zarr v3, and 0.4 on Zarr v2. Version 0.6 is only read."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from arrayflow.errors import ConfigError, CorruptDataError, UnsupportedError
from arrayflow.formats.documents import Document
from arrayflow.formats.positions import CHANNELS
from arrayflow.formats.spec import Spec
from arrayflow.formats.units import spelled_out
from arrayflow.geometry import Dims, Frame

LABELS = "labels"
"""The group in an image that holds its label images."""

OF_LABELS = "image-label"
OF_IMAGE = (CHANNELS, OF_LABELS)
"""The fields of an image's group that its levels show among their attributes, and that a pyramid carries."""

_READ_VERSIONS = ("0.1", "0.2", "0.3", "0.4", "0.5", "0.6")


@dataclass(frozen=True, slots=True)
class Level:
    path: str
    frame: Frame  # its translation is the position of the level's first element
    is_revised: bool = False  # as for a Spec

    def place(self, spec: Spec) -> Spec:
        """The spec of the level's array, with the coordinates that the group gives it."""
        if len(self.frame.dims) != len(spec.shape):
            raise CorruptDataError(f"level {self.path!r} lacks the axes {self.frame.dims} that its group names")
        frame = self.frame.resample((1,) * len(spec.shape), (-index for index in spec.origin))
        mine, theirs = spec.frame.voxel_size + spec.frame.translation, frame.voxel_size + frame.translation
        if all(map(math.isclose, mine, theirs)):
            # The array's own record has not been through the arithmetic, and spells units as the user did.
            units = tuple(a or b for a, b in zip(spec.frame.units, frame.units, strict=True))
            frame = replace(spec.frame, dims=frame.dims, units=units, roles=frame.roles)
        return replace(spec, frame=frame, is_revised=self.is_revised or bool(frame.roles))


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
    # An image that has lifetimes or angles besides channels is still written, with a warning.
    if ranks != sorted(ranks) or ranks.count(0) > 1 or ranks.count(1) > 1 + len(frame.roles) or ranks.count(2) < 2:
        raise ConfigError(
            f"OME-Zarr takes at most one time axis, then at most one channel axis, then 2 or 3 space axes, but "
            f"the axes are {frame.dims}; transpose() the source, rename its axes with dims=, or use downsample"
        )
    return types


def usual_order(frame: Frame) -> tuple[int, ...]:
    """The axes as time, channel, and then space with x last."""
    ranks = {"time": 0, "other": 1, "channel": 2, "space": 3}
    places = [(ranks[frame.role(axis)], "zyx".find((dim or "?").lower())) for axis, dim in enumerate(frame.dims)]
    return tuple(sorted(range(len(places)), key=places.__getitem__))


def read_levels(attributes: Document, url: str) -> list[Level]:
    """The levels of a group's first multiscale image, finest first; none if it is no image."""
    try:
        images, version = holder_of(attributes).get("multiscales"), str(holder_of(attributes).get("version", "0.4"))
        if isinstance(images, dict):  # GeoZarr has a field of the same name.
            return []
        if images and "ome" in attributes and version[:3] not in _READ_VERSIONS:
            raise UnsupportedError(f"it is OME-Zarr {version}, and the latest that we read is {_READ_VERSIONS[-1]}")
        return [_level(images[0], dataset) for dataset in images[0]["datasets"]] if images else []
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot place {url}: {error}; open a level's array by its own path") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CorruptDataError(
            f"cannot read the multiscale metadata of {url} ({error!r}); open a level's array by its own path"
        ) from error


def holder_of(attributes: Document) -> Document:
    """The part of a group's attributes that has OME's fields."""
    holder: Document = attributes.get("ome", attributes)
    return holder


def has_named_systems(attributes: Document) -> bool:
    """Whether the image describes its coordinates as version 0.6 does."""
    return any("coordinateSystems" in image for image in holder_of(attributes).get("multiscales") or ())


def with_one_image(attributes: Document, number: int) -> Document:
    """The attributes with only that one of the group's multiscale images."""
    holder = holder_of(attributes) | {"multiscales": [holder_of(attributes)["multiscales"][number]]}
    return attributes | {"ome": holder} if "ome" in attributes else holder


def describe_image(attributes: Document, spec: Spec, carried: Mapping[str, Any]) -> None:
    """Add the source's channels and the colours of its labels, with what OME-Zarr requires of them."""
    holder, version = holder_of(attributes), "0.5" if spec.format == "zarr3" else "0.4"
    if isinstance(omero := carried.get(CHANNELS), dict) and isinstance(omero.get("channels"), list):
        low, high = (np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max) if spec.dtype.kind in "iu" else (0, 1)
        window = {"min": low, "max": high, "start": low, "end": high}
        channels = [
            {"color": "FFFFFF", **each, "window": window | each.get("window", {})} for each in omero["channels"]
        ]
        holder[CHANNELS] = omero | {"channels": channels} | ({"version": version} if "version" in omero else {})
    if isinstance(labels := carried.get(OF_LABELS), dict) and spec.kind == "labels":
        holder[OF_LABELS] = {name: value for name, value in labels.items() if name != "source"} | {"version": version}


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
    signs = [math.copysign(1, size) for size in frame.voxel_size]
    image["datasets"] = [_dataset(path, spec, signs) for path, spec in zip(paths, specs, strict=True)]
    image["type"] = method
    image.pop("coordinateTransformations", None)  # `read_levels` has folded it into each level's frame.
    if -1 in signs:  # The levels' own scales have to grow, so a flip is said once for all.
        image["coordinateTransformations"] = [{"type": "scale", "scale": signs}]


def describe_labels(attributes: Document, format: str) -> None:
    """Say of an image that it labels the one around it."""
    holder, version = (attributes["ome"], "0.5") if format == "zarr3" else (attributes, "0.4")
    holder.setdefault(OF_LABELS, {"version": version}).setdefault("source", {"image": "../../"})


def list_labels(attributes: Document, format: str, name: str) -> None:
    holder = attributes.setdefault("ome", {"version": "0.5"}) if format == "zarr3" else attributes
    holder[LABELS] = list(dict.fromkeys([*holder.get(LABELS, ()), name]))


def _dataset(path: str, spec: Spec, signs: list[float]) -> Document:
    first = spec.frame.resample((1,) * len(spec.shape), spec.origin)
    transforms = [
        {"type": "scale", "scale": np.abs(first.voxel_size).tolist()},
        {"type": "translation", "translation": (np.multiply(first.translation, signs) + 0.0).tolist()},
    ]
    return {"path": path, "coordinateTransformations": transforms}


def _level(image: Document, dataset: Document) -> Level:
    path = dataset["path"]
    if {"", ".", ".."} & set(path.replace("\\", "/").split("/")) or "\0" in path:
        raise ValueError(f"the path {path!r} is not inside the group")
    listed, steps = image.get("axes", "tczyx"), dataset.get("coordinateTransformations", [])
    if is_named := "coordinateSystems" in image:
        listed, steps = _named_system(image, steps[0]), steps[0].get("transformations", steps)
        for kind in {step["type"] for step in steps} - {"scale", "translation", "identity"}:
            raise UnsupportedError(f"it is OME-Zarr 0.6, with a transformation of the type {kind!r}")
    axes: list[Any] = [{"name": axis} if isinstance(axis, str) else axis for axis in listed]
    sizes, shifts = [1.0] * len(axes), [0.0] * len(axes)
    for step in steps + ([] if is_named else image.get("coordinateTransformations") or []):
        if step["type"] == "scale":
            sizes = [a * float(b) for a, b in zip(sizes, step["scale"], strict=True)]
            shifts = [a * float(b) for a, b in zip(shifts, step["scale"], strict=True)]
        elif step["type"] == "translation":
            shifts = [a + float(b) for a, b in zip(shifts, step["translation"], strict=True)]
    dims, units = tuple(axis["name"] for axis in axes), tuple(axis.get("unit") for axis in axes)
    if not all(isinstance(text, str | None) for text in dims + units) or not all(map(math.isfinite, sizes + shifts)):
        raise ValueError("an axis has a name or unit that is no text, or a coordinate that is not finite")
    frame = Frame(dims, tuple(sizes), units, tuple(shifts))
    roles = [
        (axis["name"], kind if kind in ("time", "channel") else "other")
        for number, axis in enumerate(axes)
        if (kind := axis.get("type")) not in (None, "space", "array") and frame.role(number) == "space"
    ]
    return Level(path, replace(frame, roles=tuple(roles)), is_named)


def _named_system(image: Document, transformation: Document) -> Any:
    """The axes of the coordinate system that a level's transformation leads to."""
    output = transformation.get("output")
    name, systems = output.get("name") if isinstance(output, dict) else output, image["coordinateSystems"]
    return next((system for system in systems if system["name"] == name), systems[0])["axes"]
