"""A watershed that is exact across blocks."""

from __future__ import annotations

from typing import Any, Literal, Unpack

import numpy as np

from arrayflow.array.inheriting import Inheritance
from arrayflow.array.interpreting import as_stored, as_values
from arrayflow.array.naming import fitted_to
from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.geometry.axes import real_numbers
from arrayflow.plan.following import following
from arrayflow.plan.overlay import overlaid
from arrayflow.plan.request import Destination, Options, Request, Source
from arrayflow.plan.segment import building
from arrayflow.plan.watershed.basins import Basins
from arrayflow.plan.watershed.flooded import DeepBasins, Seeded
from arrayflow.runtime.plan import Plan

_MOST_JOINED_AXES = 3


@following
@overlaid
def watershed(
    source: Source,
    target: Destination,
    *,
    seeds: Source | None = None,
    min_depth: float = 0,
    affinities: bool = False,
    invert: bool = False,
    threshold: float | None = None,
    connectivity: int = 1,
    min_size: int = 0,
    ids: Literal["sequential", "stable"] = "sequential",
    **options: Unpack[Options],
) -> Plan:
    """Label the basins of `source`: each element follows its lowest neighbour down to a minimum.

    Touching elements that have no lower neighbour make a plateau, which stays whole. It is a minimum, or it drains
    through the first of its elements, in C order, that touches an equal element with a way down.

    Args:
        seeds: integer labels to grow in place of the minima. What no seed reaches is 0.
        min_depth: a basin joins the one over its lowest pass, unless that is at least this far above its floor.
        affinities: the source has a channel for each axis, and channel `a` of an element says how strongly it belongs
            with the element before it on axis `a`. Each element follows its strongest edge.
        invert: climb to the maxima, as for a distance transform.
        threshold: heights above it are no object, or with `invert` those below it. Affinities below it are no edge.
        connectivity, min_size, ids: as for `segment`.
    """
    with Request(watershed, options, target, source, seeds) as request:
        given = request.source(source, rename=not affinities)
        view = as_values(given)
        if view.dtype.kind not in "biuf":
            raise ConfigError(f"watershed needs real numbers, but the source is {view.dtype}; convert it with astype()")
        dropped: tuple[int, ...] = (_channel(view),) if affinities else ()
        natural = building.without(view.spec, dropped)
        place = Inheritance(given, whole=False, dropped=dropped)
        joined = building.joined_axes(request, natural, _MOST_JOINED_AXES)
        rank = building.checked_rank(connectivity, joined, natural.shape)
        if affinities and (view.box.shape[dropped[0]] != sum(joined) or rank > 1 or invert):
            raise ConfigError(
                f"affinities=True takes one channel for each of the {sum(joined)} axes, and no connectivity= or "
                f"invert=; the source has shape {view.box.shape}, with its channels on axis {dropped[0]}"
            )
        (depth,), numbering = real_numbers("min_depth", [min_depth]), building.numbering_settings(min_size, ids)
        if depth < 0:
            raise ConfigError(f"min_depth={min_depth} is negative; give 0 or more")
        settings: dict[str, Any] = {
            "joined": joined,
            "connectivity": rank,
            "dropped": dropped,
            "invert": bool(invert or affinities),
            "threshold": building.checked_threshold(threshold),
            # A part needs to know which elements around it are flat, which their own neighbours decide.
            "halo": tuple((3 if affinities else 2) * free for free in joined),
        }
        if seeds is None:
            out = building.numbered_target(request, target, natural, place)
            kind, own = (DeepBasins, {"min_depth": depth}) if depth else (Basins, {})
            return building.labelling(request, kind, (view,), natural, out, settings | numbering | own)
        if depth or min_size or ids != "sequential":
            raise ConfigError("seeds= decides the objects and their ids; leave out min_depth=, min_size= and ids=")
        markers = as_stored(fitted_to(request.view(seeds, "seed array"), natural.shape, natural.frame.dims))
        if markers.box.shape != natural.shape or markers.dtype.kind not in "iu":
            raise ConfigError(
                f"seeds must be integer labels of shape {natural.shape}, but are {markers.dtype} of shape "
                f"{markers.box.shape}; label them with af.plan.segment, or slice or cast them to fit"
            )
        out = request.target(target, building.as_labels(natural, markers.dtype), place)
        if out.view.dtype.kind not in "iu":
            raise ConfigError(f"labels are integers, but the target is {out.view.dtype}; use {np.dtype(markers.dtype)}")
        inputs = view, markers.move_to(natural.origin)
        return building.labelling(request, Seeded, inputs, natural, out, settings, "seeded")


def _channel(view: View) -> int:
    """The axis that is named so, or else the first."""
    if view.box.ndim < 2:
        raise ConfigError("affinities=True needs a channel axis, and one other or more")
    return next((axis for axis in range(view.box.ndim) if view.frame.role(axis) == "channel"), 0)
