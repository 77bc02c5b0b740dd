"""`downsample` and `pyramid` of a dataset."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.array.reduction import Method, Reduction, window_of
from arrayflow.datasets.coding import Coding
from arrayflow.datasets.dataset import MOST_HELD, Dataset, Variable
from arrayflow.datasets.labelled import held, in_memory
from arrayflow.errors import ConfigError
from arrayflow.geometry.axes import find_axes, whole_numbers
from arrayflow.plan.datasets.members import by_dimension
from arrayflow.plan.datasets.writing import Maker, Writing, with_nan
from arrayflow.plan.downsample import downsampling
from arrayflow.plan.pyramid import level_steps
from arrayflow.plan.request import Request
from arrayflow.runtime.plan import Plan


def downsample_dataset(
    request: Request, source: Dataset, target: object, factors: Any, method: Method | None, nodata: Any
) -> Plan:
    writing, main = Writing(request, source, target), source.main
    if isinstance(factors, Mapping):
        given = by_dimension("factors", factors, source)
        window = dict(zip(given, whole_numbers("factors", given.values(), 1), strict=True))
    else:
        window = dict(zip(main.dims, window_of(factors, main.view.spec, _per(writing, main)), strict=True))
    return writing.plan(writing.write(*_coarser(source, window, method, nodata)))


def pyramid_dataset(
    request: Request,
    source: Dataset,
    target: object,
    levels: int | None,
    factors: Any,
    method: Method | None,
    nodata: Any,
) -> Plan:
    if request.options.get("region") is not None:
        raise ConfigError("a pyramid of a dataset takes no region; select a part with xarray, and give that")
    writing = Writing(request, source, target)
    first = level = writing.write(source, {}, "0")
    spec = first.main.view.spec
    fixed = [axis for axis in range(len(spec.shape)) if spec.frame.role(axis) != "space"]
    reduction = Reduction.of(method, None, spec, "", rounding=False)
    steps = level_steps(spec, levels, factors, reduction, _per(writing, first.main), fixed)[1]
    writing.options["mask"] = None  # Level 0 has applied it.
    for number, step in enumerate(steps, 1):
        window = dict(zip(first.main.dims, step, strict=True))
        level = writing.write(*_coarser(level, window, method, nodata), str(number), wave=number)
    listed = [{"path": str(number)} for number in range(len(steps) + 1)]
    writing.group.attributes[""] = {"multiscales": [{"datasets": listed, "type": reduction.method}]}
    return writing.plan(first)


def _per(writing: Writing, main: Variable) -> tuple[int, ...]:
    return find_axes("per", [dim for dim in writing.options.get("per") or () if dim in main.dims], main.dims)


def _coarser(
    source: Dataset, window: Mapping[str, int], method: Method | None, nodata: Any
) -> tuple[Dataset, dict[str, Maker]]:
    variables, makers = dict(source.variables), dict[str, Maker]()
    for name, variable in source.variables.items():
        factors = {dim: window[dim] for dim in variable.dims if window.get(dim, 1) > 1}
        if not factors:
            continue
        is_coordinate, is_small = name in source.coordinates, variable.view.box.size <= MOST_HELD
        own = "mean" if is_coordinate and method != "stride" else method
        if is_small and (variable.is_time or variable.is_text or (is_coordinate and len(variable.dims) == 1)):
            variables[name] = _in_memory(source, name, factors, own or "mean")
            continue
        own = "stride" if variable.is_text else own or ("mode" if variable.view.spec.kind == "labels" else "mean")
        variables[name], absent = _reducible(variable, own, None if is_coordinate else nodata)
        makers[name] = functools.partial(downsampling, factors=factors, method=own, nodata=absent)
    return replace(source, variables=variables), makers


def _reducible(variable: Variable, method: str, nodata: Any) -> tuple[Variable, Any]:
    """The values to reduce, and the one among them to leave out."""
    if method == "stride":
        return variable, None
    if nodata is not None:
        missing = [*variable.coding.missing, Reduction.of(None, nodata, variable.view.spec, "", False).nodata]
        variable = replace(variable, attrs={**variable.attrs, "missing_value": missing if missing[1:] else missing[0]})
    coding: Coding = variable.coding
    is_whole = coding.dtype.kind in "biu" and coding.signed == coding.dtype and not coding.is_packed
    if method != "mean" and is_whole and len(coding.missing) <= 1:  # Picking one of them keeps integers exact.
        return variable, next(iter(coding.missing), None)
    variable = variable.unpacked()
    if variable.view.dtype.kind in "biu":
        if method != "mean":
            return variable, None
        variable = replace(variable, view=replace(variable.view, casts=(*variable.view.casts, np.dtype("f8"))))
    return with_nan(variable), np.nan


def _in_memory(source: Dataset, name: str, factors: Mapping[str, int], method: str) -> Variable:
    """By xarray itself, so that the result lines up with xarray's own to the last bit."""
    variable = in_memory(source, [name]).variables[name].to_base_variable()
    if source.variables[name].is_text or method not in ("mean", "min", "max"):
        coarse = variable[{dim: slice(None, None, factor) for dim, factor in factors.items() if dim in variable.dims}]
    elif variable.dtype.hasobject:  # xarray cannot pad cftime's dates, so they go as offsets from the first.
        first = variable.values.flat[0]
        offsets = variable.copy(data=(variable.values - first).astype("m8[us]")).coarsen(
            factors, method, boundary="pad"
        )
        coarse = offsets.copy(data=first + offsets.values.astype("m8[us]").astype(object))
    else:
        coarse = variable.coarsen(factors, method, boundary="pad")
    coarse.attrs, coarse.encoding = variable.attrs, variable.encoding if source.variables[name].is_time else {}
    return held(name, coarse)
