"""The tags of GeoTIFF and of GDAL, as GeoZarr's and CF's attributes."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

import numpy as np

from arrayflow.errors import ConfigError, require
from arrayflow.formats.conventions import FILL
from arrayflow.formats.documents import Document
from arrayflow.formats.positions import TRANSFORM, geo_attributes
from arrayflow.stores import Store

_SCALE, _TIEPOINTS, _MATRIX, _GDAL_METADATA, _GDAL_NODATA = 33550, 33922, 34264, 42112, 42113
_KEYS = (34735, 34736, 34737)
_USER_DEFINED, _GEOGRAPHIC, _PIXEL_IS_POINT = 32767, 2, 2
_LENGTHS = {9001: "meter", 9002: "foot", 9036: "kilometer"}


def georeference(page: Any, ratios: tuple[float, float], notes: list[str]) -> tuple[Document, str | None]:
    """The transform and the CRS, and the unit. `ratios` say how much larger a level's rows and columns are."""
    tags, keys = page.tags, page.geotiff_tags or {}
    points, scale = tags.valueof(_TIEPOINTS, ()), tags.valueof(_SCALE)
    if (whole := tags.valueof(_MATRIX)) is not None:
        matrix = np.array(whole, float).reshape(4, 4)[:2, [0, 1, 3]]
    elif scale is not None and len(points) >= 6:
        (column, row, _, x, y), (width, height) = points[:5], scale[:2]
        matrix = np.array([[width, 0, x - column * width], [0, -height, y + row * height]], float)
    else:
        notes += ["is placed by ground control points, which are left out; warp it with GDAL first"] * bool(points)
        return {}, None
    if keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT:
        matrix[:, 2] -= matrix[:, :2].sum(1) / 2
    matrix[:, :2] *= ratios[::-1]
    is_geographic = keys.get("GTModelTypeGeoKey") == _GEOGRAPHIC
    code = keys.get("GeographicTypeGeoKey" if is_geographic else "ProjectedCSTypeGeoKey")
    crs = f"EPSG:{int(code)}" if code and code != _USER_DEFINED else None
    if not crs and (code or keys.get("GTModelTypeGeoKey")):
        try:
            crs = _described_crs(tags)
        except ConfigError as error:
            notes.append(f"has a CRS with no EPSG code, which is left out. {error}")
    unit = "degree" if is_geographic else _LENGTHS.get(keys.get("ProjLinearUnitsGeoKey", 0))
    return geo_attributes((matrix + 0.0).ravel().tolist(), crs), unit


def nodata(page: Any) -> Document:
    """A value that the type cannot hold marks nothing."""
    text, dtype = str(page.tags.valueof(_GDAL_NODATA, "")).strip().replace(",", "."), page.dtype
    if not text or dtype.kind not in "iuf":
        return {}
    value = int(text) if text.lstrip("+-").isdecimal() else float(text)
    if dtype.kind != "f":
        fits = value % 1 == 0 and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
        return {FILL: int(value)} if fits else {}
    # Many writers give the largest float with too few digits, or too many. GDAL takes those for it.
    largest = float(np.finfo(dtype).max)
    if math.isfinite(value) and abs(value) > largest * (1 - 1e-5):
        return {FILL: math.copysign(largest, value)} if abs(value) < largest * (1 + 1e-5) else {}
    return {FILL: dtype.type(value).item()}


def bands(page: Any, notes: list[str]) -> tuple[Document, list[Document]]:
    """The packing and the unit of the values, and each band as a channel of OME-Zarr."""
    if (xml := page.tags.valueof(_GDAL_METADATA)) is None:
        return {}, []
    items = {(item.get("role"), int(item.get("sample", -1))): item.text for item in ElementTree.fromstring(xml)}

    def each(role: str, default: Any) -> list[Any]:
        return [items.get((role, band)) or default for band in range(page.samplesperpixel)]

    scales, offsets = ([float(value) for value in each(*role)] for role in (("scale", 1), ("offset", 0)))
    found: Document = {"units": units.pop()} if len(units := set(each("unittype", ""))) == 1 and all(units) else {}
    if len(set(zip(scales, offsets, strict=True))) > 1:
        notes.append(f"has the scales {scales} and offsets {offsets}, which differ by band, and are not applied")
    elif (scales[0], offsets[0]) != (1, 0):
        found |= {"scale_factor": scales[0], "add_offset": offsets[0]}
    return found, [{"label": name} if name else {} for name in each("description", "")]


def unread_sidecar(store: Store, attributes: Mapping[str, Any]) -> str | None:
    """The name of a file of GDAL's beside an image, which says something that the image itself does not."""
    folder, (stem, _, extension) = store.parent(), store.name.rpartition(".")
    wanted = [b"<GeoTransform"] * (TRANSFORM not in attributes) + [b"<NoDataValue"] * (FILL not in attributes)
    if folder is None or not stem or not extension or not wanted:
        return None
    notes = folder.get(name := f"{store.name}.aux.xml", slice(2**20)).data
    if any(each in notes for each in wanted):
        return name
    name = f"{stem}.{extension[0]}{extension[-1]}w"
    return name if TRANSFORM not in attributes and folder.head(name).version else None


def _described_crs(tags: Any) -> str | None:
    """GDAL's WKT for the keys. It gets them in a TIFF of one pixel, since the real file may be in any store."""
    rasterio, tifffile = require("rasterio", "geo", "Reading it"), require("tifffile", "files", "Reading TIFF")
    extra = [(tag.code, tag.dtype, tag.count, tag.value) for tag in tags if tag.code in _KEYS]
    extra += [(_SCALE, "d", 3, (2, 2, 0)), (_TIEPOINTS, "d", 6, (0, 0, 0, 1, 1, 0))]
    tifffile.imwrite(stream := io.BytesIO(), np.zeros((1, 1), np.uint8), extratags=extra)
    with rasterio.MemoryFile(stream.getvalue()) as memory, memory.open() as dataset:
        return str(dataset.crs.to_wkt(version="WKT2_2019")) if dataset.crs else None
