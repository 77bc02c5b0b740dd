"""SciPy's filters on one block. `absent` marks the elements to leave out, or is None if there are none."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.ndimage
from numpy.typing import NDArray

from arrayflow.geometry import Index

Values = NDArray[Any]

_WORTH_COMPILING = 2**22  # elements
_GATHERED = 2**20  # elements of the windows that are sorted at a time


def gaussian(values: Values, sigma: tuple[float, ...], truncate: float, absent: Values | None) -> Values:
    """Smooth floats in place. Near absent elements, the weights of the others are scaled to a sum of one."""
    if absent is not None:
        values[absent] = 0
    _smooth(values, sigma, truncate)
    if absent is not None:
        near = scipy.ndimage.maximum_filter(absent, [2 * int(truncate * each + 0.5) + 1 for each in sigma])
        _smooth(weights := (~absent).astype(values.dtype), sigma, truncate)
        np.divide(values, weights, out=values, where=near & ~absent)
        values[absent] = np.nan
    return values


def _smooth(values: Values, sigma: tuple[float, ...], truncate: float) -> None:
    if values.size >= _WORTH_COMPILING and values.flags.c_contiguous and values.dtype in (np.float32, np.float64):
        from arrayflow.kernels import gaussian  # Numba is slow to import.

        if gaussian.equals_scipy():
            return gaussian.smooth(values, sigma, truncate)
    scipy.ndimage.gaussian_filter(values, sigma, truncate=truncate, output=values)
    return None


def ranked(block: Values, passes: tuple[str, ...], size: Index, is_ball: bool, absent: Values | None) -> Values:
    """Each pass is "minimum", "maximum" or "median". The caller restores the absent elements, and the dtype."""
    shape: dict[str, Any] = {"size": size}
    if is_ball:
        offsets = np.ix_(*(np.arange(n) - n // 2 for n in size))
        shape = {"footprint": sum((each / (len(each.flat) // 2 or 1)) ** 2 for each in offsets) <= 1 + 1e-9}
    values: Values = block.astype(np.float32) if block.dtype == np.float16 else block
    ranks, unknown = None, None
    if block.dtype.kind == "f" and np.isnan(block).any():  # What SciPy makes of NaN depends on where a line starts.
        unknown, values = np.isnan(block) if absent is None else None, np.where(np.isnan(block), 0, values)
    elif block.dtype.kind != "f" and block.itemsize == 8 and max(int(block.max()), -int(block.min())) > 2**53:
        ranks, values = np.unique(block, return_inverse=True)  # SciPy compares doubles.
    for name in passes:
        if absent is not None:
            values = np.where(absent, values.min() if name == "maximum" else values.max(), values)
        before = values.view("u1") if values.dtype == bool else values
        values = getattr(scipy.ndimage, f"{name}_filter")(before, **shape)
        if absent is not None and name == "median":
            _mend_medians(values, before, size, absent)
        unknown = None if unknown is None else scipy.ndimage.maximum_filter(unknown, **shape)
    if unknown is not None:
        values[unknown] = np.nan
    return values if ranks is None else ranks[values]


def _mend_medians(medians: Values, values: Values, size: Index, absent: Values) -> None:
    """Take the upper middle of what is present, as SciPy does of an even count. Absent elements hold the maximum."""
    padding = [(n // 2, (n - 1) // 2) for n in size]
    windows, gaps = (
        np.lib.stride_tricks.sliding_window_view(np.pad(each, padding, "symmetric"), size) for each in (values, absent)
    )
    near, step = np.flatnonzero(scipy.ndimage.maximum_filter(absent, size) & ~absent), _GATHERED // np.prod(size)
    for start in range(0, len(near), step):
        at = np.unravel_index(near[start : start + step], values.shape)
        ordered = np.sort(windows[at].reshape(len(at[0]), -1))
        counts = ordered.shape[1] - gaps[at].reshape(ordered.shape).sum(1)
        medians[at] = ordered[np.arange(len(ordered)), counts // 2]
