"""Evaluates boxes of nodes, with each shared node computed once, and says beforehand what that takes."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from arrayflow.array.io_context import IOContext
from arrayflow.array.view import Part
from arrayflow.errors import ConfigError
from arrayflow.expr.elementwise import Fused, fused
from arrayflow.expr.node import Node, Read, Values, ordered
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.estimates import Costs
from arrayflow.identity.encoding import digest

Wanted = Sequence[tuple[Node, Box]]
_Purpose = Literal["listing", "estimate", "evaluation"]

_MOST_NESTED = 48  # Evaluation recurses, so nodes this far apart are computed ahead.
_NEIGHBOURS = 8


@dataclass(eq=False, slots=True)
class _Block:
    """One box of one node, which is computed once for all that ask for a part of it."""

    node: Node
    box: Box
    uses: int = 0
    streams: bool = False  # whether each of its reads is an evaluation of its own
    inputs: list[_Block] = field(default_factory=list)
    values: Values | None = None


class Graph:
    """All the nodes under some roots, with the runs of elementwise ones fused."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.nodes = fused(ordered(roots), roots)
        self.leaves = [node for node in self.nodes if isinstance(node, Read)]
        self.memo: dict[object, Any] = {}
        self._numbers = {node.key: number for number, node in enumerate(self.nodes)}
        self._ahead, depths = set[str](), dict[str, int]()
        for node in self.nodes:
            depths[node.key] = (1 + max((depths[each.key] for each in node.inputs), default=0)) % _MOST_NESTED
            if not depths[node.key]:
                self._ahead.add(node.key)

    def evaluate(
        self, wanted: Wanted, ctx: IOContext, out: Values | None = None, given: dict[str, Values] | None = None
    ) -> Iterator[Values]:
        """The values of each box, worked out when it is taken. `given` has, by key, those of leaves not to read."""
        evaluation = _Evaluation(self, self._blocks(wanted, "evaluation"), ctx, given or {})
        for blocks in reversed([blocks for key, blocks in evaluation.blocks.items() if key in self._ahead]):
            for block in blocks:
                evaluation.hold(block)
        for node, box in wanted:
            yield evaluation.values(node, box, out)

    def peak(self, wanted: Wanted, free: Container[str] = ()) -> int:
        """The most bytes that `evaluate` holds, besides what one read of a store takes. Nodes in `free` take none."""
        live = peak = 0
        for blocks in reversed(self._blocks(wanted, "estimate").values()):
            for block in blocks:
                if block.node.key not in free:
                    peak = max(peak, live + block.node.memory(block.box))
                    live += block.node.result_bytes(block.box)
                for each in block.inputs:
                    each.uses -= 1
                    live -= 0 if each.uses or each.node.key in free else each.node.result_bytes(each.box)
        return peak

    @property
    def read_overhead(self) -> int:
        return max((leaf.view.volume.read_overhead for leaf in self.leaves), default=0)

    def reads(self, wanted: Wanted) -> list[Part]:
        """The boxes of views that it reads, in their own coordinates."""
        blocks = (block for blocks in reversed(self._blocks(wanted).values()) for block in blocks)
        return [(b.node.view, b.box.shift(b.node.view.box.start)) for b in blocks if isinstance(b.node, Read)]

    def reach(self, wanted: Wanted) -> list[Part]:
        """`reads`, with an empty box of each leaf too, so that a plan knows of all the steps before it."""
        return [
            *self.reads(wanted),
            *((leaf.view, Box(leaf.view.box.start, leaf.view.box.start)) for leaf in self.leaves),
        ]

    def cost(self, wanted: Wanted) -> Costs:
        """The bytes, before compression, and the requests that it takes of each array."""
        found: Costs = {}
        for view, box in self.reads(wanted):
            for kind, amount in zip(("bytes", "requests"), view.cost(Grid.over(box, box.shape)), strict=True):
                found[view.volume.identity, kind] = found.get((view.volume.identity, kind), 0) + amount
        return found

    def geometry(self, wanted: Wanted) -> str:
        """A hash of the boxes that each node computes. It changes where a new shape or index changes the values."""
        blocks = (block for blocks in self._blocks(wanted).values() for block in blocks)
        return digest([(self._numbers[each.node.key], each.box, each.node.detail(each.box)) for each in blocks])

    def _blocks(self, wanted: Wanted, purpose: _Purpose = "listing") -> dict[str, list[_Block]]:
        """What to compute of each node, by its key, with readers before their inputs. It visits no other node."""
        asked: dict[str, list[tuple[Box, _Block | None]]] = {}
        pending: list[int] = []

        def ask(node: Node, box: Box, reader: _Block | None) -> None:
            if box.size:
                if node.key not in asked:
                    heapq.heappush(pending, -self._numbers[node.key])
                asked.setdefault(node.key, []).append((box, reader))

        for node, box in wanted:
            ask(node, box, None)
        found = {}
        while pending:
            node = self.nodes[-heapq.heappop(pending)]
            found[node.key] = _merged(node, asked.pop(node.key))
            for block in found[node.key]:
                needs = (node.costliest_needs if purpose == "estimate" else node.needs)(block.box)
                block.streams = node.streams and len(needs) > 1 and purpose == "evaluation"
                for number, part in () if block.streams else needs:
                    ask(node.inputs[number], part, block)
        return found


def _merged(node: Node, requests: list[tuple[Box, _Block | None]]) -> list[_Block]:
    """Boxes that overlap so much that one box around them is no more work become one block."""
    blocks: list[_Block] = []
    for box, reader in sorted(requests, key=lambda each: (each[0].start, -each[0].size)):
        near = (each for each in blocks[: -_NEIGHBOURS - 1 : -1] if each.box.hull(box).size <= each.box.size + box.size)
        if (block := next(near, None)) is None:
            blocks.append(block := _Block(node, box))
        else:
            block.box = block.box.hull(box)
        block.uses += 1
        if reader:
            reader.inputs.append(block)
    return blocks


class _Evaluation:
    def __init__(self, graph: Graph, blocks: dict[str, list[_Block]], ctx: IOContext, given: dict[str, Values]) -> None:
        self.graph, self.blocks, self.ctx, self.memo, self._given = graph, blocks, ctx, graph.memo, given

    def values(self, node: Node, box: Box, out: Values | None = None, among: Sequence[_Block] = ()) -> Values:
        if not box.size:
            return np.empty(box.shape, node.dtype)
        candidates = among or self.blocks.get(node.key, ())
        block = next((each for each in candidates if each.node.key == node.key and each.box.contains(box)), None)
        if block is None:
            raise ConfigError(f"a node read {box} of {node.name}, which its needs() does not list; add it there")
        block.uses -= 1
        if block.values is None and block.uses <= 0 and block.box == box:
            return self._computed(block, out)
        values: Values = self.hold(block)[box.within(block.box)]
        if block.uses <= 0:
            block.values = None
        return values

    def hold(self, block: _Block) -> Values:
        if block.values is None:
            block.values = self._computed(block, None).view()
            block.values.flags.writeable = False
        return block.values

    def _computed(self, block: _Block, out: Values | None) -> Values:
        node, box = block.node, block.box
        self.ctx.check()
        if isinstance(node, Read):
            return self._given[node.key].copy() if node.key in self._given else node.values(box, self.ctx, out)
        reader = _Reader(self, block)
        values = np.asarray(node.compute(box, reader, out) if isinstance(node, Fused) else node.compute(box, reader))
        if values.shape != box.shape or (values.dtype != node.dtype and node.casts_result):
            raise ConfigError(
                f"the node {node.name} gave {values.dtype} of shape {values.shape} for a box of shape {box.shape}; "
                f"its compute() must return that shape, and {node.dtype}"
            )
        return values


class _Reader:
    def __init__(self, evaluation: _Evaluation, block: _Block) -> None:
        self.ctx, self.memo, self._evaluation, self._block = evaluation.ctx, evaluation.memo, evaluation, block

    def __call__(self, number: int, box: Box, out: Values | None = None) -> Values:
        node = self._block.node.inputs[number]
        if self._block.streams:
            return next(self._evaluation.graph.evaluate([(node, box)], self.ctx, out))
        return self._evaluation.values(node, box, out, self._block.inputs)


def placings(shape: Index, bounds: Box) -> list[Box]:
    """A block of this shape at the start, in the middle and at the end of `bounds`, which counts from zero."""
    shape = tuple(map(min, shape, bounds.shape))
    room = [n - own for n, own in zip(bounds.shape, shape, strict=True)]
    middle = tuple(n // 2 // (own or 1) * own or n // 2 for n, own in zip(room, shape, strict=True))
    return [Box.of(shape, start) for start in dict.fromkeys([(0,) * len(shape), middle, tuple(room)])]
