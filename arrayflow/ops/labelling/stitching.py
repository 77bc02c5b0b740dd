"""Settles the short objects that cross faces among neighbouring parts, so that they never go up the merge tree.

An object is **short** if it lies in at most two parts along each axis, and **long** otherwise. Every part that a short
object touches sees all of it among its own neighbours, so those parts agree on it with no further exchange. The part
that has the object's first element counts it, and lends its id to the other parts.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from arrayflow.geometry import Box, Grid, Index
from arrayflow.ops.labelling.tables import ROWS, Column, SourceChangedError, Table

Load = Callable[[Box], Table]
Around = dict[Index, Table]  # the links of parts, by their offsets from the one in the middle

LOANS = ("borrower", "lender", "lent")
"""For each piece that gets its id from a neighbour: its number, that part's offset, and the piece's number there."""

# An object's reach has two bits for each joined axis: whether it lies before the middle part, and whether after.
_BEFORE, _EVERYWHERE = 0x555, 0xFFF


@dataclass(frozen=True, slots=True)
class Stitching:
    parts: Grid
    joined: tuple[bool, ...]

    def stitch(self, position: Index, load: Load) -> tuple[dict[str, Column], dict[str, Column]]:
        """Return a part's table, with edges for its long objects only, and its LOANS.

        `load` gives the result of `faces.links` for any part.
        """
        from arrayflow.kernels.components import roots

        middle = (0,) * len(position)
        around = {middle: load(self.parts.box(position))}
        own, count = around[middle], len(around[middle]["pieces"])
        for offset in itertools.product(*((0, -1, 1) if free and count else (0,) for free in self.joined)):
            if any(offset) and (box := self.parts.neighbour(position, offset)).size:
                around[offset] = load(box)

        # Number the pieces of all these parts in one sequence, starting with those of the middle part.
        counts = {offset: len(links["pieces"]) for offset, links in around.items()}
        bounds = np.cumsum([0, *counts.values()])
        starts = dict(zip(around, bounds.tolist(), strict=False))
        reach = np.repeat(np.array([self._reach(offset) for offset in around], np.int16), np.diff(bounds))
        root = roots(len(reach), *_edges(around, starts, counts, reach))
        reach = _totals(np.bitwise_or, reach, root, count)
        short = reach & (reach >> 1) & _BEFORE == 0
        size = _totals(np.add, np.concatenate([links["piece_sizes"] for links in around.values()]), root, count)
        firsts = np.concatenate([links["pieces"] for links in around.values()])
        owner = _earliest(firsts, root, count)

        table = {name: np.array(own[name]) for name in ROWS}
        borrower = np.flatnonzero(short & (owner != np.arange(count)))
        size[borrower] = -1  # No min_size is that low, so the piece counts as no object.
        table["size"][np.flatnonzero(table["open"])[short]] = size[short]
        lender = np.searchsorted(bounds, owner[borrower], side="right") - 1
        loans = borrower, np.array(list(around), np.int8)[lender], owner[borrower] - bounds[lender]

        long = ~short[own["mine"]]
        neighbours = [starts[tuple(offset)] for offset in own["offsets"].tolist()]
        theirs = firsts[(np.repeat(np.array(neighbours, np.int64), own["edges"]) + own["theirs"])[long]]
        pieces = firsts[own["mine"][long]]
        return table | {"root": pieces, "mine": pieces, "theirs": theirs}, dict(zip(LOANS, loans, strict=True))

    def piece_ids(self, position: Index, own: Table, load: Load) -> Column:
        """The id of each open piece of a part. Borrowed ids are looked up in the lenders' tables, through `load`."""
        ids, (borrower, lenders, lent) = np.array(own["piece_ids"]), (own[name] for name in LOANS)
        for offset in set(map(tuple, lenders.tolist())):
            chosen = (lenders == offset).all(axis=1)
            theirs = load(self.parts.neighbour(position, offset))["piece_ids"]
            if lent[chosen].max() >= len(theirs):
                raise SourceChangedError
            ids[borrower[chosen]] = theirs[lent[chosen]]
        return ids

    def _reach(self, offset: Index) -> int:
        steps = itertools.compress(offset, self.joined)
        return sum(((step < 0) + 2 * (step > 0)) << 2 * n for n, step in enumerate(steps))


def _edges(around: Around, starts: dict[Index, int], counts: dict[Index, int], reach: Column) -> tuple[Column, Column]:
    """The pairs of pieces that touch, each once. Those that touch a part further out are marked in `reach`."""
    left, right = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
    for here, links in around.items():
        mine, theirs, end = links["mine"] + starts[here], links["theirs"], 0
        for offset, edges, pieces in zip(
            *(links[name].tolist() for name in ("offsets", "edges", "known")), strict=True
        ):
            there, span, end = tuple(map(int.__add__, here, offset)), slice(end, end + edges), end + edges
            if there not in around:
                reach[mine[span]] = _EVERYWHERE
            elif counts[there] != pieces:
                raise SourceChangedError
            elif here < there:
                left.append(mine[span])
                right.append(theirs[span] + starts[there])
    return np.concatenate(left), np.concatenate(right)


def _totals(combine: np.ufunc, values: Column, root: Column, count: int) -> Column:
    """For each of the first `count` pieces, combine the `values` of all the pieces of its object."""
    totals = values[:count].copy()
    (others,) = np.nonzero((root < count) & (root != np.arange(len(root), dtype=np.int32)))
    combine.at(totals, root[others], values[others])
    return totals[root[:count]]


def _earliest(firsts: Column, root: Column, count: int) -> Column:
    """For each of the first `count` pieces, the piece of its object that has the first element."""
    least, (ours,) = _totals(np.minimum, firsts, root, count), np.nonzero(root < count)
    earliest = ours[firsts[ours] == least[root[ours]]]
    found = np.zeros(count, np.int64)
    found[root[earliest]] = earliest
    return found[root[:count]]
