"""What lies under a view: values at stored indices, which count from zero."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.digest import checksum
from arrayflow.array.trace import Trace
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame, Ranges
from arrayflow.stores import Store, Version


class Volume(ABC):
    spec: Spec
    url: str

    identity: str
    """Names the volume in receipts."""

    store: Store | None = None
    """Where its bytes are, if they are in a store."""

    @abstractmethod
    def read(self, ranges: Ranges, out: NDArray[Any], trace: Trace) -> None:
        """Fill `out`, and note in `trace` the version of each object that it came from."""

    @abstractmethod
    def keys(self, ranges: Ranges) -> Iterable[str]:
        """The objects that hold those elements."""

    @abstractmethod
    def versions(self, keys: Iterable[str]) -> dict[str, Version]: ...

    @property
    def encoding(self) -> str:
        """Whatever, besides the bytes of its objects, decides its values."""
        return ""

    @property
    def read_overhead(self) -> int:
        """The most memory that a read of one object takes, beside its result."""
        return 2 * self.spec.chunk_bytes


class HeldVolume(Volume):
    """A copy of a NumPy array, which travels with the plan that uses it."""

    def __init__(self, data: NDArray[Any]) -> None:
        self.spec = Spec.plain("numpy", data.shape, data.dtype, (1,) * data.ndim, Frame.plain(data.ndim))
        self._data = np.array(data, self.spec.dtype, order="C")
        content = repr(data.tolist()).encode() if data.dtype.hasobject else self._data.tobytes()
        self.url = "<NumPy array>"
        self.identity = checksum(f"{data.shape} {self.spec.dtype} {checksum(content)}".encode())

    def read(self, ranges: Ranges, out: NDArray[Any], trace: Trace) -> None:
        out[...] = self._data[as_slices(ranges)]

    def keys(self, ranges: Ranges) -> Iterable[str]:
        return ()

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return {}


def as_slices(ranges: Iterable[range]) -> tuple[Any, ...]:
    return (*(slice(r.start, r.stop, r.step) for r in ranges), ...)
