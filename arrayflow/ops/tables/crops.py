"""The operation that cuts out each labelled object as a row of samples."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from arrayflow.errors import ConfigError
from arrayflow.expr.mask import masked
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.sizes import format_bytes
from arrayflow.ops.labelling.merging import scratch_name
from arrayflow.ops.tables.measure import Measure
from arrayflow.ops.tables.samples import SamplesTarget
from arrayflow.runtime.operation import Part
from arrayflow.runtime.stage import Cost, Stage, Task, TaskIO
from arrayflow.samples.schema import Field

_BATCH_ROWS = 4096


@dataclass(eq=False, kw_only=True)
class Crops(Measure):
    """It measures the objects, and then each of as many tasks as there are blocks cuts out an equal share of them."""

    table: SamplesTarget
    margin: Index

    def needs(self, region: Box) -> list[Part]:
        return super().needs(region.grow(self.margin).intersect(self.table.box))

    def finish(self) -> None:
        """Nothing lists its folders."""

    def stages(self, region: Box) -> list[Stage]:
        *measuring, last = super().stages(region)
        blocks, size = self._tree[0], sum(self.region.size * view.dtype.itemsize for view in self.inputs)

        def publish(io: TaskIO) -> None:
            self.table.publish((scratch_name("samples", 0, box) for box in blocks), "crops", io)

        commit = Task(self.region, publish, tabulates=self.region, detail=(self._detail, blocks))
        return [
            *measuring,
            replace(last, name=f"merge-{len(measuring)}"),
            Stage("crop", blocks.count, partial(self._cropping, blocks), Cost(blocks.cell, None, size)),
            Stage("commit", 1, lambda _: commit, Cost(self.region.shape, None, requests=blocks.count)),
        ]

    @property
    def _measured(self) -> tuple[Any, ...]:
        return self.inputs[:1]

    @property
    def _writes_rows(self) -> bool:
        return False

    def _cropping(self, blocks: Grid, index: int) -> Task:
        box, name = blocks[index], scratch_name("samples", 0, blocks[index])

        def run(io: TaskIO) -> None:
            from arrayflow.ops.tables import pages

            rows = pages.share(
                scratch_name("rows", len(self._tree) - 1, self.region), self._none, self._page, index, blocks.count, io
            )
            objects = (each for page in rows for each in self.columns.objects(page))
            self.table.write(self._samples(objects, io), self._field, name, io)

        return Task(box, run, tabulates=box, saves=(name,), detail=(self._detail, blocks))

    def _samples(self, objects: Iterator[tuple[int, Box]], io: TaskIO) -> Iterator[tuple[str, Mapping[str, Any]]]:
        each = 4 * sum(view.dtype.itemsize + view.cast_bytes + 1 for view in self.inputs)
        most = self.budget // each
        batch: list[tuple[int, Box]] = []
        held = 0
        for label, own in objects:
            box = own.grow(self.margin).intersect(self.table.box)
            if box.size > most:
                raise ConfigError(
                    f"the crop {box} of label {label} needs memory='{format_bytes(box.size * each)}'; "
                    "pass that, crop a coarser level, or drop the label with relabel"
                )
            if held + box.size > most or len(batch) == _BATCH_ROWS:
                yield from self._cut(batch, most, io)
                batch, held = [], 0
            batch.append((label, box))
            held += box.size
        yield from self._cut(batch, most, io)

    def _cut(self, batch: list[tuple[int, Box]], most: int, io: TaskIO) -> list[tuple[str, Mapping[str, Any]]]:
        """Crops that start in one chunk are read together."""
        chunks, per, rows = self.inputs[0].chunks, self.columns.per, dict[int, dict[str, Any]]()
        cells = sorted((chunks.restrict(box).cells.start, number) for number, (_, box) in enumerate(batch))
        for _, group in itertools.groupby(cells, lambda each: each[0]):
            numbers = [number for _, number in group]
            for some in [numbers] if self._hull(batch, numbers).size <= most else [[number] for number in numbers]:
                hull = self._hull(batch, some)
                labels, *image = (view.read(hull, io.ctx) for view in self.inputs)
                if self.mask:
                    keep = self.mask.keep(hull, io.ctx)
                    labels = masked(labels, np.zeros((), bool) if keep is None else keep, 0)
                for number in some:
                    (label, box), place = batch[number], batch[number][1].within(hull)
                    rows[number] = {
                        "label": label,
                        "box": np.array([*box.start, *box.stop]),
                        "mask": (labels[place] == label).squeeze(per),
                    }
                    rows[number] |= {"image": image[0][place].squeeze(per).copy()} if image else {}
        return [(f"label {label}", rows[number]) for number, (label, _) in enumerate(batch)]

    @staticmethod
    def _hull(batch: list[tuple[int, Box]], numbers: list[int]) -> Box:
        return functools.reduce(Box.hull, (batch[number][1] for number in numbers))

    def _field(self, name: str, value: Any) -> Field:
        if name in ("mask", "image"):
            return Field(name, ndim=value.ndim)
        return (
            Field("bbox", "int64")
            if name == "box"
            else Field("class_label", "int64" if self.inputs[0].dtype != np.uint64 else "uint64")
        )
