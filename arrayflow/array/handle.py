"""The Array that users hold."""

from __future__ import annotations

import operator
import uuid
from collections.abc import Callable, MutableMapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from arrayflow.array.attributes import Attributes
from arrayflow.array.casting import cast
from arrayflow.array.digest import digest
from arrayflow.array.trace import Trace
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, UnwritableError
from arrayflow.geometry import Box, Dims, Index
from arrayflow.geometry.axes import find_axes, is_sequence
from arrayflow.geometry.indexmap import expand_key
from arrayflow.geometry.sizes import format_bytes


class Array:
    """A stored array, or a lazy view of one. Get one from `af.open`, `af.create` or a plan's `output`."""

    __slots__ = ("_view",)

    def __init__(self, view: View) -> None:
        self._view = view

    @property
    def url(self) -> str:
        return self._view.volume.url

    @property
    def format(self) -> str:
        return self._view.volume.spec.format

    @property
    def shape(self) -> Index:
        return self._view.box.shape

    @property
    def ndim(self) -> int:
        return self._view.box.ndim

    @property
    def size(self) -> int:
        return self._view.box.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.dtype

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def chunks(self) -> Index:
        return self._view.spec.chunks

    @property
    def shards(self) -> Index | None:
        return self._view.spec.shards

    @property
    def compression(self) -> str | None:
        compression = self._view.volume.spec.compression
        return None if compression is None else str(compression)

    @property
    def fill_value(self) -> Any:
        return self._view.spec.fill_value

    @property
    def kind(self) -> str:
        """Either "image" or "labels"."""
        return self._view.volume.spec.kind

    @property
    def dims(self) -> Dims | None:
        """The names of the axes, or None if none has a name."""
        return self._view.frame.dims if any(self._view.frame.dims) else None

    @property
    def origin(self) -> Index:
        """The absolute index of the first element."""
        return self._view.box.start

    @property
    def box(self) -> Box:
        """The absolute indices of all elements."""
        return self._view.box

    @property
    def voxel_size(self) -> tuple[float, ...]:
        return self._view.frame.voxel_size

    @property
    def units(self) -> tuple[str | None, ...]:
        return self._view.frame.units

    @property
    def translation(self) -> tuple[float, ...]:
        """The physical position of absolute index 0."""
        return self._view.frame.translation

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The stored attributes. Changing one commits it."""
        return Attributes(self._view.volume)

    @property
    def at(self) -> _Absolute:
        """Indexing by absolute coordinates, in which a negative number does not count from the end."""
        return _Absolute(self)

    def __getitem__(self, key: Any) -> Array:
        """A lazy view, by NumPy's rules. A Box is absolute."""
        return self.at[key] if isinstance(key, Box) else Array(self._view.remap(self._view.map.index(key)))

    def __setitem__(self, key: Any, data: ArrayLike) -> None:
        self[key].write(data)

    def isel(self, indexers: dict[str, Any] | None = None, /, **named: Any) -> Array:
        """A view by axis name, as in `a.isel(channel=0, z=slice(10, 20))`."""
        named = {**(indexers or {}), **named}
        chosen = dict(zip(find_axes("isel", list(named), self._view.frame.dims), named.values(), strict=True))
        return self[tuple(chosen.get(axis, slice(None)) for axis in range(self.ndim))]

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes, given by name or number, in that order. With none given, they are reversed."""
        given = axes[0] if len(axes) == 1 and is_sequence(axes[0]) else axes or range(self.ndim)[::-1]
        order = find_axes("transpose", given, self._view.frame.dims)
        if len(order) != self.ndim:
            raise ConfigError(f"transpose got {len(order)} axes, but the array has {self.ndim}; name them all")
        return Array(self._view.remap(self._view.map.transpose(order)))

    def astype(self, dtype: DTypeLike) -> Array:
        """A view that casts by NumPy's rules, lossy or not."""
        wanted = np.dtype(dtype)
        return self if wanted == self.dtype else Array(replace(self._view, casts=(*self._view.casts, wanted)))

    def read(self) -> NDArray[Any]:
        return self._view.read(self.box, Trace())

    def write(self, data: ArrayLike) -> None:
        """Store `data`, broadcast to this view. A value that the dtype cannot hold is an error."""
        self._view.write(self.box, self._storable(data, self.shape), Trace())

    def update(self, fn: Callable[[NDArray[Any]], ArrayLike], token: str | None = None) -> None:
        """Replace the values by `fn(values)`, exactly once for each stored object and `token`.

        `fn` sees one stored object's part at a time, and is called again if another writer gets in between.
        Give each update its own token: a second part of one chunk under the same token would be skipped.
        """

        def change(box: Box, values: NDArray[Any]) -> NDArray[Any]:
            for dtype in self._view.casts:
                values = values.astype(dtype)
            result = fn(values)
            if result is None:
                raise ConfigError("the function given to update returned None; return the new values")
            return self._storable(result, box.shape)

        own = uuid.uuid4().hex
        try:
            self._view.update(self.box, change, digest(own if token is None else str(token)), Trace())
        except BaseException as error:
            if token is None and not isinstance(error, UnwritableError):
                error.add_note(f"Some chunks may be updated. To update just the others, repeat it with token={own!r}.")
            raise

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an Array is not in memory, so it cannot be had without a copy")
        return np.asarray(self.read(), dtype)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of an array with no axes")
        return self.shape[0]

    def __bool__(self) -> bool:
        raise TypeError("an Array is lazy and has no truth value; read() it first")

    def __repr__(self) -> str:
        dims = f" dims={self.dims}" if self.dims else ""
        return f"<Array {self.url!r} shape={self.shape}{dims} {self.dtype} ({format_bytes(self.nbytes)})>"

    def _storable(self, data: ArrayLike, shape: Index) -> NDArray[Any]:
        values = cast(np.asarray(data), self._view.volume.spec.dtype, self.url)
        try:
            extra = max(values.ndim - len(shape), 0)
            return np.broadcast_to(values.squeeze(tuple(range(extra))), shape)
        except ValueError:
            raise ConfigError(
                f"cannot write data of shape {values.shape} to a view of shape {shape} of {self.url}; "
                "the shapes must be equal or broadcast"
            ) from None


class _Absolute:
    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> Array:
        box = self._array.box
        if isinstance(key, Box):
            key = tuple(map(slice, key.start, key.stop))
        bounds = iter(zip(box.start, box.stop, strict=True))
        items = expand_key(key, box.ndim)
        return self._array[tuple(None if item is None else _relative(item, *next(bounds)) for item in items)]

    def __setitem__(self, key: Any, data: ArrayLike) -> None:
        self[key].write(data)


def _relative(item: int | slice, start: int, stop: int) -> int | slice:
    def shifted(index: Any, lowest: int, highest: int) -> int:
        if not lowest <= operator.index(index) <= highest:
            raise IndexError(f"the absolute index {index} is outside {start}:{stop}")
        return operator.index(index) - start

    if not isinstance(item, slice):
        return shifted(item, start, stop - 1)
    back = item.step is not None and item.step < 0
    ends = [None if end is None else shifted(end, start - back, stop - back) for end in (item.start, item.stop)]
    # Just before the first element is -1, which a relative slice would read as the last.
    return slice(0, 0) if ends[0] == -1 else slice(ends[0], None if ends[1] == -1 else ends[1], item.step)


def view_of(array: Array) -> View:
    return array._view
