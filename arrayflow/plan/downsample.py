"""One coarser array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from arrayflow.array.inheriting import Inheritance
from arrayflow.array.reduction import Method, Reduction, reducible, window_of
from arrayflow.array.view import View
from arrayflow.datasets.dataset import Dataset
from arrayflow.errors import ConfigError
from arrayflow.expr.coarsening import Coarsen
from arrayflow.expr.node import Node
from arrayflow.expr.storing import AsStored
from arrayflow.expr.volume import node_of_view
from arrayflow.geometry import Box
from arrayflow.geometry.axes import PerAxis
from arrayflow.identity.encoding import Named
from arrayflow.ops.blocks import keep_or_choose
from arrayflow.ops.write import stored_in
from arrayflow.plan.cascade import Cascade
from arrayflow.plan.following import following
from arrayflow.plan.request import Destination, Labelled, Options, Request
from arrayflow.runtime.operation import Operation, Part, Stage
from arrayflow.runtime.plan import Plan


@following
def downsample(
    source: Labelled,
    target: Destination | None = None,
    *,
    factors: PerAxis[int] | None = None,
    method: Method | None = None,
    nodata: Any = None,
    variables: str | Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Reduce each window of `factors` to one element. Windows follow absolute coordinates, and sizes round up.

    Args:
        source: A path, URL, Array, Lazy, plan, NumPy array or dataset.
        target: Where to store the result. For one array, leave it out to fuse this step into the next.
        factors: The window: one number for the axes of space, one per axis, or a dict by axis name. By default, the
            factors that even out the voxels.
        method: By default "mode" for labels and categories, and "mean" for the rest. Integer means round
            halves to even, the mode takes the smallest of tied values, and the median the lower middle.
        nodata: A value to leave out of every window; NaN is allowed. For one array it replaces the missing values
            that the array declares. A dataset's own missing values are always left out.
        variables: The variables of a dataset to downsample, with their coordinates. By default, all.

    Returns:
        A plan. Nothing is written until it runs.

    Example:
        >>> plan = af.plan.downsample(np.array([1, 3, 5, 7, 9]), "small.zarr", factors=2)
        >>> report = plan.run()
        >>> plan.output.read().tolist()
        [2, 6, 9]
    """
    with Request(downsample, options, target, source) as request:
        view = request.either(source, target, variables=variables, factors=factors, method=method, nodata=nodata)
        if isinstance(view, Dataset):
            from arrayflow.plan.datasets.coarsening import downsample_dataset

            return downsample_dataset(request, view, target, factors, method, nodata)
        view, how = reducible(view, method, nodata)
        return request.plan(downsampling(request, view, target, factors=factors, method=how, nodata=nodata))


def downsampling(
    request: Request, view: View, target: Destination | None, *, factors: Any, method: str | None, nodata: Any
) -> Operation:
    spec, dims = view.spec, view.frame.dims
    reduction = Reduction.of(method, nodata, view, request.options.get("kind"), request.rounding)
    window = window_of(factors, spec, request.per(dims))
    natural = reduction.coarser(spec, window)
    out = request.target(target, natural, Inheritance(view))
    try:
        mask = request.mask(natural.box, natural.frame)
    except ConfigError:
        finer = request.mask(view.box, view.frame)
        mask = finer and finer.coarsened(window)
    operation = Downsample(
        **request.common(),
        sources=(view, mask.view) if mask else (view,),
        targets=(out,),
        region=request.region(out, dims),
        parameters=Named(factors=window, method=reduction, mask=mask and mask.parameters),
        cascade=Cascade(view, None, (out.view,), (window,), reduction, result_mask=mask),
    )
    request.check(operation.sources, [out])
    block = request.block(out.view, dims)
    keep_or_choose(operation, operation.cascade.sizing(), block and Box.of(block).scale(window).shape)
    return operation


@dataclass(eq=False, kw_only=True)
class Downsample(Operation):
    cascade: Cascade

    def needs(self, region: Box) -> list[Part]:
        mask = self.cascade.result_mask
        return [(self.cascade.source, self.cascade.reads([region])), *([mask.needs(region)] if mask else [])]

    def fused(self) -> Node | None:
        """As in a Cascade, a wider target gets the mean that it can hold, not one rounded to the source's type."""
        cascade, url, spec = self.cascade, self.main.volume.url, self.main.spec
        if cascade.reduction.method == "stride":
            return None
        node, rounding = node_of_view(cascade.source), cascade.reduction.rounding
        if node.dtype != spec.dtype and (np.can_cast(node.dtype, spec.dtype) or spec.dtype.kind in "fc"):
            node = AsStored(node, node.spec.with_dtype(spec.dtype), url, rounding)
        return stored_in(self.main, Coarsen(node, cascade.factors[0], cascade.reduction), rounding, cascade.result_mask)

    def stages(self, region: Box) -> list[Stage]:
        return [self.cascade.stage("reduce", self.tiling["block"], [region], self.budget)]
