"""Neuroglancer, served from this process. It reads through arrayflow, so any format and store will do."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.api.array import Array, view_of
from arrayflow.errors import ConfigError, require
from arrayflow.formats.units import nanometers, symbol
from arrayflow.geometry.axes import whole_numbers
from arrayflow.stores import Location
from arrayflow.viewing.layers import Layer, contrast
from arrayflow.viewing.meshes import largest, layers_with_meshes, served

_MOST_DOWNSAMPLING = 64  # beyond the coarsest stored level
_SAMPLE = 256
_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32")


def view(*sources: Array | Location, port: int = 0, storage_options: Mapping[str, Any] | None = None) -> Any:
    """Serve arrays to Neuroglancer from this process, in any format and from any store.

    The server listens on 127.0.0.1 only. To look from another machine, forward its port with SSH.

    Args:
        *sources: Arrays, paths or URLs. Each becomes a layer: an image, or a segmentation if it holds labels.
            The view starts in the middle of the first.
            A folder that `af.plan.mesh` wrote gives its meshes to the labels before it. A precomputed volume shows its
            own. The largest objects are selected at the start, and a double click selects another.
        port: The port to listen on, or 0 for any free one.
        storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.

    Returns:
        A `neuroglancer.Viewer`. Print it to get the link for your browser, and keep a reference to it while you look.

    Example:
        >>> scan = af.create("scan.zarr", (8, 8, 8), dtype="uint8", dims=("z", "y", "x"))
        >>> viewer = af.view(scan)
        >>> print(viewer)
        http://127.0.0.1:.../
        >>> import neuroglancer
        >>> neuroglancer.stop()  # when you have finished
    """
    neuroglancer = require("neuroglancer", "view", "The viewer")
    if whole_numbers("port", [port], 0)[0] > 65535:
        raise ConfigError(f"port={port} is over 65535; give a lower one, or 0 for any")
    layers = layers_with_meshes(sources, storage_options)
    neuroglancer.set_server_bind_address("127.0.0.1", port)
    try:
        viewer = neuroglancer.Viewer()
    except OSError as error:
        raise ConfigError(f"cannot listen on port {port} ({error.strerror}); give another, or 0 for any") from None
    with viewer.txn() as state:
        for layer in layers:
            name = next(n for n in (layer.name + f" ({i})" * (i > 1) for i in range(1, 99)) if n not in state.layers)
            state.layers[name] = _layer(neuroglancer, layer)
        first = layers[0]
        # The first three dimensions are the ones on the screen.
        others = [axis for axis, name in enumerate(_names(first)) if axis not in first.space and "'" not in name]
        axes = [*reversed(first.space), *others]
        state.dimensions = _space(neuroglancer, first, axes)
        # Left to itself, Neuroglancer starts in the middle of whichever layer happens to load first.
        state.position = (_placement(first) @ [*(n // 2 + 0.5 for n in first.base.shape), 1])[axes]
        state.display_dimensions = state.dimensions.names[: len(first.space)]
        state.layout, state.show_axis_lines = "4panel" if len(first.space) == 3 else "xy", False
        sizes = [abs(first.base.voxel_size[axis]) for axis in first.space]
        longest = max(size * first.base.shape[axis] for size, axis in zip(sizes, first.space, strict=True)) / min(sizes)
        state.projection_scale = 2 * longest
        state.cross_section_scale = min(longest / 320, 4 * max(first.factors(first.levels[-1])))
    return viewer


def _layer(neuroglancer: Any, layer: Layer) -> Any:
    space = _space(neuroglancer, layer, range(layer.base.ndim))
    place = neuroglancer.CoordinateSpaceTransform(output_dimensions=space, matrix=_placement(layer))
    source = neuroglancer.LayerDataSource(url=_volume(neuroglancer, layer, space), transform=place)
    if layer.meshes is not None:
        return neuroglancer.SegmentationLayer(source=source, segments=largest(layer.meshes), not_selected_alpha=0.2)
    if layer.is_labels:
        return neuroglancer.SegmentationLayer(source=source)
    coarsest = layer.levels[-1]
    middle = [
        slice(max(n - _SAMPLE, 0) // 2, (n + _SAMPLE) // 2) if axis in layer.space[-2:] else n // 2
        for axis, n in enumerate(coarsest.shape)
    ]
    low, high = contrast([coarsest[tuple(middle)].read()])
    limits = [low, high] if _dtype(layer) == "float32" else [math.floor(low), math.ceil(high)]
    return neuroglancer.ImageLayer(source=source, shader_controls={"normalized": {"range": limits}})


def _placement(layer: Layer) -> NDArray[np.float64]:
    """The affine matrix that takes the layer's indices to Neuroglancer's coordinates."""
    base = layer.base
    shifts = [shift / (size or 1) for shift, size in zip(base.translation, base.voxel_size, strict=True)]
    return np.column_stack([np.diag(np.sign(base.voxel_size)), shifts * np.sign(base.voxel_size)])


def _space(neuroglancer: Any, layer: Layer, axes: Sequence[int]) -> Any:
    scales, units = zip(*(_measure(layer.base.voxel_size[axis], layer.base.units[axis]) for axis in axes), strict=True)
    return neuroglancer.CoordinateSpace(names=[_names(layer)[axis] for axis in axes], scales=scales, units=units)


def _volume(neuroglancer: Any, layer: Layer, space: Any) -> Any:
    dtype = _dtype(layer)

    class Levels(neuroglancer.LocalVolume):  # type: ignore[misc]
        def get_encoded_subvolume(self, data_format: str, start: Any, end: Any, scale_key: str) -> tuple[bytes, str]:
            """From the coarsest stored level that the scale can be made from."""
            wanted = tuple(map(int, scale_key.split(",")))
            if (
                len({len(start), len(end), len(wanted), self.rank}) > 1
                or not 0 < math.prod(wanted) <= self.max_downsampling
            ):
                raise ValueError("no such part")
            level = next(
                each for each in reversed(layer.levels) if not any(map(int.__mod__, wanted, layer.factors(each)))
            )
            rest = tuple(map(int.__floordiv__, wanted, layer.factors(level)))
            if max(rest) > 1:
                level = level.downsampled(rest, "stride" if layer.is_labels else "mean")
            values = level[tuple(map(slice, map(int, start), map(int, end)))].read().astype(dtype)
            # A level whose sizes were rounded down is short at its far edges.
            whole = np.pad(values, [(0, int(b - a) - n) for a, b, n in zip(start, end, values.shape, strict=True)])
            return neuroglancer.chunks.encode_npz(whole), "application/octet-stream"

        def get_object_mesh(self, object_id: int) -> bytes:
            if layer.meshes is None:  # Making them here would need the whole array in memory.
                raise neuroglancer.local_volume.MeshesNotSupportedForVolume
            if object_id not in layer.meshes:
                raise neuroglancer.local_volume.InvalidObjectIdForMesh
            return served(layer, layer.meshes, object_id, space.scales)

    return Levels(
        Array(replace(view_of(layer.base), casts=(np.dtype(dtype),))),
        space,
        "segmentation" if layer.is_labels else "image",
        max_downsampling=_MOST_DOWNSAMPLING * math.prod(layer.factors(layer.levels[-1])),
    )


def _dtype(layer: Layer) -> str:
    """The nearest that Neuroglancer has."""
    dtype = layer.base.dtype
    return f"uint{8 * dtype.itemsize}" if layer.is_labels else dtype.name if dtype.name in _DTYPES else "float32"


def _names(layer: Layer) -> list[str]:
    """A channel is the layer's own dimension, which its panel has a slider for."""
    frame = view_of(layer.base).frame
    names = [
        dim if re.fullmatch(r"[a-zA-Z]\w*", dim or "", re.ASCII) else f"d{axis}" for axis, dim in enumerate(frame.dims)
    ]
    return [f"{name}'" if frame.role(axis) == "channel" else str(name) for axis, name in enumerate(names)]


def _measure(size: float, unit: str | None) -> tuple[float, str]:
    if length := nanometers(unit or ""):
        return abs(size) * length, "nm"
    return abs(size) or 1, symbol(unit or "") if symbol(unit or "") in ("s", "ms", "us") else ""
