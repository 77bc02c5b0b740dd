"""A dataset as plans see it: views of stored numbers, and the attributes that say what those mean."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.trace import Trace
from arrayflow.array.view import View
from arrayflow.array.volume import HeldVolume
from arrayflow.datasets.coding import PACKING, Coding, Recoded, plain, recoded
from arrayflow.errors import ConfigError, suggest

MOST_HELD = 2**22
"""The elements of a coordinate, or a variable of times or text, that is worked on in memory."""

TIMING = ("units", "calendar")
_NO_TIME = np.iinfo(np.int64).min


@dataclass(frozen=True, slots=True)
class Variable:
    view: View  # It starts at index 0, and each of its axes has a name.
    attrs: Mapping[str, Any]
    implied: Mapping[str, Any] = field(default_factory=dict)  # Bounds have the units of what they bound.
    twin: View | None = None  # for a plan's output: the same numbers, to be had before the plan has run

    @classmethod
    def holding(cls, dims: Sequence[str], values: NDArray[Any], attrs: Mapping[str, Any]) -> Variable:
        view = View.of(HeldVolume(values))
        return cls(replace(view, frame=replace(view.frame, dims=tuple(dims))), attrs)

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(map(str, self.view.frame.dims))

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.view.box.shape, strict=True))

    @property
    def all_attrs(self) -> dict[str, Any]:
        return {**self.implied, **self.attrs}

    @property
    def is_time(self) -> bool:
        """Whether it holds instants or durations."""
        counted = re.match(r"\s*\w+\s+since\s", str(self.all_attrs.get("units")))
        return bool(counted) or "timedelta64" in str(self.attrs.get("dtype")) or self.view.dtype.kind in "mM"

    @property
    def is_text(self) -> bool:
        return self.view.dtype.kind in "OSTU"

    @property
    def coding(self) -> Coding:
        coding = Coding.of(self.view.dtype, self.attrs, self.view.volume.url)
        if self.is_time and self.view.dtype == np.int64:
            return replace(coding, missing=(*coding.missing, np.int64(_NO_TIME)))
        return coding

    def unpacked(self) -> Variable:
        """With the values that the numbers stand for, and NaN for those that are missing."""
        volume, coding = self.view.volume, self.coding
        attrs = {name: value for name, value in self.all_attrs.items() if name not in PACKING}
        if isinstance(volume, Recoded) and volume.before.is_plain and self.view.map == View.of(volume).map:
            return Variable(volume.inputs[0], attrs)  # Packing them first would round them.
        if attrs.get("dtype") == "bool":  # NetCDF has no such type.
            del attrs["dtype"]
            return Variable(replace(self.view, casts=(*self.view.casts, np.dtype(bool))), attrs)
        if not coding.is_plain:
            attrs = {
                name: value for name, value in attrs.items() if not name.startswith("valid_") or not coding.is_packed
            }
        view = recoded(self.view, coding, plain(coding.decoded), volume.url)
        return Variable(replace(view, frame=self.view.frame), attrs)

    def transposed(self, dims: Iterable[str]) -> Variable:
        order = tuple(map(self.dims.index, dims))

        def turned(view: View) -> View:
            return replace(view.remap(view.map.transpose(order)), frame=self.view.frame.take(order))

        return replace(self, view=turned(self.view), twin=self.twin and turned(self.twin))

    def read(self) -> NDArray[Any]:
        """All of its stored numbers."""
        view = self.twin or self.view
        if view.box.size > MOST_HELD:
            raise ConfigError(
                f"{view.volume.url} would be worked on in memory, but has over {MOST_HELD:,} elements; "
                "leave it out with variables="
            )
        return view.read(view.box, Trace())


@dataclass(frozen=True, slots=True)
class Dataset:
    url: str
    variables: Mapping[str, Variable]
    coordinates: frozenset[str]
    attrs: Mapping[str, Any]
    format: str = ""
    groups: tuple[str, ...] = ()  # those inside it

    @property
    def sizes(self) -> dict[str, int]:
        return {dim: size for variable in self.variables.values() for dim, size in variable.sizes.items()}

    @property
    def main(self) -> Variable:
        """The largest variable, whose axes are those meant by a keyword that names none."""
        names = [name for name in self.variables if name not in self.coordinates] or self.variables
        return max(map(self.variables.__getitem__, names), key=lambda each: (len(each.dims), each.view.box.size))

    def checked(self) -> Dataset:
        sizes = self.sizes
        for name, variable in self.variables.items():
            for dim, size in variable.sizes.items():
                if size != sizes[dim]:
                    raise ConfigError(
                        f"in {self.url}, {name} has {size} along {dim}, but another variable has {sizes[dim]}; "
                        "if a writer was interrupted, run it again, or else choose some with variables="
                    )
        return self

    def select(self, names: str | Sequence[str] | None) -> Dataset:
        """Those variables, and the coordinates on their dimensions."""
        if names is None:
            return self
        wanted = [names] if isinstance(names, str) else list(names) if isinstance(names, Iterable) else []
        if not wanted:
            raise ConfigError(f"variables={names!r} names none; give a list of names, or leave it out for all")
        for name in wanted:
            if not isinstance(name, str) or name not in self.variables:
                raise ConfigError(f"{self.url} has no variable {name!r}; {suggest(name, self.variables)}")
        dims = {dim for name in wanted for dim in self.variables[name].dims}
        kept = {
            name: variable
            for name, variable in self.variables.items()
            if name in wanted or (name in self.coordinates and dims.issuperset(variable.dims))
        }
        return replace(self, variables=kept, coordinates=self.coordinates.intersection(kept), groups=())

    def find_dim(self, keyword: str, dim: object) -> str:
        if not isinstance(dim, str) or dim not in self.sizes:
            raise ConfigError(
                f"{keyword} names the dimension {dim!r}, which {self.url} lacks; {suggest(dim, self.sizes)}"
            )
        return dim


def described(url: str, variables: Mapping[str, Variable], attrs: Mapping[str, Any], **more: Any) -> Dataset:
    """The dataset of stored variables, whose attributes say which are coordinates and which are bounds."""
    found = dict(variables)
    for variable in variables.values():
        bounds = variable.attrs.get("bounds")
        if variable.is_time and isinstance(bounds, str) and bounds in found:
            implied = {name: variable.attrs[name] for name in TIMING if name in variable.attrs}
            found[bounds] = replace(found[bounds], implied=implied)
    names = {name for own in (attrs, *(each.attrs for each in found.values())) for name in listed_coordinates(own)}
    names |= {name for name, variable in found.items() if variable.dims[:1] == (name,)}
    return Dataset(url, found, frozenset(names.intersection(found)), attrs, **more)


def listed_coordinates(attrs: Mapping[str, Any]) -> list[str]:
    text = attrs.get("coordinates")
    return text.split() if isinstance(text, str) else []
