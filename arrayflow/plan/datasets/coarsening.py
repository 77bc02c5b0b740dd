"""`downsample` and `pyramid` of a dataset."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.api.plan import Plan
from arrayflow.array.coding import Coding
from arrayflow.array.downsampling import TOTAL, Downsampler, Method, checked_nodata, usual_method, window_of
from arrayflow.array.view import View
from arrayflow.datasets import links
from arrayflow.datasets.dataset import MOST_HELD, Dataset, Variable
from arrayflow.datasets.labelled import held, in_memory
from arrayflow.errors import ConfigError
from arrayflow.expr.coarsening import Coarsened
from arrayflow.formats.conventions import VALID, are_categories, is_longitude
from arrayflow.geometry.axes import find_axes, whole_numbers
from arrayflow.plan.arrays.downsample import downsampling
from arrayflow.plan.arrays.pyramid import level_steps
from arrayflow.plan.datasets import cells
from arrayflow.plan.datasets.builder import DatasetPlanBuilder, Maker, with_nan, without_flags
from arrayflow.plan.datasets.members import by_dimension
from arrayflow.plan.request import Request

_LONGITUDES = ("lon", "longitude")


def downsample_dataset(
    request: Request, source: Dataset, target: object, factors: Any, method: Method | None, nodata: Any
) -> Plan:
    builder, main = DatasetPlanBuilder(request, source, target), source.main
    if isinstance(factors, Mapping):
        given = by_dimension("factors", factors, source)
        window = dict(zip(given, whole_numbers("factors", given.values(), 1), strict=True))
    else:
        window = dict(zip(main.dims, window_of(factors, main.view.spec, _per(builder, main)), strict=True))
    return builder.plan(builder.write(*_coarser(source, window, method, nodata, request.options.get("kind"))))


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
    builder = DatasetPlanBuilder(request, source, target)
    first = level = builder.write(source, {}, "0")
    spec = first.main.view.spec
    fixed = [axis for axis in range(len(spec.shape)) if spec.frame.role(axis) != "space"]
    downsampler = Downsampler.of(method, None, first.main.view, None, rounding=False)
    steps = level_steps(spec, levels, factors, downsampler, _per(builder, first.main), fixed)[1]
    builder.options["mask"] = None  # Level 0 has applied it.
    for number, step in enumerate(steps, 1):
        window = dict(zip(first.main.dims, step, strict=True))
        level = builder.write(
            *_coarser(level, window, method, nodata, request.options.get("kind")), str(number), wave=number
        )
    listed = [{"path": str(number)} for number in range(len(steps) + 1)]
    builder.group.attributes[""] = {"multiscales": [{"datasets": listed, "type": downsampler.method}]}
    return builder.plan(first)


def _per(builder: DatasetPlanBuilder, main: Variable) -> tuple[int, ...]:
    return find_axes("per", [dim for dim in builder.options.get("per") or () if dim in main.dims], main.dims)


def _coarser(
    source: Dataset, window: Mapping[str, int], method: Method | None, nodata: Any, kind: str | None
) -> tuple[Dataset, dict[str, Maker]]:
    variables, makers = dict(source.variables), dict[str, Maker]()
    bounds, measures = cells.bounded(source), links.named_in(source.variables, links.MEASURES)
    raster = cells.raster_dims(source)
    for name, variable in source.variables.items():
        factors = {dim: window[dim] for dim in variable.dims if window.get(dim, 1) > 1}
        if not factors:
            continue
        is_coordinate, is_small = name in source.coordinates, variable.view.box.size <= MOST_HELD
        is_measure = name in measures or variable.attrs.get("standard_name") == "cell_area"
        is_flags = are_categories(variable.attrs)
        own: str | None = "mean" if is_coordinate and not is_flags and method != "stride" else method
        if name in bounds and method != "stride":
            ends = {dim: _ends(variable.sizes[dim], factor) for dim, factor in factors.items()}
            if joined := cells.joined_bounds(variable, bounds[name], ends):
                variables[name] = joined
            else:
                del variables[name]
        elif is_measure and method != "stride" and variable.view.dtype.kind in "iuf":
            variables[name], makers[name] = _total(source, variable, factors)
        elif is_small and (variable.is_time or variable.is_text or (is_coordinate and len(variable.dims) == 1)):
            variables[name] = _in_memory(
                source, name, factors, own or ("stride" if is_flags else "mean"), name in raster
            )
        else:
            spec = replace(variable.view.spec, kind="labels", is_revised=True) if is_flags else variable.view.spec
            own = "stride" if variable.is_text else own or usual_method(spec, "image" if kind == "image" else None)
            variables[name], absent = _reducible(variable, own, None if is_coordinate else nodata)
            if is_flags and own == "mean":
                variables[name] = without_flags(variables[name], name)
            makers[name] = functools.partial(downsampling, factors=factors, method=own, nodata=absent)
    steps = {dim: (0 if method == "stride" else (n - 1) / 2, n) for dim, n in window.items() if n > 1}
    result = replace(source, variables=variables, coordinates=source.coordinates.intersection(variables))
    return cells.with_grid_moved(source, result, steps), makers


def _ends(size: int, factor: int) -> cells.Ends:
    firsts = np.arange(0, size, factor)
    return firsts, np.minimum(firsts + factor, size) - 1


def _total(source: Dataset, measure: Variable, factors: Mapping[str, int]) -> tuple[Variable, Maker]:
    """Areas and volumes add up in space. Where they change with time, they are averaged over that."""
    variable = _reducible(measure, "mean", None)[0]
    if times := {dim: factor for dim, factor in factors.items() if source.is_time(dim)}:
        view = variable.view
        window, downsampler = window_of(times, view.spec), Downsampler.of("mean", np.nan, view, None, rounding=False)
        variable = replace(variable, view=View.of(Coarsened(view, window, downsampler)))
    attrs = {name: value for name, value in variable.attrs.items() if name not in VALID}
    space = {dim: 1 if dim in times else factor for dim, factor in factors.items()}
    return replace(variable, attrs=attrs), functools.partial(downsampling, factors=space, method=TOTAL, nodata=np.nan)


def _reducible(variable: Variable, method: str, nodata: Any) -> tuple[Variable, Any]:
    """The values to reduce, and the one among them to leave out besides those that their meaning names."""
    if method == "stride":
        return variable, None
    if nodata is not None:
        missing = [*variable.coding.missing, checked_nodata(nodata, variable.view.dtype)]
        variable = replace(variable, attrs={**variable.attrs, "missing_value": missing if missing[1:] else missing[0]})
    coding: Coding = variable.coding
    is_whole = coding.dtype.kind in "biu" and coding.signed == coding.dtype and not coding.is_packed
    if method != "mean" and is_whole and len(coding.missing) <= 1:  # Picking one of them keeps integers exact.
        if meaning := variable.meaning:
            meaning = replace(meaning, missing=tuple(set(meaning.missing) - set(coding.missing))).or_none()
        return replace(variable, view=replace(variable.view, meaning=meaning)), next(iter(coding.missing), None)
    variable = variable.unpacked()
    if variable.view.dtype.kind in "biu":
        if method != "mean":
            return variable, None
        variable = replace(variable, view=replace(variable.view, casts=(*variable.view.casts, np.dtype("f8"))))
    return with_nan(variable), np.nan


def _in_memory(source: Dataset, name: str, factors: Mapping[str, int], method: str, is_raster: bool) -> Variable:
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
        factor = next(iter(factors.values()))
        if is_raster and variable.size > 1 and variable.size % factor:  # The last cell is as large as the others.
            values, centres = variable.values.astype(float), np.array(coarse.values)
            centres[-1] = values[(coarse.size - 1) * factor] + np.diff(values).mean() * (factor - 1) / 2
            coarse = coarse.copy(data=centres)
        elif method == "mean" and (
            is_longitude(variable.attrs) or (name in _LONGITUDES and "units" not in variable.attrs)
        ):
            coarse = coarse.copy(data=_across_the_seam(variable.values, coarse.values, *factors.values()))
    coarse.attrs, coarse.encoding = variable.attrs, variable.encoding if source.variables[name].is_time else {}
    return held(name, coarse)


def _across_the_seam(longitudes: NDArray[Any], means: NDArray[Any], factor: int) -> NDArray[Any]:
    """The means, mended where a window holds both 179 and -179, or both 359 and 1."""
    if not (np.abs(np.diff(longitudes.astype(float))) > 180).any():
        return means
    from arrayflow.kernels.downsample import around_circle

    mended = around_circle(longitudes.astype(float), (factor,), (0,), np.nan, 360)
    return np.where(np.abs(mended - means) > 1e-3, mended, means).astype(means.dtype)
