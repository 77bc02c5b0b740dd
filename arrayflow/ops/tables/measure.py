"""The operation that measures labelled objects."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.casting import cast
from arrayflow.array.view import View
from arrayflow.expr.calling import each_index
from arrayflow.expr.mask import masked
from arrayflow.geometry import Box, Index
from arrayflow.ops.blocks import Sizing
from arrayflow.ops.labelling.merging import SCRATCH_FORMAT
from arrayflow.ops.tables.columns import Columns
from arrayflow.ops.tables.sorting import PASS_PAGES, SortedTable
from arrayflow.runtime.occupancy import Occupancy
from arrayflow.runtime.operation import Part
from arrayflow.runtime.stage import TaskIO

if TYPE_CHECKING:
    from arrayflow.kernels.objects import Rows


@dataclass(eq=False, kw_only=True)
class Measure(SortedTable):
    columns: Columns
    counted = "objects"

    def needs(self, region: Box) -> list[Part]:
        return [*((view, region) for view in self.inputs), *([self.mask.needs(region)] if self.mask else [])]

    def thinned(self, occupancy: Occupancy) -> Measure | None:
        return self._without_empty_blocks(occupancy) if self._writes_rows else None

    @property
    def _first_stage(self) -> str:
        return "measure"

    @property
    def _measured(self) -> tuple[View, ...]:
        return self.inputs

    def _rows(self, box: Box, io: TaskIO) -> Iterator[Rows]:
        from arrayflow.kernels import lookup, objects

        source, keep = self.inputs[0], self.mask.keep(box, io.ctx) if self.mask else np.ones((), bool)
        if keep is None or (not source.fill_value and source.is_absent(box, io.ctx)):
            return
        labels, channels, has_gaps = source.read(box, io.ctx), list[NDArray[Any]](), self.columns.has_gaps
        labels = masked(labels, keep & source.present(labels) if source.meaning else keep, 0)
        for view in self._measured[1:] if labels.any() else ():
            values = view.read(box, io.ctx)
            present = view.present(values)
            if values.itemsize == 8 and values.dtype.kind != "f":
                values = cast(
                    np.where((labels != 0) & present, values, 0), np.dtype(float), f"the sums of {view.volume.url}"
                )
            channels.append(
                masked(values.astype(np.result_type(values.dtype, np.float32), copy=False), present, np.nan)
            )
        for part in each_index(box, tuple(sorted(self.columns.per))):
            own, index = np.ascontiguousarray(labels[part.within(box)]), self.columns.index(part)
            keys, under = lookup.distinct(own), [each[part.within(box)] for each in channels] or [None]
            for start in range(0, len(keys), PASS_PAGES * self._page):
                some = keys[start : start + PASS_PAGES * self._page]
                places, where = lookup.places(own, some), part.take(self.columns.axes)
                yield objects.Rows.stack([objects.measured(places, some, index, where, v, has_gaps) for v in under])

    def _encoded(self, page: Rows) -> bytes:
        return self.columns.encode(page)

    @property
    def _detail(self) -> object:
        """What the index of a row depends on, beside the scratch's own form."""
        later = [self.region.shape[axis] for axis in sorted(self.columns.per)[1:]]
        return SCRATCH_FORMAT, self.tiling, self.region.start, later, *["gaps"] * self.columns.has_gaps

    @property
    def _none(self) -> Rows:
        from arrayflow.kernels.objects import Rows

        return Rows.none(len(self.columns.axes), self.columns.has_gaps, self._channels)

    @property
    def _row_bytes(self) -> int:
        return 8 * (9 + 4 * len(self.columns.axes)) * self._channels

    @property
    def _channels(self) -> int:
        return max(len(self._measured) - 1, 1)

    def _sizing(self) -> Sizing:
        source = self.inputs[0]
        each = sum(view.dtype.itemsize + view.cast_bytes for view in self.inputs) + 2 * source.dtype.itemsize + 12
        each += 16 * (len(self.inputs) - 1)

        def memory(shape: Index) -> int:
            held = math.prod(shape) * each + max(view.volume.read_overhead for view in self.inputs)
            held += self.mask.memory(shape) if self.mask else 0
            # The rows take a quarter of any budget, and so also of the one that a refusal names.
            return held + max(4 * PASS_PAGES * self._page * self._row_bytes, -(-held // 3))

        chunks = self._smallest_blocks(memory)
        coarsest = max((view.chunks.restrict(self.region) for view in self.inputs), key=lambda grid: -grid.count)
        return Sizing(chunks, coarsest, source.dtype.itemsize, memory, versioned=source.has_chunk_versions)
