"""What xarray asks of Lazies besides NumPy's functions: computing them, storing them, and applying functions."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import zarr

from arrayflow.api import reading
from arrayflow.api.lazy import Lazy, node_of
from arrayflow.api.operands import as_node
from arrayflow.errors import ConfigError, as_plan_errors, require
from arrayflow.expr.gufuncs import applied
from arrayflow.expr.node import Values
from arrayflow.geometry import Box
from arrayflow.geometry.sizes import parse_bytes
from arrayflow.ops.delivering import Delivery


def computed(data: Sequence[Any], memory: int | str = reading.BUDGET, **others: Any) -> tuple[Any, ...]:
    """The same items, with the values of each Lazy in its place. They share their reads."""
    if others:
        raise ConfigError(
            f"compute() of a Lazy takes only memory=, not {min(others)}=; for an engine, use af.plan.copy"
        )
    nodes = [node_of(each) for each in data if isinstance(each, Lazy)]
    values = iter(reading.read_all(nodes, parse_bytes("memory", memory)))
    return tuple(next(values) if isinstance(each, Lazy) else each for each in data)


def store(
    sources: Sequence[Lazy],
    targets: Sequence[Any],
    regions: Sequence[Any] | None = None,
    compute: bool = True,
    memory: int | str = reading.BUDGET,
    **_: Any,
) -> Any:
    """Write each Lazy to an array of one of xarray's backends, as `to_zarr` and `to_netcdf` ask."""
    if not compute:
        delayed = require("dask", "dask", "compute=False").delayed
        return delayed(functools.partial(store, sources, targets, regions, memory=memory))()
    lock, places = threading.Lock(), regions or [None] * len(sources)
    with as_plan_errors():
        deliveries = [_delivery(*each, lock) for each in zip(sources, targets, places, strict=True)]
        return reading.deliver(deliveries, parse_bytes("memory", memory))


def _delivery(source: Lazy, target: Any, region: Any, lock: threading.Lock) -> Delivery:
    """Each chunk or shard of a Zarr array has one writer, whatever the Lazy's chunks are. Other targets get a lock."""
    is_zarr = isinstance(target, zarr.Array)
    start = tuple(range(n)[item].start for item, n in zip(region, target.shape, strict=True)) if region else None

    def put(box: Box, values: Values) -> None:
        box = box.shift(start) if start else box
        with nullcontext() if is_zarr else lock:
            target[tuple(map(slice, box.start, box.stop))] = values

    return Delivery(node_of(source), put, *((target.shards or target.chunks, start) if is_zarr else ()))


def apply_gufunc(
    function: Callable[..., Any],
    signature: str,
    arguments: Sequence[Any],
    output_dtypes: Any = None,
    output_sizes: Mapping[str, int] | None = None,
    vectorize: bool | None = None,
    meta: Any = None,
    allow_rechunk: bool = True,
    **keywords: Any,
) -> Any:
    if output_dtypes is None and meta is not None:
        output_dtypes = [each.dtype for each in (meta if isinstance(meta, tuple) else [meta])]
    dtypes = output_dtypes if isinstance(output_dtypes, list | tuple | None) else [output_dtypes]
    function = functools.partial(function, **keywords) if keywords else function
    inputs, _, outputs = signature.partition("->")
    cores, arguments = (
        re.findall(r"\(.*?\)", inputs),
        [each if hasattr(each, "dtype") else np.asarray(each) for each in arguments],
    )
    # Objects, such as cftime's dates, cannot be Lazies. If every block gets all of them, they go with the function.
    whole = {
        n: each
        for n, each in enumerate(arguments)
        if each.dtype.hasobject and each.ndim == len(re.findall(r"\w+", cores[n]))
    }
    if whole:
        function = functools.partial(_with_arguments, function=function, fixed=whole)
        signature = f"{','.join(core for n, core in enumerate(cores) if n not in whole)}->{outputs}"
    with as_plan_errors():
        nodes = [as_node(each) for n, each in enumerate(arguments) if n not in whole]
        found = tuple(map(Lazy, applied(function, signature, nodes, dtypes, output_sizes or {}, bool(vectorize))))
    return found if found[1:] else found[0]


def _with_arguments(*blocks: Any, function: Callable[..., Any], fixed: Mapping[int, Any]) -> Any:
    others = iter(blocks)
    return function(*(fixed[n] if n in fixed else next(others) for n in range(len(blocks) + len(fixed))))


def reduced(values: Lazy, function: Callable[..., Any], axis: int, dtype: Any) -> Any:
    last = np.moveaxis(values, axis, -1)  # type: ignore[type-var]
    return apply_gufunc(function, "(n)->()", [last], dtype, axis=(-1,), keepdims=False)
