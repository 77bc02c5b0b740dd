"""What lies under a view: values at stored indices, which count from zero."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.cache import Cache, read_cached
from arrayflow.array.io_context import IOContext
from arrayflow.array.masked import is_masked, with_nodata
from arrayflow.array.patches import Edit, Patch, as_slices
from arrayflow.errors import ConfigError, UnwritableError
from arrayflow.formats.conventions import FILL
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Dims, Frame, Grid, Index, Ranges
from arrayflow.geometry.estimates import Costs
from arrayflow.identity.encoding import checksum, digest
from arrayflow.stores import Store, Version

if TYPE_CHECKING:
    from arrayflow.array.view import Part, View

MOST_NESTING = 32

Order = Literal["C", "F"]
Change = Callable[[tuple[slice, ...], NDArray[Any]], NDArray[Any]]
"""Gets where a piece lies in a selection and its values, and gives the new ones."""


class Sink(Protocol):
    """An array that takes edits of its chunks."""

    def apply(self, edits: Iterable[Edit], ctx: IOContext) -> None: ...


class Volume(ABC):
    spec: Spec
    url: str

    identity: str
    """Names the volume in receipts."""

    store: Store | None = None
    """Where its bytes are, if they are in a store."""

    inputs: tuple[View, ...] = ()
    """The views that it is made from, if it stores nothing itself."""
    cache: Cache | None = None
    is_join = False
    """Whether it is a concatenation, whose inputs may differ in their attributes."""
    is_resampled = False
    """Whether it shows its one input on another grid, which its frame describes."""
    notes_versions = False
    """Whether it stores nothing, but notes versions of its own in receipts, which say how a read was put together."""
    is_computed = False
    """Whether an expression or a user's function gives its values, so that its inputs' attributes are not its own."""
    is_intermediate = False
    """Whether a plan stores it in scratch, only for its own later steps."""
    is_keyed_by_reads = False
    """Whether each read has a key of its own, so that `keys` of a part of it are not among those that it noted."""
    is_known_by_position = False
    """Whether receipts name it by its place among the inputs, since its identity changes with its content."""
    attributes: Mapping[str, Any] = {}
    """Those of a source file, or those that a stored array takes from the group around it."""
    notes: Sequence[str] = ()
    """What its file holds that it leaves out, for `af.open` to warn of."""
    stored_dims: Dims = ()
    """The names by which its attributes know its axes, if it was opened with others."""

    def read(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        """Fill `out`, and note in `ctx` the version of each object that it came from."""
        if self.cache is None:
            self.load(ranges, out, ctx)
        else:
            read_cached(self, self.cache, ranges, out, ctx)

    @abstractmethod
    def load(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        """`read`, past the cache."""

    def keys(self, ranges: Ranges) -> Iterable[str]:
        """The objects that hold those elements."""
        return ()

    def holds_only_fill(self, ranges: Ranges, ctx: IOContext) -> bool:
        """Whether those elements are known to be fill without reading any chunk. If so, a read is noted in `ctx`."""
        return False

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return {}

    def reread(self, key: str, noted: str, ctx: IOContext) -> bool:
        """Repeat the read that noted this checksum for `key`, and say whether it gives the same one now."""
        return False

    def confirm(self, ranges: Ranges | None = None, ctx: IOContext | None = None) -> None:  # noqa: B027
        """Raise if those elements, by default all, no longer exist. It asks the store once for each `ctx`."""

    def present_shape(self) -> Index:
        """The shape that it would have if it were opened now."""
        return self.spec.shape

    def forget(self) -> None:  # noqa: B027
        """Drop the versions that it remembers."""

    def under(self, ranges: Ranges) -> list[Part]:
        """What those elements take of the inputs, at most."""
        return []

    def check_writable(self) -> None:
        raise ConfigError(f"{self.url} can only be read; copy it to Zarr with af.plan.copy, and write there")

    def write(self, ranges: Ranges, data: NDArray[Any], ctx: IOContext) -> None:
        """Callers of this and the next two call `check_writable` first."""
        sinks: dict[Sink, list[Edit]] = {}
        for sink, edit in self.edits(ranges, Patch.of(data)):
            sinks.setdefault(sink, []).append(edit)
        for sink, edits in sinks.items():
            sink.apply(edits, ctx)

    def edits(self, ranges: Ranges, patch: Patch) -> Iterator[tuple[Sink, Edit]]:
        """What writing `patch` does to each chunk."""
        return iter(())

    def update(self, ranges: Ranges, change: Change, token: str, ctx: IOContext) -> None:
        """Replace each object's piece by `change` of it, once for each `token`."""
        raise UnwritableError(f"{self.url} cannot be updated; update a slice of it, or use af.transaction()")

    @property
    def described_by(self) -> Volume:
        """The volume whose attributes are this one's."""
        return self.inputs[0].volume.described_by if len(self.inputs) == 1 and not self.is_computed else self

    @property
    def is_movable(self) -> bool:
        """Whether a copy of it in another process on this machine reads the same values, at the same cost."""
        return self.cache is None and (self.store.is_shared if self.store else bool(self.inputs) or self.is_computed)

    @property
    def order(self) -> Order:
        return "C"

    @property
    def read_grid(self) -> Grid:
        """The cells that it takes the same work to read a part of as to read whole, in stored indices."""
        return Grid.over(Box.of(self.spec.shape), self.spec.chunks)

    def cost(self, ranges: Ranges) -> Costs:
        """What a read takes of the inputs of a volume that is computed."""
        return {}

    @property
    def axes_in_a_file(self) -> Sequence[int]:
        """The axes along which a chunk's neighbours are in the same file, the nearest first."""
        return ()

    @property
    def file_lengths(self) -> Index:
        """Where it lies in many files: on each axis, a length that divides every file's, or 0 if one file spans it."""
        return (0,) * len(self.spec.shape)

    @property
    def cast_bytes(self) -> int:
        """The memory that a read takes for each element, beside its result."""
        return 0

    @property
    def encoding(self) -> str:
        """Describes how stored bytes become values, such as the codec and the chunk shape. It is hashed."""
        return ""

    def meaning(self, own: Container[str] = ()) -> tuple[object, ...]:
        """The part of a plan's fingerprint that describes this volume. Receipts track its objects' versions.

        If its identity is in `own`, it is the plan's target, and its URL is left out.
        """
        return self.identity in own or self.identity, self.encoding

    def lies_in(self, folder: Store) -> bool:
        """Whether deleting `folder` would take any of it."""
        return self.store is not None and folder.holds(self.store)

    @property
    def read_overhead(self) -> int:
        """The most memory that a read of one object takes, beside its result."""
        return 2 * self.spec.chunk_bytes


class HeldVolume(Volume):
    """A copy of a NumPy array, which travels with the plan that uses it."""

    def __init__(self, data: NDArray[Any]) -> None:
        if is_masked(data):
            data, nodata = with_nodata(data)
            self.attributes = {FILL: nodata}
        self.spec = Spec.plain("numpy", data.shape, data.dtype, (1,) * data.ndim, Frame.plain(data.ndim))
        self._data = np.array(data, self.spec.dtype, order="C")
        content = repr(data.tolist()).encode() if data.dtype.hasobject else self._data.tobytes()
        self.url = "<NumPy array>"
        self.identity = checksum(f"{data.shape} {self.spec.dtype} {checksum(content)}".encode())

    def load(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        out[...] = self._data[as_slices(ranges)]

    @property
    def is_movable(self) -> bool:
        return True


class DerivedVolume(Volume):
    """Values that come from other views whenever they are read."""

    def __init__(self, what: str, spec: Spec, inputs: Iterable[View], detail: object = None) -> None:
        self.spec, self.inputs = replace(spec, shards=None, hashing=None), tuple(inputs)
        self.depth: int = 1 + max(getattr(view.volume, "depth", 0) for view in self.inputs)
        if self.depth > MOST_NESTING:
            raise ConfigError(
                f"views nest at most {MOST_NESTING} deep; store this one with af.plan.copy, and go on there"
            )
        first = self.inputs[0].volume.url
        self.url = f"<{what} of {first}{', ...' * (len(self.inputs) > 1)}>"
        self._detail = what, detail

    @cached_property
    def identity(self) -> str:  # type: ignore[override]
        return digest(self._detail, [(v.volume.identity, v.volume.encoding, v.placement, v.box) for v in self.inputs])

    def meaning(self, own: Container[str] = ()) -> tuple[object, ...]:
        return self._detail, [(view.volume.meaning(), view.placement, view.box) for view in self.inputs]

    @property
    def order(self) -> Order:
        return self.inputs[0].volume.order

    @property
    def read_overhead(self) -> int:
        return max(view.volume.read_overhead for view in self.inputs)
