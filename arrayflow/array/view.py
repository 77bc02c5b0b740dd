"""A volume seen through an index map. This is what plans work with; users hold it as an Array."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.io_context import IOContext
from arrayflow.array.meaning import Meaning
from arrayflow.array.patches import Edit, Patch
from arrayflow.array.relay import Relay
from arrayflow.array.stored import StoredVolume
from arrayflow.array.volume import HeldVolume, Sink, Volume
from arrayflow.buffers import borrow
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Frame, Grid, Index, IndexMap
from arrayflow.geometry.estimates import Costs, estimated, summed
from arrayflow.identity.encoding import digest
from arrayflow.identity.objects import Tracked


class PlannedMetadata(NamedTuple):
    """What a plan will store beside an array that it creates."""

    attributes: dict[str, Any]
    default_fill: Any  # NetCDF's, if the array holds the numbers of a file that uses it


class Producer(ABC):
    """The operation that writes a view's volume, and so has to run before anything reads the view."""

    @abstractmethod
    def planned_metadata(self, volume: Volume) -> PlannedMetadata | None:
        """None unless the operation creates that volume."""


@dataclass(frozen=True, slots=True, eq=False)
class View:
    volume: Volume
    map: IndexMap
    frame: Frame
    casts: tuple[np.dtype[Any], ...] = ()
    producer: Producer | None = None
    meaning: Meaning | None = None  # Set for an operation that combines values: see `interpreting`.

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
        grid = self.volume.read_grid
        return self.map.grid(grid.cell, grid.anchor)

    @property
    def objects(self) -> Grid:
        return self.map.grid(self.volume.spec.object_shape)

    @property
    def file_lengths(self) -> Index:
        lengths = self.volume.file_lengths
        return tuple(0 if axis is None else lengths[axis] for axis in self.map.axes)

    @property
    def spec(self) -> Spec:
        """The volume's spec, as it looks through this view."""
        return replace(
            self.volume.spec.take(self.map.axes),
            shape=self.box.shape,
            dtype=self.dtype,
            fill_value=self.fill_value,
            origin=self.box.start,
            frame=self.frame,
        )

    @property
    def placement(self) -> tuple[object, ...]:
        """Which stored element each element is, and as what type. It does not change when the array grows."""
        return self.box.start, self.map.axes, self.map.start, self.map.step, tuple(map(str, self.casts))

    @property
    def planned_metadata(self) -> PlannedMetadata | None:
        """That of its volume, if a plan creates the volume."""
        return self.producer.planned_metadata(self.volume) if self.producer else None

    @property
    def cast_bytes(self) -> int:
        """The memory that casts take for each element of a read, beside its result."""
        return self.volume.cast_bytes + sum(dtype.itemsize for dtype in (self.volume.spec.dtype, *self.casts)[:-1])

    @property
    def bases(self) -> list[View]:
        """The views of stored arrays, files and the like that this one is made from."""
        return [base for each in self.volume.inputs for base in each.bases] or [self]

    @property
    def volumes(self) -> list[Volume]:
        """Its own, and all that are under it."""
        return [self.volume, *(volume for each in self.volume.inputs for volume in each.volumes)]

    @property
    def joins(self) -> list[Volume]:
        """The volumes under it that note versions of their own."""
        return [volume for volume in self.volumes if volume.notes_versions]

    def reach(self, box: Box) -> list[Part]:
        """What reading `box` takes of the bases, at most."""
        if not self.volume.inputs:
            return [(self, box)]
        if not box.size:
            return [(base, Box(base.box.start, base.box.start)) for base in self.bases]
        return [part for view, under in self.volume.under(self.map.crop(box).ranges()) for part in view.reach(under)]

    @property
    def has_chunk_versions(self) -> bool:
        """Whether each chunk is an object of its own, so that a task's receipt grows with the chunks it reads."""
        return any(isinstance(base.volume, StoredVolume) and not base.volume.spec.shards for base in self.bases)

    def cost(self, blocks: Grid, halo: Index | None = None) -> tuple[int, int]:
        """About how many bytes, before compression, and how many requests it takes to read all of `blocks`."""
        volume = self.volume
        if not blocks.count or isinstance(volume, HeldVolume):
            return 0, 0
        if volume.is_computed and volume.notes_versions:
            margin = halo or (0,) * self.box.ndim

            def of_block(box: Box) -> Costs:
                return volume.cost(self.map.crop(box.grow(margin).intersect(self.box)).ranges())

            return summed(estimated(of_block, blocks))
        touched = self.chunks.touched_by(blocks, halo)
        if not isinstance(volume, StoredVolume):
            return touched * volume.spec.chunk_bytes, blocks.count
        return touched * volume.spec.chunk_bytes, self.objects.touched_by(blocks, halo) * (
            2 if volume.spec.shards else 1
        )

    def relay_to(self, target: View) -> Relay | None:
        """A relay for copying this view to the same coordinates of `target`, if their chunks are interchangeable."""
        ours, theirs = self.volume, target.volume
        if not isinstance(ours, StoredVolume) or not isinstance(theirs, StoredVolume) or self.casts:
            return None
        alike = ours.layout.codec == theirs.layout.codec and not (ours.layout.sharding or theirs.layout.sharding)
        if not alike or self.map.axes != target.map.axes or {*self.map.step, *target.map.step} - {1}:
            return None
        offsets = map(int.__sub__, target.map.crop(self.box).start, self.map.start)
        cells = list(map(divmod, offsets, ours.spec.chunks))
        shift = ours.layout.turned(tuple(whole for whole, _ in cells))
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

    def is_absent(self, box: Box, ctx: IOContext) -> bool:
        """Whether nothing is stored in `box`, so that all of it is fill. If so, that counts as a read."""
        return bool(box.size) and self.volume.holds_only_fill(self.map.crop(box).ranges(), ctx)

    def present(self, data: NDArray[Any]) -> NDArray[np.bool_]:
        """False where an element that was read from this view is missing. It broadcasts to the data."""
        return ~self.meaning.absent(data) if self.meaning else np.ones((), bool)

    def empty(self, box: Box) -> NDArray[Any]:
        """Room for `box`, in the order in memory that is quickest to read into."""
        axes = np.argsort([-1 if axis is None else axis for axis in self.map.axes])
        axes = axes[:: -1 if self.volume.order == "F" else 1]
        return borrow(tuple(box.shape[axis] for axis in axes), self.dtype).transpose(np.argsort(axes))

    def read(self, box: Box, ctx: IOContext, out: NDArray[Any] | None = None) -> NDArray[Any]:
        if ctx.staged and box.size and (staged := ctx.staged(self, box, out)) is not None:
            return staged
        data = np.empty(box.shape, self.volume.spec.dtype) if out is None or self.casts else out
        if box.size:
            part = self.map.crop(box)
            self.volume.read(part.ranges(), part.as_stored(data), ctx)
        for dtype in self.casts:
            data = data.astype(dtype)
        if out is None or out is data:
            return data
        out[...] = data
        return out

    def read_in_any_order(self, box: Box, ctx: IOContext) -> NDArray[Any]:
        """Quicker than `read`, for a caller that takes any order in memory and soon lets go of the values."""
        return self.read(box, ctx, None if self.casts else self.empty(box))

    def write(self, box: Box, data: NDArray[Any], ctx: IOContext) -> None:
        """Store `data`, which has the box's shape and the volume's dtype."""
        self.volume.check_writable()
        if box.size:
            part = self.map.crop(box)
            self.volume.write(part.ranges(), part.as_stored(data), ctx)

    def edits(self, patch: Patch) -> Iterator[tuple[Sink, Edit]]:
        """What writing `patch` to all of the view does to each chunk."""
        return self.volume.edits(self.map.ranges(), patch.seen(self.map.as_stored))

    def update(self, box: Box, change: Callable[[Box, NDArray[Any]], NDArray[Any]], token: str, ctx: IOContext) -> None:
        """Replace each object's part of `box` by `change` of it, once for each `token`."""
        self.volume.check_writable()
        part = self.map.crop(box)

        def change_piece(places: tuple[slice, ...], old: NDArray[Any]) -> NDArray[Any]:
            owned = box
            for axis, (stored, step) in enumerate(zip(part.axes, part.steps, strict=True)):
                if stored is not None:
                    span = range(box.start[axis], box.stop[axis])[:: 1 if step > 0 else -1][places[stored]]
                    owned = owned.with_axis(axis, min(span[0], span[-1]), max(span[0], span[-1]) + 1)
            values = np.empty(owned.shape, old.dtype)
            part.as_stored(values)[...] = old
            return part.as_stored(change(owned, values))

        if box.size:
            self.volume.update(part.ranges(), change_piece, token, ctx)

    @property
    def fill_value(self) -> Any:
        fill = self.volume.spec.filled(())
        with np.errstate(all="ignore"):
            for dtype in self.casts:
                fill = (fill.real if fill.dtype.kind == "c" and dtype.kind != "c" else fill).astype(dtype)
        return fill[()]


Part = tuple[View, Box]


class Capturable(Tracked):
    """An Array or a Lazy. A user's function may hold one, and what it reads of it is then tracked like a source."""

    __slots__ = ()

    @abstractmethod
    def read(self) -> NDArray[Any]: ...

    @abstractmethod
    def _captured(self) -> View:
        """The view that `read` reads."""

    def _hashed(self, portable: bool) -> object:
        view = self._captured()
        if portable:
            places = {base.volume.identity: str(n) for n, base in enumerate(view.bases) if base.volume.store}
            return digest(view.volume.meaning(), view.placement, aliases=places)
        known_as = view.box if view.volume.is_computed and view.volume.notes_versions else view.volume.identity
        return known_as, view.placement, *(each.meaning() for each in view.volumes if each.is_computed)
