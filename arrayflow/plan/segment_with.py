"""Runs any instance segmenter block by block, and joins the objects that agree where the blocks overlap."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Unpack

from arrayflow.api.plan import Plan
from arrayflow.array.inheriting import Inheritance
from arrayflow.errors import ConfigError
from arrayflow.expr.calling import Call, checked_resources, listed_files
from arrayflow.geometry.axes import Axes, PerAxis, find_axes, per_axis, real_numbers, whole_numbers
from arrayflow.identity.encoding import Named
from arrayflow.ops.labelling.segment_with import SegmentWith
from arrayflow.plan.arrays import labelling
from arrayflow.plan.following import following
from arrayflow.plan.overlay import overlaid
from arrayflow.plan.request import Destination, Options, Request, Source
from arrayflow.stores import Location


@following
@overlaid
def segment_with(
    fn: Callable[..., Any],
    source: Source,
    target: Destination | None = None,
    *,
    halo: PerAxis[int],
    min_overlap: float = 0.5,
    min_size: int = 0,
    ids: Literal["sequential", "stable"] = "sequential",
    drop_axes: Axes | None = None,
    kwargs: Mapping[str, Any] | None = None,
    setup: Callable[[], Any] | None = None,
    depends_on: Location | Sequence[Location] | None = None,
    resources: Mapping[str, Any] | None = None,
    version: str | int | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Run your own instance segmenter on each block, and give each object one id over the whole array.

    Args:
        fn: Gets a block with its halo, which ends at the array's edge. It returns integer labels of the same shape,
            with 0 for no object. Each element of the result keeps the label from the block that owns it.
        source: A path, URL, Array, NumPy array or plan.
        target: Where to store the labels: a path, a URL or a writable Array.
            Leave it out to keep the result in the scratch of the step that reads it.
        halo: How many more elements `fn` sees on each side: one number, one per axis, or a dict by axis name. Give
            about the size of an object. Blocks are not cut along an axis that has no halo.
        min_overlap: Objects of two blocks become one if their intersection over union, where both blocks saw them, is
            at least this. An object that falls into pieces there may match piece by piece.
        min_size: Drop the objects with fewer elements than this.
        ids: "sequential" numbers the objects from 1, in the C order of their first elements. "stable" gives each object
            1 + the flat index of its first element, so an edit elsewhere never renames it.
        drop_axes: The axes that `fn` gets whole and that its labels lack, such as a channel.
        kwargs: More keyword arguments for `fn`.
        setup: Called once in each worker process, for example to load a model. `fn` gets its result as `state=`.
        depends_on: Files or folders whose change makes the output stale, such as the model's weights.
        resources: What each task that calls `fn` needs from its worker, as for `map_blocks`.
        version: Identifies `fn` and `setup` in place of their fingerprint. Change it to have the blocks labelled again.
        **options: The keywords of every builder, such as `region`, `mask`, `per`, `block` and `memory`, and those of
            `af.create` for a new target.

    Returns:
        A plan. Nothing is written until it runs. The `result` of its report has the number of objects.

    Example:
        >>> import scipy.ndimage as ndi
        >>> scan = np.array([[1, 0, 1, 1, 1, 1, 0, 1]], "uint8")
        >>> def segmenter(block):
        ...     return ndi.label(block)[0]
        >>> plan = af.plan.segment_with(segmenter, scan, "labels.zarr", halo=2, chunks=4, block=4)
        >>> plan.run().result
        {'objects': 3}
        >>> plan.output.read().tolist()
        [[1, 0, 2, 2, 2, 2, 0, 3]]
    """
    files = listed_files(depends_on)
    with Request(segment_with, options, target, source, *files) as request:
        view = request.source(source, rename=drop_axes is None)
        dropped = find_axes("drop_axes", drop_axes, view.frame.dims)
        default_spec = labelling.without(view.spec, dropped)
        dims, call = default_spec.frame.dims, Call.of(fn, 1, kwargs or {}, setup, version)
        joined = labelling.joined_axes(request, default_spec)
        halos = whole_numbers("halo", per_axis("halo", halo, dims, [0] * len(dims), request.per(dims)), 0)
        if not any(halos) or any(n and not free for n, free in zip(halos, joined, strict=True)):
            raise ConfigError(
                f"halo={halo!r} does not fit: objects are matched in the halo, so give one of about their size, "
                "and none on the axes of per="
            )
        if not 0 < real_numbers("min_overlap", [min_overlap])[0] <= 1:
            raise ConfigError(f"min_overlap={min_overlap} is a share of the union; give one above 0, and at most 1")
        settings = {
            "joined": joined,
            "halo": halos,
            "dropped": dropped,
            "min_overlap": float(min_overlap),
            **labelling.numbering_settings(min_size, ids),
        }
        stores = request.files(files)
        return labelling.labelling_plan(
            request,
            SegmentWith,
            (view,),
            default_spec,
            labelling.numbered_target(request, target, default_spec, Inheritance(view, whole=False, dropped=dropped)),
            settings,
            Named(kwargs=call, depends_on=[file.url for file in stores]),
            connectivity=sum(joined),
            uncut=tuple(axis for axis, free in enumerate(joined) if free and not halos[axis]),
            call=call,
            files=stores,
            resources=checked_resources(resources),
        )
