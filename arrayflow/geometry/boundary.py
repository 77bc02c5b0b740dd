"""What lies beyond an array's edge, under scipy.ndimage's mode names."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import ConfigError, suggest

_MODES = {
    "reflect": "reflect",
    "mirror": "mirror",
    "nearest": "nearest",
    "wrap": "wrap",
    "constant": "constant",
    "grid-mirror": "reflect",
    "grid-wrap": "wrap",
    "grid-constant": "constant",
}


def boundary_mode(name: object) -> str:
    if not isinstance(name, str) or name not in _MODES:
        raise ConfigError(f"boundary={name!r} is not a mode of scipy.ndimage; {suggest(name, _MODES)}")
    return _MODES[name]


@dataclass(frozen=True, slots=True)
class Padding:
    """How to fill one axis of a block that may reach past the array. Positions count from the block's start."""

    reads: list[tuple[int, range]]  # a position, and the array's indices that are read to there
    missing: NDArray[np.intp]  # the positions that no read fills
    sources: NDArray[np.intp] | None  # the positions that those are copied from; None for a constant


def pad_axis(start: int, stop: int, size: int, mode: str) -> Padding:
    """Plan the indices from `start` to `stop`, a block and its halo, on an axis of `size`."""
    inside = range(max(start, 0), min(stop, size))
    reads = [(inside.start - start, inside)]
    outside = np.r_[start : inside.start, inside.stop : stop].astype(np.intp)
    if mode == "constant":
        return Padding(reads, outside - start, None)
    mapped = _fold(outside, size, mode)
    far = (mapped < inside.start) | (mapped >= inside.stop)
    # Only "wrap" needs elements that the block lacks, and they are one run on each side.
    for side in (far & (outside < 0), far & (outside >= 0)):
        if side.any():
            reads.append((int(outside[side][0]) - start, range(mapped[side][0], mapped[side][-1] + 1)))
    return Padding(reads, outside[~far] - start, mapped[~far] - start)


def _fold(indices: NDArray[np.intp], size: int, mode: str) -> NDArray[np.intp]:
    if mode == "nearest" or size == 1:
        return np.clip(indices, 0, size - 1)
    if mode == "wrap":
        return indices % size
    period = 2 * size if mode == "reflect" else 2 * size - 2
    folded = indices % period
    return np.where(folded < size, folded, period - folded - (mode == "reflect"))
