"""A user's function that gets some axes whole, by the rules of NumPy's generalized ufuncs."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.array.casting import cast
from arrayflow.array.masked import unmasked
from arrayflow.errors import ConfigError, PlanError
from arrayflow.expr.broadcasting import aligned, broadcast_spec, unsharded, with_axes
from arrayflow.expr.calling import Call
from arrayflow.expr.node import Need, Node, Planner, Reader, Values, common_layout, spread_from
from arrayflow.expr.reducing import extended
from arrayflow.expr.slicing import sliced
from arrayflow.geometry import Box, Grid, Index


def applied(
    function: Callable[..., Any],
    signature: str,
    inputs: Sequence[Node],
    dtypes: Sequence[Any] | None,
    sizes: Mapping[str, int],
    vectorize: bool = False,
) -> list[Node]:
    """A node for each result.

    Args:
        signature: The core axes, which come last, as in "(n),(n)->()". The other axes broadcast.
        dtypes: Those of the results. Without them, the function is tried on ones.
        sizes: The lengths of the core axes that only results have.
    """
    given, made = ([re.findall(r"\w+", each) for each in re.findall(r"\(.*?\)", s)] for s in signature.split("->"))
    sizes = dict(sizes)
    for node, names in zip(inputs, given, strict=True):
        sizes |= dict(zip(names, node.shape[node.ndim - len(names) :], strict=True))
    rank = max(node.ndim - len(names) for node, names in zip(inputs, given, strict=True))
    ranks = [node.ndim for node in inputs]
    call = Call.of(_call, len(inputs), {"function": function, "signature": signature * vectorize}, None, None)
    call.function.name = getattr(getattr(function, "func", function), "__name__", "the function")
    if dtypes is None:
        trial = [
            np.ones((*[1] * (node.ndim - len(names)), *map(sizes.__getitem__, names)), node.dtype)
            for node, names in zip(inputs, given, strict=True)
        ]
        try:
            with np.errstate(all="ignore"):
                results = _call(*trial, function=function, signature=signature * vectorize)
        except Exception as error:
            raise PlanError(f"the function failed on a trial block of ones ({error}); pass output_dtypes=") from error
        dtypes = [np.asarray(each).dtype for each in (results if made[1:] else [results])]
    nodes = [with_axes(node, rank + len(names)) for node, names in zip(inputs, given, strict=True)]
    return [
        Gufunc(call, nodes, ranks, rank, tuple(sizes[name] for name in names), np.dtype(dtype), n if made[1:] else None)
        for n, (names, dtype) in enumerate(zip(made, dtypes, strict=True))
    ]


def _call(*blocks: Values, function: Callable[..., Any], signature: str) -> Any:
    return (np.vectorize(function, signature=signature) if signature else function)(*blocks)


class Gufunc(Node):
    """One result of the function. Its inputs have `rank` axes that broadcast, and then their core axes."""

    name = "gufunc"
    depends_on_shape = False

    def __init__(
        self,
        call: Call,
        inputs: Sequence[Node],
        ranks: Sequence[int],
        rank: int,
        core: Index,
        dtype: np.dtype[Any],
        number: int | None,
    ) -> None:
        """`ranks` has how many axes of each input the function gets, and `number` picks one of its results."""
        self._call, self._ranks, self._rank, self._number = call, tuple(ranks), rank, number
        self.function, self.label = call.function, call.function.name
        self.whole_axes = tuple(range(rank, rank + len(core)))
        loops = [sliced(node, (*[slice(None)] * rank, *[0] * (node.ndim - rank))) for node in inputs]
        spec = broadcast_spec(aligned(loops), None)
        for length in core:
            spec = extended(spec, length)
        usual, chunks = max(math.prod(node.spec.chunks) for node in inputs), list(spec.chunks)
        while math.prod(chunks) > 2 * usual and max(chunks[:rank], default=1) > 1:
            longest = max(range(rank), key=chunks.__getitem__)
            chunks[longest] = -(-chunks[longest] // 2)
        spec = unsharded(spec, chunks=tuple(chunks), kind="image")
        parameters = [node.shape[rank:] for node in inputs], core, self._ranks, number
        super().__init__(inputs, parameters, dtype=dtype, spec=spec)
        self.place = None

    def meaning(self) -> tuple[object, ...]:
        return *super().meaning(), self._call.keywords

    def needs(self, box: Box) -> list[Need]:
        return [(n, spread_from(each, box.take(range(self._rank)))) for n, each in enumerate(self.inputs)]

    def compute(self, box: Box, read: Reader) -> Values:
        blocks = [read(*need) for need in self.needs(box)]
        blocks = [each.reshape(each.shape[each.ndim - n :]) for each, n in zip(blocks, self._ranks, strict=True)]
        whole = spread_from(self, box.take(range(self._rank)))
        result = self._call.invoke([np.require(each, requirements="W") for each in blocks], whole, read.ctx)
        values = unmasked(result if self._number is None else result[self._number])
        if values.shape != whole.shape:
            raise ConfigError(
                f"{self.label} returned shape {values.shape} where {whole.shape} was expected; it must keep the axes "
                "that are not core dimensions, so check the core dimensions, or pass vectorize=True"
            )
        own = cast(values, self.dtype, f"the result of {self.label}", rounding=self.dtype.kind in "fc")
        return np.array(own[box.within(whole)])

    def memory(self, box: Box) -> int:
        read = sum(part.size * self.inputs[number].dtype.itemsize for number, part in self.needs(box))
        return 2 * read + 3 * spread_from(self, box.take(range(self._rank))).size * max(self.dtype.itemsize, 8)

    def planned(self, planner: Planner) -> Node:
        made, reason = self, f"{self.label} needs its core dimensions whole"
        for number in sorted(range(len(self.inputs)), key=lambda n: -self.inputs[n].box.size):
            source, inputs = made.inputs[number], list(made.inputs)
            core = tuple(range(self._rank, source.ndim))
            if any(source.grid.cells.shape[axis] > 1 for axis in core) and not planner.fits(made):
                inputs[number] = planner.keep_rows(source, core, reason, 8 * len(inputs)) or source
            elif source.is_costly and any(
                n == 1 < m for n, m in zip(source.shape, made.grid.cells.shape, strict=False)
            ):
                inputs[number] = planner.keep(source, "many blocks use each of its values")
            made = made.with_inputs(inputs)
        return made

    def _layout(self) -> tuple[Grid, Index]:
        rank, more = self._rank, self.shape[self._rank :]
        grid, halo = common_layout(self.inputs, replace(self.spec.take(tuple(range(rank))), shards=None))
        cell = grid.cell
        return Grid(self.box, cell + tuple(max(n, 1) for n in more), grid.anchor + (0,) * len(more)), halo + (0,) * len(
            more
        )

    def _shrinks(self, source: Node) -> int:
        return max(math.prod(source.shape[self._rank :]) // max(math.prod(self.shape[self._rank :]), 1), 1)
