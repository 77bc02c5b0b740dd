"""Has the pyramid of an OME-Zarr image carry the label images under its `labels/`."""

from __future__ import annotations

import copy
from typing import Any, cast

from arrayflow.api.array import Array, view_of
from arrayflow.api.plan import Plan, only_step, operations_of
from arrayflow.array.levels import if_readable, label_names, level_paths, open_level
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, CorruptDataError, NotFoundError, warn
from arrayflow.formats import ome
from arrayflow.formats.documents import read_document
from arrayflow.formats.layout import MARK
from arrayflow.formats.nodes import read_node
from arrayflow.formats.spec import ZARR_FORMATS
from arrayflow.ops.image import Image
from arrayflow.ops.pyramid import Pyramid
from arrayflow.plan.arrays.overlay import SHARED, Levels, is_plain_name, overlay_on
from arrayflow.plan.request import Request
from arrayflow.stores import Store

_LINEAGE = "the labels of the source"


def with_labels(request: Request, view: View, plan: Plan) -> Plan:
    """The plan of the pyramid of `view`, followed by a pyramid of each of the source's label images."""
    leader = cast(Pyramid, only_step(plan))
    folder, names = _listed(view)
    for name in names:
        try:
            if folder and (own := _carrying(request, view, leader.image, folder, name)):
                leader.followers += operations_of(own)
        except (ConfigError, CorruptDataError, NotFoundError) as error:
            source = view.volume.described_by.url
            warn(f"the labels {name!r} of {source} are left out, since {error}; write them with af.plan.overlay")
    return Plan(operations_of(plan)) if names else plan


def _listed(view: View) -> tuple[Store | None, list[Any]]:
    """The group of label images beside the level that `view` shows, and the names that it lists."""
    source = view.volume.described_by
    image = source.store.parent() if source.store and source.spec.format in ZARR_FORMATS else None
    with if_readable():
        if image and not view.producer and (names := label_names(image, source.spec.format)):
            return image.child(ome.LABELS), names if Levels.of(image) else []
    return None, []


def _carrying(request: Request, view: View, image: Image, folder: Store, name: Any) -> Plan | None:
    """The plan that copies one label image, or None if another plan has put that name in the target."""
    base = image.specs[0].take(image.axes)
    if not is_plain_name(name) or base.format not in ZARR_FORMATS:
        raise ConfigError("only OME-Zarr has a place for them, and only under a plain name")
    if request.options.get("region") is not None:
        raise ConfigError("the plan has a region=")
    there = image.store.child(f"{ome.LABELS}/{name}")
    if there.names() and (read_document(there, f"0/{MARK}") or {}).get("lineage") != _LINEAGE and not image.check():
        return None
    own = copy.copy(request)
    own.options = options = {key: value for key, value in request.options.items() if key in SHARED}
    own.sources, own.lineage = [], _LINEAGE
    levels = _levels(folder.child(name))
    if fitting := next((each for each in levels if _covers(each, view)), None):
        options |= {key: getattr(base.frame, key) for key in ("voxel_size", "units", "translation")}
        options["origin"] = base.origin
    elif view.map != View.of(view.volume).map or base.frame != view.volume.spec.frame:
        raise ConfigError("they have another shape than the image")
    labels = _cut_like(fitting, view) if fitting else levels[0]
    return overlay_on(own, labels, Levels(image.store, [spec.take(image.axes) for spec in image.specs]), name, None)


def _levels(group: Store) -> list[View]:
    node = read_node(group, *ZARR_FORMATS)
    if not node or not (paths := level_paths(group, node)):
        raise ConfigError("they are no multiscale image")
    return [View.of(open_level(group, node, path).volume()) for path in paths]


def _covers(labels: View, view: View) -> bool:
    """Whether the labels have an element for each of the image's in space, and on other axes those or one for all."""
    if view.volume.inputs or None in view.map.axes:
        raise ConfigError("the source is more than a slice of the image")
    spec, sizes = view.volume.spec, dict(zip(labels.frame.dims, labels.box.shape, strict=True))
    dims = view.volume.stored_dims or spec.frame.dims
    fits = (sizes.get(dim, 1) in (spec.shape[axis], axis not in spec.frame.space) for axis, dim in enumerate(dims))
    return sizes.keys() <= set(dims) and all(fits)


def _cut_like(labels: View, view: View) -> View:
    """The part of the labels that lies under the view of their image, with the view's axes."""
    spec, own = view.volume.spec, labels.frame.dims
    dims = view.volume.stored_dims or spec.frame.dims
    lacking = [dim for dim in dims if dim not in own]
    whole = Array(labels)[(*[None] * len(lacking), ...)].transpose(*map([*lacking, *own].index, dims))
    key: list[Any] = []
    for axis, indices in enumerate(view.map.ranges()):
        taken = indices[:: 1 if view.map.step[axis] > 0 else -1] if whole.shape[axis] == spec.shape[axis] else range(1)
        run = slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step)
        key.append(run if axis in view.map.axes else taken[0])
    kept = [axis for axis in view.map.axes if axis is not None]
    return view_of(whole[tuple(key)].transpose(*map(sorted(kept).index, kept)))
