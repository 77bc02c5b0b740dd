"""The commands. Each is a thin call of the Python API."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from typing import Annotated, Any

import typer

import arrayflow as af
from arrayflow.cli.exits import FAILED, reported

app = typer.Typer(
    help="Resumable, chunk-aligned processing of huge arrays on threads, Dask and Beam.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_STORAGE = ("url", "format", "shape", "dtype", "nbytes", "chunks", "shards", "compression", "fill_value", "kind")
_COORDINATES = ("dims", "origin", "voxel_size", "units", "translation")

Job = Annotated[str, typer.Argument(metavar="JOB.yaml", help="The job file.")]
BeamFlags = Annotated[list[str] | None, typer.Argument(metavar="[-- BEAM FLAGS]", help="Beam's own flags.")]
Engine = Annotated[str | None, typer.Option(help="local (the default), dask or beam.")]
Workers = Annotated[int | None, typer.Option(help="Threads, or processes of a temporary Dask cluster.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="The Dask scheduler to use.")]
StorageOptions = Annotated[str | None, typer.Option(metavar="JSON", help="The options of a remote URL.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def run(
    job: Job,
    beam_flags: BeamFlags = None,
    engine: Engine = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    retries: Annotated[int, typer.Option(help="How often to retry a task whose function fails.")] = 0,
    check: Annotated[str, typer.Option(help="versions, or receipts to trust them.")] = "versions",
    again: Annotated[bool, typer.Option("--again", help="Apply a finished in-place job once more.")] = False,
    progress: Annotated[bool | None, typer.Option(help="Show a bar. By default, on a terminal.")] = None,
    as_json: Json = False,
) -> None:
    """Do every task of a job that is not done yet."""
    with reported():
        settings: dict[str, Any] = {"retries": retries, "check": check, "again": again, "progress": progress}
        report = af.plan.load(job).run(**_placement(engine, workers, scheduler, beam_flags) | settings)
    _show_report(report, as_json)


@app.command()
def plan(job: Job, as_json: Json = False) -> None:
    """Check a job and show what it would do. Nothing is written."""
    with reported():
        built = af.plan.load(job)
        _show({"task_count": built.task_count, "explain": built.explain()} if as_json else built.explain())


@app.command()
def status(
    job: Job,
    beam_flags: BeamFlags = None,
    engine: Engine = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Count the tasks of a job that are done, stale and missing."""
    with reported():
        found = af.plan.load(job).status(**_placement(engine, workers, scheduler, beam_flags))
    counts = dataclasses.asdict(found)
    _show(counts if as_json else ", ".join(f"{count:,} {state}" for state, count in counts.items()))


@app.command()
def verify(
    job: Job,
    beam_flags: BeamFlags = None,
    engine: Engine = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Read a job's output and name each object that is missing, altered or stale."""
    with reported():
        found = af.plan.load(job).verify(**_placement(engine, workers, scheduler, beam_flags))
    verdict = "ok" if found.ok else f"{found.problem_count:,} to repair; run the job again"
    _show({"ok": found.ok, **dataclasses.asdict(found)} if as_json else "\n".join([*found.problems, verdict]))
    if not found.ok:
        raise typer.Exit(FAILED)


@app.command()
def clean(
    what: Annotated[str, typer.Argument(metavar="JOB.yaml|URL", help="A job file, or an array or group.")],
    marker_days: Annotated[float, typer.Option(help="Keep the markers of updates for this long.")] = 7,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Remove scratch, temporary files and old markers. No data is removed."""
    with reported():
        if os.path.isfile(what) or what.endswith((".yaml", ".yml")):
            if storage_options:
                raise af.ConfigError("--storage-options is for a URL; put a job's storage_options in its file")
            gone = af.plan.load(what).clean(marker_days=marker_days)
        else:
            gone = af.clean(what, marker_days=marker_days, storage_options=_parsed(storage_options))
    text = f"removed {gone.scratch:,} scratch objects, {gone.temporary:,} temporary files and {gone.markers:,} markers"
    _show(dataclasses.asdict(gone) if as_json else text)


@app.command()
def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="Anything that af.open reads. Quote a pattern.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A name in .ome.zarr gets a multiscale image.")],
    beam_flags: BeamFlags = None,
    format: Annotated[str | None, typer.Option(help="zarr3, zarr2, n5 or precomputed. By default, by name.")] = None,
    chunks: Annotated[str | None, typer.Option(metavar="N[,N...]", help="In the source's order of axes.")] = None,
    shards: Annotated[str | None, typer.Option(metavar="N[,N...]", help="Multiples of the chunks.")] = None,
    compression: Annotated[str | None, typer.Option(help="Such as zstd:3, gzip, jpeg:90 or none.")] = None,
    levels: Annotated[int | None, typer.Option(help="Write a pyramid of so many levels.")] = None,
    level: Annotated[int | None, typer.Option(help="The level of a multiscale source.")] = None,
    dims: Annotated[str | None, typer.Option(metavar="NAME,...", help="Names for the axes.")] = None,
    voxel_size: Annotated[str | None, typer.Option(metavar="X[,X...]", help="In place of the source's.")] = None,
    units: Annotated[str | None, typer.Option(metavar="UNIT[,UNIT...]", help="Such as nanometer.")] = None,
    kind: Annotated[str | None, typer.Option(help="image or labels.")] = None,
    memory: Annotated[str | None, typer.Option(help="A task's budget, such as 2GiB.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace other data at the target.")] = False,
    storage_options: StorageOptions = None,
    engine: Engine = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Copy an array into another format or chunking, or make a pyramid of it. It resumes like any job."""
    from arrayflow.stores.urls import shared_options

    with reported():
        given: dict[str, Any] = {
            "chunks": _each("--chunks", chunks, int),
            "shards": _each("--shards", shards, int),
            "voxel_size": _each("--voxel-size", voxel_size, float),
            "units": _each("--units", units, str),
            "dims": dims and dims.split(","),
            "format": format,
            "compression": compression,
            "kind": kind,
            "memory": memory,
            "storage_options": _parsed(storage_options),
            "overwrite": overwrite,
        }
        options = {name: value for name, value in given.items() if value is not None}
        own = shared_options(given["storage_options"], target, source)(source)
        array = af.open(source, level=level, storage_options=own)
        if levels is not None or target.rstrip("/").lower().endswith(".ome.zarr"):
            built = af.plan.pyramid(array, target, levels=levels, **options)
        else:
            built = af.plan.copy(array, target, **options)
        _show_report(built.run(**_placement(engine, workers, scheduler, beam_flags)), as_json)


@app.command()
def info(
    url: Annotated[str, typer.Argument(metavar="URL", help="Anything that af.open reads.")],
    level: Annotated[int | None, typer.Option(help="The level of a multiscale image.")] = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Show an array's shape, type, storage and coordinates."""
    from arrayflow.geometry.sizes import format_bytes

    with reported():
        array = af.open(url, level=level, storage_options=_parsed(storage_options))
        facts: dict[str, Any] = {name: getattr(array, name) for name in _STORAGE + _COORDINATES} | {
            "attrs": dict(array.attrs)
        }
    fill = array.fill_value
    plain = array.dtype.kind in "biu" or (array.dtype.kind == "f" and abs(fill) < float("inf"))
    facts |= {"dtype": str(array.dtype), "fill_value": fill.item() if plain else str(fill)}
    lines = [f"{name:<12} {format_bytes(value) if name == 'nbytes' else value}" for name, value in facts.items()]
    _show(facts if as_json else "\n".join(lines))


def main() -> None:
    app(prog_name="arrayflow")


def _placement(
    engine: str | None, workers: int | None, scheduler: str | None, flags: list[str] | None
) -> dict[str, Any]:
    if flags and not flags[0].startswith("-"):
        raise af.ConfigError(f"got {flags[0]!r} after the job file; give one job file, and Beam's flags after '--'")
    engine = engine or ("dask" if scheduler else "local")
    for given, name, owner in ((scheduler, "--scheduler is", "dask"), (flags, "flags after '--' are", "beam")):
        if given and engine != owner:
            raise af.ConfigError(f"{name} for --engine {owner}, but the engine is {engine}")
    if engine == "dask" and not scheduler and workers is None:
        from arrayflow.stores.lanes import cores

        workers = cores()
    return {"engine": engine, "workers": workers, "client": scheduler, "options": flags or None}


def _each(flag: str, text: str | None, kind: type) -> Any:
    """One value for all axes, or a list."""
    try:
        values = [kind(item.strip()) for item in text.split(",")] if text else [None]
    except ValueError:
        raise af.ConfigError(f"{flag} takes numbers with commas between them, not {text!r}") from None
    return values if len(values) > 1 else values[0]


def _show_report(report: af.Report, as_json: bool) -> None:
    _show({**dataclasses.asdict(report), "result": report.result} if as_json else str(report))


def _parsed(storage_options: str | None) -> Any:
    try:
        return json.loads(storage_options or "null")
    except ValueError:
        raise af.ConfigError("""--storage-options is not JSON; write it like '{"anon": true}'""") from None


def _show(result: str | dict[str, Any]) -> None:
    text = result if isinstance(result, str) else json.dumps(result, indent=2)
    typer.echo(text.encode(sys.stdout.encoding or "utf-8", "backslashreplace"))
