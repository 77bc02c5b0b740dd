"""A parameter as a Zarr array, which is written once and whose chunks have checksums."""

from __future__ import annotations

import base64
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.commit import commit
from arrayflow.array.io_context import IOContext
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.buffers import aligned
from arrayflow.checkpoint.leaves import EXTRA_TYPES, bits_type
from arrayflow.errors import CorruptDataError
from arrayflow.formats.compression import Compression, parse_compression
from arrayflow.formats.documents import Document, dump_document
from arrayflow.formats.layout import Layout
from arrayflow.formats.nodes import new_array
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Frame, Grid, Index
from arrayflow.identity.encoding import checksum
from arrayflow.stores import Buffer, Store

_SUM_BYTES = 8
_SPARE = 2**27  # for the chunks of one parameter that are in flight


class _Fixed(StoredVolume):
    """An array whose folder belongs to one save, so there is no need to check whether it has been replaced."""

    def stored_shape(self) -> Index:
        return self.spec.shape


@dataclass(frozen=True)
class Parameter:
    """`entry` is its description in the index, and `home` the folder of the save."""

    home: Store
    entry: Mapping[str, Any]

    @property
    def shape(self) -> Index:
        return tuple(self.entry["shape"])

    @property
    def grid(self) -> Grid:
        return Grid.over(Box.of(self.shape), tuple(self.entry["chunks"]))

    def describe(self) -> None:
        document = self._metadata[1]
        if self.entry["dtype"] in EXTRA_TYPES:  # As Zarr's extensions name them, and TensorStore reads them.
            document = document | {"data_type": self.entry["dtype"], "fill_value": "0x" + "00" * self._bits.itemsize}
        commit(self.home.child(self.entry["path"]), "zarr.json", dump_document(document), IOContext(threads=1))

    def write(self, box: Box, values: NDArray[Any]) -> dict[str, str]:
        """Write a box of the parameter, and return the checksums of the chunks that lie wholly inside the box."""
        self._view.write(box, values, ctx := IOContext(spare=_SPARE))
        stamps, grid = ctx.stored[self._view.volume.identity], self.grid
        keys = (self._key(position) for position in grid.restrict(box).positions() if box.contains(grid.box(position)))
        return {key: str(stamps[key].checksum)[: 2 * _SUM_BYTES] for key in keys}

    def checksums(self, known: Mapping[str, str]) -> str:
        """The checksums of all chunks, in C order and base64. Chunks that several hosts wrote are read back for it."""
        store = self.home.child(self.entry["path"])
        sums = (known.get(key) or checksum(store.get(key).data)[: 2 * _SUM_BYTES] for key in self._keys())
        return base64.b64encode(bytes.fromhex("".join(sums))).decode()

    def read(self, box: Box) -> NDArray[Any]:
        sums, counts = base64.b64decode(self.entry["checksums"]), self.grid.cells.shape

        def inspect(key: str, data: Buffer | None) -> None:
            number = 0
            for index, count in zip(key.split("/")[1:], counts, strict=True):
                number = number * count + int(index)
            if data is None or not checksum(data).startswith(
                sums[number * _SUM_BYTES : (number + 1) * _SUM_BYTES].hex()
            ):
                problem = "is missing" if data is None else "does not match its checksum"
                raise CorruptDataError(f"{self._view.volume.url}/{key} {problem}")

        ctx = IOContext(spare=_SPARE)
        ctx.inspect = inspect
        return self._view.read(box, ctx, aligned(box.size * self._bits.itemsize).view(self._bits).reshape(box.shape))

    @property
    def _bits(self) -> np.dtype[Any]:
        return bits_type(self.entry["dtype"])

    @functools.cached_property
    def _metadata(self) -> tuple[Layout, Document]:
        return _metadata(self.shape, self._bits, self.grid.cell, parse_compression(self.entry["compression"]))

    @functools.cached_property
    def _view(self) -> View:
        store = self.home.child(self.entry["path"])
        return View.of(_Fixed(store, self._metadata[0], writable=True, strict=True))

    def _key(self, position: Index) -> str:
        return self._metadata[0].key(position)

    def _keys(self) -> Iterable[str]:
        return map(self._key, self.grid.positions())


def compression_entry(chosen: Compression | None) -> dict[str, Any] | None:
    """The compression as it is stored in the index, in a form that `parse_compression` takes."""
    own = {"cname": chosen.cname, "shuffle": chosen.shuffle} if chosen and chosen.name == "blosc" else {}
    return None if chosen is None else {"name": chosen.name, "level": chosen.level, **own}


@functools.lru_cache(1024)  # A model has few different shapes, and zarr takes milliseconds for each.
def _metadata(
    shape: Index, dtype: np.dtype[Any], chunks: Index, compression: Compression | None
) -> tuple[Layout, Document]:
    fill, frame = np.zeros((), dtype)[()], Frame.plain(len(shape))
    spec = Spec("zarr3", shape, dtype, chunks, None, fill, compression, (0,) * len(shape), frame)
    layout, documents = new_array(spec, {}, "a parameter")
    return layout, documents["zarr.json"]
