"""A watershed that is exact across blocks."""

from __future__ import annotations

from typing import Any, Literal, Unpack

import numpy as np

from arrayflow.api.plan import Plan
from arrayflow.array.inheriting import Inheritance
from arrayflow.array.interpreting import as_stored, as_values
from arrayflow.array.naming import fitted_to
from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.geometry.axes import real_numbers
from arrayflow.ops.watershed.basins import Basins
from arrayflow.ops.watershed.flood_watershed import DeepBasins, Seeded
from arrayflow.plan.arrays import labelling
from arrayflow.plan.following import following
from arrayflow.plan.overlay import overlaid
from arrayflow.plan.request import Destination, Options, Request, Source

_MOST_JOINED_AXES = 3


@following
@overlaid
def watershed(
    source: Source,
    target: Destination | None = None,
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
    """Label the basins of a height map: each element follows its lowest neighbour down to a minimum.

    The result does not depend on the blocks. Touching elements that have no lower neighbour make a plateau, which stays
    whole. A plateau is a minimum, or else it drains through the first of its elements, in C order, that touches an
    equal element with a way down.

    Args:
        source: The heights: a path, URL, Array, NumPy array or plan. Elements join along at most three axes.
        target: Where to store the labels: a path, a URL or a writable Array.
            Leave it out to keep the result in the scratch of the step that reads it.
        seeds: Integer labels to grow in place of the minima. They keep their ids, and what no seed reaches is 0. It
            cannot be combined with `min_depth`, `min_size` or `ids`.
        min_depth: A basin joins the basin beyond its lowest pass, unless that pass is at least this far above its
            floor.
        affinities: Whether the source holds affinities in place of heights. It then has a channel for each axis, and
            channel `a` of an element says how strongly that element belongs with the one before it on axis `a`. Each
            element follows its strongest edge.
        invert: Whether to climb to the maxima, as for a distance transform.
        threshold: Heights above it are background, or with `invert` those below it. Affinities below it are cut.
        connectivity: Which elements are neighbours: SciPy's 1 to ndim, or their count: 4 or 8 in 2-D, and 6, 18 or 26
            in 3-D.
        min_size: Drop the objects with fewer elements than this.
        ids: "sequential" numbers the objects from 1, in the C order of their first elements. "stable" gives each object
            1 + the flat index of its first element, so an edit elsewhere never renames it.
        **options: The keywords of every builder, such as `region`, `mask`, `per`, `block` and `memory`, and those of
            `af.create` for a new target.

    Returns:
        A plan. Nothing is written until it runs. Without `seeds`, the `result` of its report has the number of objects.

    Example:
        >>> heights = np.array([[2, 0, 3, 9, 4, 1, 2]], "float32")
        >>> plan = af.plan.watershed(heights, "basins.zarr")
        >>> plan.run().result
        {'objects': 2}
        >>> plan.output.read().tolist()
        [[1, 1, 1, 1, 2, 2, 2]]
    """
    with Request(watershed, options, target, source, seeds) as request:
        given = request.source(source, rename=not affinities)
        view = as_values(given)
        if view.dtype.kind not in "biuf":
            raise ConfigError(f"watershed needs real numbers, but the source is {view.dtype}; convert it with astype()")
        dropped: tuple[int, ...] = (_channel(view),) if affinities else ()
        default_spec = labelling.without(view.spec, dropped)
        place = Inheritance(given, whole=False, dropped=dropped)
        joined = labelling.joined_axes(request, default_spec, _MOST_JOINED_AXES)
        rank = labelling.checked_rank(connectivity, joined, default_spec.shape)
        if affinities and (view.box.shape[dropped[0]] != sum(joined) or rank > 1 or invert):
            raise ConfigError(
                f"affinities=True takes one channel for each of the {sum(joined)} axes, and no connectivity= or "
                f"invert=; the source has shape {view.box.shape}, with its channels on axis {dropped[0]}"
            )
        (depth,), numbering = real_numbers("min_depth", [min_depth]), labelling.numbering_settings(min_size, ids)
        if depth < 0:
            raise ConfigError(f"min_depth={min_depth} is negative; give 0 or more")
        settings: dict[str, Any] = {
            "joined": joined,
            "connectivity": rank,
            "dropped": dropped,
            "invert": bool(invert or affinities),
            "threshold": labelling.checked_threshold(threshold),
            # A part must know which of the elements around it are flat, and that depends on their neighbours too.
            "halo": tuple((3 if affinities else 2) * free for free in joined),
        }
        if seeds is None:
            out = labelling.numbered_target(request, target, default_spec, place)
            kind, own = (DeepBasins, {"min_depth": depth}) if depth else (Basins, {})
            return labelling.labelling_plan(request, kind, (view,), default_spec, out, settings | numbering | own)
        if depth or min_size or ids != "sequential":
            raise ConfigError("seeds= decides the objects and their ids; leave out min_depth=, min_size= and ids=")
        markers = as_stored(fitted_to(request.view(seeds, "seed array"), default_spec.shape, default_spec.frame.dims))
        if markers.box.shape != default_spec.shape or markers.dtype.kind not in "iu":
            raise ConfigError(
                f"seeds must be integer labels of shape {default_spec.shape}, but are {markers.dtype} of shape "
                f"{markers.box.shape}; label them with af.plan.segment, or slice or cast them to fit"
            )
        out = request.target(target, labelling.as_labels(default_spec, markers.dtype), place)
        if out.view.dtype.kind not in "iu":
            raise ConfigError(f"labels are integers, but the target is {out.view.dtype}; use {np.dtype(markers.dtype)}")
        inputs = view, markers.move_to(default_spec.origin)
        return labelling.labelling_plan(request, Seeded, inputs, default_spec, out, settings, "seeded")


def _channel(view: View) -> int:
    """The axis of the affinities' channels: the one that is named as a channel, or else the first."""
    if view.box.ndim < 2:
        raise ConfigError("affinities=True needs a channel axis, and one other or more")
    return next((axis for axis in range(view.box.ndim) if view.frame.role(axis) == "channel"), 0)
