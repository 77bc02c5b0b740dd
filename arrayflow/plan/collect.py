"""A table of the rows that a function finds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from arrayflow.api.plan import Plan
from arrayflow.errors import ConfigError
from arrayflow.expr.calling import Call, checked_resources, listed_files
from arrayflow.geometry.axes import PerAxis, find_region, per_axis, whole_numbers
from arrayflow.identity.encoding import Named
from arrayflow.ops.tables.collect import Collect
from arrayflow.plan.following import following
from arrayflow.plan.map_blocks import aligned
from arrayflow.plan.request import Options, Request, Source
from arrayflow.plan.tables import check_table_options, parquet_target, table_frame, tabulating
from arrayflow.stores import Location


@following
def collect(
    fn: Callable[..., Any],
    source: Source | Sequence[Source],
    target: Location,
    *,
    halo: PerAxis[int] = 0,
    coordinates: Sequence[str] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    setup: Callable[[], Any] | None = None,
    depends_on: Location | Sequence[Location] | None = None,
    resources: Mapping[str, Any] | None = None,
    version: str | int | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Write one Parquet table of the rows that a function finds in each block, such as detected spots.

    Args:
        fn: Gets a block with its halo, one for each source. It returns a dict of columns, a DataFrame, a list of dicts,
            an array with a row of coordinates for each find, or None. Coordinates are indices into what it got.
        source: A path, URL, Array, Lazy or plan, or a list of several with one shape.
        target: The path or URL of the table. It has absolute coordinates, and is sorted by them.
        halo: How far the function looks around a find. It ends at the array's edge, and rows in it are dropped.
        coordinates: The columns that hold the coordinates, one for each axis. By default the names of the axes, or
            "axis_0", "axis_1" and so on.
        kwargs: As for `map_blocks`.
        setup: As for `map_blocks`.
        depends_on: As for `map_blocks`.
        resources: As for `map_blocks`.
        version: As for `map_blocks`.

    Returns:
        A plan. Once it has run, its `output` is a pyarrow Table.

    Example:
        >>> plan = af.plan.collect(np.argwhere, np.array([[0, 0, 7], [5, 0, 0]]), "spots.parquet", dims="yx")
        >>> report = plan.run()
        >>> plan.output.select(["y", "x"]).to_pydict()
        {'y': [0, 1], 'x': [2, 0]}
    """
    given: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    files = listed_files(depends_on)
    with Request(collect, options, target, *given, *files) as request:
        check_table_options(request, target)
        inputs = aligned([request.source(each) for each in given])
        view, frame = inputs[0], table_frame(request, inputs[0])
        per, ndim = request.per(frame.dims), view.box.ndim
        halos = whole_numbers("halo", per_axis("halo", halo, frame.dims, [0] * ndim, per), 0)
        if not view.box.size or len(per) == ndim or any(halos[axis] for axis in per):
            raise ConfigError("collect needs some elements, an axis that is not in per=, and no halo along those in it")
        usual = [dim or f"axis_{axis}" for axis, dim in enumerate(frame.dims)]
        names = per_axis("coordinates", coordinates, frame.dims, usual, per)
        if len(set(names)) < ndim or not all(isinstance(name, str) for name in names):
            raise ConfigError(f"coordinates={coordinates!r} must name a column of its own for each axis")
        call, stores = Call.of(fn, len(inputs), kwargs or {}, setup, version), request.files(files)
        region, mask = find_region(options.get("region"), view.box, frame.dims), request.mask(view.box, view.frame)
        operation = Collect(
            **request.common(),
            sources=(*inputs, mask.view) if mask else inputs,
            table=parquet_target(request, target, view),
            region=region,
            parameters=Named(
                kwargs=call,
                halo=halos,
                per=per,
                coordinates=(frame, names),
                region=None if region == view.box else region,
                mask=mask and mask.parameters,
                depends_on=[file.url for file in stores],
            ),
            files=stores,
            resources=checked_resources(resources),
            scratch_use="kept",
            inputs=inputs,
            mask=mask,
            call=call,
            halo=halos,
            per=per,
            frame=frame,
            names=names,
        )
        return tabulating(request, operation)
