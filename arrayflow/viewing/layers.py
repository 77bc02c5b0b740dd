"""An array to show, with the coarser levels that it has."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.api.array import Array, view_of
from arrayflow.api.opening import open
from arrayflow.array.levels import MOST_LEVELS
from arrayflow.datasets.opening import variable_of
from arrayflow.errors import ConfigError, NotFoundError
from arrayflow.formats.ome import usual_order
from arrayflow.formats.precomputed.meshes import Meshes
from arrayflow.geometry import Index
from arrayflow.stores import Location
from arrayflow.stores.urls import shared_options
from arrayflow.system import with_slashes

MOST_LAYERS = 16


@dataclass(frozen=True, slots=True)
class Layer:
    name: str
    levels: list[Array]  # finest first, each starting at index 0
    is_labels: bool
    meshes: Meshes | None = None

    @property
    def base(self) -> Array:
        return self.levels[0]

    @property
    def space(self) -> Index:
        """The axes that are shown, as z, y and x."""
        frame = view_of(self.base).frame
        axes = [axis for axis in usual_order(frame) if frame.role(axis) == "space"]
        return tuple(axes[-3:] if len(axes) > 1 else range(self.base.ndim)[-2:])

    def factors(self, level: Array) -> Index:
        return tuple(
            max(round(own / (first or 1)), 1) for own, first in zip(level.voxel_size, self.base.voxel_size, strict=True)
        )


def open_layers(sources: Sequence[Array | Location], storage_options: Mapping[str, Any] | None) -> list[Layer]:
    if not 0 < len(sources) <= MOST_LAYERS:
        raise ConfigError(f"give 1 to {MOST_LAYERS} arrays to show, not {len(sources)}")
    options_for, layers = shared_options(storage_options, None, *sources), []
    for source in sources:
        if not isinstance(source, Array | str | os.PathLike):
            raise ConfigError(f"give a path, a URL or an Array to show, not {type(source).__name__}")
        levels = [source if isinstance(source, Array) else open(source, storage_options=options_for(source))]
        with suppress(NotFoundError):
            while not isinstance(source, Array) and len(levels) < MOST_LEVELS:
                levels.append(open(source, level=len(levels), storage_options=options_for(source)))
        first = levels[0]
        if first.ndim < 2 or not first.size or first.dtype.kind not in "biuf":
            raise ConfigError(
                f"{first.url} is {first.shape} of {first.dtype}; only numbers on 2 or more axes can be shown"
            )
        name = (
            (first.url if isinstance(source, Array) else with_slashes(str(source)))
            .partition("?")[0]
            .rstrip("/")
            .rpartition("/")[2]
        )
        is_labels = first.dtype.kind == "b" or (first.kind == "labels" and first.dtype.kind != "f")
        layers.append(Layer(name, [_shown(level, is_labels) for level in levels], is_labels))
    return layers


def contrast(planes: Sequence[NDArray[Any]]) -> tuple[float, float]:
    """The values to show as black and white."""
    values = np.concatenate([plane[np.isfinite(plane)].astype(float) for plane in planes])
    low, high = np.percentile(values, (0.5, 99.5)) if values.size else (0, 1)
    if low == high:
        low, high = values.min(), values.max()
    return float(low), float(high) if high > low else float(low) + max(abs(low), 1) * math.ulp(2**29)


def _shown(array: Array, is_labels: bool) -> Array:
    """Unpacked, with missing values as NaN, and with x last on axes that have no names."""
    variable = variable_of(view_of(array), array.attrs)
    view = (variable if is_labels else variable.unpacked()).view
    spare = [name for name in "zyx" if name not in (array.dims or ())]
    given = zip(array.dims or [None] * array.ndim, variable.dims, strict=True)
    dims = [own or (spare.pop() if spare else usual) for own, usual in reversed(list(given))]
    return Array(replace(view, frame=replace(view.frame, dims=tuple(reversed(dims)))))
