"""The faces that a block shares with its neighbours, and which pieces touch across them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from arrayflow.geometry import Box, Grid, Index
from arrayflow.plan.segment.tables import ROWS, Column, Table

LINKS = ("pieces", "piece_sizes", "offsets", "edges", "known", "mine", "theirs")


def face(block: Box, axis: int, side: int) -> tuple[str, Box]:
    """The name and box of a block's outermost elements on the side -1 or 1."""
    at = block.start[axis] if side < 0 else block.stop[axis] - 1
    return f"face {axis} {side}", block.with_axis(axis, at, at + 1)


def shared_faces(block: Box, domain: Box, joined: Sequence[bool]) -> Iterator[tuple[str, Box]]:
    for axis in (axis for axis, free in enumerate(joined) if free):
        if block.start[axis] > domain.start[axis]:
            yield face(block, axis, -1)
        if block.stop[axis] < domain.stop[axis]:
            yield face(block, axis, 1)


def links(blocks: Grid, position: Index, offsets: list[Index], load: Callable[[Box], Table]) -> dict[str, Column]:
    """Which pieces of one block touch which of its neighbours', across faces, edges and corners.

    The result has the block's table, and for each neighbour that it touches: its offset, the number of `edges` to it
    and how many pieces it was `known` to have. An edge is the numbers of two pieces, `mine` and `theirs`.

    What `load` gives for a block has its faces, whose values count from 1 into `pieces`, and for a multilabel
    source the `values` of those pieces.
    """
    block = blocks.box(position)
    own = load(block)
    pieces = own["pieces"]
    mine, theirs, touched, known = [], [], [], []
    for direction in offsets if len(pieces) else ():
        neighbour = blocks.neighbour(position, direction)
        if not neighbour.size:
            continue
        other = load(neighbour)
        axis = next(axis for axis, step in enumerate(direction) if step)
        (near_name, near_box), (far_name, far_box) = (
            face(block, axis, direction[axis]),
            face(neighbour, axis, -direction[axis]),
        )
        near, far = own[near_name], other[far_name]
        pairs = []
        for offset in offsets:
            if all(step in (0, move) for step, move in zip(direction, offset, strict=True)):
                reached = near_box.shift(offset).intersect(far_box)
                a = near[reached.shift(-move for move in offset).within(near_box)].reshape(-1)
                b = far[reached.within(far_box)].reshape(-1)
                touching = (a > 0) & (b > 0)
                touching[1:] &= (a[1:] != a[:-1]) | (b[1:] != b[:-1])  # Most repeats are side by side.
                pairs.append(a[touching].astype(np.int64) << 32 | b[touching])
        unique = np.unique(np.concatenate(pairs))
        a, b = (unique >> 32) - 1, (unique & 0xFFFFFFFF) - 1
        if "values" in own:
            equal = own["values"][a] == other["values"][b]
            a, b = a[equal], b[equal]
        if len(a):
            mine.append(a)
            theirs.append(b)
            touched.append(direction)
            known.append(len(other["pieces"]))
    rows = {name: own[name] for name in ROWS}
    return rows | {
        "pieces": pieces,
        "piece_sizes": rows["size"][rows["open"]],
        "offsets": np.array(touched, np.int8),
        "edges": np.array(list(map(len, mine)), np.int64),
        "known": np.array(known, np.int64),
        "mine": np.concatenate([pieces[:0], *mine]).astype(np.int32),
        "theirs": np.concatenate([pieces[:0], *theirs]).astype(np.int32),
    }
