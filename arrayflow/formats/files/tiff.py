"""TIFF stacks, through tifffile. A read decodes only the strips or tiles that it touches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import require
from arrayflow.formats.files.reader import FileReader, RawReader
from arrayflow.formats.spec import Spec
from arrayflow.formats.units import spelled_out
from arrayflow.geometry import Dims, Frame, Index, Ranges
from arrayflow.geometry.grid import split_range
from arrayflow.stores.lanes import for_each
from arrayflow.stores.local import LocalStore
from arrayflow.stores.reading import ObjectFile


def open_tiff(file: ObjectFile) -> FileReader:
    with _opened(file) as tiff:
        if not tiff.series:
            raise ValueError("it holds no image")
        series = tiff.series[0]
        # tifffile logs a broken chain of pages and goes on with the pages before the break.
        tiff.filehandle.seek(tiff.pages.next_page_offset)
        if not series.is_truncated and any(tiff.filehandle.read(tiff.tiff.offsetsize)):
            raise ValueError("its list of pages is cut off")
        shape, axes, parts = tuple(map(int, series.shape)), series.axes, [series]
        # A stack that was written a page at a time has a series for each.
        if not tiff.is_ome and len(tiff.series) > 1 and all(each.shape == series.shape for each in tiff.series):
            shape, axes, parts = (len(tiff.series), *shape), f"I{axes}", tiff.series
        frame = replace(Frame.plain(len(shape)), dims=_dims(axes)).sized(_known_sizes(tiff))
        if series.dataoffset is None or len(parts) > 1:
            return SegmentReader(parts, shape, tiff, frame)
        if series.dataoffset + series.nbytes > tiff.filehandle.size:
            raise ValueError("it is shorter than its images")
        return RawReader.of("tiff", shape, series.dtype.newbyteorder(tiff.byteorder), frame, series.dataoffset, "C")


def slice_spacing(file: ObjectFile) -> tuple[float, str | None] | None:
    """The distance to the next slice, and its unit, which a file of one slice may give."""
    with _opened(file) as tiff:
        return _known_sizes(tiff).get("z")


class SegmentReader:
    """The series' axes are those that count pages, then those of one page."""

    def __init__(self, parts: list[Any], shape: Index, tiff: Any, frame: Frame) -> None:
        first, pages = parts[0].keyframe, list(itertools.chain(*parts))
        if any(each.keyframe.hash != first.hash for each in parts):
            raise ValueError("its pages differ in type or compression")
        if any(page is None or page.parent is not tiff for page in pages):
            raise ValueError("some of its pages are missing or in other files")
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
        self.spec = Spec.plain("tiff", shape, parts[0].dtype, chunks, frame)
        self._offsets = np.concatenate([page.dataoffsets for page in pages])
        self._lengths = np.concatenate([page.databytecounts for page in pages])
        self._counts = tuple(-(-n // chunk) for n, chunk in zip(shape, chunks, strict=True))
        if len(self._offsets) != math.prod(self._counts):
            raise ValueError("its pages have the wrong number of strips or tiles")
        self._per_page = len(self._offsets) // len(pages)
        self._page_shape, self._in_page = first.shaped, in_page
        self._decode, self._tables, self._nodata = first.decode, first.jpegtables, first.nodata

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], lanes: int) -> int:
        sizes = []

        def read_segment(piece: tuple[Any, ...]) -> None:
            cell, inner, places = zip(*piece, strict=True)
            number = int(np.ravel_multi_index(cell, self._counts))
            offset, length = int(self._offsets[number]), int(self._lengths[number])
            data = file.read_at(offset, length)
            if len(data) < length:
                raise ValueError("it is shorter than its images")
            out[places] = (
                self._segment(data, number)[tuple(slice(r.start, r.stop, r.step) for r in inner)]
                if data
                else self._nodata
            )
            sizes.append(length)

        for_each(read_segment, itertools.product(*map(split_range, ranges, self.spec.chunks)), lanes)
        return sum(sizes)

    def _segment(self, data: bytes, number: int) -> NDArray[Any]:
        decoded = self._decode(data, number % self._per_page, jpegtables=self._tables)[0]
        kept: NDArray[Any] = decoded[None][tuple(slice(None) if n > 1 else 0 for n in self._page_shape)]
        return np.expand_dims(kept, [a for a in range(len(self.spec.shape)) if a not in self._in_page])


def _opened(file: ObjectFile) -> Any:
    # By its path, tifffile finds the other files of a series, so that we can refuse it.
    source = file.store.url if isinstance(file.store, LocalStore) else file.buffered()
    return require("tifffile", "files", "Reading TIFF").TiffFile(source)


def _dims(axes: str) -> Dims:
    names = {"T": "t", "Z": "z", "Y": "y", "X": "x", "C": "c", "S": "sample" if "C" in axes else "c"}
    unknown = [letter for letter in axes if letter not in names]
    if len(unknown) == 1 and "Z" not in axes:
        names[unknown[0]] = "z"  # a plain stack of pages
    return tuple(names.get(letter) if axes.count(letter) == 1 else None for letter in axes)


def _known_sizes(tiff: Any) -> dict[str, tuple[float, str | None]]:
    """By axis. An image is whole without one, so a bad one is passed over."""
    sizes: dict[str, tuple[float, str | None]] = {}
    with suppress(ArithmeticError, LookupError, SyntaxError, TypeError, ValueError):
        for name, size, unit in _sizes(tiff):
            if size and math.isfinite(float(size)) and float(size) > 0:
                sizes[name] = float(size), unit and spelled_out(str(unit).replace("\\u00B5", "u"))
    return sizes


def _sizes(tiff: Any) -> Iterator[tuple[str, Any, str | None]]:
    if tiff.is_ome:
        pixels = ElementTree.fromstring(tiff.ome_metadata).findall(".//{*}Pixels")[0]
        for name in "XYZ":
            yield name.lower(), pixels.get(f"PhysicalSize{name}"), pixels.get(f"PhysicalSize{name}Unit", "um")
        yield "t", pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s")
        return
    page, imagej = tiff.pages.first, tiff.imagej_metadata or {}
    # Inches are left out: they are the default of a printer's resolution, and no measurement.
    unit = imagej.get("unit") or {3: "cm", 4: "mm", 5: "um"}.get(page.resolutionunit)
    unit = None if unit in ("pixel", "pixels") else unit
    yield "z", imagej.get("spacing"), imagej.get("zunit", unit)
    yield "t", imagej.get("finterval"), imagej.get("tunit", "s")
    for name in "XY" if unit or imagej else ():
        count, length = page.tags[f"{name}Resolution"].value
        yield name.lower(), length / count, imagej.get(f"{name.lower()}unit", unit)
