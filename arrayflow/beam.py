"""Beam transforms that read an array as blocks, and write blocks into one."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from arrayflow.errors import ConfigError, require

require("apache_beam", "beam", "arrayflow.beam")

import apache_beam as beam
from apache_beam.io.restriction_trackers import OffsetRange

from arrayflow.api.array import Array, view_of
from arrayflow.api.opening import open
from arrayflow.array.attributes import writable
from arrayflow.array.casting import cast
from arrayflow.array.halo import read_padded
from arrayflow.array.io_context import IOContext
from arrayflow.array.masked import unmasked
from arrayflow.array.patches import Patch
from arrayflow.array.view import View
from arrayflow.engines.beam import OverIndices, after, unique_label
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.axes import PerAxis, Region, cell_shape, find_region, per_axis, whole_numbers
from arrayflow.geometry.boundary import boundary_mode
from arrayflow.identity.encoding import checksum
from arrayflow.ops.blocks import Sizing
from arrayflow.runtime.schedule import scattered
from arrayflow.stores import Location

__all__ = ["Block", "ReadBlocks", "WriteBlocks"]

Pair = tuple[Box, np.ndarray]

MOST_BLOCK_BYTES = 2**31 - 2**24
"""Beam takes no element of 2 GiB."""


class Block(Box):
    """A Box that includes a halo, as `ReadBlocks` yields when it is given one.

    Args:
        start, stop: The corners of the block with its halo.
        core: The Box without the halo, which is the part that `WriteBlocks` stores.

    Example:
        >>> block = af.beam.Block([1], [5], core=af.Box([2], [4]))
        >>> values = np.array([10, 20, 30, 40])
        >>> values[block.core.within(block)]
        array([20, 30])
    """

    __slots__ = ("core",)
    core: Box

    def __init__(self, start: Iterable[int], stop: Iterable[int], core: Box) -> None:
        super().__init__(start, stop)
        object.__setattr__(self, "core", core)

    def __reduce__(self) -> tuple[object, ...]:
        return Block, (self.start, self.stop, self.core)


class BoxCoder(beam.coders.Coder):  # type: ignore[misc]
    """Deterministic, so that a Box can be the key of a GroupByKey."""

    def encode(self, box: Box) -> bytes:
        boxes = [box, box.core] if isinstance(box, Block) else [box]
        return json.dumps([corner for each in boxes for corner in (each.start, each.stop)]).encode()

    def decode(self, encoded: bytes) -> Box:
        start, stop, *core = json.loads(encoded)
        return Block(start, stop, Box(*core)) if core else Box(start, stop)

    def is_deterministic(self) -> bool:
        return True

    def to_type_hint(self) -> type[Box]:
        return Box


beam.coders.registry.register_coder(Box, BoxCoder)
beam.coders.registry.register_coder(Block, BoxCoder)


@beam.typehints.with_output_types(Pair)
class ReadBlocks(beam.PTransform):  # type: ignore[misc]
    """A Beam transform that yields `(box, values)` for each block of an array.

    The box is absolute, and has the shape of the values. The blocks are counted, never listed, and a runner can split
    them at any time.

    Args:
        array: An Array, a path or a URL.
        block: The shape of a block, on the grid of the array's chunks. By default, whole chunks of up to 32 MiB.
        halo: How many more elements to read on each side. The box is then a `Block`, whose `core` leaves them out.
        region: The part to read: slices, a dict by axis name, or an `af.Box`. Halos reach beyond it.
        boundary: What a halo holds beyond the array's edge, by scipy.ndimage's mode names. By default the halo ends at
            the edge.
        cval: The value beyond the edge for `boundary="constant"`.
        storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.

    Example:
        >>> import apache_beam as beam
        >>> af.create("a.zarr", 4, dtype="uint8", chunks=2)[...] = [1, 2, 3, 4]
        >>> with beam.Pipeline("FnApiRunner") as pipeline:
        ...     blocks = pipeline | af.beam.ReadBlocks("a.zarr", block=2, halo=1, region=[slice(2, 4)])
        ...     _ = blocks | beam.MapTuple(lambda box, values: print(box.core, values))
        [2:4] [2 3 4]
    """

    def __init__(
        self,
        array: Array | Location,
        block: PerAxis[int] | None = None,
        halo: PerAxis[int] = 0,
        region: Region | None = None,
        *,
        boundary: PerAxis[str] | None = None,
        cval: Any = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(unique_label("ReadBlocks"))
        view = _view(array, "r", storage_options)
        dims, size, chunks = view.frame.dims, view.dtype.itemsize, view.chunks
        margins = whole_numbers("halo", per_axis("halo", halo, dims, [0] * len(dims)), 0)
        if block is None:
            shape = Sizing(view.objects, chunks, size, lambda shape: 0, margins).choose(MOST_BLOCK_BYTES)
        else:
            shape = cell_shape("block", block, dims, tuple(map(int.__sub__, view.box.stop, chunks.anchor)), chunks.cell)
        if Box.of(tuple(map(min, shape, view.box.shape))).grow(margins).size * size > MOST_BLOCK_BYTES:
            raise ConfigError(
                f"blocks of {shape} with their halo are over Beam's limit of 2 GiB; pass a smaller block="
            )
        modes = (
            None
            if boundary is None
            else tuple(map(boundary_mode, per_axis("boundary", boundary, dims, ["reflect"] * len(dims))))
        )
        constant = cast(np.asarray(cval), view.dtype, "cval")[()] if modes and "constant" in modes else None
        blocks = Grid(
            find_region(region, view.box, dims), shape, view.objects.anchor if block is None else chunks.anchor
        )
        self._read = _Read(view, blocks, margins, modes, constant)

    def expand(self, start: Any) -> Any:
        """Add the transform to a pipeline. Beam calls this for `start | ReadBlocks(...)`.

        Args:
            start: The beginning of the pipeline, or a PCollection that must be complete before any block is read.

        Returns:
            A PCollection of `(box, values)` pairs.

        Example:
            >>> import apache_beam as beam
            >>> a = af.create("a.zarr", 2, dtype="uint8")
            >>> with beam.Pipeline("FnApiRunner") as pipeline:
            ...     written = pipeline | beam.Create([(a.box, np.array([1, 2]))]) | af.beam.WriteBlocks(a)
            ...     _ = written | af.beam.ReadBlocks(a) | beam.Values() | beam.Map(print)
            [1 2]
        """
        return after(start) | "Read" >> beam.ParDo(self._read).with_output_types(Pair)


@beam.typehints.with_input_types(Pair)
@beam.typehints.with_output_types(Box)
class WriteBlocks(beam.PTransform):  # type: ignore[misc]
    """A Beam transform that writes `(box, values)` pairs of any shape and alignment into an array.

    The pieces of each stored object are brought together and committed once, so a bundle that is retried does no harm.
    Only the pieces of objects that a box cuts are shuffled. Boxes that overlap with different values are an error.

    Args:
        array: A writable Array, or the path or URL of an array that exists.
        storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.

    Example:
        >>> import apache_beam as beam
        >>> source = af.create("source.zarr", 4, dtype="uint8", chunks=2, fill_value=3)
        >>> target = af.create("target.zarr", 4, dtype="uint8", chunks=3)
        >>> with beam.Pipeline("FnApiRunner") as pipeline:
        ...     blocks = pipeline | af.beam.ReadBlocks(source, block=2)
        ...     _ = blocks | beam.MapTuple(lambda box, values: (box, 2 * values)) | af.beam.WriteBlocks(target)
        >>> target.read().tolist()
        [6, 6, 6, 6]
    """

    def __init__(self, array: Array | Location, *, storage_options: Mapping[str, Any] | None = None) -> None:
        super().__init__(unique_label("WriteBlocks"))
        self._view = _view(array, "r+", storage_options)
        writable(self._view.volume)

    def expand(self, pairs: Any) -> Any:
        """Add the transform to a pipeline. Beam calls this for `pairs | WriteBlocks(...)`.

        Args:
            pairs: A PCollection of `(box, values)`. Each box is absolute. Of a `Block`, only the core is written.

        Returns:
            A PCollection of the boxes that were stored.

        Example:
            >>> import apache_beam as beam
            >>> a = af.create("a.zarr", 4, dtype="uint8", chunks=2)
            >>> with beam.Pipeline("FnApiRunner") as pipeline:
            ...     pairs = pipeline | beam.Create([(af.Box([2], [4]), np.array([1, 2]))])
            ...     _ = pairs | af.beam.WriteBlocks(a) | beam.Map(print)
            [2:4]
        """
        routed = pairs | "Split" >> beam.FlatMap(_split, self._view).with_outputs("pieces", main="written")
        routed.written.element_type, routed.pieces.element_type = (
            Box,
            beam.typehints.Tuple[str, beam.typehints.Tuple[Box, beam.typehints.Any]],
        )
        merged = (
            routed.pieces
            | "Gather" >> beam.GroupByKey()
            | "Commit" >> beam.FlatMap(_commit, self._view).with_output_types(Box)
        )
        return (routed.written, merged) | "Join" >> beam.Flatten()


class _Read(OverIndices):
    def __init__(self, view: View, blocks: Grid, halo: Index, modes: tuple[str, ...] | None, constant: Any) -> None:
        self._view, self._blocks, self._halo, self._modes, self._constant = view, blocks, halo, modes, constant

    def initial_restriction(self, start: Any) -> OffsetRange:
        return OffsetRange(0, self._blocks.count)

    def process(self, start: Any, tracker: Any = beam.DoFn.RestrictionParam()) -> Iterator[Any]:  # noqa: B008
        view, index = self._view, tracker.current_restriction().start
        while tracker.try_claim(index):
            core = self._blocks[scattered(index, self._blocks.count)]
            box = core.grow(self._halo) if self._modes else core.grow(self._halo).intersect(view.box)
            values = read_padded(view, box, self._modes or (), self._constant, IOContext(threads=1))
            yield Block(box.start, box.stop, core) if any(self._halo) else box, values
            index += 1


def _split(pair: Any, view: View) -> Iterator[Any]:
    """Writes the objects that the box holds whole, and passes on its pieces of the others."""
    box, values = _checked(pair, view)
    grid, is_hashed = view.objects, view.volume.spec.hashing is not None
    cells = {grid.box(position) for position in grid.restrict(box).positions()} if box.size else set()
    whole = {cell for cell in cells if box.contains(cell) and not is_hashed}
    if whole:
        inner = functools.reduce(Box.hull, whole)
        view.write(inner, values[inner.within(box)], IOContext(threads=1))
        yield inner
    for cell in whole:  # Only a checksum, by which a rival for the object is found.
        own = values[cell.within(box)]
        digest = checksum(repr(own.tolist()).encode() if own.dtype.hasobject else own.tobytes())
        yield beam.pvalue.TaggedOutput("pieces", (next(iter(view.keys(cell))), (cell, digest)))
    for cell in cells - whole:
        piece = cell.intersect(box)
        yield beam.pvalue.TaggedOutput(
            "pieces", (next(iter(view.keys(piece))), (piece, values[piece.within(box)].copy()))
        )


def _commit(group: Any, view: View) -> Iterator[Any]:
    cells: dict[Box, tuple[Any, Any]] = {}  # Only a hashed shard has several.
    written: dict[str, Box] = {}
    for box, values in group[1]:
        if isinstance(values, str):
            if written.setdefault(values, box) and len(written) > 1:
                raise _overlapping(view, box)
            continue
        cell = view.objects.box(view.objects.restrict(box).cells.start)
        if cell not in cells:
            cells[cell] = np.zeros(cell.shape, values.dtype), np.zeros(cell.shape, bool)
        held, known = (each[box.within(cell)] for each in cells[cell])
        if _differ(held, values, known):
            raise _overlapping(view, box)
        held[...], known[...] = values, True
        yield box
    edits = []
    for cell, (values, known) in cells.items():
        if written and _differ(view.read(cell, IOContext(threads=1)), values, known):
            raise _overlapping(view, cell)
        patch = Patch.of(values) if known.all() else Patch(functools.partial(tuple, (values, known)), False)
        if len(cells) == 1 and patch.is_dense:
            view.write(cell, values, IOContext(threads=1))
        else:
            edits += [edit for _, edit in view.remap(view.map.crop(cell)).edits(patch)]
    if edits:
        writable(view.volume).apply(edits, IOContext(threads=1))


def _differ(held: Any, values: Any, known: Any) -> bool:
    return bool(np.any(known & (held != values) & ((held == held) | (values == values))))


def _overlapping(view: View, box: Box) -> ConfigError:
    return ConfigError(f"two blocks for {view.volume.url} overlap in {box} with other values; trim their halos")


def _checked(pair: Any, view: View) -> tuple[Box, Any]:
    url = view.volume.url
    if not isinstance(pair, tuple) or len(pair) != 2 or not isinstance(pair[0], Box):
        raise ConfigError(f"WriteBlocks takes pairs of a Box and an ndarray, not {type(pair).__name__} of others")
    given, values = pair[0], unmasked(pair[1])
    box = given.core if isinstance(given, Block) else given
    if values.shape not in (given.shape, box.shape):
        raise ConfigError(f"the values for {given} of {url} have shape {values.shape}; give a Box of their shape")
    if box.ndim != view.box.ndim or not view.box.contains(box):
        raise ConfigError(f"{box} is not inside {url}, which is {view.box}; a Box is absolute")
    return box, cast(values[box.within(given)] if values.shape == given.shape else values, view.volume.spec.dtype, url)


def _view(array: Array | Location, mode: Any, storage_options: Mapping[str, Any] | None) -> View:
    if isinstance(array, str | os.PathLike):
        array = open(array, mode, storage_options=storage_options)
    if not isinstance(array, Array):
        raise ConfigError(f"give a path, a URL or an Array, not {type(array).__name__}; of a plan, give its output")
    return view_of(array)
