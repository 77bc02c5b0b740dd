"""Views that are indexed by integer or boolean arrays. They read and write only the chunks that hold their elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.io_context import IOContext
from arrayflow.array.patches import Edit, Patch
from arrayflow.array.view import Part, View
from arrayflow.array.volume import DerivedVolume, Sink
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Index, Ranges
from arrayflow.geometry.keys import split_key
from arrayflow.geometry.selection import Line, Selection, Share
from arrayflow.identity.encoding import checksum
from arrayflow.stores.concurrency import for_each

_TILE_BYTES = 2**22
_POINT_BYTES = 64  # for sorting a point by its chunk


def indexed(view: View, key: Any, outer: bool = False) -> View:
    basic, selection = split_key(key, view.box.shape, outer)
    view = view.remap(view.map.index(basic))
    if selection is None:
        return view
    spec, stored = selected_spec(view.spec, view.chunks.cell, selection), view.volume.spec
    spec = replace(spec, dtype=stored.dtype, fill_value=stored.fill_value)
    selection = selection.through(Selection.of(view.map))
    source = replace(View.of(view.volume), producer=view.producer)
    if isinstance(view.volume, Gathered):
        source, selection = view.volume.inputs[0], selection.through(view.volume.selection)
    return replace(View.of(Gathered(spec, source, selection)), casts=view.casts)


class Gathered(DerivedVolume):
    def __init__(self, spec: Spec, source: View, selection: Selection) -> None:
        """`source` must be a view of a whole volume."""
        super().__init__("selection", spec, [source], selection_digest(selection))
        self.selection = selection

    @property
    def read_overhead(self) -> int:
        source = self.inputs[0].volume
        return source.read_overhead + math.prod(self._tile()) * (2 * source.spec.dtype.itemsize + source.cast_bytes)

    @property
    def cast_bytes(self) -> int:
        across = math.prod(self.spec.chunks[item.axis] for item in self.selection.items if isinstance(item, Line))
        return _POINT_BYTES * len(self.selection.items) // across

    def under(self, ranges: Ranges) -> list[Part]:
        return [(self.inputs[0], self.selection.crop(ranges).bounds().shift(self.inputs[0].box.start))]

    def load(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        source, selection = self.inputs[0].volume, self.selection.crop(ranges)
        result = selection.as_result(out)

        def gather(share: Share) -> None:
            source.read(share.ranges, block := np.empty(tuple(map(len, share.ranges)), out.dtype), ctx)
            result[share.places] = selection.as_source(block)[share.within]

        waiting = max(
            (base.volume.store.read_concurrency for base in self.inputs[0].bases if base.volume.store), default=1
        )
        concurrency = ctx.concurrency(waiting, out.size, self.read_overhead) if waiting > 1 else 1
        for_each(gather, selection.shares(self._tile()), concurrency)

    def check_writable(self) -> None:
        self.inputs[0].volume.check_writable()

    def edits(self, ranges: Ranges, patch: Patch) -> Iterator[tuple[Sink, Edit]]:
        source, selection = self.inputs[0].volume, self.selection.crop(ranges)
        patch = patch.seen(selection.as_result)

        def scatter(share: Share) -> tuple[NDArray[Any], NDArray[np.bool_]]:
            shape = tuple(map(len, share.ranges))
            block, mask = np.zeros(shape, self.spec.dtype), np.zeros(shape, bool)
            values, kept = patch.part(share.places).make()
            if kept is None:
                selection.as_source(block)[share.within] = values
                selection.as_source(mask)[share.within] = True
            else:
                flat = selection.as_source(np.arange(block.size).reshape(shape))[share.within][kept]
                block.flat[flat], mask.flat[flat] = values[kept], True
            return block, mask

        for share in selection.shares(source.spec.chunks):
            yield from source.edits(share.ranges, Patch(functools.partial(scatter, share), is_dense=False))

    def _tile(self) -> Index:
        """The shape that is read at a time: one chunk along axes that arrays index, and several along sliced axes."""
        spec = self.inputs[0].volume.spec
        tile = list(spec.chunks)
        for axis, item in reversed(list(enumerate(self.selection.items))):
            if isinstance(item, Line):
                fitting = max(_TILE_BYTES // (math.prod(tile) * spec.dtype.itemsize), 1)
                tile[axis] *= min(fitting, max(-(-spec.shape[axis] // tile[axis]), 1))
        return tuple(tile)


def selection_digest(selection: Selection) -> object:
    """What stands for a selection in a fingerprint."""
    items = [
        item if isinstance(item, Line) else (item.shape, checksum(np.ascontiguousarray(item).reshape(-1).data))
        for item in selection.items
    ]
    return selection.shape, items


def selected_spec(source: Spec, cell: Index, selection: Selection) -> Spec:
    """The spec of a selection from `source`, whose chunks are `cell`.

    Sliced axes keep their coordinates. An axis that a single array indexes keeps its name, and the other axes have no
    name.
    """
    lines = {item.axis: axis for axis, item in enumerate(selection.items) if isinstance(item, Line)}
    spec = source.take(tuple(map(lines.get, range(len(selection.shape)))))
    dims, chunks = list(spec.frame.dims), list(spec.chunks)
    free = [axis for axis in range(len(dims)) if axis not in lines]
    for axis in free:
        size, users = selection.shape[axis], list[int]()
        for n, item in enumerate(selection.items):
            if not isinstance(item, Line) and item.shape[axis] == size and (size != 1 or len(free) == 1):
                users += [n] * (1 if item.size == size else 2)
        dims[axis] = source.frame.dims[users[0]] if len(users) == 1 else None
        usual = cell[users[0]] if len(users) == 1 else 64 if len(dims) > 1 else 2**16
        chunks[axis] = max(min(size, usual), 1)
    return replace(spec, shape=selection.shape, chunks=tuple(chunks), frame=replace(spec.frame, dims=tuple(dims)))
