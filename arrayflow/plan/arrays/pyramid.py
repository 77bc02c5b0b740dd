"""Plans the pyramid of one array."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from arrayflow.api.plan import Plan
from arrayflow.array.creating import missing_groups
from arrayflow.array.downsampling import Downsampler, checked_factors, reducible
from arrayflow.array.inheriting import Inheritance, view_attributes, warn_of_lost
from arrayflow.array.levels import MOST_LEVELS
from arrayflow.array.specs import derive_spec
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, warn
from arrayflow.formats import ome
from arrayflow.formats.spec import ZARR_FORMATS, Spec
from arrayflow.geometry import Index
from arrayflow.geometry.axes import find_region, is_sequence, whole_numbers
from arrayflow.identity.encoding import Named
from arrayflow.ops.image import Image, fixed_axes, image_around, image_axes, new_paths
from arrayflow.ops.pyramid import Pyramid
from arrayflow.plan.checks import warn_unless_ome
from arrayflow.plan.request import Request
from arrayflow.stores import Store


def pyramid_of(
    request: Request,
    view: View,
    target: Store | None,
    levels: Any = None,
    factors: Any = None,
    method: Any = None,
    nodata: Any = None,
    after: View | None = None,
) -> Plan:
    """Plan the levels of `view`. If `after` is given, the plan that writes that view runs first."""
    options, given = request.options, view
    view, method = reducible(view, method, nodata)
    if target is None:
        group, paths = image_around(given)
        if view.casts:
            raise ConfigError(f"{view.volume.url} has the attribute _Unsigned; give pyramid a target")
        group = group.child("", durable=options.get("durable", True))
        group.check_writable()
        view = _with_names(view, view.spec.format)
        base = _existing_base(view, options)
    else:
        group, paths = target, []
        view = _with_names(view, request.format(group, view.spec))
        base = request.spec(group, view.spec)
        missing_groups(group, base.format)
        # Windows follow the coordinates that level 0 will have.
        view = replace(view.move_to(base.origin), frame=base.frame)
    downsampler = Downsampler.of(
        method, nodata, view, "labels" if base.kind == "labels" else options.get("kind"), request.rounding
    )
    axes = image_axes(base, view.spec if target else base)
    specs, steps = level_steps(base, levels, factors, downsampler, request.per(base.frame.dims), fixed_axes(base, axes))
    paths = new_paths(group, paths, [spec.take(axes) for spec in specs])
    if len(set(paths)) < len(paths) or (target is None and not steps):
        raise ConfigError(f"there is no level to add to {group.url}, or its name is taken; give pyramid a target")

    carry = Inheritance(view)
    targets = [
        request.new_target(group, path, spec, spec, carry, axes) for path, spec in zip(paths, specs, strict=True)
    ]
    targets[0] = replace(targets[0], group=None if target is None else group)
    targets = [each if target is None and not n else request.repaired(each) for n, each in enumerate(targets)]
    carried = {} if target is None else _of_image(view, group, base)
    image = Image(
        group,
        tuple(paths),
        (view.spec if target is None else base, *specs[1:]),
        axes,
        downsampler.method,
        None if target is None else targets[0],
        carried,
    )
    mask = request.mask(view.box, view.frame)
    operation = Pyramid(
        **request.common(),
        sources=(view, *([mask.view] if mask else []), *([after] if after else [])),
        targets=tuple(targets[target is None :]),
        region=find_region(options.get("region"), view.box, base.frame.dims),
        parameters=Named(factors=steps, method=downsampler, mask=mask and mask.parameters),
        image=image,
        steps=steps,
        downsampler=downsampler,
        mask=mask,
        after=after,
    )
    for each in operation.bases if image.base else ():
        if each.volume.lies_in(group):
            raise ConfigError(
                f"the target {group.url} holds the source {each.volume.url}; write to a different target, "
                "or leave it out to add levels to the source's own image"
            )
    if not image.check():
        request.check(operation.sources, operation.targets)
    operation.tile(request.block(targets[0].view, base.frame.dims))
    return request.plan(operation)


def _of_image(view: View, group: Store, base: Spec) -> dict[str, Any]:
    """What the image's group takes over from the source. It warns of what will not be as OME-Zarr has it."""
    attributes = view_attributes(view)[0]
    found = {name: attributes[name] for name in ome.OF_IMAGE if name in attributes}
    if base.format not in ZARR_FORMATS:
        warn_unless_ome(group, f"its format is {base.format}")
        warn_of_lost(list(found), view.volume.url)
    elif sum(base.frame.role(axis) in ("channel", "other") for axis in range(len(base.shape))) > 1:
        warn(
            f"{group.url} will be no valid OME-Zarr image, which has one axis at most besides time and space, but the "
            f"axes are {base.frame.dims}; for other readers than arrayflow, take one index of the others with isel()"
        )
    return found


def _with_names(view: View, format: str) -> View:
    """The view with a name for every axis, if the format is OME-Zarr, which needs names."""
    dims = ome.image_dims(view.frame.dims) if format in ZARR_FORMATS else view.frame.dims
    return replace(view, frame=replace(view.frame, dims=dims))


def _existing_base(view: View, options: Mapping[str, Any]) -> Spec:
    """The spec that added levels take after. They may be stored differently from level 0, but mean the same."""
    for name in ("format", "dtype", "dims", "origin", "voxel_size", "units", "translation", "like"):
        if options.get(name) is not None:
            raise ConfigError(f"{name}= cannot change when levels are added to an image; give pyramid a target")
    own = view.spec.compression
    lossy = {"compression": own} if own and own.name == "jpeg" else {}  # Nothing else inherits it.
    return derive_spec(view.spec, {**lossy, **options, "format": view.spec.format})


def level_steps(
    base: Spec, levels: int | None, factors: Any, downsampler: Downsampler, per: Index, fixed: list[int]
) -> tuple[list[Spec], tuple[Index, ...]]:
    stepwise = is_sequence(factors) and any(is_sequence(each) or isinstance(each, Mapping) for each in factors)
    if levels is not None and whole_numbers("levels", [levels], 1)[0] > MOST_LEVELS:
        raise ConfigError(f"levels={levels} is over the limit of {MOST_LEVELS}; the count includes level 0")
    if stepwise and levels not in (None, len(factors) + 1):
        raise ConfigError(f"factors lists {len(factors)} steps, which make levels={len(factors) + 1}, not {levels}")
    count = len(factors) + 1 if stepwise else levels
    if count is not None and count > MOST_LEVELS:
        raise ConfigError(f"factors lists {count - 1} steps, but a pyramid has at most {MOST_LEVELS} levels")
    checked_factors(None if stepwise else factors, base, per, fixed)
    specs, steps = [base], list[Index]()
    while len(specs) < (count or MOST_LEVELS):
        last = specs[-1]
        step = checked_factors(factors[len(steps)] if stepwise else factors, last, per, fixed)
        reducible = [a for a, f in enumerate(step) if f > 1 or (factors is None and a not in (*per, *fixed))]
        if count is None and all(last.shape[a] <= max(last.chunks[a], 2) for a in reducible):
            break
        specs.append(downsampler.coarser(last, step))
        steps.append(step)
    return specs, tuple(steps)
