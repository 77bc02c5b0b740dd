"""`af.open`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from arrayflow.array.attributes import writable
from arrayflow.array.cache import Cache, as_cache
from arrayflow.array.files import FileVolume
from arrayflow.array.handle import Array
from arrayflow.array.levels import Opened, if_readable, level_paths, open_alone, open_level
from arrayflow.array.slices import LinkedVolume, SlicesVolume
from arrayflow.array.specs import checked_dims
from arrayflow.array.view import View
from arrayflow.array.volume import Volume
from arrayflow.errors import (
    ConfigError,
    GroupError,
    NoBucketError,
    NotFoundError,
    StoreError,
    TransientError,
    suggest,
    warn,
)
from arrayflow.formats import ome
from arrayflow.formats.files import HDF5_SUFFIXES, NETCDF_SUFFIXES, OPENERS, SUFFIXES, Choice
from arrayflow.formats.files.geotiff import unread_sidecar
from arrayflow.formats.files.ome_tiff import sibling
from arrayflow.formats.files.series import FileSet, as_series, find_files
from arrayflow.formats.nodes import METADATA_KEYS, Node, read_node, read_scale
from arrayflow.formats.spec import WRITABLE_FORMATS, ZARR_FORMATS
from arrayflow.geometry.axes import is_whole
from arrayflow.stores import Location, Store, open_store

_PREFIXES = {"precomputed://": "precomputed", "n5://": "n5"}  # as in Neuroglancer's links


def open(
    url: Location,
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
            a group or an HDF5 file, add its name to the path.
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
    store = open_store(url, durable=durable, options=storage_options)
    if mode == "r+":
        store.check_writable()
    for name, number in (("level", level), ("series", series)):
        if number is not None and not is_whole(number):
            raise NotFoundError(f"{store.url} has no {name} {number!r}; give a whole number")
    volume = _find(store, format, Choice(series=series, level=level or 0))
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


def stored_view(store: Store) -> View | None:
    """The Zarr, N5 or precomputed array in a folder, for reading, or None if the folder holds something else."""
    try:
        found = _find(store, None, Choice())
    except NotFoundError:
        return None
    return View.of(found.volume(writable=False, strict=False)) if isinstance(found, Opened) else None


def without_prefix(url: Location, format: str | None = None) -> tuple[Location, str | None]:
    """The URL and the format that a link of Neuroglancer's, such as precomputed://gs://bucket/volume, stands for."""
    for prefix, named in _PREFIXES.items():
        if isinstance(url, str) and url.startswith(prefix):
            url, format = url.removeprefix(prefix), format or named
    return url, format


def _find(store: Store, format: str | None, choice: Choice) -> Volume | Opened:
    def inside(file: Store) -> FileVolume:
        return FileVolume(file, format, choice._replace(path=store.url.removeprefix(f"{file.url}/")))

    # A server may refuse a request for what is not there, so the likelier kind is asked for first.
    is_source = format in OPENERS
    if (is_source or store.name.lower().endswith(SUFFIXES)) and store.head("").version:
        return FileVolume(store, format, choice)
    if file := _file_around(store, any_name=False):
        return inside(file)
    if node := None if is_source else _node(store, format):
        if node.is_group:
            return _open_level(store, node, choice)
        _check_alone(store, choice)
        return open_alone(store, node)
    if store.head("").version:
        return FileVolume(store, format, choice)
    with if_readable():
        if format in (None, "precomputed") and (volume := store.parent()) and (scale := read_scale(volume, store.name)):
            _check_alone(store, choice)
            return open_level(volume, scale, store.name)
    with if_readable():
        if format in (None, "n5") and store.head("s0/attributes.json").version:  # An N5 group needs no metadata.
            return _open_level(store, Node("n5", True, {}, {}), choice)
    files = None
    with if_readable():
        files = None if format in WRITABLE_FORMATS else find_files(store)
    if files:
        return _open_files(store, files, format, choice._replace(path=files.path))
    if (is_source or store.read_lanes == 1) and (file := _file_around(store, any_name=True)):
        return inside(file)
    raise _not_found(store, format)


def _open_files(store: Store, files: FileSet, format: str | None, choice: Choice) -> Volume:
    """Open files that each hold an array as slices of one volume. Files that hold groups are a dataset: GroupError."""
    many = GroupError(
        f"{store.url} is a dataset in {len(files.names):,} files, not an array; give it to a plan that takes datasets, "
        "with variables=, or to xr.open_dataset with engine='arrayflow'",
        files,
    )
    first = files.folder.child(files.names[0])
    if first.name.lower().endswith(NETCDF_SUFFIXES):
        raise many
    try:
        volume = FileVolume(first, format, choice)
    except GroupError:
        raise many from None
    if not volume.planes:
        return SlicesVolume(store, as_series(files), format, choice)
    linked = {sibling(first, name).url for name in volume.planes.names.flat}
    if other := next((name for name in files.names if files.folder.locate(name) not in {*linked, first.url}), None):
        raise ConfigError(
            f"{first.url} is part of an image in several files, and {other} is not; open either by its own path"
        )
    return volume


def _check_alone(store: Store, choice: Choice) -> None:
    for name, number in (("level", choice.level), ("series", choice.series)):
        if number:
            raise NotFoundError(
                f"{store.url} is read as one array, and has no {name} {number!r}; give an image's group"
            )


def _node(store: Store, format: str | None) -> Node | None:
    """Read the metadata at `store`, trying each format in turn.

    A public bucket that may not be listed refuses requests for absent objects, so a refusal is raised only if no format
    is found.
    """
    refusal = None
    for each in (format,) if format else WRITABLE_FORMATS:
        try:
            if node := read_node(store, each):
                return node
        except (TransientError, NoBucketError):
            raise
        except StoreError as error:
            if store.read_lanes == 1:
                raise
            refusal = refusal or error
    if refusal:
        raise refusal
    return None


def _file_around(store: Store, any_name: bool) -> Store | None:
    """The HDF5 file that the path leads into."""
    around = store.parent()
    while around and not ((any_name or around.name.lower().endswith(HDF5_SUFFIXES)) and around.head("").version):
        around = around.parent()
    return around


def _open_level(store: Store, node: Node, choice: Choice) -> Opened:
    paths, level = level_paths(store, node), choice.level
    count = len(ome.holder_of(node.attributes)["multiscales"]) if paths and node.format in ZARR_FORMATS else 1
    if paths and not -count <= (choice.series or 0) < count:
        raise NotFoundError(f"{store.url} has no series {choice.series}; choose from 0 to {count - 1}")
    if count > 1 and choice.series is None:
        warn(f"{store.url} holds {count} multiscale images, and only the first is read; choose one with series=")
    elif count > 1:
        node = replace(node, attributes=ome.with_one_image(node.attributes, choice.series or 0))
        paths = level_paths(store, node)
    if not paths:
        members = "its members cannot be listed"
        with if_readable():
            names = [name for name in store.names() if not name.startswith(".") and name not in METADATA_KEYS]
            members = ", ".join(names[:20]) or "it has none"
        raise GroupError(
            f"{store.url} is a group, not an array; add a member's name to the path: {members}", store, None
        )
    if not -len(paths) <= level < len(paths):
        raise NotFoundError(f"{store.url} has no level {level!r}; choose from 0 to {len(paths) - 1}")
    return open_level(store, node, paths[level])


def _not_found(store: Store, format: str | None) -> NotFoundError:
    with if_readable():
        if not store.names():
            parent = store.parent()
            nearest = suggest(store.name, parent.names()[:1000]) if parent else ""
            advice = nearest if nearest.startswith("did") else "check the path"
            return NotFoundError(f"{store.url} does not exist; {advice}")
    what = f"{format} metadata" if format else "Zarr, N5 or precomputed metadata, and no slices that can be listed"
    advice = f"check the path, and give an array's folder, or for files in the folders under it {store.name}/**/*.nc"
    return NotFoundError(f"{store.url} holds no {what}; {advice}")
