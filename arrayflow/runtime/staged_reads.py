"""A task's reads of the sources that `staging` has put in scratch."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.io_context import IOContext
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.geometry import Box
from arrayflow.runtime.scratch import Ranged
from arrayflow.runtime.staging import Staging
from arrayflow.runtime.workload import Workload
from arrayflow.stores.concurrency import for_each

_MOST_IN_FLIGHT = 8


class StagedReads:
    def __init__(self, workload: Workload, stagings: list[Staging], ctx: IOContext) -> None:
        self._workload, self._ctx = workload, ctx
        self._stagings = {_known_as(each.reading.view): each for each in stagings}

    def read(self, view: View, box: Box, out: NDArray[Any] | None) -> NDArray[Any] | None:
        """The values of a source, or None if it is not one that is in scratch."""
        staging, ctx, store = self._stagings.get(_known_as(view)), self._ctx, self._workload.scratch
        if staging is None or not staging.slabs.bounds.contains(box):
            return None
        values, lacking = np.empty(box.shape, view.dtype) if out is None else out, list[Box]()

        def fill(slab: Box) -> None:
            ctx.check()
            cells, part = dict(staging.cells(slab, box)), slab.intersect(box)
            try:
                found = Ranged(store, staging.key(slab))
                for name, data in found.arrays(list(cells)):
                    shared = cells[name].intersect(box)
                    values[shared.within(box)] = data[shared.within(cells[name])]
            except ValueError:
                return lacking.append(part)
            keys = set(view.keys(part)) if isinstance(view.volume, StoredVolume) else None
            return self._workload.note_carried(found.carried, found.checksums, ctx, keys)

        slabs = list(map(staging.slabs.box, staging.slabs.restrict(box).positions()))
        for_each(fill, slabs, min(store.read_concurrency, len(slabs), _MOST_IN_FLIGHT))
        ctx.staged = None
        for part in lacking:
            view.read(part, ctx, values[part.within(box)])
        ctx.staged = self.read
        return values


def _known_as(view: View) -> object:
    return view.volume.identity, view.placement
