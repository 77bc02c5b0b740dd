"""The flags that several commands share."""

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
            from arrayflow.stores.concurrency import cores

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


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees a flag for each field of a parameter that is one of the classes above. Errors are reported."""
    own = inspect.signature(command, eval_str=True).parameters
    groups = {name: each.annotation for name, each in own.items() if each.annotation in (Where, Running)}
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


def parsed(storage_options: str | None) -> Any:
    try:
        return json.loads(storage_options or "null")
    except ValueError:
        raise ConfigError("""--storage-options is not JSON; write it like '{"anon": true}'""") from None
