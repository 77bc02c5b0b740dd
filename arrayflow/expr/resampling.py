"""The node of `scipy.ndimage.affine_transform`."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from arrayflow.buffers import borrow
from arrayflow.expr.node import Need, Node, Planner, Reader, Values, compact
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.affine import Affine
from arrayflow.identity.encoding import encode

MOST_AXES = 3
_SPLINE = 12  # how far the spline's filter reaches, which is also how far SciPy continues an edge
_REACH = {0: 0.5, 1: 1, 3: 2 + _SPLINE}
_MOST_BYTES, _FEWEST_BYTES = 2**26, 2**16


class Resample(Node):
    """It computes a box in tiles, each of which maps to a part of the input that is small enough to hold.

    Args:
        cval: The value of what maps to outside the input, or None for that of the nearest element.
        spec: That of the result.
    """

    name = "resample"
    depends_on_shape = False
    streams = True

    def __init__(self, node: Node, affine: Affine, order: int, cval: Any, spec: Spec) -> None:
        self._affine, self._order, self._cval, self._most = affine, order, cval, _MOST_BYTES
        self.own_halo = tuple(math.ceil(_REACH[order]) * (axis in affine.moving) for axis in range(node.ndim))
        # Interpolating any other float may change its last bit.
        fill = node.fill if node.fill is not None and (not order or not node.fill or node.fill != node.fill) else None
        is_kept = fill is not None and (cval is None or np.array_equal(cval, fill, equal_nan=True))
        parameters = affine.matrix.tolist(), affine.offset.tolist(), affine.form, order, encode(cval)
        super().__init__([node], parameters, spec=spec, fill=fill if is_kept else None)
        self.place = node.place if np.array_equal(affine.matrix, np.diag(np.diag(affine.matrix))) else None

    def needs(self, box: Box) -> list[Need]:
        return [(0, part) for tile in self._tiles(box) for part in self._parts(tile)]

    def costliest_needs(self, box: Box) -> list[Need]:
        return [(0, Box.of(tuple(map(min, self._largest(next(self._tiles(box))), self.inputs[0].shape))))]

    def detail(self, box: Box) -> object:
        """Where the input's end lies, if it is near enough to matter."""
        return tuple(map(min, self.inputs[0].shape, self._span(box).grow(self.own_halo).stop))

    def memory(self, box: Box) -> int:
        return 2 * self.result_bytes(box) + self._working(next(self._tiles(box)))

    def planned(self, planner: Planner) -> Node:
        made = copy.copy(self)
        made._most = max(min(planner.budget // 8, _MOST_BYTES), _FEWEST_BYTES)
        return made

    def compute(self, box: Box, read: Reader) -> Values:
        out = borrow(box.shape, self.dtype)
        for tile in self._tiles(box):
            own, parts = out[tile.within(box)], self._parts(tile)
            if self._cval is not None:
                own[...] = self._cval
            if not parts:
                continue
            under = self._under(tile)
            if parts == [under]:
                block = read(0, under)
            else:  # No element of the result depends on the rest of it.
                block = (np.zeros if self._order == 3 else borrow)(under.shape, self.inputs[0].dtype)
                for part in parts:
                    place = block[part.within(under)]
                    if (values := read(0, part, place)) is not place:
                        place[...] = values
            if self.fill is not None and compact(block).size == 1 and self.inputs[0].spec.is_fill(compact(block)):
                own[...] = self.fill
            else:
                self._interpolate(block, under, tile, own)
        return out

    def _interpolate(self, block: Values, under: Box, tile: Box, out: Values) -> None:
        from arrayflow.kernels import gaussian, interpolation

        axes, source = self._affine.moving, self.inputs[0]
        extra, last = MOST_AXES - len(axes), range(-len(axes), 0)
        # The kernels have three axes, so fewer come after some of length one.
        terms = [np.zeros((MOST_AXES, 1))] * extra + [
            np.pad(each, ((extra, 0), (0, 0))) for each in self._affine.terms(tile)
        ]
        beyond = self._beyond
        limits = np.array([(0, 0)] * extra + [(-beyond, source.shape[axis] - 1 + beyond) for axis in axes], float)
        wide = self._reached(tile) if self._order == 3 else under
        first = np.array([0] * extra + [wide.start[axis] for axis in axes])
        (planes, rows, columns), is_constant = terms, self._cval is not None
        ends = (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max) if self.dtype.kind in "iu" else (0, 0)
        low, high = float(ends[0]), float(np.nextafter(ends[1], 0) if ends[1] > 2**53 else ends[1])

        block, out = np.moveaxis(block, axes, last), np.moveaxis(out, axes, last)
        for index in np.ndindex(out.shape[: -len(axes)]):
            key = (*index, *[None] * extra)
            values, own = np.ascontiguousarray(block[key]), np.ascontiguousarray(out[key])
            if self._order == 3:
                indices = [self._inside(np.arange(wide.start[a], wide.stop[a]), a) - under.start[a] for a in axes]
                values = values[np.ix_(*[[0]] * extra, *indices)].astype(float)
                for axis in range(extra, MOST_AXES):
                    gaussian.filter_axis(values, axis, interpolation.spline_weights())
            values = values.view()
            values.flags.writeable = False  # So that there is one type to compile for.
            if self._order:
                spline = interpolation.linear if self._order == 1 else interpolation.cubic
                spline(values, first, planes, rows, columns, limits, is_constant, own, low, high)
            else:
                bits = f"u{own.itemsize}"
                interpolation.nearest(
                    values.view(bits), first, planes, rows, columns, limits, is_constant, own.view(bits)
                )
            if not np.may_share_memory(own, out):
                out[key] = own

    @property
    def _beyond(self) -> int:
        """How far outside the input a coordinate may lie before it is moved in. SciPy pads a spline's input so far."""
        return _SPLINE if self._order == 3 and self._cval is None else 0

    def _inside(self, indices: Values, axis: int) -> Values:
        """Bring indices into the input: to its edge for the boundary "nearest", and mirrored for "constant"."""
        last = self.inputs[0].shape[axis] - 1
        return indices.clip(0, last) if self._cval is None or not last else last - abs(indices % (2 * last) - last)

    def _span(self, box: Box) -> Box:
        """The elements around the box's coordinates, which may lie beyond the input."""
        return self._around(*self._affine.extent(box))

    def _around(self, low: Values, high: Values) -> Box:
        ends = (np.floor(low + 0.5), np.floor(high + 0.5)) if not self._order else (np.floor(low), np.ceil(high))
        return Box(map(int, ends[0]), (int(each) + 1 for each in ends[1]))

    def _reached(self, tile: Box) -> Box:
        """The elements that the tile depends on. Only for a spline do some lie beyond the input."""
        beyond = self._beyond
        ends = (each.clip(-beyond, np.array(self.inputs[0].shape) - 1 + beyond) for each in self._affine.extent(tile))
        return self._around(*ends).grow(self.own_halo) if self._order == 3 else self._around(*ends)

    def _under(self, tile: Box) -> Box:
        return self._reached(tile).intersect(self.inputs[0].box)

    def _parts(self, tile: Box) -> list[Box]:
        source, (low, high) = self.inputs[0], self._affine.extent(tile)
        if self._cval is not None and ((high < 0) | (low > np.array(source.shape) - 1)).any():
            return []
        # A computed input is taken in one piece, since each piece would compute its own halo.
        if self._affine.is_upright or any(source.halo) or source.is_held:
            return [self._under(tile)]
        return self._affine.touched(tile, source.grid.restrict(self._under(tile)), source.shape, _REACH[self._order])

    def _tiles(self, box: Box) -> Iterator[Box]:
        if (
            box.size <= 1
            or self._working(box) <= self._most
            or math.prod(self._largest(box)) <= 2 * math.prod(self._largest(Box.of((1,) * box.ndim)))
        ):
            yield box
            return
        spans = (np.array(box.shape) - 1) * abs(self._affine.matrix).sum(0)
        axis = int(spans.argmax())
        middle = box.start[axis] + -(-box.shape[axis] // 2)
        yield from self._tiles(box.with_axis(axis, box.start[axis], middle))
        yield from self._tiles(box.with_axis(axis, middle, box.stop[axis]))

    def _largest(self, tile: Box) -> Index:
        """The shape of what a tile of that shape reaches at most, wherever it lies."""
        spans = abs(self._affine.matrix) @ (np.array(tile.shape) - 1)
        lengths = zip(spans, self.own_halo, self.inputs[0].shape, strict=True)
        return tuple(
            min(math.ceil(span), n + 2 * _SPLINE * (self._order == 3)) + 1 + 2 * halo for span, halo, n in lengths
        )

    def _working(self, tile: Box) -> int:
        return math.prod(self._largest(tile)) * (2 * self.inputs[0].dtype.itemsize + 8 * (self._order == 3))

    def _layout(self) -> tuple[Grid, Index]:
        source, moving = self.inputs[0], self._affine.moving
        scales = abs(self._affine.matrix).max(0)
        own = [
            round(source.grid.cell[int(abs(column).argmax())] / n)
            for column, n in zip(self._affine.matrix.T, scales, strict=True)
        ]
        cell = (
            max(min(own[axis], self.spec.chunks[axis]), 1) if axis in moving else n
            for axis, n in enumerate(source.grid.cell)
        )
        anchor = tuple(0 if axis in moving else at for axis, at in enumerate(source.grid.anchor))
        halo = tuple(
            math.ceil(max(source.halo) / n) if axis in moving else source.halo[axis] for axis, n in enumerate(scales)
        )
        return Grid(self.box, tuple(cell), anchor), halo

    def _shrinks(self, source: Node) -> int:
        return max(int(abs(np.linalg.det(self._affine.matrix))), 1)
