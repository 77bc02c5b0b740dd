"""A function of each row of a table of samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from arrayflow.api.plan import Plan
from arrayflow.errors import ConfigError
from arrayflow.expr.calling import Call, checked_resources, listed_files
from arrayflow.geometry import Box
from arrayflow.geometry.axes import whole_numbers
from arrayflow.identity.encoding import Named, digest
from arrayflow.ops.tables.map_rows import MapRows
from arrayflow.plan.request import Options, Request
from arrayflow.plan.samples_target import check_options, samples_target
from arrayflow.samples import Table
from arrayflow.samples.schema import parse_schema
from arrayflow.stores import Location

_TASK_BYTES, _MOST_ROWS = 2**26, 2**16


def map_rows(
    table: Table,
    fn: Callable[..., Any],
    target: Location | Table,
    *,
    columns: Sequence[str] | None = None,
    schema: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    setup: Callable[[], Any] | None = None,
    depends_on: Location | Sequence[Location] | None = None,
    resources: Mapping[str, Any] | None = None,
    version: str | int | None = None,
    **options: Unpack[Options],
) -> Plan:
    files = listed_files(depends_on)
    with Request(map_rows, options, target.url if isinstance(target, Table) else target, *files) as request:
        request.name = "map"
        check_options(request, ())
        if table._draft.is_changed:
            raise ConfigError(f"{table.url} has changes that workers would not see; commit them first")
        names, commit, rows = table._named(columns), table._draft.base, max(len(table), 1)
        out = samples_target(request, target, Box.of((rows,)))
        if out.store.holds(table._history.objects.store) or table._history.objects.store.holds(out.store):
            raise ConfigError(f"the target {out.store.url} overlaps the source; write to a different target")
        out.check()
        fitting = _TASK_BYTES * rows // (1 + sum(commit._columns[name].size for name in names))
        usual = (
            1 << max(min(fitting, _MOST_ROWS), 1).bit_length() - 1
        )  # A power of two changes rarely as a table grows.
        call, stores, given = (
            Call.of(fn, 1, kwargs or {}, setup, version),
            request.files(files),
            parse_schema(schema or {}),
        )
        out = replace(
            out, schema={**out.schema, **{name: replace(each, id=digest(name)[:16]) for name, each in given.items()}}
        )
        inherited = {name: replace(commit._columns[name].field, dtype=None, ndim=None) for name in names}
        described = [[(name, replace(each, id="")) for name, each in own.items()] for own in (inherited, out.schema)]
        operation = MapRows(
            **request.common(),
            sources=(),
            table=out,
            region=out.box,
            parameters=Named(table=table.url, columns=described, kwargs=call, depends_on=[file.url for file in stores]),
            tiling={"block": whole_numbers("block", [options.get("block") or usual], 1)},
            scratch_use="kept",
            files=stores,
            resources=checked_resources(resources),
            call=call,
            source=Table(table._history, commit, None, writable=False, strict=True),
            inherited=inherited,
        )
        return Plan((operation,))
