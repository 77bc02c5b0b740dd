"""A picture of three slices through an array."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.api.array import Array, view_of
from arrayflow.errors import ConfigError, require
from arrayflow.geometry.axes import PerAxis, per_axis, whole_numbers
from arrayflow.stores import Location, open_store
from arrayflow.viewing.layers import Layer, contrast, open_layers

MOST_READ = 2**30
"""The bytes of chunks that a slice may take. Of a larger one with no coarser level, the middle is shown."""

_SIZES = range(16, 4097)
_GAP, _CAPTION = 8, 18
_BACKGROUND, _MISSING = (24, 24, 24), (70, 40, 40)


def preview(
    *sources: Array | Location,
    path: str | os.PathLike[str] | None = None,
    at: PerAxis[int] | None = None,
    size: int = 512,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Draw the orthogonal slices through a point, in their physical proportions.

    An image is grey, and labels are in colour over it. A pyramid is read at the level that suits the picture.

    Args:
        *sources: An image, labels, or both, as Arrays, paths or URLs. They are taken to cover the same space.
        path: Where to save the picture too, such as "slices.png".
        at: The point, by index in the first source: one index per axis, or a dict by axis name. The default is the
            middle, and index 0 of time and channel.
        size: The longest side of a slice, from 16 to 4096 pixels.
        storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.

    Returns:
        A Pillow image, which a notebook displays.

    Example:
        >>> scan = af.create("scan.zarr", (8, 16, 16), dtype="uint8", dims=("z", "y", "x"))
        >>> scan[2:6, 4:12, 4:12] = 200
        >>> picture = af.preview(scan, at={"z": 3}, size=64, path="slices.png")
        >>> picture.mode
        'RGB'
    """
    pictures, drawing = (require(f"PIL.{name}", "view", "A preview") for name in ("Image", "ImageDraw"))
    if whole_numbers("size", [size], 0)[0] not in _SIZES:
        raise ConfigError(f"size={size} is out of range; give {_SIZES.start} to {_SIZES.stop - 1} pixels")
    layers = open_layers(sources, storage_options)
    first, base = layers[0], layers[0].base
    if isinstance(path, str | os.PathLike):
        place = open_store(os.path.realpath(path))
        for volume in (view.volume for layer in layers for view in view_of(layer.base).bases):
            if volume.lies_in(place) or (volume.store and volume.store.holds(place)):
                raise ConfigError(
                    f"the picture {path} would overwrite or join the source {volume.url}; save it elsewhere"
                )
    if sum(not layer.is_labels for layer in layers) > 1 or len({len(layer.space) for layer in layers}) > 1:
        raise ConfigError("a preview has one image, and labels on the same axes; mark labels with kind='labels'")
    dims, point = view_of(base).frame.dims, _point(first, at)
    spans = _spans(layers, point, size)
    extents = [abs(base.voxel_size[axis] or 1) * len(span) for axis, span in zip(first.space, spans, strict=True)]
    pixels = [
        max(round(size * extent / max(extents)), min(len(span), 16))
        for extent, span in zip(extents, spans, strict=True)
    ]
    shares = [
        (span.start + (np.arange(n) + 0.5) * len(span) / n) / base.shape[axis]
        for axis, span, n in zip(first.space, spans, pixels, strict=True)
    ]
    centre = [(point[axis] + 0.5) / base.shape[axis] for axis in first.space]
    fixed = {dims[axis]: index for axis, index in enumerate(point) if axis not in first.space}

    # As in a technical drawing: y and x, then z and x under it, and y and z beside it.
    panels = [(1, 2), (0, 2), (1, 0)] if len(spans) == 3 else [(0, 1)]
    planes = [[_plane(layer, panel, shares, centre, fixed) for panel in panels] for layer in layers]
    colours = _painted(layers, planes)
    beside, under = pixels[panels[0][1]] + _GAP, pixels[panels[0][0]] + _CAPTION + _GAP
    corners = [(0, 0), (0, under), (beside, 0)][: len(panels)]
    captions: list[str] = []
    for panel in panels:
        cut = {dims[axis]: point[axis] for n, axis in enumerate(first.space) if n not in panel} | (
            fixed if not captions else {}
        )
        cropped = [
            f"{dims[first.space[n]]} {spans[n].start}:{spans[n].stop}"
            for n in panel
            if len(spans[n]) < base.shape[first.space[n]]
        ]
        captions.append("  ".join([*(f"{dim} = {index}" for dim, index in cut.items()), *cropped]))
    width = max(
        x + max(each.shape[1], 6 * len(text)) for (x, _), each, text in zip(corners, colours, captions, strict=True)
    )
    height = max(y + _CAPTION + each.shape[0] for (_, y), each in zip(corners, colours, strict=True))
    picture = pictures.new("RGB", (width + 2 * _GAP, height + _GAP + 2), _BACKGROUND)
    for (x, y), each, text in zip(corners, colours, captions, strict=True):
        picture.paste(pictures.fromarray(each), (x + _GAP, y + _CAPTION + 2))
        drawing.Draw(picture).text((x + _GAP, y + 5), text, fill=(220, 220, 220))
    if path is not None:
        try:
            picture.save(path)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"cannot save the picture as {path} ({error}); give a .png in a folder that exists"
            ) from None
    return picture


def _point(layer: Layer, at: PerAxis[int] | None) -> list[int]:
    base = layer.base
    usual = [n // 2 if axis in layer.space else 0 for axis, n in enumerate(base.shape)]
    point = whole_numbers("at", per_axis("at", at, view_of(base).frame.dims, usual), None)
    if not all(-n <= index < n for index, n in zip(point, base.shape, strict=True)):
        raise ConfigError(f"at={at!r} is outside {base.url}, which has shape {base.shape}")
    return [index % n for index, n in zip(point, base.shape, strict=True)]


def _spans(layers: list[Layer], point: list[int], size: int) -> list[range]:
    """All of each axis, or as much around the point as is cheap to read."""
    first = layers[0]
    whole = [first.base.shape[axis] for axis in first.space]
    lengths = list(whole)

    def cost(layer: Layer) -> float:
        shares = [length / n for length, n in zip(lengths, whole, strict=True)]
        level = _level(layer, dict.fromkeys(range(len(shares)), 0) | {int(np.argmax(lengths)): size / max(shares)})
        counts = [
            math.ceil(share * level.shape[a] / level.chunks[a]) for share, a in zip(shares, layer.space, strict=True)
        ]
        return max(a * b for a, b in itertools.combinations(counts, 2)) * math.prod(level.chunks) * level.dtype.itemsize

    while max(map(cost, layers)) > MOST_READ and max(lengths) > size:
        lengths = [min(length, -(-max(lengths) // 2)) for length in lengths]
    starts = [
        min(max(point[axis] - length // 2, 0), n - length)
        for axis, length, n in zip(first.space, lengths, whole, strict=True)
    ]
    return [range(start, start + length) for start, length in zip(starts, lengths, strict=True)]


def _level(layer: Layer, wanted: Mapping[int, float]) -> Array:
    """The coarsest level with at least so many elements on those of the axes of space, or with all there are."""
    fine = (
        level
        for level in reversed(layer.levels)
        if all(
            level.shape[layer.space[n]] >= min(count, layer.base.shape[layer.space[n]]) for n, count in wanted.items()
        )
    )
    return next(fine)


def _plane(
    layer: Layer, panel: tuple[int, int], shares: list[NDArray[Any]], centre: list[float], fixed: Mapping[Any, int]
) -> NDArray[Any]:
    """The elements nearest to the pixels, which lie at those shares of each axis."""
    level = _level(layer, {n: 0.99 / np.diff(shares[n][:2], append=2)[0] for n in panel})
    key: list[Any] = [min(fixed.get(dim, 0), n - 1) for dim, n in zip(level.dims or (), level.shape, strict=True)]
    spread = {}
    for n, axis in enumerate(layer.space):
        key[axis] = int(centre[n] * level.shape[axis])
        if n in panel:
            key[axis], spread[n] = np.unique((shares[n] * level.shape[axis]).astype(int), return_inverse=True)
    values = level.oindex[tuple(key)].read()
    values = values if layer.space[panel[0]] < layer.space[panel[1]] else values.T
    return np.asarray(values[np.ix_(spread[panel[0]], spread[panel[1]])])


def _painted(layers: list[Layer], planes: list[list[NDArray[Any]]]) -> list[NDArray[np.uint8]]:
    canvases = [np.zeros((*plane.shape, 3)) for plane in planes[0]]
    has_image = not all(layer.is_labels for layer in layers)
    for layer, own in sorted(zip(layers, planes, strict=True), key=lambda each: each[0].is_labels):
        low, high = (0, 1) if layer.is_labels else contrast(own)
        for canvas, plane in zip(canvases, own, strict=True):
            if not layer.is_labels:
                grey = np.clip((plane.astype(float) - low) / (high - low), 0, 1)
                canvas[...] = np.where(np.isnan(grey)[..., None], np.array(_MISSING) / 255, grey[..., None])
                continue
            around = np.pad(plane, 1, "edge")
            edge = (
                (plane != around[:-2, 1:-1])
                | (plane != around[2:, 1:-1])
                | (plane != around[1:-1, :-2])
                | (plane != around[1:-1, 2:])
            )
            cover = (np.where(edge | (not has_image), 1, 0.35) * (plane != 0))[..., None]
            canvas += cover * (_colours(plane) - canvas)
    return [np.rint(255 * canvas).astype(np.uint8) for canvas in canvases]


def _colours(labels: NDArray[Any]) -> NDArray[Any]:
    """Steps of the golden ratio keep the hues of close ids far apart."""
    hue = labels.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) / 2.0**64
    return np.asarray(0.15 + 0.85 * np.clip(np.abs((6 * hue[..., None] + (0, 4, 2)) % 6 - 3) - 1, 0, 1))
