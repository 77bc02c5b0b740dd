"""Labels that are looked up in a table which an earlier step writes."""

from __future__ import annotations

import base64
import threading
from collections.abc import Iterable

import numpy as np

from arrayflow.array.io_context import IOContext
from arrayflow.array.view import View
from arrayflow.array.volume import Volume
from arrayflow.errors import CorruptDataError, NotFoundError
from arrayflow.expr.node import Need, Node, Read, Reader, Values, compact
from arrayflow.formats.parquet import read_table
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Frame, Grid, Index, Ranges
from arrayflow.identity.encoding import checksum, digest
from arrayflow.runtime.table import ParquetTarget
from arrayflow.stores import ABSENT, Version

_loaded: dict[str, tuple[object, Values, Values]] = {}
_lock = threading.Lock()


class LookupVolume(Volume):
    """A table of old ids in order and their new ones. It has no elements, and only takes part in receipts.

    A key stands for the ids that a task looked up, and its version for what they became. So when the table changes,
    only the blocks that hold a changed id run again.
    """

    is_keyed_by_reads = True

    def __init__(self, table: ParquetTarget) -> None:
        self._table, self.spec = table, Spec.plain("zarr3", (1,), np.dtype(np.uint64), (1,), Frame.plain(1))
        self.url, self.identity = f"<the ids in {table.url}>", digest("lookup", table.identity)

    def load(self, ranges: Ranges, out: Values, ctx: IOContext) -> None:
        out[...] = 0

    def look_up(self, ids: Values, ctx: IOContext) -> Values:
        """The new id for each of the sorted uint64 ones, or 0."""
        from numcodecs import zstd

        found = self._found(ids)
        key = base64.b64encode(zstd.compress(np.diff(ids, prepend=np.uint64(0)), 1)).decode()
        ctx.saw(self.identity, versions := {key: checksum(found.data)}, versions)
        return found

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        from numcodecs import zstd

        def version(key: str) -> Version:
            try:
                return checksum(self._found(np.frombuffer(zstd.decompress(base64.b64decode(key)), "u8").cumsum()).data)
            except (NotFoundError, CorruptDataError):
                return ABSENT

        return {key: version(key) for key in keys}

    def _found(self, ids: Values) -> Values:
        """A process holds the last table that it has used."""
        stamp = self._table.versions(self._table.keys())
        with _lock:
            if _loaded.get(self.identity, (None,))[0] != stamp:
                _loaded.clear()
                old, new = (each.to_numpy().astype(np.uint64) for each in read_table(self._table.store).columns)
                _loaded[self.identity] = stamp, np.append(old, np.uint64(0)), np.append(new, np.uint64(0))
            _, old, new = _loaded[self.identity]
        places = np.searchsorted(old[:-1], ids)
        return np.where(old[places] == ids, new[places], np.uint64(0))


class LookedUp(Node):
    name = "look up"
    depends_on_shape = False

    def __init__(self, labels: Node, table: View, spec: Spec) -> None:
        super().__init__([labels, Read(table)], spec=spec, fill=0 if labels.fill == 0 else None)

    def needs(self, box: Box) -> list[Need]:
        return [(0, box)]

    def compute(self, box: Box, read: Reader) -> Values:
        from arrayflow.kernels import lookup

        labels, table = compact(read(0, box)), self.inputs[1]
        assert isinstance(table, Read)
        assert isinstance(table.view.volume, LookupVolume)
        ids = lookup.distinct(labels)
        new = np.insert(table.view.volume.look_up(ids, read.ctx) if len(ids) else ids, 0, 0).astype(self.dtype)
        found: Values = new[lookup.places(labels, ids)]
        return found if found.shape == box.shape else np.broadcast_to(found, box.shape)

    def memory(self, box: Box) -> int:
        return box.size * (2 * self.dtype.itemsize + 12)

    def _layout(self) -> tuple[Grid, Index]:
        return self.inputs[0].grid, self.inputs[0].halo
