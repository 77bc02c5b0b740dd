"""Chunks as Dask and xarray write them."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from arrayflow.errors import ConfigError
from arrayflow.geometry.box import Index


def chunk_shape(chunks: Any, shape: Index, present: Any) -> Index:
    """One chunk's shape. For each axis, `chunks` has a length, -1, several lengths, or None or "auto" for `present`."""
    if isinstance(chunks, Mapping):
        chunks = [chunks.get(axis, chunks.get(axis - len(shape))) for axis in range(len(shape))]
    elif not isinstance(chunks, list | tuple):
        chunks = [chunks] * len(shape)
    if len(chunks) != len(shape):
        raise ConfigError(f"chunks={chunks!r} is not for {len(shape)} axes; give one length for each")

    def length(given: Any, whole: int, old: Any) -> int:
        given = old if given is None or isinstance(given, str) else given
        given = max(given, default=1) if isinstance(given, list | tuple) else given
        if not isinstance(given, numbers.Integral) or int(given) < -1:
            raise ConfigError(f"{given!r} is no chunk length; give a number of elements, or -1 for the whole axis")
        return max(whole if given == -1 else int(given), 1)

    return tuple(map(length, chunks, shape, present))


def chunk_lengths(shape: Index, chunk: Index) -> tuple[Index, ...]:
    """The length of each chunk along each axis."""
    return tuple(
        (size,) * (length // size) + (length % size,) * bool(length % size or not length)
        for length, size in zip(shape, chunk, strict=True)
    )
