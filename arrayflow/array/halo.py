"""Reads a block with its halo."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.io_context import IOContext
from arrayflow.array.view import View
from arrayflow.buffers import borrow
from arrayflow.geometry import Box
from arrayflow.geometry.boundary import Padding, pad_axis


def read_padded(view: View, box: Box, modes: tuple[str, ...], constant: Any, ctx: IOContext) -> NDArray[Any]:
    """The values in `box`, a block grown by its halo. Where it leaves the view, `modes` says what is there."""
    if view.box.contains(box):
        return view.read(box, ctx, None if view.casts else borrow(box.shape, view.dtype))
    out = borrow(box.shape, view.dtype)
    for part, places in padded_parts(view.box, box, modes):
        view.read(part, ctx, out[places])
    fill_margins(out, view.box, box, modes, constant)
    return out


def padded_parts(bounds: Box, box: Box, modes: tuple[str, ...]) -> list[tuple[Box, tuple[Any, ...]]]:
    """The boxes inside `bounds` that a padded block is read from, each with its index in that block."""
    if bounds.contains(box) or "wrap" not in modes:
        return [(inside := box.intersect(bounds), inside.within(box))]
    return [
        (
            Box((r.start for _, r in reads), (r.stop for _, r in reads)).shift(bounds.start),
            (*(slice(at, at + len(r)) for at, r in reads), ...),
        )
        for reads in itertools.product(*(padding.reads for padding in _paddings(bounds, box, modes)))
    ]


def fill_margins(block: NDArray[Any], bounds: Box, box: Box, modes: tuple[str, ...], constant: Any) -> None:
    """Fill the rest of a padded block, once its `padded_parts` are in it."""
    paddings = [] if bounds.contains(box) else _paddings(bounds, box, modes)
    for axis, padding in enumerate(paddings):
        if padding.sources is not None:
            along = np.moveaxis(block, axis, 0)
            along[padding.missing] = along[padding.sources]
    for axis, padding in enumerate(paddings):
        if padding.sources is None:
            np.moveaxis(block, axis, 0)[padding.missing] = constant


def padded_reach(bounds: Box, box: Box, modes: tuple[str, ...]) -> Box:
    """The smallest box that holds everything that `read_padded` reads."""
    reach = box.intersect(bounds)
    for axis, mode in enumerate(modes):
        if mode == "wrap" and (box.start[axis] < bounds.start[axis] or box.stop[axis] > bounds.stop[axis]):
            reach = reach.with_axis(axis, bounds.start[axis], bounds.stop[axis])
    return reach


def _paddings(bounds: Box, box: Box, modes: tuple[str, ...]) -> list[Padding]:
    relative = box.shift(-first for first in bounds.start)
    return list(map(pad_axis, relative.start, relative.stop, bounds.shape, modes))
