"""Makes an object's fragments with zmesh and Draco: those of level 0 from labels, and coarser ones from those.

Simplifying never moves a vertex on a node's face. So neighbouring fragments meet exactly, whichever task made them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import require
from arrayflow.formats.precomputed.meshes import LATTICE, Level, Mesh, joined
from arrayflow.geometry import Index

LONGEST_NODE = 2**14
"""In voxels. Across a longer node, the lattice could no longer tell the vertices of marching cubes apart."""

_FEWEST_FACES = 64  # Fewer would flatten a small object.
_WORTH_A_LEVEL = 2**13  # the bytes of an object's coarsest level, above which it gets another
_MOST_STRETCH = 8
_MOST_ERROR = 128  # zmesh's measure, for voxels of length 1. It keeps a surface within about 1.5 voxels.


def libraries() -> tuple[ModuleType, ModuleType]:
    return require("zmesh", "mesh", "Making meshes"), require("DracoPy", "mesh", "Making meshes")


@dataclass(frozen=True, slots=True)
class Surfaces:
    """The settings of meshing. All tuples and arrays have the axes x, y and z."""

    node: Index  # the voxels of a node of level 0
    voxel_size: tuple[float, ...]
    simplify: int
    levels: int

    def marched(self, labels: NDArray[Any]) -> Iterator[tuple[int, Mesh]]:
        """Each object's surface between the centres of these voxels, which begin at the first corner of a node."""
        mesher = libraries()[0].Mesher((1, 1, 1))
        mesher.mesh(np.array(labels, order="F"))  # One order, since it decides that of the triangles.
        is_mirrored = np.prod(self.voxel_size) < 0
        for number in sorted(mesher.ids()):
            found = mesher.get(number)
            mesher.erase(number)
            points = np.rint(found.vertices.astype(float) * LATTICE / self.node)
            yield number, Mesh(points, found.faces[:, ::-1] if is_mirrored else found.faces)

    def fragment(self, marched: Mesh) -> bytes:
        simpler = self._simplified(marched, self.simplify)
        return _encoded(_on_lattice(simpler, np.zeros(3, int), np.full(3, LATTICE)))

    def coarser(self, finest: Level) -> list[Level]:
        """The levels after the first. Each has about a quarter of the triangles of the one before."""
        levels = [finest]
        while len(levels) < self.levels and _size(levels[-1]) > _WORTH_A_LEVEL:
            families = defaultdict[Index, list[Index]](list)
            for position in sorted(levels[-1]):
                families[tuple(n // 2 for n in position)].append(position)
            level = {
                parent: _encoded(joined([self._octant(child, levels[-1][child]) for child in children]))
                for parent, children in families.items()
            }
            levels.append(level)
        return levels[1:]

    def _octant(self, position: Index, fragment: bytes) -> Mesh:
        """A fragment as a part of its parent's. Neuroglancer needs each triangle of that to lie in one octant."""
        found = libraries()[1].decode(fragment)
        points, faces = self._simplified(Mesh(found.points, found.faces), 4)
        is_upper, middle = np.array(position) % 2, (LATTICE + 1) // 2
        halved = Mesh((points + is_upper * LATTICE) / 2, faces)
        return _on_lattice(halved, is_upper * middle, np.where(is_upper, LATTICE, middle))

    def _simplified(self, mesh: Mesh, factor: int) -> Mesh:
        if (factor := min(factor, len(mesh.faces) // _FEWEST_FACES)) < 2:
            return mesh
        zmesh, extent = libraries()[0], np.abs(self.voxel_size) * self.node
        # zmesh takes only halves of whole numbers, and knows no voxel size here.
        scale = np.rint(np.minimum(extent / extent.min(), _MOST_STRETCH)) / 2
        voxel = np.prod(LATTICE * scale / self.node) ** (1 / 3)
        given = zmesh.Mesh((mesh.vertices * scale).astype(np.float32), mesh.faces.astype(np.uint32))
        # A new mesher each time, since the result would otherwise depend on what it has simplified before.
        found = zmesh.Mesher((1, 1, 1)).simplify(given, factor, _MOST_ERROR * voxel**2, min_error=0)
        return Mesh(found.vertices / scale, found.faces)


def _on_lattice(mesh: Mesh, low: NDArray[Any], high: NDArray[Any]) -> Mesh:
    """With whole numbers as vertices, of which only those on the mesh's open edges lie on the faces of that box.

    No two vertices fall together, since joining fragments by position would then pinch the surface.
    """
    faces, count = mesh.faces.astype(np.int64), len(mesh.vertices)
    # Around an inner vertex, each neighbour comes once before it in a triangle and once after.
    is_inner = np.bincount(faces.ravel(), (faces[:, [1, 2, 0]] - faces[:, [2, 0, 1]]).ravel(), count) == 0
    points = np.rint(mesh.vertices).astype(np.int64)
    inner = np.clip(points[is_inner], low + 1, high - 1)
    inwards = np.where(inner[:, 0] < (low[0] + high[0]) // 2, 1, -1)
    while True:
        keys = inner @ [1, 2**16, 2**32]
        order = np.argsort(keys, kind="stable")
        if not len(repeats := order[1:][keys[order[1:]] == keys[order[:-1]]]):
            break
        inner[repeats, 0] += inwards[repeats]
    points[is_inner] = inner
    return Mesh(points, faces)


def _encoded(mesh: Mesh) -> bytes:
    return bytes(libraries()[1].encode(mesh.vertices.astype(np.uint32), mesh.faces.astype(np.uint32)))


def _size(level: Level) -> int:
    return sum(map(len, level.values()))
