"""The node that expressions are made of. Its boxes count from zero, whatever the array's origin is."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from arrayflow.array.io_context import IOContext
from arrayflow.array.view import View
from arrayflow.array.volume import HeldVolume
from arrayflow.expr.functions import UserFunction, functions_of
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Grid, Index
from arrayflow.identity.arrays import array_checksum
from arrayflow.identity.encoding import digest
from arrayflow.identity.fingerprint import fingerprint
from arrayflow.identity.packages import package_of

T = TypeVar("T")
Values = NDArray[Any]
Need = tuple[int, Box]
"""The number of an input, and a box of it."""

_LEAST_CHUNK_BYTES = 2**15
_SHARED = {"fill", "spec", "parameters", "place", "inputs", "key", "grid", "halo", "density", "height"}
_SHARED |= {"is_costly", "is_held", "has_gaps"}
"""The attributes that `Node.__init__` works out."""


class Reader(Protocol):
    """How `Node.compute` gets the values of its inputs: `read(number, box)` gives that box of that input.

    The result may be shared with other nodes, so do not change it unless it is writeable.

    Example:
        >>> from arrayflow.extend import Lazy, Node, node_of
        >>> class Difference(Node):
        ...     def compute(self, box, read):
        ...         return read(0, box) - read(1, box)
        >>> Lazy(Difference([node_of(np.arange(3)), node_of(np.ones(3, int))])).read()
        array([-1,  0,  1])
    """

    ctx: IOContext
    memo: dict[object, Any]
    """Lasts for the run, in one process. Nodes keep here what they make of blocks that hold one value."""

    def __call__(self, number: int, box: Box, out: Values | None = None) -> Values:
        """`out` is only an offer of memory: use what is returned."""


class Planner(Protocol):
    """How `Node.planned` asks for a barrier: a result that is stored in scratch before anything reads it."""

    budget: int
    is_lasting: bool
    """False if the results will not be kept, so that there is no rerun to make cheap."""

    def plan(self, node: Node) -> Node:
        """The same values, from a graph that has its barriers."""

    def fits(self, node: Node, shape: Index | None = None) -> bool:
        """Whether a task can compute a block of that shape, by default one cell of the node's grid."""

    def keep(self, node: Node, reason: str, chunks: Index | None = None) -> Node:
        """A node that reads the values of this one from scratch. `explain()` shows the reason."""

    def keep_rows(self, node: Node, axes: Index, reason: str, copies: int) -> Node | None:
        """Like `keep`, in chunks from which a task can read those axes whole, and hold that many copies.

        It gives None if even one such row is too large.
        """

    def keep_states(self, reduction: Any, reason: str, slab: Index | None = None) -> Node:
        """A node that reads, from scratch, the partial result of each slab of a `Reduce`."""

    def splits(self, reduction: Any) -> bool:
        """Whether a `Reduce` is better done in slabs, with a barrier, than within the tasks that read it."""

    def slab_of(self, reduction: Any) -> Index:
        """The blocks to do a `Reduce` in."""

    def wants_blocks(self, count: int) -> bool:
        """Whether work that has only so many blocks is worth a barrier, to spread it over more."""

    def bears_halo(self, node: Node) -> bool:
        """Whether blocks that fit the budget are large beside the halos that add up under a node."""


class _Fingerprinting(type):
    """Adds the code and the attributes of another package's node to its parameters, once `__init__` has set them."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        node = super().__call__(*arguments, **keywords)
        if package_of(cls.__module__) != "arrayflow":
            own = {
                name: value for name, value in vars(node).items() if name not in _SHARED and not isinstance(value, Node)
            }
            node.parameters = fingerprint((cls, node.parameters, own))
            node._link(node.inputs)
        return node


class Node(metaclass=_Fingerprinting):
    """One operation on arrays, which can compute any box of its result.

    A subclass defines `compute`, and `needs` unless each element depends only on the same element of each input.
    Tasks, receipts, masks, regions and the memory budget follow from those.

    Args:
        inputs: The nodes that it reads.
        parameters: Whatever decides its values besides the inputs and the attributes that `__init__` sets. A change to
            any of those makes stored results stale.
        dtype: That of the result. By default, that of `spec`.
        shape: That of the result. By default, that of `spec`.
        spec: The chunks and coordinates of the result. By default, those of the first input.
        fill: What it gives where all its inputs hold their fill values, if that is known.

    Example:
        >>> from arrayflow.extend import Lazy, Node, node_of
        >>> class Doubled(Node):
        ...     def compute(self, box, read):
        ...         return 2 * read(0, box)
        >>> Lazy(Doubled([node_of(np.arange(3))])).read()
        array([0, 2, 4])
    """

    name = ""
    """By default, that of its class. It is part of fingerprints, so it must not change."""
    label: str | None = None
    """What `explain()` calls it, by default its name. With "" it is left out."""
    casts_result = True
    """False if `compute` may return another dtype, which the node that reads it then casts."""
    function: UserFunction | None = None
    whole_axes: Index = ()
    """The axes of the result that are computed all at once, so that a block should not cut them."""
    own_halo: Index = ()
    """How far it reads beyond a box, along each axis. It only guides the choice of blocks."""
    depends_on_shape: ClassVar[bool] = True
    """False if `parameters` and the boxes in `needs` decide its values. Blocks then stay done as an input grows."""
    is_cheap: ClassVar[bool] = False
    """True if computing it again costs about as little as reading it from scratch would."""
    streams: ClassVar[bool] = False
    """True if `compute` is done with each box that it reads before it reads the next, so only one is in memory."""
    content = ""
    """A checksum of any values or indices that it holds and leaves out of `parameters`. See `detail`."""

    def __init__(
        self,
        inputs: Sequence[Node],
        parameters: object = (),
        *,
        dtype: DTypeLike | None = None,
        shape: Index | None = None,
        spec: Spec | None = None,
        fill: Any = None,
    ) -> None:
        spec = spec or inputs[0].spec
        if shape is not None and tuple(shape) != spec.shape:
            # An axis of another length has other coordinates, which only the node could know.
            same = [axis if spec.shape[axis : axis + 1] == (n,) else None for axis, n in enumerate(shape)]
            own_spec = replace(spec.take(tuple(same)), shape=tuple(shape), shards=None, hashing=None)
            old = (*spec.chunks, *[64] * len(same))
            spec = replace(own_spec, chunks=tuple(max(min(n, chunk), 1) for n, chunk in zip(shape, old, strict=False)))
        own = spec.dtype if dtype is None else np.dtype(dtype)
        self.fill = None if fill is None else np.asarray(fill).astype(own)[()]
        # Where it is not known, zero and NaN are the likeliest to come out as they went in.
        likely = spec.fill_value if own.kind == spec.dtype.kind == "f" and np.isnan(spec.fill_value) else None
        self.spec: Spec = replace(
            spec,
            dtype=own,
            fill_value=self.fill if fill is not None else np.zeros((), own)[()] if likely is None else own.type(likely),
            kind=spec.kind if own.kind in "iu" or own == spec.dtype else "image",
            declares_fill=True,
            is_revised=False,
        )
        self.name = self.name or type(self).__name__
        self.label = self.name if self.label is None else self.label
        self.parameters = parameters if package_of(type(self).__module__) == "arrayflow" else fingerprint(parameters)
        # The view whose place on a map or in a scanner it has, if any.
        self.place: View | None = next((each.place for each in inputs if each.place and shape is None), None)
        self._link(inputs)

    def needs(self, box: Box) -> list[Need]:
        """Say what `compute` reads. By default, the same box of each input.

        Args:
            box: A box of the result. What it needs must include what any part of it needs.

        Returns:
            Pairs of an input's number and a box that lies inside that input.
        """
        return [(number, spread_from(each, box)) for number, each in enumerate(self.inputs)]

    def compute(self, box: Box, read: Reader) -> Values:
        """Compute a part of the result.

        Args:
            box: The part.
            read: `read(number, part)` gives a box of an input that `needs` listed.

        Returns:
            An ndarray with the box's shape and the node's dtype.
        """
        raise NotImplementedError

    def memory(self, box: Box) -> int:
        """Estimate the memory of `compute`, so that blocks can be chosen to fit the budget.

        Args:
            box: A box of the result.

        Returns:
            The most bytes that it takes besides its inputs, with its result. By default, four times the result.
        """
        return 4 * self.result_bytes(box)

    def result_bytes(self, box: Box) -> int:
        """Estimate the memory that stays in use after `compute` has returned.

        Args:
            box: A box of the result.

        Returns:
            A number of bytes. It is more than the result's size if the result is a view of a larger array.
        """
        return box.size * self.dtype.itemsize

    def costliest_needs(self, box: Box) -> list[Need]:
        """Say what `compute` reads at worst. Memory is estimated from only a few boxes, by this method.

        Args:
            box: A box of the result.

        Returns:
            What `needs` does, and more if a box of this shape elsewhere would need more.
        """
        return self.needs(box)

    def detail(self, box: Box) -> object:
        """Say which part of its `content` a box depends on. Blocks then stay done when other parts change or grow.

        Args:
            box: A box of the result.

        Returns:
            A small value that goes into the receipts of the tasks that compute this box.
        """
        return None

    def planned(self, planner: Planner) -> Node:
        """Ask for barriers: intermediate results that are stored in scratch. Most nodes need none.

        Args:
            planner: It has the memory budget, and `planner.keep(node, reason)` makes a barrier.

        Returns:
            This node, or another with the same values. The inputs have their barriers already.
        """
        return self

    @property
    def shape(self) -> Index:
        """The shape of the result."""
        return self.spec.shape

    @property
    def ndim(self) -> int:
        """The number of axes of the result."""
        return len(self.spec.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the result."""
        return self.spec.dtype

    @property
    def box(self) -> Box:
        """The whole result. It starts at zero."""
        return Box.of(self.shape)

    def meaning(self) -> tuple[object, ...]:
        """What stands for it in a fingerprint, apart from its inputs."""
        shapes = [each.shape for each in (self, *self.inputs)] if self.depends_on_shape else None
        version = self.function and self.function.latest_version()
        return self.name, self.parameters, str(self.dtype), shapes, version

    def with_inputs(self, inputs: Sequence[Node]) -> Self:
        """Apply the same operation to other inputs. The planner does so when it puts a barrier under a node.

        Args:
            inputs: Nodes with the shapes and dtypes of the present ones.

        Returns:
            A shallow copy of the node.
        """
        if all(new is old for new, old in zip(inputs, self.inputs, strict=True)):
            return self
        made = copy.copy(self)
        made._link(inputs)
        return made

    def _link(self, inputs: Sequence[Node]) -> None:
        """Work out all that follows from the inputs now, so that nothing has to recurse through a deep graph."""
        self.inputs = tuple(inputs)
        # Equal for nodes with equal values, within one process.
        self.key: str = digest(
            self.name,
            self.parameters,
            self.content,
            self.shape,
            str(self.dtype),
            self.function and self.function.setup_key,
            [each.key for each in inputs],
        )
        self.is_costly: bool = not self.is_cheap or any(each.is_costly for each in inputs)
        self.is_held: bool = all(each.is_held for each in inputs)  # whether it reads only arrays in memory
        self.has_gaps: bool = any(each.has_gaps for each in inputs)  # whether NaN stands for missing values
        self.height: int = 1 + max((each.height for each in inputs), default=0)
        self.grid, halo = self._layout()
        self.halo: Index = tuple(map(int.__add__, halo, self.own_halo)) if self.own_halo else halo
        # The bytes of the largest array on the way to it, for each of its elements.
        self.density: int = max(
            [self.dtype.itemsize, *(each.density * self._shrinks(each) // self._repeats(each) for each in inputs)]
        )

    def _repeats(self, source: Node) -> int:
        """How many of its own elements one of that input is broadcast to."""
        pairs = zip(self.shape, source.shape, strict=True) if source.ndim == self.ndim else ()
        return math.prod(max(own, 1) for own, other in pairs if other == 1)

    def _layout(self) -> tuple[Grid, Index]:
        """The smallest blocks that read no stored chunk twice, and how far its inputs read beyond a block."""
        return common_layout([each for each in self.inputs if each.ndim == self.ndim], self.spec)

    def _shrinks(self, source: Node) -> int:
        """How many elements of that input go into one of its own."""
        return 1


class Read(Node):
    """A leaf: the values of a view. Where nothing is stored it gives one value, broadcast, and reads nothing."""

    name = "read"
    label = ""
    is_cheap = True

    def __init__(self, view: View) -> None:
        self.view = view
        tokens = [function.setup_key for function in functions_of(view)]
        known_as = view.volume.identity, view.volume.encoding, view.placement, view.producer is None, tokens
        if variants := [each.store.variant for each in view.volumes if each.store and each.store.variant]:
            tokens += variants
        self.content = (
            view.volume.identity if isinstance(view.volume, HeldVolume) and view.dtype.kind in "biufc" else ""
        )
        super().__init__((), known_as, spec=view.spec, fill=view.fill_value)
        self.is_held = isinstance(view.volume, HeldVolume)
        if view.volume.is_intermediate:  # Partial results can be tiny, but each chunk of them is still a request.
            self.density = max(self.density, _LEAST_CHUNK_BYTES // math.prod(self.grid.cell))
        self.place = view if view.volume.store or view.volume.inputs else None

    def values(self, box: Box, ctx: IOContext, out: Values | None = None) -> Values:
        view, box = self.view, box.shift(self.view.box.start)
        if view.is_absent(box, ctx):
            return np.broadcast_to(self.spec.filled(()), box.shape)
        return view.read_in_any_order(box, ctx) if out is None else view.read(box, ctx, out)

    def memory(self, box: Box) -> int:
        return box.size * (self.dtype.itemsize + self.view.cast_bytes)

    def result_bytes(self, box: Box) -> int:
        return self.memory(box)

    def meaning(self) -> tuple[object, ...]:
        return ("held", str(self.dtype)) if self.content else (self.view.volume.meaning(), self.view.placement)

    def detail(self, box: Box) -> object:
        return array_checksum(self.view.read(box.shift(self.view.box.start), IOContext())) if self.content else None

    def _layout(self) -> tuple[Grid, Index]:
        chunks = self.view.chunks
        anchor = tuple(map(int.__sub__, chunks.anchor, self.view.box.start))
        return Grid(self.box, chunks.cell, anchor), (0,) * self.ndim


def spread_from(node: Node, box: Box) -> Box:
    """The box of a node that broadcasts to `box`. Any axes that the node has beyond those of `box` are whole."""
    ends = [(0, 1) if n == 1 else (a, b) for n, a, b in zip(node.shape, box.start, box.stop, strict=False)]
    ends += [(0, n) for n in node.shape[box.ndim :]]
    return Box((a for a, _ in ends), (b for _, b in ends))


def common_layout(nodes: Sequence[Node], spec: Spec) -> tuple[Grid, Index]:
    """The grid and the halo for a result of `spec`, whose elements come from the same places in these nodes."""
    cell, anchor, halo = [], [], []
    for axis, length in enumerate(spec.shape):
        own = [each for each in nodes if each.shape[axis] == length]
        own = [each for each in own if not each.is_held] or ([] if any(not each.is_held for each in nodes) else own)
        widest = max(own, key=lambda each: each.grid.cell[axis], default=None)
        cell.append(widest.grid.cell[axis] if widest else spec.chunks[axis])
        anchor.append(widest.grid.anchor[axis] if widest else 0)
        halo.append(max((each.halo[axis] for each in own), default=0))
    return Grid(Box.of(spec.shape), tuple(cell), tuple(anchor)), tuple(halo)


def with_whole_axes(grid: Grid, axes: Container[int]) -> Grid:
    sides = enumerate(zip(grid.cell, grid.anchor, grid.bounds.shape, strict=True))
    found = [(max(n, 1), 0) if axis in axes else (cell, anchor) for axis, (cell, anchor, n) in sides]
    return Grid(grid.bounds, tuple(cell for cell, _ in found), tuple(anchor for _, anchor in found))


def ordered(roots: Iterable[Node], is_leaf: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """One node of each key under the roots, with inputs before the nodes that read them."""
    found: dict[str, Node] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, is_ready = pending.pop()
        if is_ready or (node.key not in found and is_leaf(node)):
            found.setdefault(node.key, node)
        elif node.key not in found:
            pending += [(node, True), *((each, False) for each in reversed(node.inputs))]
    return list(found.values())


def compact(values: Values) -> Values:
    """The values without the repeats that broadcasting made."""
    return part_of(values, (slice(None if stride else 1) for stride in values.strides))


def part_of(values: Values, index: Iterable[Any]) -> Values:
    """A view by an item for each of the first axes. Unlike plain indexing, it never gives a scalar."""
    key: tuple[Any, ...] = (*index, ...)
    return np.asarray(values[key])


def is_uniform(values: Values) -> bool:
    """Whether it is one value broadcast, as what is read of absent chunks is."""
    return compact(values).size == 1 < values.size


def cell_shape(grid: Grid) -> Index:
    """The shape of a cell, cut to the grid's bounds."""
    return tuple(map(min, grid.cell, grid.bounds.shape))


def with_item(values: tuple[T, ...], axis: int, value: T) -> tuple[T, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def count(shape: Index, axes: Iterable[int]) -> int:
    return math.prod(shape[axis] for axis in axes)
