"""A multiscale image."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Unpack

from arrayflow.api.plan import Plan
from arrayflow.array.downsampling import Method
from arrayflow.datasets.dataset import Dataset
from arrayflow.errors import ConfigError
from arrayflow.geometry.axes import PerAxis
from arrayflow.plan.arrays.label_images import with_labels
from arrayflow.plan.arrays.overlay import image_above, overlay_on
from arrayflow.plan.arrays.pyramid import pyramid_of
from arrayflow.plan.datasets.coarsening import pyramid_dataset
from arrayflow.plan.following import following
from arrayflow.plan.request import Labelled, Options, Request
from arrayflow.plan.sources import open_array_or_dataset
from arrayflow.stores import Location


@following
def pyramid(
    source: Labelled,
    target: Location | None = None,
    *,
    levels: int | None = None,
    factors: PerAxis[int] | Sequence[PerAxis[int]] | None = None,
    method: Method | None = None,
    nodata: Any = None,
    variables: str | Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Write an array or a dataset with ever coarser levels, as a multiscale image. The source is read once.

    The levels are `target/0`, `target/1`, ... of OME-Zarr, `target/s0`, ... of N5, or the scales of precomputed.
    Those of a dataset are the groups `target/0`, `target/1`, ... An OME-Zarr target also gets the source's channel
    names and colours, and the label images under its `labels/`.

    Args:
        source: The array or dataset that becomes level 0.
        target: The path or URL of the image. Without one, the levels are added to the image that the source is
            level 0 of.
        levels: How many levels, with level 0. By default, until a level fits in one chunk.
        factors: The factors from each level to the next, or a list with the factors of each step. By default, those
            that even out the voxels. A single number leaves time and channel alone.
        method: How a window becomes one element. By default "mode" for labels and categories, and "mean" for the rest.
        nodata: A value to leave out of every window; NaN is allowed. For one array it replaces the missing values that
            the array declares. A dataset's own missing values are always left out.
        variables: The variables of a dataset to take, with their coordinates. By default, all.

    Returns:
        A plan, whose `output` is level 0. Nothing is written until it runs.

    Example:
        >>> scan = np.arange(16, dtype="uint8").reshape(4, 4)
        >>> report = af.plan.pyramid(scan, "scan.ome.zarr", levels=2, method="max").run()
        >>> af.open("scan.ome.zarr", level=1).read().tolist()
        [[5, 7], [13, 15]]
    """
    with Request(pyramid, options, target, source) as request:
        own = {"levels": levels, "factors": factors, "method": method, "nodata": nodata}
        view = open_array_or_dataset(request, source, target, variables=variables, **own)
        if isinstance(view, Dataset):
            return pyramid_dataset(request, view, target, levels, factors, method, nodata)
        if not isinstance(target, str | os.PathLike | None):
            raise ConfigError(f"a pyramid's target is the path or URL of a group, not {type(target).__name__}")
        if target and (image := image_above(target, pyramid, options)):
            return overlay_on(request, view, image, request.store(target).name, None, **own)
        plan = pyramid_of(request, view, None if target is None else request.store(target), **own)
        return plan if target is None else with_labels(request, view, plan)
