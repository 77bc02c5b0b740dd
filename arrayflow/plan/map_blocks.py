"""Any function, block by block, with a halo."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from arrayflow.api.array import Array, view_of
from arrayflow.api.opening import open
from arrayflow.api.plan import Plan, only_step
from arrayflow.array.commit import require_conditions
from arrayflow.array.inheriting import Inheritance
from arrayflow.array.interpreting import coding_of
from arrayflow.array.naming import lined_up
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.datasets.labelled import is_labelled
from arrayflow.datasets.many import is_file_list, open_group
from arrayflow.errors import ConfigError, GroupError, warn
from arrayflow.expr.calling import Call, checked_resources, listed_files
from arrayflow.expr.mapping import Blocking, MapBlocks
from arrayflow.expr.node import Read
from arrayflow.expr.volume import Computed, node_of_view
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Index
from arrayflow.geometry.axes import Axes, PerAxis
from arrayflow.identity.encoding import Named
from arrayflow.ops.write import Write, is_same, stored_in
from arrayflow.plan import xarray_map
from arrayflow.plan.following import following
from arrayflow.plan.request import Destination, Options, Request, Source
from arrayflow.runtime.bundle import Bundle
from arrayflow.runtime.target import Target
from arrayflow.stores import Location, Store


@following
def map_blocks(
    fn: Callable[..., Any],
    source: Source | Sequence[Source],
    target: Destination | None = None,
    *,
    halo: PerAxis[int] = 0,
    boundary: PerAxis[str] = "reflect",
    cval: Any = 0,
    trim: bool = True,
    new_axes: Mapping[str, int] | None = None,
    drop_axes: Axes | None = None,
    encoding: Mapping[str, Mapping[str, Any]] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    setup: Callable[[], Any] | None = None,
    depends_on: Location | Sequence[Location] | None = None,
    resources: Mapping[str, Any] | None = None,
    version: str | int | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Store `fn(block)` for each block of an array.

    Args:
        fn: Gets a block with its halo, one for each source, and returns the same shape. It must be deterministic, and
            look no further than its halo. If it has a parameter `box`, that gets the absolute Box of what it is given.
        source: A path, URL, Array, Lazy or plan, or a list of several with one shape. If any is a dataset, `fn` gets
            and returns xarray objects, as in `ds.arrayflow.map_blocks`.
        target: Where to store the result. With no halo it may be the source itself, which then changes exactly once.
            Leave it out to fuse this step into the next.
        halo: How many elements the function needs around a block: one number, one per axis, or a dict by axis name.
        boundary: What lies beyond the source's edge, by the mode names of scipy.ndimage.
        cval: The value beyond the edge, for the boundary "constant".
        trim: False if `fn` returns the block without its halo.
        new_axes: The names and sizes of axes that `fn` adds in front.
        drop_axes: The axes that `fn` gets whole and removes.
        encoding: For datasets, xarray's encoding of each variable of the result.
        kwargs: More keywords for `fn`, as they are now: later changes to them do not reach the plan.
        setup: Called once in each worker process. Its result goes to `fn` as `state=`.
        depends_on: The files that `fn` or `setup` opens by path. A change to one makes the output stale.
        resources: Dask resources and Beam resource hints.
        version: Stands in for the fingerprint of `fn` and `setup`; change it when they compute other values.
            Without it, a task runs again when their code or anything that they capture changes.

    Returns:
        A plan. Nothing is read or written until it runs.

    Example:
        >>> from scipy.ndimage import maximum_filter
        >>> spot = np.array([0, 0, 5, 0, 0, 0])
        >>> plan = af.plan.map_blocks(maximum_filter, spot, "wide.zarr", halo=1, kwargs={"size": 3}, chunks=2)
        >>> _ = plan.run()
        >>> plan.output.read()
        array([0, 5, 5, 5, 0, 0])
    """
    given: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    files = listed_files(depends_on)
    with Request(map_blocks, options, target, *given, *files) as request:
        found = [_array(request, each, rename=not new_axes and drop_axes is None) for each in given]
        if None in found:
            if not trim or new_axes or drop_axes is not None:
                raise ConfigError("trim=, new_axes= and drop_axes= are for arrays; a function of datasets needs none")
            passed: dict[str, Any] = {
                "halo": halo,
                "boundary": boundary,
                "cval": cval,
                "encoding": encoding,
                "kwargs": kwargs,
            }
            passed |= {"setup": setup, "depends_on": depends_on, "resources": resources, "version": version}
            return xarray_map.map_blocks(fn, given, target, **passed, **options)
        if encoding is not None:
            raise ConfigError("encoding= is for a function of datasets; for an array, give dtype=")
        views = aligned([view for view in found if view])
        call = Call.of(fn, len(views), kwargs or {}, setup, version)
        if not isinstance(target, Array) and options.get("attrs") is None:
            _warn_of_missing(views[0], request.store(target) if isinstance(target, str | os.PathLike) else None)
        shaping = {"halo": halo, "boundary": boundary, "cval": cval, "new_axes": new_axes, "drop_axes": drop_axes}
        return mapping_plan(request, Write, call, views, target, files, resources, trim=trim, **shaping)


def _array(request: Request, source: Any, rename: bool) -> View | None:
    """The source's view, or None if it is a dataset."""
    if (
        is_labelled(source)
        or is_file_list(source)
        or (isinstance(source, Plan) and isinstance(only_step(source), Bundle))
    ):
        return None
    try:
        return request.source(source, rename)
    except GroupError as group:
        if not open_group(group, request.options.get("concat_dim")).variables:
            raise
    return None


def mapping_plan(
    request: Request,
    kind: type[Write],
    call: Call,
    views: tuple[View, ...],
    target: Destination | None,
    files: Sequence[Location] = (),
    resources: Mapping[str, Any] | None = None,
    *,
    inherits: Mapping[str, Any] | None = None,
    working: int = 0,
    own: Mapping[str, Any] | None = None,
    place: Inheritance | None = None,
    keeps_zero: bool = False,
    **shaping: Any,
) -> Plan:
    """The plan of a builder that calls a function on blocks.

    Args:
        inherits: The fields of a Spec that a new target gets in place of the source's.
        working: The bytes that the function is known to take, for each element that it gets.
        own: The fields that `kind` adds to a Write.
        place: What the target's attributes come from.
        keeps_zero: Whether the function is known to make zeros of zeros.
        shaping: The keywords of `Blocking.of`.
    """
    given = {name: request.options.get(name) for name in ("per", "dims")}
    blocking = Blocking.of([view.spec for view in views], **given, **shaping)
    like = replace(blocking.result, **(inherits or {}))
    in_place = _in_place(request, views, target, like, blocking.halo) if kind.may_overwrite else None
    out = in_place or request.target(
        target, like, place or Inheritance(views[0], whole=False, dropped=blocking.dropped)
    )
    mask, stores = request.mask(like.box, like.frame), request.files(files)
    inputs = [node_of_view(view) if kind.fuses_sources else Read(view) for view in views]
    is_zero = keeps_zero and not any(blocking.constants) and all(each.fill == 0 for each in inputs)
    node = kind.mapping_node(own or {})(
        call,
        inputs,
        replace(blocking, result=like.with_dtype(out.view.dtype)),
        rounding=request.rounding,
        working=working,
        files=stores,
        resources=checked_resources(resources),
        fill=0 if is_zero else None,
        label=None if request.name == "map_blocks" else request.name,
    )
    node.casts_result = False  # That is left to the next node, which knows the mask.
    if any(isinstance(view.volume, Computed) for view in views):
        node, views = _with_barriers(request, node, views)
    sources = (*views, mask.view) if mask else views
    if in_place and any(base.volume.is_intermediate for view in sources for base in view.bases):
        raise ConfigError(
            "a plan that works in place cannot read a statistic or a step that has no target; store that first, "
            "or write to a different target"
        )
    if in_place and call.function.is_tracked and any(view.producer for view in call.function.captured):
        raise ConfigError("a plan that works in place cannot follow another step's table; write to a different target")
    settings = blocking.settings(call, request.rounding, mask and mask.parameters)
    operation = kind(
        **request.common(),
        **(own or {}),
        sources=sources,
        targets=(out,),
        region=request.region(out, like.frame.dims),
        parameters=Named(settings=settings, depends_on=[file.url for file in stores], own=own),
        files=stores,
        resources=node.resources,
        in_place=in_place is not None,
        node=stored_in(out.view, node, request.rounding, mask),
        mapping=node,
        stage_name="map",
    )
    request.check([view for view in sources if not (in_place and is_same(view, out.view))], [out])
    operation.tile(request.block(out.view, like.frame.dims))
    return request.plan(operation)


def _with_barriers(request: Request, node: MapBlocks, views: tuple[View, ...]) -> tuple[MapBlocks, tuple[View, ...]]:
    """The node and its sources, after the planner has had those stored whose halos have added up too far."""
    planned = node.planned(request.barriers)
    assert isinstance(planned, MapBlocks)
    changes = zip(views, node.inputs, planned.inputs, strict=True)
    return planned, tuple(
        view if new is old else View.of(Computed(new, request.budget, view.spec)) for view, old, new in changes
    )


def aligned(views: list[View]) -> tuple[View, ...]:
    """The sources, lined up element by element, and by axis name where they have the same names."""
    views = lined_up(views)
    if len({view.box.shape for view in views}) != 1:
        shapes = ", ".join(str(view.box.shape) for view in views) or "none"
        raise ConfigError(f"the function needs one or more sources of one shape, but got {shapes}; slice them to match")
    return tuple(view.move_to(views[0].box.start) for view in views)


def _warn_of_missing(source: View, target: Store | None) -> None:
    """Only the user knows whether the function leaves them as they are."""
    if (missing := coding_of(source).missing) and not (target and target.url in _urls(source)):
        warn(
            f"the function gets {missing[0]}, which marks missing values in {source.volume.url}, as a number; pass "
            f"attrs={{'missing_value': {missing[0]}}} if its result keeps those, or attrs={{}} if it does not"
        )


def _urls(view: View) -> set[str]:
    return {view.volume.url, view.volume.home.url} if isinstance(view.volume, StoredVolume) else {view.volume.url}


def _in_place(
    request: Request, views: tuple[View, ...], target: Destination | None, default_spec: Spec, halo: Index
) -> Target | None:
    """The target, if it is one of the sources."""
    if not isinstance(target, Array | str | os.PathLike):
        return None
    store = view_of(target).volume.store if isinstance(target, Array) else request.store(target)
    shared = [view for view in views if store is not None and store.url in _urls(view)]
    if store is None or not shared:
        return None
    url = store.url
    if any(view.volume.store and view.volume.store.service != store.service for view in shared):
        raise ConfigError(
            f"the source and the target are both {url}, with different endpoints; to work in place give both the "
            "same storage_options, or else give the target another name"
        )
    if shared[0].producer is not None:
        raise ConfigError(f"another plan writes {url}, and its rerun would undo a change in place; use another target")
    if not isinstance(target, Array):
        format, options = shared[0].volume.spec.format, request.options_for(target)
        target = open(target, "r+", format=format, durable=store.durable, storage_options=options)
    out = request.target(target, default_spec) if target.shape == default_spec.shape else None
    if out is None or not any(is_same(view, out.view) for view in shared):
        return None
    if any(halo):
        raise ConfigError(f"halo={halo} reads parts of {url} that other tasks overwrite; write to a different target")
    require_conditions(store, "a plan that works in place", "write to a different target")
    return out
