"""A volume that joins views end to end."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.casting import cast
from arrayflow.array.io_context import IOContext
from arrayflow.array.patches import Edit, Patch, as_slices
from arrayflow.array.specs import checked_dims
from arrayflow.array.view import Part, View
from arrayflow.array.volume import Change, DerivedVolume, Sink
from arrayflow.geometry import Box, Ranges
from arrayflow.identity.encoding import digest
from arrayflow.stores import ABSENT, Version


class Joined(DerivedVolume):
    """A concatenation of views.

    Receipts track each input as if it were a stored object with a version. So after one input is added or replaced, the
    tasks that read only the others stay done.
    """

    is_join = notes_versions = True

    def __init__(self, views: Sequence[View], axis: int, dim: str | None) -> None:
        self.axis, self._ends = axis, list(itertools.accumulate(view.box.shape[axis] for view in views))
        spec = views[0].spec
        dims = (*spec.frame.dims[:axis], dim or spec.frame.dims[axis], *spec.frame.dims[axis + 1 :])
        shape = (*spec.shape[:axis], self._ends[-1], *spec.shape[axis + 1 :])
        frame = replace(spec.frame, dims=checked_dims(dims, len(dims)))
        super().__init__("concatenation", replace(spec, shape=shape, frame=frame), views, axis)

    @property
    def cast_bytes(self) -> int:
        return max(view.cast_bytes + view.dtype.itemsize * bool(view.casts) for view in self.inputs)

    def meaning(self, own: Container[str] = ()) -> tuple[object, ...]:
        computed = [volume.meaning() for view in self.inputs for volume in view.volumes if volume.is_computed]
        return self._detail, computed

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return {key: self._version(int(key)) if int(key) < len(self.inputs) else ABSENT for key in keys}

    def under(self, ranges: Ranges) -> list[Part]:
        return [
            (view, Box((r[0] for r in own), (r[-1] + 1 for r in own)).shift(view.box.start))
            for _, view, own, _ in self._cut(ranges)
        ]

    def load(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        for view, places in self._parts(ranges):
            view.read(view.box, ctx, out[places])
        self._note([str(number) for number, *_ in self._cut(ranges)], ctx)

    def reread(self, key: str, noted: str, ctx: IOContext) -> bool:
        return int(key) < len(self.inputs) and self._note([key], ctx) == {key: noted}

    def check_writable(self) -> None:
        for view in self.inputs:
            view.volume.check_writable()

    def write(self, ranges: Ranges, data: NDArray[Any], ctx: IOContext) -> None:
        for view, values in [(view, _storable(view, data[places])) for view, places in self._parts(ranges)]:
            view.write(view.box, values, ctx)

    def edits(self, ranges: Ranges, patch: Patch) -> Iterator[tuple[Sink, Edit]]:
        def make(view: View, part: Patch) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
            values, mask = part.make()
            return _storable(view, values), mask

        for view, places in self._parts(ranges):
            own = patch.part(places)
            if view.volume.spec.dtype != self.spec.dtype:
                make(view, own)  # A value that does not fit is refused before anything is stored.
            yield from view.edits(own._replace(make=functools.partial(make, view, own)))

    def update(self, ranges: Ranges, change: Change, token: str, ctx: IOContext) -> None:
        def change_part(view: View, first: int, box: Box, values: NDArray[Any]) -> NDArray[Any]:
            shift = (first * (axis == self.axis) - start for axis, start in enumerate(view.box.start))
            for dtype in view.casts:
                values = values.astype(dtype)
            return _storable(view, change(box.shift(shift).within(Box.of(box.shape))[:-1], values))

        for (view, places), (_, whole, *_) in zip(self._parts(ranges), self._cut(ranges), strict=True):
            # Two inputs may lie in one object, and each has to take effect.
            own = digest(token, whole.map.ranges())
            view.update(view.box, functools.partial(change_part, view, places[self.axis].start), own, ctx)

    def _note(self, keys: list[str], ctx: IOContext) -> dict[str, str]:
        """Note in `ctx` that these inputs were read, and return their checksums.

        An input's checksum is like its version, but has its position among the plan's inputs in place of its URL.
        """
        checksums = {
            key: digest(self.inputs[int(key)].volume.meaning(), *self._place(int(key)), aliases=ctx.aliases)
            for key in (keys if ctx.takes_checksums else ())
        }
        ctx.saw(self.identity, self.versions(keys), checksums)
        return checksums

    def _version(self, number: int) -> Version:
        volume = self.inputs[number].volume
        return digest(volume.identity, volume.encoding, *self._place(number))

    def _place(self, number: int) -> tuple[object, ...]:
        view = self.inputs[number]
        return view.placement, view.box, self._ends[number] - view.box.shape[self.axis]

    def _parts(self, ranges: Ranges) -> Iterator[tuple[View, tuple[Any, ...]]]:
        for _, view, own, places in self._cut(ranges):
            yield view.remap(view.map.index(as_slices(own))), places

    def _cut(self, ranges: Ranges) -> Iterator[tuple[int, View, Ranges, tuple[Any, ...]]]:
        """For each input that `ranges` touch: its number, its view, its indices, and their place in the output."""
        axis, indices, done = self.axis, ranges[self.axis], 0
        while done < len(indices):
            number = bisect.bisect_right(self._ends, indices[done])
            view, end = self.inputs[number], self._ends[number]
            first, count = end - view.box.shape[axis], len(range(indices[done], min(end, indices.stop), indices.step))
            own = range(indices[done] - first, indices[done + count - 1] - first + 1, indices.step)
            places = (*[slice(None)] * axis, slice(done, done + count))
            yield number, view, (*ranges[:axis], own, *ranges[axis + 1 :]), places
            done += count


def _storable(view: View, values: NDArray[Any]) -> NDArray[Any]:
    return cast(values, view.volume.spec.dtype, view.volume.url)
