"""The labelling whose pieces a user's function finds in each block."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from arrayflow.array.masked import unmasked
from arrayflow.errors import ConfigError
from arrayflow.expr.calling import each_index
from arrayflow.expr.mask import masked
from arrayflow.geometry import Box, Index
from arrayflow.ops.labelling import faces
from arrayflow.ops.labelling.global_ids import OBJECT_BYTES, Found, GlobalIds
from arrayflow.ops.labelling.merging import Merging, scratch_name
from arrayflow.ops.labelling.rims import from_rims, rims
from arrayflow.ops.labelling.tables import Column, Numbering, Table
from arrayflow.runtime.occupancy import Occupancy
from arrayflow.runtime.operation import UserFunctionOp
from arrayflow.runtime.stage import Stage, TaskIO

if TYPE_CHECKING:
    from arrayflow.kernels.components import Painted


_ELEMENT_BYTES = 32  # for each element: the function's labels, and their copies while they are renumbered or matched


@dataclass(eq=False, kw_only=True)
class SegmentWith(UserFunctionOp, GlobalIds):
    """A part's pieces are the function's objects that reach into the part.

    They are saved as scratch, so the function is called only once for each part.
    """

    min_overlap: float

    def stages(self, region: Box) -> list[Stage]:
        return self._labelling(region, (True, False), 4 * self.region.size)

    def thinned(self, occupancy: Occupancy) -> SegmentWith | None:
        return self._thinned(occupancy, lambda _: False)  # Only the function knows what it makes of fill.

    def isolating(self, block: Box) -> Box:
        return self._around(block)  # A region is treated as the whole array, so it would cut the halo off.

    @property
    def _kinds(self) -> tuple[str, ...]:
        return ("pieces",)

    def _merging(self, numbering: Numbering, prefix: str = "") -> Merging:
        most = self.budget // (16 * math.prod(Box.of(self.parts.cell).grow(self.halo).shape))
        merging = super()._merging(numbering, prefix)
        return replace(merging, held=max(min(merging.held, most), 2))  # Cache fewer tables: these hold deep rims.

    def _find(self, position: Index, io: TaskIO) -> Found:
        from arrayflow.kernels.components import Painted

        part = self.parts.box(position)
        around = self._around(part)
        labels, first, sizes = self._objects(part, io)
        pieces = Painted(np.ascontiguousarray(labels[part.within(around)]), first, sizes)
        io.save(scratch_name("pieces", 0, part), {"labels": pieces.labels, "first": first, "sizes": sizes})
        border = faces.Border.of(len(first), rims(labels, around, self._depth))
        border.arrays.update(rims(self._bodies(labels, len(first)), around, self._depth, "body"))
        return Found(pieces, border)

    def _bodies(self, labels: Column, count: int) -> Column:
        """A mask of the largest connected component of each object. Its other components are specks.

        Specks are left out of the piece-by-piece match, since they are no evidence that two objects are one.
        """
        from arrayflow.kernels.components import label

        split, largest = label(labels, self.joined, self.connectivity), np.zeros(count + 1, np.int64)
        np.maximum.at(largest, owners := labels.flat[split.first], split.sizes)
        return split.paint(split.sizes == largest[owners])

    def _find_again(self, position: Index, saved: Table, io: TaskIO) -> Painted:
        from arrayflow.kernels.components import Painted

        return Painted(**io.load(scratch_name("pieces", 0, self.parts.box(position))))

    @property
    def _depth(self) -> Index:
        return tuple(2 * n for n in self.halo)

    def _objects(self, part: Box, io: TaskIO) -> tuple[Column, Column, Column]:
        """Call the function on a part with its halo, and return the labels, first elements and sizes of its objects.

        The objects are numbered from 1, in the order of their first elements inside the part.
        """
        from arrayflow.kernels.lookup import number_from

        around = self._around(part)
        labels = np.zeros(around.shape, np.uint64)
        keep = self.mask.keep(around, io.ctx) if self.mask else np.broadcast_to(True, around.shape)
        if keep is not None and keep[part.within(around)].any():
            block = masked(self.inputs[0].read(self._under(around), io.ctx), np.expand_dims(keep, self.dropped), 0)
            per = tuple(axis for axis, free in enumerate(self.joined) if not free)
            count = 0
            for box in each_index(around, per):
                place, under = box.within(around), self._under(box)
                if keep[place].any():
                    values = block[under.within(self._under(around))].squeeze(tuple(self._kept[a] for a in per))
                    found = masked(self._called(values, under, box, io), keep[place], 0)
                    numbered, first, _ = number_from(found, box, box.intersect(part))
                    labels[place] = np.where(numbered, numbered + count, 0)  # Each `per` index has its own ids.
                    count += len(first)
        return number_from(labels, around, part)

    def _called(self, values: Column, under: Box, box: Box, io: TaskIO) -> Column:
        shape = tuple(n for n, free in zip(box.shape, self.joined, strict=True) if free)
        result = self.call.invoke([values], under, io.ctx)
        if isinstance(result, tuple):
            raise ConfigError("the function returned a tuple; return the labels alone, as in model.eval(block)[0]")
        labels = unmasked(result)
        if labels.shape != shape:
            raise ConfigError(
                f"the function returned shape {labels.shape} for a block of shape {values.shape}, but labels of shape "
                f"{shape} were expected; keep the halo, and name a channel axis in drop_axes="
            )
        if labels.dtype.kind not in "iu" or labels.min(initial=0) < 0:
            found = "negative" if labels.dtype.kind == "i" else labels.dtype
            raise ConfigError(f"the function returned {found} labels; give each object an integer above 0")
        return labels.reshape(box.shape)

    def _pairs(self, own: faces.Side, other: faces.Side, direction: Index, offsets: list[Index]) -> faces.Pairs:
        from arrayflow.kernels.components import label

        shared = self._around(own.box).intersect(self._around(other.box))
        seen = [from_rims(side.table, self._around(side.box), self._depth, shared) for side in (own, other)]
        a, b = _agreeing(seen[0], seen[1], self.min_overlap)
        # One block may see a single object where the other sees two, because the two meet only beyond its halo. So the
        # connected components of the objects are matched too.
        bodies = [from_rims(side.table, self._around(side.box), self._depth, shared, "body") for side in (own, other)]
        split = [label(each * body, self.joined, 1) for each, body in zip(seen, bodies, strict=True)]
        painted = [each.paint(np.arange(1, len(each.first) + 1, dtype=np.uint32)) for each in split]
        mine, theirs = _agreeing(painted[0], painted[1], self.min_overlap)
        a = np.concatenate([a + 1, seen[0].flat[split[0].first[mine]]])
        b = np.concatenate([b + 1, seen[1].flat[split[1].first[theirs]]])
        return faces.unpaired(np.unique(a << 32 | b))

    def _part_memory(self, part: Index) -> int:
        """This assumes that objects have at least four elements on average."""
        around = math.prod(map(min, Box.of(part).grow(self.halo).shape, self.region.shape))
        return around * _ELEMENT_BYTES + math.prod(part) * OBJECT_BYTES // 4


def _agreeing(a: Column, b: Column, least: float) -> faces.Pairs:
    """The pairs of labels in `a` and `b` whose intersection over union is at least `least`, counted from 0."""
    a, b = a.reshape(-1), b.reshape(-1)
    starts = np.flatnonzero(np.concatenate([[True], (a[1:] != a[:-1]) | (b[1:] != b[:-1])]))
    lengths, a, b = np.diff(starts, append=len(a)), a[starts], b[starts]
    both = (a > 0) & (b > 0)
    packed, runs = np.unique(a[both].astype(np.int64) << 32 | b[both], return_inverse=True)
    (mine, theirs), shared = faces.unpaired(packed), np.bincount(runs, lengths[both], len(packed))
    union = np.bincount(a, lengths)[mine + 1] + np.bincount(b, lengths)[theirs + 1] - shared
    return mine[shared / union >= least], theirs[shared / union >= least]
