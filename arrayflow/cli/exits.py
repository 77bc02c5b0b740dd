"""Turns errors into one message and an exit status."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from arrayflow.errors import ArrayflowError, ConfigError, ExistsError, NotFoundError

FAILED, WRONG, INTERRUPTED = 1, 2, 130


@contextmanager
def reported() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: typer.echo(f"warning: {message}", err=True)
            yield
    except KeyboardInterrupt:
        typer.echo("interrupted; finished work is kept, and the same command goes on from there", err=True)
        raise typer.Exit(INTERRUPTED) from None
    except ArrayflowError as error:
        if os.environ.get("ARRAYFLOW_TRACEBACK"):
            traceback.print_exc(file=sys.stderr)
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(WRONG if isinstance(error, ConfigError | NotFoundError | ExistsError) else FAILED) from None
