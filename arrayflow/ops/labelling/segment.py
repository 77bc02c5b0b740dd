"""The operation behind `segment`, whose pieces are the connected components of each part."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.expr.mask import masked
from arrayflow.geometry import Box, Index
from arrayflow.ops.labelling import faces
from arrayflow.ops.labelling.global_ids import OBJECT_BYTES, Found, GlobalIds
from arrayflow.ops.labelling.merging import scratch_name
from arrayflow.ops.labelling.tables import SourceChangedError, Table
from arrayflow.runtime.occupancy import Occupancy
from arrayflow.runtime.stage import Stage, TaskIO

if TYPE_CHECKING:
    from arrayflow.kernels.components import Components


@dataclass(eq=False, kw_only=True)
class Segment(GlobalIds):
    INDEX_BITS = 62

    threshold: float | None
    multilabel: bool

    def stages(self, region: Box) -> list[Stage]:
        return self._labelling(region, (True, self.multilabel), 0 if self.multilabel else self.region.size // 8)

    def thinned(self, occupancy: Occupancy) -> Segment | None:
        return self._thinned(occupancy, lambda box: self._is_fill_outside and occupancy.is_absent(self.sources[0], box))

    @property
    def _is_fill_outside(self) -> bool:
        """Whether the source's fill value is background."""
        fill = self.sources[0].fill_value
        return not (fill != 0 if self.threshold is None else fill >= self.threshold)

    @property
    def _kinds(self) -> tuple[str, ...]:
        return () if self.multilabel else ("bits",)

    @property
    def _pieces_touch(self) -> bool:
        return self.multilabel

    def _find(self, position: Index, io: TaskIO) -> Found:
        from arrayflow.kernels.components import label

        part = self.parts.box(position)
        values = self._foreground(part, io)
        pieces = label(values, self.joined, self.connectivity)
        border = faces.border_of(pieces, part, self.region, self.joined)
        if self.multilabel:
            border.arrays["values"] = values.flat[pieces.first[border.open]]
        else:
            # Saving the foreground, at one bit for each element, spares the write stage reading the source again.
            bits = np.packbits(values) if len(pieces.first) else np.zeros(0, np.uint8)
            io.save(scratch_name("bits", 0, part), {"bits": bits}, carrying=self._reads(part))
        return Found(pieces, border)

    def _find_again(self, position: Index, saved: Table, io: TaskIO) -> Components:
        from arrayflow.kernels.components import label

        part = self.parts.box(position)
        values = self._foreground_again(part, io)
        pieces = label(values, self.joined, self.connectivity)
        if self.multilabel:  # A piece with the same shape but a new value would join different neighbours.
            on_faces = np.isin(self.numbering.flat(pieces.first, part), saved["pieces"])
            if not np.array_equal(values.flat[pieces.first[on_faces]], saved["values"]):
                raise SourceChangedError
        return pieces

    def _foreground_again(self, box: Box, io: TaskIO) -> NDArray[Any]:
        if self.multilabel:
            return self._foreground(box, io)
        if not len(bits := io.load(scratch_name("bits", 0, box))["bits"]):
            return np.broadcast_to(False, box.shape)
        return np.unpackbits(bits, count=box.size).view(bool).reshape(box.shape)

    def _foreground(self, box: Box, io: TaskIO) -> NDArray[Any]:
        """A boolean for each element of the box, or with `multilabel` its label, which is 0 for background."""
        source = self.sources[0]
        keep = self.mask.keep(box, io.ctx) if self.mask else None
        nothing = np.broadcast_to(np.zeros((), source.dtype if self.multilabel else bool), box.shape)
        if self.mask and keep is None:
            return nothing
        if self._is_fill_outside and source.is_absent(box, io.ctx):
            return nothing
        data = source.read(box, io.ctx)
        if self.multilabel and self.threshold is None and keep is None and not source.meaning:
            return data
        inside = data != 0 if self.threshold is None else data >= self.threshold
        if keep is not None:
            inside &= keep
        if source.meaning:
            inside &= source.present(data)
        return masked(data, inside, 0) if self.multilabel else inside

    def _part_memory(self, part: Index) -> int:
        """In the worst case every second element is an object of its own, or with `multilabel` every element."""
        return math.prod(part) * (1 + (OBJECT_BYTES if self.multilabel or not self.joined[-1] else OBJECT_BYTES // 2))
