"""Connected components across a whole array."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, Unpack

import numpy as np

from arrayflow.api.lazy import Lazy, otsu
from arrayflow.api.plan import Plan
from arrayflow.array.inheriting import Inheritance
from arrayflow.array.interpreting import as_stored, as_values
from arrayflow.errors import ConfigError
from arrayflow.expr.decoding import decoded
from arrayflow.ops.labelling.segment import Segment
from arrayflow.plan.arrays import labelling
from arrayflow.plan.following import following
from arrayflow.plan.overlay import overlaid
from arrayflow.plan.request import Destination, Options, Request, Source


@following
@overlaid
def segment(
    source: Source,
    target: Destination | None = None,
    *,
    threshold: float | Literal["otsu"] | Lazy | None = None,
    connectivity: int = 1,
    multilabel: bool = False,
    min_size: int = 0,
    ids: Literal["sequential", "stable"] = "sequential",
    **options: Unpack[Options],
) -> Plan:
    """Label the connected components of `source >= threshold`, or of its non-zero values if there is no threshold.

    Packed numbers are unpacked first, and a missing value is never part of an object.

    Args:
        source: A path, URL, Array, Lazy or plan.
        target: Where to store the labels. Leave it out to keep them in the scratch of the step that reads them.
        threshold: A number, a Lazy that broadcasts to the source, or "otsu" for what is above `af.otsu(source)`.
        connectivity: SciPy's 1 to ndim, or the number of neighbours: 4 or 8 in 2-D, and 6, 18 or 26 in 3-D.
        multilabel: Whether only equal values join. Zero is never an object.
        min_size: Objects with fewer elements are dropped.
        ids: "sequential" numbers objects as `scipy.ndimage.label` does. With "stable", an id is 1 + the flat index of
            the object's first element, so an edit that does not touch an object never renames it.

    Returns:
        A plan. The `result` of its report has the number of objects.

    Example:
        >>> plan = af.plan.segment(np.array([9, 8, 1, 0, 7]), "labels.zarr", threshold="otsu")
        >>> plan.run().result, plan.output.read()
        ({'objects': 2}, array([1, 1, 0, 0, 2], dtype=uint32))
    """
    with Request(segment, options, target, source) as request:
        given = request.source(source)
        if isinstance(threshold, Lazy) or (isinstance(threshold, str) and threshold == "otsu"):
            values = Lazy(decoded(given))
            inside = values >= threshold if isinstance(threshold, Lazy) else values > otsu(values)
            if inside.shape != values.shape:
                raise ConfigError(f"a threshold of shape {np.shape(threshold)} does not broadcast to {values.shape}")
            view, threshold = request.view(np.where(inside, values, 0) if multilabel else inside), None
        else:
            view = as_stored(given) if multilabel else as_values(given)
        if view.meaning and threshold is not None:  # NaN is below any threshold as it is.
            view = replace(view, meaning=view.meaning.without_nan())
        joined = labelling.joined_axes(request, view.spec)
        if view.dtype.kind not in ("biu" if multilabel else "biuf"):
            needs = "multilabel=True needs integer labels" if multilabel else "segment needs real numbers"
            raise ConfigError(f"{needs}, but the source is {view.dtype}; convert it with astype()")
        settings = {
            "threshold": labelling.checked_threshold(threshold),
            "joined": joined,
            "connectivity": labelling.checked_rank(connectivity, joined, view.box.shape),
            "multilabel": bool(multilabel),
            **labelling.numbering_settings(min_size, ids),
        }
        out = labelling.numbered_target(
            request, target, view.spec, Inheritance(given, whole=False), () if ids == "stable" or multilabel else joined
        )
        return labelling.labelling_plan(request, Segment, (view,), view.spec, out, settings, halo=(0,) * len(joined))
