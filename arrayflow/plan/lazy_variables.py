"""The variables of an xarray object whose data are Lazies, as sources of a plan."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.api.lazy import node_of
from arrayflow.array.coding import Coding, plain, recoded
from arrayflow.array.view import View
from arrayflow.datasets.dataset import Dataset
from arrayflow.datasets.labelled import as_xarray_dataset, from_xarray, is_lazy
from arrayflow.errors import ConfigError, suggest
from arrayflow.expr.elementwise import Elementwise, Kernel
from arrayflow.expr.node import Values
from arrayflow.formats.conventions import PACKING
from arrayflow.geometry import Frame
from arrayflow.plan.request import Request

ENCODING = ("dtype", *PACKING, "units", "calendar", "chunks", "shards")
"""The keys of xarray's `encoding` that a plan takes."""


def dataset_of(request: Request, source: Any, encoding: Mapping[str, Mapping[str, Any]] | None = None) -> Dataset:
    """An xarray Dataset or DataArray, with `encoding` laid over that of its variables."""
    source = as_xarray_dataset(source).copy()
    bins = {name: index for name, index in source.indexes.items() if type(index).__name__ == "IntervalIndex"}
    source = source.assign_coords({name: (source[name].dims, list(map(str, index))) for name, index in bins.items()})
    for variable in filter(_has_outgrown_its_dtype, source.variables.values()):
        variable.encoding = {key: value for key, value in variable.encoding.items() if key not in ("dtype", *PACKING)}
    for name, own in checked_encoding(encoding, source.variables).items():
        variable = source.variables[name]
        # As in xarray, a variable's packing is replaced as a whole.
        replaced = ("dtype", *PACKING) if set(own) & {"dtype", *PACKING} else ()
        variable.encoding = {key: value for key, value in variable.encoding.items() if key not in replaced} | {**own}
    lazies = [each for name, each in source.data_vars.items() if is_lazy(each.variable)]
    request.barriers.share_reads([node_of(each.data) for each in lazies])
    return from_xarray(source, functools.partial(lazy_view, request))


def _has_outgrown_its_dtype(variable: Any) -> bool:
    """xarray keeps the encoding through steps such as `coarsen`, though means of integers are no integers."""
    encoding = variable.encoding
    is_whole = np.dtype(encoding.get("dtype", float)).kind in "biu" and "scale_factor" not in encoding
    return is_whole and variable.dtype.kind == "f" and is_lazy(variable) and node_of(variable.data).is_costly


def checked_encoding(encoding: Any, variables: Mapping[str, Any]) -> Mapping[str, Mapping[str, Any]]:
    if not isinstance(encoding or {}, Mapping) or not all(isinstance(v, Mapping) for v in (encoding or {}).values()):
        raise ConfigError(
            "encoding= has a dict for each variable, as in {'t': {'dtype': 'int16', 'scale_factor': 0.1}}"
        )
    for name, own in (encoding or {}).items():
        if name not in variables:
            raise ConfigError(f"encoding= names {name!r}, which the result lacks; {suggest(name, variables)}")
        for key in (key for key in own if key not in ENCODING):
            advice = "use the plan's compression=" if "compress" in key or key == "zlib" else suggest(key, ENCODING)
            raise ConfigError(f"encoding= has no key {key!r}; {advice}")
    return encoding or {}


def lazy_view(request: Request, name: str, variable: Any, coding: Coding | None = None) -> View:
    """The variable's numbers in that coding. A copy packs them in the expression, so that variables share reads."""
    node = node_of(variable.data)
    coding = coding or plain(node.dtype)
    if request.name == "copy" and coding != plain(node.dtype):
        node = Elementwise(Kernel("encode", _encoded, (("coding", coding), ("name", name)), takes_out=False), [node])
    frame = replace(Frame.plain(node.ndim), dims=tuple(variable.dims))
    spec = replace(node.spec, frame=frame, origin=(0,) * node.ndim, kind="image", keeps_chunks=not node.is_held)
    view = request.barriers.view(node, {}, spec)
    return view if request.name == "copy" else recoded(view, plain(view.dtype), coding, name)


def _encoded(values: Values, coding: Coding, name: str) -> Values:
    return coding.encode(values, name)
