"""New ids for labels, from a mapping."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Literal, Unpack

from arrayflow.api.plan import Plan, only_step
from arrayflow.errors import ConfigError, suggest
from arrayflow.expr.calling import Call
from arrayflow.ops.relabel import Lookup, Relabel, Relabelling
from arrayflow.plan.following import following
from arrayflow.plan.map_blocks import mapping_plan
from arrayflow.plan.overlay import overlaid
from arrayflow.plan.request import Destination, Options, Request, Source
from arrayflow.stores import open_store

_CHOICES = ("keep", "zero", "error")


@following
@overlaid
def relabel(
    source: Source,
    target: Destination | None = None,
    *,
    mapping: Any,
    columns: Sequence[str] | None = None,
    missing: Literal["keep", "zero", "error"] = "keep",
    version: str | int | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Replace each label by what `mapping` has for it. The target may be the source, and then changes exactly once.

    Args:
        source: The integer labels: a path, URL, Array, Lazy, plan or NumPy array.
        target: Where to store the result. Leave it out to fuse this step into the next.
        mapping: A dict, a pair of arrays (old, new), an array whose index is the old id, a DataFrame or pyarrow Table,
            or the path of a Parquet table. A path does not travel with the plan: each worker process reads it once.
        columns: The names of a table's old and new ids, unless they are "old" and "new", or its only two in that order.
        missing: What becomes of a label that the mapping lacks. 0 stays 0 unless it is mapped.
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
    with Request(relabel, options, target, source, path) as request:
        view = request.source(source)
        if view.dtype.kind not in "iu":
            raise ConfigError(f"relabel needs integer labels, but these are {view.dtype}; convert them with astype()")
        if missing not in _CHOICES:
            raise ConfigError(f"missing={missing!r} is not known; {suggest(missing, _CHOICES)}")
        given = mapping if path is None else open_store(path, options=request.options_for(path))
        lookup = Lookup(given, columns, view.dtype, missing)
        dtype = lookup.dtype
        call = Call(Relabelling(lookup, version), takes_box=False)
        inherits = {"dtype": dtype, "fill_value": dtype.type(view.fill_value), "kind": "labels"}
        plan = mapping_plan(request, Relabel, call, (view,), target, inherits=inherits, working=24)
        operation = only_step(plan)
        assert isinstance(operation, Relabel)
        if operation.in_place and options.get("mask") is not None:
            raise ConfigError("in place, mask= would erase every label outside it; use region=, or another target")
        operation.check()
        return plan
