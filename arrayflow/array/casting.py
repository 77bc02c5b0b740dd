"""Casts that never change a value unless they were asked to."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import ConfigError


def cast(values: NDArray[Any], dtype: np.dtype[Any], where: str, *, rounding: bool = False) -> NDArray[Any]:
    """`values` as `dtype`, or an error that names `where` and the first value that would be lost.

    A float may always round to a narrower float. With `rounding`, fractions may be cut off and integers may
    round to floats. Nothing may ever leave the range of `dtype`.
    """
    if values.dtype == dtype:
        return values
    refusal = f"cannot store {values.dtype} values in {where} as {dtype}"
    if values.dtype.kind == "c" and dtype.kind != "c":
        raise ConfigError(f"{refusal}; take their .real or abs() first")
    try:
        with np.errstate(all="ignore"):
            result = values.astype(dtype)
            kept = _kept(values, result, rounding)
    except (TypeError, ValueError, OverflowError) as error:
        raise ConfigError(f"{refusal} ({error}); convert them first") from error
    if not np.all(kept):
        lost = values.flat[int(np.argmin(kept))]
        raise ConfigError(f"{refusal}: {lost} would change; choose a dtype that holds it, or cast with astype() first")
    return result


def _kept(values: NDArray[Any], result: NDArray[Any], rounding: bool) -> Any:
    source, target = values.dtype.kind, result.dtype.kind
    if source == "b" and target in "iufc":
        return True
    if source in "iuf" and target in "iu":
        limits = np.iinfo(result.dtype)
        if source != "f":
            return np.can_cast(values.dtype, result.dtype) or (values >= limits.min) & (values <= limits.max)
        # The ends are powers of two, which every float compares with exactly.
        whole = np.trunc(values)
        inside = (whole >= np.float64(limits.min)) & (whole < np.float64(limits.max + 1))
        return inside if rounding else inside & (whole == values)
    if source in "iufc" and target in "fc":
        if source in "fc" or rounding:
            return np.isfinite(result) | ~np.isfinite(values)
        inside = np.abs(result.real) < np.float64(np.iinfo(values.dtype).max + 1)
        return (inside | (result.real == np.iinfo(values.dtype).min)) & (result.real.astype(values.dtype) == values)
    if target == "b" and rounding:
        return True
    back = result.astype(values.dtype)
    return (back == values) | ((values != values) & (back != back))
