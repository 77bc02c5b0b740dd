"""Plans the reduction of one array."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.inheriting import Inheritance
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, warn
from arrayflow.formats.conventions import FILL
from arrayflow.formats.spec import Spec
from arrayflow.geometry.axes import Axes, find_axes
from arrayflow.identity.encoding import Named
from arrayflow.ops.reduce.operation import Reduce
from arrayflow.plan.request import Destination, Request
from arrayflow.runtime.operation import Operation

GROUP = "group"


_CHUNK_BYTES, _MOST_GROUPS_A_CHUNK = 2**14, 1024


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
    """The operation that reduces `view`. The target inherits georeferencing from `place`, by default `view`."""
    view = replace(view, meaning=view.meaning and replace(view.meaning, period=None).without_nan())
    axes = find_axes("dim", dim, view.frame.dims)
    kept = tuple(axis for axis in range(view.box.ndim) if axis not in axes)
    if view.dtype.kind not in "biuf" or view.dtype.itemsize > 8:
        raise ConfigError(f"reduce takes real numbers of up to 64 bits, not {view.dtype}; convert them with astype()")
    if method in ("min", "max") and not view.box.take(axes).size:
        raise ConfigError(f"an axis of length 0 has no {method}; check the source")
    default_spec = _result_spec(view.spec, kept, method, grouping)
    is_picked = place and view.meaning and default_spec.dtype.kind != "f" and method in ("min", "max")
    declared = {FILL: view.meaning.nodata(view.dtype)} if view.meaning and is_picked else {}
    out = request.target(target, default_spec, Inheritance(place or view, whole=False, added=declared, dropped=axes))
    if out.volume.spec.hashing:
        raise ConfigError("reduce cannot write shards that are hashed; use shards= that are boxes")
    mask, source = request.mask(default_spec.box, default_spec.frame), view.remap(view.map.transpose((*axes, *kept)))
    operation = Reduce(
        **request.common(),
        sources=(source, mask.view) if mask else (source,),
        targets=(out,),
        region=request.region(out, default_spec.frame.dims),
        parameters=Named(
            method=method, dim=len(axes), by=grouping is None, dtype=request.rounding, mask=mask and mask.parameters
        ),
        method=method,
        rank=len(axes),
        codes=grouping.codes if grouping else None,
        dtype=default_spec.dtype,
        mask=mask,
        rounding=request.rounding,
    )
    request.check(operation.sources, [out])
    operation.tile(request.block(out.view, default_spec.frame.dims))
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
