"""What an array's axes are called, and where its elements lie in physical space."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from arrayflow.geometry.box import Index

Dims = tuple[str | None, ...]

_TIME = {"t", "time"}
_CHANNEL = {"c", "ch", "channel", "channels", "band"}


@dataclass(frozen=True, slots=True)
class Frame:
    """The element at absolute index `i` has its centre at `translation + i * voxel_size`."""

    dims: Dims
    voxel_size: tuple[float, ...]
    units: tuple[str | None, ...]
    translation: tuple[float, ...]
    roles: tuple[tuple[str, str], ...] = ()
    """The name and the role of each axis that is no space, though its name does not show that."""

    HASHED_AS = "Frame(dims={dims}, voxel_size={voxel_size}, units={units}, translation={translation})"

    @classmethod
    def plain(cls, ndim: int) -> Frame:
        return cls((None,) * ndim, (1.0,) * ndim, (None,) * ndim, (0.0,) * ndim)

    def take(self, axes: Iterable[int | None]) -> Frame:
        """The frame of those axes, where None stands for a new, plain axis."""
        axes = tuple(axes)
        return Frame(
            tuple(None if a is None else self.dims[a] for a in axes),
            tuple(1.0 if a is None else self.voxel_size[a] for a in axes),
            tuple(None if a is None else self.units[a] for a in axes),
            tuple(0.0 if a is None else self.translation[a] for a in axes),
            tuple(each for each in self.roles if each[0] in (self.dims[a] for a in axes if a is not None)),
        )

    def resample(self, steps: Index, offsets: Iterable[float]) -> Frame:
        """The frame in which index `i` is this frame's `offset + i * step`."""
        moved = zip(self.translation, offsets, self.voxel_size, strict=True)
        return replace(
            self,
            voxel_size=tuple(size * step for size, step in zip(self.voxel_size, steps, strict=True)),
            translation=tuple(shift + offset * size for shift, offset, size in moved),
        )

    def sized(self, sizes: Mapping[Any, tuple[float, str | None]]) -> Frame:
        """With the voxel size and unit that `sizes` has for an axis's name."""
        found = [
            sizes.get(dim, (size, unit)) for dim, size, unit in zip(self.dims, self.voxel_size, self.units, strict=True)
        ]
        return replace(self, voxel_size=tuple(each[0] for each in found), units=tuple(each[1] for each in found))

    def role(self, axis: int) -> str:
        """Whether an axis is "time", "channel", "space" or "other". Unless its file says so, that goes by its name."""
        dim = self.dims[axis] or ""
        usual = "time" if dim.lower() in _TIME else "channel" if dim.lower() in _CHANNEL else "space"
        return dict(self.roles).get(dim, usual)

    @property
    def space(self) -> Index:
        """The axes of space."""
        return tuple(axis for axis in range(len(self.dims)) if self.role(axis) == "space")
