"""`af.create`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from arrayflow.api.array import Array, view_of
from arrayflow.api.opening import open
from arrayflow.array.attributes import checked_attributes
from arrayflow.array.cache import Cache, as_cache
from arrayflow.array.consolidation import refresh
from arrayflow.array.creating import (
    blank_spec,
    checked_shape,
    erase,
    is_occupied,
    missing_groups,
    with_place_format,
    write_metadata,
)
from arrayflow.array.fitting import arrangement, seen_as
from arrayflow.array.specs import SpecOptions, check_keywords, derive_spec
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, ExistsError
from arrayflow.formats.documents import dump_document
from arrayflow.formats.nodes import new_array
from arrayflow.formats.spec import Spec
from arrayflow.stores import Location, open_store
from arrayflow.stores.urls import shared_options


def create(
    url: Location,
    shape: int | Sequence[int] | None = None,
    *,
    like: Array | Location | None = None,
    attrs: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    durable: bool = True,
    cache: Cache | int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Unpack[SpecOptions],
) -> Array:
    """Create an array that holds only its fill value, and open it for writing.

    A keyword that has a value for each axis takes one value for all axes, a sequence, or a dict by axis name.

    Args:
        url: A path or URL for the new array.
        shape: The number of elements along each axis. It is needed unless `like` is given.
        like: An Array, or its path, whose shape, dtype, storage and coordinates are the defaults.
        attrs: Attributes to store with the array. They must be valid JSON.
        overwrite: Whether to delete whatever is at `url`.
        durable: Whether a write is synced to disk before it returns.
        cache: A size such as "1GiB" for the chunks to keep in memory, or an `af.Cache`.
        storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.
        **options: How the array is stored, and where it lies in space:

            - `dtype`: needed unless `like` is given.
            - `chunks`: the shape of a chunk, with -1 for a whole axis. By default near-cubes of up to 1 MiB.
            - `shards`: the shape of a stored object that holds many chunks. By default there are no shards.
            - `sharding`: precomputed's own sharding settings, in place of `shards`.
            - `format`: "zarr3", "zarr2", "n5" or "precomputed". By default it follows the path, or is "zarr3".
            - `compression`: such as "zstd:1", which is the default for Zarr, "gzip:5", "blosc" or None.
            - `fill_value`: the value of the elements that have not been written; 0 by default.
            - `dims`, `units`: the name and the physical unit of each axis.
            - `origin`: the absolute index of the first element.
            - `voxel_size`, `translation`: absolute index `i` lies at `translation + i * voxel_size`.
            - `kind`: "image", or "labels", which are downsampled by their mode.

    Returns:
        The new Array, which is writable.

    Raises:
        ExistsError: Something is already stored at `url`, and `overwrite` is False.

    Example:
        >>> a = af.create("a.zarr", (100, 200), dtype="uint8", chunks=32, dims=("y", "x"))
        >>> a[:10] = 7
        >>> af.create("b.zarr", like=a, dtype="float32").chunks
        (32, 32)
    """
    known = [*SpecOptions.__annotations__, "shape", "like", "attrs", "overwrite", "durable", "cache", "storage_options"]
    check_keywords("af.create", options, known)
    store = open_store(url, durable=durable, options=storage_options)
    store.check_writable()
    if like is not None and not isinstance(like, Array):
        like = open(like, storage_options=shared_options(storage_options, url, like)(like))
    model = _model(shape, like, options.get("dtype"))
    spec = derive_spec(model, with_place_format(store, options, model.format))
    axes = arrangement(spec)
    layout, documents = new_array(spec.take(axes), checked_attributes(attrs or {}), store.url)
    encoded = {key: dump_document(document) for key, document in documents.items()}
    kept = as_cache(cache)
    missing_groups(store, spec.format)
    if is_occupied(store):
        if not overwrite:
            raise ExistsError(f"{store.url} already exists; open it with mode='r+', or pass overwrite=True")
        erase(store)
    write_metadata(store, spec.format, encoded)
    refresh(store, spec.format)
    volume = StoredVolume(store.child(layout.path), layout, writable=True)
    volume.cache = kept
    return Array(View.of(volume).remap(seen_as(spec.box, axes)))


def _model(shape: Any, like: Array | None, dtype: Any) -> Spec:
    if like is None:
        if shape is None or dtype is None:
            raise ConfigError("af.create needs shape= and dtype=, or like= an array to take them from")
        return blank_spec(shape, dtype)
    shape = None if shape is None else checked_shape(shape)
    model = view_of(like).spec
    if shape is not None and len(shape) != len(model.shape):
        raise ConfigError(f"shape={shape} and like= of shape {model.shape} must have the same number of axes")
    return model if shape is None else replace(model, shape=shape)
