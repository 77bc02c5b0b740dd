"""Gives layers of labels their stored meshes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.api.array import Array, view_of
from arrayflow.array.stored import StoredVolume
from arrayflow.errors import ArrayflowError, ConfigError, require
from arrayflow.formats.documents import read_document
from arrayflow.formats.precomputed.meshes import TYPE, Meshes
from arrayflow.ops.meshing.placing import placement, xyz_axes
from arrayflow.stores import Location, open_store
from arrayflow.stores.urls import shared_options
from arrayflow.viewing.layers import Layer, open_layers

_MOST_BYTES = 2**22  # of the level of detail that is sent: about two million triangles
_SELECTED, _SHARDS_SEARCHED = 24, 16


def layers_with_meshes(sources: Sequence[Array | Location], storage_options: Mapping[str, Any] | None) -> list[Layer]:
    """A folder of meshes among the sources belongs to the labels before it. A precomputed volume names its own."""
    options_for = shared_options(storage_options, None, *sources)
    given = [_meshes_at(source, options_for(source)) for source in sources]
    arrays = [source for source, meshes in zip(sources, given, strict=True) if meshes is None]
    if given and given[0] is not None:
        raise ConfigError("meshes are shown with their labels; name the labels first, and then the meshes")
    opened, layers = iter(open_layers(arrays, storage_options)), list[Layer]()
    for meshes in given:
        layer = next(opened) if meshes is None else layers.pop()
        if meshes is not None and layer.base.dtype.kind not in "biu":
            raise ConfigError(f"{layer.name} holds no labels; name the meshes just after the labels that they are of")
        meshes = _own_meshes(layer) if meshes is None else meshes
        layers.append(layer if meshes is None else _on_three_axes(layer, meshes))
    return layers


def largest(meshes: Meshes) -> list[int]:
    """Some objects to show at the start."""
    sizes = {n: size for shard in itertools.islice(meshes.shards(), _SHARDS_SEARCHED) for n, size in shard.items()}
    return sorted(sizes, key=sizes.__getitem__, reverse=True)[:_SELECTED]


def served(layer: Layer, meshes: Meshes, number: int, scales: Sequence[float]) -> bytes:
    """An object as Neuroglancer takes it from Python: one level of detail, measured from the array's first corner.

    `scales` are the lengths of a voxel as Neuroglancer knows them, which is in metres if they have a unit.
    """
    view, sizes = view_of(layer.base), meshes.level_sizes(number)
    vertices, faces = meshes.read(number, next((n for n, size in enumerate(sizes) if size <= _MOST_BYTES), -1))
    axes = xyz_axes(view.box.shape, view.frame)
    voxel_size, first_centre = placement(view, view.frame, axes)
    inside = ((vertices - first_centre) / voxel_size + 0.5)[:, np.argsort(axes)] * scales
    return b"".join(
        each.tobytes() for each in (np.array(len(inside), "<u4"), inside.astype("<f4"), faces.astype("<u4"))
    )


def _meshes_at(source: object, options: Mapping[str, Any] | None) -> Meshes | None:
    if isinstance(source, Meshes):
        return source
    with suppress(ArrayflowError):  # Opening it as an array says what is wrong.
        store = open_store(source, options=options) if isinstance(source, str | os.PathLike) else None
        if store is None or (read_document(store, "info") or {}).get("@type") != TYPE:
            return None
        return Meshes(store)
    return None


def _own_meshes(layer: Layer) -> Meshes | None:
    volume = view_of(layer.base).volume
    if layer.is_labels and isinstance(volume, StoredVolume) and volume.spec.format == "precomputed":
        folder = (read_document(volume.home, "info") or {}).get("mesh")
        with suppress(ArrayflowError):  # They, or DracoPy, may be missing. The labels are still worth a look.
            require("DracoPy", "mesh", "Showing meshes")
            xyz_axes(layer.base.shape, view_of(layer.base).frame)
            return Meshes(volume.home.child(folder)) if isinstance(folder, str) else None
    return None


def _on_three_axes(layer: Layer, meshes: Meshes) -> Layer:
    """Neuroglancer asks for the meshes of no other array."""
    require("DracoPy", "mesh", "Showing meshes")
    axes = xyz_axes(layer.base.shape, view_of(layer.base).frame)
    key = tuple(slice(None) if axis in axes else 0 for axis in range(layer.base.ndim))
    return replace(layer, levels=[level[key] for level in layer.levels], is_labels=True, meshes=meshes)
