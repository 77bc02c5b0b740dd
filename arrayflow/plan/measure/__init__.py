"""A table with a row for each labelled object."""

from __future__ import annotations

import os
from typing import Unpack

from arrayflow.array.commit import require_conditions
from arrayflow.array.naming import lined_up
from arrayflow.array.specs import SpecOptions, derive_spec
from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.formats.parquet import libraries
from arrayflow.geometry.axes import cell_shape, find_region
from arrayflow.plan.measure.columns import Columns
from arrayflow.plan.measure.operation import Measure
from arrayflow.plan.request import Options, Request, Source
from arrayflow.runtime.plan import Plan
from arrayflow.runtime.table import TableTarget, TableVolume
from arrayflow.stores import Location

_COORDINATES = ("dims", "voxel_size", "units", "translation")


def measure(labels: Source, target: Location, *, intensity: Source | None = None, **options: Unpack[Options]) -> Plan:
    """Write a Parquet table with each label's size, box and centroid, in the order of the labels. 0 is no object.

    Args:
        target: becomes a folder of Parquet files, which pandas and pyarrow read as one table.
        intensity: an array of the labels' shape, whose mean, min, max and std in each object are added.
        options: `dims`, `voxel_size`, `units` and `translation` replace those of the labels. With `per`, each index
            has rows of its own.
    """
    with Request(measure, options, target, labels, intensity) as request:
        libraries()
        for name in {*SpecOptions.__annotations__, "like", "attrs"} - set(_COORDINATES):
            if options.get(name) is not None:
                raise ConfigError(f"{name}= describes an array, but measure writes a table; leave it out")
        if not isinstance(target, str | os.PathLike):
            raise ConfigError(f"the target of measure is a path or URL, not {type(target).__name__}")
        view = request.source(labels)
        if view.dtype.kind not in "biu":
            raise ConfigError(f"measure needs integer labels, but these are {view.dtype}; convert them with astype()")
        per = request.per(view.frame.dims)
        if not view.box.size or len(per) == view.box.ndim:
            raise ConfigError(f"labels of shape {view.box.shape} have nothing to measure, with {len(per)} axes in per=")
        inputs = [view]
        if intensity is not None:
            inputs = lined_up([view, request.view(intensity, "intensity")])
            if inputs[1].box.shape != view.box.shape or inputs[1].dtype.kind not in "biuf":
                raise ConfigError(
                    f"intensity must be real numbers of shape {view.box.shape}, but is {inputs[1].dtype} of shape "
                    f"{inputs[1].box.shape}; pick one channel, or the level that was labelled"
                )
            inputs[1] = inputs[1].move_to(view.box.start)
        given = {name: options.get(name) for name in _COORDINATES[1:] if options.get(name) is not None}
        frame = derive_spec(view.spec, {**given, "format": "zarr3"}).frame if given else view.frame
        store = request.store(target)
        require_conditions(store, "a table", "write it to another store")
        out = TableTarget(
            View.of(TableVolume(store, view.spec)), view.box.start, {}, overwrite=bool(options.get("overwrite"))
        )
        region, mask = find_region(options.get("region"), view.box, frame.dims), request.mask(view.box, view.frame)
        columns = Columns(frame, per, region, view.dtype, inputs[1].dtype if intensity is not None else None)
        operation = Measure(
            **request.common(),
            sources=(*inputs, mask.view) if mask else tuple(inputs),
            targets=(out,),
            region=region,
            parameters=(frame, per, None if region == view.box else region, len(inputs), mask and mask.parameters),
            scratch_use="kept",
            inputs=tuple(inputs),
            mask=mask,
            columns=columns,
        )
        request.check(operation.sources, [out])
        block = options.get("block")
        operation.tile(block and cell_shape("block", block, frame.dims, view.box.shape, view.chunks.cell))  # type: ignore[arg-type]
        return Plan((operation,))
