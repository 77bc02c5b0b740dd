"""The list of commands. Each is a thin call of the Python API."""

from __future__ import annotations

import typer

from arrayflow.cli import jobs, looking, oneliners
from arrayflow.cli.flags import grouped

app = typer.Typer(
    help="Resumable, chunk-aligned processing of huge arrays on threads, Dask and Beam.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for module, commands in (
    (jobs, "run plan status runs verify clean schema"),
    (oneliners, "copy downsample pyramid convert segment reduce append"),
    (looking, "info preview view"),
):
    for name in commands.split():
        app.command()(grouped(getattr(module, name)))


def main() -> None:
    app(prog_name="arrayflow")
