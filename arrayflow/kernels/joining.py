"""Steps that the kernels which join runs share. Numba's cache does not notice edits here, so delete it after one."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import inline


@inline
def unite(parents: NDArray[Any], a: Any, b: Any) -> None:
    """The smaller root wins, so a set's root is its first item."""
    first, second = root_of(parents, a), root_of(parents, b)
    parents[max(first, second)] = min(first, second)


@inline
def advance(position: NDArray[np.int64], shape: NDArray[np.int64]) -> None:
    """Move to the next position in C order."""
    for axis in range(len(shape) - 1, -1, -1):
        position[axis] += 1
        if position[axis] < shape[axis]:
            break
        position[axis] = 0


@inline
def root_of(parents: NDArray[Any], start: Any) -> Any:
    item = np.uint64(start)  # An unsigned index needs no check for being negative.
    while np.uint64(parents[item]) != item:
        parents[item] = parents[np.uint64(parents[item])]
        item = np.uint64(parents[item])
    return item
