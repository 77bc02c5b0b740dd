"""Plans the copy of one array."""

from __future__ import annotations

from arrayflow.array.inheriting import Inheritance
from arrayflow.array.view import View
from arrayflow.ops.copy import copying
from arrayflow.plan.request import Destination, Request
from arrayflow.runtime.operation import Operation


def copy_operation(request: Request, view: View, target: Destination | None, **parameters: object) -> Operation:
    out = request.target(target, view.spec, Inheritance(view))
    request.per(view.frame.dims)
    mask = request.mask(out.view.box, view.frame)
    request.check((view, mask.view) if mask else (view,), [out])
    return copying(
        view,
        **request.common(),
        targets=(out,),
        region=request.region(out, view.frame.dims),
        rounding=request.rounding,
        mask=mask,
        block=request.block(out.view, view.frame.dims),
        parameters=parameters,
    )
