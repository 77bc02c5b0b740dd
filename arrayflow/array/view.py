"""A volume seen through an index map. This is what plans work with; users hold it as an Array."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.attributes import writable
from arrayflow.array.relay import Relay
from arrayflow.array.stored import StoredVolume
from arrayflow.array.strips import Piece
from arrayflow.array.trace import Trace
from arrayflow.array.volume import Volume
from arrayflow.formats.spec import WRITABLE_FORMATS, Spec
from arrayflow.geometry import Box, Frame, Grid, Index, IndexMap


@dataclass(frozen=True, slots=True, eq=False)
class View:
    volume: Volume
    map: IndexMap
    frame: Frame
    casts: tuple[np.dtype[Any], ...] = ()
    producer: Any = None  # The operation that writes the volume, which has to run first.

    @classmethod
    def of(cls, volume: Volume) -> View:
        return cls(volume, IndexMap.identity(volume.spec.box), volume.spec.frame)

    @property
    def box(self) -> Box:
        return self.map.box

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.casts[-1] if self.casts else self.volume.spec.dtype

    @property
    def chunks(self) -> Grid:
        return self.map.grid(self.volume.spec.chunks)

    @property
    def objects(self) -> Grid:
        return self.map.grid(self.volume.spec.object_shape)

    @property
    def spec(self) -> Spec:
        """The volume's spec, as it looks through this view."""
        stored = self.volume.spec

        def seen(cell: Index) -> Index:
            return tuple(1 if axis is None else cell[axis] for axis in self.map.axes)

        return replace(
            stored,
            shape=self.box.shape,
            dtype=self.dtype,
            chunks=seen(stored.chunks),
            shards=stored.shards and seen(stored.shards),
            fill_value=self.fill_value,
            origin=self.box.start,
            frame=self.frame,
        )

    @property
    def placement(self) -> tuple[object, ...]:
        """Which stored element each element is, and as what type. It does not change when the array grows."""
        return self.box.start, self.map.axes, self.map.start, self.map.step, tuple(map(str, self.casts))

    @property
    def cast_bytes(self) -> int:
        """The memory that casts take for each element of a read, beside its result."""
        return sum(dtype.itemsize for dtype in (self.volume.spec.dtype, *self.casts)[:-1])

    @property
    def has_chunk_versions(self) -> bool:
        """Whether each chunk is an object of its own, so that a task's receipt grows with the chunks it reads."""
        return isinstance(self.volume, StoredVolume) and self.volume.spec.shards is None

    def requests(self, blocks: Grid, halo: Index | None = None) -> int:
        """About how many requests it takes to read each of `blocks`."""
        if self.volume.spec.format not in WRITABLE_FORMATS:
            return blocks.count
        return self.objects.touched_by(blocks, halo) * (2 if self.volume.spec.shards else 1)

    def relay_to(self, target: View) -> Relay | None:
        """A relay for copying this view to the same coordinates of `target`, if their chunks are interchangeable."""
        ours, theirs = self.volume, target.volume
        if not isinstance(ours, StoredVolume) or not isinstance(theirs, StoredVolume) or self.casts:
            return None
        alike = ours.layout.codec == theirs.layout.codec and not (ours.layout.sharding or theirs.layout.sharding)
        plain = tuple(range(len(ours.spec.shape)))
        if not alike or any(view.map.axes != plain or set(view.map.step) - {1} for view in (self, target)):
            return None
        offsets = map(int.__sub__, target.map.crop(self.box).start, self.map.start)
        cells = list(map(divmod, offsets, ours.spec.chunks))
        shift = tuple(whole for whole, _ in cells)
        return None if any(rest for _, rest in cells) else Relay(ours.identity, theirs.identity, shift)

    def remap(self, map: IndexMap) -> View:
        spec = self.volume.spec
        return replace(self, map=map, frame=map.frame(spec.frame, spec.origin))

    def move_to(self, origin: Index) -> View:
        return self if origin == self.box.start else self.remap(self.map.move_to(origin))

    def keys(self, box: Box) -> Iterable[str]:
        """The objects that hold `box`."""
        return self.volume.keys(self.map.crop(box).ranges()) if box.size else ()

    def stored_box(self, box: Box) -> Box:
        return self.map.crop(box).stored_box()

    def is_absent(self, box: Box, trace: Trace) -> bool:
        """Whether nothing is stored in `box`, so that all of it is fill. If so, that counts as a read."""
        volume = self.volume
        return bool(box.size) and isinstance(volume, StoredVolume) and volume.is_absent(self.keys(box), trace)

    def read(self, box: Box, trace: Trace, out: NDArray[Any] | None = None) -> NDArray[Any]:
        data = np.empty(box.shape, self.volume.spec.dtype) if out is None or self.casts else out
        if box.size:
            part = self.map.crop(box)
            self.volume.read(part.ranges(), part.as_stored(data), trace)
        for dtype in self.casts:
            data = data.astype(dtype)
        if out is None or out is data:
            return data
        out[...] = data
        return out

    def write(self, box: Box, data: NDArray[Any], trace: Trace) -> None:
        """Store `data`, which has the box's shape and the volume's dtype."""
        volume = writable(self.volume)
        if box.size:
            part = self.map.crop(box)
            volume.write(part.ranges(), part.as_stored(data), trace)

    def update(self, box: Box, change: Callable[[Box, NDArray[Any]], NDArray[Any]], token: str, trace: Trace) -> None:
        """Replace each object's part of `box` by `change` of it, once for each `token`."""
        volume = writable(self.volume)
        part = self.map.crop(box)

        def change_piece(piece: Piece, old: NDArray[Any]) -> NDArray[Any]:
            owned = box
            for axis, (stored, step) in enumerate(zip(part.axes, part.steps, strict=True)):
                if stored is not None:
                    span = range(box.start[axis], box.stop[axis])[:: 1 if step > 0 else -1][piece.places[stored]]
                    owned = owned.with_axis(axis, min(span[0], span[-1]), max(span[0], span[-1]) + 1)
            values = np.empty(owned.shape, old.dtype)
            part.as_stored(values)[...] = old
            return part.as_stored(change(owned, values))

        if box.size:
            volume.update(part.ranges(), change_piece, token, trace)

    @property
    def fill_value(self) -> Any:
        fill = self.volume.spec.filled(())
        with np.errstate(all="ignore"):
            for dtype in self.casts:
                fill = (fill.real if fill.dtype.kind == "c" and dtype.kind != "c" else fill).astype(dtype)
        return fill[()]
