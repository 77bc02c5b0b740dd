"""Makes one variable of its parts in many files."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from arrayflow.array.coding import Coding
from arrayflow.array.files import FileVolume
from arrayflow.array.view import View
from arrayflow.datasets.dataset import MOST_HELD, NO_TIME, Variable
from arrayflow.datasets.many import recoding
from arrayflow.datasets.many.headers import Header, Headers
from arrayflow.datasets.many.placing import Placing, Span
from arrayflow.datasets.many.volume import FilesVolume, Piece, spec_of
from arrayflow.datasets.opening import variable_of
from arrayflow.errors import ConfigError, warn
from arrayflow.formats.conventions import FLAGS, numbers
from arrayflow.formats.documents import Document
from arrayflow.formats.files import Choice
from arrayflow.identity.encoding import digest

_OF_ONE_GRID = ("crs_wkt", "spatial_ref", "grid_mapping_name")


@dataclass
class Combiner:
    placing: Placing
    headers: Headers
    url: str
    path: str  # of the group in each file
    coordinates: frozenset[str]
    grid: set[str]  # bounds, grid mappings and cell measures
    bounded: Mapping[str, str]  # for each variable of bounds, its coordinate
    mains: Mapping[Header, str | None]  # the largest data variable of each file

    def variable(self, name: str, files: Sequence[Header]) -> Variable:
        """`files` are those that have it, in the order of their places."""
        first = files[0].entries[name]
        self._check_alike(name, files)
        axes = self.placing.axes
        files = [
            each
            for each in files
            if all(dim not in axes or each.entries[name].shape[at] for at, dim in enumerate(first.dims))
        ] or files[:1]
        dims = (*self._gained(name, files), *first.dims)
        cells = self._cells(name, files, dims)
        if not set(dims) & set(axes):
            path = f"{self.path}/{name}".lstrip("/")
            if name in files[0].values:
                return Variable.holding(dims, files[0].values[name], first.attrs)
            volume = FileVolume(self.headers.folder.child(files[0].name), "netcdf", Choice(path))
            return variable_of(View.of(volume), first.attrs, name)
        sizes = dict(zip(first.dims, first.shape, strict=True)) | {dim: axes[dim].size for dim in dims if dim in axes}
        shape = tuple(sizes[dim] for dim in dims)
        if all(name in each.values for each in files) and math.prod(shape) <= MOST_HELD:
            return self._held(name, files, dims, shape)
        return self._lazy(name, cells, dims, shape)

    def _check_alike(self, name: str, files: Sequence[Header]) -> None:
        first, is_time = files[0].entries[name], bool(recoding.timing(files[0], name))
        for header in files:
            own = header.entries[name]
            if own.fault:
                raise ConfigError(f"{name} in {self.placing.folder}/{header.name}: {own.fault}")
            if own.dims != first.dims or (own.dtype.kind in "iuf") != (first.dtype.kind in "iuf"):
                what = (
                    f"{name} is {first.dtype} along {first.dims} in one, and {own.dtype} along {own.dims} in the other"
                )
                raise self.placing.mismatch(files[0], header, what)
            if own.attrs is first.attrs:
                continue
            units = [each.attrs.get("units") for each in (first, own)]
            if all(units) and _spelled(units[0]) != _spelled(units[1]) and not (is_time and name in header.values):
                raise ConfigError(
                    f"{name} is in {units[0]!r} and in {units[1]!r} in {self.placing.pair(files[0], header)}; "
                    "convert one of them"
                )
            for key in FLAGS:
                if str(np.ravel(own.attrs.get(key, "")).tolist()) != str(np.ravel(first.attrs.get(key, "")).tolist()):
                    raise ConfigError(
                        f"{name} has other {key} in {self.placing.pair(files[0], header)}, so one number would stand "
                        "for two things; give them the same flags"
                    )
            if any(key in own.attrs and own.attrs[key] != first.attrs.get(key, own.attrs[key]) for key in _OF_ONE_GRID):
                raise self.placing.mismatch(files[0], header, f"{name} gives them different coordinate systems")

    def _gained(self, name: str, files: Sequence[Header]) -> list[str]:
        """The dimensions to add: a new one that the files are stacked along, or those in which its values differ."""
        axes, own = self.placing.axes, files[0].entries[name].dims
        lacking = [dim for dim, axis in axes.items() if dim not in own and all(each in axis.spans for each in files)]
        is_data = name not in self.coordinates and name not in self.grid
        new = [dim for dim in lacking if axes[dim].is_new and (is_data or dim in (name, self.bounded.get(name)))]
        if new or (own == (name,) and name not in axes):
            return new
        lacking = [dim for dim in lacking if len({axes[dim].spans[each] for each in files}) > 1]
        if not lacking or (not own and name in self.grid):  # The value of a grid mapping means nothing.
            return []
        if (pair := self._differing(name, files, [dim for dim in own if dim in axes])) is None:
            return []
        # Of all that describes the grid, only a scalar coordinate and its bounds may vary from file to file.
        if not is_data and files[0].entries.get(self.bounded.get(name, name), files[0].entries[name]).dims:
            raise self.placing.mismatch(*pair, f"they have other values of {name}")
        return [
            dim
            for dim in lacking
            if self._differing(name, files, [each for each in axes if each != dim and (each in own or each in lacking)])
        ]

    def _differing(self, name: str, files: Sequence[Header], dims: list[str]) -> tuple[Header, Header] | None:
        """Two files that lie in one place along those dimensions, and have other values of the variable."""
        places: dict[object, list[Header]] = {}
        for header in files:
            places.setdefault(tuple(self.placing.axes[dim].spans[header] for dim in dims), []).append(header)
        for headers in (each for each in places.values() if len(each) > 1):
            if all(name in each.values for each in headers):
                contents = [
                    digest(each.tolist()) for each in recoding.common(headers, name, self.placing.folder).values
                ]
            else:
                is_alike = recoding.is_alike([each.entries[name] for each in headers])
                contents = self.headers.checksums(headers, name) if is_alike else [each.name for each in headers]
            for header, content in zip(headers, contents, strict=True):
                if content != contents[0]:
                    return headers[0], header
        return None

    def _cells(self, name: str, files: Sequence[Header], dims: tuple[str, ...]) -> dict[tuple[Span, ...], Header]:
        """The file for each place along the variable's dimensions. Files must not overlap or leave a corner out."""
        placing, cells = self.placing, dict[tuple[Span, ...], Header]()
        along = [dim for dim in dims if dim in placing.axes]
        everywhere: dict[object, Header] = {}
        for header in files:
            cells.setdefault(tuple(placing.axes[dim].spans[header] for dim in along), header)
            other = everywhere.setdefault(tuple(axis.spans.get(header) for axis in placing.axes.values()), header)
            if other is not header and self.mains[header] == self.mains[other] == name:
                if placing.axes:
                    raise placing.overlap(other, header, " and ".join(placing.axes))
                raise ConfigError(
                    f"{placing.pair(other, header)} overlap: both have {name}, and no coordinate tells them apart; "
                    "leave one out, or name the dimension to join them along with concat_dim="
                )
        if len(everywhere) < len(files) and dims != (name,) and not (name in self.grid and not dims):
            shared = [dim for dim, axis in placing.axes.items() if all(each in axis.spans for each in files)]
            if pair := self._differing(name, files, shared):
                raise placing.mismatch(*pair, f"they have other values of {name}")
        if name in self.mains.values() or not all(name in each.values for each in files):
            self._check_grid(cells, along)
        return cells

    def _check_grid(self, cells: dict[tuple[Span, ...], Header], along: list[str]) -> None:
        placing, spans = (
            self.placing,
            [{cell[at]: header for cell, header in cells.items()} for at in range(len(along))],
        )
        for dim, own in zip(along, spans, strict=True):
            for before, after in itertools.pairwise(sorted(own)):
                if after[0] < before[1] and (placing.axes[dim].is_time or len(along) == 1):
                    raise placing.overlap(own[before], own[after], dim)
                if after[0] < before[1]:
                    raise placing.mismatch(own[before], own[after], f"their values of {dim} differ, and overlap")
        if len(cells) < math.prod(map(len, spans)):
            absent = next(cell for cell in itertools.product(*spans) if cell not in cells)
            owners = [own[span] for own, span in zip(spans, absent, strict=True)]
            other = next(at for at, owner in enumerate(owners) if owner is not owners[0])
            what = f"no file has the {along[0]} of the first with the {along[other]} of the second"
            raise placing.mismatch(owners[0], owners[other], what)

    def _held(self, name: str, files: Sequence[Header], dims: tuple[str, ...], shape: tuple[int, ...]) -> Variable:
        (parts, attrs), axes = recoding.common(files, name, self.placing.folder), self.placing.axes
        values, owners = np.zeros(shape, np.result_type(*{each.dtype for each in parts})), np.full(shape, -1, np.int32)
        for number, (header, part) in enumerate(zip(files, parts, strict=True)):
            place: tuple[Any, ...] = tuple(
                slice(*axes[dim].spans[header]) if dim in axes else slice(None) for dim in dims
            )
            taken = owners[place] >= 0
            if taken.any() and (clash := taken & (values[place] != part) & (part == part)).any():
                raise self.placing.mismatch(files[owners[place][clash][0]], header, f"they have other values of {name}")
            values[place], owners[place] = part, number
        if (owners < 0).any():
            self._warn_of_holes(name, files, dims)
            missing = Coding.of(values.dtype, attrs, name).missing
            if values.dtype.kind in "iu" and not missing:
                is_time = bool(recoding.timing(files[0], name))
                values, missing = values.astype("i8" if is_time else "f8"), (NO_TIME,) * is_time
            values[owners < 0] = missing[0] if missing else np.nan if values.dtype.kind == "f" else ""
        return Variable.holding(dims, values, _with_whole_range(attrs, files, name))

    def _lazy(
        self, name: str, cells: dict[tuple[Span, ...], Header], dims: tuple[str, ...], shape: tuple[int, ...]
    ) -> Variable:
        axes, files = self.placing.axes, list(cells.values())
        along, entries = [dim for dim in dims if dim in axes], [each.entries[name] for each in files]
        edges = [
            sorted({0, size, *(end for cell in cells for end in cell[along.index(dim)])}) if dim in axes else [0, size]
            for dim, size in zip(dims, shape, strict=True)
        ]
        pieces = {
            tuple(cell[along.index(dim)][0] if dim in axes else 0 for dim in dims): Piece(
                each.name, each.version, each.entries[name]
            )
            for cell, each in cells.items()
        }
        first, has_holes = entries[0], len(pieces) < math.prod(len(each) - 1 for each in edges)
        if has_holes:
            self._warn_of_holes(name, files, dims)
        dtype, attrs = first.dtype.newbyteorder("=") if first.dtype.kind in "iuf" else first.dtype, dict(first.attrs)
        missing = Coding.of(dtype, attrs, name).missing
        decodes = dtype.kind in "iuf" and (not recoding.is_alike(entries) or (has_holes and not missing))
        if decodes:
            dtype = recoding.decoded_type(entries, has_holes)
            attrs, missing = recoding.decoded_attributes(attrs, dtype), (np.nan,) * (dtype.kind == "f")
        fill = np.asarray(missing[0], dtype)[()] if missing else np.zeros((), dtype)[()]
        spec, path = spec_of(first, dims, shape, dtype, fill), f"{self.path}/{name}".lstrip("/")
        volume = FilesVolume(self.headers.folder, path, f"{self.url}/{name}", spec, edges, pieces, decodes)
        volume.attributes = attrs = _with_whole_range(attrs, files, name)
        return variable_of(View.of(volume), attrs, name)

    def _warn_of_holes(self, name: str, files: Sequence[Header], dims: tuple[str, ...]) -> None:
        """A variable may be absent for some time. Along another dimension, it must lie on another grid."""
        placing = self.placing
        for dim in (dim for dim in dims if dim in placing.axes):
            axis, covered = placing.axes[dim], np.zeros(placing.axes[dim].size, bool)
            for span in {axis.spans[each] for each in files}:
                covered[slice(*span)] = True
            if not covered.all():
                other = next(each for each, (start, stop) in axis.spans.items() if start <= covered.argmin() < stop)
                if not axis.is_time and not axis.is_new and self.mains[other] != self.mains[files[0]]:
                    raise placing.mismatch(files[0], other, f"they have other values of {dim}")
                warn(f"no file has {name} for the {dim} of {placing.folder}/{other.name}, so it is missing there")


def _spelled(units: object) -> str:
    """The same for m s-1, m s**-1 and m/s."""
    text = re.sub(
        r"\s*/\s*([A-Za-z]+)(\d*)", lambda match: f" {match[1]}-{match[2] or 1}", re.sub(r"\*\*|\^", "", str(units))
    )
    return " ".join(re.split(r"[\s.*]+", text.strip())).replace("degrees", "degree")


def _with_whole_range(attrs: Document, files: Sequence[Header], name: str) -> Document:
    """`actual_range` is of all the files."""
    if "actual_range" not in attrs:
        return attrs
    ends = [numbers(each.entries[name].attrs.get("actual_range")) for each in files]
    kept = {key: value for key, value in attrs.items() if key != "actual_range"}
    return kept | {"actual_range": [min(map(min, ends)), max(map(max, ends))]} if all(ends) else kept
