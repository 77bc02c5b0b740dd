"""An array on another grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np

from arrayflow.api.plan import Plan
from arrayflow.array.casting import cast
from arrayflow.array.specs import checked_dtype
from arrayflow.errors import ConfigError, suggest
from arrayflow.expr.broadcasting import unsharded
from arrayflow.expr.elementwise import astype
from arrayflow.expr.node import Node
from arrayflow.expr.resampling import MOST_AXES, Resample
from arrayflow.expr.slicing import Described
from arrayflow.formats.spec import Spec
from arrayflow.formats.units import in_one_unit, size_ratio, spelled_out
from arrayflow.geometry import Frame, Index
from arrayflow.geometry.affine import Affine
from arrayflow.geometry.axes import PerAxis, per_axis, real_numbers, whole_numbers
from arrayflow.plan.following import following
from arrayflow.plan.regridding import regridded, source_node
from arrayflow.plan.request import Destination, Options, Request, Source

_BOUNDARIES = ("constant", "nearest")
_LONGEST = 2**40


@following
def resample(
    source: Source,
    target: Destination | None = None,
    *,
    shape: PerAxis[int] | None = None,
    matrix: Sequence[Sequence[float] | float] | None = None,
    offset: PerAxis[float] | None = None,
    order: Literal[0, 1, 3] | None = None,
    boundary: Literal["constant", "nearest"] | None = None,
    cval: Any = None,
    **options: Unpack[Options],
) -> Plan:
    """Interpolate an array to another voxel size or shape, or through an affine matrix.

    Args:
        source: A path, URL, Array, Lazy, plan or NumPy array.
        target: Where to store the result. Leave it out to fuse this step into the next.
        shape: That of the result. With no matrix, the result covers the same space as the source.
        matrix: Maps an index of the result to one of the source, as in `scipy.ndimage.affine_transform`: a square
            matrix, its diagonal, or a homogeneous matrix. It is for all axes, or for those of space.
        offset: Is added to the source's index after the matrix.
        order: 0 for the nearest value, 1 for linear and 3 for cubic splines. By default 1, and 0 for labels.
        boundary: What lies beyond the source. By default "constant" with a matrix, and else "nearest".
        cval: The value beyond the source, for "constant". By default 0, or NaN if the source has missing values.
        options: `voxel_size` is that of the result. With neither `shape` nor `matrix`, it is what to resample to.

    Returns:
        A plan. Nothing is read or written until it runs.

    Example:
        >>> plan = af.plan.resample(np.array([0.0, 4.0]), "fine.zarr", voxel_size=0.5)
        >>> report = plan.run()
        >>> plan.output.read().tolist(), plan.output.translation
        ([0.0, 1.0, 3.0, 4.0], (-0.25,))
    """
    with Request(resample, options, target, source) as request:
        node = source_node(request, source)
        if not node.box.size or not node.ndim or node.dtype.kind not in "biuf":
            raise ConfigError(f"resample needs real numbers, but the source is {node.dtype} of shape {node.shape}")
        is_labels = options.get("kind", node.spec.kind) == "labels" or node.dtype.kind == "b"
        order = (0 if is_labels else 1) if order is None else order
        if order not in (0, 1, 3) or (is_labels and order):
            raise ConfigError("order is 0, 1 or 3, and only 0 for labels and booleans, which have no values in between")
        boundary = boundary or ("nearest" if matrix is None and offset is None else "constant")
        if boundary not in _BOUNDARIES:
            raise ConfigError(f"resample has no boundary={boundary!r}; {suggest(boundary, _BOUNDARIES)}")
        frame = node.spec.frame
        others = tuple(axis for axis in range(node.ndim) if axis not in frame.space)
        lengths = whole_numbers("shape", per_axis("shape", shape, frame.dims, node.shape, others), 1)
        units = per_axis("units", options.get("units"), frame.dims, frame.units, others)
        if matrix is None and offset is None:
            converted = _in_units(frame, units)
            affine, lengths = _scaling(
                node.shape, converted, None if shape is None else lengths, options.get("voxel_size")
            )
        else:
            affine = _given(matrix, offset, frame, others)
        affine = replace(affine, resized=tuple(axis for axis, n in enumerate(lengths) if n != node.shape[axis]))
        if len(affine.moving) > MOST_AXES or max(lengths) > _LONGEST:
            raise ConfigError(
                f"resample changes at most {MOST_AXES} axes, to at most 2**40 elements each; check its size"
            )

        node = astype(node, np.dtype("f4")) if node.dtype == "f2" else node
        wanted = node.dtype if options.get("dtype") is None else checked_dtype(options["dtype"])
        is_fractional = order and wanted.kind == "f"
        node = (
            astype(node, wanted) if not is_fractional and np.can_cast(node.dtype, wanted) and wanted != "f2" else node
        )
        dtype = np.promote_types(wanted, "f4") if is_fractional else node.dtype
        if np.ndim(cval):
            raise ConfigError(f"cval={cval!r} must be one number")
        beyond = cast(np.asarray((np.nan if node.has_gaps else 0) if cval is None else cval), dtype, "cval")[()]
        spec = unsharded(node.spec, shape=lengths, origin=(0,) * node.ndim, frame=_frame(node.spec, affine))
        spec = replace(spec.with_dtype(dtype), kind="labels" if is_labels and dtype.kind != "b" else spec.kind)
        if affine.moving:
            made: Node = Resample(node, affine, order, beyond if boundary == "constant" else None, spec)
        else:
            made = Described(astype(node, dtype), spec, node.place)
        frame = _in_units(spec.frame, per_axis("units", options.get("units"), frame.dims, spec.frame.units, others))
        sizes = real_numbers(
            "voxel_size", per_axis("voxel_size", options.get("voxel_size"), frame.dims, frame.voxel_size, others)
        )
        request.options = {name: value for name, value in options.items() if name not in ("voxel_size", "units")}
        return regridded(request, made, node, target, replace(frame, voxel_size=sizes))


def _in_units(frame: Frame, units: Sequence[str | None]) -> Frame:
    """The same places in other units. An axis that had none is only named."""
    if not all(isinstance(each, str | None) for each in units):
        raise ConfigError(f"units={units!r} must be names, such as 'micrometer'")
    unit_sized = replace(frame, voxel_size=(1.0,) * len(units))
    wanted = replace(unit_sized, units=tuple(each and spelled_out(each) for each in units))
    ratios = [size_ratio(unit_sized, axis, wanted, axis) for axis in range(len(units))]
    sizes, shifts = (tuple(np.multiply(each, ratios).tolist()) for each in (frame.voxel_size, frame.translation))
    return replace(wanted, voxel_size=sizes, translation=shifts)


def _scaling(old: Index, frame: Frame, shape: Index | None, voxel_size: Any) -> tuple[Affine, Index]:
    """The map that makes the result's first element start where the source's does, and the result's shape."""
    others = tuple(axis for axis in range(len(old)) if axis not in frame.space)
    if (shape is None) == (voxel_size is None):
        raise ConfigError("resample needs one of voxel_size=, shape= and matrix=; with matrix= it takes the others too")
    if shape is not None:
        scales = np.divide(old, shape)
    else:
        scales = np.divide(
            real_numbers("voxel_size", per_axis("voxel_size", voxel_size, frame.dims, frame.voxel_size, others)),
            frame.voxel_size,
        )
        if (scales <= 0).any():
            raise ConfigError(f"voxel_size={voxel_size!r} must have the signs of the source's, {frame.voxel_size}")
        shape = tuple(max(round(n / scale), 1) for n, scale in zip(old, scales.tolist(), strict=True))
    return Affine(np.diag(scales), (scales - 1) / 2, "zoom"), shape


def _given(matrix: Any, offset: Any, frame: Frame, others: Index) -> Affine:
    ndim, space = len(frame.dims), list(frame.space)
    try:
        given = np.ones(ndim) if matrix is None else np.array(matrix, float)
    except (TypeError, ValueError):
        raise ConfigError("matrix= must be rows of numbers, all of one length") from None
    shifts = np.array(real_numbers("offset", per_axis("offset", offset, frame.dims, [0] * ndim, others)))
    for axes in (list(range(ndim)), space):
        count, whole = len(axes), np.eye(ndim)
        is_homogeneous = given.shape == (count + 1,) * 2 and given[-1].tolist() == [0] * count + [1]
        if given.shape in ((count,), (count, count)):
            whole[np.ix_(axes, axes)] = given if given.ndim == 2 else np.diag(given)
            break
        if is_homogeneous or given.shape == (count, count + 1):
            if offset is not None:
                raise ConfigError("the last column of this matrix is its offset; leave offset= out")
            whole[np.ix_(axes, axes)], shifts[axes] = given[:count, :count], given[:count, count]
            break
    else:
        raise ConfigError(
            f"a matrix of shape {given.shape} does not suit {ndim} axes; give a square one, its diagonal, or a "
            "homogeneous one whose last row is 0, ..., 0, 1"
        )
    if not np.isfinite(whole).all() or not (abs(shifts) < _LONGEST).all() or abs(whole).max() > _LONGEST:
        raise ConfigError("the matrix and the offset must be finite numbers under 2**40")
    if np.linalg.matrix_rank(whole) < ndim:
        raise ConfigError(
            "the matrix is singular, so it would flatten the source; check it for a row or column of zeros"
        )
    return Affine(whole, shifts, "diagonal" if given.ndim == 1 else "matrix")


def _frame(source: Spec, affine: Affine) -> Frame:
    """The first element keeps its place. The axes of a rotated result are rotated, and have the true lengths."""
    frame, matrix = source.frame, affine.matrix
    start = np.add(frame.translation, (affine.offset + source.origin) * frame.voxel_size)
    sizes, units = np.diag(matrix) * frame.voxel_size, list(frame.units)
    if np.count_nonzero(matrix - np.diag(np.diag(matrix))):
        lengths, unit = in_one_unit(frame, affine.moving)
        steps = np.array(lengths)[:, None] * matrix
        products = steps.T @ steps
        # A shear corrects coordinates that were not true, so only a rotation tells the new voxel size.
        if (
            np.allclose(products, np.diag(np.diag(products)), atol=0.02 * np.diag(products)[list(affine.moving)].min())
            or not sizes.all()
        ):
            axes = list(affine.moving)
            sizes[axes] = np.sqrt(np.diag(products))[axes]
            start[axes] *= np.divide(lengths, frame.voxel_size)[axes]
            units = [unit if axis in axes and own else own for axis, own in enumerate(units)]
    return replace(frame, voxel_size=tuple(sizes.tolist()), translation=tuple(start.tolist()), units=tuple(units))
