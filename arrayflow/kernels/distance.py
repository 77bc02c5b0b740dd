"""The exact Euclidean distance to the nearest zero, up to a limit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import kernel


def distances(inside: NDArray[Any], sizes: Sequence[float], most: float) -> NDArray[Any]:
    """An axis of size 0 is not measured along. A result comes from the same sums wherever the block lies."""
    squares = np.where(np.ascontiguousarray(inside), most * most, 0.0)
    for axis, size in enumerate(sizes):
        if size:
            lines = squares.reshape(math.prod(inside.shape[:axis]), inside.shape[axis], -1)
            squares = _spread(lines, size).reshape(inside.shape)
    found: NDArray[Any] = np.minimum(np.sqrt(squares, out=squares), most, out=squares)
    return found


@kernel
def _spread(squares: NDArray[Any], size: float) -> NDArray[Any]:
    """Along the middle axis. An element looks no further than the best that it has found."""
    out, length = np.empty_like(squares), squares.shape[1]
    for plane in range(len(squares)):
        for at in range(length):
            for x in range(squares.shape[2]):
                best, step = squares[plane, at, x], 1
                while step < length and (step * size) ** 2 < best:
                    own = (step * size) ** 2
                    if at >= step:
                        best = min(best, squares[plane, at - step, x] + own)
                    if at + step < length:
                        best = min(best, squares[plane, at + step, x] + own)
                    step += 1
                out[plane, at, x] = best
    return out
