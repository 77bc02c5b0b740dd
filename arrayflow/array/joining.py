"""`af.concatenate` and `af.stack`: views that join other views end to end."""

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
from arrayflow.array.handle import Array, view_of
from arrayflow.array.naming import lined_up
from arrayflow.array.patches import Edit, Patch, as_slices
from arrayflow.array.specs import checked_dims
from arrayflow.array.trace import Trace
from arrayflow.array.view import Part, View
from arrayflow.array.volume import Change, DerivedVolume, HeldVolume, Sink
from arrayflow.errors import ConfigError
from arrayflow.geometry import Box, Ranges
from arrayflow.geometry.axes import find_axis
from arrayflow.identity.encoding import digest
from arrayflow.stores import ABSENT, Version


def concatenate(arrays: Sequence[Array | NDArray[Any]], axis: int | str = 0) -> Array:
    """Join arrays end to end along an existing axis, without copying them.

    Args:
        arrays: A list of Arrays or NumPy arrays, whose shapes are equal on all other axes.
        axis: The axis to join along, by number or name.

    Returns:
        A lazy view, with NumPy's common dtype and the coordinates of the first array. Writes go to the arrays under it.

    Example:
        >>> a = af.create("a.zarr", 2, dtype="uint8", fill_value=1)
        >>> b = af.create("b.zarr", 3, dtype="uint8", fill_value=2)
        >>> af.concatenate([a, b]).read().tolist()
        [1, 1, 2, 2, 2]
    """
    views = _views("concatenate", arrays)
    return _joined(views, find_axis("axis", axis, views[0].frame.dims))


def stack(arrays: Sequence[Array | NDArray[Any]], axis: int = 0, *, dim: str | None = None) -> Array:
    """Join arrays of one shape along a new axis, without copying them.

    Args:
        arrays: A list of Arrays or NumPy arrays.
        axis: The position of the new axis in the result.
        dim: A name for the new axis.

    Returns:
        A lazy view, with NumPy's common dtype and the coordinates of the first array. Writes go to the arrays under it.

    Example:
        >>> days = [af.create(f"day{n}.zarr", (4, 6), dtype="uint8", dims=("y", "x")) for n in range(3)]
        >>> movie = af.stack(days, dim="time")
        >>> movie.shape, movie.dims
        ((3, 4, 6), ('time', 'y', 'x'))
    """
    views = _views("stack", arrays)
    if len({view.box.shape for view in views}) > 1:
        raise ConfigError(f"stack needs arrays of one shape, but got {_shapes(views)}; slice them to match")
    at = find_axis("axis", axis, (None,) * (views[0].box.ndim + 1))
    return _joined([view.remap(view.map.index((*[slice(None)] * at, None))) for view in views], at, dim)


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

    def load(self, ranges: Ranges, out: NDArray[Any], trace: Trace) -> None:
        for view, places in self._parts(ranges):
            view.read(view.box, trace, out[places])
        self._note([str(number) for number, *_ in self._cut(ranges)], trace)

    def reread(self, key: str, noted: str, trace: Trace) -> bool:
        return int(key) < len(self.inputs) and self._note([key], trace) == {key: noted}

    def check_writable(self) -> None:
        for view in self.inputs:
            view.volume.check_writable()

    def write(self, ranges: Ranges, data: NDArray[Any], trace: Trace) -> None:
        for view, values in [(view, _storable(view, data[places])) for view, places in self._parts(ranges)]:
            view.write(view.box, values, trace)

    def edits(self, ranges: Ranges, patch: Patch) -> Iterator[tuple[Sink, Edit]]:
        def make(view: View, part: Patch) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
            values, mask = part.make()
            return _storable(view, values), mask

        for view, places in self._parts(ranges):
            own = patch.part(places)
            if view.volume.spec.dtype != self.spec.dtype:
                make(view, own)  # A value that does not fit is refused before anything is stored.
            yield from view.edits(own._replace(make=functools.partial(make, view, own)))

    def update(self, ranges: Ranges, change: Change, token: str, trace: Trace) -> None:
        def change_part(view: View, first: int, box: Box, values: NDArray[Any]) -> NDArray[Any]:
            shift = (first * (axis == self.axis) - start for axis, start in enumerate(view.box.start))
            for dtype in view.casts:
                values = values.astype(dtype)
            return _storable(view, change(box.shift(shift).within(Box.of(box.shape))[:-1], values))

        for (view, places), (_, whole, *_) in zip(self._parts(ranges), self._cut(ranges), strict=True):
            # Two inputs may lie in one object, and each has to take effect.
            own = digest(token, whole.map.ranges())
            view.update(view.box, functools.partial(change_part, view, places[self.axis].start), own, trace)

    def _note(self, keys: list[str], trace: Trace) -> dict[str, str]:
        """Record in the trace that these inputs were read, and return their checksums.

        An input's checksum is like its version, but has its position among the plan's inputs in place of its URL.
        """
        checksums = {
            key: digest(self.inputs[int(key)].volume.meaning(), *self._place(int(key)), aliases=trace.aliases)
            for key in (keys if trace.takes_checksums else ())
        }
        trace.saw(self.identity, self.versions(keys), checksums)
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


def _views(function: str, arrays: Any) -> list[View]:
    given = list(arrays) if isinstance(arrays, list | tuple) else []
    if not given or not all(isinstance(each, Array | np.ndarray) for each in given):
        raise ConfigError(f"{function} takes a list of one or more Arrays or NumPy arrays; open paths with af.open")
    return lined_up([view_of(each) if isinstance(each, Array) else View.of(HeldVolume(each)) for each in given])


def _joined(views: list[View], axis: int, dim: str | None = None) -> Array:
    if len({(view.box.ndim, view.box.shape[:axis], view.box.shape[axis + 1 :]) for view in views}) > 1:
        raise ConfigError(f"the shapes {_shapes(views)} differ on other axes than {axis}; slice them to match")
    try:
        dtype = np.result_type(*{view.dtype for view in views})
    except TypeError as error:
        raise ConfigError(f"the arrays have no common dtype ({error}); convert them with astype()") from None
    parts = [part for view in views for part in _flattened(view, axis)]
    parts = [view if view.dtype == dtype else replace(view, casts=(*view.casts, dtype)) for view in parts]
    return Array(View.of(Joined(parts, axis, dim or views[0].frame.dims[axis])))


def _flattened(view: View, axis: int) -> Sequence[View]:
    """The inputs of a whole concatenation along `axis`, or else the view itself. So joins in a loop do not nest."""
    volume = view.volume
    is_whole = isinstance(volume, Joined) and volume.axis == axis and view.map == View.of(volume).map
    return volume.inputs if is_whole and not view.casts else [view]


def _storable(view: View, values: NDArray[Any]) -> NDArray[Any]:
    return cast(values, view.volume.spec.dtype, view.volume.url)


def _shapes(views: list[View]) -> str:
    return ", ".join(map(str, dict.fromkeys(view.box.shape for view in views)))
