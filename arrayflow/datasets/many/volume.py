"""One variable whose values lie in many files."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.files import explained, reread_values, values_checksum
from arrayflow.array.interpreting import about_values
from arrayflow.array.io_context import IOContext
from arrayflow.array.specs import derive_spec
from arrayflow.array.volume import Volume
from arrayflow.datasets.many.recoding import decode
from arrayflow.errors import ConflictError
from arrayflow.formats.files import netcdf
from arrayflow.formats.files.reader import REQUEST_BYTES, Entry
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Index, Ranges
from arrayflow.identity.encoding import digest
from arrayflow.stores import ABSENT, Store, Version
from arrayflow.stores.concurrency import for_each
from arrayflow.stores.reading import ObjectFile


class Piece(NamedTuple):
    name: str  # of the file
    version: Version  # at which it had this entry
    entry: Entry


class FilesVolume(Volume):
    """The files cut it into a grid of cells, each of which is like a stored object.

    A cell's key is its first index, and its version covers its file's version and its extent. So a task is stale if
    one of its files changes or comes to lie elsewhere, and not if files are added in other places.
    """

    store: Store

    def __init__(
        self,
        folder: Store,
        path: str,
        url: str,
        spec: Spec,
        edges: list[list[int]],
        pieces: dict[Index, Piece],
        decodes: bool,
    ) -> None:
        """
        Args:
            path: that of the variable in each file.
            edges: for each axis, the index at which each cell starts, and then the axis's length.
            pieces: by the cell's first index. A cell with none holds the fill value.
            decodes: whether it holds the values that the files' numbers stand for, in place of those numbers.
        """
        self.store, self.url, self.spec = folder.child("*"), url, spec
        self.identity = digest("files", folder.identity, path)
        self._folder, self._path, self._edges, self._pieces, self._decodes = folder, path, edges, pieces, decodes

    @property
    def encoding(self) -> str:
        return f"{self.spec.dtype} {self.spec.frame.dims} {self.spec.fill_value} {self._decodes}"

    @property
    def file_lengths(self) -> Index:
        return tuple(math.gcd(*edges) if len(edges) > 2 else 0 for edges in self._edges)

    @property
    def cast_bytes(self) -> int:
        return 2 * self.spec.dtype.itemsize + 10 if self._decodes else 0

    @property
    def read_overhead(self) -> int:
        return 3 * self.spec.chunk_bytes + (REQUEST_BYTES if self.store.read_concurrency > 1 else 0)

    def load(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        def read(cell: tuple[tuple[int, slice], ...]) -> None:
            ctx.check()
            start = tuple(first for first, _ in cell)
            places: tuple[Any, ...] = tuple(place for _, place in cell)
            own, part = (
                tuple(indices[place] for indices, place in zip(ranges, places, strict=True)),
                out[(*places, ...)],
            )
            if piece := self._pieces.get(start):
                version = self._read(piece, start, own, part, ctx)
            else:
                part[...], version = self.spec.fill_value, ABSENT
            checksums = {_key(start): values_checksum(own, part, "C")} if ctx.takes_checksums else {}
            ctx.saw(self.identity, {_key(start): self._version(start, version)}, checksums)

        cells = list(self._cells(ranges))
        held = self.read_overhead + self.cast_bytes * out.size // max(len(cells), 1)
        # On a disk, more threads than the engine's own would only wait for HDF5's lock.
        for_each(
            read,
            cells,
            ctx.concurrency(self.store.read_concurrency, len(cells), held) if self.store.read_concurrency > 1 else 1,
        )

    def keys(self, ranges: Ranges) -> Iterable[str]:
        return [_key(tuple(first for first, _ in cell)) for cell in self._cells(ranges)]

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        if "" in (keys := list(keys)):  # The first release read only the first file, and knew it by this key.
            return {"": self._folder.head(min(piece.name for piece in self._pieces.values())).version}
        starts = {key: tuple(map(int, key.split(","))) for key in keys}
        files = self._folder.versions({self._pieces[start].name for start in starts.values() if start in self._pieces})
        return {
            key: self._version(start, files[self._pieces[start].name] if start in self._pieces else ABSENT)
            for key, start in starts.items()
        }

    def reread(self, key: str, noted: str, ctx: IOContext) -> bool:
        return reread_values(self, noted, ctx)

    def lies_in(self, folder: Store) -> bool:
        inside = f"{folder.url.rstrip('/')}/"
        if not (folder.holds(self._folder) or self._folder.holds(folder)):
            return False
        return any(f"{self._folder.locate(piece.name)}/".startswith(inside) for piece in self._pieces.values())

    def _read(self, piece: Piece, start: Index, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> Version:
        """A file has the same values all along a dimension that its variable lacks."""
        store, entry, dims = self._folder.child(piece.name), piece.entry, self.spec.frame.dims
        local = [range(r.start - first, r.stop - first, r.step) for r, first in zip(ranges, start, strict=True)]
        lacking = len(dims) - len(entry.dims)
        with explained(store):
            file = ObjectFile(store)
            if file.version != piece.version:
                entry = self._present(file, entry)
            reader = netcdf.reader_of(entry)
            is_direct = not lacking and reader.spec.dtype == out.dtype and not self._decodes
            stored = out if is_direct else np.empty(out.shape[lacking:], reader.spec.dtype)
            ctx.count("bytes_read", reader.read(file, tuple(local[lacking:]), stored, 1))
        if not is_direct:
            out[...] = decode(stored, entry, out.dtype) if self._decodes else stored
        return file.version

    def _present(self, file: ObjectFile, old: Entry) -> Entry:
        group, _, name = self._path.rpartition("/")
        new = netcdf.contents(file, group).variables.get(name)
        if (
            not new
            or (new.dims, new.shape) != (old.dims, old.shape)
            or not (self._decodes or (new.dtype, about_values(new.attrs)) == (old.dtype, about_values(old.attrs)))
        ):
            raise ConflictError(
                f"{name} in {file.store.url} has another shape or packing than it had; open the files again"
            )
        return new

    def _cells(self, ranges: Ranges) -> Iterator[tuple[tuple[int, slice], ...]]:
        """For each cell that `ranges` touch and each axis: the cell's first index, and its place among the indices."""

        def along(indices: range, edges: list[int]) -> Iterator[tuple[int, slice]]:
            done = 0
            while done < len(indices):
                number = bisect.bisect_right(edges, indices[done])
                stop = bisect.bisect_left(indices, edges[number])
                yield edges[number - 1], slice(done, stop)
                done = stop

        return itertools.product(*map(along, ranges, self._edges))

    def _version(self, start: Index, file: Version) -> Version:
        if len(start) != len(self._edges):
            return ABSENT
        numbers = [bisect.bisect_left(edges, first) for edges, first in zip(self._edges, start, strict=True)]
        bounds = [edges[number : number + 2] for edges, number in zip(self._edges, numbers, strict=True)]
        if any(len(own) < 2 or own[0] != first for own, first in zip(bounds, start, strict=True)):
            return ABSENT
        return digest(self._pieces[start].name if start in self._pieces else None, file, bounds)[:20]


def _key(start: Index) -> str:
    return ",".join(map(str, start))


def spec_of(entry: Entry, dims: tuple[str, ...], shape: Index, dtype: np.dtype[Any], fill: Any) -> Spec:
    """Its chunks follow from one file, so that a target's do not change as files are added."""
    own = netcdf.reader_of(entry).spec
    chunks = own.chunks if own.keeps_chunks else derive_spec(replace(own, dtype=dtype), {}).chunks
    spec = replace(own, chunks=chunks).take((*[None] * (len(dims) - len(entry.dims)), *range(len(entry.dims))))
    frame = replace(spec.frame, dims=dims)
    return replace(spec, shape=shape, dtype=dtype, fill_value=fill, frame=frame, keeps_chunks=True, is_revised=True)
