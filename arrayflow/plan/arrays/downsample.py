"""Plans the downsampling of one array."""

from __future__ import annotations

from typing import Any

from arrayflow.array.downsampling import Downsampler, window_of
from arrayflow.array.inheriting import Inheritance
from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.geometry import Box
from arrayflow.identity.encoding import Named
from arrayflow.ops.blocks import keep_or_choose
from arrayflow.ops.cascade import Cascade
from arrayflow.ops.downsample import Downsample
from arrayflow.plan.request import Destination, Request
from arrayflow.runtime.operation import Operation


def downsampling(
    request: Request, view: View, target: Destination | None, *, factors: Any, method: str | None, nodata: Any
) -> Operation:
    spec, dims = view.spec, view.frame.dims
    downsampler = Downsampler.of(method, nodata, view, request.options.get("kind"), request.rounding)
    window = window_of(factors, spec, request.per(dims))
    default_spec = downsampler.coarser(spec, window)
    out = request.target(target, default_spec, Inheritance(view))
    try:
        mask = request.mask(default_spec.box, default_spec.frame)
    except ConfigError:
        finer = request.mask(view.box, view.frame)
        mask = finer and finer.coarsened(window)
    operation = Downsample(
        **request.common(),
        sources=(view, mask.view) if mask else (view,),
        targets=(out,),
        region=request.region(out, dims),
        parameters=Named(factors=window, method=downsampler, mask=mask and mask.parameters),
        cascade=Cascade(view, None, (out.view,), (window,), downsampler, result_mask=mask),
    )
    request.check(operation.sources, [out])
    block = request.block(out.view, dims)
    keep_or_choose(operation, operation.cascade.sizing(), block and Box.of(block).scale(window).shape)
    return operation
