"""The operation that lists which fragments touch, and how strongly."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.expr.mask import masked
from arrayflow.formats.parquet import encode_table
from arrayflow.geometry import Box, Index
from arrayflow.ops.blocks import Sizing
from arrayflow.ops.tables.columns import VERSION
from arrayflow.ops.tables.records import Records
from arrayflow.ops.tables.sorting import SortedTable
from arrayflow.runtime.operation import Part
from arrayflow.runtime.stage import TaskIO

Values = NDArray[Any]
FLOAT_STEPS = 2**24
"""Floats are rounded to so many steps, so that their sums are exact whatever the blocks."""


class BlockGraph(NamedTuple):
    ids: Values  # sorted, as uint64
    places: Values  # for each element of the block and of the layer before it, 1 + its place among the ids, or 0
    edges: Values  # the rows of `kernels.merging.contacts`


@dataclass(eq=False, kw_only=True)
class RegionGraph(SortedTable):
    """`inputs` are the fragments, and then the boundaries or else the affinities along each axis.

    A block has the contacts between each of its elements and those before it.
    """

    has_boundaries: bool
    counted = "edges"

    def needs(self, region: Box) -> list[Part]:
        padded = self._padded(region)
        return [*((view, padded) for view in self.inputs), *([self.mask.needs(padded)] if self.mask else [])]

    @property
    def _first_stage(self) -> str:
        return "graph"

    @property
    def _scale(self) -> int:
        """The weight that stands for an affinity of 1."""
        dtype = self.inputs[1].dtype
        return FLOAT_STEPS if dtype.kind == "f" else 1 if dtype.kind == "b" else np.iinfo(dtype).max

    def _padded(self, box: Box) -> Box:
        return Box((n - 1 for n in box.start), box.stop).intersect(self.region) if box.size else box

    def _graph(self, box: Box, io: TaskIO) -> BlockGraph | None:
        from arrayflow.kernels import lookup, merging

        source, padded = self.inputs[0], self._padded(box)
        keep = self.mask.keep(padded, io.ctx) if self.mask else np.ones((), bool)
        if keep is None or (not source.fill_value and source.is_absent(padded, io.ctx)):
            return None
        labels = source.read(padded, io.ctx)
        labels = masked(labels, keep & source.present(labels) if source.meaning else keep, 0)
        if labels.dtype.kind == "i" and labels.min() < 0:
            raise ConfigError(f"the fragments have the negative id {labels.min()}; use 0 for none, as with np.maximum")
        if not len(ids := lookup.distinct(labels)):
            return None
        places = lookup.places(labels, ids)
        # The kernel has three axes. Any others have one element.
        kept = sorted(np.argsort(self.table.box.shape)[-3:])
        more = (*[None] * (3 - len(kept)), *(slice(None) if axis in kept else 0 for axis in range(box.ndim)))
        del labels
        heights = self._weights(self.inputs[1], padded, places, io) if self.has_boundaries else None

        def pairs() -> Iterator[tuple[Values, Values, Values]]:
            for axis in range(box.ndim):
                if (own := box.with_axis(axis, padded.start[axis] + 1, box.stop[axis])).size:
                    here = own.within(padded)
                    before = own.shift(-(each == axis) for each in range(box.ndim)).within(padded)
                    if heights is None:
                        weights = self._weights(self.inputs[1 + axis], own, places[here], io)
                    else:
                        weights = np.maximum(heights[here], heights[before])
                        np.subtract(self._scale, weights, out=weights)
                    yield places[here][more], places[before][more], weights[more]

        return BlockGraph(ids, places, merging.contacts(pairs()))

    def _weights(self, view: View, box: Box, places: Values, io: TaskIO) -> Values:
        values = view.read(box, io.ctx)
        if values.dtype.kind != "f":
            return values.view(np.uint8) if values.dtype.kind == "b" else values
        if not (values.min() >= 0 and values.max() <= 1):
            values = np.where(places, values, 0)
            if len(wrong := values[~((values >= 0) & (values <= 1))]):
                raise ConfigError(
                    f"{view.volume.url} has the value {wrong[0]}, where floats must lie from 0 to 1; scale or clip it"
                )
        scaled = np.multiply(values, FLOAT_STEPS, dtype=np.promote_types(values.dtype, np.float32))
        return np.asarray(np.rint(scaled, out=scaled).astype(np.int32))

    def _rows(self, box: Box, io: TaskIO) -> Iterator[Records]:
        if graph := self._graph(box, io):
            a, b, sums, counts = graph.edges
            yield replace(
                self._none, columns={"a": graph.ids[a - 1], "b": graph.ids[b - 1], "sum": sums, "area": counts}
            )

    def _encoded(self, page: Records) -> bytes:
        a, b, sums, area = page.columns.values()
        ids = {"a": a.astype(self.inputs[0].dtype), "b": b.astype(self.inputs[0].dtype)}
        return encode_table(ids | {"area": area, "affinity": sums / (area * float(self._scale))}, {"version": VERSION})

    @property
    def _none(self) -> Records:
        ids, numbers = np.zeros(0, np.uint64), np.zeros(0, np.int64)
        return Records({"a": ids, "b": ids, "sum": numbers, "area": numbers}, ("a", "b"), adds=True)

    @property
    def _row_bytes(self) -> int:
        return 64

    def _sizing(self) -> Sizing:
        source, weights = self.inputs[:2]
        # The last term is for the graph, where fragments have some 200 elements or more.
        each = 2 * source.dtype.itemsize + source.cast_bytes + 4 + 3 * weights.dtype.itemsize + weights.cast_bytes + 16

        def memory(shape: Index) -> int:
            held = math.prod(n + 1 for n in shape) * each + max(view.volume.read_overhead for view in self.inputs)
            return held + (self.mask.memory(shape) if self.mask else 0)

        chunks = source.chunks.restrict(self.region)
        unit = self._smallest_blocks(memory)
        return Sizing(unit, chunks, source.dtype.itemsize, memory, (1,) * len(chunks.cell), source.has_chunk_versions)
