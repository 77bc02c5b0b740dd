"""Builds the plan that writes a dataset, one operation for each variable."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.api.plan import Plan
from arrayflow.array.attributes import checked_attributes
from arrayflow.array.creating import missing_groups, with_place_format
from arrayflow.array.view import View
from arrayflow.datasets import links
from arrayflow.datasets.dataset import Dataset, Variable, described
from arrayflow.datasets.opening import variable_of
from arrayflow.errors import ConfigError, warn
from arrayflow.expr.volume import Computed
from arrayflow.formats.conventions import FILL, FLAGS, are_categories
from arrayflow.formats.documents import dump_document
from arrayflow.formats.spec import ZARR_FORMATS
from arrayflow.geometry.axes import per_axis
from arrayflow.ops.group import Group
from arrayflow.plan.arrays.copy import copy_operation
from arrayflow.plan.checks import warn_of_tiny_chunks, warn_unless_ome
from arrayflow.plan.datasets.members import Member, dataset_options, is_label
from arrayflow.plan.request import Destination, Request
from arrayflow.runtime.bundle import Bundle
from arrayflow.runtime.operation import Operation, producer_of
from arrayflow.stores.concurrency import each_result

Maker = Callable[[Request, View, Destination], Operation]


class DatasetPlanBuilder:
    def __init__(self, request: Request, source: Dataset, target: object, new_dims: tuple[str, ...] = ()) -> None:
        if not isinstance(target, str | os.PathLike):
            raise ConfigError(f"a dataset's target is the path or URL of a Zarr group, not {type(target).__name__}")
        self.request, self.options = request, dataset_options(request, source, new_dims)
        store, usual = request.store(target), source.format if source.format in ZARR_FORMATS else "zarr3"
        format = with_place_format(store, request.options, usual).get("format") or usual
        if format not in ZARR_FORMATS:
            raise ConfigError(
                f"a dataset is written as zarr3 or zarr2, not {format}; for that, give one variable's path"
            )
        missing_groups(store, format)
        self.group = Group(request.name, store, format, bool(request.options.get("overwrite")))
        self.group.source = source.url
        if source.groups:
            left = ", ".join(source.groups[:5])
            warn(
                f"the groups inside {source.url} are left out ({left}); give each a plan, with its name after the path"
            )
        warn_unless_ome(store, "the source is a dataset")
        self.encoding: Mapping[str, Mapping[str, Any]] = {}  # of which only chunks and shards are still to be applied
        self._grid = self.group.grid = links.grid_variables(source.variables)
        self._attrs = {name: variable.attrs for name, variable in source.variables.items()}

    def write(self, dataset: Dataset, makers: Mapping[str, Maker], path: str = "", wave: int = 0) -> Dataset:
        """Add the group at `path`. Each variable goes through its maker, or else is copied. Gives what it will hold."""
        dataset = self.described(dataset, path)

        def build(name: str) -> tuple[Operation, Variable]:
            member, variable = self.member(dataset, name, path, name in makers)
            try:
                operation = makers.get(name, copy_operation)(member, variable.view, self.group.store.url)
            except ConfigError as error:
                raise type(error)(f"{name}: {error}") from error.__cause__
            is_same = name not in makers and (
                name in self._grid or not any(member.options.get(key) for key in ("region", "mask", "dtype"))
            )
            found = variable_of(operation.output, operation.targets[0].attributes, name)
            return operation, replace(found, twin=(variable.twin or variable.view) if is_same else None)

        names, variables = list(dataset.variables), {}
        for name, (operation, variable) in zip(
            names, each_result(build, names, self.group.store.read_concurrency), strict=True
        ):
            self.group.add(operation, f"{path}/{name}".lstrip("/"), wave)
            variables[name] = variable
        return self.output(variables, path)

    def described(self, dataset: Dataset, path: str = "") -> Dataset:
        """Note the group's attributes. The dataset comes back with no mention of coordinates that it lacks."""
        variables = {
            name: replace(
                variable, attrs=_listing(variable.attrs, links.named_by(variable.attrs, "coordinates"), dataset)
            )
            for name, variable in dataset.variables.items()
        }
        named = links.named_in(variables, "coordinates")
        rest = [name for name in sorted(dataset.coordinates - named) if variables[name].dims != (name,)]
        attrs = _listing(dataset.attrs, rest, dataset) | checked_attributes(self.request.options.get("attrs") or {})
        self.group.attributes[path] = json.loads(dump_document(attrs))
        return replace(dataset, variables=variables)

    def member(self, dataset: Dataset, name: str, path: str = "", is_computed: bool = False) -> tuple[Member, Variable]:
        variable = dataset.variables[name]
        if "/" in name:
            raise ConfigError(f"Zarr cannot store a variable named {name!r}; rename it, or leave it out")
        options, is_data = dict(self.options), is_computed or not is_label(name, variable, dataset)
        if name in dataset.coordinates or variable.is_time or variable.is_text or not variable.dims:
            options |= {"dtype": None, "mask": None, "kind": None}
        elif options.get("dtype") is not None and is_data:
            variable = with_nan(variable.unpacked())
        for key in ("chunks", "shards"):
            if (own := self.encoding.get(name, {}).get(key)) is not None:
                sizes = per_axis(f"the {key} of {name}", own, variable.dims, [None] * len(variable.dims))
                options[key], is_data = dict(zip(variable.dims, sizes, strict=True)), True
        member = Member(self.request, options, self.group, f"{path}/{name}".lstrip("/"), variable, is_data)
        member.had_flags = are_categories(self._attrs.get(name, {}))
        member.is_grid = name in self._grid
        return member, variable

    def output(self, variables: Mapping[str, Variable], path: str = "") -> Dataset:
        return described(
            self.group.store.locate(path), variables, self.group.attributes[path], format=self.group.format
        )

    def plan(self, output: Dataset) -> Plan:
        self.group.output = output
        check_apart(self.group)
        self.group.check()
        return bundle_plan(self.request, self.group)


def copy_dataset(request: Request, source: Dataset, target: object, encoding: Mapping[str, Mapping[str, Any]]) -> Plan:
    builder = DatasetPlanBuilder(request, source, target)
    builder.encoding = encoding
    output, group = builder.write(source, {}), uuid.uuid4().hex
    for operation in builder.group.operations:
        operation.group = group if isinstance(operation.sources[0].volume, Computed) else ""
    return builder.plan(output)


def with_nan(variable: Variable) -> Variable:
    """For values that are computed, among which NaN is the missing one. A target of integers drops it again."""
    return replace(variable, attrs={**variable.attrs, FILL: np.nan})


def without_flags(variable: Variable, name: str) -> Variable:
    """For categories whose result is none of them."""
    warn(f"{name} holds categories, and its result will not, so its flag attributes are left out; see method=")
    return replace(variable, attrs={key: value for key, value in variable.attrs.items() if key not in FLAGS})


def check_apart(bundle: Bundle) -> None:
    for view in (view for operation in bundle.operations for view in operation.bases):
        if view.volume.lies_in(bundle.store) and producer_of(view) not in bundle.operations:
            raise ConfigError(
                f"the target {bundle.store.url} holds the source {view.volume.url}; write to another place"
            )


def bundle_plan(request: Request, bundle: Bundle) -> Plan:
    if not bundle.operations:
        raise ConfigError(f"there is no variable to write to {bundle.store.url}; check the source and variables=")
    for operation in bundle.operations:
        warn_of_tiny_chunks(operation)
    return Plan(tuple(bundle.operations), request.again)


def _listing(attrs: Mapping[str, Any], names: Iterable[str], dataset: Dataset) -> dict[str, Any]:
    kept = " ".join(name for name in names if name in dataset.variables)
    return {key: value for key, value in attrs.items() if key != "coordinates"} | (
        {"coordinates": kept} if kept else {}
    )
