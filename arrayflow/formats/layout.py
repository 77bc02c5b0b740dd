"""How a chunked format turns cells into keys and chunks into bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from arrayflow.formats.spec import Spec
from arrayflow.geometry import Index
from arrayflow.stores import Buffer

PRIVATE = "_arrayflow"
"""The folder, inside an array's own, that holds its receipts, markers and scratch."""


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
        """Fill those chunks of a stack in C order that go quicker together, and say which. It raises nothing."""
        return [False] * len(stack)

    def encode_stack(self, stack: NDArray[Any], wanted: Sequence[bool]) -> list[Buffer | None]:
        """Like `decode_stack`: the bytes of some of the wanted chunks, and None for the rest."""
        return [None] * len(stack)


class Sharding(Protocol):
    """How the chunks of a shard, numbered in C order, are packed into one object."""

    @property
    def index_span(self) -> slice: ...

    def spans(self, index: Buffer, size: int) -> dict[int, slice]:
        """Where each chunk that is present lies in a shard of `size` bytes."""

    def pack(self, chunks: Iterable[tuple[int, Buffer]], usual: int) -> Buffer:
        """The shard of these chunks, which come in order, and mostly take no more than `usual` bytes together."""


class Layout(ABC):
    spec: Spec
    codec: ChunkCodec
    sharding: Sharding | None
    metadata_key: str

    keeps_fill: bool
    """Whether all-fill chunks must be stored, because other readers would not agree on the fill value."""

    encoding: str
    """Equal for two layouts if each reads the other's objects correctly."""

    @abstractmethod
    def key(self, cell: Index) -> str: ...
