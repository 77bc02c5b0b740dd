"""The spellings of units: OME-Zarr wants names, N5 symbols, and precomputed nanometres."""

from __future__ import annotations

from collections.abc import Iterable

from arrayflow.geometry import Frame

# Each unit by its name in OME-Zarr: its length in nanometres if it is one, its symbol, and other spellings.
_UNITS: dict[str, tuple[float | None, str, *tuple[str, ...]]] = {
    "picometer": (1e-3, "pm"),
    "angstrom": (0.1, "angstrom", "\N{ANGSTROM SIGN}", "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}", "ångström"),
    "nanometer": (1.0, "nm"),
    "micrometer": (1e3, "um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "\\u00b5m", "micron"),
    "millimeter": (1e6, "mm"),
    "centimeter": (1e7, "cm"),
    "decimeter": (1e8, "dm"),
    "meter": (1e9, "m"),
    "kilometer": (1e12, "km"),
    "inch": (2.54e7, "inch", "in", "inches"),
    "foot": (3.048e8, "ft", "feet"),
    "picosecond": (None, "ps"),
    "nanosecond": (None, "ns", "nsec"),
    "microsecond": (None, "us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s", "usec"),
    "millisecond": (None, "ms", "msec"),
    "second": (None, "s", "sec"),
    "minute": (None, "min"),
    "hour": (None, "h", "hr"),
    "day": (None, "d"),
}
_NAMES = {spelling: name for name, (_, *spellings) in _UNITS.items() for spelling in (name, *spellings)}


def spelled_out(unit: str) -> str:
    """The name of a unit. A symbol's case matters, and a word's case and plural do not. An unknown one is kept."""
    text = unit.strip()
    word = text.lower().replace("metre", "meter")
    return _NAMES.get(text) or (len(word) > 2 and (_NAMES.get(word) or _NAMES.get(word.removesuffix("s")))) or unit


def symbol(unit: str) -> str:
    known = _UNITS.get(spelled_out(unit))
    return known[1] if known else unit


def nanometers(unit: str) -> float | None:
    """None for what is no length."""
    return _UNITS.get(spelled_out(unit), (None,))[0]


def size_ratio(frame: Frame, axis: int, other: Frame, other_axis: int) -> float:
    """How many times as large one voxel size is as another."""
    ours, theirs = nanometers(frame.units[axis] or ""), nanometers(other.units[other_axis] or "")
    return frame.voxel_size[axis] / (other.voxel_size[other_axis] or 1) * (ours / theirs if ours and theirs else 1)


def in_one_unit(frame: Frame, axes: Iterable[int]) -> tuple[tuple[float, ...], str | None]:
    """The voxel sizes, with the lengths on those axes converted to the unit of the last, and that unit."""
    lengths = {axis: nanometers(frame.units[axis] or "") for axis in axes}
    if (last := max((axis for axis, length in lengths.items() if length), default=None)) is None:
        return frame.voxel_size, None
    unit = lengths[last] or 1
    ratios = [(lengths.get(axis) or unit) / unit for axis in range(len(frame.dims))]
    sizes = (
        size if ratio == 1 else float(f"{size * ratio:.15g}")
        for size, ratio in zip(frame.voxel_size, ratios, strict=True)
    )
    return tuple(sizes), frame.units[last]
