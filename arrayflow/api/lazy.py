"""The Lazy that users hold."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

from arrayflow.api import reading
from arrayflow.api.array import Array
from arrayflow.api.functions import call
from arrayflow.api.opening import open
from arrayflow.api.operands import Expression, as_node, is_dask_array, is_operand
from arrayflow.api.plan import Plan
from arrayflow.api.ufuncs import call_ufunc
from arrayflow.array.specs import check_keywords, checked_dtype
from arrayflow.array.view import View
from arrayflow.errors import ConfigError, UnsupportedFunctionError, as_plan_errors
from arrayflow.expr import histograms
from arrayflow.expr.broadcasting import aligned, broadcast_spec, broadcast_to, unsharded
from arrayflow.expr.calling import Call, checked_files, checked_resources, listed_files
from arrayflow.expr.elementwise import Elementwise, Kernel, astype
from arrayflow.expr.indexing import indexed
from arrayflow.expr.mapping import Blocking, MapBlocks
from arrayflow.expr.node import Node, ordered
from arrayflow.expr.slicing import Described, Persisted
from arrayflow.geometry import Box, Dims, Index
from arrayflow.geometry.axes import find_axes, is_sequence
from arrayflow.geometry.chunking import chunk_lengths, chunk_shape
from arrayflow.geometry.sizes import format_bytes, parse_bytes
from arrayflow.stores import Location, open_store
from arrayflow.stores.sources import is_stored

MOST_IMPLICIT_BYTES = 2**30
"""`np.asarray` refuses a larger Lazy, since libraries call it without saying so."""

_SHAPING = ("halo", "boundary", "cval", "trim", "new_axes", "drop_axes", "per", "dims")


def lazy(source: Location | Array | Plan | Lazy | NDArray[Any], *, decode: bool = True, **options: Any) -> Lazy:
    """Start an expression. Operators and NumPy's functions on the result build it up, and compute nothing.

    Args:
        source: A path, URL, Array, plan, NumPy array or zarr-python array. A plan that writes it runs before any plan
            that reads it.
        decode: Whether packed numbers are unpacked and declared missing values become NaN, as in xarray. That turns
            such integers into floats, unless they are labels. With False, the stored numbers are used as they are.
        options: The keywords of `af.open`, for a path or URL, such as `level=` and `storage_options=`.

    Returns:
        A Lazy. Give it to any function of `af.plan`, or call `read()` on it.

    Example:
        >>> raw = af.lazy(np.array([[110, 120], [130, 140]], "uint16"))
        >>> even = (raw - 100.0) / np.array([1.0, 2.0])
        >>> _ = af.plan.copy(even / even.max(), "even.zarr").run()
        >>> af.open("even.zarr").read().round(2)
        array([[0.33, 0.33],
               [1.  , 0.67]])
    """
    if is_stored(source):
        source = open(source, **options)
    elif options:
        raise ConfigError(f"{min(options)}= is for a path or URL, but the source is a {type(source).__name__}")
    with as_plan_errors():
        return Lazy(as_node(source, decode))


def otsu(values: Location | Array | Plan | Lazy | NDArray[Any]) -> Lazy:
    """Otsu's threshold between background and foreground, as `skimage.filters.threshold_otsu` finds it.

    Floats are counted in 256 bins between their least and greatest value, and NaN is left out. Integers have a bin for
    each value, or share 65,536 bins if their range is wider than that.

    Args:
        values: A Lazy, or anything that `af.lazy` takes.

    Returns:
        A Lazy with no axes. The foreground is what is greater than it.

    Example:
        >>> values = af.lazy(np.array([1, 2, 2, 8, 9], "uint8"))
        >>> (values > af.otsu(values)).read()
        array([False, False, False,  True,  True])
    """
    return Lazy(histograms.otsu(lazy(values)._node))


def _method(name: str) -> Callable[..., Lazy]:
    """A method that is NumPy's function of the same name."""

    def method(self: Lazy, *arguments: Any, **keywords: Any) -> Lazy:
        found: Lazy = _called(name, (self, *arguments), keywords)
        return found

    example = f"{name}({_EXAMPLES.get(name, '')})"
    method.__name__, method.__qualname__ = name, f"Lazy.{name}"
    method.__doc__ = f"""`np.{name}` of this expression.

        Args:
            arguments: Those of NumPy's function. An axis may be given by its name.
            keywords: Those of NumPy's function, except `out=`, `where=` and `initial=`.

        Returns:
            A Lazy.

        Example:
            >>> values = np.array([[3, 1], [2, 4]])
            >>> np.array_equal(af.lazy(values).{example}.read(), values.{example})
            True
        """
    return method


_EXAMPLES = {"astype": "float", "clip": "2, 3", "dot": "values", "swapaxes": "0, 1", "take": "[1], 0"}


class Lazy(NDArrayOperatorsMixin, Expression):
    """An array that is an expression of others. It follows NumPy's rules for broadcasting and dtypes.

    Get one from `af.lazy`. It keeps axis names, origin, voxel size and kind where the operation does. A NumPy function
    that is not supported raises an error that names it.

    Args:
        node: For a node of your own; see `arrayflow.extend`.

    Example:
        >>> x = af.lazy(np.arange(6).reshape(2, 3))
        >>> np.where(x > x.mean(), x, 0).sum(axis=1).read()
        array([ 0, 12])
    """

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 20  # above Dask's

    @property
    def shape(self) -> Index:
        """The number of elements along each axis."""
        return self._node.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._node.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._node.box.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that NumPy would give."""
        return self._node.dtype

    @property
    def nbytes(self) -> int:
        """The size that it would have in memory."""
        return self.size * self.dtype.itemsize

    @property
    def chunksize(self) -> Index:
        """The chunk shape that a target gets unless you give another."""
        return self._node.spec.chunks

    @property
    def chunks(self) -> tuple[Index, ...]:
        """The length of each chunk along each axis, as Dask and xarray list them."""
        return chunk_lengths(self.shape, self.chunksize)

    @property
    def fill_value(self) -> Any:
        """What it makes of its inputs' fill values, where that is known. A new target gets it as its own."""
        return self._node.spec.fill_value

    @property
    def kind(self) -> str:
        """Either "image" or "labels"."""
        return self._node.spec.kind

    @property
    def dims(self) -> Dims | None:
        """The names of the axes, or None if none has a name."""
        return self._node.spec.frame.dims if any(self._node.spec.frame.dims) else None

    @property
    def origin(self) -> Index:
        """The absolute index of the first element."""
        return self._node.spec.origin

    @property
    def box(self) -> Box:
        """The absolute indices of all elements."""
        return self._node.spec.box

    @property
    def voxel_size(self) -> tuple[float, ...]:
        """The physical size of an element along each axis."""
        return self._node.spec.frame.voxel_size

    @property
    def units(self) -> tuple[str | None, ...]:
        """The unit of `voxel_size` along each axis, or None."""
        return self._node.spec.frame.units

    @property
    def translation(self) -> tuple[float, ...]:
        """The physical position of absolute index 0."""
        return self._node.spec.frame.translation

    @property
    def T(self) -> Lazy:
        """The axes in reverse order."""
        return self.transpose()

    @property
    def real(self) -> Lazy:
        """The real parts."""
        return Lazy(call("real", [self], {}))

    @property
    def imag(self) -> Lazy:
        """The imaginary parts."""
        return Lazy(call("imag", [self], {}))

    def read(self, memory: int | str = reading.BUDGET) -> NDArray[Any]:
        """Compute the values, on this machine's threads. Index first to compute only a part.

        Statistics that need a pass of their own go through a temporary folder, so each call computes them again.

        Args:
            memory: The budget of one task, besides the result.

        Returns:
            A NumPy array.

        Example:
            >>> (af.lazy(np.arange(10)) ** 2)[3:6].read()
            array([ 9, 16, 25])
        """
        return reading.read(self._node, parse_bytes("memory", memory))

    def compute(self) -> NDArray[Any]:
        """`read()`, under the name that Dask and xarray use."""
        return self.read()

    def persist(self) -> Lazy:
        """The same values, stored in scratch when a plan runs. Use it for a costly result that several passes read.

        Nothing is computed now. Without it, `y / y.max()` computes `y` twice: for the maximum, and for the result.
        """
        return Lazy(Persisted(self._node, self._node.spec, self._node.place))

    def rechunk(self, chunks: Any) -> Lazy:
        """The same values, with other default chunks for a target. The planner still chooses its own blocks.

        Args:
            chunks: As for Dask: a length or -1 for all axes, one for each, or a dict by axis number.

        Returns:
            A Lazy.

        Example:
            >>> af.lazy(np.zeros((4, 6))).rechunk((-1, 4)).chunks
            ((4,), (4, 2))
        """
        node, shape = self._node, chunk_shape(chunks, self.shape, self.chunksize)
        is_same = chunk_lengths(self.shape, shape) == self.chunks
        return Lazy(node if is_same else Described(node, unsharded(node.spec, chunks=shape), node.place))

    def conj(self) -> Lazy:
        """The complex conjugate. Other values stay as they are."""
        found: Lazy = np.conjugate(self) if self.dtype.kind == "c" else Lazy(self._node)  # type: ignore[assignment]
        return found

    def item(self) -> Any:
        """The value of a Lazy that has one element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"a Lazy of shape {self.shape} is not one value; reduce it, as with any() or max()")
        return self.read().item()

    def map_blocks(
        self,
        fn: Callable[..., Any],
        *others: Any,
        dtype: DTypeLike | None = None,
        kwargs: Mapping[str, Any] | None = None,
        setup: Callable[[], Any] | None = None,
        depends_on: Location | Sequence[Location] | None = None,
        resources: Mapping[str, Any] | None = None,
        version: str | int | None = None,
        **shaping: Any,
    ) -> Lazy:
        """Apply a function to each block, fused with the rest of the expression.

        The planner chooses the blocks, so the function's result must not depend on where they start and end.

        Args:
            fn: Gets a block of this array, and one of each of `others`, with their halos. It returns the same shape.
            others: More inputs: each a Lazy, an Array, a plan or a NumPy array. They broadcast with this one.
            dtype: That of the result. By default that of this array, and a value that it cannot hold is an error.
            kwargs: More keywords for `fn`.
            setup: Called once in each worker process. Its result goes to `fn` as `state=`.
            depends_on: The files that `fn` or `setup` opens by path. A change to one makes the result stale.
            resources: Dask resources and Beam resource hints, for the tasks that call `fn`.
            version: Stands in for the fingerprint of `fn` and `setup`.
            shaping: `halo`, `boundary`, `cval`, `trim`, `new_axes`, `drop_axes`, `per` and `dims`, as for
                `af.plan.map_blocks`.

        Returns:
            A Lazy.

        Example:
            >>> from scipy.ndimage import maximum_filter
            >>> x = af.lazy(np.array([0, 0, 5, 0, 0, 0]))
            >>> (x.map_blocks(maximum_filter, halo=1, kwargs={"size": 3}) - x).read()
            array([0, 5, 0, 5, 0, 0])
        """
        with as_plan_errors():
            own = ("dtype", "kwargs", "setup", "depends_on", "resources", "version")
            check_keywords("map_blocks", shaping, (*_SHAPING, *own))
            inputs = aligned([self._node, *(lazy(each)._node for each in others)])
            spec = broadcast_spec(inputs, "map_blocks")
            inputs = [broadcast_to(each, spec.shape) for each in inputs]
            inputs[0] = Described(inputs[0], spec.with_dtype(self.dtype), inputs[0].place) if others else inputs[0]
            blocking = Blocking.of([each.spec for each in inputs], **shaping)
            node = MapBlocks(
                Call.of(fn, len(inputs), kwargs or {}, setup, version),
                inputs,
                blocking.giving(self.dtype if dtype is None else checked_dtype(dtype)),
                rounding=dtype is not None,
                files=checked_files(map(open_store, listed_files(depends_on))),
                resources=checked_resources(resources),
            )
            return Lazy(node)

    def isel(self, indexers: dict[str, Any] | None = None, /, **named: Any) -> Lazy:
        """Index by axis name. Each list picks along its own axis.

        Args:
            indexers: The indices by axis name, for names that are no Python keywords.
            named: An integer, a slice or a list for each axis.

        Returns:
            A Lazy.

        Example:
            >>> image = af.create("image.zarr", (2, 4, 4), dtype="uint8", dims=("c", "y", "x"))
            >>> (af.lazy(image) + 1).isel(c=0, y=slice(1, 3)).shape
            (2, 4)
        """
        named = {**(indexers or {}), **named}
        chosen = dict(zip(find_axes("isel", list(named), self._node.spec.frame.dims), named.values(), strict=True))
        return self._indexed(tuple(chosen.get(axis, slice(None)) for axis in range(self.ndim)), outer=True)

    def transpose(self, *axes: Any) -> Lazy:
        """Put the axes in another order.

        Args:
            axes: Their names or numbers, in the new order. With none, the order is reversed.

        Returns:
            A Lazy.

        Example:
            >>> af.lazy(np.zeros((2, 3, 4))).transpose(1, 2, 0).shape
            (3, 4, 2)
        """
        found: Lazy = _called("transpose", (self, _listed(axes) if axes else None), {})
        return found

    def reshape(self, *shape: Any) -> Lazy:
        """Split or merge axes, in C order. Axes that stay as they are keep their names.

        Args:
            shape: The new lengths, of which one may be -1.

        Returns:
            A Lazy.

        Example:
            >>> af.lazy(np.arange(6)).reshape(-1, 2).mean(1).read()
            array([0.5, 2.5, 4.5])
        """
        found: Lazy = _called("reshape", (self, _listed(shape)), {})
        return found

    all, any, argmax, argmin, astype, clip = map(_method, ("all", "any", "argmax", "argmin", "astype", "clip"))
    copy, cumprod, cumsum, dot, max, mean = map(_method, ("copy", "cumprod", "cumsum", "dot", "max", "mean"))
    min, prod, ravel, round, squeeze, std = map(_method, ("min", "prod", "ravel", "round", "squeeze", "std"))
    sum, swapaxes, take, var = map(_method, ("sum", "swapaxes", "take", "var"))

    def __getitem__(self, key: Any) -> Lazy:
        """By NumPy's rules. A Box is absolute."""
        return self._indexed(key.within(self.box) if isinstance(key, Box) and self.box.contains(key) else key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise UnsupportedFunctionError("a Lazy cannot be assigned to; write x = np.where(condition, value, x)")

    def __pow__(self, other: Any) -> Any:
        # NumPy's operator is not quite its ufunc: it takes short cuts for some powers, which give other last bits.
        if type(other) in (int, float):
            return Lazy(Elementwise(Kernel("pow", operator.pow, takes_out=False), [self._node, other]))
        return super().__pow__(other)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **keywords: Any) -> Any:
        if not all(map(is_operand, inputs)):
            return NotImplemented
        out = keywords.pop("out", ())
        if out and (len(out) > 1 or not isinstance(out[0], Lazy)):
            raise UnsupportedFunctionError(
                f"np.{ufunc.__name__} cannot put a Lazy into out=; write a = a + b, not a += b"
            )
        with as_plan_errors():
            nodes = call_ufunc(ufunc, method, inputs, keywords)
            if not out:
                return Lazy(nodes[0]) if len(nodes) == 1 else tuple(map(Lazy, nodes))
            if not np.can_cast(nodes[0].dtype, out[0].dtype, "same_kind"):
                raise TypeError(
                    f"a result of {nodes[0].dtype} cannot go into {out[0].dtype}; write a = a + b, not a += b"
                )
            out[0]._node = broadcast_to(astype(nodes[0], out[0].dtype), out[0].shape)
            return out[0]

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if not all(issubclass(each, Lazy | np.ndarray) or is_dask_array(each) for each in types):
            return NotImplemented
        module = function.__module__.removeprefix("numpy").removeprefix(".lib.stride_tricks")
        return _called(f"{module}.{function.__name__}".lstrip("."), arguments, keywords)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a Lazy is not in memory, so it cannot be had without a copy")
        if self.nbytes > MOST_IMPLICIT_BYTES:
            raise UnsupportedFunctionError(
                f"something asked for all {format_bytes(self.nbytes)} of a Lazy as a NumPy array, which is over the "
                f"limit of {format_bytes(MOST_IMPLICIT_BYTES)}; give that function to map_blocks, or call read() if "
                "you do want it all in memory"
            )
        return np.asarray(self.read(), dtype)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of an array with no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[Lazy]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool((self == value).any())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __repr__(self) -> str:
        dims = f" dims={self.dims}" if self.dims else ""
        return f"<Lazy shape={self.shape}{dims} {self.dtype} ({format_bytes(self.nbytes)})>"

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (ordered([self._node]),)  # With the inputs first, so that pickle does not recurse.

    def __deepcopy__(self, memo: object) -> Lazy:
        return Lazy(self._node)

    def __dask_tokenize__(self) -> str:
        return self._node.key

    def _captured(self) -> View:
        return reading.direct_view(self._node)

    def _indexed(self, key: Any, outer: bool = False) -> Lazy:
        items = key if isinstance(key, tuple) else (key,)
        ends = (end for item in items for end in ((item.start, item.stop) if isinstance(item, slice) else (item,)))
        if any(isinstance(each, Lazy | Array) for each in ends):
            raise UnsupportedFunctionError(
                "a Lazy cannot be indexed by values that are not computed yet; use np.where(mask, x, np.nan) with the "
                "nan functions, or call read() on the index"
            )
        return Lazy(indexed(self._node, key, outer))


def node_of(source: Location | Array | Plan | Lazy | NDArray[Any]) -> Node:
    """The node of an expression, to give to a node of your own as an input.

    Args:
        source: A Lazy, or anything that `af.lazy` takes.

    Returns:
        A Node. `Lazy(node)` goes the other way.

    Example:
        >>> from arrayflow.extend import node_of
        >>> node_of(np.zeros((2, 3))).shape
        (2, 3)
    """
    return lazy(source)._node


def _called(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    with as_plan_errors():
        found = call(name, arguments, keywords)
    if isinstance(found, tuple) and found and isinstance(found[0], Node):
        return tuple(map(Lazy, found))
    return Lazy(found) if isinstance(found, Node) else found


def _listed(given: tuple[Any, ...]) -> Any:
    return given[0] if len(given) == 1 and (is_sequence(given[0]) or given[0] is None) else given


def _unpickled(nodes: list[Node]) -> Lazy:
    return Lazy(nodes[-1])
