"""What every tool is asked to do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

LEVELS = 4
MESH_LEVELS = 3
THRESHOLD = 150
VARIABLES = ("day", "night")
INTENSITY = "-intensity"
"""Added to the path of labels, it gives their image."""
SERIES = {"time": -1, "latitude": 8}
"""The chunks that the dataset gets. It starts with one for each time."""
MONTHS = {"time": 30, "latitude": 90, "longitude": 180}
"""The chunks that a year of daily files gets."""

FLAT = "-flat"
"""Added to the path of a scan, it gives its flat field."""

DARK, SIGMA, WHITE, PERCENTILES = np.float32(100), 1.0, np.float32(2000), (1, 99)

TURN = np.array([[0.9, 0.1, -0.2, 30.303], [-0.1, 0.95, 0.15, -11.107], [0.2, -0.15, 0.9, 17.709]])
"""The affine matrix of `resample`, with its offset."""
AFFINITIES, LEAST_AFFINITY = "-affinities", 0.6
"""Added to the path of fragments, it gives their affinities."""

Values = NDArray[Any]


@dataclass(frozen=True)
class Case:
    source: str
    target: str
    chunks: tuple[int, ...]  # of the target
    shards: tuple[int, ...] | None
    synced: bool
    method: Any
    first_level: int  # of a pyramid: 1 leaves out the copy of level 0
    format: str = "zarr3"
    compression: str | None = "zstd:1"

    @property
    def order(self) -> Any:
        """Of values in memory: that of the format's chunks, which is the quicker for every tool."""
        return "C" if self.format == "zarr3" else "F"


Work = Callable[[], Any]
Tool = Callable[[Case], Work]
"""Gets ready, and gives the part that is timed. That gives its result, or else leaves it at the target.

If it gives a function, the rest of the work is that, and is not timed.
"""


def cleaned(raw: Any, flat: Any, smoothed: Callable[[Any], Any]) -> Any:
    """Five steps of a light-sheet clean-up, in the same words for a Lazy and for a dask array."""
    even = smoothed((raw - DARK) / flat)
    return np.clip(even * (255 / WHITE), 0, 255).astype(np.uint8)


def normalised(raw: Any, low: Any, high: Any) -> Any:
    low, high = low.astype(np.float32), high.astype(np.float32)
    return (np.clip((raw - low) / (high - low), 0, 1) * 255).astype(np.uint8)


def edges(block: Values) -> Values:
    """The cheap function with a halo of 1: the larger of each element's neighbours along the diagonal."""
    out = np.empty_like(block)
    np.maximum(block[:-2, :-2, :-2], block[2:, 2:, 2:], out=out[1:-1, 1:-1, 1:-1])
    return out
