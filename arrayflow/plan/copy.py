"""Convert, rechunk, reshard and crop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from arrayflow.api.plan import Plan
from arrayflow.datasets.dataset import Dataset
from arrayflow.plan.arrays.copy import copy_operation
from arrayflow.plan.datasets.builder import copy_dataset
from arrayflow.plan.following import following
from arrayflow.plan.request import Destination, Labelled, Options, Request
from arrayflow.plan.sources import open_array_or_dataset


@following
def copy(
    source: Labelled,
    target: Destination | None = None,
    *,
    variables: str | Sequence[str] | None = None,
    encoding: Mapping[str, Mapping[str, Any]] | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Store an array, an expression or a dataset, with its attributes, in the format and chunks that you give.

    If the source's chunks and the target's are so unlike that no block within the budget suits both, the data goes
    through scratch.

    Args:
        source: A path, URL, Array, Lazy, plan or dataset, or the result of xarray code on `af.open_dataset`.
        target: Where to store it. Leave it out to make a step that only other steps read.
        variables: Those of a dataset to copy, with their coordinates. By default, all.
        encoding: For a dataset, xarray's encoding of each variable: `dtype`, `scale_factor`, `add_offset`,
            `_FillValue`, `units`, `calendar`, `chunks` and `shards`.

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
        view = open_array_or_dataset(request, source, target, variables=variables, encoding=encoding)
        if isinstance(view, Dataset):
            return copy_dataset(request, view, target, encoding or {})
        return request.plan(copy_operation(request, view, target))
