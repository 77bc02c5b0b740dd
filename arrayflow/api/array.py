"""The Array that users hold."""

from __future__ import annotations

import numbers
import uuid
from collections.abc import Callable, MutableMapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from arrayflow import integrations
from arrayflow.api.picturing import array_html
from arrayflow.array import background
from arrayflow.array.attributes import Attributes, writable
from arrayflow.array.background import Future
from arrayflow.array.casting import cast
from arrayflow.array.downsampling import Method
from arrayflow.array.gathering import indexed
from arrayflow.array.io_context import IOContext, users_read
from arrayflow.array.masked import unmasked
from arrayflow.array.naming import named_like
from arrayflow.array.resizing import resize
from arrayflow.array.transactions import Transaction, bound, is_bound
from arrayflow.array.view import Capturable, View
from arrayflow.array.volume import Order
from arrayflow.errors import ConfigError, UnwritableError
from arrayflow.expr.coarsening import downsampled
from arrayflow.geometry import Box, Dims, Index
from arrayflow.geometry.axes import PerAxis, find_axes, is_sequence, per_axis, whole_numbers
from arrayflow.geometry.keys import relative_key
from arrayflow.geometry.sizes import format_bytes
from arrayflow.identity.encoding import digest


class Array(Capturable):
    """A stored array, or a lazy view of one. Get one from `af.open`, `af.create` or a plan's `output`.

    Indexing follows NumPy's rules and gives another view, without any I/O. `read` or `np.asarray` loads the values, and
    assigning to an index writes them.

    Example:
        >>> a = af.create("a.zarr", (4, 6), dtype="uint8", chunks=2, dims=("y", "x"))
        >>> a[1] = 7
        >>> view = a[:2, ::2]
        >>> view.shape, view.dims
        ((2, 3), ('y', 'x'))
        >>> view.read()
        array([[0, 0, 0],
               [7, 7, 7]], dtype=uint8)
    """

    __slots__ = ("_view",)

    def __init__(self, view: View) -> None:
        self._view = view

    @property
    def url(self) -> str:
        """Where the array is stored. An array that is not stored, such as a concatenation, has a description here."""
        return self._view.volume.url

    @property
    def format(self) -> str:
        """The name of the storage format, such as "zarr3", "n5" or "tiff"."""
        return self._view.volume.spec.format

    @property
    def shape(self) -> Index:
        """The number of elements along each axis."""
        return self._view.box.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._view.box.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._view.box.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the values that `read` returns."""
        return self._view.dtype

    @property
    def nbytes(self) -> int:
        """How many bytes the values take in memory, uncompressed."""
        return self.size * self.dtype.itemsize

    @property
    def chunks(self) -> Index:
        """The shape of a chunk, which is the unit of compression and of reading."""
        return self._view.spec.chunks

    @property
    def shards(self) -> Index | None:
        """The shape of a shard, which is one stored object of many chunks, or None if there is no such shape."""
        return self._view.spec.shards

    @property
    def compression(self) -> str | None:
        """The compression of the chunks, such as "zstd:1", or None."""
        compression = self._view.volume.spec.compression
        return None if compression is None else str(compression)

    @property
    def fill_value(self) -> Any:
        """The value of the elements that have never been written."""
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
        """The physical distance between neighbouring elements along each axis, in `units`."""
        return self._view.frame.voxel_size

    @property
    def units(self) -> tuple[str | None, ...]:
        """The physical unit of each axis, such as "micrometer", or None for an axis that has none."""
        return self._view.frame.units

    @property
    def translation(self) -> tuple[float, ...]:
        """The physical position of absolute index 0."""
        return self._view.frame.translation

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The stored attributes, as a mapping. Setting or deleting a key writes the metadata at once."""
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
        """Index by axis name, as xarray's `isel` does.

        Args:
            indexers: A dict from axis name to index, for names that cannot be written as keywords.
            **named: The index for each named axis: an integer, a slice, or an array of integers or booleans. Each array
                picks along its own axis, as with `oindex`.

        Returns:
            A lazy view. The axes that are not named stay whole.

        Example:
            >>> a = af.create("a.zarr", (2, 30, 40), dtype="uint8", dims=("channel", "y", "x"))
            >>> a.isel(channel=0, y=slice(10, 20), x=[3, 5]).shape
            (10, 2)
        """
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
        """Reorder the axes.

        Args:
            *axes: All the axes in their new order, by name or number, as separate arguments or as one sequence. With
                none given, the axes are reversed.

        Returns:
            A lazy view.

        Example:
            >>> a = af.create("a.zarr", (2, 3, 4), dtype="uint8", dims=("z", "y", "x"))
            >>> a.transpose("x", "z", "y").shape
            (4, 2, 3)
        """
        given = axes[0] if len(axes) == 1 and is_sequence(axes[0]) else axes or range(self.ndim)[::-1]
        order = find_axes("transpose", given, self._view.frame.dims)
        if len(order) != self.ndim:
            raise ConfigError(f"transpose got {len(order)} axes, but the array has {self.ndim}; name them all")
        return Array(self._view.remap(self._view.map.transpose(order)))

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return self.transpose()

    def astype(self, dtype: DTypeLike) -> Array:
        """Cast the values as they are read, by NumPy's rules, even where that loses information.

        Args:
            dtype: The dtype that reads return. The stored array keeps its own.

        Returns:
            A lazy view.

        Example:
            >>> a = af.create("a.zarr", 3, dtype="float32", fill_value=2.75)
            >>> a.astype("uint8").read()
            array([2, 2, 2], dtype=uint8)
        """
        wanted = np.dtype(dtype)
        return self if wanted == self.dtype else Array(replace(self._view, casts=(*self._view.casts, wanted)))

    def downsampled(
        self, factors: PerAxis[int] | None = None, method: Method | None = None, *, nodata: Any = None
    ) -> Array:
        """Downsample the values as they are read.

        Args:
            factors: The window that becomes one element: one number for the axes of space, one per axis, or a dict by
                axis name. The default halves the axes of space whose voxels are within a factor of 1.41 of the finest.
            method: "mean", "mode", "median", "min", "max" or "stride". The default is "mode" for labels and categories,
                and otherwise "mean".
            nodata: A value to leave out of each window, besides those that the array declares missing. It may be NaN.

        Returns:
            A lazy view for reading, with the values and coordinates that `af.plan.downsample` would store.

        Example:
            >>> a = af.create("a.zarr", 6, dtype="uint8")
            >>> a[...] = [1, 3, 5, 7, 9, 11]
            >>> a.downsampled(2, "max").read()
            array([ 3,  7, 11], dtype=uint8)
        """
        return Array(downsampled(self._view, factors, method, nodata))

    def with_transaction(self, transaction: Transaction | None) -> Array:
        """Make reads and writes part of a transaction.

        Args:
            transaction: A transaction from `af.transaction`, or None to leave the current one.

        Returns:
            A view of the same elements. It sees the transaction's writes before they are committed.

        Example:
            >>> a = af.create("a.zarr", 2, dtype="uint8")
            >>> with af.transaction() as txn:
            ...     staged = a.with_transaction(txn)
            ...     staged[0] = 5
            ...     print(staged.read(), a.read())
            [5 0] [0 0]
            >>> print(a.read())
            [5 0]
        """
        if not isinstance(transaction, Transaction | None):
            raise ConfigError(f"with_transaction takes what af.transaction() gives, not {type(transaction).__name__}")
        return Array(bound(self._view, transaction))

    def read(self, order: Order = "C") -> NDArray[Any]:
        """Load the values into memory. Only the chunks that hold elements of this view are read.

        Args:
            order: The memory layout of the result, "C" or "F". "F" is quicker for N5, precomputed and NIfTI.

        Returns:
            A new NumPy array.

        Example:
            >>> a = af.create("a.zarr", (100, 100), dtype="uint8", fill_value=9)
            >>> a[0, :3].read()
            array([9, 9, 9], dtype=uint8)
        """
        if order not in ("C", "F"):
            raise ConfigError(f"order={order!r} is not known; choose 'C' or 'F'")
        with users_read() as ctx:
            if self._view.casts:
                return np.asarray(self._view.read(self.box, ctx), order=order)
            return self._view.read(self.box, ctx, np.empty(self.shape, self.dtype, order))

    def write(self, data: ArrayLike) -> None:
        """Store values in this view. `a[key] = data` is short for `a[key].write(data)`.

        Args:
            data: The values, which are broadcast to the view's shape. If `data` names its axes, as an Array or an
                xarray object can, and this view does too, the axes line up by name.

        Raises:
            ConfigError: The shapes do not broadcast, or the array's dtype cannot hold a value.

        Example:
            >>> a = af.create("a.zarr", (2, 3), dtype="uint8")
            >>> a[:, 1:].write([1, 2])
            >>> a.read().tolist()
            [[0, 1, 2], [0, 1, 2]]
        """
        self._view.volume.check_writable()
        self._writing(self._values(data), copy=is_bound(self._view))()

    def read_async(self, order: Order = "C") -> Future[NDArray[Any]]:
        """Start a `read` in the background. It runs after the earlier `write_async` calls that overlap it.

        Args:
            order: The memory layout of the result, as for `read`.

        Returns:
            A `concurrent.futures.Future` of the NumPy array. It can also be awaited.

        Example:
            >>> a = af.create("a.zarr", (2, 3), dtype="uint8", fill_value=9)
            >>> futures = [a[row].read_async() for row in range(2)]
            >>> [future.result().tolist() for future in futures]
            [[9, 9, 9], [9, 9, 9]]
        """
        if is_bound(self._view):
            return Future[NDArray[Any]]().settle(lambda: self.read(order))  # The transaction may end at any moment.
        return background.queue.read(self._view, lambda: self.read(order))

    def write_async(self, data: ArrayLike) -> Future[None]:
        """Start a `write` in the background. While 256 MiB or 256 writes are in flight, this call waits first.

        Args:
            data: The values, as for `write`. They are copied, so the caller may change them straight away.

        Returns:
            A `concurrent.futures.Future` that is done once the values are stored. It can also be awaited.

        Example:
            >>> a = af.create("a.zarr", 3, dtype="uint8")
            >>> a.write_async([1, 2, 3]).result()
            >>> a.read().tolist()
            [1, 2, 3]
        """
        self._view.volume.check_writable()
        if isinstance(data, Array):
            background.queue.wait_for(data._view)
        values = self._values(data)
        if is_bound(self._view):
            return Future[None]().settle(self._writing(values, copy=True))
        return background.queue.write(self._view, _compact(values).nbytes, lambda: self._writing(values, copy=True))

    def resize(self, shape: PerAxis[int]) -> Array:
        """Grow or shrink a stored Zarr or N5 array at its far ends. What is cut off is deleted.

        An axis shrinks only if it is given a size below this handle's. Otherwise it keeps whatever another writer has
        added since the handle was opened.

        Args:
            shape: The new shape: one size per axis, or a dict by axis name of the sizes that change.

        Returns:
            This handle, which now has the new shape.

        Example:
            >>> a = af.create("a.zarr", (2, 3), dtype="uint8", dims=("time", "x"))
            >>> a.resize({"time": 5}).shape
            (5, 3)
        """
        view, volume = self._view, writable(self._view.volume)
        if view.map != View.of(volume).map or view.casts:
            raise ConfigError(f"this is a view of {self.url}; resize the array as af.open(url, 'r+') gives it")
        wanted = whole_numbers("shape", per_axis("shape", shape, view.frame.dims, self.shape), 0)
        self._view = View.of(resize(volume, wanted))
        return self

    def update(self, fn: Callable[[NDArray[Any]], ArrayLike], token: str | None = None) -> None:
        """Replace the values by `fn(values)`, exactly once for each stored object and `token`.

        Args:
            fn: Gets the view's part of one stored object (a chunk or a shard) at a time, and returns its new values. It
                is called again if another writer changes the object in between.
            token: A name for this update. Repeating the call with the same token skips the objects that are already
                updated. Give each update its own token: a second part of one chunk under the same token would be
                skipped too. By default each call makes up a new token.

        Example:
            >>> a = af.create("a.zarr", 4, dtype="uint8", chunks=2)
            >>> a.update(lambda values: values + 1, token="step-1")
            >>> a.update(lambda values: values + 1, token="step-1")  # This one changes nothing.
            >>> a.read().tolist()
            [1, 1, 1, 1]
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
            return self.write(change(self.box, replace(self._view, casts=()).read(self.box, IOContext())))
        own = uuid.uuid4().hex
        try:
            return self._view.update(self.box, change, digest(own if token is None else str(token)), IOContext())
        except BaseException as error:
            if token is None and not isinstance(error, UnwritableError) and not is_bound(self._view):
                error.add_note(f"Some chunks may be updated. To update just the others, repeat it with token={own!r}.")
            raise

    def to_dask(self, chunks: Any = None) -> Any:
        """Wrap the array as a dask array. To write one back, use `af.dask.store`.

        Args:
            chunks: The dask array's chunks, in any form that Dask takes, or a dict by axis name. The default is this
                array's chunks, or "auto" for a file that has none.

        Returns:
            A `dask.array.Array`, which reads the values when it is computed.

        Example:
            >>> a = af.create("a.zarr", (4, 6), dtype="uint8", chunks=2, fill_value=1)
            >>> x = a.to_dask()
            >>> x.chunksize, int(x.sum().compute())
            ((2, 2), 24)
        """
        return integrations.load("dask arrays").as_dask_array(self, chunks)

    def to_xarray(self, name: str | None = None) -> Any:
        """Wrap the array as an xarray DataArray.

        Args:
            name: The name of the DataArray.

        Returns:
            A lazy DataArray of the values as they are stored, with physical coordinates from the voxel sizes.

        Example:
            >>> a = af.create("a.zarr", (2, 3), dtype="uint8", dims=("y", "x"), voxel_size=0.5)
            >>> a.to_xarray("scan").x.values.tolist()
            [0.0, 0.5, 1.0]
        """
        return integrations.load("xarray").lazy_array(self, name)

    def _repr_html_(self) -> str:
        return array_html(self._view)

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
        return lambda: view.write(view.box, whole, IOContext())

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
    """The values with each broadcast axis cut down to length one."""
    index: tuple[Any, ...] = tuple(slice(None if stride else 1) for stride in values.strides)
    return values[(*index, ...)]


def view_of(array: Array) -> View:
    return array._view
