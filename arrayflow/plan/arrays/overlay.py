"""Plans a pyramid of labels with the levels of the OME-Zarr image that holds it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from arrayflow.api.array import Array, view_of
from arrayflow.api.plan import Plan
from arrayflow.array.levels import level_paths, open_level
from arrayflow.array.naming import without_extra_axes
from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.formats import ome
from arrayflow.formats.nodes import read_node
from arrayflow.formats.spec import ZARR_FORMATS, Spec
from arrayflow.geometry import Frame, Index
from arrayflow.plan.arrays.pyramid import pyramid_of
from arrayflow.plan.request import Request
from arrayflow.stores import Store

SHARED = ("memory", "overwrite", "durable", "storage_options")


class Levels(NamedTuple):
    store: Store
    specs: list[Spec]

    @classmethod
    def of(cls, store: Store | None) -> Levels | None:
        node = store and read_node(store, *ZARR_FORMATS)
        if not (store and node and node.is_group and (paths := level_paths(store, node))):
            return None
        return cls(store, [open_level(store, node, path).spec for path in paths])

    def axes_of(self, view: View) -> Index:
        """The image's axis for each of the labels': by name, or else the last ones."""
        dims, ndim = self.specs[0].frame.dims, view.box.ndim
        if ndim > len(dims):
            raise ConfigError(f"labels of shape {view.box.shape} have more axes than {self.store.url}; index them")
        if all(dim is not None and dim in dims for dim in view.frame.dims):
            return tuple(map(dims.index, view.frame.dims))
        return tuple(range(len(dims) - ndim, len(dims)))

    def keywords(self, view: View, axes: Index, added: Sequence[int] = ()) -> dict[str, Any]:
        """The keywords of `af.create` that align labels with the image, unless they have coordinates of their own."""
        base = self.specs[0].take(axes)
        own: dict[str, Any] = {"dims": base.frame.dims, "format": base.format, "kind": "labels"}
        is_plain = replace(view.frame, dims=(None,) * len(axes)) == Frame.plain(len(axes)) and not any(view.box.start)
        if is_plain and all(n == base.shape[a] or a in added for a, n in enumerate(view.box.shape)):
            own |= {name: getattr(base.frame, name) for name in ("voxel_size", "units", "translation")}
            own["origin"] = base.origin
        return own

    def steps(self, axes: Index) -> dict[str, Any]:
        """The keywords of `pyramid` that give the image's levels."""
        factors = []
        for fine, coarse in zip(self.specs, self.specs[1:], strict=False):
            ratios = [coarse.frame.voxel_size[axis] / fine.frame.voxel_size[axis] for axis in axes]
            if any(ratio < 0.9 or abs(ratio / round(ratio) - 1) > 0.1 for ratio in ratios):
                raise ConfigError(
                    f"the levels of {self.store.url} shrink by {ratios}, which are no whole numbers; write the labels "
                    "with pyramid, and give it factors="
                )
            factors.append([round(ratio) for ratio in ratios])
        return {"levels": len(self.specs), "factors": factors or None}


def overlay_on(request: Request, view: View, image: Levels, name: str, after: View | None, **given: Any) -> Plan:
    """Plan the pyramid of labels at `image/labels/name`. `given` has keywords of `pyramid`."""
    if view.dtype.kind not in "iu":
        raise ConfigError(f"an overlay has integer labels, but these are {view.dtype}; convert them with astype()")
    view = without_extra_axes(view, image.specs[0].frame.dims) if all(view.frame.dims) else view
    axes, every = image.axes_of(view), tuple(range(len(image.specs[0].shape)))
    missing = [axis for axis in every if axis not in axes]
    view = view_of(Array(view)[(*[None] * len(missing), ...)].transpose(*map([*missing, *axes].index, every)))
    options = {
        key: value for key, value in request.options.items() if value is not None and key not in ("dims", "series")
    }
    request.options = image.keywords(view, every, missing) | options
    if given.get("factors") is None and given.get("levels") in (None, len(image.specs)):
        given |= image.steps(every)
    group = image.store.child(f"{ome.LABELS}/{name}", durable=options.get("durable", True))
    return pyramid_of(request, request.source(Array(view)), group, after=after, **given)


def is_plain_name(name: object) -> bool:
    return (
        isinstance(name, str)
        and name[:1] not in ("", ".", "_")
        and not set(name) & set("/\\\0")
        and name != "zarr.json"
    )


def image_above(target: object, builder: Callable[..., Plan], options: Any) -> Levels | None:
    """The OME-Zarr image, if the target is `image/labels/NAME`."""
    if not isinstance(target, str | os.PathLike) or os.fspath(target).rstrip("/").split("/")[-2:-1] != [ome.LABELS]:
        return None
    with Request(builder, options, target) as request:
        store = request.store(target)
        if (node := read_node(store)) and not node.is_group:
            return None  # A plain array was written there before there was an image.
        image = (folder := store.parent()) and folder.parent()
        if (levels := Levels.of(image)) is None and image and image.name.lower().endswith(".ome.zarr"):
            raise ConfigError(
                f"{image.url} is no image yet, so its levels are not known; write it first, or write the labels "
                "elsewhere and give overlay the image's plan"
            )
        return levels
