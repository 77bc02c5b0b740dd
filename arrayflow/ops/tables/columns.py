"""From merged rows to the columns of the table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import ConfigError
from arrayflow.formats.parquet import encode_table
from arrayflow.formats.units import in_one_unit
from arrayflow.geometry import Box, Frame, Index

if TYPE_CHECKING:
    from arrayflow.kernels.objects import Rows

VERSION = 1
_FIGURES = ("mean", "min", "max", "std")


@dataclass(frozen=True, slots=True)
class Columns:
    frame: Frame
    per: Index
    region: Box
    labels: np.dtype[Any]
    values: dict[str, np.dtype[Any]]  # for each channel, by what the names of its columns end with
    has_gaps: bool = False  # whether values can be missing

    def __post_init__(self) -> None:
        taken = {"label", "size", "physical_size", *(name + end for name in _FIGURES for end in ("", *self.values))}
        if clash := taken & {self.frame.dims[axis] for axis in self.per}:
            raise ConfigError(f"the axis {clash.pop()!r} has the name of a column; rename it with dims=")

    @property
    def axes(self) -> Index:
        return tuple(axis for axis in range(self.region.ndim) if axis not in self.per)

    def index(self, box: Box) -> int:
        """Of a box that has one index along each axis of `per`."""
        index = 0
        for axis in sorted(self.per):
            index = index * self.region.shape[axis] + box.start[axis] - self.region.start[axis]
        return index

    def objects(self, rows: Rows) -> Iterator[tuple[int, Box]]:
        """Each one's label and box."""
        columns = replace(self, values={})._columns(rows)
        ends = {axis: [columns[f"{end}_{self._name(axis)}"] for end in ("start", "stop")] for axis in self.axes}
        ends |= {axis: [own := columns[self.frame.dims[axis] or f"axis_{axis}"], own + 1] for axis in self.per}
        corners = np.array([ends[axis] for axis in sorted(ends)]).T.tolist()
        return ((int(label), Box(*each)) for label, each in zip(columns["label"].tolist(), corners, strict=True))

    def encode(self, rows: Rows) -> bytes:
        units = {self._name(axis): self.frame.units[axis] for axis in self.axes}
        return encode_table(self._columns(rows), {"version": VERSION, "units": units})

    def _columns(self, rows: Rows) -> dict[str, NDArray[Any]]:
        from arrayflow.kernels import objects, totals

        integers, floats = rows.integers.T, rows.channels[0].T
        columns: dict[str, NDArray[Any]] = {}
        index, size = integers[objects.INDEX], integers[objects.SIZE]
        for axis in sorted(self.per, reverse=True):
            index, own = np.divmod(index, self.region.shape[axis])
            columns = {self.frame.dims[axis] or f"axis_{axis}": own + self.region.start[axis], **columns}
        labels = integers[objects.LABEL].astype(f"u{self.labels.itemsize}")
        columns |= {"label": labels if self.labels.kind == "b" else labels.view(self.labels), "size": size}

        def total(method: str, first: int, count: NDArray[Any] = size, floats: NDArray[Any] = floats) -> NDArray[Any]:
            return totals.finish(method, np.vstack([count, floats[first : first + 4]]), np.dtype(float))

        starts, stops = np.split(integers[objects.START :], 2)
        centroids = [total("mean", objects.COORDINATES + 2 * n) for n in range(len(self.axes))]
        placed: dict[str, Any] = {"start": starts, "stop": stops, "centroid": centroids}
        for kind, values in placed.items():
            columns |= {f"{kind}_{self._name(axis)}": each for axis, each in zip(self.axes, values, strict=True)}
        space = [axis for axis in self.axes if self.frame.role(axis) == "space"]
        sizes = in_one_unit(self.frame, space)[0]
        columns["physical_size"] = size * abs(np.prod([sizes[axis] for axis in space]))
        for kind, values in placed.items():
            for axis, each in zip(self.axes, values, strict=True):
                centres = each if kind == "centroid" else each - 0.5  # A box ends at the faces of its elements.
                position = self.frame.translation[axis] + centres * self.frame.voxel_size[axis]
                columns[f"physical_{kind}_{self._name(axis)}"] = position
        for (end, dtype), channel in zip(self.values.items(), rows.channels, strict=False):
            count = size - channel[:, -2] if self.has_gaps else size
            if self.has_gaps or dtype == np.float16:  # With gaps, an object may have no value at all.
                dtype = np.result_type(dtype, np.float32)
            extremes = (np.where(count, channel[:, row], np.nan) for row in (objects.LEAST, objects.GREATEST))
            mean, std = (total(method, objects.SUM, count, channel.T) for method in ("mean", "std"))
            figures = mean, *(each.astype(dtype) for each in extremes), std
            columns |= {name + end: each for name, each in zip(_FIGURES, figures, strict=True)}
        return {name: np.ascontiguousarray(column) for name, column in columns.items()}

    def _name(self, axis: int) -> str:
        return self.frame.dims[axis] or str(axis)
