"""New ids for labels, from a mapping."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Literal, Unpack

from arrayflow.api.array import Array
from arrayflow.api.plan import Plan, only_step
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, suggest
from arrayflow.expr.calling import Call
from arrayflow.geometry.axes import whole_numbers
from arrayflow.ops.lookup import LaterLookup, Lookup, LookupVolume
from arrayflow.ops.relabel import Relabel, Relabelling
from arrayflow.ops.tables.measure import Measure
from arrayflow.plan.following import following
from arrayflow.plan.map_blocks import mapping_plan
from arrayflow.plan.measure import labelled_inputs, measure, measuring_plan
from arrayflow.plan.overlay import overlaid
from arrayflow.plan.request import Destination, Options, Request, Source
from arrayflow.plan.tables import check_table_options, parquet_target, table_beside
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.table import ParquetTarget
from arrayflow.stores import Location, open_store

_CHOICES = ("keep", "zero", "error")
_FOR_THE_TABLE = ("memory", "scratch", "overwrite", "durable")


@following
@overlaid
def relabel(
    source: Source,
    target: Destination | None = None,
    *,
    mapping: Any = None,
    columns: Sequence[str] | None = None,
    missing: Literal["keep", "zero", "error"] = "keep",
    min_size: int | None = None,
    table: Location | None = None,
    version: str | int | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Replace each label by what `mapping` has for it, or drop small objects. All other labels keep their ids.

    After a change of the mapping, a rerun reads only the blocks that hold a changed id. The target may be the source,
    and then changes exactly once.

    Args:
        source: The integer labels: a path, URL, Array, Lazy, plan or NumPy array.
        target: Where to store the result. Leave it out to fuse this step into the next.
        mapping: A dict, a pair of arrays (old, new), an array whose index is the old id, a DataFrame or pyarrow Table,
            the path of a Parquet table, or a plan that writes one, as `agglomerate` does. A path does not travel with
            the plan: each worker process reads it once.
        columns: The names of a table's old and new ids, unless they are "old" and "new", or its only two in that order.
        missing: What becomes of a label that the mapping lacks. 0 stays 0 unless it is mapped.
        min_size: An object with fewer elements than this, in the whole array and after the mapping, becomes 0.
        table: With `min_size`, where to keep the Parquet table of the objects' sizes, as `measure` writes it. By
            default, the target's path with ".parquet" added.
        version: Stands in for the mapping and `missing`, so that a mended plan can finish one that stopped in place.

    Returns:
        A plan. Nothing is written until it runs.

    Example:
        >>> plan = af.plan.relabel(np.array([0, 1, 2, 3]), "merged.zarr", mapping={2: 1, 3: 9})
        >>> report = plan.run()
        >>> plan.output.read().tolist()
        [0, 1, 1, 9]
    """
    path = mapping if isinstance(mapping, str | os.PathLike) else None
    with Request(relabel, options, target, source, path, table) as request:
        view = request.source(source)
        if view.dtype.kind not in "iu":
            raise ConfigError(f"relabel needs integer labels, but these are {view.dtype}; convert them with astype()")
        if missing not in _CHOICES:
            raise ConfigError(f"missing={missing!r} is not known; {suggest(missing, _CHOICES)}")
        if min_size is not None:
            if options.get("per") is not None:
                raise ConfigError("min_size= counts an id's elements in the whole array, so it takes no per=")
            if mapping is not None:
                first = _of_mapping(request, view, mapping, columns, missing, version)
                fused = Request(relabel, {"memory": request.budget}, None)
                view = request.view(relabelling_plan(fused, view, None, first))
            return relabelling_plan(request, view, target, _of_sizes(request, view, target, min_size, table))
        if mapping is None or table is not None:
            raise ConfigError("relabel needs mapping= or min_size=" if table is None else "table= is for min_size=")
        return relabelling_plan(request, view, target, _of_mapping(request, view, mapping, columns, missing, version))


def _of_mapping(
    request: Request, view: View, mapping: Any, columns: Sequence[str] | None, missing: str, version: str | int | None
) -> Relabelling:
    if not isinstance(mapping, Plan):
        is_path = isinstance(mapping, str | os.PathLike)
        given = open_store(mapping, options=request.options_for(mapping)) if is_path else mapping
        return Relabelling(Lookup(given, columns, view.dtype, missing), version)
    if version is not None:
        raise ConfigError("version= stands for a mapping that you give, not for another step's; leave it out")
    step = only_step(mapping)
    producer = step.relabelling.producer if isinstance(step, Relabel) and step.name == "agglomerate" else step
    if not isinstance(producer, Operation) or not isinstance(producer.table, ParquetTarget):
        raise ConfigError(f"mapping= takes a plan that writes a Parquet table, which {step.name} does not")
    return Relabelling(LaterLookup(producer.table.store, columns, view.dtype, missing), version, producer)


def _of_sizes(
    request: Request, view: View, target: Destination | None, min_size: int, table: Location | None
) -> Relabelling:
    table = table_beside(target, table, "min_size= keeps a table of the objects' sizes")
    shared = {name: request.options.get(name) for name in _FOR_THE_TABLE if name in request.options}
    own = Request(measure, {**shared, "storage_options": request.options_for(table)}, table)
    check_table_options(own, table)
    (labels,) = labelled_inputs(own, Array(view), None, "intensity")
    out = parquet_target(own, table, labels, request.name)
    for lookup in (each.volume.lookup for each in view.bases if isinstance(each.volume, LookupVolume)):
        if lookup.store and out.store.holds(lookup.store):
            raise ConfigError(f"the table of sizes would replace the mapping {lookup.store.url}; give another table=")
    producer = only_step(measuring_plan(own, Measure, (labels,), labels.frame, out))
    assert isinstance(producer, Operation)
    assert producer.table is not None
    (least,) = whole_numbers("min_size", [min_size], 0)
    return Relabelling(LaterLookup(producer.table.store, None, view.dtype, "zero", least), None, producer)


def relabelling_plan(request: Request, view: View, target: Destination | None, function: Relabelling) -> Plan:
    dtype, call = function.table.lookup.dtype, Call(function, takes_box=False)
    inherits = {"dtype": dtype, "fill_value": dtype.type(view.fill_value), "kind": "labels"}
    plan = mapping_plan(request, Relabel, call, (view,), target, inherits=inherits, working=24)
    operation = only_step(plan)
    assert isinstance(operation, Relabel)
    if operation.in_place and request.options.get("mask") is not None:
        raise ConfigError("in place, mask= would erase every label outside it; use region=, or another target")
    operation.check()
    return plan
