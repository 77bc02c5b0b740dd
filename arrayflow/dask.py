"""Dask arrays from and into our arrays. `Array.to_dask` makes one, and `store` writes one."""

from __future__ import annotations

import bisect
import gc
import itertools
import math
import os
import re
import types
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.api.array import Array, view_of
from arrayflow.api.creating import create
from arrayflow.api.opening import open
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import Part, View
from arrayflow.errors import ConfigError, GroupError, NotFoundError, require, warn
from arrayflow.geometry import Grid, Index
from arrayflow.geometry.axes import Region, find_region
from arrayflow.identity.encoding import digest
from arrayflow.runtime.ordering import overlap
from arrayflow.stores import Location, open_store

da = require("dask.array", "dask", "arrayflow.dask")
dask = require("dask", "dask", "arrayflow.dask")

__all__ = ["store"]

MOST_CHUNKS = 10_000_000
_BLOCK_BYTES = 128 * 2**20

# The packages whose objects hold an Array in a graph only so that it is read.
_READERS = ("arrayflow", "builtins", "collections", "dask", "functools", "toolz", "xarray")


def store(
    x: Any, target: Array | Location, *, region: Region | None = None, compute: bool = True, **options: Any
) -> Any:
    """Write a dask array, whatever its chunks, with no locks.

    It is rechunked so that one task writes each stored object. An object that the region cuts is merged with a
    conditional write, so other writers of that object keep their part.

    Args:
        x: The dask array to write.
        target: A writable Array, a path or a URL. If no array is there yet, one is created at once, with the shape,
            dtype and chunks of `x`.
        region: The part of the target to write: slices, a dict by axis name, or an `af.Box`. It must have the shape of
            `x`.
        compute: Whether to write now. Pass False to get a Delayed that does the writing.
        **options: The keywords of `af.create` for a new array, and `storage_options` and `durable` for any URL.

    Returns:
        None, or with `compute=False` a `dask.delayed.Delayed`.

    Raises:
        ConfigError: `x` reads, through an Array, a part that would be written. If only a function or an object of yours
            in its graph holds that Array, this is a warning, because the Array may not be read.

    Example:
        >>> import dask.array as da
        >>> af.dask.store(da.arange(6, chunks=4), "a.zarr", chunks=3)
        >>> af.open("a.zarr").read()
        array([0, 1, 2, 3, 4, 5])
    """
    if not isinstance(x, da.Array):
        raise ConfigError(f"store takes a dask array, not {type(x).__name__}; of an xarray object, give its .data")
    if any(map(math.isnan, x.shape)):
        raise ConfigError("the dask array's chunk sizes are unknown; call its compute_chunk_sizes() first")
    if options.get("overwrite") and isinstance(target, str | os.PathLike):
        folder = open_store(target, options=options.get("storage_options"))
        _check_apart(x, lambda part: part[0].volume.lies_in(folder))
    array = _opened(target, x, region, options)
    view_of(array).volume.check_writable()
    place = array[find_region(region, array.box, view_of(array).frame.dims)]
    if place.shape != x.shape:
        raise ConfigError(
            f"the dask array has shape {x.shape}, but its place in {array.url} has {place.shape}; "
            "give a region= of that shape"
        )
    written_parts = view_of(place).reach(view_of(place).box)
    _check_apart(x, lambda part: any(overlap(part, each) for each in written_parts))
    aligned = x.rechunk(_aligned(x.chunks, view_of(place).objects, x.dtype.itemsize)) if x.size else x
    # A random name: with equal ones, Dask would take a second write for the first.
    name, none = f"write_{_stem(array)}-{uuid.uuid4().hex}", tuple((1,) * count for count in aligned.numblocks)
    starts = [(0, *itertools.accumulate(sizes)) for sizes in aligned.chunks]
    written = aligned.map_blocks(_Writer(place, starts), name=name, chunks=none, meta=np.empty((0,) * x.ndim, bool))
    # Dask fuses tasks under the names of the last ones, so these must say what is going on too.
    joined = da.reduction(written, np.all, np.all, dtype=bool, name=f"write_{_stem(array)}")
    done = dask.delayed(_nothing)(joined, dask_key_name=f"done_{name}")
    return done.compute() if compute else done


def as_dask_array(array: Array, chunks: Any) -> Any:
    view = view_of(array)
    if chunks is None:
        if view.chunks.count > MOST_CHUNKS:
            raise ConfigError(
                f"{array.url} has {view.chunks.count:,} chunks, and Dask lists each; pass chunks='auto', take a "
                "part, or use a plan"
            )
        is_chunked = isinstance(view.volume, StoredVolume) or view.spec.keeps_chunks or view.volume.inputs
        chunks = _sizes(view.chunks) if is_chunked else "auto"
    if isinstance(chunks, dict):
        chunks = {view.frame.dims.index(axis) if axis in view.frame.dims else axis: n for axis, n in chunks.items()}
    sizes = da.core.normalize_chunks(chunks, array.shape, dtype=array.dtype, previous_chunks=view.chunks.cell)
    name, meta = f"read_{_stem(array)}-{digest(_identity(view), sizes)}", np.empty((0,) * array.ndim, array.dtype)
    return da.from_array(_Reader(array), sizes, name=name, meta=meta, fancy=False)


class _Reader:
    def __init__(self, array: Array) -> None:
        self.array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim

    def __getitem__(self, key: Any) -> NDArray[Any]:
        return self.array[key].read()


class _Writer:
    def __init__(self, place: Array, starts: list[Index]) -> None:
        self._place, self._starts = place, starts

    def __call__(self, block: Any, block_id: Index = ()) -> NDArray[np.bool_]:
        part = self._place[tuple(slice(*starts[n : n + 2]) for starts, n in zip(self._starts, block_id, strict=True))]
        if np.shape(block) != part.shape:
            raise ConfigError(
                f"the dask array declares a chunk of {part.shape}, but made {np.shape(block)}; mend chunks="
            )
        if np.ma.is_masked(block):
            raise ConfigError("the dask array has masked values; choose their value with dask.array.ma.filled")
        part.write(block)
        return np.ones((1,) * part.ndim, bool)

    def __dask_tokenize__(self) -> str:
        return uuid.uuid4().hex


def _check_apart(x: Any, is_written: Callable[[Part], bool]) -> None:
    """Refuse to write a part that `x` reads, since its tasks would then read a mix of old and new values."""

    def clashes(graph: object) -> Iterator[tuple[str, bool]]:
        for array, is_read in _arrays_in(graph):
            view = view_of(array)
            yield from ((part[0].volume.url, is_read) for part in view.reach(view.box) if is_written(part))

    if not any(clashes(x.dask)):
        return
    # A graph may hold tasks that `x` does not need. Dropping them is slow, so it is done only when it matters.
    needed, _ = dask.optimization.cull(dict(x.dask), [(x.name, *index) for index in np.ndindex(x.numblocks)])
    advice = "write elsewhere, take to_dask() of a part that is not written, or work in place with af.plan.map_blocks"
    url, is_read = next(clashes(needed), ("", False))
    if is_read:
        raise ConfigError(f"the dask array reads {url}, which this would overwrite under it; {advice}")
    if url:
        warn(f"a function of the dask array holds {url}, and may read it while this overwrites it; if so, {advice}")


def _arrays_in(graph: object) -> Iterator[tuple[Array, bool]]:
    """Each Array that a graph holds, and whether it is sure to be read. Those that are sure come first.

    This follows the references between objects, so it does not depend on how Dask names, nests or fuses tasks.
    """
    seen: dict[int, object] = {}
    doubtful: list[Any] = []
    for pending, is_read in (([graph], True), (doubtful, False)):
        while pending:
            item = pending.pop()
            if id(item) in seen:
                continue
            package = str(type(item).__module__).partition(".")[0]
            if isinstance(item, Array):
                yield item, is_read
            elif isinstance(item, type | types.ModuleType | types.FrameType | _Writer) or package == "distributed":
                continue  # These lead to the rest of the program, or to an Array that is only written.
            elif is_read and (package not in _READERS or isinstance(item, types.FunctionType)):
                doubtful.append(item)
                continue
            else:
                pending.extend(filter(gc.is_tracked, _held_by(item)))
            seen[id(item)] = item


def _held_by(item: object) -> list[Any]:
    if not isinstance(item, types.FunctionType):
        return gc.get_referents(item)
    named = (item.__globals__.get(name) for name in item.__code__.co_names)
    return [item.__closure__, item.__defaults__, item.__kwdefaults__, *(v for v in named if isinstance(v, Array))]


def _opened(target: Array | Location, x: Any, region: Region | None, options: dict[str, Any]) -> Array:
    if isinstance(target, Array):
        if options:
            raise ConfigError(f"{', '.join(options)}= is for a URL, but the target is an Array; leave it out")
        return target
    if not isinstance(target, str | os.PathLike):
        raise ConfigError(f"a target is a path, a URL or a writable Array, not {type(target).__name__}")
    if not options.get("overwrite"):
        try:
            return open(
                target, "r+", **{name: options[name] for name in ("storage_options", "durable") if name in options}
            )
        except NotFoundError as error:
            if region is not None or isinstance(error, GroupError):
                raise
    return create(
        target, **{"shape": x.shape, "dtype": x.dtype, "chunks": tuple(max(n, 1) for n in x.chunksize), **options}
    )


def _aligned(chunks: tuple[Index, ...], objects: Grid, itemsize: int) -> tuple[Index, ...]:
    """Each border moves to the next one of the objects. Blocks that this makes large are cut along other axes."""
    borders = [list(itertools.accumulate(sizes)) for sizes in _sizes(objects)]
    cuts = [
        sorted({own[bisect.bisect_left(own, end)] for end in itertools.accumulate(sizes)})
        for own, sizes in zip(borders, chunks, strict=True)
    ]
    most = max(_BLOCK_BYTES, 2 * math.prod(map(max, chunks)) * itemsize)
    while math.prod(longest := [max(_lengths(each)) for each in cuts]) * itemsize > most:
        axis = max(range(len(cuts)), key=lambda axis: longest[axis] / objects.cell[axis])
        if longest[axis] <= objects.cell[axis]:
            break
        places = [-1, *(bisect.bisect_left(borders[axis], cut) for cut in cuts[axis])]
        middles = {borders[axis][(a + b) // 2] for a, b in itertools.pairwise(places) if b - a > 1}
        cuts[axis] = sorted({*cuts[axis], *middles})
    return tuple(map(_lengths, cuts))


def _lengths(ends: list[int]) -> Index:
    return tuple(stop - start for start, stop in itertools.pairwise([0, *ends]))


def _sizes(grid: Grid) -> tuple[Index, ...]:
    found = []
    for start, stop, cell, anchor in zip(grid.bounds.start, grid.bounds.stop, grid.cell, grid.anchor, strict=True):
        found.append(_lengths([*range(cell - (start - anchor) % cell, stop - start, cell), stop - start]))
    return tuple(found)


def _identity(view: View) -> object:
    """It changes when an array is replaced, resized or seen otherwise, and when a file changes."""
    versions = [
        volume.home.versions([volume.layout.metadata_key])
        if isinstance(volume, StoredVolume)
        else volume.versions([""])
        for volume in (base.volume for base in view.bases)
        if isinstance(volume, StoredVolume)
        or list(volume.keys(tuple(range(min(n, 1)) for n in volume.spec.shape))) == [""]
    ]
    return [volume.meaning() for volume in view.volumes], view.volume.identity, view.placement, view.box, versions


def _stem(array: Array) -> str:
    """Dask's dashboard groups keys by what comes before the first hyphen."""
    return re.sub(
        r"\W+", "_", "_".join(array.url.split("/")[-2:] if array.url[-1:].isdigit() else array.url.split("/")[-1:])
    ).strip("_")[-40:]


def _nothing(_: object) -> None:
    """The result of a write."""
