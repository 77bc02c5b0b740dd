"""Any function, block by block, with a halo."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Unpack

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.casting import cast
from arrayflow.array.commit import require_conditions
from arrayflow.array.halo import padded_reach, read_padded
from arrayflow.array.handle import Array, view_of
from arrayflow.array.inheriting import Inheritance
from arrayflow.array.interpreting import coding_of
from arrayflow.array.naming import lined_up
from arrayflow.array.opening import open
from arrayflow.array.specs import checked_dims
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, warn
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Dims, Grid, Index
from arrayflow.geometry.axes import Axes, PerAxis, find_axes, per_axis, whole_numbers
from arrayflow.geometry.boundary import boundary_mode
from arrayflow.geometry.grid import round_up
from arrayflow.identity.encoding import Named, encode
from arrayflow.plan.blocks import Sizing, grid_stage, keep_or_choose
from arrayflow.plan.calling import Call, Calling, checked_resources, each_index, listed_files
from arrayflow.plan.following import following
from arrayflow.plan.mask import Keep, Mask, masked
from arrayflow.plan.request import Destination, Options, Request, Source
from arrayflow.runtime.operation import Cost, Part, Stage, Task, TaskIO
from arrayflow.runtime.plan import Plan
from arrayflow.runtime.target import Target
from arrayflow.stores import Location, Store

AxisMap = tuple[int | None, ...]
"""For each axis of the target, the source's axis, or None for a new one."""


@following
def map_blocks(
    fn: Callable[..., Any],
    source: Source | Sequence[Source],
    target: Destination,
    *,
    halo: PerAxis[int] = 0,
    boundary: PerAxis[str] = "reflect",
    cval: Any = 0,
    trim: bool = True,
    new_axes: Mapping[str, int] | None = None,
    drop_axes: Axes | None = None,
    kwargs: Mapping[str, Any] | None = None,
    setup: Callable[[], Any] | None = None,
    depends_on: Location | Sequence[Location] | None = None,
    resources: Mapping[str, Any] | None = None,
    version: str | int | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Write `fn(block)` for each block of `source`. With no halo, the target may be the source itself.

    Args:
        fn: gets a block with its halo, one for each source, and returns the same shape. It must be
            deterministic and look no further than its halo. If it has a parameter `box`, that gets the
            absolute Box of the block with its halo.
        boundary: what lies beyond the source's edge, by scipy.ndimage's mode names; `cval` is the constant.
        trim: False if `fn` returns the block without its halo.
        new_axes: the names and sizes of axes that `fn` adds in front.
        drop_axes: the axes that `fn` gets whole and removes.
        kwargs: more keywords for `fn`, as they are now: later changes to them do not reach the plan.
        setup: called once in each worker process. Its result goes to `fn` as `state=`.
        depends_on: the files that `fn` or `setup` opens by path. A change to one makes the output stale.
        resources: Dask resources and Beam resource hints.
        version: stands in for the fingerprint of `fn` and `setup`; change it when they compute other values.
            Without it, a task runs again when their code or anything that they capture changes.
    """
    given: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    files = listed_files(depends_on)
    with Request(map_blocks, options, target, *given, *files) as request:
        views = aligned([request.source(each, rename=not new_axes and drop_axes is None) for each in given])
        call = Call.of(fn, len(views), kwargs or {}, setup, version)
        if not isinstance(target, Array) and options.get("attrs") is None:
            _warn_of_missing(views[0], request.store(target) if isinstance(target, str | os.PathLike) else None)
        shaping = {"halo": halo, "boundary": boundary, "cval": cval, "new_axes": new_axes, "drop_axes": drop_axes}
        return mapping_plan(request, MapBlocks, call, views, target, files, resources, trim=trim, **shaping)


def mapping_plan(
    request: Request,
    kind: type[MapBlocks],
    call: Call,
    views: tuple[View, ...],
    target: Destination,
    files: Sequence[Location] = (),
    resources: Mapping[str, Any] | None = None,
    *,
    halo: Any = 0,
    boundary: Any = "reflect",
    cval: Any = 0,
    trim: bool = True,
    new_axes: Any = None,
    drop_axes: Any = None,
    inherits: Mapping[str, Any] | None = None,
    working: int = 0,
    own: Mapping[str, Any] | None = None,
    place: Inheritance | None = None,
) -> Plan:
    """A new target `inherits` those fields of a Spec in place of the source's. `own` has the fields of `kind`."""
    first, dims = views[0], views[0].frame.dims
    per, dropped = request.per(dims), find_axes("drop_axes", drop_axes, dims)
    halos = whole_numbers("halo", per_axis("halo", halo, dims, [0] * len(dims), (*per, *dropped)), 0)
    if set(per) & set(dropped) or any(halos[axis] for axis in (*per, *dropped)):
        raise ConfigError("an axis can have only one of a halo, per= and drop_axes=")
    modes = tuple(map(boundary_mode, per_axis("boundary", boundary, dims, ["reflect"] * len(dims), per)))
    constants = [cast(np.asarray(cval), v.dtype, "cval")[()] if "constant" in modes else None for v in views]
    axes, natural = _result_spec(first, per, dropped, new_axes or {}, request.options.get("dims"))
    natural = replace(natural, **(inherits or {}))

    in_place = _in_place(request, views, target, natural, halos) if kind.may_overwrite else None
    out = in_place or request.target(target, natural, place or Inheritance(first, whole=False, dropped=dropped))
    mask, stores = request.mask(natural.box, natural.frame), request.files(files)
    settings = Named(
        kwargs=call,
        halo=halos,
        boundary=modes,
        cval=encode(constants),
        trim=trim,
        axes=axes,
        per=per,
        dtype=request.rounding,
        mask=mask and mask.parameters,
    )
    operation = kind(
        **request.common(),
        **(own or {}),
        sources=(*views, mask.view) if mask else views,
        targets=(out,),
        region=request.region(out, natural.frame.dims),
        parameters=Named(settings=settings, depends_on=[file.url for file in stores], own=own),
        files=stores,
        resources=checked_resources(resources),
        in_place=in_place is not None,
        call=call,
        inputs=views,
        halo=halos,
        modes=modes,
        constants=constants,
        trim=trim,
        axes=axes,
        per=per,
        mask=mask,
        rounding=request.rounding,
        working=working,
    )
    request.check([view for view in operation.sources if not (in_place and _same(view, out.view))], [out])
    keep_or_choose(operation, operation.sizing(), request.block(out.view, natural.frame.dims))
    return request.plan(operation)


@dataclass(eq=False, kw_only=True)
class MapBlocks(Calling):
    inputs: tuple[View, ...]
    halo: Index
    modes: tuple[str, ...]
    constants: list[Any]
    trim: bool
    axes: AxisMap
    per: Index
    mask: Mask | None
    rounding: bool
    working: int  # the bytes that the function is known to take, for each element that it gets
    may_overwrite: ClassVar[bool] = True
    _gives_fill: set[object] = field(default_factory=set)  # the kinds of absent block that the function has had

    def needs(self, region: Box) -> list[Part]:
        bounds = self.inputs[0].box
        core = self._core(region)
        reach = padded_reach(bounds, core.grow(self.halo), self.modes) if region.size else core
        return [*((view, reach) for view in self.inputs), *([self.mask.needs(region)] if self.mask else [])]

    def stages(self, region: Box) -> list[Stage]:
        sizing, block = self.sizing(), self.tiling["block"]
        blocks = sizing.grid(block)
        reading = self._in_source(blocks.restrict(region))
        cost = Cost(
            block,
            sizing.peak(block),
            read=sum(v.chunks.touched_by(reading, self.halo) * v.volume.spec.chunk_bytes for v in self.inputs),
            written=region.size * self.main.dtype.itemsize,
            requests=sum(v.requests(reading, self.halo) for v in self.inputs)
            + self.main.objects.restrict(region).count,
        )
        return [grid_stage("map", blocks, region, self._task, cost)]

    def sizing(self) -> Sizing:
        objects, chunks = self.main.objects, self.inputs[0].chunks
        # The function makes a new axis all at once, so no block may cut one.
        whole = round_up(tuple(map(int.__sub__, objects.bounds.stop, objects.anchor)), objects.cell)
        unit = replace(
            objects, cell=tuple(w if a is None else c for a, w, c in zip(self.axes, whole, objects.cell, strict=True))
        )
        source = Grid(unit.bounds, self._in_target(chunks.cell, unit.cell), self._in_target(chunks.anchor, unit.anchor))
        halo = self._in_target(self.halo, (0,) * len(self.axes))

        def memory(shape: Index) -> int:
            padded = self._core(Box.of(shape)).grow(self.halo).size
            held = padded * (self.working + sum(view.dtype.itemsize + view.cast_bytes for view in self.inputs))
            overhead = max(self.targets[0].volume.write_overhead, *(view.volume.read_overhead for view in self.inputs))
            return held + self._result_memory(shape, halo) + overhead + (self.mask.memory(shape) if self.mask else 0)

        itemsize = max(view.dtype.itemsize for view in (*self.inputs, self.main))
        return Sizing(unit, source, itemsize, memory, halo, self.inputs[0].has_chunk_versions)

    def _result_memory(self, shape: Index, halo: Index) -> int:
        return 2 * Box.of(shape).grow(halo).size * self.main.dtype.itemsize

    def _task(self, box: Box) -> Task:
        def run(io: TaskIO) -> None:
            if self.in_place:
                io.update(self.main, box, lambda part, values: self._compute(part, io, values))
            else:
                io.write(self.main, box, self._compute_unless_known(box, io))

        return Task(box, run, writes=((self.main, box),), detail=self.needs(box)[0][1])

    def _compute_unless_known(self, box: Box, io: TaskIO) -> NDArray[Any]:
        """A function is deterministic, so if it made fill of one absent block, it will of all that are alike."""
        spec, padded = self.main.volume.spec, self._core(box).grow(self.halo)
        constant = "constant" in self.modes and not self.inputs[0].box.contains(padded)
        reach = padded_reach(self.inputs[0].box, padded, self.modes)
        varies = constant or self.call.takes_box or self.mask or self.captured
        if varies or not all(view.is_absent(reach, io.trace) for view in self.inputs):
            return self._compute(box, io)
        kind = self.version, tuple(io.files().items()), box.shape, padded.shape
        if kind in self._gives_fill:
            return spec.all_fill(box.shape)
        values = self._compute(box, io)
        # A source that was written meanwhile shows as changed.
        if spec.is_fill(values) and not any(any(io.trace.seen[v.volume.identity].values()) for v in self.inputs):
            self._gives_fill.add(kind)
        return values

    def _compute(self, box: Box, io: TaskIO, own: NDArray[Any] | None = None) -> NDArray[Any]:
        """The target's values in `box`. In place, `own` is what the target holds there now."""
        spec = self.main.volume.spec
        keep = self.mask.keep(box, io.trace) if self.mask else np.broadcast_to(True, box.shape)
        if keep is None:
            return spec.filled(box.shape) if self.in_place else spec.all_fill(box.shape)
        padded = self._core(box).grow(self.halo)
        blocks = [
            own.copy()
            if own is not None and _same(view, self.main)
            else read_padded(view, padded, self.modes, constant, io.trace)
            for view, constant in zip(self.inputs, self.constants, strict=True)
        ]
        if not self.per:
            return self._apply(blocks, padded, box, keep, io)
        out = np.empty(box.shape, spec.dtype)
        for part in each_index(box, tuple(map(self.axes.index, self.per))):
            window = self._core(part).grow(self.halo)
            inputs = [block[window.within(padded)].squeeze(self.per) for block in blocks]
            out[part.within(box)] = self._apply(inputs, window, part, keep[part.within(box)], io)
        return out

    def _apply(self, blocks: list[NDArray[Any]], padded: Box, box: Box, keep: Keep, io: TaskIO) -> NDArray[Any]:
        covered = padded if self.trim else self._core(box)
        result = self._over(covered)
        shape = tuple(n for n, axis in zip(result.shape, self.axes, strict=True) if axis not in self.per)
        return self._stored(self.call(blocks, padded, shape, io).reshape(result.shape)[box.within(result)], keep)

    def _stored(self, values: NDArray[Any], keep: Keep) -> NDArray[Any]:
        spec = self.main.volume.spec
        if self.mask is None:
            return cast(values, spec.dtype, self.main.volume.url, rounding=self.rounding)
        values = masked(values, keep, np.zeros((), values.dtype))
        return masked(cast(values, spec.dtype, self.main.volume.url, rounding=self.rounding), keep, spec.fill_value)

    def _core(self, box: Box) -> Box:
        """The source's elements under a box of the target."""
        core = self.inputs[0].box
        for start, stop, axis in zip(box.start, box.stop, self.axes, strict=True):
            if axis is not None:
                core = core.with_axis(axis, start, stop)
        return core

    def _over(self, core: Box) -> Box:
        """The target's elements over a box of the source."""
        whole = self.main.box
        return Box(self._in_target(core.start, whole.start), self._in_target(core.stop, whole.stop))

    def _in_target(self, values: Index, for_new: Index) -> Index:
        return tuple(other if axis is None else values[axis] for axis, other in zip(self.axes, for_new, strict=True))

    def _in_source(self, blocks: Grid) -> Grid:
        bounds = self._core(blocks.bounds)
        cell = self._core(Box.of(blocks.cell, blocks.anchor))
        return Grid(bounds, tuple(max(n, 1) for n in cell.shape), cell.start)


def aligned(views: list[View]) -> tuple[View, ...]:
    """The sources, lined up element by element, and by axis name where they have the same names."""
    views = lined_up(views)
    if len({view.box.shape for view in views}) != 1:
        shapes = ", ".join(str(view.box.shape) for view in views) or "none"
        raise ConfigError(f"map_blocks needs one or more sources of one shape, but got {shapes}; slice them to match")
    return tuple(view.move_to(views[0].box.start) for view in views)


def _result_spec(
    source: View, per: Index, dropped: Index, new_axes: Mapping[str, int], wanted: Any
) -> tuple[AxisMap, Spec]:
    """New axes go after the leading axes of `per`, unless `wanted`, the target's dims, places them."""
    spec = source.spec
    if not isinstance(new_axes, Mapping) or set(new_axes) & {
        spec.frame.dims[a] for a in range(len(spec.shape)) if a not in dropped
    }:
        raise ConfigError(f"new_axes={new_axes!r} must be a dict of names that the source does not have, and sizes")
    sizes = dict(zip(new_axes, whole_numbers("new_axes", new_axes.values(), 1), strict=True))
    kept = [axis for axis in range(len(spec.shape)) if axis not in dropped]
    lead = next((i for i, axis in enumerate(kept) if axis not in per), len(kept))
    order: list[int | str] = [*kept[:lead], *sizes, *kept[lead:]]
    if sizes and wanted is not None and set(sizes) <= set(names := checked_dims(wanted, len(order))):
        rest = iter(kept)
        order = [name if name is not None and name in sizes else next(rest) for name in names]
    axes = tuple(axis if isinstance(axis, int) else None for axis in order)

    def along(values: Index, new: Mapping[str, int]) -> Index:
        return tuple(values[axis] if isinstance(axis, int) else new[axis] for axis in order)

    dims: Dims = tuple(spec.frame.dims[axis] if isinstance(axis, int) else axis for axis in order)
    return axes, replace(
        spec,
        shape=along(spec.shape, sizes),
        chunks=along(spec.chunks, sizes),
        shards=spec.shards and along(spec.shards, sizes),
        origin=along(spec.origin, dict.fromkeys(sizes, 0)),
        frame=replace(spec.frame.take(axes), dims=checked_dims(wanted or dims, len(dims))),
    )


def _warn_of_missing(source: View, target: Store | None) -> None:
    """Only the user knows whether the function leaves them as they are."""
    if (missing := coding_of(source).missing) and target and target.url not in _urls(source):
        warn(
            f"the function gets {missing[0]}, which marks missing values in {source.volume.url}, as a number; pass "
            f"attrs={{'missing_value': {missing[0]}}} if its result keeps those, or attrs={{}} if it does not"
        )


def _same(source: View, target: View) -> bool:
    return source.volume.url == target.volume.url and source.map == target.map and not source.casts


def _urls(view: View) -> set[str]:
    return {view.volume.url, view.volume.home.url} if isinstance(view.volume, StoredVolume) else {view.volume.url}


def _in_place(
    request: Request, views: tuple[View, ...], target: Destination, natural: Spec, halo: Index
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
    out = request.target(target, natural) if target.shape == natural.shape else None
    if out is None or not any(_same(view, out.view) for view in shared):
        return None
    if any(halo):
        raise ConfigError(f"halo={halo} reads parts of {url} that other tasks overwrite; write to a different target")
    require_conditions(store, "a plan that works in place", "write to a different target")
    return out
