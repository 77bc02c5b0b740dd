"""A table with a row for each labelled object."""

from __future__ import annotations

from typing import Any, Unpack

from arrayflow.api.plan import Plan
from arrayflow.array.interpreting import as_stored, as_values
from arrayflow.array.naming import fitted_to
from arrayflow.array.view import View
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


@following
def measure(labels: Source, target: Location, *, intensity: Source | None = None, **options: Unpack[Options]) -> Plan:
    """Write a Parquet table with each label's size, box and centroid, in the order of the labels.

    Args:
        labels: An array of integer labels, where 0 is no object.
        target: The path or URL of the table. It becomes a folder of Parquet files, which pandas and pyarrow read as
            one table.
        intensity: An array of the labels' shape, whose mean, min, max and std in each object are added.
            Packed numbers are unpacked, and missing values are left out.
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
    with Request(measure, options, target, labels, intensity) as request:
        check_table_options(request, target)
        inputs = labelled_inputs(request, labels, intensity, "intensity")
        inputs = inputs[0], *map(as_values, inputs[1:])
        out = parquet_target(request, target, inputs[0])
        return measuring_plan(request, Measure, inputs, table_frame(request, inputs[0]), out)


def labelled_inputs(request: Request, labels: Source, image: Source | None, role: str) -> tuple[View, ...]:
    view = as_stored(request.source(labels))
    if view.dtype.kind not in "biu":
        raise ConfigError(
            f"{request.name} needs integer labels, but these are {view.dtype}; convert them with astype()"
        )
    per = request.per(view.frame.dims)
    if not view.box.size or len(per) == view.box.ndim:
        raise ConfigError(f"labels of shape {view.box.shape} have nothing to measure, with {len(per)} axes in per=")
    if image is None:
        return (view,)
    values = fitted_to(request.view(image, role), view.box.shape, view.frame.dims)
    if values.box.shape != view.box.shape or values.dtype.kind not in "biuf":
        raise ConfigError(
            f"{role} must be real numbers of shape {view.box.shape}, but is {values.dtype} of shape "
            f"{values.box.shape}; pick one channel, or the level that was labelled"
        )
    return view, values.move_to(view.box.start)


def measuring_plan(
    request: Request, kind: type[Measure], inputs: tuple[View, ...], frame: Frame, out: TableTarget, **own: Any
) -> Plan:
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
        ),
        scratch_use="kept",
        inputs=inputs,
        mask=mask,
        columns=Columns(
            frame,
            per,
            region,
            view.dtype,
            inputs[1].dtype if inputs[1:] else None,
            any(each.meaning for each in inputs[1:]),
        ),
    )
    return tabulating(request, operation)
