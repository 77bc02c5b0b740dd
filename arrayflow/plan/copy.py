"""Convert, rechunk, reshard and crop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from arrayflow.array.inheriting import Inheritance
from arrayflow.array.view import View
from arrayflow.datasets.dataset import Dataset
from arrayflow.ops.copy import copying
from arrayflow.plan.following import following
from arrayflow.plan.request import Destination, Labelled, Options, Request
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.plan import Plan


@following
def copy(
    source: Labelled,
    target: Destination | None = None,
    *,
    variables: str | Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Store an array, an expression or a dataset, with its attributes, in the format and chunks that you give.

    If the source's chunks and the target's are so unlike that no block within the budget suits both, the data goes
    through scratch.

    Args:
        source: A path, URL, Array, Lazy, plan or dataset.
        target: Where to store it. Leave it out to make a step that only other steps read.
        variables: Those of a dataset to copy, with their coordinates. By default, all.

    Returns:
        A plan. Nothing is read or written until it runs.

    Example:
        >>> doubled = af.lazy(np.arange(6)) * 2
        >>> plan = af.plan.copy(doubled, "doubled.zarr", chunks=3)
        >>> _ = plan.run()
        >>> plan.output.read()
        array([ 0,  2,  4,  6,  8, 10])
    """
    with Request(copy, options, target, source) as request:
        view = request.either(source, target, variables=variables)
        if isinstance(view, Dataset):
            from arrayflow.plan.datasets.writing import copy_dataset

            return copy_dataset(request, view, target)
        return request.plan(copy_operation(request, view, target))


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
