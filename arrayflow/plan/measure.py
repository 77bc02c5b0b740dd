"""A table with a row for each labelled object."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from arrayflow.api.array import Array, view_of
from arrayflow.api.plan import Plan
from arrayflow.array.interpreting import as_stored, as_values
from arrayflow.array.naming import fitted_to
from arrayflow.array.view import View
from arrayflow.datasets.labelled import is_labelled
from arrayflow.errors import ConfigError
from arrayflow.formats.units import in_one_unit
from arrayflow.geometry import Frame
from arrayflow.geometry.axes import find_region
from arrayflow.identity.encoding import Named
from arrayflow.ops.tables.columns import Columns
from arrayflow.ops.tables.measure import Measure
from arrayflow.plan.following import following
from arrayflow.plan.request import Options, Request, Source
from arrayflow.plan.tables import check_table_options, parquet_target, table_frame, tabulating
from arrayflow.runtime.table import TableTarget
from arrayflow.stores import Location

_MOST_CHANNELS = 256


@following
def measure(
    labels: Source,
    target: Location,
    *,
    intensity: Source | Mapping[str, Source] | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Write a Parquet table with each label's size, box and centroid, in the order of the labels.

    Args:
        labels: An array of integer labels, where 0 is no object.
        target: The path or URL of the table. It becomes a folder of Parquet files, which pandas and pyarrow read as
            one table.
        intensity: An array of the labels' shape, whose mean, min, max and std in each object are added.
            Packed numbers are unpacked, and missing values are left out. For several channels, give an array with one
            more axis, or a dict of arrays by name. The columns are then `mean_0` or `mean_NAME`, and so on.
        options: `dims`, `voxel_size`, `units` and `translation` replace those of the labels. With `per`, each index
            has rows of its own. The other options that describe a new array are refused.

    Returns:
        A plan. Once it has run, its `output` is a pyarrow Table.

    Raises:
        PlanError: The labels are not integers, `intensity` has another shape, or pyarrow is not installed.

    Example:
        >>> labels = np.array([[1, 1, 0, 0], [0, 0, 0, 2]], "uint8")
        >>> plan = af.plan.measure(labels, "objects.parquet", intensity=np.arange(8.0).reshape(2, 4))
        >>> report = plan.run()
        >>> plan.output.select(["label", "size", "mean"]).to_pydict()
        {'label': [1, 2], 'size': [2, 1], 'mean': [0.5, 7.0]}
    """
    given = list(intensity.values()) if isinstance(intensity, Mapping) else [intensity]
    with Request(measure, options, target, labels, *given) as request:
        check_table_options(request, target)
        (view,) = labelled_inputs(request, labels, None, "intensity")
        channels = {} if intensity is None else _channels(request, view, intensity)
        inputs = view, *(as_values(_fitted(view, each, "intensity")) for each in channels.values())
        out = parquet_target(request, target, inputs[0])
        return measuring_plan(request, Measure, inputs, table_frame(request, view), out, list(channels))


def _channels(request: Request, labels: View, intensity: Source | Mapping[str, Source]) -> dict[str, View]:
    """Each channel, by what the names of its columns end with."""
    if isinstance(intensity, Mapping) and not is_labelled(intensity):
        if not 0 < len(intensity) <= _MOST_CHANNELS:
            raise ConfigError(f"intensity= takes 1 to {_MOST_CHANNELS} channels, not {len(intensity)}")
        if len(set(map(str, intensity))) < len(intensity):
            raise ConfigError(f"the channels {list(intensity)} would share columns; give each a name of its own")
        return {f"_{name}": request.view(each, "intensity") for name, each in intensity.items()}
    view = request.view(intensity, "intensity")  # type: ignore[arg-type]

    def channel(axis: int, number: int) -> View:
        return view_of(Array(view)[(*[slice(None)] * axis, number)])

    def fits(values: View) -> bool:
        return fitted_to(values, labels.box.shape, labels.frame.dims).box.shape == labels.box.shape

    axes = [] if fits(view) else [axis for axis, n in enumerate(view.box.shape) if n > 1 and fits(channel(axis, 0))]
    named = [axis for axis in axes if view.frame.role(axis) == "channel"]
    if not (axes := named or [axis for axis in axes if view.frame.dims[axis] not in {*labels.frame.dims} - {None}]):
        return {"": view}
    if len(axes) > 1 or view.box.shape[axes[0]] > _MOST_CHANNELS:
        raise ConfigError(
            f"intensity of shape {view.box.shape} has no one axis of up to {_MOST_CHANNELS} channels; name that axis "
            "'c', or give a dict of channels"
        )
    return {f"_{number}": channel(axes[0], number) for number in range(view.box.shape[axes[0]])}


def labelled_inputs(request: Request, labels: Source, image: Source | None, role: str) -> tuple[View, ...]:
    view = as_stored(request.source(labels))
    if view.dtype.kind not in "biu":
        raise ConfigError(
            f"{request.name} needs integer labels, but these are {view.dtype}; convert them with astype()"
        )
    per = request.per(view.frame.dims)
    if not view.box.size or len(per) == view.box.ndim:
        raise ConfigError(f"labels of shape {view.box.shape} have nothing to measure, with {len(per)} axes in per=")
    return (view,) if image is None else (view, _fitted(view, request.view(image, role), role))


def _fitted(view: View, image: View, role: str) -> View:
    values = fitted_to(image, view.box.shape, view.frame.dims)
    if values.box.shape != view.box.shape or values.dtype.kind not in "biuf":
        raise ConfigError(
            f"{role} must be real numbers of shape {view.box.shape}, but is {values.dtype} of shape "
            f"{values.box.shape}; pick one channel, or the level that was labelled"
        )
    return values.move_to(view.box.start)


def measuring_plan(
    request: Request,
    kind: type[Measure],
    inputs: tuple[View, ...],
    frame: Frame,
    out: TableTarget,
    endings: Sequence[str] = ("",),
    **own: Any,
) -> Plan:
    """`endings` are those of the columns' names, for each input after the labels."""
    view, per = inputs[0], request.per(frame.dims)
    region, mask = find_region(request.options.get("region"), view.box, frame.dims), request.mask(view.box, view.frame)
    sizes = in_one_unit(frame, [axis for axis in frame.space if axis not in per])[0]
    operation = kind(
        **request.common(),
        **own,
        sources=(*inputs, mask.view) if mask else inputs,
        table=out,
        region=region,
        parameters=Named(
            coordinates=frame,
            per=per,
            region=None if region == view.box else region,
            inputs=len(inputs),
            mask=mask and mask.parameters,
            own=own,
            **({"sizes": sizes} if sizes != frame.voxel_size else {}),
            **({"channels": list(endings)} if any(endings) else {}),
        ),
        scratch_use="kept",
        inputs=inputs,
        mask=mask,
        columns=Columns(
            frame,
            per,
            region,
            view.dtype,
            {end: each.dtype for end, each in zip(endings, inputs[1:], strict=False)},
            any(each.meaning for each in inputs[1:]),
        ),
    )
    return tabulating(request, operation)
