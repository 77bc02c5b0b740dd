"""One coarser array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from arrayflow.api.plan import Plan
from arrayflow.array.downsampling import Method, reducible
from arrayflow.datasets.dataset import Dataset
from arrayflow.geometry.axes import PerAxis
from arrayflow.plan.arrays.downsample import downsampling
from arrayflow.plan.datasets.coarsening import downsample_dataset
from arrayflow.plan.following import following
from arrayflow.plan.request import Destination, Labelled, Options, Request
from arrayflow.plan.sources import open_array_or_dataset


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
        view = open_array_or_dataset(
            request, source, target, variables=variables, factors=factors, method=method, nodata=nodata
        )
        if isinstance(view, Dataset):
            return downsample_dataset(request, view, target, factors, method, nodata)
        view, how = reducible(view, method, nodata)
        return request.plan(downsampling(request, view, target, factors=factors, method=how, nodata=nodata))
