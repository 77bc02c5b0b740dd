"""A table of samples with a crop of each labelled object."""

from __future__ import annotations

from typing import Unpack

from arrayflow.api.plan import Plan
from arrayflow.errors import ConfigError
from arrayflow.geometry.axes import PerAxis, per_axis, whole_numbers
from arrayflow.ops.tables.crops import Crops
from arrayflow.plan.following import following
from arrayflow.plan.measure import labelled_inputs, measuring_plan
from arrayflow.plan.request import Options, Request, Source
from arrayflow.plan.samples_target import check_options, samples_target
from arrayflow.samples import Table
from arrayflow.stores import Location


@following
def crops(
    labels: Source,
    target: Location | Table,
    *,
    image: Source | None = None,
    margin: PerAxis[int] = 0,
    **options: Unpack[Options],
) -> Plan:
    """Cut out each labelled object, and write a table of samples with a row for each, in the order of the labels.

    Its columns are `label`, `box` (the crop's absolute starts and then stops), `mask` (the object in it) and `image`.

    Args:
        labels: An array of integer labels, where 0 is no object.
        target: The path or URL of the table of samples, or an open table.
        image: An array of the labels' shape to cut the crops from. Without it, the table has no column `image`.
        margin: How many elements to add around each object, as far as the array goes.
        options: `region`, `mask`, `per` and `dims` apply. Those that describe a new array are refused.

    Returns:
        A plan. Once it has run, its `output` is the `samples.Table`.

    Raises:
        PlanError: The labels are not integers, or `image` has another shape.

    Example:
        >>> labels = np.array([[1, 1, 0, 0], [0, 0, 0, 2]], "uint8")
        >>> plan = af.plan.crops(labels, "cells", image=np.arange(8).reshape(2, 4))
        >>> report = plan.run()
        >>> [plan.output["image"][row].tolist() for row in range(2)]
        [[[0, 1]], [[7]]]
    """
    with Request(crops, options, target.url if isinstance(target, Table) else target, labels, image) as request:
        check_options(request, ("region", "mask", "per", "dims"))
        view, *others = labelled_inputs(request, labels, image, "image")
        per, dims = request.per(view.frame.dims), view.frame.dims
        margins = whole_numbers("margin", per_axis("margin", margin, dims, [0] * len(dims), per), 0)
        if any(margins[axis] for axis in per):
            raise ConfigError("an axis of per= has no margin; leave it out of margin=")
        out = samples_target(request, target, view.box)
        return measuring_plan(request, Crops, (view, *others), view.frame, out, margin=margins)
