"""The checks that the builders of labels share."""

from __future__ import annotations

import math
import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.array.view import View
from arrayflow.errors import ConfigError, suggest
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Dims, Index
from arrayflow.geometry.axes import is_whole, whole_numbers
from arrayflow.identity.encoding import Named
from arrayflow.plan.request import Destination, Request
from arrayflow.plan.segment.parts import Parted
from arrayflow.runtime.plan import Plan
from arrayflow.runtime.target import Target

_NEIGHBOURS = {2: {4: 1, 8: 2}, 3: {6: 1, 18: 2, 26: 3}}


def joined_axes(request: Request, dims: Dims, most: int = 6) -> tuple[bool, ...]:
    per = request.per(dims)
    joined = tuple(axis not in per for axis in range(len(dims)))
    if not 1 <= sum(joined) <= most:
        raise ConfigError(f"{request.name} joins elements along 1 to {most} axes, not {sum(joined)}; see per=")
    return joined


def checked_rank(connectivity: int, ndim: int) -> int:
    choices = {rank: rank for rank in range(1, ndim + 1)} | _NEIGHBOURS.get(ndim, {})
    if not is_whole(connectivity) or connectivity not in choices:
        raise ConfigError(
            f"connectivity={connectivity!r} does not fit {ndim} axes; choose from {', '.join(map(str, choices))}"
        )
    return choices[connectivity]


def checked_threshold(threshold: Any) -> Any:
    if threshold is not None and (not isinstance(threshold, numbers.Real) or math.isnan(threshold)):
        raise ConfigError(f"threshold={threshold!r} must be a number")
    return threshold.item() if isinstance(threshold, np.generic) else threshold


def numbering_settings(min_size: int, ids: str) -> dict[str, Any]:
    if ids not in ("sequential", "stable"):
        raise ConfigError(f"ids={ids!r} is not known; {suggest(ids, ['sequential', 'stable'])}")
    return {"min_size": whole_numbers("min_size", [min_size], 0)[0], "stable": ids == "stable"}


def numbered_target(request: Request, target: Destination, natural: Spec, apart: tuple[bool, ...] = ()) -> Target:
    """A target that no ids can overflow. `apart` has the joined axes, if two objects cannot be side by side."""

    def largest_id(shape: Index) -> int:
        alone = math.prod(n for n, free in zip(shape, apart, strict=False) if not free)
        # A chequerboard then has the most.
        return alone * -(-(math.prod(shape) // max(alone, 1)) // 2) if apart else math.prod(shape)

    dtype = np.dtype(np.uint32 if largest_id(natural.shape) < 2**32 else np.uint64)
    out = request.target(target, as_labels(natural, dtype))
    largest, stored = largest_id(request.region(out, natural.frame.dims).shape), out.view.dtype
    if stored.kind not in "iu" or np.iinfo(stored).max < largest:
        raise ConfigError(
            f"labels could overflow: ids can reach {largest:,}, which the {stored} target "
            f"{out.store.url} cannot hold; use {dtype}, and copy to a narrower dtype once the count is known"
        )
    return out


def as_labels(natural: Spec, dtype: np.dtype[Any]) -> Spec:
    return replace(natural, dtype=dtype, fill_value=dtype.type(0), kind="labels")


def without(spec: Spec, dropped: Index) -> Spec:
    return spec.take(tuple(axis for axis in range(len(spec.shape)) if axis not in dropped))


def labelling(
    request: Request,
    kind: type[Parted],
    inputs: tuple[View, ...],
    natural: Spec,
    out: Target,
    settings: dict[str, Any],
    detail: object = None,
    **more: Any,
) -> Plan:
    """The plan of an operation of that kind. Its `settings` and `detail` decide its values, and `more` does not."""
    region, mask = request.region(out, natural.frame.dims), request.mask(natural.box, natural.frame)
    if region.size >= 2**kind.INDEX_BITS:
        raise ConfigError(f"{request.name} numbers at most 2**{kind.INDEX_BITS} elements; give it a region=")
    operation = kind(
        **request.common(),
        **settings,
        **more,
        inputs=inputs,
        sources=(*inputs, mask.view) if mask else inputs,
        targets=(out,),
        region=region,
        parameters=Named(
            settings=settings,
            kind=detail,
            region=None if region == natural.box else region,
            mask=mask and mask.parameters,
        ),
        scratch_use="kept",
        mask=mask,
    )
    request.check(operation.sources, [out])
    operation.tile(request.block(out.view, natural.frame.dims))
    return request.plan(operation)
