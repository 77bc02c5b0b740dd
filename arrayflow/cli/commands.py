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
    _show({**dataclasses.asdict(report), "result": report.result} if as_json else str(report))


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
def info(
    url: Annotated[str, typer.Argument(metavar="URL", help="An array, an OME-Zarr image, a TIFF or a .npy file.")],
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


def _parsed(storage_options: str | None) -> Any:
    try:
        return json.loads(storage_options or "null")
    except ValueError:
        raise af.ConfigError("""--storage-options is not JSON; write it like '{"anon": true}'""") from None


def _show(result: str | dict[str, Any]) -> None:
    text = result if isinstance(result, str) else json.dumps(result, indent=2)
    typer.echo(text.encode(sys.stdout.encoding or "utf-8", "backslashreplace"))
