"""Reads a box of a node's input with its halo, for a user's function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from arrayflow.array.halo import fill_margins, padded_parts
from arrayflow.buffers import borrow
from arrayflow.expr.node import Need, Node, Read, Reader, Values
from arrayflow.geometry import Box


class Haloed:
    """One input's block with its halo.

    Args:
        number: The input's number among those of the node that reads it.
        bounds: The whole input, in the user's coordinates.
        box: The block with its halo, in the same coordinates. It may reach beyond `bounds`.
        modes: For each axis, what lies beyond the bounds.
    """

    def __init__(self, number: int, node: Node, bounds: Box, box: Box, modes: tuple[str, ...]) -> None:
        self._number, self._node, self._bounds, self._box, self._modes = number, node, bounds, box, modes
        parts = padded_parts(bounds, box, modes)
        self._parts = [(part.shift(-first for first in bounds.start), places) for part, places in parts]
        self._room: Values | None = None

    @property
    def needs(self) -> list[Need]:
        return [(self._number, part) for part, _ in self._parts]

    @property
    def memory(self) -> int:
        """What the block takes, besides the values that are read for it."""
        node, inside = self._node, sum(part.size for part, _ in self._parts)
        # A stored input is read straight into its padded block. Any other is computed first, and copied there.
        if isinstance(node, Read):
            return node.memory(Box.of(self._box.shape)) - node.memory(Box.of((inside,)))
        return self._box.size * node.dtype.itemsize

    def read(self, read: Reader) -> list[Values]:
        """The values of the parts that lie inside the input. `block` puts them together."""
        room = self._room = borrow(self._box.shape, self._node.dtype) if isinstance(self._node, Read) else None
        return [read(self._number, part, None if room is None else room[places]) for part, places in self._parts]

    def block(self, found: Sequence[Values], constant: Any) -> Values:
        """The whole block in C order, for the function to keep or change."""
        shape, room, self._room = self._box.shape, self._room, None
        if found and found[0].shape == shape and found[0].flags.writeable and found[0].flags.c_contiguous:
            return found[0]
        block = borrow(shape, self._node.dtype) if room is None else room
        for values, (_, places) in zip(found, self._parts, strict=True):
            if not np.may_share_memory(values, block):
                block[places] = values
        fill_margins(block, self._bounds, self._box, self._modes, constant)
        return block
