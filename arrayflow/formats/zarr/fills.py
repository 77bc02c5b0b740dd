"""Where Zarr keeps a variable's `_FillValue`, by xarray's conventions.

In v3 it is an attribute, in base64 unless it is whole. In v2 it is the array's fill value. But a fill value of zero
is what Zarr gives an array that has no missing values at all, so that one marks nothing unless the array is packed.
"""

from __future__ import annotations

import base64
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from arrayflow.formats.conventions import FILL
from arrayflow.formats.spec import Spec


def from_zarr(spec: Spec, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes, with `_FillValue` as a plain value."""
    if FILL in stored:
        return parsed(spec, stored)
    return {**stored, FILL: spec.fill_value} if _marks_missing(spec, stored) else dict(stored)


def parsed(spec: Spec, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Like `from_zarr`, for attributes that have a `_FillValue`."""
    attrs = dict(stored)
    if spec.format == "zarr3":
        with suppress(ValueError, TypeError, struct.error):
            attrs[FILL] = _parsed(attrs[FILL], spec.dtype)
    return attrs


def to_zarr(spec: Spec, attrs: Mapping[str, Any]) -> dict[str, Any]:
    stored = {name: value for name, value in attrs.items() if name != FILL}
    if FILL in attrs and spec.dtype.kind in "biufc" and not _marks_missing(spec, attrs):
        value = np.asarray(attrs[FILL]).ravel()[0]
        stored[FILL] = _spelled(value, spec.dtype) if spec.format == "zarr3" else value
    return stored


def _marks_missing(spec: Spec, attrs: Mapping[str, Any]) -> bool:
    if spec.format != "zarr2" or not spec.declares_fill or not all(spec.frame.dims) or spec.dtype.kind not in "iufc":
        return False
    return bool(spec.fill_value != 0) or "scale_factor" in attrs or "add_offset" in attrs


def _parsed(value: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "c":
        return complex(*(_parsed(part, np.dtype(float)) for part in value))
    if isinstance(value, str) and dtype.kind in "fS":
        data = base64.standard_b64decode(value)
        return data if dtype.kind == "S" else struct.unpack("<d", data)[0]
    return value


def _spelled(value: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "c":
        return [_spelled(part, np.dtype(float)) for part in (value.real, value.imag)]
    return base64.standard_b64encode(struct.pack("<d", value)).decode() if dtype.kind == "f" else value
