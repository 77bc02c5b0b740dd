"""Volumes whose slices lie in separate files."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from arrayflow.array.files import WHOLE, FileVolume, reread_values, values_checksum
from arrayflow.array.interpreting import about_values
from arrayflow.array.io_context import IOContext
from arrayflow.array.volume import Volume
from arrayflow.errors import ConfigError, CorruptDataError, NotFoundError, warn
from arrayflow.formats import positions
from arrayflow.formats.files import Choice
from arrayflow.formats.files.series import Series, as_series, find_files
from arrayflow.formats.files.tiff import slice_spacing
from arrayflow.geometry import Index, Ranges
from arrayflow.identity.encoding import digest
from arrayflow.stores import Store, Version
from arrayflow.stores.concurrency import for_each
from arrayflow.stores.reading import ObjectFile

MOST_CHECKED = 2000
"""A local series of up to this many files has its headers compared when it is opened. In any other series, each file's
header is compared when that file is read.
"""


class SlicesVolume(Volume):
    store: Store

    def __init__(self, pattern: Store, series: Series, format: str | None, choice: Choice) -> None:
        self.url, self._pattern, self._series, self._format = pattern.url, pattern, series, format
        self._first = first = FileVolume(series.folder.child(series.names.flat[0]), format, choice)
        # The store is not the folder itself, because a plan's target may lie in that folder too.
        self.store = series.folder.child("*")
        choice = choice._replace(series=choice.series or None)
        self.identity = digest(series.folder.identity, series.rule, *[tuple(choice)] * (choice != WHOLE))
        self.attributes, self.notes = dict(first.attributes), [*first.notes, *filter(None, [series.doubt])]
        own, count = first.spec, series.names.ndim
        spare = next((name for name in "zt" if name not in own.frame.dims and name not in series.dims), None)
        dims = [name or spare for name in series.dims]
        spec = own.take((*[None] * count, *range(len(own.shape))))
        frame = replace(spec.frame, dims=(*dims, *(None if name in dims else name for name in own.frame.dims)))
        if own.format == "tiff" and "z" in dims and (spacing := slice_spacing(ObjectFile(first.store))):
            frame = frame.sized({"z": spacing})
        frame = positions.as_layers(frame, self.attributes)
        if "c" in dims:  # The first file describes only its own channel.
            self.attributes = {name: value for name, value in self.attributes.items() if name != positions.CHANNELS}
        is_revised = own.is_revised or bool(series.doubt) or (own.format == "tiff" and any(frame.units))
        self.spec = replace(spec, shape=series.names.shape + own.shape, frame=frame, is_revised=is_revised)
        if series.folder.read_concurrency == 1 and series.names.size <= MOST_CHECKED:
            for name in series.names.flat:
                with suppress(_Unreadable):
                    self._compare_places(self._file(name, damaged=_Unreadable))

    @property
    def read_overhead(self) -> int:
        return self._first.read_overhead

    @property
    def axes_in_a_file(self) -> Sequence[int]:
        return [axis + self._series.names.ndim for axis in self._first.axes_in_a_file]

    def load(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        count = self._series.names.ndim

        def read(item: tuple[tuple[Any, ...], str]) -> None:
            place, name = item
            ctx.check()
            file, own = self._file(name), IOContext(threads=1, spare=0)
            if self._lies_elsewhere(file):
                warn(
                    f"{file.url} lies elsewhere than {self._first.url}, whose transform their stack has; "
                    "warp them to one grid, or open them one by one"
                )
            indices = tuple(axis[at : at + 1] for axis, at in zip(ranges, place, strict=False)) + ranges[count:]
            self._read(file, indices, out[(*place, ...)], own)
            ctx.count("bytes_read", own.counts["bytes_read"])
            # The checksum says where in the stack the values lie, since a file may get another place in it.
            checksums = {name: values_checksum(indices, out[(*place, ...)], file.order)} if ctx.takes_checksums else {}
            ctx.saw(self.identity, {name: own.seen[file.identity][""]}, checksums)

        places = list(itertools.product(*map(range, out.shape[:count])))
        concurrency = ctx.concurrency(self.store.read_concurrency, len(places), self.read_overhead)
        for_each(read, zip(places, self.keys(ranges), strict=True), concurrency)

    def present_shape(self) -> Index:
        files = find_files(self._pattern)
        return (as_series(files) if files else self._series).names.shape + self._first.spec.shape

    def keys(self, ranges: Ranges) -> Iterable[str]:
        names = self._series.names
        return [names[index] for index in itertools.product(*ranges[: names.ndim])]

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return self._series.folder.versions(keys)

    def reread(self, key: str, noted: str, ctx: IOContext) -> bool:
        return reread_values(self, noted, ctx)

    def lies_in(self, folder: Store) -> bool:
        own = self._series.folder
        return any(f"{own.locate(name)}/".startswith(f"{folder.url.rstrip('/')}/") for name in self._series.names.flat)

    def _read(self, file: FileVolume, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        file.load(ranges[self._series.names.ndim :], out, ctx)

    def _lies_elsewhere(self, file: FileVolume) -> bool:
        """Whether the stack has a transform, and the file does not share it."""
        place = positions.placing(self.attributes)
        return bool(place) and place != positions.placing(file.attributes)

    def _compare_places(self, file: FileVolume) -> None:
        if self._lies_elsewhere(file):
            self.attributes = positions.unplaced(self.attributes)
            self.notes = [
                *self.notes,
                f"{file.url} lies elsewhere than {self._first.url}, so their stack has no one transform, and gets none",
            ]
            frame = replace(self.spec.frame, translation=(0.0,) * len(self.spec.shape))
            self.spec = replace(self.spec, frame=frame)

    def _file(self, name: str, damaged: type[CorruptDataError] = CorruptDataError) -> FileVolume:
        try:
            file = FileVolume(self._series.folder.child(name), self._format, self._first.choice)
        except (CorruptDataError, NotFoundError) as error:
            raise damaged(*error.args) from error.__cause__
        own, first = file.spec, self._first.spec
        if (own.shape, own.dtype) != (first.shape, first.dtype):
            raise CorruptDataError(
                f"{file.url} is {own.dtype} of shape {own.shape}, but {self._first.url} is {first.dtype} of shape "
                f"{first.shape}; replace the one that is wrong, or leave it out with a glob"
            )
        ours, theirs = (about_values(each.attributes) or "no such attribute" for each in (file, self._first))
        if ours != theirs:
            raise ConfigError(
                f"{file.url} has {ours}, but {self._first.url} has {theirs}, so the same numbers would mean "
                "different things in their stack; save them alike"
            )
        return file


class LinkedVolume(SlicesVolume):
    """An OME-TIFF image whose planes lie in several files."""

    def __init__(self, image: FileVolume) -> None:
        planes, folder = image.planes, image.store.parent()
        assert planes is not None
        assert folder is not None
        self.url, self.spec, self.attributes, self.notes = image.url, image.spec, image.attributes, image.notes
        self.store, self._series, self._pages = folder.child("*"), Series(folder, planes.names, (), None), planes.pages
        self._choice = Choice(level=image.choice.level, is_pages=True)
        self.identity = digest(folder.identity, planes.names.tolist(), planes.pages.tolist(), self._choice.level)

    @property
    def read_overhead(self) -> int:
        return 2 * self.spec.chunk_bytes

    @property
    def axes_in_a_file(self) -> Sequence[int]:
        return range(self._pages.ndim, len(self.spec.shape))[::-1]

    def present_shape(self) -> Index:
        return self.spec.shape

    def _read(self, file: FileVolume, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        count = self._pages.ndim
        page = int(self._pages[tuple(each[0] for each in ranges[:count])])
        if page >= file.spec.shape[0] or (file.spec.shape[1:], file.spec.dtype) != (
            self.spec.shape[count:],
            self.spec.dtype,
        ):
            raise CorruptDataError(
                f"{file.url} lacks a page that {self.url} lists, or has another shape or type; restore it"
            )
        file.load((range(page, page + 1), *ranges[count:]), out[None], ctx)

    def _file(self, name: str, damaged: type[CorruptDataError] = CorruptDataError) -> FileVolume:
        return FileVolume(self._series.folder.child(name), "tiff", self._choice)


class _Unreadable(CorruptDataError):
    """A file of a series is damaged. The series still opens, since its other slices can be read."""
