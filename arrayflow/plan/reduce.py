"""Sums, means and the like over whole axes, or over groups along one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Unpack, get_args

import numpy as np
from numpy.typing import ArrayLike

from arrayflow.api.plan import Plan
from arrayflow.array.interpreting import as_values
from arrayflow.datasets.dataset import Dataset
from arrayflow.errors import ConfigError, suggest
from arrayflow.geometry.axes import Axes, find_axes
from arrayflow.plan.arrays.reduce import GROUP, Grouping, reducing, warn_of_labels
from arrayflow.plan.datasets.reducing import reduce_dataset
from arrayflow.plan.following import following
from arrayflow.plan.request import Destination, Labelled, Options, Request
from arrayflow.plan.sources import open_array_or_dataset

Statistic = Literal["sum", "mean", "min", "max", "std", "count"]


@following
def reduce(
    source: Labelled,
    target: Destination | None = None,
    *,
    dim: Axes | None = None,
    method: Statistic = "mean",
    by: str | ArrayLike | None = None,
    variables: str | Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Reduce an array or a dataset over whole axes, or over groups, as xarray does. Missing values are left out.

    Partial results are kept, so when the source grows, a rerun reads only its new end.

    Args:
        source: The array or dataset to reduce.
        target: Where to store the result.
            Leave it out to keep the result in the scratch of the step that reads it.
        dim: The axes to reduce, by name or number. By default all, or with `by` the one that it divides.
        method: The statistic. "std" divides by the count, and "count" counts the values that are not missing.
        by: The groups to reduce apart, which become the first axis, in sorted order. It is a label for each index of
            the first of `dim`, or for a dataset also a variable's name, or a part of a date such as "time.month".
        variables: The variables of a dataset to reduce. By default, all.

    Returns:
        A plan. Nothing is written until it runs.

    Raises:
        PlanError: An axis or the method is not known, `by` does not have one label for each index, or `per` is given.

    Example:
        >>> rain = np.array([[1.0, 2.0], [3.0, np.nan], [5.0, 6.0]])
        >>> plan = af.plan.reduce(rain, "totals.zarr", dim=0, method="sum", by=["dry", "dry", "wet"])
        >>> report = plan.run()
        >>> plan.output.read().tolist()
        [[4.0, 2.0], [5.0, 6.0]]
    """
    with Request(reduce, options, target, source) as request:
        if method not in get_args(Statistic):
            raise ConfigError(f"method={method!r} is not known; {suggest(method, get_args(Statistic))}")
        if options.get("per") is not None:
            raise ConfigError("reduce treats each index of the other axes alone anyway; leave per= out")
        view = open_array_or_dataset(
            request, source, target, rename=False, variables=variables, dim=dim, method=method, by=by
        )
        if isinstance(view, Dataset):
            return reduce_dataset(request, view, target, dim, method, by)
        axes = range(view.box.ndim) if dim is None else find_axes("dim", dim, view.frame.dims)
        if by is not None and (isinstance(by, str) or dim is None or not axes):
            raise ConfigError(
                "an array has no coordinates to group by; give dim=, and by= a label for each index on it"
            )
        grouping = None if by is None else Grouping.of(GROUP, np.asarray(by), view.box.shape[axes[0]])
        values = as_values(view)
        if view.spec.kind == "labels" and view.dtype.kind != "b":
            warn_of_labels(view.volume.url, method)
        operation = reducing(request, values, target, dim=axes, method=method, grouping=grouping, place=view)
        return request.plan(operation)
