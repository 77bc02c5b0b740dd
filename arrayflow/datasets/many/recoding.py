"""Brings the numbers of one variable in many files into one packing, and its times into one unit."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.coding import Coding
from arrayflow.array.interpreting import about_values, meaning_of
from arrayflow.datasets.dataset import NO_TIME, TIMING, counts_time
from arrayflow.datasets.links import BOUNDS, named_by
from arrayflow.datasets.many.headers import Header
from arrayflow.errors import ConfigError, require
from arrayflow.formats.conventions import FILL, PACKING, VALID, default_fill
from arrayflow.formats.documents import Document
from arrayflow.formats.files.reader import Entry

# In nanoseconds, the coarsest first.
_UNITS = {"days": 86400 * 10**9, "hours": 3600 * 10**9, "minutes": 60 * 10**9, "seconds": 10**9}
_UNITS |= {"milliseconds": 10**6, "microseconds": 1000, "nanoseconds": 1}
_SHORT = {"d": "days", "h": "hours", "hr": "hours", "min": "minutes", "s": "seconds", "sec": "seconds"}
_SHORT |= {"ms": "milliseconds", "msec": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_CALENDARS = {"365_day": "noleap", "366_day": "all_leap", "gregorian": "standard", "proleptic_gregorian": "standard"}


class Common(NamedTuple):
    """A small variable of each file, in one coding."""

    values: list[NDArray[Any]]
    attrs: Document


def is_alike(entries: Sequence[Entry]) -> bool:
    """Whether equal stored numbers mean the same in all."""
    distinct = {(id(each.attrs), each.dtype): each for each in entries}.values()
    return (
        len(
            {
                (
                    each.dtype.newbyteorder("=") if each.dtype.kind in "iuf" else each.dtype,
                    *about_values(each.attrs).items(),
                )
                for each in distinct
            }
        )
        == 1
    )


def decoded_type(entries: Sequence[Entry], has_holes: bool = False) -> np.dtype[Any]:
    """One that holds the values of all, and NaN if any can be missing."""
    distinct = list({(id(each.attrs), each.dtype): each for each in entries}.values())
    dtype = np.result_type(*{_coding(each).decoded for each in distinct})
    has_gaps = has_holes or any(meaning_of(each.dtype, each.attrs) for each in distinct)
    return np.result_type(dtype, np.float32) if has_gaps else dtype


def decoded_attributes(attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> Document:
    found = {name: value for name, value in attrs.items() if name not in (*PACKING, *VALID)}
    return found | ({FILL: dtype.type(np.nan)} if dtype.kind == "f" else {})


def decode(stored: NDArray[Any], entry: Entry, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The values that a file's numbers stand for, with NaN for all that its attributes call missing."""
    coding = _coding(entry)
    values = coding.decode(stored).astype(dtype, copy=False)
    meaning = (
        meaning_of(stored.dtype, entry.attrs, default_fill(stored.dtype, entry.dims)) if dtype.kind == "f" else None
    )
    if meaning and (absent := meaning.absent(stored.view(coding.signed))).any():
        return np.where(absent, dtype.type(np.nan), values)
    return values


def timing(header: Header, name: str) -> Document:
    """The units and the calendar of a variable of times. Bounds have those of what they bound."""
    entry = header.entries[name]
    parents = (
        ()
        if "units" in entry.attrs
        else (each for each in header.entries.values() if name in named_by(each.attrs, *BOUNDS))
    )
    attrs = {**next(iter(parents), entry).attrs, **entry.attrs}
    return {key: attrs[key] for key in TIMING if key in attrs} if counts_time(attrs, entry.dtype) else {}


def common(headers: Sequence[Header], name: str, folder: str) -> Common:
    """The values that the headers keep of a variable. Where the files agree, they are as they are stored."""
    entries, values = [each.entries[name] for each in headers], [each.values[name] for each in headers]
    first = timing(headers[0], name)
    times = [timing(each, name) for each in headers] if first or "units" in entries[-1].attrs else [first]
    if is_alike(entries) and all(each == first for each in times):
        return Common(values, dict(entries[0].attrs))
    if entries[0].dtype.kind in "SUT":
        return Common(values, dict(entries[0].attrs))
    if all(each == first for each in times) and not first:
        dtype = decoded_type(entries)
        decoded = [decode(own, entry, dtype) for own, entry in zip(values, entries, strict=True)]
        return Common(decoded, decoded_attributes(entries[0].attrs, dtype))
    counts = []
    for header, own, entry, stored in zip(headers, times, entries, values, strict=True):
        try:
            counts.append(_nanoseconds(stored, entry, own, first))
        except (ValueError, LookupError, OverflowError) as error:
            raise ConfigError(
                f"{name} is counted in {first} in {folder}/{headers[0].name}, but in {own} in {header.name}, and we "
                f"cannot convert that ({error}); give the files one calendar"
            ) from None
    return _in_one_unit(counts, {**entries[0].attrs, **first})


def _coding(entry: Entry) -> Coding:
    return Coding.of(entry.dtype.newbyteorder("="), entry.attrs, entry.path or "a variable")


def _nanoseconds(stored: NDArray[Any], entry: Entry, own: Document, wanted: Document) -> NDArray[Any]:
    """Since the epoch of `wanted`, as Python's integers, which do not overflow. None is a missing time."""
    (unit, epoch), (_, origin) = _parsed(**own), _parsed(**wanted)
    if _calendar(own) != _calendar(wanted):
        raise ValueError("the calendars differ")
    coding = _coding(entry)
    numbers = coding.decode(stored) if coding.is_packed else stored
    absent = (
        np.isin(stored, coding.missing) | (numbers != numbers) | (stored == NO_TIME if stored.dtype == "i8" else False)
    )

    def count(number: Any, is_absent: bool) -> int | None:
        if is_absent:
            return None
        # A float has no true digits below a microsecond, unless it counts smaller units.
        grain = min(unit, 1000)
        return int(number // 1) * unit + int(np.rint(number % 1 * (unit // grain))) * grain + epoch - origin

    found = map(count, numbers.ravel().tolist(), absent.ravel().tolist())
    return np.array(list(found), object).reshape(stored.shape)


def _in_one_unit(counts: list[NDArray[Any]], attrs: Document) -> Common:
    """That of the first file if it counts all times exactly, and else the coarsest that does."""
    own, since = _parsed(**{key: attrs[key] for key in TIMING if key in attrs})[0], attrs["units"].partition(" since ")
    known = {count for each in counts for count in each.flat if count is not None}
    name, unit = next((name, n) for name, n in _UNITS.items() if n <= own and not any(count % n for count in known))
    if max(map(abs, known), default=0) // unit >= 2**63:
        raise ConfigError(f"the files' times are too far from {since[2]} to count in {name}; round them")
    convert = np.frompyfunc(lambda count: NO_TIME if count is None else count // unit, 1, 1)
    values = [np.asarray(convert(each), np.int64) for each in counts]
    kept = {key: value for key, value in attrs.items() if key not in (*PACKING, *VALID, "actual_range")}
    return Common(values, kept | {"units": "".join((name, *since[1:]))})


def _calendar(attrs: Mapping[str, Any]) -> str:
    name = str(attrs.get("calendar", "standard")).lower()
    return _CALENDARS.get(name, name)


@functools.lru_cache(maxsize=64)
def _parsed(units: str, calendar: str = "standard") -> tuple[int, int]:
    """The unit and the epoch, in nanoseconds. The calendars of the real world count from one day."""
    unit, _, start = " ".join(units.split()).partition(" since ")
    name = unit.lower().removesuffix("s") if len(unit) > 2 else unit.lower()
    is_month = name == "month" and calendar == "360_day"
    size = 30 * _UNITS["days"] if is_month else _UNITS[_SHORT.get(name, f"{name}s")]
    if not start:
        return size, 0
    date = require("cftime", "xarray", "Converting times").num2date(0, f"seconds since {start}", calendar.lower())
    seconds = date.toordinal() * 86400 + date.hour * 3600 + date.minute * 60 + date.second
    return size, seconds * 10**9 + date.microsecond * 1000
