"""The list of commands. Each is a thin call of the Python API."""

from __future__ import annotations

from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from arrayflow.cli import jobs, looking, warming
from arrayflow.cli.exits import reported
from arrayflow.cli.flags import grouped

_FIXED = {
    name: getattr(module, name)
    for module, names in (
        (jobs, "run plan status runs verify clean schema"),
        (looking, "info preview view"),
        (warming, "warm"),
    )
    for name in names.split()
}


class _Commands(TyperGroup):
    """An operation's command is made only when it is called, since that imports NumPy and the builders."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in _FIXED:
            with reported():
                command = _operation_command(args[0].replace("-", "_"))
            if command is None:
                self._add_summaries()  # for the suggestion of a similar name
            else:
                self.add_command(command, args[0])
        return super().resolve_command(ctx, args)

    def list_commands(self, ctx: Any) -> list[str]:
        self._add_summaries()
        return list(self.commands)

    def _add_summaries(self) -> None:
        from arrayflow import catalog

        modules = catalog.built_in() | {"convert": "arrayflow.cli.convert"}
        summaries = {name: catalog.summary(module, name) for name, module in sorted(modules.items())}
        for name, plugin in catalog.plugins().items():
            if plugin.problem:
                typer.echo(f"warning: {plugin.problem}", err=True)
            elif name in _FIXED or name in summaries:
                problem = f"the operation {name!r} of {plugin.package} has no command, since arrayflow has that one"
                typer.echo(f"warning: {problem}; use it in a job file", err=True)
            else:
                summaries[name] = f"An operation of {plugin.package}."
        for name, summary in summaries.items():
            self.add_command(TyperCommand(name, help=summary))


def _operation_command(name: str) -> Any:
    """None if there is no such operation."""
    from arrayflow.cli.convert import convert
    from arrayflow.cli.operations import command_for
    from arrayflow.plan import registry
    from arrayflow.plan.definitions import define

    if name == "convert":
        return command_for(define(name, convert, {}))
    return command_for(registry.definition(name)) if registry.is_offered(name) else None


app = typer.Typer(
    cls=_Commands,
    help="Resumable, chunk-aligned processing of huge arrays on threads, Dask and Beam.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for _function in _FIXED.values():
    app.command()(grouped(_function))


def main() -> None:
    app(prog_name="arrayflow")
