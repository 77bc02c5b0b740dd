"""Estimates what all the blocks of a grid cost from a few of them, since there may be billions."""

from __future__ import annotations

import math
from collections.abc import Callable

from arrayflow.geometry.box import Box, Index
from arrayflow.geometry.grid import Grid

Costs = dict[tuple[str, str], float]
"""Amounts by the identity of an array and by "bytes" or "requests"."""

_MOST_SAMPLED = 12


def estimated(cost: Callable[[Box], Costs], blocks: Grid) -> Costs:
    """The sum of `cost` over the blocks.

    What a block reads of one array is mostly a product over the axes, so one row of blocks along each axis will do.
    """
    cells = blocks.cells
    if not cells.size:
        return {}
    middle = tuple(start + n // 2 for start, n in zip(cells.start, cells.shape, strict=True))
    base, rows = cost(blocks.box(middle)), list[Costs]()
    for axis, (start, count) in enumerate(zip(cells.start, cells.shape, strict=True)):
        row: Costs = {}
        rows.append(row)
        for at, weight in _sample(count):
            position: Index = (*middle[:axis], start + at, *middle[axis + 1 :])
            for name, amount in (base if position == middle else cost(blocks.box(position))).items():
                row[name] = row.get(name, 0) + weight * amount
    return {
        name: base[name] * math.prod(row.get(name, base[name]) / base[name] for row in rows)
        if base.get(name)
        else max((row.get(name, 0) * cells.size / n for row, n in zip(rows, cells.shape, strict=True)), default=0)
        for name in {*base, *(name for row in rows for name in row)}
    }


def summed(costs: Costs) -> tuple[int, int]:
    """The bytes and the requests."""
    size, requests = (sum(n for (_, kind), n in costs.items() if kind == own) for own in ("bytes", "requests"))
    return round(size), round(requests)


def _sample(count: int) -> list[tuple[int, float]]:
    """Positions along an axis, each with the number of positions that it stands for. The ends stand for themselves."""
    if count <= _MOST_SAMPLED + 2:
        return [(at, 1.0) for at in range(count)]
    # On a long axis they are shifted a little, so that they do not all fall on one phase of a repeating pattern.
    inner = (1 + n * (count - 2) // _MOST_SAMPLED + n % 3 * (count > 4 * _MOST_SAMPLED) for n in range(_MOST_SAMPLED))
    return [(0, 1.0), (count - 1, 1.0), *((at, (count - 2) / _MOST_SAMPLED) for at in inner)]
