"""What the OME-XML of a TIFF file says of one image: its sizes, position and channels, and where its planes lie."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import NotFoundError, UnsupportedError
from arrayflow.formats.documents import LIMIT, Document
from arrayflow.formats.files.tiff_file import description_of
from arrayflow.formats.units import nanometers
from arrayflow.geometry import Index
from arrayflow.stores import Store

_MOST_PLANES = 2**24


class Planes(NamedTuple):
    """For each plane of an image, in arrays with the given axes: its file, and its page in that."""

    axes: str
    names: NDArray[Any]
    pages: NDArray[np.int64]


class Description:
    def __init__(self, xml: str | bytes, store: Store) -> None:
        """`store` is the file that holds `xml`, which may only point to the file with the real description."""
        self._root, self._name = ElementTree.fromstring(xml), store.name
        self._uuid, self.is_elsewhere = self._root.get("UUID"), False
        if (link := self._root.find("{*}BinaryOnly")) is not None:
            other = sibling(store, link.get("MetadataFile", ""))
            self._root, self.is_elsewhere = ElementTree.fromstring(_xml_in(other, store)), True
        self.images = [image for image in self._root.findall("{*}Image") if image.find("{*}Pixels") is not None]

    @property
    def has_other_files(self) -> bool:
        return self.is_elsewhere or any(
            self._file(data) != self._name for data in self._root.iterfind(".//{*}TiffData")
        )

    @property
    def own_image(self) -> int:
        """The first image with a plane in this file."""
        files = ([self._file(data) for data in image.iterfind(".//{*}TiffData")] for image in self.images)
        return next((number for number, names in enumerate(files) if self._name in names), 0)

    def planes(self, number: int) -> Planes:
        pixels = self._pixels(number)
        axes, channel = pixels.get("DimensionOrder", "XYZCT")[:1:-1], pixels.find("{*}Channel")
        samples = int(channel.get("SamplesPerPixel", 1)) if channel is not None else 1
        shape = tuple(int(pixels.get(f"Size{axis}", 1)) // (samples if axis == "C" else 1) for axis in axes)
        if not 0 < (count := math.prod(shape)) <= _MOST_PLANES:
            raise UnsupportedError(f"it describes {count:,} planes, and the limit is {_MOST_PLANES:,}")
        names, pages = np.full(count, "", object), np.zeros(count, np.int64)
        runs = [(_first_plane(data, axes, shape), data) for data in pixels.iterfind("{*}TiffData")]
        for first, data in sorted(runs, key=lambda run: run[0]):
            # With neither a page nor a count, all the file's pages are meant. The next run says where they end.
            stop = min(
                first + int(data.get("PlaneCount", data.get("NumPlanes", 1 if "IFD" in data.attrib else count))), count
            )
            names[first:stop], pages[first:stop] = self._file(data), int(data.get("IFD", 0)) + np.arange(stop - first)
        if lacking := np.count_nonzero(names == ""):
            raise ValueError(f"its OME-XML names no place for {lacking:,} of its {count:,} planes, so it is cut off")
        long = [axis for axis, size in enumerate(shape) if size > 1]
        kept = [shape[axis] for axis in long]
        return Planes("".join(axes[axis] for axis in long), names.reshape(kept), pages.reshape(kept))

    def sizes(self, number: int) -> Iterator[tuple[str, Any, str | None]]:
        """Each axis with its voxel size and unit."""
        pixels = self._pixels(number)
        for name in "XYZ":
            yield name.lower(), pixels.get(f"PhysicalSize{name}"), pixels.get(f"PhysicalSize{name}Unit", "um")
        yield "t", pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s")

    def position(self, number: int, dim: str, unit: str | None) -> float:
        """The stage's position for the first plane, in `unit`. One that names no length is taken to be in it."""
        planes = self._pixels(number).findall("{*}Plane")
        first = min(planes, key=lambda plane: [int(plane.get(f"The{axis}", 0)) for axis in "ZTC"], default=None)
        for holder, key in (
            (first, f"Position{dim.upper()}"),
            (self.images[number].find("{*}StageLabel"), dim.upper()),
        ):
            if holder is not None and key in holder.attrib and (ours := nanometers(unit or "")):
                position = float(holder.attrib[key]) * ((nanometers(holder.get(f"{key}Unit", "")) or ours) / ours)
                return position if math.isfinite(position) else 0.0
        return 0.0

    def channels(self, number: int) -> list[Document]:
        """In the words of OME-Zarr. A colour is RGBA in a signed integer."""
        found: list[Document] = []
        for channel in self._pixels(number).iterfind("{*}Channel"):
            name, colour = channel.get("Name") or channel.get("Fluor"), channel.get("Color")
            found.append({"label": name} if name else {})
            found[-1] |= {"color": f"{int(colour) % 2**32 >> 8:06X}"} if colour else {}
        return found

    def _pixels(self, number: int) -> Element:
        return self.images[number].findall("{*}Pixels")[0]

    def _file(self, data: Element) -> str:
        """A file that was renamed still knows itself by its UUID."""
        link = data.find("{*}UUID")
        return (
            self._name if link is None or (link.text or "").strip() == self._uuid else link.get("FileName", self._name)
        )


def sibling(store: Store, name: str) -> Store:
    """The file that a description names, which must lie in its folder."""
    folder, name = store.parent(), name.replace("\\", "/").removeprefix("./")
    if folder is None or {"", ".", ".."} & set(name.split("/")) or "\0" in name:
        raise UnsupportedError(f"it names the file {name!r}, which is not inside its own folder")
    return folder.child(name)


def _first_plane(data: Element, axes: str, shape: Index) -> int:
    return int(np.ravel_multi_index([int(data.get(f"First{axis}", 0)) for axis in axes], shape))


def _xml_in(store: Store, user: Store) -> str | bytes:
    if not store.head("").version:
        raise NotFoundError(f"{user.url} is described in {store.name}, which is missing; put that beside it")
    return (
        description_of(store)
        if store.name.lower().endswith(("tif", "tiff", "btf"))
        else store.get("", slice(LIMIT)).data
    )
