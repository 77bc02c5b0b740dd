"""The operation that writes the levels of a multiscale image."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from arrayflow.array.downsampling import Downsampler
from arrayflow.array.view import View
from arrayflow.expr.mask import Mask
from arrayflow.geometry import Box, Index
from arrayflow.geometry.grid import round_up
from arrayflow.ops.blocks import BLOCK_BYTES, FEWEST_TASKS, keep_or_choose
from arrayflow.ops.cascade import Cascade
from arrayflow.ops.image import Image
from arrayflow.runtime.claims import stored_tiling
from arrayflow.runtime.operation import Operation, Part
from arrayflow.runtime.stage import Stage


@dataclass(eq=False, kw_only=True)
class Pyramid(Operation):
    """Each stage makes as many levels as a block of a good size spans. The next starts from the last of them."""

    image: Image
    steps: tuple[Index, ...]
    downsampler: Downsampler
    mask: Mask | None
    after: View | None

    @property
    def main(self) -> View:
        return self.targets[0].view if self.image.base else self.sources[0]

    @property
    def output(self) -> View:
        return super().output if self.image.base else replace(self.sources[0], producer=self)

    def claimed(self, region: Box) -> Box:
        return self.targets[0].view.stored_box(self._regions(region)[0 if self.image.base else 1])

    def affected(self, region: Box) -> Box:
        coarsest = functools.reduce(Box.coarsen, self.steps, region)
        return self.claimed(self._at_level_0(coarsest, len(self.steps)).intersect(self.main.box))

    def neighbourhood(self, region: Box) -> Box:
        boxes = self._regions(region)
        for level, target in enumerate(self.targets, 0 if self.image.base else 1):
            if target.volume.spec.hashing:  # Such a shard holds chunks from all over the volume.
                return self.claimed(self.main.box)
            objects = target.view.objects.restrict(boxes[level])
            region = region.hull(self._at_level_0(objects.cells.scale(objects.cell).shift(objects.anchor), level))
        return self.affected(region)

    def _at_level_0(self, box: Box, level: int) -> Box:
        return functools.reduce(Box.scale, self.steps[:level], box)

    def prepare(self) -> None:
        self.image.prepare()
        super().prepare()

    def finish(self) -> None:
        self.image.publish()

    def needs(self, region: Box) -> list[Part]:
        reads = self._cascade(0, len(self.steps), together=True).reads(
            self._regions(region)[0 if self.image.base else 1 :]
        )
        earlier = [(self.after, self.after.box)] if self.after else []
        return [(self.sources[0], reads), *([self.mask.needs(reads)] if self.mask else []), *earlier]

    def stages(self, region: Box) -> list[Stage]:
        regions, stages, done = self._regions(region), [], 0
        for last in self.tiling["levels"]:
            cascade = self._cascade(done, last)
            first = last + 1 - len(cascade.outputs)
            name = f"level-{last}" if first == last else f"levels-{first}-{last}"
            stages.append(
                cascade.stage(name, self.tiling[self._block_name(done, last)], regions[first : last + 1], self.budget)
            )
            done = last
        return stages

    def tile(self, given: Index | None) -> None:
        kept = (stored_tiling(self) or {}).get("levels", ())
        ends: list[int] = []
        while not ends or ends[-1] < len(self.steps):
            done = ends[-1] if ends else 0
            # Each hashed shard is written by a task of its own, so then each level has its own stage.
            last = 0 if self.scatters and self.image.base and not ends else min(done + 1, len(self.steps))
            while not self.scatters and last < len(self.steps) and self._spans(done, last + 1, given, kept):
                last += 1
            keep_or_choose(self, self._cascade(done, last).sizing(), given, self._block_name(done, last))
            ends.append(last)
            given = None
        self.tiling["levels"] = tuple(ends)

    def _spans(self, done: int, last: int, given: Index | None, kept: Index) -> bool:
        """Whether the stage that reads level `done` should go on to level `last`."""
        sizing, shorter = self._cascade(done, last).sizing(), self._cascade(done, last - 1).sizing()
        unit = sizing.unit
        if sizing.peak(unit.cell) > self.budget:
            return False
        if kept:
            return last - 1 not in kept
        if given is not None:
            block = round_up(given, self._cascade(done, done + 1).sizing().unit.cell)
            wider = round_up(block, unit.cell)
            return sizing.cut(wider) == sizing.cut(block) and sizing.peak(wider) <= self.budget
        enough = unit.count >= FEWEST_TASKS // 2 or (last - done <= 2 and unit.count > 1)
        small = math.prod(sizing.cut(unit.cell)) * sizing.itemsize <= BLOCK_BYTES
        return unit.count == shorter.unit.count or (small and (enough or done > 0))

    def _block_name(self, done: int, last: int) -> str:
        return "copy" if self.scatters and not last else f"from {done}"

    def _cascade(self, done: int, last: int, together: bool = False) -> Cascade:
        views = [self.sources[0], *(target.view for target in self.targets[self.image.base is not None :])]
        is_first = self.image.base is not None and not done
        copy = self.targets[0].view if is_first and (together or not last or not self.scatters) else None
        mask = None if done else self.mask
        return Cascade(
            views[done],
            copy,
            tuple(views[done + 1 : last + 1]),
            self.steps[done:last],
            self.downsampler,
            mask,
            None,
            is_first,
        )

    def _regions(self, region: Box) -> list[Box]:
        """What to write of each level. A reduced level gets all that the coarsest one is made from."""
        boxes = [functools.reduce(Box.coarsen, self.steps, region)]
        for step in reversed(self.steps):
            boxes.insert(0, boxes[0].scale(step))
        return [region, *(box.intersect(spec.box) for box, spec in zip(boxes[1:], self.image.specs[1:], strict=True))]
