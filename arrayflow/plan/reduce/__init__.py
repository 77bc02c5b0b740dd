"""Sums, means and the like over whole axes, or over groups along one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Unpack, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from arrayflow.array.inheriting import Inheritance
from arrayflow.array.interpreting import as_values
from arrayflow.array.view import View
from arrayflow.datasets.dataset import Dataset
from arrayflow.errors import ConfigError, suggest, warn
from arrayflow.formats.conventions import FILL
from arrayflow.formats.spec import Spec
from arrayflow.geometry.axes import Axes, find_axes
from arrayflow.identity.encoding import Named
from arrayflow.plan.following import following
from arrayflow.plan.reduce.operation import Reduce
from arrayflow.plan.request import Destination, Labelled, Options, Request
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.plan import Plan

Statistic = Literal["sum", "mean", "min", "max", "std", "count"]

GROUP = "group"
_CHUNK_BYTES, _MOST_GROUPS_A_CHUNK = 2**14, 1024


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
        view = request.either(source, target, rename=False, variables=variables, dim=dim, method=method, by=by)
        if isinstance(view, Dataset):
            from arrayflow.plan.datasets.reducing import reduce_dataset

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


def warn_of_labels(name: str, method: str) -> None:
    if method in ("sum", "mean", "std"):
        warn(f"{name} holds labels or categories, so its {method} is none of them; use method='min', 'max' or 'count'")


class Grouping(NamedTuple):
    name: str
    labels: NDArray[Any]  # sorted
    codes: NDArray[np.int32]  # for each index, its label's number, or -1 if that is missing

    @classmethod
    def of(cls, name: str, labels: NDArray[Any], length: int) -> Grouping:
        if labels.shape != (length,):
            raise ConfigError(f"by= has shape {labels.shape}; give one label for each of the {length} indices")
        codes, present = np.full(length, -1, np.int32), labels == labels
        try:
            found, codes[present] = np.unique(labels[present], return_inverse=True)
        except TypeError as error:
            raise ConfigError(f"the labels of by= cannot be sorted ({error}); give them all one type") from None
        if not found.size:
            raise ConfigError("by= has no label that is not missing, so there is no group; check it")
        return cls(name, found, codes)


def reducing(
    request: Request,
    view: View,
    target: Destination | None,
    *,
    dim: Axes,
    method: str,
    grouping: Grouping | None,
    place: View | None = None,
) -> Operation:
    """The target takes its place in the world from the array `place`."""
    view = replace(view, meaning=view.meaning and replace(view.meaning, period=None).without_nan())
    axes = find_axes("dim", dim, view.frame.dims)
    kept = tuple(axis for axis in range(view.box.ndim) if axis not in axes)
    if view.dtype.kind not in "biuf" or view.dtype.itemsize > 8:
        raise ConfigError(f"reduce takes real numbers of up to 64 bits, not {view.dtype}; convert them with astype()")
    if method in ("min", "max") and not view.box.take(axes).size:
        raise ConfigError(f"an axis of length 0 has no {method}; check the source")
    natural = _result_spec(view.spec, kept, method, grouping)
    is_picked = place and view.meaning and natural.dtype.kind != "f" and method in ("min", "max")
    declared = {FILL: view.meaning.nodata(view.dtype)} if view.meaning and is_picked else {}
    out = request.target(target, natural, Inheritance(place or view, whole=False, added=declared, dropped=axes))
    if out.volume.spec.hashing:
        raise ConfigError("reduce cannot write shards that are hashed; use shards= that are boxes")
    mask, source = request.mask(natural.box, natural.frame), view.remap(view.map.transpose((*axes, *kept)))
    operation = Reduce(
        **request.common(),
        sources=(source, mask.view) if mask else (source,),
        targets=(out,),
        region=request.region(out, natural.frame.dims),
        parameters=Named(
            method=method, dim=len(axes), by=grouping is None, dtype=request.rounding, mask=mask and mask.parameters
        ),
        method=method,
        rank=len(axes),
        codes=grouping.codes if grouping else None,
        dtype=natural.dtype,
        mask=mask,
        rounding=request.rounding,
    )
    request.check(operation.sources, [out])
    operation.tile(request.block(out.view, natural.frame.dims))
    return operation


def _result_spec(source: Spec, kept: tuple[int, ...], method: str, grouping: Grouping | None) -> Spec:
    dtype, is_extreme = source.dtype, method in ("min", "max")
    if method == "count" or (dtype.kind != "f" and not is_extreme):
        dtype = np.dtype("f8" if method in ("mean", "std") else "u8" if (method, dtype.kind) == ("sum", "u") else "i8")
    spec = source.take((None, *kept) if grouping else kept)
    fill = source.fill_value if dtype == source.dtype else np.zeros((), dtype)[()]
    spec = replace(spec, dtype=dtype, fill_value=fill, hashing=None, kind=source.kind if is_extreme else "image")
    if grouping is None:
        return spec
    # A chunk for each group, so that a change to one leaves the others alone, unless that would be tiny.
    each = min(max(_CHUNK_BYTES // spec.chunk_bytes, 1), _MOST_GROUPS_A_CHUNK)
    return replace(
        spec,
        shape=(len(grouping.labels), *spec.shape[1:]),
        chunks=(each, *spec.chunks[1:]),
        shards=spec.shards and (each, *spec.shards[1:]),
        frame=replace(spec.frame, dims=(grouping.name, *spec.frame.dims[1:])),
    )
