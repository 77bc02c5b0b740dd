"""What one step of downsampling does to values, sizes and coordinates."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.casting import cast
from arrayflow.array.interpreting import as_stored, coding_of
from arrayflow.array.meaning import Meaning
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, suggest
from arrayflow.formats.spec import Spec
from arrayflow.formats.units import in_one_unit
from arrayflow.geometry import Box, Index
from arrayflow.geometry.axes import per_axis, whole_numbers

Method = Literal["mean", "mode", "median", "min", "max", "stride"]

TOTAL = "total area"
"""The method for the areas and volumes of cells, which are floats. Users cannot ask for it."""

_MOST_WINDOW = 2**31 - 1  # Exact 64-bit means count on it.


@dataclass(frozen=True, slots=True)
class Downsampler:
    method: str
    nodata: Any  # as the user gave it
    rounding: bool
    meaning: Meaning | None = None  # Receipts track it apart from the fingerprint.

    HASHED_AS = "Reduction(method={method}, nodata={nodata}, rounding={rounding})"

    @classmethod
    def of(cls, method: str | None, nodata: Any, source: View, kind: str | None, rounding: bool) -> Downsampler:
        """`source` comes from `reducible`, and `kind` is what the user says of the result."""
        method = method or usual_method(source.spec, kind)
        if method not in (*get_args(Method), TOTAL):
            raise ConfigError(f"method={method!r} is not known; {suggest(method, get_args(Method))}")
        if not source.box.ndim:
            raise ConfigError("an array with no axes has nothing to downsample; use copy")
        if source.dtype.kind not in "biufc" and method != "stride":
            raise ConfigError(f"{source.dtype} values have no {method}; use method='stride'")
        return cls(method, checked_nodata(nodata, source.dtype), rounding, source.meaning)

    def __call__(self, data: NDArray[Any], factors: Index, origin: Index) -> NDArray[Any]:
        from arrayflow.kernels.downsample import around_circle, downsample, summed

        meaning, nodata = self.meaning, self.nodata
        if meaning and meaning.has_gaps:
            nodata = meaning.nodata(data.dtype) if nodata is None else nodata
            data = meaning.replaced(data, nodata)
        if self.method == TOTAL:
            return summed(data, factors, origin)
        if meaning and meaning.period and self.method == "mean":
            return around_circle(data, factors, origin, nodata, meaning.period)
        long = [stride for stride, n in zip(data.strides, data.shape, strict=True) if n > 1]
        # The kernels go along the last axis. Floats keep their order, since a sum depends on it.
        if long and long[0] < long[-1] and data.dtype.kind in "biu":
            return downsample(data.T, factors[::-1], self.method, origin[::-1], nodata).T
        return downsample(data, factors, self.method, origin, nodata)

    def coarser(self, spec: Spec, factors: Index) -> Spec:
        """The spec of the result. A window's value lies at its centre, but a stride's at its first element."""
        box = spec.box.coarsen(factors)
        offsets = [(factor - 1) / 2 for factor in factors]
        if self.method == "stride":
            box = Box((-(-start // factor) for start, factor in zip(spec.origin, factors, strict=True)), box.stop)
            offsets = [0.0] * len(factors)
        if hashing := spec.hashing:  # Fewer shards, of about the same size.
            fewer = max(hashing.shard_bits + 1 - math.prod(factors).bit_length(), 0)
            spec = replace(spec, hashing=hashing._replace(shard_bits=fewer))
        return replace(spec, shape=box.shape, origin=box.start, frame=spec.frame.resample(factors, offsets))


def survives_downsampling(fill: Any) -> bool:
    """Whether every method makes exactly this value of a window that is full of it. A mean of floats may round."""
    value = np.asarray(fill)
    is_zero = not value.tobytes().strip(b"\0")
    kind = value.dtype.kind
    return kind in "biu" or (kind in "fc" and is_zero) or (kind == "f" and bool(np.isnan(value)))


def reducible(view: View, method: str | None, nodata: Any) -> tuple[View, str | None]:
    """One array with its meaning, and the method that does to its stored numbers what `method` does to its values.

    A `nodata` from the user replaces the array's own missing values.
    """
    if method == "stride":
        return view, method
    if (coding_of(view).scale or 1) < 0:
        method = {"min": "max", "max": "min"}.get(method or "", method)
    view = as_stored(view)
    return (view if nodata is None else replace(view, meaning=None)), method


def usual_method(source: Spec, kind: str | None) -> str:
    """`kind=` overrules what a file's conventions suggest, but not what the user said when creating the source."""
    is_labels = kind == "labels" or (source.kind == "labels" and not (kind and source.is_revised))
    return "mode" if is_labels else "mean"


def checked_nodata(nodata: Any, dtype: np.dtype[Any]) -> Any:
    if nodata is None:
        return None
    given = np.asarray(float(nodata) if isinstance(nodata, str) and nodata.lower() == "nan" else nodata)
    if given.ndim or given.dtype.kind not in "biufc":
        raise ConfigError(f"nodata={nodata!r} must be one number")
    return cast(given, dtype, "nodata").item()


def window_of(given: Any, spec: Spec, per: Index = ()) -> Index:
    """The factors of a single step. Time and channel are left alone unless there is nothing else."""
    others = [axis for axis in range(len(spec.shape)) if spec.frame.role(axis) != "space"]
    return checked_factors(given, spec, per, others if len(others) < len(spec.shape) else ())


def checked_factors(given: Any, spec: Spec, per: Index, fixed: Iterable[int]) -> Index:
    """One step's factors. A single number, or None for the default, leaves the axes in `per` and `fixed` alone."""
    ndim, alone = len(spec.shape), {*per, *fixed}
    if given is None:
        # Halve the axes with the smallest voxels, and any other whose voxels that would leave further behind.
        free = [axis for axis in range(ndim) if axis not in alone and spec.shape[axis] > 1]
        sizes = [abs(size) for size in in_one_unit(spec.frame, free)[0]]
        finest = min((sizes[axis] for axis in free), default=0)
        return tuple(2 if axis in free and sizes[axis] <= finest * math.sqrt(2) else 1 for axis in range(ndim))
    skip = tuple(alone) if np.ndim(given) == 0 else per
    factors = whole_numbers("factors", per_axis("factors", given, spec.frame.dims, [1] * ndim, skip), 1)
    if any(factors[axis] > 1 for axis in per):
        raise ConfigError(f"factors={given!r} joins indices that per= keeps apart; give those axes a factor of 1")
    if math.prod(map(min, factors, spec.shape)) > _MOST_WINDOW or max(factors) > _MOST_WINDOW:
        raise ConfigError(f"factors={given!r} makes windows of over 2**31 elements; downsample in several steps")
    return factors
