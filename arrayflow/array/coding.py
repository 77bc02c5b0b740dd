"""What a variable's stored numbers stand for: missing values, scale factors and offsets, as xarray reads them."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.casting import cast
from arrayflow.array.io_context import IOContext
from arrayflow.array.patches import as_slices
from arrayflow.array.view import Part, View
from arrayflow.array.volume import DerivedVolume
from arrayflow.errors import ConfigError
from arrayflow.formats.conventions import FILL, MISSING
from arrayflow.geometry import Box, Index, Ranges


@dataclass(frozen=True, slots=True)
class Coding:
    dtype: np.dtype[Any]  # as stored
    signed: np.dtype[Any]  # what the stored bits mean, which `_Unsigned` can change
    missing: tuple[Any, ...] = ()  # NaN is always missing, and is not listed
    scale: Any = None
    offset: Any = None

    HASHED_AS = "Coding(dtype={dtype}, signed={signed}, missing={missing}, scale={scale}, offset={offset})"

    @classmethod
    def of(cls, dtype: np.dtype[Any], attrs: Mapping[str, Any], where: str) -> Coding:
        if dtype.kind not in "iuf":
            return cls(dtype, dtype)
        kind = {"true": "u", "false": "i"}.get(str(attrs.get("_Unsigned")).lower()) if dtype.kind != "f" else None
        signed, missing = np.dtype(f"{kind or dtype.kind}{dtype.itemsize}"), []
        for value in (item for name in MISSING for item in np.ravel(attrs.get(name, ()))):
            for meant in (dtype, signed):  # A value that neither dtype can hold marks no element as missing.
                with suppress(ConfigError):
                    missing.append(cast(np.asarray(value), meant, where).view(dtype)[()])
        scale, offset = (_factor(attrs, name, where) for name in ("scale_factor", "add_offset"))
        return cls(dtype, signed, tuple(dict.fromkeys(value for value in missing if value == value)), scale, offset)

    @property
    def is_packed(self) -> bool:
        return self.scale is not None or self.offset is not None

    @property
    def decoded(self) -> np.dtype[Any]:
        if not self.is_packed:
            if not self.missing or self.dtype.kind == "f":
                return self.signed
            return np.dtype("f4" if self.dtype.itemsize <= 2 else "f8")
        types = {np.asarray(each).dtype for each in (self.scale, self.offset) if each is not None}
        is_wide = self.offset is not None and self.dtype.kind in "iu" and self.dtype.itemsize == 4
        return np.dtype("f4" if types == {np.dtype("f4")} and self.scale is not None and not is_wide else "f8")

    def decode(self, stored: NDArray[Any]) -> NDArray[Any]:
        if self.is_plain:
            return stored
        values = stored.view(self.signed).astype(self.decoded)
        for value in self.missing:
            np.copyto(values, np.nan, where=stored == value)
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values

    def encode(self, values: NDArray[Any], where: str) -> NDArray[Any]:
        """Convert values to stored numbers.

        It is an error if a value would be read back as another one, apart from rounding to the scale factor.
        """
        if self.is_plain or values.dtype.kind not in "biuf":
            return cast(values, self.dtype, where)
        absent, numbers = np.asarray(values != values), values
        if self.is_packed:
            numbers = np.asarray((values.astype("f8") - float(self.offset or 0)) / float(self.scale or 1))
            if self.dtype.kind != "f":
                numbers, limits = np.asarray(np.rint(numbers)), np.iinfo(self.signed)
                self._refuse(values, (numbers < limits.min) | (numbers > limits.max), where, "is out of range")
        if self.missing:
            numbers = np.where(absent, np.zeros((), numbers.dtype), numbers)
        elif self.dtype.kind != "f":
            self._refuse(values, absent, where, f"needs a {FILL}")
        stored = np.array(cast(numbers, self.signed, where)).view(self.dtype)
        if self.missing:
            self._refuse(values, np.isin(stored, self.missing) & ~absent, where, "would be read back as missing")
            stored[absent] = self.missing[0]
        return stored

    @property
    def is_plain(self) -> bool:
        return not self.missing and not self.is_packed and self.signed == self.dtype

    def _refuse(self, values: NDArray[Any], wrong: Any, where: str, fault: str) -> None:
        if np.any(wrong):
            packing = f" with scale_factor {self.scale or 1} and add_offset {self.offset or 0}" * self.is_packed
            raise ConfigError(
                f"cannot store {values.flat[int(np.argmax(wrong))]} in {where}, which holds {self.signed}{packing}: "
                f"it {fault}; store the variable as floats, or with another encoding"
            )


def plain(dtype: np.dtype[Any]) -> Coding:
    return Coding(dtype, dtype)


def recoded(view: View, before: Coding, after: Coding, where: str) -> View:
    """A view of the numbers that stand for the same values in another coding. Errors name the destination `where`."""
    return view if before == after else View.of(Recoded(view, before, after, where))


class Recoded(DerivedVolume):
    def __init__(self, source: View, before: Coding, after: Coding, where: str) -> None:
        fill = np.zeros((), after.dtype)
        with suppress(ConfigError):
            fill = after.encode(before.decode(np.asarray(source.fill_value, source.dtype)), where)
        super().__init__(
            "values", replace(source.spec, dtype=after.dtype, fill_value=fill[()]), [source], (before, after)
        )
        self.before, self.after, self._where = before, after, where
        self.url = source.volume.url

    def meaning(self, own: Container[str] = ()) -> tuple[object, ...]:
        """The part of the fingerprint that describes this volume. It stays the same when the source grows."""
        return self._detail, self.inputs[0].volume.meaning(), self.inputs[0].placement

    @property
    def cast_bytes(self) -> int:
        encoding = 0 if self.after == plain(self.before.decoded) else 28
        return self.inputs[0].cast_bytes + self.before.dtype.itemsize + self.before.decoded.itemsize + 1 + encoding

    @property
    def file_lengths(self) -> Index:
        return self.inputs[0].file_lengths

    def under(self, ranges: Ranges) -> list[Part]:
        return [(self.inputs[0], Box((r[0] for r in ranges), (r[-1] + 1 for r in ranges)).shift(self.spec.origin))]

    def load(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        ((source, box),) = self.under(ranges)
        stored = source.read(box, ctx)[as_slices(range(0, r[-1] - r[0] + 1, r.step) for r in ranges)]
        out[...] = self.after.encode(self.before.decode(stored), self._where)


def _factor(attrs: Mapping[str, Any], name: str, where: str) -> Any:
    if attrs.get(name) is None:
        return None
    value = np.asarray(attrs[name])
    if value.size != 1 or value.dtype.kind not in "iuf" or not math.isfinite(value.item()):
        raise ConfigError(f"the {name} of {where} is {attrs[name]!r}, not a number; mend it, or leave out the variable")
    return value.ravel()[0] if value.dtype == np.float32 else float(value.item())
