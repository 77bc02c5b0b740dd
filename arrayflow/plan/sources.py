"""Opens the source of a builder that takes datasets as well as arrays."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from arrayflow import integrations
from arrayflow.api.plan import Plan, only_step, renewed
from arrayflow.array.view import View
from arrayflow.datasets.dataset import Dataset
from arrayflow.datasets.labelled import is_labelled
from arrayflow.datasets.many import is_file_list, listed, open_files, open_group
from arrayflow.errors import ConfigError, GroupError
from arrayflow.plan.lazy_variables import dataset_of
from arrayflow.plan.request import Labelled, Request
from arrayflow.runtime.bundle import Bundle
from arrayflow.stores import Location, open_store


def open_array_or_dataset(
    request: Request, source: Labelled, target: object, rename: bool = True, **keywords: Any
) -> View | Dataset:
    """Open a source as one array or as a dataset. `keywords` are the builder's own, and include `variables`."""
    concat_dim = request.options.get("concat_dim")
    request.own_keywords = {
        name: str(value) for name, value in keywords.items() if name not in ("variables", "encoding")
    }
    if is_labelled(source):
        found = dataset_of(request, source, keywords.get("encoding"))
    elif is_file_list(source):
        found = open_files(
            listed([open_store(each, options=request.options_for(each)) for each in source]),
            concat_dim,
            keywords["variables"],
        )
    elif isinstance(source, Plan) and isinstance(only_step(source), Bundle):
        found = cast(Bundle, only_step(renewed(source))).output
    else:
        try:
            view = request.source(source, rename)
        except GroupError as group:
            found = open_group(group, concat_dim, keywords["variables"])
            if not found.variables:
                raise
        else:
            for name in (name for name in ("variables", "encoding") if keywords.get(name) is not None):
                raise ConfigError(f"{name}= is for a dataset, but {view.volume.url} is one array; leave it out")
            return view
    if target is None and request.name != "pyramid":
        raise ConfigError(f"{request.name} needs a target for a dataset; give it one")
    if not is_labelled(source):
        repeat_on_each_use(request, source, target, keywords)
    if not found.variables:
        raise ConfigError(f"{found.url} has no variables; check the source")
    if request.options.get("series"):
        raise ConfigError(f"series= is for a TIFF file, but {found.url} is a dataset; leave it out")
    if concat_dim is not None and not found.is_many:
        raise ConfigError(f"concat_dim= is for many NetCDF files, but {found.url} is one dataset; leave it out")
    request.sources += [variable.view for variable in found.variables.values()]
    if found.is_many:
        request.descends_from(found.url)
    found = found.select(keywords["variables"]).checked()
    if keywords.get("encoding") and not is_labelled(source):
        decoded = integrations.load("xarray").lazy_dataset(found).chunk(chunked_array_type="arrayflow")
        return replace(dataset_of(request, decoded, keywords["encoding"]), url=found.url, format=found.format)
    return found


def repeat_on_each_use(request: Request, source: object, target: object, keywords: Mapping[str, Any]) -> None:
    """Have the plan built again for each use, whatever the working directory is by then."""

    def absolute(value: object) -> object:
        if is_file_list(value):
            return list(map(absolute, value))
        is_path = isinstance(value, str | os.PathLike) and "://" not in str(value)
        return open_store(cast(Location, value)).url if is_path else value

    options = {name: absolute(v) if name in ("mask", "scratch") else v for name, v in request.options.items()}
    request.again = functools.partial(request.builder, absolute(source), absolute(target), **keywords, **options)
