"""A rim is the outer layers of a part's values. Rims are stored apart, so a neighbour need not fetch the whole part."""

from __future__ import annotations

from arrayflow.geometry import Box, Index
from arrayflow.ops.labelling.tables import Column, Table


def rims(values: Column, box: Box, depth: Index, name: str = "rim") -> dict[str, Column]:
    """The rims of `values`, which fill `box`, by name. There are two for each axis whose `depth` is above 0."""
    sides = [(axis, side) for axis, n in enumerate(depth) if n for side in (-1, 1)]
    return {f"{name} {axis} {side}": values[_rim(box, depth, axis, side).within(box)] for axis, side in sides}


def from_rims(table: Table, box: Box, depth: Index, wanted: Box, name: str = "rim") -> Column:
    """The values in the box `wanted`, which must lie wholly inside one of the rims in `table`."""
    sides = [(axis, side) for axis, n in enumerate(depth) if n for side in (-1, 1)]
    axis, side = next(each for each in sides if _rim(box, depth, *each).contains(wanted))
    values: Column = table[f"{name} {axis} {side}"][wanted.within(_rim(box, depth, axis, side))]
    return values


def _rim(box: Box, depth: Index, axis: int, side: int) -> Box:
    start = box.start[axis] if side < 0 else box.stop[axis] - depth[axis]
    return box.with_axis(axis, start, start + depth[axis]).intersect(box)
