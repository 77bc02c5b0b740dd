"""The Array that users hold."""

from __future__ import annotations

import importlib
import numbers
import uuid
from collections.abc import Callable, MutableMapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from arrayflow.array import background
from arrayflow.array.attributes import Attributes, writable
from arrayflow.array.background import Future
from arrayflow.array.casting import cast
from arrayflow.array.coarsening import downsampled
from arrayflow.array.gathering import indexed
from arrayflow.array.masked import unmasked
from arrayflow.array.naming import named_like
from arrayflow.array.picturing import array_html
from arrayflow.array.reduction import Method
from arrayflow.array.resizing import resize
from arrayflow.array.trace import Trace, users_read
from arrayflow.array.transactions import Transaction, bound, is_bound
from arrayflow.array.view import Capturable, View
from arrayflow.array.volume import Order
from arrayflow.errors import ConfigError, UnwritableError, require
from arrayflow.geometry import Box, Dims, Index
from arrayflow.geometry.axes import PerAxis, find_axes, is_sequence, per_axis, whole_numbers
from arrayflow.geometry.keys import relative_key
from arrayflow.geometry.sizes import format_bytes
from arrayflow.identity.encoding import digest


class Array(Capturable):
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
    def at(self) -> _Indexer:
        """Indexing by absolute coordinates, in which a negative number does not count from the end."""
        return _Indexer(lambda key: self[relative_key(_as_key(key), self.box)])

    @property
    def oindex(self) -> _Indexer:
        """Indexing in which each array picks along its own axis, as with `np.ix_`."""
        return _Indexer(lambda key: Array(indexed(self._view, key, outer=True)))

    def __getitem__(self, key: Any) -> Array:
        """A lazy view, by NumPy's rules. A Box is absolute."""
        return self.at[key] if isinstance(key, Box) else Array(indexed(self._view, key))

    def __setitem__(self, key: Any, data: ArrayLike) -> None:
        self[key].write(data)

    def isel(self, indexers: dict[str, Any] | None = None, /, **named: Any) -> Array:
        """A view by axis name, as in `a.isel(channel=0, z=slice(10, 20), y=[3, 5])`."""
        named = {**(indexers or {}), **named}
        along = [dim for value in named.values() if hasattr(value, "coords") for dim in value.dims]
        if len(set(along)) < len(along):
            raise ConfigError(
                "isel picks along each axis apart, but DataArrays that share a dimension stand for points; "
                "index as in a[z, y, x] with their values, or use to_xarray()"
            )
        chosen = dict(zip(find_axes("isel", list(named), self._view.frame.dims), named.values(), strict=True))
        return self.oindex[tuple(chosen.get(axis, slice(None)) for axis in range(self.ndim))]

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes, given by name or number, in that order. With none given, they are reversed."""
        given = axes[0] if len(axes) == 1 and is_sequence(axes[0]) else axes or range(self.ndim)[::-1]
        order = find_axes("transpose", given, self._view.frame.dims)
        if len(order) != self.ndim:
            raise ConfigError(f"transpose got {len(order)} axes, but the array has {self.ndim}; name them all")
        return Array(self._view.remap(self._view.map.transpose(order)))

    @property
    def T(self) -> Array:
        return self.transpose()

    def astype(self, dtype: DTypeLike) -> Array:
        """A view that casts by NumPy's rules, lossy or not."""
        wanted = np.dtype(dtype)
        return self if wanted == self.dtype else Array(replace(self._view, casts=(*self._view.casts, wanted)))

    def downsampled(
        self, factors: PerAxis[int] | None = None, method: Method | None = None, *, nodata: Any = None
    ) -> Array:
        """A view with the values and coordinates that `af.plan.downsample` would store."""
        return Array(downsampled(self._view, factors, method, nodata))

    def with_transaction(self, transaction: Transaction | None) -> Array:
        """A view whose reads and writes belong to a transaction from `af.transaction`, or with None to none."""
        if not isinstance(transaction, Transaction | None):
            raise ConfigError(f"with_transaction takes what af.transaction() gives, not {type(transaction).__name__}")
        return Array(bound(self._view, transaction))

    def read(self, order: Order = "C") -> NDArray[Any]:
        """The values, in that order in memory. "F" is the quicker for N5, precomputed and NIfTI."""
        if order not in ("C", "F"):
            raise ConfigError(f"order={order!r} is not known; choose 'C' or 'F'")
        with users_read() as trace:
            if self._view.casts:
                return np.asarray(self._view.read(self.box, trace), order=order)
            return self._view.read(self.box, trace, np.empty(self.shape, self.dtype, order))

    def write(self, data: ArrayLike) -> None:
        """Store `data`, broadcast to this view. A value that the dtype cannot hold is an error.

        If `data` names its axes, as an Array or an xarray can, and this view does too, they line up by name.
        """
        self._view.volume.check_writable()
        self._writing(self._values(data), copy=is_bound(self._view))()

    def read_async(self, order: Order = "C") -> Future[NDArray[Any]]:
        """`read` in the background, after the earlier `write_async` calls that overlap it."""
        if is_bound(self._view):
            return Future[NDArray[Any]]().settle(lambda: self.read(order))  # The transaction may end at any moment.
        return background.queue.read(self._view, lambda: self.read(order))

    def write_async(self, data: ArrayLike) -> Future[None]:
        """`write` in the background, of a copy of `data`. While 256 MiB or 256 writes are in flight, it waits."""
        self._view.volume.check_writable()
        if isinstance(data, Array):
            background.queue.wait_for(data._view)
        values = self._values(data)
        if is_bound(self._view):
            return Future[None]().settle(self._writing(values, copy=True))
        return background.queue.write(self._view, _compact(values).nbytes, lambda: self._writing(values, copy=True))

    def resize(self, shape: PerAxis[int]) -> Array:
        """Grow or shrink the stored array at its far ends, and return this handle, which then has the new shape.

        What is cut off is deleted. An axis shrinks only if it is given a size below this handle's, so it keeps what
        another writer has added meanwhile.
        """
        view, volume = self._view, writable(self._view.volume)
        if view.map != View.of(volume).map or view.casts:
            raise ConfigError(f"this is a view of {self.url}; resize the array as af.open(url, 'r+') gives it")
        wanted = whole_numbers("shape", per_axis("shape", shape, view.frame.dims, self.shape), 0)
        self._view = View.of(resize(volume, wanted))
        return self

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
            return self._broadcast(cast(unmasked(result), self._view.volume.spec.dtype, self.url), box.shape)

        if token is not None and is_bound(self._view):
            raise ConfigError("a transaction keeps no token; update without one, or outside the transaction")

        if is_bound(self._view) and self._view.volume.inputs:
            self._view.volume.check_writable()
            return self.write(change(self.box, replace(self._view, casts=()).read(self.box, Trace())))
        own = uuid.uuid4().hex
        try:
            return self._view.update(self.box, change, digest(own if token is None else str(token)), Trace())
        except BaseException as error:
            if token is None and not isinstance(error, UnwritableError) and not is_bound(self._view):
                error.add_note(f"Some chunks may be updated. To update just the others, repeat it with token={own!r}.")
            raise

    def to_dask(self, chunks: Any = None) -> Any:
        """A dask array of the values, with this array's chunks or with `chunks`, as Dask spells them."""
        require("dask.array", "dask", "Making a dask array")
        return importlib.import_module("arrayflow.dask").as_dask_array(self, chunks)

    def to_xarray(self, name: str | None = None) -> Any:
        """A lazy DataArray of the values as they are stored, with physical coordinates from the voxel sizes."""
        return xarray_support().lazy_array(self, name)

    def _repr_html_(self) -> str:
        return array_html(self)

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

    def __eq__(self, other: object) -> bool:
        # Python's own answer would be one bool, which `a[a != 1] = 0` takes for a mask of everything.
        if isinstance(other, Array | numbers.Number | np.generic | list | tuple) or self.dtype.kind in "OSTU":
            raise TypeError("an Array is lazy, and its values cannot be compared; read() it first")
        return NotImplemented

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        dims = f" dims={self.dims}" if self.dims else ""
        return f"<Array {self.url!r} shape={self.shape}{dims} {self.dtype} ({format_bytes(self.nbytes)})>"

    def _captured(self) -> View:
        return self._view

    def _values(self, data: ArrayLike) -> NDArray[Any]:
        values = named_like(data, self._view.frame.dims, self.url)
        return cast(values, self._view.volume.spec.dtype, self.url)

    def _writing(self, values: NDArray[Any], copy: bool) -> Callable[[], None]:
        view = self._view
        whole = self._broadcast(values, self.shape)
        if copy:
            whole = np.broadcast_to(_compact(whole).copy("K"), self.shape)
        return lambda: view.write(view.box, whole, Trace())

    def _broadcast(self, values: NDArray[Any], shape: Index) -> NDArray[Any]:
        try:
            extra = max(values.ndim - len(shape), 0)
            return np.broadcast_to(values.squeeze(tuple(range(extra))), shape)
        except ValueError:
            raise ConfigError(
                f"cannot write data of shape {values.shape} to a view of shape {shape} of {self.url}; "
                "the shapes must be equal or broadcast"
            ) from None


class _Indexer:
    def __init__(self, index: Callable[[Any], Array]) -> None:
        self._index = index

    def __getitem__(self, key: Any) -> Array:
        return self._index(key)

    def __setitem__(self, key: Any, data: ArrayLike) -> None:
        self[key].write(data)


def _as_key(key: Any) -> Any:
    return tuple(map(slice, key.start, key.stop)) if isinstance(key, Box) else key


def _compact(values: NDArray[Any]) -> NDArray[Any]:
    """Without the repeats of broadcasting."""
    index: tuple[Any, ...] = tuple(slice(None if stride else 1) for stride in values.strides)
    return values[(*index, ...)]


def view_of(array: Array) -> View:
    return array._view


def xarray_support() -> ModuleType:
    """Loaded by name, like the engines, since it imports this layer."""
    require("xarray", "xarray", "Making an xarray object")
    return importlib.import_module("arrayflow.xarray.lazy")
