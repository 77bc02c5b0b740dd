"""A surface mesh for each labelled object."""

from __future__ import annotations

import os
from typing import Annotated, Unpack

from arrayflow.api.plan import Plan
from arrayflow.array.commit import require_conditions
from arrayflow.array.interpreting import as_stored
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.formats.documents import read_document
from arrayflow.formats.precomputed.meshes import info_document
from arrayflow.formats.spec import Hashing
from arrayflow.geometry import Frame, Index
from arrayflow.geometry.axes import cell_shape, find_region, whole_numbers
from arrayflow.identity.encoding import Named
from arrayflow.ops.meshing.operation import Meshing
from arrayflow.ops.meshing.placing import placement, xyz_axes
from arrayflow.ops.meshing.surfaces import LONGEST_NODE, Surfaces, libraries
from arrayflow.ops.meshing.target import FOLDER, MeshTarget, stored_shard_bits
from arrayflow.plan.following import following
from arrayflow.plan.request import Options, Request, Source
from arrayflow.plan.tables import refuse_array_options, table_frame, tabulating
from arrayflow.plan.value_types import CommandDefault
from arrayflow.stores import Location, Store

_NODE, _LARGEST_NODE = 128, 1024
_SHARD_VOXELS, _USUAL_SHARD_BITS, _MOST_SHARD_BITS, _MINISHARD_BITS = 2**23, 12, 20, 8


@following
def mesh(
    labels: Source,
    target: Annotated[Location | None, CommandDefault(None)] = None,
    *,
    simplify: int = 8,
    levels: int | None = None,
    shard_bits: int | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Make a closed surface for each labelled object, in Neuroglancer's sharded multi-resolution format.

    Vertices are x, y and z in nanometres, or in the labels' own voxel size if that has no unit of length. After an edit
    of the labels, a rerun simplifies only the objects that changed. It needs the extra `mesh`.

    Args:
        labels: Integer labels on three axes, where 0 is no object. Any other axis must have one element.
        target: The path or URL of the meshes' folder. Leave it out to add them to the labels' precomputed volume.
        simplify: The finest level has about this many times fewer triangles than marching cubes gives. With 1 it has
            them all. It keeps more where the surface would otherwise move by over a voxel or two.
        levels: The most levels of detail. By default, a large object gets as many as it needs.
        shard_bits: The meshes lie in up to `2 ** shard_bits` files. By default there is one for each 8 million voxels,
            up to 4,096.
        options: `chunks` is the size of the pieces that Neuroglancer loads, 128 voxels along each axis by default.
            `dims`, `voxel_size`, `units` and `translation` replace those of the labels. The other options that
            describe a new array are refused.

    Returns:
        A plan. Once it has run, its `output` maps each id to a mesh with `vertices` and `faces`.

    Example:
        >>> labels = np.zeros((8, 8, 8), "uint8")
        >>> labels[2:6, 2:6, 1:4] = 7
        >>> plan = af.plan.mesh(labels, "meshes", voxel_size=10, units="nm", simplify=1)
        >>> report = plan.run()
        >>> list(plan.output), plan.output[7].vertices.max(0).round().tolist()
        ([7], [35.0, 55.0, 55.0])
    """
    with Request(mesh, options, target, labels) as request:
        libraries()
        refuse_array_options(request, "meshes", allowed={"chunks"})
        view = as_stored(request.source(labels))
        if view.dtype.kind not in "biu":
            raise ConfigError(f"mesh needs integer labels, but these are {view.dtype}; convert them with astype()")
        if options.get("per") is not None:
            raise ConfigError("mesh takes no per=; give it one time or channel at a time")
        frame = table_frame(request, view)
        axes = xyz_axes(view.box.shape, frame)
        voxel_size, first_centre = placement(view, frame, axes)
        surfaces = _surfaces(request, view, frame, axes, voxel_size, simplify, levels)
        volume = _volume(request, view) if target is None else None
        store = _store(request, target, volume)
        hashing = Hashing("murmurhash3_x86_128", 0, _MINISHARD_BITS, _shard_bits(shard_bits, store, view))
        info = info_document(hashing, voxel_size, first_centre)
        region, mask = find_region(options.get("region"), view.box, frame.dims), request.mask(view.box, view.frame)
        operation = Meshing(
            **request.common(),
            sources=(view, mask.view) if mask else (view,),
            table=MeshTarget(store, view.box, bool(options.get("overwrite")), info=info, volume=volume),
            region=region,
            parameters=Named(
                chunks=surfaces.node,
                voxel_size=voxel_size,
                simplify=surfaces.simplify,
                levels=surfaces.levels,
                shard_bits=hashing.shard_bits,
                axes=axes,
                region=None if region == view.box else region,
                mask=mask and mask.parameters,
            ),
            scratch_use="kept",
            inputs=(view,),
            mask=mask,
            surfaces=surfaces,
            axes=axes,
        )
        return tabulating(request, operation)


def _surfaces(
    request: Request,
    view: View,
    frame: Frame,
    axes: Index,
    voxel_size: tuple[float, ...],
    simplify: int,
    levels: int | None,
) -> Surfaces:
    given, usual = request.options.get("chunks"), (_NODE,) * view.box.ndim
    chunks = usual if given is None else cell_shape("chunks", given, frame.dims, view.box.shape, usual)
    if max(node := tuple(chunks[axis] for axis in axes)) > _LARGEST_NODE:
        raise ConfigError(f"the chunks of meshes are at most {_LARGEST_NODE} voxels long; give smaller chunks=")
    most = (LONGEST_NODE // max(node)).bit_length()
    count = most if levels is None else min(whole_numbers("levels", [levels], 1)[0], most)
    return Surfaces(node, voxel_size, whole_numbers("simplify", [simplify], 1)[0], count)


def _volume(request: Request, labels: View) -> Store:
    """The precomputed volume that the labels are a whole scale of."""
    volume = labels.volume
    if not isinstance(volume, StoredVolume) or volume.spec.format != "precomputed" or labels.box != volume.spec.box:
        raise ConfigError("only a whole precomputed volume can hold its own meshes; give a folder as the target")
    if any(request.options.get(name) is not None for name in ("dims", "voxel_size", "units", "translation")):
        raise ConfigError("meshes inside a volume must lie where its voxels do; give a target, or no coordinates")
    store = volume.home
    named = (read_document(store, "info") or {}).get("mesh", FOLDER)
    if named != FOLDER and store.names(str(named)) and not request.options.get("overwrite"):
        raise ConfigError(
            f"{store.url} already has meshes, in {named!r}; give a target, or pass overwrite=True to point it to the "
            "new ones"
        )
    return store


def _store(request: Request, target: Location | None, volume: Store | None) -> Store:
    if volume is not None:
        (store := volume.child(FOLDER, durable=request.options.get("durable", True))).check_writable()
    elif isinstance(target, str | os.PathLike):
        store = request.store(target)
    else:
        raise ConfigError(f"the target of mesh is a path or URL, not {type(target).__name__}")
    require_conditions(store, "a folder of meshes", "write it to another store")
    return store


def _shard_bits(given: int | None, store: Store, labels: View) -> int:
    """Meshes that are there keep their shards, though the labels have grown."""
    if given is None:
        usual = min(((labels.box.size - 1) // _SHARD_VOXELS).bit_length(), _USUAL_SHARD_BITS)
        return usual if (stored := stored_shard_bits(store)) is None else stored
    if (bits := whole_numbers("shard_bits", [given], 0)[0]) > _MOST_SHARD_BITS:
        raise ConfigError(f"shard_bits={bits} is over the limit of {_MOST_SHARD_BITS}")
    return bits
