"""How a chunked format turns cells into keys and chunks into bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

from arrayflow.formats.spec import Spec
from arrayflow.geometry import Index
from arrayflow.stores import Buffer

PRIVATE = "_arrayflow"
"""The folder, inside an array's own, that holds its receipts, markers and scratch."""


class ChunkCodec(Protocol):
    def decode(self, data: Buffer, spare: NDArray[Any] | None = None) -> NDArray[Any]:
        """A whole chunk, perhaps read-only. It may live in `spare`, bytes that the caller reuses."""

    def decode_into(self, data: Buffer, out: NDArray[Any]) -> None:
        """Fill `out`, a chunk in C order."""

    def encode(self, chunk: NDArray[Any]) -> Buffer: ...


class Sharding(Protocol):
    """How the chunks of a shard, numbered in C order, are packed into one object."""

    @property
    def index_span(self) -> slice: ...

    def spans(self, index: Buffer, size: int) -> dict[int, slice]:
        """Where each chunk that is present lies in a shard of `size` bytes."""

    def pack(self, chunks: Mapping[int, Buffer]) -> bytes: ...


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
