"""Where the meshes of an array lie in Neuroglancer's space."""

from __future__ import annotations

from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.formats.ome import usual_order
from arrayflow.formats.units import nanometers
from arrayflow.geometry import Frame, Index


def xyz_axes(shape: Index, frame: Frame) -> Index:
    """The axes that are x, y and z. Where their names do not say, x is the last."""
    space = [axis for axis in usual_order(frame) if frame.role(axis) == "space"]
    while len(space) > 3 and (flat := [axis for axis in space if shape[axis] == 1]):
        space.remove(flat[0])
    if len(space) != 3 or not all(shape) or any(n > 1 for axis, n in enumerate(shape) if axis not in space):
        raise ConfigError(
            f"meshes need labels on three axes of space, but these have the shape {shape} and the axes {frame.dims}; "
            "pick one time and channel, or name the axes with dims="
        )
    return tuple(reversed(space))


def placement(labels: View, frame: Frame, axes: Index) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Along those axes: the size of a voxel, and the centre of the first. Lengths are in nanometres."""
    units = [nanometers(frame.units[axis] or "") or 1 for axis in axes]
    sizes = tuple((frame.voxel_size[axis] or 1) * unit for axis, unit in zip(axes, units, strict=True))
    centres = [
        frame.translation[axis] * unit + labels.box.start[axis] * size
        for axis, unit, size in zip(axes, units, sizes, strict=True)
    ]
    if labels.volume.spec.format == "precomputed" and labels.volume.store and frame == labels.frame:
        # Neuroglancer puts a corner of voxel 0 of each scale at zero, and knows of no translation there.
        own = labels.volume.spec.frame
        for number, axis in enumerate(axes):
            if (stored := labels.map.axes[axis]) is not None:
                centres[number] += (own.voxel_size[stored] / 2 - own.translation[stored]) * units[number]
    return sizes, tuple(centres)
