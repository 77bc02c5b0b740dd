"""The operation that gathers the rows that a function finds in each block."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.masked import unmasked
from arrayflow.errors import ConfigError
from arrayflow.expr.calling import Call, each_index
from arrayflow.expr.functions import UserFunction
from arrayflow.formats.parquet import encode_table
from arrayflow.geometry import Box, Frame, Index
from arrayflow.ops.blocks import Sizing
from arrayflow.ops.tables.columns import VERSION
from arrayflow.ops.tables.records import Records
from arrayflow.ops.tables.sorting import SortedTable
from arrayflow.runtime.operation import Part
from arrayflow.runtime.stage import TaskIO

_WORKING_BYTES = 16  # that the function is taken to need, for each element that it gets


@dataclass(eq=False, kw_only=True)
class Collect(SortedTable):
    call: Call
    halo: Index
    per: Index
    frame: Frame
    names: tuple[str, ...]  # of the column for each axis

    @property
    def function(self) -> UserFunction:
        return self.call.function

    def needs(self, region: Box) -> list[Part]:
        return [
            *((view, self._padded(region)) for view in self.inputs),
            *([self.mask.needs(region)] if self.mask else []),
        ]

    def _padded(self, box: Box) -> Box:
        return box.grow(self.halo).intersect(self.table.box) if box.size else box

    def _detail_of(self, block: Box) -> object:
        return self._detail, self._padded(block)

    def _rows(self, box: Box, io: TaskIO) -> Iterator[Records]:
        if (keep := self.mask.keep(box, io.ctx) if self.mask else np.ones((), bool)) is None:
            return
        whole, found = self._padded(box), [self._none]
        blocks = [view.read(whole, io.ctx) for view in self.inputs]
        for part in each_index(box, self.per):
            padded = self._padded(part)
            own = [np.require(block[padded.within(whole)].squeeze(self.per), None, ["C", "W"]) for block in blocks]
            if (rows := self._placed(self.call.invoke(own, padded, io.ctx, may_be_none=True), padded)) is None:
                continue
            # A row belongs to the element that is nearest to it, and one beyond the array's edge to that at the edge.
            ends = zip(self.names, self.table.box.start, self.table.box.stop, strict=True)
            at = [np.floor(rows.columns[name] + 0.5).clip(start, stop - 1).astype(int) for name, start, stop in ends]
            is_own = np.all([(each >= a) & (each < b) for each, a, b in zip(at, part.start, part.stop, strict=True)], 0)
            places = tuple(each[is_own] - first for each, first in zip(at, box.start, strict=True))
            is_own[is_own] = np.broadcast_to(keep, box.shape)[places]
            found.append(rows.picked(is_own))
        yield self._none.join(found).merged()

    def _placed(self, result: Any, padded: Box) -> Records | None:
        """The function's rows, with absolute coordinates first."""
        given = [name for axis, name in enumerate(self.names) if axis not in self.per]
        columns = _columns(result, given)
        if not any(map(len, columns.values())):
            return None
        if missing := [name for name in given if name not in columns]:
            raise ConfigError(
                f"the function's rows have the columns {list(columns)}, and lack {missing[0]!r}; return each row's "
                f"place in the block as {given}, or name those columns with coordinates="
            )
        placed, length = {}, len(columns[given[0]])
        for axis, name in enumerate(self.names):
            own = np.zeros(length, int) if axis in self.per else columns[name]
            if own.dtype.kind not in "iuf" or not np.isfinite(own).all():
                raise ConfigError(f"the function's column {name!r} is a coordinate, so it must have finite numbers")
            placed[name] = own.astype(float if own.dtype.kind == "f" else np.int64) + padded.start[axis]
        added = {f"physical_{name}" for name in self.names} | {self.names[axis] for axis in self.per}
        if taken := added & set(columns):
            raise ConfigError(f"the function returned a column {min(taken)!r}, which collect adds itself; rename it")
        return replace(self._none, columns=placed | {name: own for name, own in columns.items() if name not in placed})

    def _encoded(self, page: Records) -> bytes:
        axes = zip(self.names, self.frame.translation, self.frame.voxel_size, strict=True)
        physical = {f"physical_{name}": at + page.columns[name] * size for name, at, size in axes}
        units = dict(zip(self.names, self.frame.units, strict=True))
        return encode_table(page.columns | physical, {"version": VERSION, "units": units})

    @property
    def _none(self) -> Records:
        return Records({name: np.zeros(0, np.int64) for name in self.names}, self.names)

    @property
    def _row_bytes(self) -> int:
        return 256

    def _sizing(self) -> Sizing:
        source, each = self.inputs[0], sum(2 * view.dtype.itemsize + view.cast_bytes for view in self.inputs)

        def memory(shape: Index) -> int:
            size = math.prod(map(min, Box.of(shape).grow(self.halo).shape, self.table.box.shape))
            held = size * (each + _WORKING_BYTES) + max(view.volume.read_overhead for view in self.inputs)
            return held + (self.mask.memory(shape) if self.mask else 0)

        chunks = source.chunks.restrict(self.region)
        unit = self._smallest_blocks(memory)
        return Sizing(unit, chunks, source.dtype.itemsize, memory, self.halo, source.has_chunk_versions)


def _columns(result: Any, coordinates: list[str]) -> dict[str, NDArray[Any]]:
    if hasattr(result, "columns"):
        result = {name: result[name] for name in getattr(result, "column_names", result.columns)}
    elif isinstance(result, np.ndarray) and result.dtype.names:
        result = {name: result[name] for name in result.dtype.names}
    elif isinstance(result, list) and all(
        isinstance(row, Mapping) and row.keys() == result[0].keys() for row in result
    ):
        result = {name: [row[name] for row in result] for name in (result[0] if result else ())}
    elif isinstance(result, np.ndarray) and (result.shape[1:] == (len(coordinates),) or not result.size):
        result = dict(zip(coordinates, result.T, strict=False))
    if not isinstance(result, Mapping | None):
        raise ConfigError(
            f"the function returned {type(result).__name__}{getattr(result, 'shape', '')}; return a dict of columns, a "
            f"DataFrame, a list of dicts with the same keys, or an array of shape (rows, {len(coordinates)})"
        )
    columns = {str(name): unmasked(values) for name, values in (result or {}).items()}
    for name, own in columns.items():
        if own.dtype.kind in "OT" and all(isinstance(each, str) for each in own.flat):
            own = columns[name] = np.array(own.tolist(), str)
        if own.ndim != 1 or own.shape != next(iter(columns.values())).shape or own.dtype.kind not in "biufUM":
            raise ConfigError(
                f"the function's column {name!r} is {own.dtype} of shape {own.shape}; each column must have one "
                "number, time or text for every row"
            )
    return columns
