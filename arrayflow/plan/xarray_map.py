"""`map_blocks` for a function that gets and returns xarray objects."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from arrayflow.api.datasets import open_dataset
from arrayflow.api.plan import Plan
from arrayflow.array.view import View
from arrayflow.datasets.dataset import Dataset, Variable
from arrayflow.datasets.foreign import ForeignVolume, foreign_view
from arrayflow.datasets.labelled import UNNAMED, encoded, is_labelled, is_lazy, packing
from arrayflow.datasets.opening import variable_of
from arrayflow.datasets.times import as_counts, holds_times
from arrayflow.errors import ConfigError, require, suggest
from arrayflow.expr.calling import Call, checked_resources, listed_files
from arrayflow.geometry.axes import PerAxis, whole_numbers
from arrayflow.geometry.boundary import boundary_mode
from arrayflow.identity.encoding import Named
from arrayflow.ops.xarray_map.blocks import Blocks, as_result, joined
from arrayflow.ops.xarray_map.node import MapDataset
from arrayflow.ops.xarray_map.results import ResultVariable, WriteVariables
from arrayflow.plan.datasets.builder import DatasetPlanBuilder
from arrayflow.plan.datasets.members import by_dimension
from arrayflow.plan.lazy_variables import dataset_of, lazy_view
from arrayflow.plan.request import Options, Request
from arrayflow.stores import Location


def map_blocks(
    fn: Callable[..., Any],
    sources: Sequence[Any],
    target: Any,
    *,
    halo: PerAxis[int] = 0,
    boundary: PerAxis[str] = "reflect",
    cval: float = 0,
    template: Any = None,
    encoding: Mapping[str, Mapping[str, Any]] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    setup: Callable[[], Any] | None = None,
    depends_on: Location | Sequence[Location] | None = None,
    resources: Mapping[str, Any] | None = None,
    version: str | int | None = None,
    **options: Unpack[Options],
) -> Plan:
    files = listed_files(depends_on)
    with Request(map_blocks, options, target, *sources, *files) as request:
        for name in ("mask", "per", "dtype"):
            if options.get(name) is not None:
                raise ConfigError(f"{name}= is for af.plan.map_blocks; here the function does that, or encoding=")
        if not callable(fn):
            raise ConfigError("the first argument must be a function of a Dataset or DataArray")
        if not isinstance(target, str | os.PathLike):
            raise ConfigError("a function of datasets needs a path or URL as its target; give it after the sources")
        given = [_opened(request, each) for each in sources]
        source = joined(given)
        stored = dataset_of(request, source)
        halos, modes = (_each(name, value, stored) for name, value in (("halo", halo), ("boundary", boundary)))
        whole_numbers("halo", halos.values(), 0)
        modes = {dim: boundary_mode(mode) for dim, mode in modes.items()}
        blocks = Blocks.of(given, source, halos, modes, cval, functools.partial(_view, request))
        result = blocks.probe(fn, kwargs or {}, setup) if template is None else as_result(template, blocks.name)
        call = Call.of(fn, len(given), kwargs or {}, setup, version)
        dataset, outputs = _result(request, stored, source, result, encoding or {})

        builder = DatasetPlanBuilder(request, stored, target, tuple(result.dims))
        carried = {name: variable for name, variable in dataset.variables.items() if name not in outputs}
        found = dict(builder.write(replace(dataset, variables=carried, coordinates=frozenset(carried)), {}).variables)
        dataset, members, targets = builder.described(dataset), [], []
        for name in outputs:
            member, variable = builder.member(dataset, name, is_computed=True)
            members.append(member)
            targets.append(member.target(target, variable.view.spec))
            if len(targets) == 1:  # A block has to hold whole objects of the others too.
                cells = dict(zip(variable.dims, targets[0].view.objects.cell, strict=True))
                builder.options |= {"chunks": {**(builder.options.get("chunks") or {}), **cells}, "shards": None}
        dims = next(iter(outputs.values())).dims
        node = MapDataset(call, blocks, targets[0].view.spec, dims, _cut_dims(stored, outputs, dataset))
        operation = WriteVariables(
            **request.common(),
            sources=tuple(blocks.views.values()),
            targets=tuple(targets),
            region=members[0].region(targets[0], dims),
            files=request.files(files),
            resources=checked_resources(resources),
            node=node,
            mapping=node,
            stage_name="map",
            variables=outputs,
        )
        operation.parameters = Named(
            kwargs=call, blocks=blocks.parameters, outputs=outputs, depends_on=[file.url for file in operation.files]
        )
        operation.tile(members[0].block(targets[0].view, dims))
        builder.group.add(operation, ", ".join(list(outputs)[:3]))
        for name, out in zip(outputs, targets, strict=True):
            found[name] = variable_of(replace(out.view, producer=operation), out.attributes, name)
        return builder.plan(builder.output(found))


def _opened(request: Request, source: Any) -> Any:
    if is_labelled(source):
        return source
    options = {"concat_dim": request.options.get("concat_dim"), "storage_options": request.options_for(source)}
    found = open_dataset(source, **options)
    return found[UNNAMED] if list(found.data_vars) == [UNNAMED] else found


def _view(request: Request, name: str, variable: Any) -> View:
    return lazy_view(request, name, variable) if is_lazy(variable) else foreign_view(name, variable)


def _each(keyword: str, value: Any, source: Dataset) -> dict[str, Any]:
    return {dim: each for dim, each in by_dimension(keyword, value, source).items() if each is not None}


def _result(
    request: Request, stored: Dataset, source: Any, result: Any, encoding: Mapping[str, Mapping[str, Any]]
) -> tuple[Dataset, dict[str, ResultVariable]]:
    """The dataset to write, and those of its variables that the function makes, with the largest first."""
    xr = require("xarray", "xarray", "Mapping a function over a dataset")
    for name in encoding:
        if name not in result.variables:
            raise ConfigError(f"encoding= names {name!r}, which the result lacks; {suggest(name, result.variables)}")
    shapes = {**result.sizes, **source.sizes}
    listed = dataset_of(request, result.isel({dim: slice(1) for dim in result.dims if dim in source.dims}))
    main = stored.main
    chunks = dict(zip(main.dims, main.view.chunks.cell, strict=True)) if main.view.volume.spec.keeps_chunks else {}
    variables, outputs = {}, {}
    for name, variable in result.variables.items():
        if name in source.coords or name in result.dims:
            variables[name] = (stored if name in source.coords else listed).variables[name]
            continue
        own, first = {**variable.encoding, **encoding.get(name, {})}, variable[(slice(1),) * variable.ndim].values
        if holds_times(first):  # The first values do not tell how fine the units of the others have to be.
            own = {"units": as_counts(first.dtype if first.dtype.kind in "mM" else np.dtype("M8[us]"))["units"]}
        if first.dtype.kind in "biufc":
            coding, attrs = packing(name, first.dtype, own)
            dtype, own = coding.dtype, {**attrs, "dtype": coding.dtype}
        else:
            numbers, attrs = encoded(name, first, own)
            dtype, own = numbers.dtype, {key: own[key] for key in own if key == "units"}
        blank = xr.Variable(variable.dims, np.broadcast_to(np.False_, [shapes[dim] for dim in variable.dims]))
        blank.encoding["preferred_chunks"] = chunks and {dim: chunks.get(dim, shapes[dim]) for dim in variable.dims}
        links = {key: value for key, value in listed.variables[name].attrs.items() if key == "coordinates"}
        variables[name] = Variable(View.of(ForeignVolume(name, blank, dtype)), {**links, **variable.attrs, **attrs})
        outputs[name] = ResultVariable(variables[name].dims, own)
    if not outputs:
        raise ConfigError("the function's result has no data variable; return the new values")
    largest = sorted(outputs, key=lambda name: (-len(outputs[name].dims), -variables[name].view.box.size))
    return replace(listed, variables=variables), {name: outputs[name] for name in largest}


def _cut_dims(source: Dataset, outputs: Mapping[str, ResultVariable], result: Dataset) -> tuple[str, ...]:
    """Those that blocks may divide. A variable may have been reduced over any that it lacks, unless it never had it."""
    cut = [dim for dim in next(iter(outputs.values())).dims if dim in source.sizes]
    for name in set(outputs) - result.coordinates:
        had = source.variables[name].dims if name in source.variables else tuple(cut)
        cut = [dim for dim in cut if dim in outputs[name].dims or dim not in had]
    return tuple(cut)
