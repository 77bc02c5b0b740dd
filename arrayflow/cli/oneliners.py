"""The commands that build one plan from their flags, and run it. They resume like any job."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Annotated, Any

import typer

import arrayflow as af
from arrayflow.cli.flags import Building, Running, each, names, number, text_option
from arrayflow.cli.output import show_plan, show_report

Variables = Annotated[str | None, text_option("NAME,...", "Those of a dataset to take. By default, all.")]
Factors = Annotated[str | None, text_option("N[,N...]", "For each axis, or by name: lat=2,lon=2.")]
Method = Annotated[str | None, typer.Option(help="mean, mode, median, min, max or stride.")]
Nodata = Annotated[str | None, text_option("X", "A value to leave out.")]
Levels = Annotated[int | None, typer.Option(help="How many levels, with level 0.")]


def copy(building: Building, running: Running, variables: Variables = None) -> None:
    """Copy an array or dataset into another format or chunking."""
    _run(af.plan.copy, building, running, variables=names(variables))


def downsample(
    building: Building,
    running: Running,
    factors: Factors = None,
    method: Method = None,
    nodata: Nodata = None,
    variables: Variables = None,
) -> None:
    """Write a coarser array or dataset."""
    _run(af.plan.downsample, building, running, **_coarsening(factors, method, nodata, variables))


def pyramid(
    building: Building,
    running: Running,
    levels: Levels = None,
    factors: Factors = None,
    method: Method = None,
    nodata: Nodata = None,
    variables: Variables = None,
) -> None:
    """Write an array or dataset with ever coarser levels."""
    _run(af.plan.pyramid, building, running, levels=levels, **_coarsening(factors, method, nodata, variables))


def convert(building: Building, running: Running, levels: Levels = None) -> None:
    """Like pyramid with --levels or a target in .ome.zarr, and otherwise like copy."""
    if levels is not None or building.target.rstrip("/").lower().endswith(".ome.zarr"):
        _run(af.plan.pyramid, building, running, levels=levels)
    else:
        _run(af.plan.copy, building, running)


def segment(
    building: Building,
    running: Running,
    threshold: Annotated[str | None, text_option("X", "Objects are at least this. By default, not zero.")] = None,
    connectivity: Annotated[int, typer.Option(help="1 to the number of axes, or 4, 8, 6, 18 or 26.")] = 1,
    multilabel: Annotated[bool, typer.Option("--multilabel", help="Join equal values only.")] = False,
    min_size: Annotated[int, typer.Option(help="Drop objects of fewer elements.")] = 0,
    ids: Annotated[str, typer.Option(help="sequential or stable.")] = "sequential",
) -> None:
    """Label the connected components of an array."""
    own = {"connectivity": connectivity, "multilabel": multilabel, "min_size": min_size, "ids": ids}
    _run(af.plan.segment, building, running, threshold=number("--threshold", threshold), **own)


def reduce(
    building: Building,
    running: Running,
    dim: Annotated[str | None, text_option("NAME,...", "The axes to reduce. By default, all.")] = None,
    method: Annotated[str, typer.Option(help="sum, mean, min, max, std or count.")] = "mean",
    by: Annotated[str | None, typer.Option(help="The groups to reduce apart, such as time.month.")] = None,
    variables: Variables = None,
) -> None:
    """Reduce an array or dataset over whole axes, or over groups."""
    axes = dim and [int(axis) if axis.isdecimal() else axis for axis in names(dim) or ()]
    _run(af.plan.reduce, building, running, dim=axes, method=method, by=by, variables=names(variables))


def append(
    building: Building,
    running: Running,
    dim: Annotated[str, typer.Option(help="The dimension to append along.")] = "time",
    variables: Variables = None,
) -> None:
    """Add a dataset to the end of a Zarr dataset. A step that is there already is not added again."""
    _run(af.plan.append, building, running, dim=dim, variables=names(variables))


def _coarsening(factors: str | None, method: str | None, nodata: str | None, variables: str | None) -> dict[str, Any]:
    own = {"factors": each("--factors", factors, int), "nodata": number("--nodata", nodata)}
    return {**own, "method": method, "variables": names(variables)}


def _run(builder: Callable[..., af.Plan], building: Building, running: Running, **own: Any) -> None:
    from arrayflow.formats.files import NETCDF_SUFFIXES
    from arrayflow.stores.urls import shared_options

    source: Any = building.source
    # The shell expands a glob that has no quotes, so the target comes among the extra arguments.
    extra = list(itertools.takewhile(lambda each: not each.startswith("-"), running.beam_flags or ()))
    if extra and all(each.lower().endswith(NETCDF_SUFFIXES) for each in (source, building.target, *extra[:-1])):
        source, building.target = [source, building.target, *extra[:-1]], extra[-1]
        running.beam_flags = (running.beam_flags or [])[len(extra) :]
    options, placement = building.keywords(), running.keywords()
    if building.level is not None:
        credentials = shared_options(options.get("storage_options"), building.target, source)(source)
        source = af.open(source, level=building.level, series=options.pop("series", None), storage_options=credentials)
    plan = builder(source, building.target, **own, **options)
    if building.explain:
        show_plan(plan, running.as_json)
    else:
        show_report(plan.run(**placement), running.as_json)
