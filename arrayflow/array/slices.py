"""A volume that is a series of files of one shape."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from arrayflow.array.files import FileVolume, reread_values, values_checksum
from arrayflow.array.trace import Trace
from arrayflow.array.volume import Volume
from arrayflow.errors import CorruptDataError, NotFoundError
from arrayflow.formats.files.series import Series, find_series
from arrayflow.formats.files.tiff import slice_spacing
from arrayflow.geometry import Index, Ranges
from arrayflow.identity.encoding import digest
from arrayflow.stores import Store, Version
from arrayflow.stores.lanes import for_each
from arrayflow.stores.reading import ObjectFile

MOST_CHECKED = 2000
"""Up to this many local files have their headers compared at once. Otherwise each is when it is read."""


class SlicesVolume(Volume):
    store: Store

    def __init__(self, pattern: Store, series: Series, format: str | None) -> None:
        self.url, self._pattern, self._series, self._format = pattern.url, pattern, series, format
        # Not the folder itself, which may well hold a plan's target too.
        self.store = series.folder.child("*")
        self.identity = digest(series.folder.identity, series.rule)
        self._first = first = FileVolume(series.folder.child(series.names.flat[0]), format)
        own, count = first.spec, series.names.ndim
        spare = next((name for name in "zt" if name not in own.frame.dims and name not in series.dims), None)
        dims = [name or spare for name in series.dims]
        spec = own.take((*[None] * count, *range(len(own.shape))))
        frame = replace(spec.frame, dims=(*dims, *(None if name in dims else name for name in own.frame.dims)))
        if own.format == "tiff" and "z" in dims and (spacing := slice_spacing(ObjectFile(first.store))):
            frame = frame.sized({"z": spacing})
        self.spec = replace(spec, shape=series.names.shape + own.shape, frame=frame)
        if series.folder.read_lanes == 1 and series.names.size <= MOST_CHECKED:
            for name in series.names.flat:
                with suppress(_Unreadable):
                    self._file(name, damaged=_Unreadable)

    @property
    def read_overhead(self) -> int:
        return self._first.read_overhead

    @property
    def axes_in_a_file(self) -> Sequence[int]:
        return [axis + self._series.names.ndim for axis in self._first.axes_in_a_file]

    def load(self, ranges: Ranges, out: NDArray[Any], trace: Trace) -> None:
        count = self._series.names.ndim

        def read(item: tuple[tuple[Any, ...], str]) -> None:
            place, name = item
            trace.check()
            file, own = self._file(name), Trace(threads=1, spare=0)
            file.load(ranges[count:], out[(*place, ...)], own)
            trace.count("bytes_read", own.counts["bytes_read"])
            # The checksum says where in the stack the values lie, since a file may get another place in it.
            indices = tuple(axis[at : at + 1] for axis, at in zip(ranges, place, strict=False)) + ranges[count:]
            checksums = (
                {name: values_checksum(indices, out[(*place, ...)], file.order)} if trace.takes_checksums else {}
            )
            trace.saw(self.identity, {name: own.seen[file.identity][""]}, checksums)

        places = list(itertools.product(*map(range, out.shape[:count])))
        lanes = trace.lanes(self.store.read_lanes, len(places), self.read_overhead)
        for_each(read, zip(places, self.keys(ranges), strict=True), lanes)

    def present_shape(self) -> Index:
        series = find_series(self._pattern)
        return (series or self._series).names.shape + self._first.spec.shape

    def keys(self, ranges: Ranges) -> Iterable[str]:
        names = self._series.names
        return [names[index] for index in itertools.product(*ranges[: names.ndim])]

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return self._series.folder.versions(keys)

    def reread(self, key: str, noted: str, trace: Trace) -> bool:
        return reread_values(self, noted, trace)

    def lies_in(self, folder: Store) -> bool:
        own = self._series.folder
        return any(f"{own.locate(name)}/".startswith(f"{folder.url.rstrip('/')}/") for name in self._series.names.flat)

    def _file(self, name: str, damaged: type[CorruptDataError] = CorruptDataError) -> FileVolume:
        try:
            file = FileVolume(self._series.folder.child(name), self._format)
        except (CorruptDataError, NotFoundError) as error:
            raise damaged(*error.args) from error.__cause__
        own, first = file.spec, self._first.spec
        if (own.shape, own.dtype) != (first.shape, first.dtype):
            raise CorruptDataError(
                f"{file.url} is {own.dtype} of shape {own.shape}, but {self._first.url} is {first.dtype} of shape "
                f"{first.shape}; replace the one that is wrong, or leave it out with a glob"
            )
        return file


class _Unreadable(CorruptDataError):
    """The other slices can be read all the same."""
