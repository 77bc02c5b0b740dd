"""A dataset as plans see it: views of stored numbers, and the attributes that say what those mean."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.coding import Coding, Recoded
from arrayflow.array.interpreting import default_fill, meaning_of, unpacked
from arrayflow.array.io_context import IOContext
from arrayflow.array.meaning import Meaning
from arrayflow.array.view import View
from arrayflow.array.volume import HeldVolume
from arrayflow.datasets import links
from arrayflow.errors import ConfigError, suggest
from arrayflow.formats.conventions import FILL, NETCDF_FILLS, PACKING

MOST_HELD = 2**22
"""The elements of a coordinate, or a variable of times or text, that is worked on in memory."""

TIMING = ("units", "calendar")
NO_TIME = np.iinfo(np.int64).min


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
        return counts_time(self.all_attrs, self.view.dtype)

    @property
    def is_text(self) -> bool:
        return self.view.dtype.kind in "OSTU"

    @property
    def coding(self) -> Coding:
        coding = Coding.of(self.view.dtype, self.attrs, self.view.volume.url)
        if self.is_time and self.view.dtype == np.int64:
            return replace(coding, missing=(*coding.missing, np.int64(NO_TIME)))
        return coding

    @property
    def meaning(self) -> Meaning | None:
        """That of its stored numbers."""
        return None if self.is_time else meaning_of(self.view.dtype, self.attrs, default_fill(self.view))

    def unpacked(self) -> Variable:
        """With the values that the numbers stand for, and NaN for those that its packing calls missing.

        The view's meaning says which others are missing.
        """
        volume, attrs = self.view.volume, self.all_attrs
        if attrs.get("dtype") == "bool":  # NetCDF has no such type.
            attrs = {name: value for name, value in attrs.items() if name not in (*PACKING, "dtype")}
            return Variable(replace(self.view, casts=(*self.view.casts, np.dtype(bool))), attrs)
        view, attrs = unpacked(self.view, self.coding, attrs, None if self.is_time else default_fill(self.view))
        meaning = view.meaning and view.meaning.without_nan()
        if isinstance(volume, Recoded) and volume.before.is_plain and self.view.map == View.of(volume).map:
            view = volume.inputs[0]  # Packing them first would round them.
        if view.dtype.kind == "f" and view.dtype.itemsize > 2 and FILL not in self.attrs and meaning is None:
            # Values that came through xarray do not say that they are NetCDF's, whose default is never a measurement.
            meaning = Meaning((NETCDF_FILLS["f8"],), is_presumed=True)
        return Variable(replace(view, meaning=meaning), attrs)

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
        return view.read(view.box, IOContext())


@dataclass(frozen=True, slots=True)
class Dataset:
    url: str
    variables: Mapping[str, Variable]
    coordinates: frozenset[str]
    attrs: Mapping[str, Any]
    format: str = ""
    groups: tuple[str, ...] = ()  # those inside it
    is_many: bool = False  # whether it is given as any number of files

    @property
    def sizes(self) -> dict[str, int]:
        return {dim: size for variable in self.variables.values() for dim, size in variable.sizes.items()}

    @property
    def main(self) -> Variable:
        """The largest variable, whose axes are those meant by a keyword that names none."""
        data = [name for name in self.variables if name not in self.coordinates]
        grid = links.grid_variables(self.variables)
        names = [name for name in data if name not in grid] or data or self.variables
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
        """Those variables, the coordinates on their dimensions, and whatever their attributes name."""
        if names is None:
            return self
        wanted = links.with_companions(
            links.checked_names(names, self.variables, self.url), self.variables, self.coordinates
        )
        kept = {name: variable for name, variable in self.variables.items() if name in wanted}
        return replace(self, variables=kept, coordinates=self.coordinates.intersection(kept), groups=())

    def before_the_run(self) -> Dataset:
        """For a plan's output: with the coordinates, times and text that the plan will write, taken from its source."""
        labels = {
            name: replace(each, view=replace(each.twin, frame=each.view.frame))
            for name, each in self.variables.items()
            if each.twin
            and not each.twin.volume.is_computed
            and (name in self.coordinates or each.is_time or each.is_text)
        }
        return replace(self, variables={**self.variables, **labels})

    def is_time(self, dim: str) -> bool:
        return dim.lower() in ("t", "time") or (dim in self.variables and self.variables[dim].is_time)

    def find_dim(self, keyword: str, dim: object) -> str:
        if dim is None:
            raise ConfigError(f"{keyword} has an axis with no name, but {self.url} is a dataset; give it named axes")
        if not isinstance(dim, str) or dim not in self.sizes:
            raise ConfigError(
                f"{keyword} names the dimension {dim!r}, which {self.url} lacks; {suggest(dim, self.sizes)}"
            )
        return dim


def described(url: str, variables: Mapping[str, Variable], attrs: Mapping[str, Any], **more: Any) -> Dataset:
    """The dataset of stored variables, whose attributes say which are coordinates and which are bounds."""
    found = dict(variables)
    for variable in variables.values():
        for bounds in links.named_by(variable.attrs, *links.BOUNDS):
            if variable.is_time and bounds in found:
                implied = {name: variable.attrs[name] for name in TIMING if name in variable.attrs}
                found[bounds] = replace(found[bounds], implied=implied)
    return Dataset(url, found, links.coordinates_of(found, attrs), attrs, **more)


def counts_time(attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> bool:
    is_counted = re.match(r"\s*\w+\s+since\s", str(attrs.get("units")))
    return bool(is_counted) or "timedelta64" in str(attrs.get("dtype")) or dtype.kind in "mM"
