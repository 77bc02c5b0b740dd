"""Sliding-window inference."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from arrayflow.api.plan import Plan
from arrayflow.errors import ConfigError
from arrayflow.expr.calling import Call, listed_files
from arrayflow.geometry.axes import Axes, PerAxis, cell_shape, find_axes, per_axis, whole_numbers
from arrayflow.ops.blend.operation import Blend
from arrayflow.plan.following import following
from arrayflow.plan.map_blocks import aligned, mapping_plan
from arrayflow.plan.request import Destination, Options, Request, Source
from arrayflow.stores import Location


@following
def blend(
    fn: Callable[..., Any],
    source: Source | Sequence[Source],
    target: Destination | None = None,
    *,
    patch: PerAxis[int],
    overlap: PerAxis[int] | None = None,
    batch: int | None = None,
    boundary: PerAxis[str] = "reflect",
    cval: Any = 0,
    new_axes: Mapping[str, int] | None = None,
    drop_axes: Axes | None = None,
    kwargs: Mapping[str, Any] | None = None,
    setup: Callable[[], Any] | None = None,
    depends_on: Location | Sequence[Location] | None = None,
    resources: Mapping[str, Any] | None = None,
    version: str | int | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Call a function on each of a grid of overlapping patches, and write the weighted mean of its results.

    The target is float32, or float64 if the source is. With an integer `dtype=`, values are rounded to the nearest.

    Args:
        fn: Gets exactly `patch`, once for each source, and returns that shape, with `new_axes` in front and without
            `drop_axes`. It must be deterministic.
        source: The array to cut patches from, or a list of arrays whose axes line up.
        target: Where to store the result.
            Leave it out to keep the result in the scratch of the step that reads it.
        patch: The shape of a patch. -1, or an axis that a dict leaves out, is the whole axis. A single number leaves a
            channel whole.
        overlap: How far neighbouring patches overlap. The weights fade over that distance. By default, a quarter of
            the patch.
        batch: The function gets and returns this many patches along a first axis. The last batch is filled up with
            repeats.
        boundary: How to pad an axis that is shorter than the patch, by the names of scipy.ndimage's modes.
        cval: The value to pad with when `boundary` is "constant".
        new_axes: The names and sizes of the axes that the function adds in front.
        drop_axes: The axes that the function gets whole and removes.
        kwargs: More keywords for the function, as they are now. Later changes to them do not reach the plan.
        setup: Called once in each worker process, for example to load a model. Its result goes to the function as
            `state=`.
        depends_on: The files that the function or `setup` opens by path. A change to one makes the output stale.
        resources: Dask resources and Beam resource hints.
        version: Stands in for the fingerprint of the function and `setup`. Change it when they compute other values.

    Returns:
        A plan. Nothing is written until it runs.

    Raises:
        PlanError: The overlap is not smaller than the patch, or the patch cuts an axis of `per` or `drop_axes`.

    Example:
        >>> ramp = np.arange(8.0)
        >>> plan = af.plan.blend(lambda patch: 2 * patch, ramp, "doubled.zarr", patch=4, overlap=2)
        >>> report = plan.run()
        >>> plan.output.read().round(6).tolist()
        [0.0, 2.0, 4.0, 6.0, 8.0, 10.0, 12.0, 14.0]
    """
    given: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    files = listed_files(depends_on)
    with Request(blend, options, target, *given, *files) as request:
        views = aligned([request.source(each, rename=not new_axes and drop_axes is None) for each in given])
        shape, dims = views[0].box.shape, views[0].frame.dims
        per, dropped = request.per(dims), find_axes("drop_axes", drop_axes, dims)
        fixed, whole = (*per, *dropped), tuple(1 if axis in per else max(n, 1) for axis, n in enumerate(shape))
        channels = [axis for axis in range(len(dims)) if views[0].frame.role(axis) == "channel"]
        sizes = cell_shape("patch", patch, dims, shape, whole, (*fixed, *channels))
        if any(sizes[axis] != whole[axis] for axis in fixed):
            raise ConfigError(f"patch={patch!r} cuts an axis of per= or drop_axes=; leave that axis out of it")
        shared = whole_numbers("overlap", per_axis("overlap", overlap, dims, [n // 4 for n in sizes], fixed), 0)
        overlaps = tuple(
            n if size < own and axis not in per else 0
            for axis, (n, size, own) in enumerate(zip(shared, sizes, shape, strict=True))
        )
        if any(map(int.__ge__, overlaps, sizes)):
            raise ConfigError(f"overlap={overlap!r} must be smaller than the patch, which is {sizes}")
        dtype = np.dtype(np.float64 if views[0].dtype == np.float64 else np.float32)
        own = {
            "patch": sizes,
            "overlap": overlaps,
            "batch": None if batch is None else whole_numbers("batch", [batch], 1)[0],
        }
        return mapping_plan(
            request,
            Blend,
            Call.of(fn, len(views), kwargs or {}, setup, version),
            views,
            target,
            files,
            resources,
            halo=[0 if axis in fixed else n - 1 for axis, n in enumerate(sizes)],
            boundary=boundary,
            cval=cval,
            new_axes=new_axes,
            drop_axes=drop_axes,
            inherits={"dtype": dtype, "fill_value": dtype.type(0), "kind": "image"},
            own=own,
        )
