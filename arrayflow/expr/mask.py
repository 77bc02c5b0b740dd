"""A mask, at the resolution of the array that it masks or a coarser one."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.interpreting import as_stored
from arrayflow.array.io_context import IOContext
from arrayflow.array.naming import without_extra_axes
from arrayflow.array.view import Part, View
from arrayflow.errors import ConfigError
from arrayflow.expr.node import compact
from arrayflow.formats.units import size_ratio
from arrayflow.geometry import Box, Frame, Index

Keep = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Mask:
    """Element `i` on array axis `axes[m]` is under mask element `(i + shifts[m]) // factors[m]` on mask axis `m`.

    The boxes that it is asked about may be `window` times coarser than the array, and then keep an element if
    any part of it is kept.
    """

    view: View
    axes: Index
    factors: Index
    shifts: Index
    bounds: Box
    window: Index

    @classmethod
    def over(cls, view: View, bounds: Box, frame: Frame) -> Mask:
        """Fit a mask to an array. Its axes match by name if all have one there, or else the last ones."""
        view = as_stored(without_extra_axes(view, frame.dims))
        dims, ndim = view.frame.dims, view.box.ndim
        by_name = all(dim is not None and dim in frame.dims for dim in dims)
        axes = tuple(map(frame.dims.index, dims)) if by_name else tuple(range(bounds.ndim - ndim, bounds.ndim))
        if not by_name and 0 < ndim < bounds.ndim and bounds.shape[-1] == 1 < view.box.shape[-1]:
            axes = tuple(axis - 1 for axis in axes)  # The array's last axis is a single channel.
        for dim, axis in zip(dims, axes, strict=True):
            if dim is not None and dim in frame.dims and frame.dims.index(dim) != axis:
                raise ConfigError(f"a mask with axes {dims} does not fit the axes {frame.dims}; rename its axes")
        fits = [
            _fit(bounds.take([axis]), view.box.take([m]), size_ratio(view.frame, m, frame, axis))
            for m, axis in enumerate(axes)
            if axis >= 0
        ]
        found = [fit for fit in fits if fit]
        if len(found) < ndim:
            raise ConfigError(
                f"a mask of shape {view.box.shape} does not fit an array of shape {bounds.shape}; each axis must "
                "be as long as the array's, or as long as that divided by a whole number and rounded up"
            )
        return cls(view, axes, tuple(f for f, _ in found), tuple(s for _, s in found), bounds, (1,) * bounds.ndim)

    def coarsened(self, window: Index) -> Mask:
        return replace(self, window=window)

    @property
    def parameters(self) -> object:
        return self.axes, self.factors, self.shifts, self.window

    def needs(self, box: Box) -> Part:
        under = box.scale(self.window).intersect(self.bounds).take(self.axes)
        return self.view, under.shift(self.shifts).coarsen(self.factors).intersect(self.view.box)

    def memory(self, shape: Index) -> int:
        return (self.view.dtype.itemsize + 3) * math.prod(shape) + self.view.volume.read_overhead

    def is_empty(self, box: Box, ctx: IOContext, most: int) -> bool:
        """Whether it keeps nothing of `box`, if that can be told from at most `most` of its elements."""
        cells = self.needs(box)[1]
        if self._is_blank(cells, ctx):
            return True
        return cells.size <= most and not self._kept(self.view.read(cells, ctx)).any()

    def keep(self, box: Box, ctx: IOContext) -> Keep | None:
        """Which elements of `box` are kept, broadcast to its shape; None if there are none."""
        cells = self.needs(box)[1]
        return None if self._is_blank(cells, ctx) else self.spread(self.view.read(cells, ctx), box)

    def spread(self, values: NDArray[Any], box: Box) -> Keep | None:
        """`keep`, from the mask's values in the box that `needs` gives."""
        cells, kept = self.needs(box)[1], self._kept(compact(values))
        if not kept.any():
            return None
        kept = np.broadcast_to(kept, values.shape)
        under = box.scale(self.window).intersect(self.bounds)
        for m, axis in enumerate(self.axes):
            indices = np.arange(under.start[axis], under.stop[axis])
            if self.factors[m] > 1:
                kept = kept.take((indices + self.shifts[m]) // self.factors[m] - cells.start[m], m)
            if self.window[axis] > 1:
                starts = np.unique(indices // self.window[axis], return_index=True)[1]
                kept = np.logical_or.reduceat(kept, starts, m)
        others = [axis for axis in range(box.ndim) if axis not in self.axes]
        return np.broadcast_to(np.expand_dims(kept.transpose(np.argsort(self.axes)), others), box.shape)

    def _is_blank(self, cells: Box, ctx: IOContext) -> bool:
        return not self.view.fill_value and self.view.is_absent(cells, ctx)

    def _kept(self, values: NDArray[Any]) -> Keep:
        kept: Keep = values != 0
        return kept & self.view.present(values) if self.view.meaning else kept


def masked(data: NDArray[Any], keep: Keep, fill: Any) -> NDArray[Any]:
    return data if keep.all() else np.where(keep, data, np.full((), fill, data.dtype))


def _fit(array: Box, mask: Box, ratio: float) -> tuple[int, int] | None:
    """The factor and shift on one axis. Several factors can give one length, so the likeliest is tried first."""
    (n,), (m,) = array.shape, mask.shape
    if not m or not n:
        return (1, mask.start[0] - array.start[0]) if m == n else None
    least = -(-n // m)
    guesses = [round(ratio), n // m if n % m == 0 else 0, 1 << (least - 1).bit_length(), least, least + 1]
    for factor in (guess for guess in guesses if guess > 0):
        if array.coarsen((factor,)) == mask:
            return factor, 0
        if -(-n // factor) == m:
            return factor, mask.start[0] * factor - array.start[0]
    return None
