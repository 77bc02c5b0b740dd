"""The argument checks and plan assembly that `segment`, `segment_with` and `watershed` share."""

from __future__ import annotations

import math
import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.api.plan import Plan
from arrayflow.array.inheriting import Inheritance
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, suggest, warn
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Index
from arrayflow.geometry.axes import is_whole, whole_numbers
from arrayflow.identity.encoding import Named
from arrayflow.ops.labelling.blockwise import BlockwiseLabelling
from arrayflow.plan.request import Destination, Request
from arrayflow.runtime.target import Target

_NEIGHBOURS = {2: {4: 1, 8: 2}, 3: {6: 1, 18: 2, 26: 3}}


def joined_axes(request: Request, spec: Spec, most: int = 6) -> tuple[bool, ...]:
    """For each axis, whether neighbours along it can belong to one object.

    That is every axis outside `per=`. If that makes more than `most`, axes of size one are left out.
    """
    frame, per = spec.frame, request.per(spec.frame.dims)
    joined = [axis not in per for axis in range(len(spec.shape))]
    ones = [axis for axis, n in enumerate(spec.shape) if n == 1 and joined[axis]]
    for axis in sorted(ones, key=lambda axis: frame.role(axis) == "space")[: max(sum(joined) - most, 0)]:
        joined[axis] = False
    if not 1 <= sum(joined) <= most:
        raise ConfigError(f"{request.name} joins elements along 1 to {most} axes, not {sum(joined)}; see per=")
    others = [frame.dims[axis] for axis, n in enumerate(spec.shape) if n > 1 and axis not in frame.space]
    if others and frame.space and request.options.get("per") is None:
        warn(
            f"{request.name} joins objects across {' and '.join(map(str, others))} as it does in space; pass "
            f"per={others} to label each index alone, or per=[] if that is what you want"
        )
    return tuple(joined)


def checked_rank(connectivity: int, joined: tuple[bool, ...], shape: Index) -> int:
    """Convert `connectivity` to SciPy's rank, from 1 to the number of joined axes.

    A count of neighbours may ignore axes of size one: 8 is accepted for an array of shape (1, y, x).
    """
    ndim, long = sum(joined), sum(free and n != 1 for free, n in zip(joined, shape, strict=True))
    choices = {count: rank for axes in range(long, ndim) for count, rank in _NEIGHBOURS.get(axes, {}).items()}
    choices |= {rank: rank for rank in range(1, ndim + 1)} | _NEIGHBOURS.get(ndim, {})
    if not is_whole(connectivity) or connectivity not in choices:
        listed = ", ".join(map(str, sorted(choices)))
        raise ConfigError(f"connectivity={connectivity!r} does not fit {ndim} axes; choose from {listed}")
    return choices[connectivity]


def checked_threshold(threshold: Any) -> Any:
    if threshold is not None and (not isinstance(threshold, numbers.Real) or math.isnan(threshold)):
        raise ConfigError(f"threshold={threshold!r} must be a number")
    return threshold.item() if isinstance(threshold, np.generic) else threshold


def numbering_settings(min_size: int, ids: str) -> dict[str, Any]:
    if ids not in ("sequential", "stable"):
        raise ConfigError(f"ids={ids!r} is not known; {suggest(ids, ['sequential', 'stable'])}")
    return {"min_size": whole_numbers("min_size", [min_size], 0)[0], "stable": ids == "stable"}


def numbered_target(
    request: Request, target: Destination | None, default_spec: Spec, place: Inheritance, apart: tuple[bool, ...] = ()
) -> Target:
    """The target for the labels, with a dtype that is checked to hold the largest possible id.

    If two objects can never touch, pass the joined axes as `apart`. That halves the largest possible id.
    """

    def largest_id(shape: Index) -> int:
        alone = math.prod(n for n, free in zip(shape, apart, strict=False) if not free)
        # If objects cannot touch, a chequerboard has the most of them.
        return alone * -(-(math.prod(shape) // max(alone, 1)) // 2) if apart else math.prod(shape)

    dtype = np.dtype(np.uint32 if largest_id(default_spec.shape) < 2**32 else np.uint64)
    out = request.target(target, as_labels(default_spec, dtype), place)
    largest, stored = largest_id(request.region(out, default_spec.frame.dims).shape), out.view.dtype
    if stored.kind not in "iu" or np.iinfo(stored).max < largest:
        raise ConfigError(
            f"labels could overflow: ids can reach {largest:,}, which the {stored} target "
            f"{out.store.url} cannot hold; use {dtype}, and copy to a narrower dtype once the count is known"
        )
    return out


def as_labels(default_spec: Spec, dtype: np.dtype[Any]) -> Spec:
    return replace(default_spec, dtype=dtype, fill_value=dtype.type(0), kind="labels")


def without(spec: Spec, dropped: Index) -> Spec:
    return spec.take(tuple(axis for axis in range(len(spec.shape)) if axis not in dropped))


def labelling_plan(
    request: Request,
    kind: type[BlockwiseLabelling],
    inputs: tuple[View, ...],
    default_spec: Spec,
    out: Target,
    settings: dict[str, Any],
    detail: object = None,
    **more: Any,
) -> Plan:
    """Build the plan of one operation of the class `kind`.

    `settings` and `more` are fields of the operation. `settings` and `detail` go into its fingerprint, and `more` does
    not.
    """
    region, mask = request.region(out, default_spec.frame.dims), request.mask(default_spec.box, default_spec.frame)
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
            region=None if region == default_spec.box else region,
            mask=mask and mask.parameters,
        ),
        scratch_use="kept",
        mask=mask,
    )
    request.check(operation.sources, [out])
    operation.tile(request.block(out.view, default_spec.frame.dims))
    return request.plan(operation)
