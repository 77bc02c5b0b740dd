"""Changes an array's shape while others may write to it, or resize it too.

A shrink publishes the new shape and then clears what lies outside it. A write that was under way, or a kill, can still
leave values out there. So the largest shape before any shrink is recorded, and a growth first clears the part of that
shape which it is about to uncover.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from arrayflow.array.access_log import Stamp
from arrayflow.array.commit import Content, OvertakenError, commit, edit_document, require_conditions
from arrayflow.array.consolidation import refresh
from arrayflow.array.io_context import IOContext
from arrayflow.array.objects import Chunks, StoredObject
from arrayflow.array.patches import Edit
from arrayflow.array.stored import StoredVolume
from arrayflow.array.strips import Piece
from arrayflow.errors import ConfigError, ConflictError, CorruptDataError
from arrayflow.formats.documents import Document, dump_document, parse_document, read_document
from arrayflow.formats.layout import PRIVATE, parsing
from arrayflow.formats.nodes import read_node
from arrayflow.geometry import Box, Grid, Index
from arrayflow.geometry.axes import whole_numbers
from arrayflow.stores import retry
from arrayflow.stores.concurrency import for_each

VERSION = 1
KEY = f"{PRIVATE}/extent.json"
_WORTH_LISTING = 10_000


def resize(volume: StoredVolume, shape: Index) -> StoredVolume:
    """Resize the array, and return a volume with the new shape.

    An axis shrinks only if `shape` is below the size that `volume` knows, so that nobody undoes another writer's growth
    by accident.
    """
    store, layout, known = volume.store, volume.layout, volume.spec.shape
    if not layout.resizable:
        raise ConfigError(f"the chunk names of {volume.url} depend on its size; copy it into a new volume instead")
    require_conditions(store, "a resize", "copy it into a new array")

    def note(record: Document) -> None:
        record.update(version=VERSION, shape=list(map(max, _extent(record, volume), now)))

    for _ in retry.attempts():
        entry, now = store.get(layout.metadata_key), volume.stored_shape()
        sizes = zip(known, now, shape, strict=True)
        wanted = tuple(new if new < old else n if new == old else max(n, new) for old, n, new in sizes)
        if shrinks := any(map(int.__lt__, wanted, now)):
            edit_document(store, KEY, note)
        _clear(volume, now, tuple(map(min, wanted, _extent(read_document(store, KEY) or {}, volume))))
        layout.reshape(document := parse_document(entry.data, volume.url), wanted)
        try:
            commit(store, layout.metadata_key, dump_document(document), IOContext(), pinned=Stamp(entry.version))
        except OvertakenError:
            continue
        refresh(store, volume.spec.format)
        if shrinks:
            _clear(volume, wanted, now)
        if volume.cache:
            volume.cache._doubt(volume)
        node = read_node(store, volume.spec.format)
        assert node is not None
        layout.reshape(node.document, wanted)
        spec = replace(volume.spec, shape=wanted)
        resized = StoredVolume(store, node.layout(store.url), writable=True, strict=volume.strict, spec=spec)
        resized.cache = volume.cache
        return resized
    raise ConflictError(f"other writers kept changing the metadata of {volume.url}; resize it when they pause")


def _extent(record: Document, volume: StoredVolume) -> Index:
    if record.get("version", VERSION) != VERSION:
        raise CorruptDataError(f"a newer arrayflow has resized {volume.url}; upgrade arrayflow")
    with parsing(volume.store.locate(KEY)):
        return whole_numbers("shape", record.get("shape", [0] * len(volume.spec.shape)), 0)


def _clear(volume: StoredVolume, inner: Index, outer: Index) -> None:
    """In the objects that lie between the shapes `inner` and `outer`, reset all elements outside the array to fill."""
    layout, chunks = volume.layout, Chunks(volume.layout, strict=False)
    spec, turned = layout.inner, layout.turned

    def outside(kept: Index, values: NDArray[Any]) -> None:
        for axis, size in enumerate(kept):
            values[(*[slice(None)] * axis, slice(size, None))] = spec.fill_value

    def clear(cell: Index) -> None:
        stored = StoredObject(chunks, [Piece(cell, (), ())], volume.store.locate(layout.key(cell)))

        def merge(old: bytes | None) -> Content:
            # Look up the shape after reading the object. If another writer grew the array and then wrote here, its
            # values are then inside the array, and are kept.
            array, edits = Box.of(turned(volume.stored_shape())), []
            own = Grid(Box.of((1,) * len(cell), cell).scale(spec.object_shape), spec.chunks, (0,) * len(cell))
            for position in own.positions():
                if (kept := own.box(position).intersect(array).shape) != spec.chunks:
                    apply = functools.partial(outside, kept)
                    edits.append([Edit(position, tuple(map(range, spec.chunks)), apply, replaces=not all(kept))])
            return stored.edit(edits, old) if edits and old is not None else old

        commit(volume.objects, layout.key(cell), merge, IOContext(threads=1), blank=stored.blank)

    slabs = list(_between(turned(inner), turned(outer), spec.object_shape))
    cells = _stored_among(volume, slabs)
    while batch := {layout.key(cell): cell for cell in itertools.islice(cells, 4096)}:
        present = [batch[key] for key, version in volume.versions(batch).items() if version]
        for_each(clear, present, min(volume.store.write_concurrency, len(present)))


def _stored_among(volume: StoredVolume, slabs: list[Grid]) -> Iterator[Index]:
    """The cells of the slabs. If a listing of the array is much shorter, only the cells that are stored."""
    layout, count, found = volume.layout, sum(slab.count for slab in slabs), []
    if count > _WORTH_LISTING:
        for number, (key, _) in enumerate(volume.store.walk()):
            if number > count // 8:
                break
            cell = layout.turned(tuple(map(int, re.findall(r"[0-9]+", key))))
            if len(cell) == len(volume.spec.shape) and layout.key(cell) == key:
                found += [cell] * any(slab.box(cell).size for slab in slabs)
        else:
            return iter(found)
    return (cell for slab in slabs for cell in slab.positions())


def _between(inner: Index, outer: Index, cell: Index) -> Iterator[Grid]:
    rest = Box.of(outer)
    for axis, size in enumerate(inner):
        if size < outer[axis]:
            yield Grid(rest.with_axis(axis, size, outer[axis]), cell, (0,) * len(cell))
            rest = rest.with_axis(axis, 0, size - size % cell[axis])
