"""A function of each row of a table of samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from arrayflow.errors import ConfigError
from arrayflow.expr.calling import Call, checked_resources, listed_files
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Frame, Grid
from arrayflow.geometry.axes import whole_numbers
from arrayflow.identity.encoding import Named, checksum, digest
from arrayflow.plan.ingest.target import SamplesTarget, check_options
from arrayflow.plan.request import Options, Request
from arrayflow.plan.segment.merging import SCRATCH_FORMAT, scratch_name
from arrayflow.runtime.operation import Cost, Part, Stage, Task, TaskIO, UserFunctionOp
from arrayflow.runtime.plan import Plan
from arrayflow.samples import Table
from arrayflow.samples.schema import DATA, Field, flattened, parse_schema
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
        out = SamplesTarget.of(request, target, Spec.plain("samples", (rows,), np.dtype("u1"), (1,), Frame.plain(1)))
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
            targets=(out,),
            region=out.view.box,
            parameters=Named(table=table.url, columns=described, kwargs=call, depends_on=[file.url for file in stores]),
            tiling={"block": whole_numbers("block", [options.get("block") or usual], 1)},
            scratch_use="kept",
            files=stores,
            resources=checked_resources(resources),
            call=call,
            table=Table(table._history, commit, None, writable=False, strict=True),
            inherited=inherited,
        )
        return Plan((operation,))


@dataclass(eq=False, kw_only=True)
class MapRows(UserFunctionOp):
    table: Table
    inherited: dict[str, Field]  # of the columns that are read

    @property
    def urls(self) -> list[str]:
        return [self.table.url, *super().urls]

    def needs(self, region: Box) -> list[Part]:
        return []

    def stages(self, region: Box) -> list[Stage]:
        blocks, out = Grid.over(Box.of((len(self.table),)), self.tiling["block"]), self._target
        size = sum(self.table._draft.base._columns[name].size for name in self.inherited)

        def publish(io: TaskIO) -> None:
            out.publish((scratch_name("samples", 0, box) for box in blocks), f"map of {self.table.version}", io)

        last = Task(self.region, publish, writes=((self.main, self.region),), detail=(SCRATCH_FORMAT, blocks))
        return [
            Stage("rows", blocks.count, lambda n: self._task(blocks[n]), Cost(blocks.cell, None, size, size)),
            Stage("commit", 1, lambda _: last, Cost(self.region.shape, None, requests=blocks.count), is_light=True),
        ]

    @property
    def _target(self) -> SamplesTarget:
        assert isinstance(self.targets[0], SamplesTarget)
        return self.targets[0]

    def _task(self, box: Box) -> Task:
        name, draft, (start,), (stop,) = scratch_name("samples", 0, box), self.table._draft, box.start, box.stop

        def results(io: TaskIO) -> Iterator[tuple[str, Mapping[str, Any]]]:
            rows = self.table.stream(
                columns=list(self.inherited), order=np.arange(start, stop), buffer=self.budget // 2
            )
            for number, row in enumerate(rows, start):
                result = self.call.invoke([row], Box((number,), (number + 1,)), io.trace, may_be_none=True)
                for each in [] if result is None else result if isinstance(result, list | Iterator) else [result]:
                    yield f"the result of row {number}", flattened(each)

        def run(io: TaskIO) -> None:
            self._target.write(results(io), self._field, name, io)

        # Chunks never change, so where the rows lie stands for what they hold.
        places = [
            checksum(
                b"".join(
                    runs.tobytes()
                    for runs in draft.tracks[column][DATA].index.between(start, stop, draft.codec.objects)
                )
            )
            for column in self.inherited
        ]
        return Task(box, run, writes=((self.main, box),), saves=(name,), detail=(SCRATCH_FORMAT, places))

    def _field(self, name: str, value: Any) -> Field:
        if name not in self.inherited:
            return Field("text" if isinstance(value, str) else "generic")
        source = self.table._draft.fields[name]
        is_same = isinstance(value, np.ndarray) and value.ndim == source.ndim  # as for a crop of a volume
        dtype = source.dtype if source.base in ("class_label", "bbox") else None
        return replace(source, dtype=dtype, ndim=source.ndim if is_same else None)
