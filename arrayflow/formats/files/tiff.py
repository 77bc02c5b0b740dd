"""TIFF stacks, through tifffile. A read decodes only the strips or tiles that it touches."""

from __future__ import annotations

import itertools
import math
import struct
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import NotFoundError, UnsupportedError, require
from arrayflow.formats.documents import LIMIT
from arrayflow.formats.files.ome_tiff import Description, Planes, sibling
from arrayflow.formats.files.reader import Choice, Described, FileReader, RawReader
from arrayflow.formats.files.tiff_file import tiff_file
from arrayflow.formats.files.tiff_metadata import Metadata
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame, Index, Ranges
from arrayflow.geometry.axes import is_whole
from arrayflow.geometry.grid import split_range
from arrayflow.stores import Store
from arrayflow.stores.concurrency import for_each
from arrayflow.stores.reading import ObjectFile

COMPANION = ".companion.ome"
_MOST_LISTED, _DESCRIPTION = 8, 270


def open_tiff(file: ObjectFile, choice: Choice) -> FileReader:
    if file.store.name.lower().endswith(COMPANION):
        return _linked(file, Description(file.read_at(0, LIMIT), file.store), choice)
    with tiff_file(file) as tiff:
        if not tiff.pages:
            raise ValueError("it holds no image")
        if choice.is_pages:
            return _pages(tiff, range(len(tiff.pages)), (len(tiff.pages),), choice.level)
        _check_description(tiff)
        ome = _description(tiff, file.store)
        if ome and ome.has_other_files:
            return _linked(file, ome, choice)
        # tifffile logs a broken chain of pages and goes on with the pages before the break.
        tiff.filehandle.seek(tiff.pages.next_page_offset)
        if any(tiff.filehandle.read(tiff.tiff.offsetsize)) and not tiff.series[0].is_truncated:
            raise ValueError("its list of pages is cut off")
        return _series(file, tiff, ome, choice)


def slice_spacing(file: ObjectFile) -> tuple[float, str | None] | None:
    """The distance to the next slice, and its unit, which a file of one slice may give."""
    with tiff_file(file) as tiff:
        ome = _description(tiff, file.store)
        return Metadata(tiff, tiff.pages.first, ome, ome.own_image if ome else 0).sizes().get("z")


@dataclass(frozen=True, slots=True)
class LinkedReader:
    """An image whose planes lie in several files. It only says where: `LinkedVolume` reads them."""

    spec: Spec
    planes: Planes

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], concurrency: int) -> int:
        raise UnsupportedError("its image lies in several files, so it cannot be one slice; open it by its own path")


def _series(file: ObjectFile, tiff: Any, ome: Description | None, choice: Choice) -> FileReader:
    every, number = tiff.series, _checked(file.store.url, "series", choice.series or 0, len(tiff.series))
    base, notes = every[number], list[str]()
    if choice.series is None and not ome and len(every) > 1 and (stack := _as_one_stack(every)):
        _checked(file.store.url, "level", choice.level, 1)
        shape, axes = stack
        full = shape
        reader: FileReader = SegmentReader([page for each in every for page in each], shape, tiff)
    else:
        series = base.levels[_checked(file.store.url, "level", choice.level, len(base.levels))]
        shape, full, axes = tuple(map(int, series.shape)), tuple(map(int, base.shape)), series.axes
        if series.dataoffset is None:
            reader = SegmentReader(list(series), shape, tiff)
        elif series.dataoffset + series.nbytes > tiff.filehandle.size:
            raise ValueError("it is shorter than its images")
        else:
            dtype = series.dtype.newbyteorder(tiff.byteorder)
            reader = RawReader.of("tiff", shape, dtype, Frame.plain(len(shape)), series.dataoffset, "C")
        if choice.series is None and [each.keyframe.is_mask for each in every] == [False, True]:
            notes.append(
                "has a mask band, which is not applied; open it with series=1 and give that as mask=, or give the "
                "file a no-data value. series=0 reads the image without this warning"
            )
        elif choice.series is None and len(every) > 1:
            notes.append(_other_series(len(every), 0, [str(each.shape) for each in every[:_MOST_LISTED]]))
        if (
            base.kind == "generic"
            and not choice.level
            and not all(each.keyframe.is_reduced for each in base.levels[1:])
        ):
            notes.append(f"also holds {len(base.levels) - 1} smaller images, which are left out; read one with level=")
        if tiff.is_imagej and not ome:
            notes += _fewer_images(tiff, sum(each.size for each in every) // base.keyframe.size)
    if ome and len(ome.images) != len(every):  # tifffile passes over an image that has no pages.
        names = [image.get("Name") for image in ome.images]
        number = names.index(base.name) if base.name and base.name in names else min(number, len(names) - 1)
    metadata = Metadata(tiff, base.keyframe, ome, number, notes)
    spec = metadata.describe(reader.spec, axes, full if len(full) == len(shape) else shape)
    is_joined = len(every) > 1 and shape != base.shape
    return Described(
        replace(spec, is_revised=spec.is_revised or is_joined), reader, metadata.attributes, metadata.notes
    )


def _fewer_images(tiff: Any, count: int) -> list[str]:
    """A large ImageJ stack has one page, with the other images after it. A tool that splits a stack keeps its count."""
    listed = int(tiff.imagej_metadata.get("images", 0))
    if listed > count and tiff.filehandle.size > (count + 1) * tiff.pages.first.nbytes + 2**20:
        raise ValueError(f"it is cut off before the end of its {listed} images")
    return [f"has {count} of the {listed} images that its description lists, so it may be cut off"] * (listed > count)


def _as_one_stack(every: list[Any]) -> tuple[Index, str] | None:
    """The shape and axes of a stack that was written a page or a batch at a time, and so has a series for each."""
    first = every[0]
    if any(each.keyframe.hash != first.keyframe.hash for each in every):
        return None
    if all(each.shape == first.shape for each in every):
        return (len(every), *map(int, first.shape)), f"I{first.axes}"
    longest = max(every, key=lambda each: each.ndim)
    inner = tuple(map(int, longest.shape[1:]))
    if len(inner) < first.keyframe.ndim or not all(inner in (each.shape, each.shape[1:]) for each in every):
        return None
    return (sum(each.size for each in every) // math.prod(inner), *inner), longest.axes


def _linked(file: ObjectFile, ome: Description, choice: Choice) -> FileReader:
    count = len(ome.images)
    number = _checked(file.store.url, "series", ome.own_image if choice.series is None else choice.series, count)
    planes, store = ome.planes(number), file.store
    names = list(dict.fromkeys(planes.names.flat))
    for name in (name for name in names if not sibling(store, name).head("").version):
        raise NotFoundError(
            f"{store.url} is one image with {name}, which is missing; put that beside it, under that name"
        )
    with tiff_file(ObjectFile(sibling(store, names[0]))) as tiff:
        page, is_whole_here = tiff.pages[int(planes.pages.flat[0])], names == [store.name]
        numbers, lead = (planes.pages.ravel().tolist(), planes.pages.shape) if is_whole_here else ([page.index], ())
        reader: FileReader = _pages(tiff, numbers, lead, choice.level)
        spec = reader.spec.take((*[None] * (planes.pages.ndim - len(lead)), *range(len(reader.spec.shape))))
        spec = replace(spec, shape=(*planes.pages.shape, *spec.shape[planes.pages.ndim :]))
        notes = [_other_series(count, number, [])] if count > 1 and choice.series is None else []
        metadata = Metadata(tiff, page, ome, number, notes)
        spec = metadata.describe(spec, planes.axes + page.axes, (*planes.pages.shape, *page.shape))
    spec = replace(spec, is_revised=True)
    return Described(spec, reader if is_whole_here else LinkedReader(spec, planes), metadata.attributes, metadata.notes)


def _pages(tiff: Any, numbers: Any, lead: Index, level: int) -> SegmentReader:
    """Those pages, or their reduced levels, in an array whose first axes have the shape `lead`."""
    if max(numbers) >= len(tiff.pages):
        raise ValueError("it has fewer pages than its OME-XML says")
    pages = [tiff.pages.get(number) for number in numbers]
    if level:
        level = _checked(tiff.filename, "level", level, 1 + len(pages[0].pages or ()))
        pages = [page.pages[level - 1] if level else page for page in pages]
    return SegmentReader(pages, (*lead, *map(int, pages[0].shape)), tiff)


def _other_series(count: int, chosen: int, shapes: list[str]) -> str:
    listed = f", of the shapes {', '.join(shapes)}{', ...' * (count > len(shapes))}" if shapes else ""
    return f"holds {count} series{listed}, and only series {chosen} is read; choose one with series="


def _checked(url: str, name: str, number: Any, count: int) -> int:
    if not is_whole(number) or not -count <= number < count:
        raise NotFoundError(f"{url} has no {name} {number!r}; choose from 0 to {count - 1}")
    return int(number) % count


def _check_description(tiff: Any) -> None:
    """OME-XML often comes last in the file, and tifffile passes over a tag that reaches beyond the end."""
    layout, handle = tiff.tiff, tiff.filehandle
    handle.seek(tiff.pages.first.offset)
    (count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    for entry in [handle.read(layout.tagsize) for _ in range(count)]:
        length, value = struct.unpack(layout.tagformat2, entry[4:])
        is_outside = struct.unpack(layout.tagformat1, entry[:4])[0] == _DESCRIPTION and length > len(value)
        if is_outside and struct.unpack(layout.offsetformat, value)[0] + length > handle.size:
            raise ValueError("its description is cut off")


def _description(tiff: Any, store: Store) -> Description | None:
    """tifffile reads a file whose XML does not parse as a plain stack, and so do we."""
    try:
        found = Description(tiff.ome_metadata, store) if tiff.is_ome else None
    except SyntaxError:
        return None
    return found if found and found.images else None


class SegmentReader:
    """The array's axes are those that count pages, then those of one page."""

    def __init__(self, pages: list[Any], shape: Index, tiff: Any) -> None:
        if any(page is None for page in pages):
            raise ValueError("some of the pages that its description lists are missing")
        if any(page.parent is not tiff for page in pages):
            raise UnsupportedError("its pages lie in several files that no OME-XML links; export it as OME-TIFF")
        first, tifffile = pages[0].keyframe, require("tifffile", "files", "Reading TIFF")
        if any(page.keyframe.hash != first.hash for page in pages):
            raise UnsupportedError("its pages differ in type or compression; save them all alike")
        if first.dtype is None or first.compression not in tifffile.TIFF.DECOMPRESSORS:
            name = getattr(first.compression, "name", first.compression)
            raise UnsupportedError(f"tifffile cannot decode its type, or its compression {name}; save it with another")
        # A page is (separate samples, depth, length, width, contiguous samples), less the axes of size 1.
        tile = (first.tiledepth, first.tilelength, first.tilewidth)
        segment = (1, *(tile if first.is_tiled else (1, first.rowsperstrip, first.imagewidth)), first.shaped[4])
        inside = [min(size, n) for size, n in zip(segment, first.shaped, strict=True) if n > 1]
        long = [axis for axis, n in enumerate(shape) if n > 1]
        in_page = long[len(long) - len(inside) :]
        if [shape[a] for a in in_page] != [n for n in first.shaped if n > 1] or (
            math.prod(shape) != len(pages) * first.size
        ):
            raise ValueError(f"its {len(pages)} pages of {first.shape} do not make up its shape {shape}")
        sizes = dict(zip(in_page, inside, strict=True))
        chunks = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
        self.spec = Spec.plain("tiff", shape, first.dtype, chunks, Frame.plain(len(shape)))
        self._offsets = np.concatenate([page.dataoffsets for page in pages])
        self._lengths = np.concatenate([page.databytecounts for page in pages])
        self._counts = tuple(-(-n // chunk) for n, chunk in zip(shape, chunks, strict=True))
        if len(self._offsets) != math.prod(self._counts):
            raise ValueError("its pages have the wrong number of strips or tiles")
        if int(np.max(self._offsets + self._lengths)) > tiff.filehandle.size:
            raise ValueError("it is shorter than its images")
        self._per_page = len(self._offsets) // len(pages)
        self._page_shape, self._in_page = first.shaped, in_page
        self._decode, self._tables, self._nodata = first.decode, first.jpegtables, first.nodata

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], concurrency: int) -> int:
        sizes = []

        def read_segment(piece: tuple[Any, ...]) -> None:
            cell, inner, places = zip(*piece, strict=True)
            number = int(np.ravel_multi_index(cell, self._counts))
            offset, length = int(self._offsets[number]), int(self._lengths[number])
            data = file.read_at(offset, length)
            out[places] = (
                self._segment(data, number)[tuple(slice(r.start, r.stop, r.step) for r in inner)]
                if data
                else self._nodata
            )
            sizes.append(length)

        for_each(read_segment, itertools.product(*map(split_range, ranges, self.spec.chunks)), concurrency)
        return sum(sizes)

    def _segment(self, data: bytes, number: int) -> NDArray[Any]:
        decoded = self._decode(data, number % self._per_page, jpegtables=self._tables)[0]
        kept: NDArray[Any] = decoded[None][tuple(slice(None) if n > 1 else 0 for n in self._page_shape)]
        return np.expand_dims(kept, [a for a in range(len(self.spec.shape)) if a not in self._in_page])
