"""The operation that calls a function on each row of a table of samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from arrayflow.geometry import Box, Grid
from arrayflow.identity.encoding import checksum
from arrayflow.ops.labelling.merging import SCRATCH_FORMAT, scratch_name
from arrayflow.ops.tables.samples import SamplesTarget
from arrayflow.runtime.operation import Part, UserFunctionOp
from arrayflow.runtime.stage import Cost, Stage, Task, TaskIO
from arrayflow.samples import Table
from arrayflow.samples.schema import DATA, Field, flattened


@dataclass(eq=False, kw_only=True)
class MapRows(UserFunctionOp):
    table: SamplesTarget
    source: Table
    inherited: dict[str, Field]  # of the columns that are read

    @property
    def urls(self) -> list[str]:
        return [self.source.url, *super().urls]

    def needs(self, region: Box) -> list[Part]:
        return []

    def stages(self, region: Box) -> list[Stage]:
        blocks, out = Grid.over(Box.of((len(self.source),)), self.tiling["block"]), self.table
        size = sum(self.source._draft.base._columns[name].size for name in self.inherited)

        def publish(io: TaskIO) -> None:
            out.publish((scratch_name("samples", 0, box) for box in blocks), f"map of {self.source.version}", io)

        last = Task(self.region, publish, tabulates=self.region, detail=(SCRATCH_FORMAT, blocks))
        return [
            Stage("rows", blocks.count, lambda n: self._task(blocks[n]), Cost(blocks.cell, None, size, size)),
            Stage("commit", 1, lambda _: last, Cost(self.region.shape, None, requests=blocks.count), is_light=True),
        ]

    def _task(self, box: Box) -> Task:
        name, draft, (start,), (stop,) = scratch_name("samples", 0, box), self.source._draft, box.start, box.stop

        def results(io: TaskIO) -> Iterator[tuple[str, Mapping[str, Any]]]:
            rows = self.source.stream(
                columns=list(self.inherited), order=np.arange(start, stop), buffer=self.budget // 2
            )
            for number, row in enumerate(rows, start):
                result = self.call.invoke([row], Box((number,), (number + 1,)), io.ctx, may_be_none=True)
                for each in [] if result is None else result if isinstance(result, list | Iterator) else [result]:
                    yield f"the result of row {number}", flattened(each)

        def run(io: TaskIO) -> None:
            self.table.write(results(io), self._field, name, io)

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
        return Task(box, run, tabulates=box, saves=(name,), detail=(SCRATCH_FORMAT, places))

    def _field(self, name: str, value: Any) -> Field:
        if name not in self.inherited:
            return Field("text" if isinstance(value, str) else "generic")
        source = self.source._draft.fields[name]
        is_same = isinstance(value, np.ndarray) and value.ndim == source.ndim  # as for a crop of a volume
        dtype = source.dtype if source.base in ("class_label", "bbox") else None
        return replace(source, dtype=dtype, ndim=source.ndim if is_same else None)
