"""A TIFF image's axes, coordinates and attributes, from OME-XML, ImageJ's description, GeoTIFF or the plain tags."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from arrayflow.formats import positions
from arrayflow.formats.conventions import FILL
from arrayflow.formats.documents import Document
from arrayflow.formats.files import geotiff
from arrayflow.formats.files.ome_tiff import Description
from arrayflow.formats.files.pictures import names_categories
from arrayflow.formats.ome import OF_LABELS
from arrayflow.formats.spec import Spec
from arrayflow.formats.units import spelled_out
from arrayflow.geometry import Frame, Index

_USUAL = {"T": "t", "Z": "z", "Y": "y", "X": "x", "C": "c"}
_OTHERS = {
    "E": "wavelength",
    "H": "lifetime",
    "A": "angle",
    "R": "tile",
    "P": "phase",
    "M": "mosaic",
    "L": "exposure",
    "V": "event",
}
_STRAIGHT_LINE, _MOST_COLOURS = 0, 256


@dataclass
class Metadata:
    """Of one series. An image is whole without any of it, so a part that does not parse becomes a note."""

    tiff: Any
    page: Any  # the first of the series, at full resolution
    ome: Description | None
    number: int  # among the images of `ome`
    notes: list[str] = field(default_factory=list)
    attributes: Document = field(default_factory=dict)

    def describe(self, spec: Spec, axes: str, full: Index) -> Spec:
        """Give `spec`, which is of a level whose full resolution has the shape `full`, what the file says of it."""
        frame = self._axes(axes).sized(self.sizes())
        with self._passed_over("position"):
            frame = replace(frame, translation=tuple(self._position(frame, axis) for axis in range(len(axes))))
        ratios = [whole / max(own, 1) for whole, own in zip(full, spec.shape, strict=True)]
        # A level that is rounded at its end still has whole windows.
        steps: Any = [
            round(r) if abs(n * round(r) - w) < round(r) else r
            for r, n, w in zip(ratios, spec.shape, full, strict=True)
        ]
        frame, channels = frame.resample(steps, [(step - 1) / 2 for step in steps]), list[Document]()
        with self._passed_over("georeferencing"):
            found, unit = geotiff.georeference(self.page, (ratios[axes.find("Y")], ratios[axes.find("X")]), self.notes)
            frame, self.attributes = positions.on_grid(frame, found, unit), found
            if found and self.page.extrasamples and self.page.extrasamples[-1]:
                self.notes.append(
                    "has an alpha band, which is read as a channel; to leave out what it hides, use mask="
                )
        with self._passed_over("no-data value"):
            self.attributes |= geotiff.nodata(self.page)
        with self._passed_over("calibration"):
            packing, channels = geotiff.bands(self.page, self.notes)
            self.attributes |= packing | self._calibration()
        with self._passed_over("channels"):
            channels = self.ome.channels(self.number) if self.ome else self._imagej_channels() or channels
            if any(channels) and len(channels) == dict(zip(frame.dims, spec.shape, strict=True)).get("c", 1):
                self.attributes[positions.CHANNELS] = {"channels": channels}
        kind = "labels" if (colours := self._class_colours()) else "image"
        self.attributes |= {OF_LABELS: {"colors": colours}} if colours else {}
        has_default = "z" in frame.dims and bool(self._imagej.get("unit")) and "spacing" not in self._imagej
        is_revised = any((self.attributes, frame.roles, any(frame.translation), kind == "labels", has_default))
        fill = spec.dtype.type(self.attributes[FILL]) if FILL in self.attributes else spec.fill_value
        return replace(spec, frame=frame, kind=kind, fill_value=fill, is_revised=is_revised)

    def sizes(self) -> dict[str, tuple[float, str | None]]:
        """The voxel size and the unit, by axis."""
        sizes: dict[str, tuple[float, str | None]] = {}
        with self._passed_over("voxel size"):
            for name, size, unit in self.ome.sizes(self.number) if self.ome else self._plain_sizes():
                if size and math.isfinite(float(size)) and float(size) > 0:
                    sizes[name] = float(size), unit and spelled_out(str(unit).replace("\\u00B5", "u"))
        return sizes

    @property
    def _imagej(self) -> Document:
        return {} if self.ome else self.tiff.imagej_metadata or {}

    @contextmanager
    def _passed_over(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ArithmeticError, LookupError, SyntaxError, TypeError, ValueError) as error:
            self.notes.append(f"is read without its {what}, which does not parse ({error})")

    def _axes(self, axes: str) -> Frame:
        others = _OTHERS | ({"Q": "other"} if self.ome else {}) | ({"S": "sample"} if "C" in axes else {})
        names = {"S": "c"} | _USUAL | others
        unknown = [letter for letter in axes if letter not in names]
        if len(unknown) == 1 and "Z" not in axes:
            names[unknown[0]] = "z"  # a plain stack of pages
        dims = tuple(names.get(letter) if axes.count(letter) == 1 else None for letter in axes)
        roles = tuple((dim, "other") for dim in dims if dim and dim in others.values())
        return replace(Frame.plain(len(axes)), dims=dims, roles=roles)

    def _plain_sizes(self) -> Iterator[tuple[str, Any, str | None]]:
        imagej = self._imagej
        # Inches are left out: they are the default of a printer's resolution, and no measurement.
        unit = imagej.get("unit") or {3: "cm", 4: "mm", 5: "um"}.get(self.page.resolutionunit)
        unit = None if unit in ("pixel", "pixels") else unit
        # ImageJ leaves out a spacing of 1.
        yield "z", imagej.get("spacing", 1 if unit and imagej else None), imagej.get("zunit", unit)
        yield "t", imagej.get("finterval"), imagej.get("tunit", "s")
        for name in "XY" if unit or imagej else ():
            count, length = self.page.tags.valueof(f"{name}Resolution", (1, 1))
            yield name.lower(), count and length / count, imagej.get(f"{name.lower()}unit", unit)

    def _position(self, frame: Frame, axis: int) -> float:
        if (dim := frame.dims[axis]) not in ("x", "y", "z"):
            return 0.0
        if self.ome:
            return self.ome.position(self.number, str(dim), frame.units[axis])
        return 0.0 - float(self._imagej.get(f"{dim}origin", 0)) * frame.voxel_size[axis]  # It is in pixels.

    def _class_colours(self) -> list[Document]:
        """Those of the palette, if it is one of classes. In a microscope's software it only shows intensities."""
        if (table := self.page.colormap) is None or self.ome or self.tiff.is_imagej or np.ndim(table) != 2:
            return []
        palette, is_map = table.T >> 8 * bool(table.max() > 255), positions.TRANSFORM in self.attributes
        if not names_categories(palette) and not (is_map and (palette != palette[:, :1]).any()):
            return []
        used = np.flatnonzero(palette.any(1))[:_MOST_COLOURS].tolist() or [0]
        return [{"label-value": index, "rgba": [*palette[index].tolist(), 255]} for index in used]

    def _calibration(self) -> Document:
        """ImageJ's function from stored numbers to values, which is also how it keeps signed 16-bit images."""
        imagej = self._imagej
        if imagej.get("cf") == _STRAIGHT_LINE and "c1" in imagej:
            return {"scale_factor": float(imagej["c1"]), "add_offset": float(imagej.get("c0", 0))}
        if "cf" in imagej and "c0" in imagej:
            self.notes.append("has a calibration that is no straight line, and is not applied; convert it to 32 bits")
        return {}

    def _imagej_channels(self) -> list[Document]:
        tables = self._imagej.get("LUTs", ())
        brightest = (np.asarray(table)[:, -1] for table in (tables if isinstance(tables, list | tuple) else [tables]))
        found: list[Document] = [{"color": bytes(colour.tolist()).hex().upper()} for colour in brightest]
        # Each plane has a label. Those that repeat with the channel are its name.
        labels, count = self._imagej.get("Labels"), int(self._imagej.get("channels", 0))
        if count and isinstance(labels, list) and labels and labels == labels[:count] * (len(labels) // count):
            found = [own | {"label": name} for own, name in zip(found or [{}] * count, labels, strict=False)]
        return found
