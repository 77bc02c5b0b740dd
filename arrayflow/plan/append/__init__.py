"""Adds to a dataset along one dimension."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Unpack

import numpy as np

from arrayflow.api.array import Array
from arrayflow.api.plan import Plan
from arrayflow.array.coding import recoded
from arrayflow.array.view import View
from arrayflow.datasets.dataset import MOST_HELD, Dataset, Variable, described
from arrayflow.datasets.links import checked_names
from arrayflow.datasets.many.volume import FilesVolume
from arrayflow.datasets.opening import open_dataset, variable_of
from arrayflow.errors import ConfigError
from arrayflow.formats.nodes import read_node
from arrayflow.identity.encoding import digest
from arrayflow.ops.append import Appending, Growing, as_committed
from arrayflow.plan.append.placing import check_alike, check_same_steps, extended, new_extents, position
from arrayflow.plan.arrays.copy import copy_operation
from arrayflow.plan.datasets.builder import DatasetPlanBuilder, bundle_plan, check_apart
from arrayflow.plan.request import Labelled, Options, Request
from arrayflow.plan.sources import open_array_or_dataset, repeat_on_each_use
from arrayflow.plan.value_types import CommandDefault
from arrayflow.stores import Location


def append(
    source: Labelled,
    target: Location,
    *,
    dim: Annotated[str, CommandDefault("time")],
    variables: str | Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Add a dataset to the end of a Zarr dataset, which is created if it is not there.

    Each value of the coordinate `dim` has one place, so appending it again adds nothing, and replaces the data there
    if that has changed. The new values take the target's encoding. Readers see them only once all are written.

    Args:
        source: The dataset to add: a Zarr group, one or many NetCDF files, an xarray Dataset, or a plan of a dataset.
        target: The path or URL of the Zarr dataset that grows.
        dim: The dimension to append along. The source must have a coordinate of that name.
        variables: The variables of the source to append. By default, all.
        options: `chunks`, `shards`, `format`, `compression` and `attrs` count only when the target is created.
            `region`, `mask`, `per`, `dtype` and `overwrite` are refused.

    Returns:
        A plan. Nothing is written until it runs.

    Raises:
        PlanError: The source is one array, lacks the coordinate `dim`, or does not fit the target.

    Example:
        >>> import xarray as xr
        >>> for day in (1, 2, 2):
        ...     today = xr.Dataset({"rain": ("day", [10.0 * day])}, coords={"day": [day]})
        ...     report = af.plan.append(today, "weather.zarr", dim="day").run()
        >>> af.open("weather.zarr/rain").read().tolist()
        [10.0, 20.0]
    """
    with Request(append, options, target, source) as request:
        for name in ("region", "mask", "per", "dtype", "overwrite"):
            if options.get(name) is not None and options.get(name) is not False:
                raise ConfigError(f"append takes no {name}=; leave it out, and prepare the source with xarray")
        new = open_array_or_dataset(request, source, target, variables=variables, dim=dim)
        if not isinstance(new, Dataset):
            raise ConfigError(f"append goes by a dataset's coordinate, but {new.volume.url} is one array; see resize()")
        repeat_on_each_use(request, source, target, {"variables": variables, "dim": dim})
        if not isinstance(dim, str) or dim not in new.variables or new.variables[dim].dims != (dim,):
            raise ConfigError(
                f"{new.url} has no coordinate along {dim!r}; give it one, and keep the axis of a single step"
            )
        builder = DatasetPlanBuilder(request, new, target)
        store, format = builder.group.store, builder.group.format
        node = read_node(store)
        if node and node.is_group and (old := open_dataset(store, whole=False)).variables:
            old, bundle = as_committed(old, store, dim).checked(), Appending(store, node.format, dim, None)
            if node.format not in ("zarr3", "zarr2"):
                raise ConfigError(f"{store.url} is {node.format}; append writes to Zarr")
            if variables is not None:  # What only comes along with them is left out if the target does not have it.
                kept = {*old.variables, *checked_names(variables, new.variables, new.url), *new.coordinates}
                new = replace(new, variables={name: each for name, each in new.variables.items() if name in kept})
            check_alike(old, new, dim)
        else:
            old, bundle = _created(builder, new, dim), Appending(store, format, dim, builder.group)
            for operation in builder.group.operations:
                bundle.add(operation, operation.member)
        bundle.source = new.url
        _add(request, builder, bundle, old, new, dim)
        check_apart(bundle)
        return bundle_plan(request, bundle)


def _created(builder: DatasetPlanBuilder, new: Dataset, dim: str) -> Dataset:
    """The target before its first step: with the variables that lack `dim` whole, and the others empty."""
    fixed = {name: variable for name, variable in new.variables.items() if dim not in variable.dims}
    found = dict(builder.write(replace(new, variables=fixed, coordinates=new.coordinates & set(fixed)), {}).variables)
    new = builder.described(new)
    for name in (name for name in new.variables if name not in fixed):
        member, variable = builder.member(new, name)
        full = member.target(builder.group.store.url, variable.view.spec)
        spec = replace(full.volume.spec, shape=tuple((variable.sizes | {dim: 0}).values()))
        empty = replace(member.new_target(full.store, "", spec, spec, None), is_member=True, overwrite=False)
        builder.group.arrays[name], found[name] = empty, variable_of(empty.view, empty.attributes, name)
    builder.group.check()
    return builder.output(found)


def _add(
    request: Request, builder: DatasetPlanBuilder, bundle: Appending, old: Dataset, new: Dataset, dim: str
) -> None:
    check_same_steps(old, new, dim, start := position(old, new, dim))
    bundle.extents = new_extents(old, new, dim, start)
    length, variables = max(old.sizes[dim], start + new.sizes[dim]), dict(old.variables)
    along = {name: variable for name, variable in old.variables.items() if dim in variable.dims}
    small = [n for n, v in along.items() if n == dim or (v.is_time and _size(v, dim, length) <= MOST_HELD)]
    bundle.expect({name: along[name] for name in small}, ledger := extended(old, new, small, dim, start), length)
    variables |= ledger
    # Two appends of other steps to one place are rivals, even if their sources go by the same name.
    # Many files count by their first step, so that one more file leaves the tasks on the others done.
    counts = new.variables[dim].read()[: 1 if isinstance(new.main.view.volume, FilesVolume) else None]
    steps = digest(counts.tolist(), new.variables[dim].attrs.get("units"))
    for name, stored in along.items():
        if name in small:
            continue
        whole = View.of(Growing.of(stored.view.volume, tuple((stored.sizes | {dim: length}).values())))
        place = Array(whole)[(*[slice(None)] * stored.dims.index(dim), slice(start, start + new.sizes[dim]))]
        own, block = copy.copy(request), builder.options.get("block")
        own.options = {
            "scratch": request.options.get("scratch"),
            "block": block and [block.get(each, 1) for each in stored.dims],
        }
        bundle.add(
            operation := copy_operation(own, _converted(new.variables[name], stored), place, coordinates=steps), name
        )
        variables[name] = replace(variable_of(replace(whole, producer=operation), {}, name), attrs=stored.attrs)
    bundle.output = described(old.url, variables, old.attrs, format=old.format)


def _size(variable: Variable, dim: str, length: int) -> int:
    return int(np.prod(list((variable.sizes | {dim: length}).values())))


def _converted(variable: Variable, stored: Variable) -> View:
    """The numbers that stand for its values in the stored variable."""
    url = stored.view.volume.url
    if stored.is_time and any(
        variable.all_attrs.get(key) != stored.all_attrs.get(key) for key in ("units", "calendar")
    ):
        raise ConfigError(f"the times for {url} are too many to convert; give them its units and calendar")
    if variable.coding != stored.coding:
        variable = variable.unpacked()
    view = variable.transposed(stored.dims).view
    return recoded(view, variable.coding, stored.coding, url)
