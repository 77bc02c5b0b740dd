"""Finds the empty parts of a plan's arrays by listing their chunks, so that a run can leave out tasks there."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.io_context import IOContext
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.array.volume import HeldVolume
from arrayflow.errors import ArrayflowError
from arrayflow.expr.functions import functions_of
from arrayflow.expr.mask import Mask
from arrayflow.geometry import Box, Grid, Index, Ranges

MOST_BUSY = 200_000
"""With more tasks than this that have work, a stage is not worth thinning."""

_MOST_MASK_ELEMENTS = 2**24


class Occupancy:
    """Says whether a part of an array is empty, and will still be when the plan's earlier stages have run.

    In doubt, as when a store cannot be listed, it says that the part is not empty.

    Args:
        most_objects: An array with more stored objects than this counts as full, so that listing it ends soon.
    """

    def __init__(self, most_objects: int) -> None:
        self._most = most_objects
        self._cells: dict[str, set[Index] | None] = {}  # by a volume's identity; None if it may be full
        self._sorted: dict[str, NDArray[Any]] = {}
        self._written: set[str] = set()
        self._masks: dict[Mask, Mask | None] = {}
        self.ctx = IOContext(threads=1)
        self.ctx.is_unlisted = self._is_unlisted

    def is_absent(self, view: View, box: Box) -> bool:
        """Whether all of that box is the view's fill value."""
        return not box.size or view.is_absent(box, self.ctx)

    def is_unwritten(self, target: View, box: Box) -> bool:
        """Whether writing the fill value there would change nothing."""
        volume = target.volume
        return isinstance(volume, StoredVolume) and not volume.layout.keeps_fill and self.is_absent(target, box)

    def is_masked(self, mask: Mask | None, box: Box) -> bool:
        """Whether the mask keeps nothing of that box. A small mask is read, and a large one only listed."""
        if mask is not None and mask not in self._masks:
            self._masks[mask] = self._in_memory(mask)
        held = mask and self._masks[mask]
        return mask is not None and (held or mask).is_empty(box, self.ctx, _MOST_MASK_ELEMENTS if held else 0)

    def will_write(self, target: View, box: Box | None) -> None:
        """Note that an earlier stage writes that box of the target. With no box, it may write anywhere."""
        volume = target.volume
        assert isinstance(volume, StoredVolume)
        self._written.add(volume.identity)
        self._sorted.pop(volume.identity, None)
        if box is None:
            self._cells[volume.identity] = None
        elif box.size and (cells := self._listed(volume)) is not None:
            own = target.stored_box(box).coarsen(volume.spec.object_shape)
            cells.update(itertools.product(*map(range, own.start, own.stop)))

    def busy(self, cells: Box, is_idle: Callable[[Box], bool]) -> list[Index] | None:
        """The positions of the tasks that have work, or None if most do. `cells` has a position for each task.

        It halves `cells` until each part is idle or a single task. The first task is always included, so that a plan
        that has never run does not count as done.
        """
        found, pending, most = list[Index](), [cells], min(cells.size // 2, MOST_BUSY)
        while pending and len(found) <= most:
            if is_idle(box := pending.pop()):
                continue
            if box.size == 1:
                found.append(box.start)
                continue
            axis = box.shape.index(max(box.shape))
            middle = box.start[axis] + box.shape[axis] // 2
            pending += [box.with_axis(axis, middle, box.stop[axis]), box.with_axis(axis, box.start[axis], middle)]
        return None if len(found) > most else sorted({*found, cells.start})

    def busy_blocks(self, blocks: Grid, is_idle: Callable[[Box], bool]) -> tuple[Box, ...]:
        """Like `busy`, but it takes and gives boxes of elements. The result is empty if most blocks have work."""

        def elements(cells: Box) -> Box:
            return cells.scale(blocks.cell).shift(blocks.anchor).intersect(blocks.bounds)

        found = self.busy(blocks.cells, lambda cells: is_idle(elements(cells))) if blocks.count > 1 else None
        return tuple(map(blocks.box, found or ()))

    def may_be_sparse(self, view: View) -> bool:
        """Whether any array behind the view could be listed. If none could, calling `busy` is a waste of time."""
        volumes = (base.volume for base in view.bases)
        return any(isinstance(each, StoredVolume) and self._listed(each) is not None for each in volumes)

    def _in_memory(self, mask: Mask) -> Mask | None:
        view = mask.view
        is_final = self._written.isdisjoint(base.volume.identity for base in view.bases) and not functions_of(view)
        if not is_final or view.box.size > _MOST_MASK_ELEMENTS:
            return None
        try:
            held = View.of(HeldVolume(view.read(view.box, IOContext())))
        except ArrayflowError:  # The tasks will say so.
            return None
        return replace(mask, view=replace(held.move_to(view.box.start), meaning=view.meaning))

    def _is_unlisted(self, volume: StoredVolume, ranges: Ranges) -> bool:
        if (cells := self._listed(volume)) is None:
            return False
        if volume.identity not in self._sorted:
            self._sorted[volume.identity] = np.array(sorted(cells), np.int64).reshape(len(cells), len(ranges)).T.copy()
        known = self._sorted[volume.identity]
        low, high = (np.array([each[end] for each in ranges]) // volume.spec.object_shape for end in (0, -1))
        near = known[:, slice(*np.searchsorted(known[0], [low[0], high[0] + 1]))].T
        return not ((near >= low) & (near <= high)).all(1).any()

    def _listed(self, volume: StoredVolume) -> set[Index] | None:
        if volume.identity not in self._cells:
            self._cells[volume.identity] = self._list(volume)
        return self._cells[volume.identity]

    def _list(self, volume: StoredVolume) -> set[Index] | None:
        try:
            keys = volume.listing(self._most) if volume.is_listable else None
        except ArrayflowError:  # Reading and listing need different permissions.
            return None
        return None if keys is None else {volume.layout.turned(cell) for cell in map(volume.layout.cell, keys) if cell}
