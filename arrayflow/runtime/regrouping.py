"""Gives each shard that is no box a task of its own, which makes all of its blocks and commits it once."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.view import View
from arrayflow.errors import PlanError
from arrayflow.formats.precomputed.morton import Morton, locate
from arrayflow.geometry import Box, Grid
from arrayflow.identity.encoding import digest
from arrayflow.runtime.stage import Shard, Stage, Task, TaskIO

MOST_BLOCKS = 2**24


def by_shard(stage: Stage) -> Stage:
    if stage.blocks is None or not stage.count or not (view := stage.task(0).writes[0][0]).volume.spec.hashing:
        return stage
    url, spec = view.volume.url, view.volume.spec
    if stage.count > MOST_BLOCKS:
        raise PlanError(
            f"the shards of {url} are hashed from {stage.count:,} blocks, over the limit of {MOST_BLOCKS:,}; "
            "raise preshift_bits, or use shards= that are boxes"
        )
    if any(n > own for n, own in zip(stage.blocks.cell, view.objects.cell, strict=True)):
        raise PlanError(f"a block would span several hashed shards of {url}; use shards= that are boxes")
    shards = _shards(view, stage.blocks)
    order = np.argsort(shards, kind="stable")
    numbers, starts = np.unique(shards[order], return_index=True)
    members, region = np.split(order, starts[1:]), view.stored_box(stage.blocks.bounds)

    def task(index: int) -> Task:
        parts = list(map(stage.task, members[index].tolist()))

        def run(io: TaskIO) -> None:
            for part in parts:
                part.run(io)

        shard = Shard(f"{numbers[index]:x}-{digest(region)[:16]}", region.shape == spec.shape)
        detail = digest([(part.box, part.detail) for part in parts])
        # The first block stands for all, since they have one key.
        return Task(
            functools.reduce(Box.hull, (part.box for part in parts)), run, parts[0].writes, (), detail, shard=shard
        )

    return replace(stage, count=len(numbers), task=task)


def _shards(view: View, blocks: Grid) -> NDArray[Any]:
    """The shard of each block."""
    spec, cells = view.volume.spec, blocks.cells
    assert spec.hashing is not None
    firsts = [np.array(start) for start in view.map.start]
    for axis, position in enumerate(np.ix_(*map(range, cells.start, cells.stop))):
        if (stored := view.map.axes[axis]) is not None:
            start = np.maximum(blocks.anchor[axis] + position * blocks.cell[axis], blocks.bounds.start[axis])
            firsts[stored] = firsts[stored] + start - view.box.start[axis]
    chunks = (np.asarray(first // size).astype(np.uint64) for first, size in zip(firsts[:3], spec.chunks, strict=False))
    ids = Morton.of(spec.shape, spec.chunks).id(*chunks)
    return locate(spec.hashing, np.broadcast_to(ids, cells.shape).reshape(-1))[0]
