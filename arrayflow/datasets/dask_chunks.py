"""Computes parts of a Dask array, each in a time that does not depend on the size of the whole graph."""

from __future__ import annotations

import bisect
import itertools
import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import require
from arrayflow.geometry import Ranges

_LARGE_CHUNK = 2**25
_FEW_TASKS = 64


class DaskChunks:
    """Dask would copy and optimise the whole graph for each part. Here that is done once."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._edges = [[0, *itertools.accumulate(lengths)] for lengths in array.chunks]

    def read(self, ranges: Ranges) -> NDArray[Any]:
        places = [
            range(bisect.bisect(edges, min(own[0], own[-1])) - 1, bisect.bisect(edges, max(own[0], own[-1])))
            for edges, own in zip(self._edges, ranges, strict=True)
        ]
        size = math.prod(edges[own.stop] - edges[own.start] for edges, own in zip(self._edges, places, strict=True))
        if not ranges or size > max(2 * math.prod(map(len, ranges)), _LARGE_CHUNK // self._array.dtype.itemsize):
            # Only Dask's optimiser can make a small part of a large chunk into a small read.
            return np.asarray(self._array[_index(ranges, [0] * len(ranges))].compute(scheduler="synchronous"))
        keys = self._keys(places)
        chunks = _dask().get(self._culled(keys), keys)
        whole = np.asarray(_dask(".array.core").concatenate3(chunks))
        return np.asarray(
            whole[_index(ranges, [edges[own.start] for edges, own in zip(self._edges, places, strict=True)])]
        )

    def repeats(self) -> float:
        """About how often each task would run, if every chunk of the result were computed on its own."""
        graph, counts = self._optimised[0], [len(edges) - 1 for edges in self._edges]
        if len(graph) < _FEW_TASKS or not counts:
            return 1
        samples = [[range(at := n * part // 4, at + 1) for n in counts] for part in range(4)]
        return sum(len(self._culled(self._keys(each))) for each in samples) / 4 * math.prod(counts) / len(graph)

    @cached_property
    def _optimised(self) -> tuple[dict[Any, Any], str]:
        (array,) = _dask().optimize(self._array)
        return dict(array.__dask_graph__()), array.name

    def _keys(self, places: list[range], before: tuple[int, ...] = ()) -> Any:
        if not places:
            return (self._optimised[1], *before)
        return [self._keys(places[1:], (*before, number)) for number in places[0]]

    def _culled(self, keys: list[Any]) -> dict[Any, Any]:
        return dict(_dask(".optimization").cull(self._optimised[0], keys)[0])


def _dask(module: str = "") -> Any:
    return require(f"dask{module}", "dask", "A Dask array")


def _index(ranges: Ranges, starts: list[int]) -> tuple[slice, ...]:
    ends = [(own.start - at, own.stop - at, own.step) for own, at in zip(ranges, starts, strict=True)]
    return tuple(slice(start, stop if stop >= 0 else None, step) for start, stop, step in ends)
