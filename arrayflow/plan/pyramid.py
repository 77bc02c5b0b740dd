"""A multiscale image."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

from arrayflow.array.creating import missing_groups
from arrayflow.array.inheriting import Inheritance, view_attributes, warn_of_lost
from arrayflow.array.levels import MOST_LEVELS
from arrayflow.array.reduction import Method, Reduction, checked_factors, reducible
from arrayflow.array.specs import derive_spec
from arrayflow.array.view import View
from arrayflow.datasets.dataset import Dataset
from arrayflow.errors import ConfigError, warn
from arrayflow.expr.mask import Mask
from arrayflow.formats import ome
from arrayflow.formats.spec import ZARR_FORMATS, Spec
from arrayflow.geometry import Box, Index
from arrayflow.geometry.axes import PerAxis, find_region, is_sequence, whole_numbers
from arrayflow.geometry.grid import round_up
from arrayflow.identity.encoding import Named
from arrayflow.ops.blocks import BLOCK_BYTES, FEWEST_TASKS, keep_or_choose
from arrayflow.plan.cascade import Cascade
from arrayflow.plan.following import following
from arrayflow.plan.image import Image, fixed_axes, image_around, image_axes, new_paths
from arrayflow.plan.request import Labelled, Options, Request, warn_unless_ome
from arrayflow.runtime.claims import stored_tiling
from arrayflow.runtime.operation import Operation, Part, Stage
from arrayflow.runtime.plan import Plan
from arrayflow.stores import Location, Store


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
        view = request.either(source, target, variables=variables, **own)
        if isinstance(view, Dataset):
            from arrayflow.plan.datasets.coarsening import pyramid_dataset

            return pyramid_dataset(request, view, target, levels, factors, method, nodata)
        if not isinstance(target, str | os.PathLike | None):
            raise ConfigError(f"a pyramid's target is the path or URL of a group, not {type(target).__name__}")
        from arrayflow.plan.label_images import with_labels
        from arrayflow.plan.overlay import image_above, overlay_on

        if target and (image := image_above(target, pyramid, options)):
            return overlay_on(request, view, image, request.store(target).name, None, **own)
        plan = pyramid_of(request, view, None if target is None else request.store(target), **own)
        return plan if target is None else with_labels(request, view, plan)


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
    """It runs `after` the plan that makes that view."""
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
    reduction = Reduction.of(
        method, nodata, view, "labels" if base.kind == "labels" else options.get("kind"), request.rounding
    )
    axes = image_axes(base, view.spec if target else base)
    specs, steps = level_steps(base, levels, factors, reduction, request.per(base.frame.dims), fixed_axes(base, axes))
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
        reduction.method,
        None if target is None else targets[0],
        carried,
    )
    mask = request.mask(view.box, view.frame)
    operation = Pyramid(
        **request.common(),
        sources=(view, *([mask.view] if mask else []), *([after] if after else [])),
        targets=tuple(targets[target is None :]),
        region=find_region(options.get("region"), view.box, base.frame.dims),
        parameters=Named(factors=steps, method=reduction, mask=mask and mask.parameters),
        image=image,
        steps=steps,
        reduction=reduction,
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


@dataclass(eq=False, kw_only=True)
class Pyramid(Operation):
    """Each stage makes as many levels as a block of a good size spans. The next starts from the last of them."""

    image: Image
    steps: tuple[Index, ...]
    reduction: Reduction
    mask: Mask | None
    after: View | None

    @property
    def main(self) -> View:
        return self.targets[0].view if self.image.base else self.sources[0]

    @property
    def output(self) -> View:
        return super().output if self.image.base else replace(self.sources[0], producer=self)

    def claimed(self, region: Box) -> Box:
        return self.targets[0].view.stored_box(self._regions(region)[0 if self.image.base else 1])

    def prepare(self) -> None:
        self.image.prepare()
        super().prepare()

    def finish(self) -> None:
        self.image.publish()

    def needs(self, region: Box) -> list[Part]:
        reads = self._cascade(0, len(self.steps), together=True).reads(
            self._regions(region)[0 if self.image.base else 1 :]
        )
        earlier = [(self.after, self.after.box)] if self.after else []
        return [(self.sources[0], reads), *([self.mask.needs(reads)] if self.mask else []), *earlier]

    def stages(self, region: Box) -> list[Stage]:
        regions, stages, done = self._regions(region), [], 0
        for last in self.tiling["levels"]:
            cascade = self._cascade(done, last)
            first = last + 1 - len(cascade.outputs)
            name = f"level-{last}" if first == last else f"levels-{first}-{last}"
            stages.append(
                cascade.stage(name, self.tiling[self._block_name(done, last)], regions[first : last + 1], self.budget)
            )
            done = last
        return stages

    def tile(self, given: Index | None) -> None:
        kept = (stored_tiling(self) or {}).get("levels", ())
        ends: list[int] = []
        while not ends or ends[-1] < len(self.steps):
            done = ends[-1] if ends else 0
            # A shard that is no box has a task of its own, so then each level has its own stage.
            last = 0 if self.scatters and self.image.base and not ends else min(done + 1, len(self.steps))
            while not self.scatters and last < len(self.steps) and self._spans(done, last + 1, given, kept):
                last += 1
            keep_or_choose(self, self._cascade(done, last).sizing(), given, self._block_name(done, last))
            ends.append(last)
            given = None
        self.tiling["levels"] = tuple(ends)

    def _spans(self, done: int, last: int, given: Index | None, kept: Index) -> bool:
        """Whether the stage that reads level `done` should go on to level `last`."""
        sizing, shorter = self._cascade(done, last).sizing(), self._cascade(done, last - 1).sizing()
        unit = sizing.unit
        if sizing.peak(unit.cell) > self.budget:
            return False
        if kept:
            return last - 1 not in kept
        if given is not None:
            block = round_up(given, self._cascade(done, done + 1).sizing().unit.cell)
            wider = round_up(block, unit.cell)
            return sizing.cut(wider) == sizing.cut(block) and sizing.peak(wider) <= self.budget
        enough = unit.count >= FEWEST_TASKS // 2 or (last - done <= 2 and unit.count > 1)
        small = math.prod(sizing.cut(unit.cell)) * sizing.itemsize <= BLOCK_BYTES
        return unit.count == shorter.unit.count or (small and (enough or done > 0))

    def _block_name(self, done: int, last: int) -> str:
        return "copy" if self.scatters and not last else f"from {done}"

    def _cascade(self, done: int, last: int, together: bool = False) -> Cascade:
        views = [self.sources[0], *(target.view for target in self.targets[self.image.base is not None :])]
        is_first = self.image.base is not None and not done
        copy = self.targets[0].view if is_first and (together or not last or not self.scatters) else None
        mask = None if done else self.mask
        return Cascade(
            views[done],
            copy,
            tuple(views[done + 1 : last + 1]),
            self.steps[done:last],
            self.reduction,
            mask,
            None,
            is_first,
        )

    def _regions(self, region: Box) -> list[Box]:
        """What to write of each level. A reduced level gets all that the coarsest one is made from."""
        boxes = [functools.reduce(Box.coarsen, self.steps, region)]
        for step in reversed(self.steps):
            boxes.insert(0, boxes[0].scale(step))
        return [region, *(box.intersect(spec.box) for box, spec in zip(boxes[1:], self.image.specs[1:], strict=True))]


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
    """OME-Zarr needs them."""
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
    base: Spec, levels: int | None, factors: Any, reduction: Reduction, per: Index, fixed: list[int]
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
        specs.append(reduction.coarser(last, step))
        steps.append(step)
    return specs, tuple(steps)
