"""The spellings of units: OME-Zarr wants names, N5 symbols, and precomputed nanometres."""

from __future__ import annotations

_NAMES = {
    "pm": "picometer",
    "\N{ANGSTROM SIGN}": "angstrom",
    "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}": "angstrom",
    "nm": "nanometer",
    "um": "micrometer",
    "\N{MICRO SIGN}m": "micrometer",
    "\N{GREEK SMALL LETTER MU}m": "micrometer",
    "micron": "micrometer",
    "mm": "millimeter",
    "cm": "centimeter",
    "m": "meter",
    "km": "kilometer",
    "us": "microsecond",
    "ms": "millisecond",
    "s": "second",
    "sec": "second",
    "min": "minute",
    "h": "hour",
    "d": "day",
}
_SYMBOLS = {name: symbol for symbol, name in reversed(_NAMES.items())} | {"angstrom": "angstrom"}
_NANOMETERS = {"pm": 1e-3, "angstrom": 0.1, "nm": 1.0, "um": 1e3, "mm": 1e6, "cm": 1e7, "m": 1e9, "km": 1e12}


def spelled_out(unit: str) -> str:
    return _NAMES.get(unit, unit)


def symbol(unit: str) -> str:
    name = spelled_out(unit).replace("metre", "meter")
    return _SYMBOLS.get(name) or _SYMBOLS.get(spelled_out(name.removesuffix("s")), unit)


def nanometers(unit: str) -> float | None:
    """None for what is no length."""
    return _NANOMETERS.get(symbol(unit))
