"""An expression as a volume, so that any operation can read it like a stored array."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from arrayflow.array.inheriting import between, view_attributes
from arrayflow.array.io_context import IOContext
from arrayflow.array.view import Part, View
from arrayflow.expr.broadcasting import Broadcast
from arrayflow.expr.elementwise import Fused, astype
from arrayflow.expr.functions import FunctionVolume, UserFunction
from arrayflow.expr.graph import Graph, placings
from arrayflow.expr.mapping import MapBlocks
from arrayflow.expr.node import Node, Read, Values, cell_shape, ordered, part_of, with_item
from arrayflow.expr.slicing import Described, Slice, remapped
from arrayflow.formats import positions
from arrayflow.formats.conventions import FILL
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Grid, Index, Ranges
from arrayflow.geometry.estimates import Costs, estimated
from arrayflow.identity.encoding import digest
from arrayflow.stores import ABSENT, Store, Version
from arrayflow.stores.concurrency import for_each

_PIECE_BYTES = 2**25
_HALO_PIECE_BYTES, _FEWEST_PIECES = 2**26, 8
_MOST_NAMED = 12


class Computed(FunctionVolume):
    """The values of a node that has its barriers. A read is cut into pieces that each take a share of the budget.

    Its fingerprint leaves out shapes, so that blocks stay done when an input grows. Instead each read notes which boxes
    of which nodes it took, as the version of a pretended object.
    """

    notes_versions = True

    def __init__(
        self, root: Node, budget: int, spec: Spec | None = None, attributes: Mapping[str, Any] | None = None
    ) -> None:
        # Inputs come first in this list, so copying or pickling it never recurses deeply.
        self.nodes = ordered([root])
        self.root, self._budget, self.spec = self.nodes[-1], budget, spec or root.spec
        self.attributes = attributes or {}
        first = next((node.view.volume.url for node in self.nodes if isinstance(node, Read)), "constants")
        self.url, self.identity = f"<expression of {first.strip('<>')}>", digest("expression", root.key)

    @cached_property
    def graph(self) -> Graph:
        return Graph([self.root])

    @property
    def inputs(self) -> tuple[View, ...]:  # type: ignore[override]
        return (*(node.view for node in self.nodes if isinstance(node, Read)), *self._captured)

    @property
    def functions(self) -> list[UserFunction]:
        return [node.function for node in self.nodes if node.function]

    @property
    def files(self) -> list[Store]:
        return [file for node in self.nodes if isinstance(node, MapBlocks) for file in node.files]

    @property
    def resources(self) -> dict[str, Any]:
        return {k: v for node in self.nodes if isinstance(node, MapBlocks) for k, v in node.resources.items()}

    def meaning(self, own: Container[str] = ()) -> tuple[object, ...]:
        numbers = {node.key: number for number, node in enumerate(self.nodes)}
        steps = [(*node.meaning(), [numbers[each.key] for each in node.inputs]) for node in self.nodes]
        return "expression", steps, [view.volume.meaning() for view in self._captured]

    def under(self, ranges: Ranges) -> list[Part]:
        return [*self.graph.reach([(self.root, _hull(ranges))]), *((view, view.box) for view in self._captured)]

    def load(self, ranges: Ranges, out: Values, ctx: IOContext) -> None:
        def fill(piece: Ranges) -> None:
            places = (
                slice(whole.index(own[0]), whole.index(own[-1]) + 1) for own, whole in zip(piece, ranges, strict=True)
            )
            part, box = part_of(out, places), _hull(piece)
            (values,) = self.graph.evaluate([(self.root, box)], ctx, part if part.shape == box.shape else None)
            if values is not part:
                part[...] = part_of(values, (slice(None, None, each.step) for each in piece))

        pieces = list(self._pieces(ranges))
        for_each(fill, pieces, ctx.concurrency(1, len(pieces), self._allowance))
        self._note(_hull(ranges), ctx)

    def holds_only_fill(self, ranges: Ranges, ctx: IOContext) -> bool:
        root, box = self.root, _hull(ranges)
        is_known = root.fill is not None and self.spec.is_fill(root.spec.filled(()))
        # These make one broadcast value of such values at no cost, so the answer may also depend on a statistic.
        is_free = all(isinstance(node, Read | Fused | Slice | Described | Broadcast) for node in self.graph.nodes)
        is_free = is_free and not ctx.is_unlisted  # That is before the run, when no statistic is there yet.
        parts = (part for part in self.under(ranges) if part[1].size > (not is_known))
        if not (is_known or is_free) or not all(view.is_absent(part, ctx) for view, part in parts):
            return False
        if not is_known and not self.spec.is_fill(next(self.graph.evaluate([(root, box)], ctx))):
            return False
        self._note(box, ctx)
        return True

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        def version(key: str) -> Version:
            ends = list(map(int, key.split()))
            box = Box(ends[: len(ends) // 2], ends[len(ends) // 2 :])
            is_inside = box.ndim == self.root.ndim and self.root.box.contains(box)
            return self.graph.geometry([(self.root, box)]) if is_inside else ABSENT

        return {key: version(key) for key in keys}

    def cost(self, ranges: Ranges) -> Costs:
        pieces = Grid.over(_hull(ranges), _hull(next(self._pieces(ranges))).shape)
        return estimated(lambda box: self.graph.cost([(self.root, box)]), pieces)

    @cached_property
    def read_grid(self) -> Grid:
        """Blocks that are worth reading whole: the node's own cells, or larger ones where there is a halo."""
        return replace(self.root.grid, cell=best_block(self.root, self.graph, self._budget // 4))

    @property
    def read_overhead(self) -> int:
        return self._allowance + self.graph.read_overhead

    @cached_property
    def _allowance(self) -> int:
        """The most that computing one piece may hold."""
        peak = functools.partial(peak_of, self.root, self.graph)
        least = peak(self.read_grid.cell)
        return max(least, min(self._budget // 4, max(2 * least, _PIECE_BYTES), peak(self.root.shape)))

    @property
    def _captured(self) -> list[View]:
        return [view for function in self.functions for view in function.captured]

    def _pieces(self, ranges: Ranges) -> Iterator[Ranges]:
        """Halves the read, between cells as long as it spans several, until each piece is within the allowance."""
        grid, pending = self.read_grid, [ranges]
        while pending:
            box = _hull(piece := pending.pop())
            cells = grid.restrict(box).cells
            axes = [axis for axis in range(box.ndim) if len(piece[axis]) > 1 and axis not in self.root.whole_axes]
            sparse = [axis for axis in axes if piece[axis].step > grid.cell[axis]]  # whole cells are stepped over
            if not axes or (not sparse and self.graph.peak([(self.root, box)]) <= self._allowance):
                yield piece
                continue
            axis = max(sparse or axes, key=lambda axis: (cells.shape[axis], box.shape[axis]))
            indices, half = piece[axis], len(piece[axis]) // 2
            if cells.shape[axis] > 1:
                edge = grid.anchor[axis] + (cells.start[axis] + cells.shape[axis] // 2) * grid.cell[axis]
                half = len(range(indices.start, edge, indices.step))
            pending += [with_item(piece, axis, part) for part in (indices[half:], indices[:half])]

    def _note(self, box: Box, ctx: IOContext) -> None:
        if ctx.takes_checksums:
            versions = self.versions([" ".join(map(str, (*box.start, *box.stop)))])
            ctx.saw(self.identity, versions, versions)


def node_of_view(view: View) -> Node:
    """The node that gives a view's values. An expression's own nodes are taken over, so that they fuse."""
    if not isinstance(view.volume, Computed):
        return Read(view)
    node = Described(view.volume.root, view.volume.spec, View.of(view.volume) if view.volume.attributes else None)
    made = functools.reduce(astype, view.casts, remapped(node, lambda _: view.map))
    return made if made.spec.frame == view.frame else Described(made, view.spec, made.place)


def attributes_of(node: Node) -> dict[str, Any]:
    """Those that stay true of a result: that NaN is missing, and where it lies, as a GeoTIFF's transform says."""
    missing = {FILL: math.nan} if node.has_gaps and node.dtype.kind == "f" else {}
    if node.place is None or not (found := positions.placing(view_attributes(node.place)[0])):
        return missing
    return missing | positions.placing(positions.moved(found, between(node.place.spec, node.spec))[0])


def peak_of(node: Node, graph: Graph, shape: Index) -> int:
    """The most that computing a block of that shape holds, wherever the block lies."""
    return max(graph.peak([(node, box)]) for box in placings(shape, node.box))


def best_block(node: Node, graph: Graph, room: int) -> Index:
    """The shape in which to compute a node within that much memory, so that little is read or computed twice."""
    block, least = cell_shape(node.grid), math.prod(cell_shape(node.grid)) // 64
    free = [axis for axis in range(node.ndim) if axis not in node.whole_axes]

    def resized(axis: int, length: int) -> Index:
        return with_item(block, axis, length)

    while peak_of(node, graph, block) > room and math.prod(block) > least and any(block[axis] > 1 for axis in free):
        halved = [resized(axis, -(-block[axis] // 2)) for axis in free if block[axis] > 1]
        block = min(halved, key=lambda shape: peak_of(node, graph, shape))
    while growing := [axis for axis in free if node.halo[axis] and block[axis] < node.shape[axis]]:
        axis = max(reversed(growing), key=lambda axis: node.halo[axis] / block[axis])
        larger = resized(axis, 2 * block[axis])
        is_small = math.prod(larger) * node.density <= _HALO_PIECE_BYTES
        is_many = Grid.over(node.box, tuple(max(n, 1) for n in larger)).count >= _FEWEST_PIECES
        if not (is_small and is_many) or peak_of(node, graph, larger) > room:
            break
        block = larger
    # A cell that reaches past the array's end is kept as it is, since its grid may not start at zero.
    return tuple(
        cell if n == m else max(n, 1) for n, m, cell in zip(block, cell_shape(node.grid), node.grid.cell, strict=True)
    )


def summary(view: View) -> str:
    """The operations that reading a view computes, for `explain()`."""
    names = [node.label for each in view.volumes if isinstance(each, Computed) for node in each.nodes if node.label]
    names = [name for name, _ in itertools.groupby(names)]
    more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return ", ".join(names[:_MOST_NAMED]) + more


def _hull(ranges: Ranges) -> Box:
    return Box((each[0] for each in ranges), (each[-1] + 1 for each in ranges))
