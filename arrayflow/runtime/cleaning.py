"""Removes what runs leave behind. Chunks, metadata, claims and receipts are never touched."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import Any

from arrayflow.array.commit import drop_markers
from arrayflow.array.levels import level_paths
from arrayflow.errors import ConfigError, NotFoundError
from arrayflow.formats.layout import PRIVATE
from arrayflow.formats.nodes import read_node
from arrayflow.geometry.axes import real_numbers
from arrayflow.runtime import claims
from arrayflow.runtime.reports import Cleaning
from arrayflow.runtime.workload import Workload
from arrayflow.stores import Location, Store, open_store

_DEEPEST = 32


def clean(url: Location, *, marker_days: float = 7, storage_options: Mapping[str, Any] | None = None) -> Cleaning:
    """Remove the scratch, temporary files and old markers that runs have left in an array. No data is removed.

    A run that is under way may fail for want of its scratch. If so, run it again.

    Args:
        url: The path or URL of an array, or of a group, in which case each of its arrays is cleaned.
        marker_days: Keep the markers that are younger than this many days. A marker records that an `update` or an
            in-place plan has changed a chunk. Once it is gone the same token may take effect again, so this must
            outlast any retry.
        storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.

    Returns:
        How many files of each kind were removed.

    Raises:
        NotFoundError: There is no array or group at `url`.

    Example:
        >>> a = af.create("a.zarr", 4, dtype="uint8", chunks=2)
        >>> a.update(lambda values: values + 1, token="step-1")  # This leaves a marker for each chunk.
        >>> af.clean("a.zarr", marker_days=0)
        Cleaning(scratch=0, temporary=0, markers=2)
    """
    store = open_store(url, options=storage_options)
    store.check_writable()
    if read_node(store) is None:
        raise NotFoundError(f"there is no array or group at {store.url}; check the path")
    arrays = list(_arrays(store, _DEEPEST))
    return _clean([array.child(f"{PRIVATE}/scratch") for array in arrays], arrays, marker_days)


def clean_workloads(workloads: list[Workload], marker_days: float) -> Cleaning:
    targets = [each.store for workload in workloads for each in workload.operation.outputs if each.obstacle() is None]
    # An intermediate array with a `scratch=` of its own lies outside the area of the step that reads it.
    areas = [
        *(workload.scratch_area for workload in workloads),
        *(workload.home for workload in workloads if workload.operation.is_intermediate),
    ]
    return _clean(areas, targets, marker_days)


def _clean(areas: list[Store], arrays: list[Store], marker_days: float) -> Cleaning:
    if real_numbers("marker_days", [marker_days])[0] < 0:
        raise ConfigError(f"marker_days={marker_days} is in the future; give 0 or more")
    scratch = temporary = markers = 0
    before = time.time() - marker_days * 86_400
    for area in areas:
        temporary += area.sweep()
        scratch += sum(1 for _ in area.walk())
        area.clear()
    for array in arrays:
        temporary += array.sweep()
        # An in-place plan that has not finished resumes by its markers, however old they are.
        needed = {old.token for old in claims.read_claims(array) if old.nonce and not old.finished}
        markers += drop_markers(array, before, needed)
    return Cleaning(scratch, temporary, markers)


def _arrays(store: Store, depth: int) -> Iterator[Store]:
    node = read_node(store)
    if node is not None and not node.is_group:
        yield store
    elif node is not None and node.format == "precomputed":
        yield from map(store.child, level_paths(store, node))
    elif node is not None:
        if not depth:
            raise ConfigError(f"{store.url} lies over {_DEEPEST} groups deep; clean the arrays in it one by one")
        for name in store.names():
            yield from _arrays(store.child(name), depth - 1)
