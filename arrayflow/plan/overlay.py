"""Labels under an OME-Zarr image's `labels/`, with its levels, where viewers look for them."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import ParamSpec, Unpack

from arrayflow.api.array import view_of
from arrayflow.api.plan import Plan, only_step
from arrayflow.errors import ConfigError, PlanError
from arrayflow.formats.spec import ZARR_FORMATS
from arrayflow.ops.pyramid import Pyramid
from arrayflow.plan.arrays.overlay import SHARED, Levels, image_above, is_plain_name, overlay_on
from arrayflow.plan.following import following
from arrayflow.plan.pyramid import pyramid
from arrayflow.plan.request import Options, Request, Source
from arrayflow.runtime.operation import producer_of
from arrayflow.stores import Location

P = ParamSpec("P")


@following
def overlay(labels: Source, image: Location | Plan, *, name: str = "labels", **options: Unpack[Options]) -> Plan:
    """Write labels into an OME-Zarr image, where viewers find them and draw them over it.

    They go to `image/labels/name`, as a mode pyramid with the image's levels.

    Args:
        labels: An array of integer labels. Its axes match the image's by name, or else from the last.
        image: The path or URL of an OME-Zarr image, or the `pyramid` plan that makes it.
        name: The name of the labels within the image.

    Returns:
        A plan. If `image` is a plan, this one runs it first.

    Raises:
        PlanError: The labels are not integers, `image` is no OME-Zarr image, or its levels do not shrink by whole
            factors.

    Example:
        >>> scan = np.arange(16, dtype="uint8").reshape(4, 4)
        >>> image = af.plan.pyramid(scan, "scan.ome.zarr", levels=2)
        >>> report = af.plan.overlay(scan // 8, image, name="halves").run()
        >>> af.open("scan.ome.zarr/labels/halves", level=1).read().tolist()
        [[0, 0], [1, 1]]
    """
    with Request(overlay, options, image, labels) as request:
        view = request.source(labels)
        if not is_plain_name(name):
            raise ConfigError(f"name={name!r} cannot name a group; use letters, digits, '-' and '_'")
        levels, after = None, None
        if isinstance(image, Plan):
            if isinstance(made := only_step(image), Pyramid) and made.image.specs[0].format in ZARR_FORMATS:
                levels = Levels(made.image.store, [spec.take(made.image.axes) for spec in made.image.specs])
                after = made.output
        elif isinstance(image, str | os.PathLike):
            levels = Levels.of(request.store(image))
        if levels is None:
            raise ConfigError(
                "image is the path of an OME-Zarr image, or a pyramid plan that writes one; this is neither"
            )
        return overlay_on(request, view, levels, name, after)


def overlaid(builder: Callable[P, Plan]) -> Callable[P, Plan]:
    """Lets a builder of labels take `image/labels/name` as its target. It writes level 0, and the others follow."""

    @functools.wraps(builder)
    def build(*args: P.args, **keywords: P.kwargs) -> Plan:
        call = inspect.signature(builder).bind(*args, **keywords)
        target, options = call.arguments.get("target"), call.arguments.setdefault("options", {})
        if target is None or not (levels := image_above(target, builder, options)):
            return builder(*args, **keywords)
        call.arguments["target"] = f"{os.fspath(target).rstrip('/')}/0"
        view = view_of(builder(*call.args, **call.kwargs).output)
        producer = producer_of(view)
        try:
            axes = levels.axes_of(view)
            steps = levels.steps(axes)
        except ConfigError as error:
            raise PlanError(*error.args) from None
        if not steps["factors"]:
            raise PlanError(f"{levels.store.url} has one level; write the labels elsewhere, and use af.plan.overlay")
        if not (producer and producer.in_place):
            call.arguments["options"] = levels.keywords(view, axes) | options
        shared = {name: options[name] for name in SHARED if name in options}
        return pyramid(builder(*call.args, **call.kwargs), method="mode", **steps, **shared)

    return build
