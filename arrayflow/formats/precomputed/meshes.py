"""Neuroglancer's sharded multi-resolution meshes: the `info`, the manifest of an object, and a reader.

An object's surface is cut into the nodes of an octree. A node of level `k` is `2**k` times as long as one of level 0.
Its part of the surface is a fragment: a Draco mesh whose vertices are whole numbers from 0 to `LATTICE` across the
node. In a shard, an object's fragments lie just before its manifest. Axes are x, y and z.
"""

from __future__ import annotations

import gzip
import itertools
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import ConfigError, CorruptDataError, NotFoundError, require
from arrayflow.formats.documents import Document, read_document
from arrayflow.formats.precomputed.morton import Morton, checked_hashing
from arrayflow.formats.precomputed.rules import SHARDING_TYPE
from arrayflow.formats.precomputed.shards import PrecomputedSharding
from arrayflow.formats.spec import Hashing
from arrayflow.geometry import Index
from arrayflow.stores import Store

TYPE = "neuroglancer_multilod_draco"
LATTICE = 2**16 - 1
SHARD = re.compile(r"[0-9a-f]+\.shard")
_ANY_ID = Morton((2**21,) * 3)

Level = dict[Index, bytes]
"""The encoded fragments of one level of detail, by the position of their node."""


class Mesh(NamedTuple):
    """The surface of one object."""

    vertices: NDArray[Any]
    """One row of x, y and z for each vertex."""
    faces: NDArray[Any]
    """The numbers of each triangle's vertices, anticlockwise as seen from outside."""


def info_document(hashing: Hashing, voxel_size: Sequence[float], first_centre: Sequence[float]) -> Document:
    """Positions are stored as voxel indices, which float32 holds exactly, and the transform makes them physical."""
    encodings = {"minishard_index_encoding": "gzip", "data_encoding": "raw"}
    return {
        "@type": TYPE,
        "vertex_quantization_bits": LATTICE.bit_length(),
        "transform": np.column_stack([np.diag(voxel_size), first_centre]).ravel().tolist(),
        "lod_scale_multiplier": 1,
        "sharding": {"@type": SHARDING_TYPE, **hashing._asdict(), **encodings},
    }


def sharding(hashing: Hashing, gzips_index: bool = True) -> PrecomputedSharding:
    return PrecomputedSharding(_ANY_ID, hashing, gzips_index)


def encoded(levels: Sequence[Level], node_shape: Index, grid_origin: Index, detail: float) -> tuple[bytes, int]:
    """An object's fragments and then its manifest, and the length of the fragments. `detail` is that of level 0."""
    fragments, listings = list[bytes](), []
    for level in levels:
        positions = sorted(level, key=_z_order)
        fragments += map(level.__getitem__, positions)
        listings.append(np.array([(*each, len(level[each])) for each in positions], "<u4").T)
    count = len(levels)
    manifest = [
        np.array([*node_shape, *grid_origin], "<f4"),
        np.array(count, "<u4"),
        np.array([*(detail * 2**k for k in range(count)), *[0] * 3 * count], "<f4"),  # scales, and vertex offsets
        np.array(list(map(len, levels)), "<u4"),
        *listings,
    ]
    return b"".join([*fragments, *(each.tobytes() for each in manifest)]), sum(map(len, fragments))


def _z_order(position: Index) -> int:
    return sum((n >> bit & 1) << (3 * bit + axis) for axis, n in enumerate(position) for bit in range(n.bit_length()))


class Meshes(Mapping[int, Mesh]):
    """The stored meshes, by object id. `meshes[id]` reads the finest level of one, in physical units."""

    def __init__(self, store: Store) -> None:
        self._store, info = store, read_document(store, "info")
        if info is None:
            raise NotFoundError(f"there are no meshes at {store.url}; check the path, or run the plan first")
        try:
            settings = info["sharding"]
            if info["@type"] != TYPE or settings.get("data_encoding", "raw") not in ("raw", "gzip"):
                raise KeyError("@type")
            self._sharding = sharding(checked_hashing(settings), settings.get("minishard_index_encoding") == "gzip")
            self._is_gzipped = settings.get("data_encoding") == "gzip"
            self._transform = np.array(info["transform"], float).reshape(3, 4)
            self._lattice = 2 ** int(info["vertex_quantization_bits"]) - 1
        except (KeyError, ValueError, TypeError, AttributeError):
            raise ConfigError(f"{store.url} holds no sharded multi-resolution meshes; make them with mesh") from None

    def __iter__(self) -> Iterator[int]:
        return (number for shard in self.shards() for number in shard)

    def __len__(self) -> int:
        return sum(map(len, self.shards()))

    def __contains__(self, number: object) -> bool:
        return self._find(number) is not None

    def __getitem__(self, number: int) -> Mesh:
        return self.read(number)

    def __repr__(self) -> str:
        return f"<Meshes {self._store.url}>"

    def shards(self) -> Iterator[dict[int, int]]:
        """For each shard: the bytes that each of its objects takes, by id."""
        for key in filter(SHARD.fullmatch, self._store.names()):
            ends = sorted((span.stop, number) for number, span in self._spans(key, None).items())
            start = 16 << self._sharding.hashing.minishard_bits, 0
            yield {number: end - before for (before, _), (end, number) in itertools.pairwise([start, *ends])}

    def level_sizes(self, number: int) -> list[int]:
        """The bytes of each of an object's levels of detail, the finest first."""
        return [int(listing[3].sum()) for listing in self._manifest(number)[-1]]

    def read(self, number: int, level: int = 0) -> Mesh:
        """An object's mesh at that level of detail, where 0 is the finest and -1 the coarsest."""
        draco = require("DracoPy", "mesh", "Reading meshes")
        key, end, (shape, origin, *offsets), listings = self._manifest(number)
        if not -len(listings) <= level < len(listings):
            raise ConfigError(f"the object {number} has {len(listings)} levels of detail, and no level {level}")
        level %= len(listings)
        start = end - sum(int(each[3].sum()) for each in listings[level:])
        data, parts = self._store.get(key, slice(start, start + int(listings[level][3].sum()))).data, []
        for (*position, size), stop in zip(listings[level].T, listings[level][3].cumsum(), strict=True):
            try:
                found = draco.decode(bytes(data[stop - size : stop])) if size else None
            except Exception as error:
                raise self._damaged(key, error) from error
            if found is not None:
                inside = np.asarray(found.points, float) / self._lattice
                parts.append(Mesh(origin + offsets[level] + shape * 2**level * (position + inside), found.faces))
        vertices, faces = joined(parts)
        return Mesh(vertices @ self._transform[:, :3].T + self._transform[:, 3], faces)

    def _find(self, number: object) -> tuple[str, slice] | None:
        if not isinstance(number, numbers.Integral) or not 0 <= int(number) < 2**64:
            return None
        key = self._sharding.key(int(number))
        span = self._spans(key, [int(number)]).get(int(number)) if self._store.head(key).version else None
        return span and (key, span)

    def _manifest(self, number: int) -> tuple[str, int, NDArray[Any], list[NDArray[Any]]]:
        """The shard, where the fragments end, the node's shape, origin and offsets, and each level's fragments."""
        if (found := self._find(number)) is None:
            raise KeyError(number)
        key, span = found
        try:
            data = self._store.get(key, span).data
            words = np.frombuffer(gzip.decompress(data) if self._is_gzipped else data, "<u4")
            count = int(words[6])
            vectors = np.concatenate([words[:6], words[7 + count : 7 + 4 * count]]).view("<f4").reshape(2 + count, 3)
            lengths, rest = 4 * words[7 + 4 * count : 7 + 5 * count].astype(int), words[7 + 5 * count :].astype(int)
            if lengths.sum() != len(rest):
                raise ValueError("a manifest has the wrong length")
        except (ValueError, IndexError, OSError, EOFError) as error:
            raise self._damaged(key, error) from error
        listings = [each.reshape(4, -1) for each in np.split(rest, lengths.cumsum()[:-1])]
        return key, span.start, vectors.astype(float), listings

    def _spans(self, key: str, wanted: list[int] | None) -> dict[int, slice]:
        def fetch(span: slice | None) -> tuple[bytes, int]:
            entry = self._store.get(key, span)
            return entry.data, entry.size

        try:
            return self._sharding.spans(fetch, wanted)
        except ValueError as error:
            raise self._damaged(key, error) from error

    def _damaged(self, key: str, error: Exception) -> CorruptDataError:
        return CorruptDataError(f"{self._store.locate(key)} is damaged ({error}); verify the plan, and run it again")


def joined(parts: Sequence[Mesh]) -> Mesh:
    """One mesh, in which the vertices that the parts share are one."""
    starts = itertools.accumulate((len(each.vertices) for each in parts), initial=0)
    faces = np.concatenate([np.empty((0, 3), int), *(each.faces + n for each, n in zip(parts, starts, strict=False))])
    points = np.concatenate([each.vertices for each in parts]) if parts else np.empty((0, 3))
    order = np.lexsort(points.T)
    is_new = np.concatenate([[True], (points[order[1:]] != points[order[:-1]]).any(1)])[: len(order)]
    renumbered = np.empty(len(order), np.uint32)
    renumbered[order] = is_new.cumsum() - 1
    return Mesh(points[order[is_new]], renumbered[faces])
