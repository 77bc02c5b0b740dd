"""Which of an array's numbers mean that a value is missing, and whether its values wrap around, as angles do."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Meaning:
    """What an operation that combines values has to know about them. `interpreting` works it out."""

    missing: tuple[Any, ...] = ()  # NaN may be one of them.
    low: Any = None  # Smaller numbers are missing too,
    high: Any = None  # and so are larger ones.
    period: float | None = None  # 360 for longitudes
    # Set if the only missing number is NetCDF's default fill, which the file does not declare and rarely holds.
    is_presumed: bool = False

    HASHED_AS = "Meaning(missing={missing}, low={low}, high={high}, period={period})"

    @property
    def has_gaps(self) -> bool:
        return bool(self.missing) or self.low is not None or self.high is not None

    def or_none(self) -> Meaning | None:
        """This meaning, or None if it has neither missing values nor a period."""
        return self if self.has_gaps or self.period else None

    def without_nan(self) -> Meaning | None:
        """This meaning without NaN among its missing values, for an operation that leaves NaN out in any case."""
        return replace(self, missing=tuple(each for each in self.missing if each == each)).or_none()

    def absent(self, data: NDArray[Any]) -> NDArray[np.bool_]:
        """True where an element is missing."""
        found = np.zeros(data.shape, bool)
        with np.errstate(over="ignore"):
            for value in self.missing:
                found |= data == value if value == value else data != data
            if self.low is not None:
                found |= data < self.low
            if self.high is not None:
                found |= data > self.high
        return found

    def nodata(self, dtype: np.dtype[Any]) -> Any:
        """The number for a result that has no value, or None if no value can be missing."""
        if self.missing or not self.has_gaps:
            return next(iter(self.missing), None)
        if dtype.kind == "f":
            return math.nan
        limits = np.iinfo(dtype)
        return limits.max if self.high is not None and self.high < limits.max else limits.min

    def replaced(self, data: NDArray[Any], value: Any) -> NDArray[Any]:
        """The data with `value` for each missing element. It is copied only if there is one."""
        absent = self.absent(data)
        return np.where(absent, np.asarray(value).astype(data.dtype), data) if absent.any() else data

    def matters_to(self, data: NDArray[Any]) -> bool:
        """Whether ignoring this meaning could change a result that is computed from `data`."""
        steps = (np.abs(np.diff(data, axis=axis)) for axis in range(data.ndim) if self.period)
        return bool(self.absent(data).any()) or any((each > (self.period or 0) / 2).any() for each in steps)
