"""Joins and numbers objects in a tree of boxes, so that no task has to see all objects.

An object is identified by the flat index of its first element. It is **open** in a box if it may continue outside that
box, and **finished** otherwise.

On the way up, each box hands its parent a table that is sorted by those indices. It has a row for each open object, and
between them rows that only count finished objects. On the way down, the row of an open object gets back that object's
id, and a counting row gets the first id of the objects that it counts.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import ConflictError
from arrayflow.geometry import Box

Column = NDArray[Any]
Table = Mapping[str, Column]

ROWS = ("first", "count", "size", "open")

LAST = 2**62
"""Adding this to the index that identifies a piece sorts it after the other pieces of its object."""

EDGES = ("root", "mine", "theirs")
"""The columns of an edge. The pieces `mine` and `theirs` touch across two blocks, and `root` is the object that `mine`
belongs to so far. Both blocks list the edge.
"""


@dataclass(frozen=True, slots=True)
class Numbering:
    domain: Box
    min_size: int
    stable: bool

    def flat(self, indices: Column, box: Box) -> Column:
        """Convert flat indices in `box` to flat indices in the domain."""
        result, rest, stride = np.zeros_like(indices), indices, 1
        for axis in reversed(range(box.ndim)):
            rest, index = np.divmod(rest, box.shape[axis])
            result += (index + (box.start[axis] - self.domain.start[axis])) * stride
            stride *= self.domain.shape[axis]
        return result

    def inside(self, flat: Column, box: Box) -> Column:
        """Whether each flat index of the domain lies in `box`."""
        found, flat = np.ones(len(flat), bool), flat % LAST
        relative = box.shift(-start for start in self.domain.start)
        for axis in reversed(range(box.ndim)):
            flat, index = np.divmod(flat, self.domain.shape[axis])
            found &= (index >= relative.start[axis]) & (index < relative.stop[axis])
        return found

    def groups(self, first: Column, open: Column, box: Box) -> Column:
        """For each object of a box, or each row of its children's tables, the row of the box's table that it joins."""
        if self.stable:
            return np.where(open, np.cumsum(open), 0)  # Order does not matter, so row 0 counts all finished objects.
        # Finished objects share a row if no element of another box comes between them.
        cut = max((a for a in range(box.ndim) if box.shape[a] < self.domain.shape[a]), default=0)
        stretch = first // math.prod(self.domain.shape[cut:])
        begins = np.zeros(len(first), bool)
        begins[1:] = open[1:] | open[:-1] | (stretch[1:] != stretch[:-1])
        return np.cumsum(begins)

    def summary(self, rows: Table, groups: Column) -> dict[str, Column]:
        """The table that a box hands to its parent, with one row for each group of `rows`."""
        length, open = int(groups.max(initial=-1)) + 1, rows["open"]
        table = {name: np.zeros(length, bool if name == "open" else np.int64) for name in ROWS}
        np.add.at(table["count"], groups, rows["count"])
        if self.stable:
            table["first"][:1] = -1
        else:
            table["first"] = rows["first"][np.searchsorted(groups, np.arange(length))]
        for name in ("first", "size", "open"):
            table[name][groups[open]] = rows[name][open]
        return table

    def merge(self, children: Sequence[Table], box: Box) -> tuple[dict[str, Column], dict[str, Column]]:
        """Join the objects of a box's children. Gives the table for its parent, and what `hand_down` needs."""
        from arrayflow.kernels.components import roots

        joined = {name: np.concatenate([child[name] for child in children]) for name in (*ROWS, *EDGES)}
        order = np.argsort(joined["first"], kind="stable")
        first, count, size, was_open = (joined[name][order] for name in ROWS)
        rows, mine, theirs = np.searchsorted(first, joined["root"]), joined["mine"], joined["theirs"]

        inner = self.inside(theirs, box)
        by_piece = np.argsort(mine)
        partners = by_piece[np.searchsorted(mine, theirs[inner], sorter=by_piece).clip(max=max(len(mine) - 1, 0))]
        if not np.array_equal(mine[partners], theirs[inner]):
            raise SourceChangedError
        root = roots(len(first), rows[inner], rows[partners])

        total = np.zeros_like(size)
        np.add.at(total, root, size)
        open = np.zeros(len(first), bool)
        open[root[rows[~inner]]] = True
        finished = (root == np.arange(len(first))) & ~open & (total >= self.min_size)
        merged = {"first": first, "count": np.where(was_open, finished, count), "size": total, "open": open}
        groups = self.groups(first, open, box)
        table = self.summary(merged, groups)
        table |= {"root": first[root[rows[~inner]]], "mine": mine[~inner], "theirs": theirs[~inner]}
        lengths = np.array([len(child["open"]) for child in children])
        del merged["size"]
        return table, merged | {
            "groups": groups,
            "was_open": was_open,
            "root": root,
            "order": order,
            "lengths": lengths,
        }

    def start(self, table: Table) -> Column:
        """The first id for each row of the table at the top of the tree, which covers the whole domain."""
        ids: Column = 1 + np.cumsum(table["count"]) - table["count"]
        return ids

    def ids(self, rows: Table, groups: Column, given: Column) -> Column:
        """The id of each of `rows`, or for a counting row its first id. An object below `min_size` gets 0.

        `given` has the ids that the parent gave to the groups of those rows.
        """
        count, open = rows["count"], rows["open"]
        if self.stable:
            ids = np.where(open, given[groups], rows["first"] + 1)
        else:
            before = np.cumsum(count) - count
            ids = (given - before[np.searchsorted(groups, np.arange(len(given)))])[groups] + before
        return np.where(open | (count > 0), ids, 0)

    def hand_down(self, merged: Table, given: Column) -> list[Column]:
        """Turn the ids that a box was `given` into the ids for the rows of each child's table."""
        ids = self.ids(merged, merged["groups"], given)[merged["root"]]
        if self.stable:
            ids *= merged["was_open"]  # A child's ids then change only when one of its own objects does.
        unsorted = np.empty_like(ids)
        unsorted[merged["order"]] = ids
        return np.split(unsorted, np.cumsum(merged["lengths"])[:-1])


class SourceChangedError(ConflictError):
    def __str__(self) -> str:
        return "the source changed during the run; run the plan again"
