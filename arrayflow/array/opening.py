"""Finds the volume that a path or URL leads to."""

from __future__ import annotations

from dataclasses import replace

from arrayflow.array.files import FileVolume
from arrayflow.array.levels import Opened, if_readable, level_paths, open_alone, open_level
from arrayflow.array.slices import SlicesVolume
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
from arrayflow.formats.files.ome_tiff import sibling
from arrayflow.formats.files.series import FileSet, as_series, find_files
from arrayflow.formats.nodes import METADATA_KEYS, Node, read_node, read_scale
from arrayflow.formats.spec import WRITABLE_FORMATS, ZARR_FORMATS
from arrayflow.stores import Location, Store

_PREFIXES = {"precomputed://": "precomputed", "n5://": "n5"}  # as in Neuroglancer's links


def stored_view(store: Store) -> View | None:
    """The Zarr, N5 or precomputed array in a folder, for reading, or None if the folder holds something else."""
    try:
        found = find_volume(store, None, Choice())
    except NotFoundError:
        return None
    return View.of(found.volume(writable=False, strict=False)) if isinstance(found, Opened) else None


def without_prefix(url: Location, format: str | None = None) -> tuple[Location, str | None]:
    """The URL and the format that a link of Neuroglancer's, such as precomputed://gs://bucket/volume, stands for."""
    for prefix, named in _PREFIXES.items():
        if isinstance(url, str) and url.startswith(prefix):
            url, format = url.removeprefix(prefix), format or named
    return url, format


def find_volume(store: Store, format: str | None, choice: Choice) -> Volume | Opened:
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
    if (is_source or store.read_concurrency == 1) and (file := _file_around(store, any_name=True)):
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
            if store.read_concurrency == 1:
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
