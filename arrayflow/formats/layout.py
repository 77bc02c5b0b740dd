"""How a chunked format turns cells into keys and chunks into bytes."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from arrayflow.errors import ArrayflowError, CorruptDataError
from arrayflow.formats.documents import Document
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Index
from arrayflow.stores import Buffer, Store

T = TypeVar("T")

PRIVATE = "_arrayflow"
"""The folder, inside an array's own, that holds its receipts, markers and scratch."""

MARK = f"{PRIVATE}/output.json"
"""The key of the object which says that a plan created the array, so that a later plan may write it."""


class ChunkCodec(ABC):
    __slots__ = ()

    @abstractmethod
    def decode(self, data: Buffer, spare: NDArray[Any] | None = None) -> NDArray[Any]:
        """A whole chunk, perhaps read-only. It may live in `spare`, bytes that the caller reuses."""

    @abstractmethod
    def decode_into(self, data: Buffer, out: NDArray[Any]) -> None:
        """Fill `out`, a chunk in C order."""

    @abstractmethod
    def encode(self, chunk: NDArray[Any]) -> Buffer: ...

    def decode_stack(self, encoded: Sequence[Buffer | None], stack: NDArray[Any]) -> list[bool]:
        """A fast path that decodes several chunks at once into `stack`, which is in C order.

        Returns for each chunk whether it was decoded. It never raises: the caller decodes the others one by one.
        """
        return [False] * len(stack)

    def encode_stack(self, stack: NDArray[Any], wanted: Sequence[bool]) -> list[Buffer | None]:
        """Like `decode_stack`: the bytes of some of the wanted chunks, and None for the rest."""
        return [None] * len(stack)


Fetch = Callable[[slice], tuple[Buffer, int]]
"""Gives a part of a shard, and the size of the whole."""


class Sharding(Protocol):
    """How the chunks of a shard, each known by a number, are packed into one object."""

    def numbers(self, cell: Index, length: int) -> Sequence[int]:
        """The numbers of `length` chunks along the last axis, starting with the chunk at `cell` of the array."""

    def spans(self, fetch: Fetch, wanted: Sequence[int] | None) -> dict[int, slice]:
        """The byte range of each stored chunk, by number: at least of those `wanted`, or of all if that is None.

        Raises ValueError if the shard's index is damaged.
        """

    def pack(self, chunks: Iterable[tuple[int, Buffer]], usual: int) -> Buffer:
        """Build a shard from numbered chunks. `usual` is a size in bytes that they rarely exceed together."""


class Layout(ABC):
    """How one array is stored. Cells and chunks have the axes of `inner`, so that a chunk is always in C order."""

    spec: Spec
    codec: ChunkCodec
    sharding: Sharding | None = None
    metadata_key: str
    encoding: str
    """Text that is equal for two layouts if each reads the other's objects correctly."""
    settings: str = ""
    """A hash of the codecs' settings, if those may decide what a chunk's bytes mean. `encoding` lacks them."""
    keeps_fill: bool = False
    """Whether all-fill chunks must be stored, because other readers would not agree on the fill value."""
    is_reversed: bool = False
    """Whether the first axis is the one that changes fastest in a chunk."""
    path: str = ""
    """The relative path from the folder with the metadata to the folder with the chunks."""
    resizable: bool = True
    read_only: str = ""
    """Why its chunks cannot be written, if they cannot."""

    @abstractmethod
    def key(self, cell: Index) -> str:
        """The key of the chunk or shard at `cell`."""

    def cell(self, key: str) -> Index | None:
        """The inverse of `key`, or None for a key that is no chunk's or shard's. It is not for hashed shards."""
        numbers = self.turned(tuple(map(int, re.findall(r"[0-9]+", key))))
        return numbers if len(numbers) == len(self.spec.shape) and self.key(numbers) == key else None

    @abstractmethod
    def reshape(self, document: Document, shape: Index) -> None:
        """Change the shape in the metadata."""

    def codec_at(self, cell: Index) -> ChunkCodec:
        """The codec for the chunk at `cell`."""
        return self.codec

    def objects(self, store: Store) -> Store:
        """The store through which the chunks of the array in `store` are read and written."""
        return store

    def home(self, store: Store) -> Store:
        """The folder with the metadata of the array in `store`."""
        for _ in self.path.split("/") if self.path else ():
            store = store.parent() or store
        return store

    def turned(self, values: tuple[T, ...]) -> tuple[T, ...]:
        """From the array's order of axes to that of `inner`, or back."""
        return values[::-1] if self.is_reversed else values

    @cached_property
    def inner(self) -> Spec:
        spec, turned = self.spec, self.turned
        shards = spec.shards and turned(spec.shards)
        return replace(spec, shape=turned(spec.shape), chunks=turned(spec.chunks), shards=shards)


@contextmanager
def parsing(url: str, way_out: str = "restore it from a copy") -> Iterator[None]:
    """Report any exception inside this block as damaged metadata at `url`."""
    try:
        yield
    except ArrayflowError as error:
        raise CorruptDataError(f"cannot read the metadata of {url}: {error}") from error
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CorruptDataError(f"cannot read the metadata of {url}: {str(cause)[:500]}; {way_out}") from error
