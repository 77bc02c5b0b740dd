"""The one place that decides what an array's numbers mean: which are missing, and how the others are packed.

Readers report their format's conventions as CF attributes. An operation that combines values passes its source through
`as_stored` or `as_values`, and then finds what it must leave out in the view's `meaning`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.array.attributes import source_attributes
from arrayflow.array.casting import cast
from arrayflow.array.coding import Coding, plain, recoded
from arrayflow.array.levels import if_readable
from arrayflow.array.meaning import Meaning
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, warn
from arrayflow.formats import conventions
from arrayflow.formats.conventions import ABOUT_VALUES, FILL, MISSING, NETCDF_FILLS, PACKING, VALID, numbers
from arrayflow.formats.documents import read_document
from arrayflow.formats.layout import MARK
from arrayflow.formats.zarr import fills
from arrayflow.identity.encoding import digest


def as_stored(view: View) -> View:
    """The view with its meaning, for an operation whose result keeps the source's packing and attributes."""
    coding = coding_of(view)
    if coding.signed != coding.dtype:
        view = replace(view, casts=(*view.casts, coding.signed))
    return replace(view, meaning=meaning_of(view.dtype, value_attributes(view), default_fill(view)))


def as_values(view: View) -> View:
    """The values that the numbers stand for, with their meaning."""
    coding, attrs = coding_of(view), value_attributes(view)
    if not coding.is_packed:
        return as_stored(view)
    return unpacked(view, coding, attrs, default_fill(view))[0]


def unpacked(view: View, coding: Coding, attrs: Mapping[str, Any], default: Any) -> tuple[View, dict[str, Any]]:
    """The decoded view, in which NaN is missing, and the attributes that are true of it."""
    stored = meaning_of(coding.dtype, attrs, default) or Meaning()
    found = {name: value for name, value in attrs.items() if name not in PACKING}
    ends = [stored.low, stored.high]
    if coding.is_packed or coding.signed != coding.dtype:
        ends = [None if end is None else _decoded(coding, end) for end in ends][:: -1 if (coding.scale or 1) < 0 else 1]
        found = {name: value for name, value in found.items() if name not in VALID}
        found |= {name: end for name, end in zip(VALID[1:], ends, strict=True) if end is not None}
    missing = [_decoded(coding, default)] if default in stored.missing and default not in coding.missing else []
    missing = [math.nan] * (coding.decoded.kind == "f" and stored.has_gaps) + missing
    period = 360.0 if conventions.is_longitude(attrs) and coding.decoded.kind == "f" else None
    meaning = Meaning(tuple(missing), ends[0], ends[1], period).or_none()
    values = recoded(view, coding, plain(coding.decoded), view.volume.url)
    return replace(values, frame=view.frame, meaning=meaning), found


def coding_of(view: View) -> Coding:
    return Coding.of(view.dtype, value_attributes(view), view.volume.url)


def meaning_of(dtype: np.dtype[Any], attrs: Mapping[str, Any], default: Any = None) -> Meaning | None:
    """The meaning of stored numbers with these attributes. `default` is missing unless they have a `_FillValue`."""
    if dtype.kind not in "iuf":
        return None
    coding = Coding.of(dtype, attrs, "the source")
    missing = [value.view(coding.signed).item() for value in coding.missing]
    low, high = _valid_range(coding, attrs)
    if default is not None and FILL not in attrs and coding.signed == dtype:
        missing.append(default)
    if dtype.kind == "f" and (missing or (low, high) != (None, None) or any(name in attrs for name in MISSING)):
        says_nan = any(value != value for value in numbers(attrs.get(FILL)))
        missing.insert(0 if says_nan or not coding.missing else len(missing), math.nan)
    period = 360.0 if conventions.is_longitude(attrs) and dtype.kind == "f" and not coding.is_packed else None
    return Meaning(tuple(dict.fromkeys(missing)), low, high, period).or_none()


def default_fill(view: View) -> Any:
    """The number that NetCDF itself takes for missing, if the view shows such a file's numbers or a copy of them."""
    volume, spec = view.volume, view.volume.spec
    if spec.dtype.str[1:] not in NETCDF_FILLS:
        return None
    if volume.inputs:
        found = None if volume.is_computed or volume.inputs[0].dtype != spec.dtype else default_fill(volume.inputs[0])
    elif spec.format == "netcdf":
        found = conventions.default_fill(spec.dtype, spec.frame.dims)
    elif planned := view.planned_metadata:
        found = planned.default_fill
    else:
        found = None
        if isinstance(volume, StoredVolume):
            with if_readable():
                found = (read_document(volume.store, MARK) or {}).get("default_fill")
    return next(iter(_after_casts([found], view)), None) if found else None


def value_attributes(view: View) -> dict[str, Any]:
    """The attributes that say what the view's numbers mean."""
    volume = view.volume
    if volume.is_join:
        found, *others = map(value_attributes, volume.inputs)
        if any(digest(about_values(each)) != digest(about_values(found)) for each in others):
            warn(
                f"the arrays in {volume.url} differ in their packing or missing values, which are therefore ignored; "
                "to combine NetCDF files, give the plan a list of their paths"
            )
            return {}
    elif volume.described_by is not volume:
        found = value_attributes(volume.inputs[0])
    else:
        stored = source_attributes(view)
        stored = fills.parsed(volume.spec, stored) if FILL in stored else stored
        found = {name: stored[name] for name in (*ABOUT_VALUES, "units", "standard_name") if name in stored}
    if not view.casts or volume.spec.dtype.kind not in "iuf":
        return found
    coding = Coding.of(volume.spec.dtype, found, volume.url)
    if coding.signed != coding.dtype and view.casts[0] == coding.signed:
        ends = _valid_range(coding, found)
        found = {name: value for name, value in found.items() if name not in ("_Unsigned", *VALID)}
        found |= {name: end for name, end in zip(VALID[1:], ends, strict=True) if end is not None}
    for name in set(MISSING) & set(found):
        own = [value for value in numbers(found[name]) if value != value]
        own += Coding.of(coding.dtype, {name: found[name]}, volume.url).missing
        if kept := _after_casts(own, view):
            found[name] = kept if kept[1:] else kept[0]
    return found


def about_values(attrs: Mapping[str, Any]) -> dict[str, str]:
    """The attributes on packing and missing values, in a form that compares."""
    return {name: str(np.ravel(attrs[name]).tolist()) for name in (*PACKING, *VALID) if name in attrs}


def _after_casts(values: list[Any], view: View) -> list[Any]:
    """What the view's casts make of those stored numbers, less any that a cast would turn into an ordinary one."""
    kept = []
    for value in values:
        with suppress(ConfigError, ValueError, OverflowError):
            number = np.asarray(value, view.volume.spec.dtype)
            for dtype in view.casts:
                is_sign = {number.dtype.kind, dtype.kind} == {"i", "u"} and number.itemsize == dtype.itemsize
                number = number.view(dtype) if is_sign else cast(number, dtype, "", rounding=dtype.kind == "f")
            kept.append(number.item())
    return kept


def _valid_range(coding: Coding, attrs: Mapping[str, Any]) -> tuple[Any, Any]:
    """In stored numbers. An end that excludes nothing is None."""
    ends = list(conventions.valid_range(attrs))
    if coding.dtype.kind == "f":
        types = (getattr(attrs.get(name), "dtype", coding.dtype) for name in VALID)
        if not coding.is_packed and any(each.kind in "iu" and each.itemsize <= 2 for each in types):
            warn(f"the valid range {ends} is ignored, since it is in integers and left over from packing; delete it")
            return None, None
        with np.errstate(over="ignore"):
            ends = [None if end is None else coding.dtype.type(end).item() for end in ends]
    else:
        # CF wants the range in packed numbers. Older files give it in floats, as the values that those stand for.
        if coding.is_packed and any(isinstance(end, float) for end in ends):
            scale, offset = float(coding.scale or 1), float(coding.offset or 0)
            ends = [end if end is None else np.rint((end - offset) / scale) for end in ends][:: -1 if scale < 0 else 1]
        elif coding.signed.kind == "u" and coding.signed != coding.dtype:
            ends = [end if end is None else end % 2 ** (8 * coding.dtype.itemsize) for end in ends]
        limits, (low, high) = np.iinfo(coding.signed), ends
        ends = [
            math.ceil(low) if low is not None and limits.min < low <= limits.max else None,
            math.floor(high) if high is not None and limits.min <= high < limits.max else None,
        ]
    is_empty = None not in ends and ends[0] > ends[1]
    return (None, None) if is_empty else (ends[0], ends[1])


def _decoded(coding: Coding, number: Any) -> Any:
    return replace(coding, missing=()).decode(np.array([number], coding.signed).view(coding.dtype)).item()
