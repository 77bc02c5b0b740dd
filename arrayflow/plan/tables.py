"""What the builders of tables share."""

from __future__ import annotations

import os
from collections.abc import Iterable

from arrayflow.api.plan import Plan
from arrayflow.array.commit import require_conditions
from arrayflow.array.specs import SpecOptions, derive_spec
from arrayflow.array.view import View
from arrayflow.errors import ConfigError
from arrayflow.formats.parquet import libraries
from arrayflow.geometry import Frame
from arrayflow.geometry.axes import cell_shape
from arrayflow.ops.tables.sorting import SortedTable
from arrayflow.plan.checks import check_overlap, warn_of_rereads
from arrayflow.plan.request import Request
from arrayflow.runtime.table import ParquetTarget
from arrayflow.stores import Location

_COORDINATES = ("dims", "voxel_size", "units", "translation")


def refuse_array_options(request: Request, output: str, allowed: Iterable[str] = ()) -> None:
    for name in {*SpecOptions.__annotations__, "like", "attrs"} - {*_COORDINATES, *allowed}:
        if request.options.get(name) is not None:
            raise ConfigError(f"{name}= describes an array, but {request.name} writes {output}; leave it out")


def check_table_options(request: Request, target: object) -> None:
    libraries()
    refuse_array_options(request, "a table")
    if not isinstance(target, str | os.PathLike):
        raise ConfigError(f"the target of {request.name} is a path or URL, not {type(target).__name__}")


def table_beside(target: object, table: Location | None, reason: str) -> Location:
    """Where a builder of an array keeps its table, unless the user has said."""
    if table is None and not isinstance(target, str | os.PathLike):
        raise ConfigError(f"{reason}; with no path as its target, give table=")
    return f"{str(target).removeprefix('precomputed://').rstrip('/')}.parquet" if table is None else table


def parquet_target(request: Request, target: Location, source: View, kept_by: str = "") -> ParquetTarget:
    require_conditions(store := request.store(target), "a table", "write it to another store")
    return ParquetTarget(store, source.box, bool(request.options.get("overwrite")), kept_by)


def table_frame(request: Request, source: View) -> Frame:
    """The source's coordinates, or those that the user gave in their place."""
    given = {name: request.options[name] for name in _COORDINATES[1:] if request.options.get(name) is not None}
    return derive_spec(source.spec, {**given, "format": "zarr3"}).frame if given else source.frame


def tabulating(request: Request, operation: SortedTable) -> Plan:
    """Check the operation's table, and choose its blocks."""
    view, block = operation.inputs[0], request.options.get("block")
    check_overlap(operation.sources, operation.table)
    operation.table.check()
    dims, shape = view.frame.dims, view.box.shape
    operation.tile(None if block is None else cell_shape("block", block, dims, shape, view.chunks.cell))
    warn_of_rereads(operation)
    return Plan((operation,))
