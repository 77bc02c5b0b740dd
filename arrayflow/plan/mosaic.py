"""One array from overlapping tiles."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import NDArray

from arrayflow.api.plan import Plan, always_following
from arrayflow.array.specs import checked_dtype, derive_spec
from arrayflow.errors import ConfigError, suggest, warn
from arrayflow.expr.broadcasting import unsharded
from arrayflow.expr.elementwise import astype
from arrayflow.expr.mosaic import BLENDS, Mosaic
from arrayflow.expr.node import Node
from arrayflow.expr.volume import attributes_of
from arrayflow.formats.positions import unplaced
from arrayflow.formats.spec import Spec
from arrayflow.formats.units import spelled_out
from arrayflow.geometry import Frame
from arrayflow.plan.following import following
from arrayflow.plan.regridding import regridded, source_node
from arrayflow.plan.request import Destination, Options, Request, Source

MOST_TILES = 100_000


@following
def mosaic(
    tiles: Sequence[Source],
    target: Destination | None = None,
    *,
    positions: Sequence[Sequence[float]] | None = None,
    blend: Literal["linear", "first", "max"] = "linear",
    **options: Unpack[Options],
) -> Plan:
    """Join overlapping tiles at known positions into one array. What no tile covers is 0.

    Args:
        tiles: A list of paths, URLs, Arrays, Lazies, plans or NumPy arrays, with one dtype and one voxel size. Or
            one pattern of local paths, such as "tiles/*.tif", whose matches are taken in the order of their numbers.
        target: Where to store the result. Leave it out to fuse this step into the next.
        positions: For each tile, the index of its first element, on all axes or on the last ones. By default the
            tiles' own coordinates place them. Either is rounded to whole elements.
        blend: Where tiles overlap: "linear" weighs each by the distance to its edges, "first" takes the first in the
            list, and "max" the largest value.

    Returns:
        A plan. Nothing is read or written until it runs.

    Example:
        >>> plan = af.plan.mosaic([np.zeros(4), np.full(4, 3.0)], "whole.zarr", positions=[[0], [2]])
        >>> report = plan.run()
        >>> plan.output.read().tolist()
        [0.0, 0.0, 1.0, 2.0, 3.0, 3.0]
    """
    given = _listed(tiles)
    with Request(mosaic, options, target, *given) as request:
        if not 0 < len(given) <= MOST_TILES:
            raise ConfigError(
                f"mosaic takes a list of 1 to {MOST_TILES:,} tiles, or a pattern that matches some local paths"
            )
        if blend not in BLENDS:
            raise ConfigError(f"blend={blend!r} is not known; {suggest(blend, BLENDS)}")
        nodes = [source_node(request, each) for each in given]
        specs, first = [node.spec for node in nodes], nodes[0].spec
        _check_alike(specs, positions is None)
        if positions is None and len(systems := set(map(_crs, nodes))) > 1:
            raise ConfigError(
                f"the tiles lie in {len(systems)} coordinate systems; reproject them to one, as with gdalwarp"
            )
        if options.get("dtype") is not None and (wanted := checked_dtype(options["dtype"])).kind == "f":
            first = first.with_dtype(np.promote_types(first.dtype, wanted))  # So that means keep their fractions.
            nodes = [astype(node, first.dtype) for node in nodes]
        if blend == "linear" and (options.get("kind", first.kind) == "labels" or first.dtype.kind == "b"):
            raise ConfigError("labels and booleans have no values in between; pass blend='first' or 'max'")
        frame = first.frame
        if positions is None:
            places = np.array(
                [np.add(each.frame.translation, np.multiply(each.origin, frame.voxel_size)) for each in specs]
            )
            if len(specs) > 1 and (places == places[0]).all():
                raise ConfigError("all the tiles have the same coordinates, so nothing places them; give positions=")
            zero, exact = places[0], (places - places[0]) / frame.voxel_size
        else:
            zero, exact = np.zeros(len(first.shape)), _given(positions, len(specs), len(first.shape))
        if not (abs(exact) < 2**40).all():
            raise ConfigError("the tiles' positions must be finite, and under 2**40 elements")
        starts = np.floor(exact + 0.5).astype(np.int64)
        if (shift := abs(exact - starts).max()) > 0.01:
            warn(
                f"tiles are moved by up to {shift:.2f} of an element, to lie on one grid; to avoid that, resample them"
            )
        corner = starts.min(0)
        shape = tuple(((starts + [each.shape for each in specs]).max(0) - corner).tolist())
        frame = replace(frame, translation=tuple((zero + corner * frame.voxel_size).tolist()))
        spec = unsharded(first, shape=shape, origin=(0,) * len(shape), frame=frame)
        blank = first.dtype.type(np.nan if any(node.has_gaps for node in nodes) else 0)
        # The default chunks must not change when the mosaic grows.
        endless = replace(
            spec, shape=tuple(n if n == own else 2**20 for n, own in zip(shape, first.shape, strict=True))
        )
        spec = replace(spec, chunks=derive_spec(endless, {}).chunks, keeps_chunks=True, fill_value=blank)
        made = Mosaic(nodes, starts - corner, blend, spec)
        made.place = nodes[0].place if positions is None else None
        plan = regridded(request, made, nodes[0], target)
        # Only a tile's metadata shows that it has been moved.
        return always_following(plan) if positions is None else plan


def _listed(tiles: Any) -> list[Any]:
    given = list(tiles) if isinstance(tiles, list | tuple) else [tiles] * isinstance(tiles, str | os.PathLike)
    if len(given) != 1 or not isinstance(given[0], str | os.PathLike) or not glob.has_magic(pattern := str(given[0])):
        return given
    if os.path.exists(pattern):
        return given
    return sorted(glob.glob(pattern), key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(32), path))


def _crs(tile: Node) -> str:
    return str(
        {name: value for name, value in unplaced(attributes_of(tile)).items() if "proj" in name or name == "crs"}
    )


def _units(frame: Frame) -> list[str]:
    return [spelled_out(each or "") for each in frame.units]


def _check_alike(specs: list[Spec], by_coordinates: bool) -> None:
    first = specs[0]
    if first.dtype.kind not in "biuf" or not first.shape:
        raise ConfigError(
            f"mosaic needs arrays of real numbers, but the first tile is {first.dtype} of shape {first.shape}"
        )
    for number, each in enumerate(specs):
        own, usual = each.frame, first.frame
        if each.dtype != first.dtype:
            problem = f"is {each.dtype}, and tile 0 is {first.dtype}; convert them, as with af.lazy(tile).astype(...)"
        elif len(each.shape) != len(first.shape) or (any(own.dims) and any(usual.dims) and own.dims != usual.dims):
            problem = f"has the axes {own.dims}, and tile 0 has {usual.dims}; transpose or index it to match"
        elif not np.allclose(own.voxel_size, usual.voxel_size, 1e-6, 0) or (
            by_coordinates and _units(own) != _units(usual)
        ):
            problem = f"has voxels of {own.voxel_size} {own.units}, unlike tile 0; resample it"
        else:
            continue
        raise ConfigError(f"tile {number} {problem}")


def _given(positions: Any, count: int, ndim: int) -> NDArray[np.float64]:
    try:
        found = np.array(positions, float)
    except (TypeError, ValueError):
        found = np.empty(0)
    if found.ndim != 2 or len(found) != count or not 0 < found.shape[1] <= ndim:
        raise ConfigError(f"positions= needs a row of up to {ndim} numbers for each of the {count:,} tiles")
    return np.pad(found, ((0, 0), (ndim - found.shape[1], 0)))
