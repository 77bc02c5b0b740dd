"""Converts NumPy's masked arrays, whose mask `np.asarray` would silently drop."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import ConfigError


def is_masked(data: Any) -> bool:
    """Whether it is a masked array with an element masked."""
    return isinstance(data, np.ma.MaskedArray) and data.dtype.names is None and bool(np.ma.getmaskarray(data).any())


def unmasked(data: Any) -> NDArray[Any]:
    """Like `np.asarray`, with NaN for masked floats. No other type has a number that is sure to mean missing."""
    if isinstance(data, list | tuple) and data and isinstance(data[0], np.ndarray) and any(map(is_masked, data)):
        return np.asarray([unmasked(each) for each in data])
    if not is_masked(data):
        return np.asarray(data)
    if data.dtype.kind not in "fc":
        raise ConfigError(
            f"a masked array of {data.dtype} would lose its mask; call .filled(value) on it, or make it floats, "
            "whose masked elements become NaN"
        )
    return np.asarray(data.filled(np.nan))


def with_nodata(data: Any) -> tuple[NDArray[Any], Any]:
    """A masked array's values with its masked elements replaced by an unused number, and that number."""
    if data.dtype.kind not in "iu":
        return unmasked(data), np.nan
    limits, present = np.iinfo(data.dtype), data.compressed()
    for nodata in (int(data.fill_value), limits.max, limits.min):
        if limits.min <= nodata <= limits.max and not (present == nodata).any():
            return np.asarray(data.filled(nodata)), nodata
    return unmasked(data), None
