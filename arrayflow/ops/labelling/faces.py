"""The faces that a block shares with its neighbours, and which pieces touch across them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from arrayflow.geometry import Box, Grid, Index
from arrayflow.ops.labelling.tables import ROWS, Column, Table

if TYPE_CHECKING:
    from arrayflow.kernels.components import Components, Painted

LINKS = ("pieces", "piece_sizes", "offsets", "edges", "known", "mine", "theirs")


class Border(NamedTuple):
    """What the neighbours of a part need to know about its pieces."""

    open: Column  # for each piece, whether a neighbour sees it
    arrays: dict[str, Column]  # saved in the part's table; their labels number the open pieces from 1

    @classmethod
    def of(cls, count: int, planes: Table) -> Border:
        """The border of a part with `count` pieces, from the arrays of their labels that the neighbours see."""
        touched = np.zeros(count + 1, bool)
        for plane in planes.values():
            touched[plane if count else 0] = True
        touched[0] = False
        renumbered = np.cumsum(touched, dtype=np.uint32)
        return cls(touched[1:], {name: renumbered[each] if count else np.array(each) for name, each in planes.items()})


class Side(NamedTuple):
    box: Box
    table: Table


Pairs = tuple[Column, Column]
Pairing = Callable[[Side, Side, Index, list[Index]], Pairs]
"""Takes two parts, the direction from the first to the second, and the offsets to an element's neighbours. Returns two
arrays that pair the open pieces of the first with those of the second that belong to the same object, counted from 0.
Swapping the parts must give the same pairs.
"""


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


def surface(part: Index, domain: Index, joined: Sequence[bool]) -> int:
    """An upper bound on the number of elements on the faces that a part shares with its neighbours."""
    sides = zip(part, domain, joined, strict=True)
    return sum(2 * math.prod(part) // n for n, whole, free in sides if free and 0 < n < whole)


def border_of(
    pieces: Components | Painted, block: Box, domain: Box, joined: Sequence[bool], links: Column | None = None
) -> Border:
    """The labels on a block's shared faces. With a watershed's `links`, only linked elements count as touching."""
    numbers, shared = np.arange(1, len(pieces.first) + 1, dtype=np.uint32), dict(shared_faces(block, domain, joined))
    relative = tuple(-start for start in block.start)
    border = Border.of(len(numbers), {name: pieces.paint(numbers, box.shift(relative)) for name, box in shared.items()})
    if links is not None:
        border.arrays.update({f"links {name}": links[box.within(block)] for name, box in shared.items()})
    return border


def touching(own: Side, other: Side, direction: Index, offsets: list[Index]) -> Pairs:
    """The usual Pairing: pieces that touch across a face, an edge or a corner.

    If the tables have `values`, as with `multilabel`, the two pieces must also have the same value.
    """
    from arrayflow.kernels.descent import FLAGS

    axis = next(axis for axis, step in enumerate(direction) if step)
    (near_name, near_box), (far_name, far_box) = (
        face(own.box, axis, direction[axis]),
        face(other.box, axis, -direction[axis]),
    )
    near, far = own.table[near_name], other.table[far_name]
    near_links, far_links = own.table.get(f"links {near_name}"), other.table.get(f"links {far_name}")
    pairs = []
    for k, offset in enumerate(offsets):
        if all(step in (0, move) for step, move in zip(direction, offset, strict=True)):
            reached = near_box.shift(offset).intersect(far_box)
            here, there = reached.shift(-move for move in offset).within(near_box), reached.within(far_box)
            a, b = near[here].reshape(-1), far[there].reshape(-1)
            joins = (a > 0) & (b > 0)
            if near_links is None or far_links is None:
                joins[1:] &= (a[1:] != a[:-1]) | (b[1:] != b[:-1])  # Drop repeats early; most are consecutive.
            else:
                linked = near_links[here] >> FLAGS + k | far_links[there] >> FLAGS + len(offsets) - 1 - k
                joins &= linked.reshape(-1) & 1 != 0
            pairs.append(a[joins].astype(np.int64) << 32 | b[joins])
    a, b = unpaired(np.unique(np.concatenate(pairs)))
    equal = own.table["values"][a] == other.table["values"][b] if "values" in own.table else slice(None)
    return a[equal], b[equal]


def unpaired(packed: Column) -> Pairs:
    """Split each 64-bit number into the two labels in its halves, and count them from 0 instead of 1."""
    return (packed >> 32) - 1, (packed & 0xFFFFFFFF) - 1


def links(
    blocks: Grid, position: Index, offsets: list[Index], load: Callable[[Box], Table], pairing: Pairing
) -> dict[str, Column]:
    """Find which pieces of one block are joined to which pieces of its neighbours.

    The result has the block's table. For each neighbour that it touches, it also has that neighbour's offset, the
    number of `edges` to it, and how many open pieces it was `known` to have. Each edge is a pair of piece numbers: one
    in `mine`, and one in `theirs`.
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
        a, b = pairing(Side(block, own), Side(neighbour, other), direction, offsets)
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
