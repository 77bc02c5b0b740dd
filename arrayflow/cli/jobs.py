"""The commands that take a job file."""

from __future__ import annotations

import dataclasses
import os
from typing import Annotated

import typer

import arrayflow as af
from arrayflow.cli.exits import FAILED
from arrayflow.cli.flags import Json, Running, StorageOptions, Where, parsed
from arrayflow.cli.output import show, show_plan, show_report

JobPath = Annotated[str, typer.Argument(metavar="JOB.yaml", help="The job file.")]


def run(
    job: JobPath,
    running: Running,
    again: Annotated[bool, typer.Option("--again", help="Apply a finished in-place job once more.")] = False,
) -> None:
    """Do every task of a job that is not done yet."""
    show_report(af.plan.load(job).run(**running.keywords(), again=again), running.as_json)


def plan(job: JobPath, as_json: Json = False) -> None:
    """Check a job and show what it would do. Nothing is written."""
    show_plan(af.plan.load(job), as_json)


def status(job: JobPath, where: Where) -> None:
    """Count the tasks of each step that are done, stale and missing, and say why they are stale."""
    found = af.plan.load(job).status(**where.keywords())
    steps = {name: {**dataclasses.asdict(step), "reasons": step.reasons} for name, step in found.steps.items()}
    show({**dataclasses.asdict(found), "steps": steps} if where.as_json else str(found))


def runs(
    what: Annotated[str, typer.Argument(metavar="URL|JOB.yaml", help="A target, a folder of targets, or a job file.")],
    every: Annotated[bool, typer.Option("--all", help="Show every run in full, and not only the latest.")] = False,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Show the runs that wrote to a target: how far each got, and the tasks that failed."""
    from arrayflow.runtime.records import as_document, brief
    from arrayflow.stores.redaction import public_url

    if _is_job(what, storage_options):
        found = af.plan.load(what).runs()
    else:
        found = af.runs(what, storage_options=parsed(storage_options))
    lines = [str(run) if every or run is found[-1] else brief(run) for run in found]
    show(list(map(as_document, found)) if as_json else "\n".join(lines) or f"no run is recorded for {public_url(what)}")


def verify(job: JobPath, where: Where) -> None:
    """Read a job's output and name each object that is missing, altered or stale."""
    found = af.plan.load(job).verify(**where.keywords())
    verdict = "ok" if found.ok else f"{found.problem_count:,} to repair; run the job again"
    show({"ok": found.ok, **dataclasses.asdict(found)} if where.as_json else "\n".join([*found.problems, verdict]))
    if not found.ok:
        raise typer.Exit(FAILED)


def clean(
    what: Annotated[str, typer.Argument(metavar="JOB.yaml|URL", help="A job file, or an array or group.")],
    marker_days: Annotated[float, typer.Option(help="Keep the markers of updates for this long.")] = 7,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Remove scratch, temporary files and old markers. No data is removed."""
    if _is_job(what, storage_options):
        gone = af.plan.load(what).clean(marker_days=marker_days)
    else:
        gone = af.clean(what, marker_days=marker_days, storage_options=parsed(storage_options))
    text = f"removed {gone.scratch:,} scratch objects, {gone.temporary:,} temporary files and {gone.markers:,} markers"
    show(dataclasses.asdict(gone) if as_json else text)


def schema() -> None:
    """Print the JSON Schema of job files, for editors."""
    show(af.plan.job_schema())


def _is_job(what: str, storage_options: str | None) -> bool:
    is_job = os.path.isfile(what) or what.endswith((".yaml", ".yml"))
    if is_job and storage_options:
        raise af.ConfigError("--storage-options is for a URL; put a job's storage_options in its file")
    return is_job
