"""Makes the Target of a builder, for a new array or an existing one. Nothing is written."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from arrayflow.array.attributes import checked_attributes, writable
from arrayflow.array.fitting import Arrangement, arrangement, seen_as
from arrayflow.array.inheriting import Inheritance
from arrayflow.array.specs import SpecOptions, checked_dtype
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.datasets.links import GRID_MAPPING
from arrayflow.errors import ConfigError, warn
from arrayflow.formats import ome
from arrayflow.formats.documents import dump_document
from arrayflow.formats.nodes import new_array
from arrayflow.formats.spec import Spec
from arrayflow.runtime.target import Target
from arrayflow.stores import Store

_PLACING = ("origin", "voxel_size", "translation", "like")


def planned_array(
    options: Mapping[str, Any],
    folder: Store,
    path: str,
    spec: Spec,
    default_spec: Spec,
    carry: Inheritance | None,
    axes: Arrangement | None = None,
) -> Target:
    """The target for a new array at `path` in `folder`. With no path, the array is the folder itself."""
    axes, is_replaced = axes or arrangement(spec), any(options.get(name) is not None for name in _PLACING)
    attributes = carry.attributes(default_spec, spec.take(axes), axes, is_replaced) if carry else {}
    if (mapping := attributes.get(GRID_MAPPING)) and not ((around := folder.parent()) and around.names(str(mapping))):
        warn(
            f"the CRS of the source is in the variable {mapping}, which {folder.url} will be without; to keep it, "
            "give the plan the whole dataset, with variables="
        )
    if path or spec.format == "precomputed":  # An image's group has these, or no place for them.
        attributes = {name: value for name, value in attributes.items() if name not in ome.OF_IMAGE}
    attributes = json.loads(dump_document(attributes | checked_attributes(options.get("attrs") or {})))
    layout, documents = new_array(spec.take(axes), attributes, folder.locate(path), path)
    volume = StoredVolume(folder.child(path or layout.path), layout, writable=True)
    view = View.of(volume).remap(seen_as(spec.box, axes)).move_to(default_spec.origin)
    encoded = {key: dump_document(document) for key, document in documents.items()}
    group = folder if layout.path and not path else None
    overwrite = bool(options.get("overwrite"))
    return Target(view, spec.origin, encoded, attributes, overwrite, group, image=folder if path else None)


def existing_array(options: Mapping[str, Any], view: View, default_spec: Spec) -> Target:
    """The target for an array that the user has opened."""
    url = writable(view.volume).url
    for name in (*SpecOptions.__annotations__, "like", "attrs"):
        given = options.get(name)
        if given is not None and name != "dims" and not (name == "dtype" and checked_dtype(given) == view.dtype):
            raise ConfigError(f"{name}= describes a new target, but {url} exists; leave it out, or give a URL")
    if view.box.shape != default_spec.shape:
        raise ConfigError(
            f"the target {url} has shape {view.box.shape}, but the result has shape {default_spec.shape}; "
            "give a view of that shape, or a URL"
        )
    if view.casts or set(view.map.steps) - {1}:
        raise ConfigError(f"a target cannot be a view of {url} with steps or astype(); apply them to the source")
    return Target(replace(view.move_to(default_spec.origin), producer=None), view.box.start)
