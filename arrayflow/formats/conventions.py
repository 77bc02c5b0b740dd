"""The attributes that say what an array's numbers mean. They are CF's, and each reader translates into them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

FILL = "_FillValue"
MISSING = (FILL, "missing_value")
PACKING = (*MISSING, "scale_factor", "add_offset", "_Unsigned")
VALID = ("valid_range", "valid_min", "valid_max")
FLAGS = ("flag_values", "flag_masks", "flag_meanings")
ABOUT_VALUES = (*PACKING, *VALID, *FLAGS)

OF_THE_END = ("time_coverage_end", "stop_time", "stop_date", "end_time", "end_date")
"""The attributes in which a dataset says when it ends."""

NETCDF_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
"""What NetCDF stores where nothing was written, in a variable with no `_FillValue`. Its guide exempts bytes."""

_EAST = {"degrees_east", "degree_east", "degree_e", "degrees_e", "degreee", "degreese"}


def numbers(value: Any) -> list[Any]:
    """The numbers in an attribute, as Python's. Some tools write them as text."""
    found = []
    for item in np.ravel(np.asarray(() if value is None else value, object)):
        try:
            item = item.item() if isinstance(item, np.generic) else item
            found.append(item if isinstance(item, int | float) else float(item))
        except (TypeError, ValueError):
            continue
    return found


def default_fill(dtype: np.dtype[Any], dims: Iterable[str | None]) -> Any:
    """NetCDF's for a variable, or None. Dimensions that h5netcdf has had to make up show a plain HDF5 file."""
    return None if any(str(dim).startswith("phony_dim") for dim in dims) else NETCDF_FILLS.get(dtype.str[1:])


def valid_range(attrs: Mapping[str, Any]) -> tuple[Any, Any]:
    """The least and the greatest valid number. An end that is not stated is None."""
    if len(both := numbers(attrs.get("valid_range"))) == 2:
        low, high = both
    else:
        low, high = (next(iter(numbers(attrs.get(name))), None) for name in VALID[1:])
    return low if low == low else None, high if high == high else None


def are_categories(attrs: Mapping[str, Any]) -> bool:
    """Whether CF's flags describe all the values. In some measurements they only name the reasons for a gap."""
    flags, (low, high) = numbers(attrs.get("flag_values")), valid_range(attrs)
    if numbers(attrs.get("scale_factor")) not in ([], [1]) or numbers(attrs.get("add_offset")) not in ([], [0]):
        return False
    is_valid = ((low is None or flag >= low) and (high is None or flag <= high) for flag in flags)
    return any(is_valid) if flags else any(name in attrs for name in FLAGS)


def is_longitude(attrs: Mapping[str, Any]) -> bool:
    units = str(attrs.get("units")).strip().lower()
    return units in _EAST or (str(attrs.get("standard_name")).endswith("longitude") and units.startswith("deg"))
