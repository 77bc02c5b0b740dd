"""Connected components across a whole array."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, Unpack

from arrayflow.array.inheriting import Inheritance
from arrayflow.array.interpreting import as_stored, as_values
from arrayflow.errors import ConfigError
from arrayflow.plan.following import following
from arrayflow.plan.overlay import overlaid
from arrayflow.plan.request import Destination, Options, Request, Source
from arrayflow.plan.segment import building
from arrayflow.plan.segment.operation import Segment
from arrayflow.runtime.plan import Plan


@following
@overlaid
def segment(
    source: Source,
    target: Destination,
    *,
    threshold: float | None = None,
    connectivity: int = 1,
    multilabel: bool = False,
    min_size: int = 0,
    ids: Literal["sequential", "stable"] = "sequential",
    **options: Unpack[Options],
) -> Plan:
    """Label the connected components of `source >= threshold`, or of its non-zero values with no threshold.

    Packed numbers are unpacked first, and a missing value is never part of an object.

    Args:
        connectivity: SciPy's 1 to ndim, or the neighbour count: 4 or 8 in 2-D, and 6, 18 or 26 in 3-D.
        multilabel: join only equal values. Zero is never an object.
        min_size: drop objects with fewer elements.
        ids: "sequential" numbers objects as `scipy.ndimage.label` does. "stable" is 1 + the flat index of an
            object's first element, so an edit that does not touch an object never renames it.
    """
    with Request(segment, options, target, source) as request:
        given = request.source(source)
        view = as_stored(given) if multilabel else as_values(given)
        if view.meaning and threshold is not None:  # NaN is below any threshold as it is.
            view = replace(view, meaning=view.meaning.without_nan())
        joined = building.joined_axes(request, view.spec)
        if view.dtype.kind not in ("biu" if multilabel else "biuf"):
            needs = "multilabel=True needs integer labels" if multilabel else "segment needs real numbers"
            raise ConfigError(f"{needs}, but the source is {view.dtype}; convert it with astype()")
        settings = {
            "threshold": building.checked_threshold(threshold),
            "joined": joined,
            "connectivity": building.checked_rank(connectivity, joined, view.box.shape),
            "multilabel": bool(multilabel),
            **building.numbering_settings(min_size, ids),
        }
        out = building.numbered_target(
            request, target, view.spec, Inheritance(given, whole=False), () if ids == "stable" or multilabel else joined
        )
        return building.labelling(request, Segment, (view,), view.spec, out, settings, halo=(0,) * len(joined))
