"""Connected components across a whole array."""

from __future__ import annotations

import math
import numbers
from dataclasses import replace
from typing import Literal, Unpack

import numpy as np

from arrayflow.errors import ConfigError, suggest
from arrayflow.geometry import Index
from arrayflow.geometry.axes import is_whole, whole_numbers
from arrayflow.plan.request import Destination, Options, Request, Source
from arrayflow.plan.segment.operation import Segment
from arrayflow.runtime.plan import Plan

_NEIGHBOURS = {2: {4: 1, 8: 2}, 3: {6: 1, 18: 2, 26: 3}}
_MOST_JOINED_AXES = 6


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

    Args:
        connectivity: SciPy's 1 to ndim, or the neighbour count: 4 or 8 in 2-D, and 6, 18 or 26 in 3-D.
        multilabel: join only equal values. Zero is never an object.
        min_size: drop objects with fewer elements.
        ids: "sequential" numbers objects as `scipy.ndimage.label` does. "stable" is 1 + the flat index of an
            object's first element, so an edit that does not touch an object never renames it.
    """
    with Request(segment, options, target, source) as request:
        view = request.source(source)
        per = request.per(view.frame.dims)
        joined = tuple(axis not in per for axis in range(view.box.ndim))
        if not 1 <= sum(joined) <= _MOST_JOINED_AXES:
            raise ConfigError(
                f"segment joins elements along 1 to {_MOST_JOINED_AXES} axes, not {sum(joined)}; see per="
            )
        if ids not in ("sequential", "stable"):
            raise ConfigError(f"ids={ids!r} is not known; {suggest(ids, ['sequential', 'stable'])}")
        if threshold is not None and (not isinstance(threshold, numbers.Real) or math.isnan(threshold)):
            raise ConfigError(f"threshold={threshold!r} must be a number")
        if view.dtype.kind not in ("biu" if multilabel else "biuf"):
            needs = "multilabel=True needs integer labels" if multilabel else "segment needs real numbers"
            raise ConfigError(f"{needs}, but the source is {view.dtype}; convert it with astype()")

        def largest_id(shape: Index) -> int:
            if ids == "stable" or multilabel:
                return math.prod(shape)
            # Two objects cannot be side by side, so a chequerboard has the most.
            return math.prod(shape[a] for a in per) * -(
                -math.prod(n for n, j in zip(shape, joined, strict=True) if j) // 2
            )

        dtype = np.dtype(np.uint32 if largest_id(view.box.shape) < 2**32 else np.uint64)
        out = request.target(target, replace(view.spec, dtype=dtype, fill_value=dtype.type(0), kind="labels"))
        region, stored = request.region(out, view.frame.dims), out.view.dtype
        if region.size >= 2**62:
            raise ConfigError("segment numbers at most 2**62 elements; give it a region=")
        if stored.kind not in "iu" or np.iinfo(stored).max < largest_id(region.shape):
            raise ConfigError(
                f"labels could overflow: ids can reach {largest_id(region.shape):,}, which the {stored} target "
                f"{out.store.url} cannot hold; use {dtype}, and copy to a narrower dtype once the count is known"
            )
        mask = request.mask(view.box, view.frame)
        settings = {
            "threshold": threshold.item() if isinstance(threshold, np.generic) else threshold,
            "joined": joined,
            "connectivity": _rank(connectivity, sum(joined)),
            "multilabel": bool(multilabel),
            "min_size": whole_numbers("min_size", [min_size], 0)[0],
            "stable": ids == "stable",
        }
        operation = Segment(
            **request.common(),
            **settings,  # type: ignore[arg-type]
            sources=(view, mask.view) if mask else (view,),
            targets=(out,),
            region=region,
            parameters=(settings, None if region == view.box else region, mask and mask.parameters),
            scratch_use="kept",
            mask=mask,
        )
        request.check(operation.sources, [out])
        operation.tile(request.block(out.view, view.frame.dims))
        return request.plan(operation)


def _rank(connectivity: int, ndim: int) -> int:
    choices = {rank: rank for rank in range(1, ndim + 1)} | _NEIGHBOURS.get(ndim, {})
    if not is_whole(connectivity) or connectivity not in choices:
        raise ConfigError(
            f"connectivity={connectivity!r} does not fit {ndim} axes; choose from {', '.join(map(str, choices))}"
        )
    return choices[connectivity]
