"""The graph of touching fragments, and objects merged from it."""

from __future__ import annotations

from typing import Any, Unpack

from arrayflow.api.array import Array, view_of
from arrayflow.api.plan import Plan, only_step
from arrayflow.array.interpreting import as_stored, as_values
from arrayflow.array.naming import fitted_to
from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.formats.parquet import libraries
from arrayflow.geometry.axes import find_region, real_numbers
from arrayflow.identity.encoding import Named
from arrayflow.ops.lookup import LaterLookup
from arrayflow.ops.relabel import Relabelling
from arrayflow.ops.tables.agglomerate import Agglomerate
from arrayflow.ops.tables.contacts import RegionGraph
from arrayflow.plan.following import following
from arrayflow.plan.relabel import relabelling_plan
from arrayflow.plan.request import Destination, Options, Request, Source
from arrayflow.plan.tables import check_table_options, parquet_target, table_beside, tabulating
from arrayflow.runtime.table import ParquetTarget
from arrayflow.stores import Location


@following
def region_graph(
    fragments: Source,
    target: Location,
    *,
    affinities: Source | None = None,
    boundaries: Source | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Write a Parquet table of the pairs of fragments that touch, with their contact area and mean affinity.

    Args:
        fragments: Integer labels on up to three axes, where 0 is no fragment.
        target: The path or URL of the table. Its columns are `a`, `b`, `area` and `affinity`, with `a < b`.
        affinities: A channel for each axis, with the affinity of each element to the one before it on that axis.
            Floats lie from 0 to 1, and uint8 or uint16 count as fractions of their largest value.
        boundaries: In place of those: how likely each element is to be a boundary, on the same scale. The affinity of
            two neighbours is then 1 minus the larger of their values.

    Returns:
        A plan. Once it has run, its `output` is a pyarrow Table.

    Example:
        >>> plan = af.plan.region_graph(np.array([1, 1, 2, 3]), "edges.parquet", boundaries=np.array([0, 0, 0.25, 1]))
        >>> report = plan.run()
        >>> plan.output.to_pydict()
        {'a': [1, 2], 'b': [2, 3], 'area': [1, 1], 'affinity': [0.75, 0.0]}
    """
    with Request(region_graph, options, target, fragments, affinities, boundaries) as request:
        check_table_options(request, target)
        return _graph_plan(request, RegionGraph, fragments, target, affinities, boundaries)


@following
def agglomerate(
    fragments: Source,
    target: Destination | None = None,
    *,
    threshold: float,
    affinities: Source | None = None,
    boundaries: Source | None = None,
    table: Location | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Merge touching fragments into objects, the pair with the highest mean affinity first.

    The result is that of the whole volume at once, for any blocks. An object has the lowest id among its fragments.
    Of pairs with equal means, the one that touches through the lowest pair of fragment ids merges first.

    Args:
        fragments: Integer labels on up to three axes, where 0 is no fragment. Each must be in one piece.
        target: Where to store the objects. Leave it out, and give `table`, to fuse them into the next step.
        threshold: The lowest mean affinity that still merges, from 0 to 1. A rerun with another reuses the graph.
        affinities: As for `region_graph`.
        boundaries: As for `region_graph`.
        table: Where to keep the Parquet table of each `fragment` and its `object`. By default, the target's path with
            ".parquet" added.

    Returns:
        A plan. Nothing is read or written until it runs.

    Example:
        >>> walls = np.array([0, 0, 0.25, 1])
        >>> plan = af.plan.agglomerate(np.array([1, 1, 2, 3]), "objects.zarr", boundaries=walls, threshold=0.5)
        >>> report = plan.run()
        >>> plan.output.read().tolist()
        [1, 1, 1, 3]
    """
    with Request(agglomerate, options, target, fragments, affinities, boundaries, table) as request:
        libraries()
        if not 0 <= (least := real_numbers("threshold", [threshold])[0]) <= 1:
            raise ConfigError(f"threshold={threshold} is a mean affinity, from 0 to 1; for uint8, divide it by 255")
        table = table_beside(target, table, "agglomerate keeps a table of the fragments")
        merging = only_step(
            _graph_plan(request, Agglomerate, fragments, table, affinities, boundaries, threshold=least)
        )
        assert isinstance(merging, Agglomerate)
        assert isinstance(merging.table, ParquetTarget)
        labels = merging.inputs[0]
        lookup = LaterLookup(merging.table.store, None, labels.dtype, "zero")
        return relabelling_plan(request, labels, target, Relabelling(lookup, None, merging))


def _graph_plan(
    request: Request,
    kind: type[RegionGraph],
    fragments: Source,
    table: Location,
    affinities: Source | None,
    boundaries: Source | None,
    **own: Any,
) -> Plan:
    view = as_stored(request.source(fragments))
    if view.dtype.kind not in "iu" or not view.box.size or not 0 < sum(n > 1 for n in view.box.shape) <= 3:
        raise ConfigError(
            f"fragments are integer labels on up to three axes, but these are {view.dtype} of shape {view.box.shape}; "
            "convert them with astype(), or pick one time and channel"
        )
    if request.options.get("per") is not None:
        raise ConfigError(f"{request.name} takes no per=; give it one time or channel at a time")
    if (affinities is None) == (boundaries is None):
        raise ConfigError(f"{request.name} needs either affinities= or boundaries=")
    if boundaries is not None:
        weights = [fitted_to(as_values(request.view(boundaries, "boundaries")), view.box.shape, view.frame.dims)]
    else:
        assert affinities is not None
        weights = _channels(as_values(request.view(affinities, "affinities")), view)
    if weights[0].box.shape != view.box.shape:
        raise ConfigError(f"the boundaries have shape {weights[0].box.shape}, but the fragments {view.box.shape}")
    if weights[0].dtype.kind != "f" and weights[0].dtype not in ("?", "u1", "u2"):
        raise ConfigError(
            f"affinities and boundaries are floats, uint8 or uint16, not {weights[0].dtype}; convert them"
        )
    inputs = view, *(each.move_to(view.box.start) for each in weights)
    region, mask = (
        find_region(request.options.get("region"), view.box, view.frame.dims),
        request.mask(view.box, view.frame),
    )
    operation = kind(
        **request.common(),
        **own,
        sources=(*inputs, mask.view) if mask else inputs,
        table=parquet_target(request, table, view, request.name * (kind is Agglomerate)),
        region=region,
        parameters=Named(region=region, boundaries=boundaries is not None, mask=mask and mask.parameters),
        scratch_use="kept",
        inputs=inputs,
        mask=mask,
        has_boundaries=boundaries is not None,
    )
    return tabulating(request, operation)


def _channels(affinities: View, fragments: View) -> list[View]:
    """The affinities along each axis of the fragments."""
    shape, ndim = affinities.box.shape, fragments.box.ndim
    axis = next((axis for axis in range(len(shape)) if affinities.frame.role(axis) == "channel"), 0)
    own = fragments.box.shape
    has_channel = len(shape) == ndim and own[axis] == 1  # as a precomputed volume has
    others = [each for each in range(ndim) if not (has_channel and each == axis)]
    space = [each for each in others if own[each] > 1 or fragments.frame.role(each) == "space"]
    if shape != (*(own[each] for each in others[:axis]), len(space), *(own[each] for each in others[axis:])):
        raise ConfigError(
            f"the affinities have shape {shape}, but fragments of shape {own} need one channel of that shape "
            "for each axis"
        )
    numbers = [space.index(each) if each in space else 0 for each in range(ndim)]
    keys = [(*[slice(None)] * axis, slice(n, n + 1) if has_channel else n) for n in numbers]
    channels = [view_of(Array(affinities)[key]) for key in keys]
    names = channels[0].frame.dims
    if names != fragments.frame.dims and None not in names and set(names) == set(fragments.frame.dims):
        raise ConfigError(f"the affinities lie on {names} and the fragments on {fragments.frame.dims}; transpose one")
    return channels
