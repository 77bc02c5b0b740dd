"""Makes a command of an operation. It builds one plan from its flags and runs it, and resumes like any job."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable
from typing import Annotated, Any

import typer

from arrayflow.cli.flags import Running, grouped
from arrayflow.cli.output import show_plan, show_report
from arrayflow.cli.values import is_repeated, parse, parse_repeated, placeholder
from arrayflow.errors import ConfigError
from arrayflow.formats.files import NETCDF_SUFFIXES
from arrayflow.plan.definitions import NO_DEFAULT, Definition, Parameter
from arrayflow.plan.jobs.calls import Call

_Level = Annotated[int | None, typer.Option(metavar="N", help="The level of a multiscale source.")]
_Explain = Annotated[bool, typer.Option("--explain", help="Show what it would do, and write nothing.")]
_TAKEN = {"level", "explain", "json", "help", *(field.name for field in dataclasses.fields(Running))}
_EPILOG = (
    "A flag with a value for each axis takes one for all (--chunks 64), a list (--chunks 8,64,64) or names "
    "(--chunks time=-1,lat=8, --region z=0:64). Any list or dict may also be JSON. Quote a pattern of files."
)


def command_for(definition: Definition) -> Any:
    """The positional parameters are its arguments. The others are flags."""
    # Numbers stand for the parameters' names, which might be those of the flags that every command has.
    slots = {f"value_{number}": each for number, each in enumerate(definition.parameters)}

    def run(running: Running, explain: bool, level: int | None = None, **texts: Any) -> None:
        call = _call(definition, {slots[slot]: text for slot, text in texts.items()}, level, running)
        placement = running.keywords()
        plan = call.build({})
        if explain:
            show_plan(plan, running.as_json)
        else:
            show_report(plan.run(**placement), running.as_json)

    declared = [(slot, *_declaration(definition, each)) for slot, each in slots.items()]
    declared += [("level", _Level, None)] * bool(definition.source and definition.source.kind.is_array)
    declared += [("explain", _Explain, False), ("running", Running, NO_DEFAULT)]
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
        for name, annotation, default in declared
    ]
    vars(run).update(__signature__=inspect.Signature(parameters))
    return _as_command(definition, grouped(run))


def _as_command(definition: Definition, function: Callable[..., None]) -> Any:
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(definition.name, help=definition.description, epilog=_EPILOG)(function)
    return typer.main.get_command(app)


def _spelling(definition: Definition, parameter: Parameter) -> str:
    if parameter.is_positional:
        return parameter.key.upper()
    name = f"{definition.name}_{parameter.key}" if parameter.key in _TAKEN else parameter.key
    return "--" + name.replace("_", "-")


def _is_switch(parameter: Parameter) -> bool:
    kind = parameter.kind
    has_other_forms = kind.choices or kind.role or kind.items or kind.entries
    return kind.scalars == (bool,) and not has_other_forms and not parameter.is_positional


def _declaration(definition: Definition, parameter: Parameter) -> tuple[Any, Any]:
    """The annotation and the default that tell Typer of a parameter. A flag that is left out is None."""
    name, kind, text = _spelling(definition, parameter), parameter.kind, parameter.description
    text = text[:1].upper() + text[1:]
    if parameter.is_positional:
        if parameter.command_default is None:
            return Annotated[str | None, typer.Argument(metavar=f"[{name}]", help=text)], None
        return Annotated[str, typer.Argument(metavar=name, help=text)], NO_DEFAULT
    shown = parameter.default if parameter.command_default is NO_DEFAULT else parameter.command_default
    if shown is not NO_DEFAULT and shown is not None and shown is not False:
        text = f"{text}  [default: {shown}]".strip()
    default = NO_DEFAULT if parameter.is_required and shown is NO_DEFAULT else None
    if _is_switch(parameter):
        return Annotated[bool | None, typer.Option(f"{name}/--no-{name[2:]}", help=text, show_default=False)], default
    if is_repeated(kind):
        option = typer.Option(name, metavar=placeholder(kind), help=f"{text} Repeat the flag for each.".strip())
        return Annotated[list[str] | None, option], default
    return Annotated[str | None, typer.Option(name, metavar=placeholder(kind), help=text)], default


def _call(definition: Definition, texts: dict[Parameter, Any], level: int | None, running: Running) -> Call:
    _take_more_sources(definition, texts, running)
    call = Call(definition, in_job=False)
    for parameter, text in texts.items():
        name, kind = _spelling(definition, parameter), parameter.kind
        is_empty_collection = text == "" and (kind.items or kind.entries) and not kind.has_role
        if text is None or text == [] or (is_empty_collection and not parameter.is_required):
            if parameter.command_default is not NO_DEFAULT:
                call.add(parameter, parameter.command_default, name)
            continue
        if isinstance(text, bool):
            value: Any = text
        else:
            value = parse_repeated(name, text, kind) if isinstance(text, list) else parse(name, text, kind)
        if level is not None and parameter is definition.source:
            if isinstance(value, list):
                raise ConfigError(f"--level is for one multiscale image, but {name} is a list")
            value = {**(value if isinstance(value, dict) else {"path": value}), "level": level}
        call.add(parameter, value, name)
    return call


def _take_more_sources(definition: Definition, texts: dict[Parameter, Any], running: Running) -> None:
    """With several sources, as when the shell expands a pattern, the target comes among the extra arguments."""
    source, target = definition.source, definition.target
    extra = list(itertools.takewhile(lambda each: not each.startswith("-"), running.beam_flags or ()))
    if not (extra and source and source.is_positional and source.kind.items and target):
        return
    sources = [texts[source], texts[target], *extra[:-1]]
    if source.kind.items.is_array or all(each.lower().endswith(NETCDF_SUFFIXES) for each in sources):
        texts[source], texts[target] = sources, extra[-1]
        running.beam_flags = (running.beam_flags or [])[len(extra) :]
