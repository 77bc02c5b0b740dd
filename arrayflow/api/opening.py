"""`af.open`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from arrayflow.api.array import Array
from arrayflow.array.attributes import writable
from arrayflow.array.cache import Cache, as_cache
from arrayflow.array.files import FileVolume
from arrayflow.array.levels import Opened, if_readable
from arrayflow.array.opening import find_volume, without_prefix
from arrayflow.array.slices import LinkedVolume
from arrayflow.array.specs import checked_dims
from arrayflow.array.view import View
from arrayflow.errors import (
    ConfigError,
    NotFoundError,
    warn,
)
from arrayflow.formats.files import OPENERS, Choice
from arrayflow.formats.files.geotiff import unread_sidecar
from arrayflow.formats.spec import WRITABLE_FORMATS
from arrayflow.geometry.axes import is_whole
from arrayflow.stores import Location
from arrayflow.stores.sources import source_store


def open(
    url: Location | Any,
    mode: Literal["r", "r+"] = "r",
    *,
    format: str | None = None,
    level: int | None = None,
    series: int | None = None,
    dims: Sequence[str] | None = None,
    missing: Literal["fill", "error"] = "fill",
    cache: Cache | int | str | None = None,
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Array:
    """Open Zarr, OME-Zarr, N5, precomputed, a source file, or a series of slices. Only metadata is read.

    Args:
        url: The path or URL of an array, a multiscale image, a file, or a folder or glob of slices. For an array inside
            a group or an HDF5 file, add its name to the path. It may also be a zarr-python array or store.
        mode: "r" to read, or "r+" to read and write.
        format: "zarr3", "zarr2", "n5", "precomputed", "tiff", "hdf5", "netcdf", "nifti", "png", "jpeg" or "npy". By
            default it is detected.
        level: The level of a multiscale image, or a reduced level of a TIFF; 0 by default.
        series: One of the images in a TIFF file or an OME-Zarr group. If there are several, the default is the first,
            with a warning.
        dims: Names for the axes, in place of the stored ones.
        missing: "fill" to read an absent chunk as the fill value, or "error" to raise an error for it.
        cache: A size such as "1GiB" for the chunks to keep in memory, or an `af.Cache`.
        durable: Whether a write is synced to disk before it returns.
        storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.

    Returns:
        A lazy Array.

    Raises:
        NotFoundError: There is no array at `url`, or it has no such level or series.

    Example:
        >>> np.save("scan.npy", np.arange(6).reshape(2, 3))
        >>> scan = af.open("scan.npy", dims=("y", "x"))
        >>> scan.format, scan.shape
        ('npy', (2, 3))
        >>> scan[1].read()
        array([3, 4, 5])
    """
    for name, value, choices in (
        ("mode", mode, ("r", "r+")),
        ("missing", missing, ("fill", "error")),
        ("format", format or "zarr3", (*WRITABLE_FORMATS, *OPENERS)),
    ):
        if value not in choices:
            raise ConfigError(f"{name}={value!r} is not known to af.open; choose from {', '.join(choices)}")
    url, format = without_prefix(url, format)
    store = source_store(url, durable=durable, options=storage_options)
    if mode == "r+":
        store.check_writable()
    for name, number in (("level", level), ("series", series)):
        if number is not None and not is_whole(number):
            raise NotFoundError(f"{store.url} has no {name} {number!r}; give a whole number")
    volume = find_volume(store, format, Choice(series=series, level=level or 0))
    if isinstance(volume, Opened):
        volume = volume.volume(writable=mode == "r+", strict=missing == "error")
    elif isinstance(volume, FileVolume) and volume.planes:
        volume = LinkedVolume(volume)
    elif isinstance(volume, FileVolume) and volume.spec.format in ("tiff", "png", "jpeg"):
        with if_readable():
            if sidecar := unread_sidecar(volume.store, volume.attributes):
                warn(f"{volume.url} is read without {sidecar}; gdal_translate makes one GeoTIFF of both")
    for note in volume.notes:
        warn(note)
    if mode == "r+":
        writable(volume)
    if dims is not None:
        volume.stored_dims = volume.spec.frame.dims
        frame = replace(volume.spec.frame, dims=checked_dims(dims, len(volume.spec.shape)))
        volume.spec = replace(volume.spec, frame=frame)
    volume.cache = as_cache(cache)
    return Array(View.of(volume))
