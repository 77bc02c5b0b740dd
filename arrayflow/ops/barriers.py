"""Decides where an expression has barriers: results that are stored in scratch before anything reads them.

Everything between two barriers is fused, and runs as one task for each block.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from arrayflow.array.specs import derive_spec
from arrayflow.array.view import View
from arrayflow.errors import PlanError
from arrayflow.expr.graph import Graph
from arrayflow.expr.node import Node, Read, cell_shape, count, ordered, with_item, with_whole_axes
from arrayflow.expr.reducing import Reduce, extended
from arrayflow.expr.volume import Computed, attributes_of, best_block, peak_of
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Frame, Grid, Index
from arrayflow.identity.encoding import Named, digest
from arrayflow.ops.blocks import BLOCK_BYTES, FEWEST_TASKS
from arrayflow.ops.copy import copying
from arrayflow.ops.partials import WritePartials
from arrayflow.runtime.intermediate import intermediate_target, named
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.target import Target

_FEW_BLOCKS = 8
_FREE_SCRATCH = 2**24  # Partial results may take this much, or else a sixteenth of what they are made from.
_MOST_HALO_WORK = 2
_PIECE_BYTES = 2**17
_MOST_CELLS = 1024  # Each is a request and an entry in a receipt, however small it is.


class Barriers:
    """Plans the expressions of one call of a builder, so that what they share is stored once.

    Args:
        budget: The memory of one task.
        is_lasting: False if the results will not be kept, so that there is no rerun to make cheap.
    """

    def __init__(self, budget: int, is_lasting: bool = True) -> None:
        self.budget, self.is_lasting = budget, is_lasting
        self._shares_reads = False
        self._planned: dict[str, Node] = {}
        self._kept: dict[str, Node] = {}

    def share_reads(self, nodes: Sequence[Node], has_others: bool = False) -> None:
        """Prepare for these results to be stored together. Only split reductions can share a read across shapes."""
        kinds = {(node.shape, *{each.axes for each in ordered([node]) if isinstance(each, Reduce)}) for node in nodes}
        self._shares_reads = len(kinds) + has_others > 1

    def view(self, node: Node, attributes: Mapping[str, Any] | None = None, spec: Spec | None = None) -> View:
        """The expression as a source for any operation."""
        own = attributes_of(node) if attributes is None else attributes
        return View.of(Computed(self.plan(node), self.budget, spec or node.spec, own))

    def plan(self, node: Node) -> Node:
        for each in ordered([node], lambda each: each.key in self._planned):
            if each.key not in self._planned:
                inputs = [self._planned[source.key] for source in each.inputs]
                made = each.with_inputs([self._kept.get(source.key, source) for source in inputs])
                self._planned[each.key] = made = made.planned(self) if made.box.size else made
                self._planned.setdefault(made.key, made)
        return self._planned[node.key]

    def fits(self, node: Node, shape: Index | None = None) -> bool:
        graph = Graph([node])
        return peak_of(node, graph, shape or node.grid.cell) + graph.read_overhead <= self.budget // 2

    def wants_blocks(self, count: int) -> bool:
        return self.is_lasting and count < _FEW_BLOCKS

    def bears_halo(self, node: Node) -> bool:
        if node.halo == node.own_halo:
            return True
        block = best_block(node, Graph([node]), self.budget // 2)

        def work(halo: Index) -> float:
            return math.prod(
                min(n + 2 * h, whole) / min(n, whole) for n, h, whole in zip(block, halo, node.shape, strict=True)
            )

        is_small = node.box.size * node.density <= BLOCK_BYTES
        return self.fits(node) and (is_small or work(node.halo) <= _MOST_HALO_WORK * work(node.own_halo))

    def splits(self, reduction: Reduce) -> bool:
        domain, axes = reduction.domain, reduction.axes
        if count(domain.bounds.shape, axes) <= 1:
            return False
        if not self.fits(reduction):
            return True
        slab = self.slab_of(reduction)
        is_cheap = self._is_cheap(reduction, slab)
        if self._shares_reads and is_cheap and reduction.inputs[0].ndim == len(slab):
            return True
        is_large = math.prod(cell_shape(reduction.grid)) * reduction.density > 2 * BLOCK_BYTES
        is_large = is_large or count(domain.cells.shape, axes) > _MOST_CELLS
        is_cut = any(slab[axis] < domain.bounds.shape[axis] for axis in axes)
        is_merge = reduction.inputs[0].ndim > len(slab)
        return is_cut and is_cheap and (is_large or (self.wants_blocks(reduction.grid.count) and not is_merge))

    def slab_of(self, reduction: Reduce) -> Index:
        """Blocks that are worth a task, and then longer along the reduced axes until their states are few enough."""
        domain, halo = reduction.domain, reduction.domain_halo
        shape, slab = domain.bounds.shape, tuple(max(n, 1) for n in cell_shape(domain))
        density = max(each.density * math.prod(each.shape[len(shape) :]) for each in reduction.inputs[:1])
        fewest, most = (_FEW_BLOCKS, 2 * BLOCK_BYTES) if any(halo) else (FEWEST_TASKS, BLOCK_BYTES)
        fewest = 1 if reduction.inputs[0].ndim > len(shape) else fewest

        def doubled(axes: Sequence[int]) -> Index | None:
            growing = [axis for axis in reversed(axes) if slab[axis] < shape[axis]]
            axis = min(growing, key=lambda axis: slab[axis] / domain.cell[axis], default=None)
            return None if axis is None else with_item(slab, axis, 2 * slab[axis])

        def state_bytes(block: Index) -> int:
            own = (n for axis, n in enumerate(map(min, block, shape)) if axis not in reduction.axes)
            return math.prod(own) * reduction.reducer.state_bytes

        while state_bytes(slab) > self.budget // 16 and (
            others := [a for a, n in enumerate(slab) if n > 1 and a not in reduction.axes]
        ):
            axis = max(others, key=slab.__getitem__)
            slab = with_item(slab, axis, -(-slab[axis] // 2))
        while larger := doubled(range(len(shape))):
            is_small = math.prod(map(min, larger, shape)) * density <= most and state_bytes(larger) <= self.budget // 16
            is_small = is_small and Box.of(tuple(map(min, larger, shape))).coarsen(domain.cell).size <= _MOST_CELLS
            if not is_small or Grid.over(domain.bounds, larger).count < fewest:
                break
            slab = larger
        while (not self._is_cheap(reduction, slab) or count(slab, reduction.axes) < 2) and (
            larger := doubled(reduction.axes)
        ):
            slab = larger
        return slab

    def keep(self, node: Node, reason: str, chunks: Index | None = None) -> Node:
        if node.key in self._kept and not chunks:
            return self._kept[node.key]
        key = digest(node.key, chunks, self.budget)
        operation = self.writing(node, _main_operation(node), lambda spec: intermediate_target(spec, key), chunks)
        read = Read(named(operation, reason))
        return read if chunks else self._kept.setdefault(node.key, read)

    def keep_rows(self, node: Node, axes: Index, reason: str, copies: int) -> Node | None:
        rows = list(cell_shape(with_whole_axes(node.grid, axes)))
        while math.prod(rows) * copies * node.dtype.itemsize > self.budget // 8:
            if not (others := [axis for axis, n in enumerate(rows) if axis not in axes and n > 1]):
                return None
            longest = max(others, key=rows.__getitem__)
            rows[longest] = -(-rows[longest] // 2)
        # If slabs of the source can be cut into pieces that are not tiny, storing those is the whole rechunk.
        slab = cell_shape(node.grid)
        for axis in axes:
            while slab[axis] < rows[axis] and 2 * math.prod(slab) * node.density <= min(BLOCK_BYTES, self.budget // 8):
                slab = with_item(slab, axis, 2 * slab[axis])
        pieces = tuple(map(min, slab, rows))
        return self.keep(node, reason, pieces if math.prod(pieces) * node.dtype.itemsize >= _PIECE_BYTES else (*rows,))

    def writing(
        self, node: Node, name: str, target: Callable[[Spec], Target], chunks: Index | None = None
    ) -> Operation:
        """The operation that stores a planned node in an array that nobody else sees."""
        compression = None if node.dtype.kind in "fc" else "zstd:1"  # Computed floats hardly shrink.
        own = target(_private(node.spec, chunks or chunks_for(node, self.budget), compression))
        with _naming(node):
            return copying(View.of(Computed(node, self.budget)), rounding=False, **self._fields(name, own))

    def keep_states(self, reduction: Reduce, reason: str, slab: Index | None = None) -> Node:
        reducer, slab = reduction.reducer, slab or self.slab_of(reduction)
        factors = tuple(n if axis in reduction.axes else 1 for axis, n in enumerate(slab))
        shape = Box.of(reduction.over.shape).coarsen(factors).shape
        chunks = tuple(n // factor for n, factor in zip(slab, factors, strict=True))
        spec = extended(
            Spec.plain("zarr3", shape, reducer.state_dtype, chunks, Frame.plain(len(shape))), reducer.state_length
        )

        target = intermediate_target(_private(spec, spec.chunks, "zstd:1"), digest(reduction.key, slab, self.budget))
        operation = WritePartials(
            **self._fields(f"partial_{reduction.name}", target),
            sources=(View.of(Computed(reduction, self.budget)),),
            parameters=Named(slab=slab),
            node=reduction,
            slab=slab,
            stage_name="partial",
        )
        with _naming(reduction):
            operation.tile(None)
        return Read(named(operation, reason))

    def _fields(self, name: str, target: Target) -> dict[str, Any]:
        budget = {"budget": self.budget, "tiling_key": digest(self.budget, None)}
        return {"name": name, "targets": (target,), "region": target.view.box, **budget}

    def _is_cheap(self, reduction: Reduce, slab: Index) -> bool:
        shape = reduction.over.shape
        factors = tuple(n if axis in reduction.axes else 1 for axis, n in enumerate(slab))
        states = Box.of(shape).coarsen(factors).size * reduction.reducer.state_bytes
        source = max(each.box.size * each.dtype.itemsize for each in reduction.inputs)
        return states <= max(_FREE_SCRATCH, source // 16)


@contextmanager
def _naming(node: Node) -> Iterator[None]:
    """The user never wrote the block that such an error is about, so it has to say what that is a block of."""
    try:
        yield
    except PlanError as error:
        raise PlanError(f"the {_main_operation(node)} in this expression does not fit in memory: {error}") from None


def _main_operation(node: Node) -> str:
    """The name of the last node that does real work."""
    return next((each.name.replace(" ", "_") for each in reversed(ordered([node])) if not each.is_cheap), "result")


def _private(like: Spec, chunks: Index, compression: str | None) -> Spec:
    plain = Spec.plain("zarr3", like.shape, like.dtype, chunks, Frame.plain(len(like.shape)))
    return derive_spec(replace(plain, fill_value=like.fill_value), {"compression": compression})


def chunks_for(node: Node, budget: int) -> Index:
    """The chunks to store a node in: its own cells, unless they are large."""
    chunks = [max(n, 1) for n in cell_shape(node.grid)]
    while math.prod(chunks) * node.dtype.itemsize > min(BLOCK_BYTES, budget // 4) // 2 and max(chunks, default=1) > 1:
        longest = chunks.index(max(chunks))
        chunks[longest] = -(-chunks[longest] // 2)
    return tuple(chunks)
