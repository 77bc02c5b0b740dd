"""Filters that work out their own halo. A single size leaves time and channel axes alone.

Values that the source declares missing are left out of every window, and stay missing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import NDArray

from arrayflow.api.array import Array
from arrayflow.api.plan import Plan
from arrayflow.array.casting import cast
from arrayflow.array.inheriting import Inheritance
from arrayflow.array.interpreting import as_stored, as_values, coding_of, unpacked, value_attributes
from arrayflow.array.meaning import Meaning
from arrayflow.array.specs import checked_dtype, derive_spec
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, suggest
from arrayflow.expr.calling import Call
from arrayflow.formats.conventions import ABOUT_VALUES, FILL
from arrayflow.formats.units import spelled_out
from arrayflow.geometry import Index
from arrayflow.geometry.axes import PerAxis, per_axis, real_numbers, whole_numbers
from arrayflow.ops.write import Write
from arrayflow.plan.arrays.labelling import checked_threshold
from arrayflow.plan.following import following
from arrayflow.plan.map_blocks import mapping_plan
from arrayflow.plan.request import Destination, Options, Request, Source

Values = NDArray[Any]
Morphology = Literal["erode", "dilate", "open", "close"]

_PASSES = {
    "erode": ("minimum",),
    "dilate": ("maximum",),
    "open": ("minimum", "maximum"),
    "close": ("maximum", "minimum"),
}
_SIGMAS = 4
_MOST_FOOTPRINT = 4096  # SciPy keeps a table of the square of this.


@following
def gaussian(
    source: Source,
    target: Destination | None = None,
    *,
    sigma: PerAxis[float],
    boundary: PerAxis[str] = "reflect",
    cval: float = 0,
    **options: Unpack[Options],
) -> Plan:
    """Smooth as `scipy.ndimage.gaussian_filter` does on floats. An integer `dtype=` rounds to the nearest.

    Args:
        source: A path, URL, Array, Lazy, plan or NumPy array.
        target: Where to store the result. Leave it out to fuse this step into the next.
        sigma: The standard deviation, in elements: one number for the axes of space, one per axis, or a dict by axis
            name. The filter reaches four times as far.
        boundary: What lies beyond the array's edges, as for `map_blocks`: one rule, one per axis, or a dict by name.
        cval: The value beyond the edges where `boundary` is "constant".

    Returns:
        A plan. Nothing is written until it runs.

    Example:
        >>> plan = af.plan.gaussian(np.array([0, 0, 100, 0, 0]), "smooth.zarr", sigma=1, dtype="uint8")
        >>> report = plan.run()
        >>> plan.output.read().tolist()
        [6, 24, 40, 24, 6]
    """
    with Request(gaussian, options, target, source) as request:
        given, view = _real(request, source, as_values)
        sigmas = real_numbers(
            "sigma", per_axis("sigma", sigma, view.frame.dims, [0] * view.box.ndim, _fixed(request, view))
        )
        if min(sigmas, default=0) < 0:
            raise ConfigError(f"sigma={sigma!r} is negative; give 0 or more")
        dtype = np.result_type(view.dtype, np.float32)
        keywords = {"sigma": _own(request, view, sigmas), "dtype": dtype.str, "whole": _is_whole(request, target)}
        halo = [int(_SIGMAS * each + 0.5) for each in sigmas]
        nodata = view.meaning and view.meaning.nodata(view.dtype)
        place = Inheritance(
            given, whole=False, added={FILL: nodata if keywords["whole"] else np.nan} if view.meaning else {}
        )
        return _filter(request, _gaussian, keywords, view, place, target, halo, dtype, boundary=boundary, cval=cval)


@following
def median(
    source: Source,
    target: Destination | None = None,
    *,
    size: PerAxis[int],
    boundary: PerAxis[str] = "reflect",
    cval: float = 0,
    **options: Unpack[Options],
) -> Plan:
    """Median-filter an array, as `scipy.ndimage.median_filter` does. A NaN in the window gives NaN.

    Args:
        source: A path, URL, Array, Lazy, plan or NumPy array.
        target: Where to store the result. Leave it out to fuse this step into the next.
        size: The window, in elements: one number for the axes of space, one per axis, or a dict by axis name.
        boundary: What lies beyond the array's edges, as for `map_blocks`: one rule, one per axis, or a dict by name.
        cval: The value beyond the edges where `boundary` is "constant".

    Returns:
        A plan. Nothing is written until it runs.

    Example:
        >>> plan = af.plan.median(np.array([1, 1, 90, 2, 2]), "clean.zarr", size=3)
        >>> report = plan.run()
        >>> plan.output.read().tolist()
        [1, 1, 2, 2, 2]
    """
    with Request(median, options, target, source) as request:
        given, view = _real(request, source, _in_order)
        sizes = whole_numbers(
            "size", per_axis("size", size, view.frame.dims, [1] * view.box.ndim, _fixed(request, view)), 1
        )
        _check_footprint(sizes)
        keywords = {"passes": ("median",), "size": _own(request, view, sizes), "is_ball": False}
        place, halo = _with_coding(given, view), [n // 2 for n in sizes]
        return _filter(request, _ranked, keywords, view, place, target, halo, boundary=boundary, cval=cval)


@following
def morphology(
    source: Source,
    target: Destination | None = None,
    *,
    operation: Morphology,
    radius: PerAxis[int] = 1,
    footprint: Literal["box", "ball"] = "box",
    **options: Unpack[Options],
) -> Plan:
    """Erode, dilate, open or close booleans or grey values, as `scipy.ndimage.grey_erosion` and its kin do.

    Args:
        source: A path, URL, Array, Lazy, plan or NumPy array.
        target: Where to store the result. Leave it out to fuse this step into the next.
        operation: Which of the four to do. "open" erodes and then dilates, and "close" does the reverse.
        radius: In elements: one number for the axes of space, one per axis, or a dict by axis name.
        footprint: A "box" is `2 * radius + 1` long, and a "ball" is the ellipsoid that fits in that box.

    Returns:
        A plan. Nothing is written until it runs.

    Example:
        >>> plan = af.plan.morphology(np.array([0, 0, 7, 0, 0]), "grown.zarr", operation="dilate")
        >>> report = plan.run()
        >>> plan.output.read().tolist()
        [0, 7, 7, 7, 0]
    """
    with Request(morphology, options, target, source) as request:
        stored, view = _real(request, source, _in_order)
        for name, value, choices in (
            ("operation", operation, list(_PASSES)),
            ("footprint", footprint, ["box", "ball"]),
        ):
            if value not in choices:
                raise ConfigError(f"{name}={value!r} is not known; {suggest(value, choices)}")
        given = per_axis("radius", radius, view.frame.dims, [0] * view.box.ndim, _fixed(request, view))
        radii, passes = whole_numbers("radius", given, 0), _PASSES[operation]
        sizes = tuple(2 * n + 1 for n in radii)
        if footprint == "ball":
            _check_footprint(sizes)
        keywords = {"passes": passes, "size": _own(request, view, sizes), "is_ball": footprint == "ball"}
        return _filter(
            request, _ranked, keywords, view, _with_coding(stored, view), target, [len(passes) * n for n in radii]
        )


@following
def distance(
    source: Source,
    target: Destination | None = None,
    *,
    max_distance: float,
    threshold: float | None = None,
    **options: Unpack[Options],
) -> Plan:
    """The Euclidean distance from each element to the nearest zero, as float32 in the units of the voxel size.

    It equals `scipy.ndimage.distance_transform_edt` up to `max_distance`. A missing value counts as zero.

    Args:
        source: A path, URL, Array, Lazy, plan or NumPy array.
        target: Where to store the result. Leave it out to fuse this step into the next.
        max_distance: Longer distances are cut to this. It sets the halo, so give about the largest object's radius.
        threshold: Measure to the nearest value below this, in place of the nearest zero.
        options: `voxel_size` replaces the source's.

    Returns:
        A plan. Nothing is written until it runs.

    Example:
        >>> plan = af.plan.distance(np.array([0, 1, 1, 1, 1]), "depth.zarr", max_distance=3)
        >>> report = plan.run()
        >>> plan.output.read().tolist()
        [0.0, 1.0, 2.0, 3.0, 3.0]
    """
    with Request(distance, options, target, source) as request:
        (stored, view), (most,) = _real(request, source, as_values), real_numbers("max_distance", [max_distance])
        if not 0 < most < 1e30:
            raise ConfigError(
                f"max_distance={max_distance} must be above 0; give about the radius of the largest object"
            )
        given = {name: options.get(name) for name in ("voxel_size", "units") if options.get(name) is not None}
        frame = derive_spec(view.spec, {**given, "format": "zarr3"}).frame if given else view.frame
        axes = [axis for axis in range(view.box.ndim) if axis not in _fixed(request, view)]
        if len({spelled_out(unit) for axis in axes if (unit := frame.units[axis])}) > 1:
            raise ConfigError(f"the axes have the units {frame.units}; give voxel_size= and units= in one unit")
        sizes = tuple(abs(size) if axis in axes else 0 for axis, size in enumerate(frame.voxel_size))
        halo = [min(math.ceil(most / size), n) if size else 0 for size, n in zip(sizes, view.box.shape, strict=True)]
        keywords = {"sizes": _own(request, view, sizes), "most": most, "threshold": checked_threshold(threshold)}
        keywords["whole"] = _is_whole(request, target)
        # A repeated edge brings no zero nearer.
        return _filter(
            request,
            _distance,
            keywords,
            view,
            Inheritance(stored, whole=False),
            target,
            halo,
            np.dtype(np.float32),
            boundary="nearest",
        )


def _real(request: Request, source: Source, interpret: Callable[[View], View]) -> tuple[View, View]:
    """The source as it was given, and with its meaning."""
    view = request.source(source)
    if view.dtype.kind not in "biuf" or view.box.ndim == len(request.per(view.frame.dims)):
        raise ConfigError(
            f"{request.name} needs real numbers along one axis or more, not {view.dtype} {view.box.shape}"
        )
    values = interpret(view)
    return view, replace(values, meaning=values.meaning and replace(values.meaning, period=None).or_none())


def _in_order(view: View) -> View:
    """The stored numbers, if they sort as their values do."""
    return as_values(view) if (coding_of(view).scale or 1) < 0 else as_stored(view)


def _with_coding(given: View, view: View) -> Inheritance:
    """For a result that is made of the numbers of `view`."""
    attrs = value_attributes(view)
    if view.volume is not given.volume:
        attrs = unpacked(given, coding_of(given), value_attributes(given), None)[1] | {FILL: np.nan}
    return Inheritance(
        given, whole=False, added={name: attrs[name] for name in ABOUT_VALUES if name in attrs}, has_numbers=True
    )


def _is_whole(request: Request, target: Destination | None) -> bool:
    """Whether results are stored as integers, and so are rounded to the nearest."""
    return (
        checked_dtype(target.dtype if isinstance(target, Array) else request.options.get("dtype") or float).kind != "f"
    )


def _fixed(request: Request, view: View) -> Index:
    per = request.per(view.frame.dims)
    return tuple(axis for axis in range(view.box.ndim) if axis in per or view.frame.role(axis) != "space")


def _own(request: Request, view: View, values: Sequence[Any]) -> tuple[Any, ...]:
    """For the axes of the blocks that the function gets."""
    return tuple(value for axis, value in enumerate(values) if axis not in request.per(view.frame.dims))


def _check_footprint(sizes: Index) -> None:
    if math.prod(sizes) > _MOST_FOOTPRINT:
        raise ConfigError(
            f"a footprint of {sizes} is over the limit of {_MOST_FOOTPRINT:,} elements; filter a coarser level, or for "
            "a large ball threshold af.plan.distance"
        )


def _filter(
    request: Request,
    function: Callable[..., Values],
    keywords: dict[str, Any],
    view: View,
    place: Inheritance,
    target: Destination | None,
    halo: list[int],
    dtype: np.dtype[Any] | None = None,
    **edges: Any,
) -> Plan:
    inherits = {} if dtype is None else {"dtype": dtype, "fill_value": dtype.type(0), "kind": "image"}
    working = 18 if function is _distance else 3 * view.dtype.itemsize + 6
    working += (2 * view.dtype.itemsize + 12) * bool(view.meaning)
    call = Call.of(
        functools.partial(function, meaning=view.meaning) if view.meaning else function, 1, keywords, None, 1
    )
    return mapping_plan(
        request,
        Write,
        call,
        (view,),
        target,
        keeps_zero=function is not _distance or keywords["threshold"] is None,
        halo=halo,
        inherits=inherits,
        working=working,
        place=place,
        **edges,
    )


def _absent(block: Values, meaning: Meaning | None) -> Values | None:
    return absent if meaning and (absent := meaning.absent(block)).any() else None


def _gaussian(
    block: Values, sigma: tuple[float, ...], dtype: str, whole: bool, meaning: Meaning | None = None
) -> Values:
    from arrayflow.kernels import filters

    absent = _absent(block, meaning)
    smooth = filters.gaussian(block.astype(dtype, copy=False), sigma, _SIGMAS, absent)
    if whole and meaning and absent is not None:
        smooth = np.where(absent, np.float64(meaning.nodata(block.dtype)), smooth)
    return np.rint(smooth, out=smooth) if whole else smooth


def _ranked(
    block: Values, passes: tuple[str, ...], size: Index, is_ball: bool, meaning: Meaning | None = None
) -> Values:
    from arrayflow.kernels import filters

    absent = _absent(block, meaning)
    values = cast(filters.ranked(block, passes, size, is_ball, absent), block.dtype, "the filter")
    return values if absent is None else np.where(absent, block, values)


def _distance(
    block: Values,
    sizes: tuple[float, ...],
    most: float,
    threshold: float | None,
    whole: bool,
    meaning: Meaning | None = None,
) -> Values:
    from arrayflow.kernels.distance import distances

    inside = block != 0 if threshold is None else block >= threshold
    found = distances(inside & ~meaning.absent(block) if meaning else inside, sizes, most)
    return np.rint(found, out=found) if whole else found
