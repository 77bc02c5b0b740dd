"""The flags that several commands share, and how their text becomes the keywords of the Python API."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from arrayflow.cli.exits import reported
from arrayflow.errors import ConfigError

StorageOptions = Annotated[str | None, typer.Option(metavar="JSON", help="The options of a remote URL.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def text_option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@dataclass(kw_only=True)
class Where:
    beam_flags: Annotated[list[str] | None, typer.Argument(metavar="[-- BEAM FLAGS]", help="Beam's own flags.")] = None
    engine: Annotated[str | None, typer.Option(help="local (the default), dask or beam.")] = None
    workers: Annotated[int | None, typer.Option(help="Threads, or processes of a temporary Dask cluster.")] = None
    scheduler: Annotated[str | None, text_option("ADDRESS", "The Dask scheduler to use.")] = None
    as_json: Json = False

    def keywords(self) -> dict[str, Any]:
        flags, workers = self.beam_flags, self.workers
        if flags and not flags[0].startswith("-"):
            raise ConfigError(
                f"got {flags[0]!r} after the job file or target; give one, quote a pattern, "
                "and put Beam's flags after '--'"
            )
        engine = self.engine or ("dask" if self.scheduler else "local")
        for given, name, owner in ((self.scheduler, "--scheduler is", "dask"), (flags, "flags after '--' are", "beam")):
            if given and engine != owner:
                raise ConfigError(f"{name} for --engine {owner}, but the engine is {engine}")
        if engine == "dask" and not self.scheduler and workers is None:
            from arrayflow.stores.lanes import cores

            workers = cores()
        return {"engine": engine, "workers": workers, "client": self.scheduler, "options": flags or None}


@dataclass(kw_only=True)
class Running(Where):
    retries: Annotated[int, typer.Option(help="How often to retry a task whose function fails.")] = 0
    check: Annotated[str, typer.Option(help="versions, or receipts to trust them.")] = "versions"
    progress: Annotated[bool | None, typer.Option(help="By default, bars on a terminal and lines in a long log.")] = (
        None
    )

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"retries": self.retries, "check": self.check, "progress": self.progress}


@dataclass(kw_only=True)
class Building:
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="An array or dataset. Quote a pattern.")]
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A path or URL.")]
    format: Annotated[str | None, typer.Option(help="zarr3, zarr2, n5 or precomputed. By default, by name.")] = None
    chunks: Annotated[str | None, text_option("N[,N...]", "For each axis, or by name: time=-1,lat=8.")] = None
    shards: Annotated[str | None, text_option("N[,N...]", "Multiples of the chunks.")] = None
    compression: Annotated[str | None, typer.Option(help="Such as zstd:3, gzip, jpeg:90 or none.")] = None
    dtype: Annotated[str | None, typer.Option(help="Such as float32.")] = None
    level: Annotated[int | None, typer.Option(help="The level of a multiscale source.")] = None
    series: Annotated[int | None, typer.Option(help="One of the images in a TIFF source.")] = None
    concat_dim: Annotated[str | None, text_option("NAME", "The dimension to join many NetCDF files along.")] = None
    dims: Annotated[str | None, text_option("NAME,...", "Names for the axes.")] = None
    voxel_size: Annotated[str | None, text_option("X[,X...]", "In place of the source's.")] = None
    units: Annotated[str | None, text_option("UNIT[,UNIT...]", "Such as nanometer.")] = None
    kind: Annotated[str | None, typer.Option(help="image or labels.")] = None
    region: Annotated[str | None, text_option("A:B[,A:B...]", "The part of the target to write, such as z=0:64.")] = (
        None
    )
    mask: Annotated[str | None, text_option("URL", "The output is fill wherever this is zero.")] = None
    per: Annotated[str | None, text_option("NAME,...", "Axes whose indices are each treated alone.")] = None
    memory: Annotated[str | None, typer.Option(help="A task's budget, such as 2GiB.")] = None
    scratch: Annotated[str | None, text_option("URL", "The place for intermediate data.")] = None
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace other data at the target.")] = False
    storage_options: StorageOptions = None
    explain: Annotated[bool, typer.Option("--explain", help="Show what it would do, and write nothing.")] = False

    def keywords(self) -> dict[str, Any]:
        given = {
            "chunks": each("--chunks", self.chunks, int),
            "shards": each("--shards", self.shards, int),
            "voxel_size": each("--voxel-size", self.voxel_size, float),
            "units": each("--units", self.units, str),
            "region": each("--region", self.region, str),
            "dims": names(self.dims),
            "per": names(self.per),
            "storage_options": parsed(self.storage_options),
        } | {
            name: getattr(self, name)
            for name in ("format", "compression", "dtype", "kind", "mask", "memory", "scratch", "series", "concat_dim")
        }
        return {name: value for name, value in given.items() if value is not None} | {"overwrite": self.overwrite}


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees a flag for each field of a parameter that is one of the classes above. Errors are reported."""
    own = inspect.signature(command, eval_str=True).parameters
    groups = {name: each.annotation for name, each in own.items() if each.annotation in (Where, Running, Building)}
    fields = {name: list(inspect.signature(group).parameters.values()) for name, group in groups.items()}
    hints = {
        name: hint
        for group in groups.values()
        for base in group.__mro__
        for name, hint in inspect.get_annotations(base, eval_str=True).items()
    }
    flat = [
        each.replace(kind=each.KEYWORD_ONLY, annotation=hints.get(each.name, each.annotation))
        for name in own
        for each in fields.get(name, [own[name]])
    ]

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def call(**given: Any) -> None:
        made = {
            name: group(**{each.name: given.pop(each.name) for each in fields[name]}) for name, group in groups.items()
        }
        with reported():
            command(**made, **given)

    vars(call).update(__signature__=inspect.Signature(flat))
    call.__annotations__ = {each.name: each.annotation for each in flat}
    return call


def each(flag: str, text: str | None, kind: Callable[[str], Any]) -> Any:
    """One value for all axes, a list, or a dict by name."""
    if not text:
        return None
    items = [item.rpartition("=") for item in text.split(",")]
    axes = [axis.strip() for axis, _, _ in items]
    try:
        values = [kind(value.strip()) for _, _, value in items]
    except ValueError:
        raise ConfigError(f"{flag} takes numbers with commas between them, or NAME=N,..., not {text!r}") from None
    if any(axes) and (not all(axes) or len(set(axes)) < len(axes)):
        raise ConfigError(f"{flag} {text} must name each axis once, or name none")
    return dict(zip(axes, values, strict=True)) if any(axes) else values if len(values) > 1 else values[0]


def names(text: str | None) -> list[str] | None:
    return [name.strip() for name in text.split(",")] if text else None


def number(flag: str, text: str | None) -> int | float | None:
    """A whole number stays exact."""
    try:
        return None if text is None else int(text) if text.strip().lstrip("+-").isdigit() else float(text)
    except ValueError:
        raise ConfigError(f"{flag} takes a number, not {text!r}") from None


def parsed(storage_options: str | None) -> Any:
    try:
        return json.loads(storage_options or "null")
    except ValueError:
        raise ConfigError("""--storage-options is not JSON; write it like '{"anon": true}'""") from None
