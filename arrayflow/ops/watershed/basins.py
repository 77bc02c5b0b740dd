"""The watershed with no seeds and no `min_depth`.

It takes two merges. The first finds each plateau's first exit, which is an element through which the plateau can drain.
The second joins the pieces of each basin.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from arrayflow.geometry import Box, Index
from arrayflow.ops.labelling import faces
from arrayflow.ops.labelling.global_ids import OBJECT_BYTES, Found, GlobalIds
from arrayflow.ops.labelling.merging import Merging, scratch_name
from arrayflow.ops.labelling.tables import LAST, Column, Numbering, SourceChangedError, Table
from arrayflow.ops.watershed.terrain import SteepestDescent
from arrayflow.runtime.stage import Stage, TaskIO

if TYPE_CHECKING:
    from arrayflow.kernels.components import Painted

_PLATEAU = "plateau-"


@dataclass(eq=False, kw_only=True)
class Basins(SteepestDescent, GlobalIds):
    def stages(self, region: Box) -> list[Stage]:
        return [
            self._over_parts("descend", self._descend, (f"{_PLATEAU}table", "descent"), True, self.region.size),
            *self._plateaus.stages(),
            *self._labelling(region, (False, False), 0),
        ]

    @cached_property
    def _plateaus(self) -> Merging:
        """The merge that chooses each plateau's exit.

        Each piece of a plateau is identified by the index of its first exit. The plateau's stable id comes from the
        least of those indices, and so names the exit that the whole plateau takes.
        """
        return self._merging(Numbering(self.region, 0, True), _PLATEAU)

    @property
    def _kinds(self) -> tuple[str, ...]:
        return ("exits",)

    def _descend(self, position: Index, io: TaskIO) -> None:
        from arrayflow.kernels import descent

        part, numbering = self.parts.box(position), Numbering(self.region, 0, True)
        narrow = np.min_scalar_type((1 << descent.FLAGS + len(self._offsets)) - 1)
        links, exits = np.zeros((2, *part.shape), narrow)
        if terrain := self._terrain(part, io):
            links[...], exits[...] = terrain.of(terrain.links, part), terrain.of(terrain.exits, part)
        del terrain
        plateaus = descent.components(links, self._offsets, descent.FLAT)
        border = faces.border_of(plateaus, part, self.region, self.joined, links)

        # Find each plateau's first exit, and of the directions in which that drains keep the one with the lowest bit.
        at = np.flatnonzero(exits)
        drained, earliest = np.unique(plateaus.labels.flat[at], return_index=True)
        at, drained = at[earliest], drained - 1
        bits = exits.flat[at] & -exits.flat[at]
        keys = numbering.flat(plateaus.first, part) + LAST
        keys[drained] = numbering.flat(at, part)
        waits = border.open[drained]
        links.flat[at[~waits]] |= bits[~waits]

        keys, piece = keys[border.open], np.cumsum(border.open)[drained[waits]] - 1
        everything = np.ones(len(keys), bool)
        rows = {"first": keys, "count": ~everything, "size": np.ones(len(keys), np.int64), "open": everything}
        table = numbering.summary(rows, numbering.groups(keys, everything, part))
        io.save(scratch_name(f"{_PLATEAU}table", 0, part), {**table, **border.arrays, "pieces": keys})
        waiting = {"at": at[waits], "bits": bits[waits], "piece": piece, "open": table["open"]}
        io.save(scratch_name("descent", 0, part), {"links": links, **waiting})

    def _find(self, position: Index, io: TaskIO) -> Found:
        from arrayflow.kernels import descent

        part = self.parts.box(position)
        stored = io.load(scratch_name("descent", 0, part))
        chosen = self._plateaus.ids(position, stored["open"], io)[stored["open"]][stored["piece"]] - 1
        wins = chosen == self.numbering.flat(stored["at"], part)
        exits = {"at": stored["at"][wins], "bits": stored["bits"][wins]}
        io.save(scratch_name("exits", 0, part), exits)
        links = _opened(stored, exits)
        basins = descent.components(links, self._offsets, descent.INSIDE)
        return Found(basins, faces.border_of(basins, part, self.region, self.joined, links))

    def _find_again(self, position: Index, saved: Table, io: TaskIO) -> Painted:
        from arrayflow.kernels import descent

        stored, exits = (io.load(scratch_name(kind, 0, self.parts.box(position))) for kind in ("descent", "exits"))
        if not np.isin(exits["at"], stored["at"]).all():
            raise SourceChangedError
        return descent.components(_opened(stored, exits), self._offsets, descent.INSIDE)

    def _part_memory(self, part: Index) -> int:
        """In the worst case every second element is a minimum, also with `per` on the last axis."""
        return max(self._terrain_memory(part) + 8 * math.prod(part), math.prod(part) * (16 + OBJECT_BYTES // 2))


def _opened(stored: Table, exits: Table) -> Column:
    """The stored links of a part, with the chosen exits of its plateaus added."""
    links = np.array(stored["links"])
    links.flat[exits["at"]] |= exits["bits"]
    return links
