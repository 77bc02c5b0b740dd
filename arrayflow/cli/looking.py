"""The commands that show an array."""

from __future__ import annotations

import contextlib
import time
from typing import Annotated, Any

import typer

import arrayflow as af
from arrayflow.cli.flags import Json, StorageOptions, parsed, text_option
from arrayflow.cli.output import show

Urls = Annotated[list[str], typer.Argument(metavar="URL...", help="Anything that af.open reads.")]


def info(
    url: Annotated[str, typer.Argument(metavar="URL", help="An array or dataset.")],
    level: Annotated[int | None, typer.Option(help="The level of a pyramid.")] = None,
    series: Annotated[int | None, typer.Option(help="One of the images in a TIFF file.")] = None,
    concat_dim: Annotated[str | None, text_option("NAME", "The dimension to join many NetCDF files along.")] = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Show an array's shape, storage, coordinates, levels and labels, or a dataset's variables.

    It also says if a plan has written only a part of it.
    """
    from arrayflow.cli.describing import describe

    facts, lines = describe(url, level, series, concat_dim, parsed(storage_options))
    show(facts if as_json else "\n".join(lines))


def preview(
    urls: Urls,
    output: Annotated[str, typer.Option("--output", "-o", metavar="PATH", help="The picture.")] = "preview.png",
    at: Annotated[str | None, text_option("N[,N...]", "The point, such as z=30. By default, the middle.")] = None,
    size: Annotated[int, typer.Option(help="The longest side of a slice, in pixels.")] = 512,
    storage_options: StorageOptions = None,
) -> None:
    """Save a picture of the orthogonal slices through an image, labels, or both."""
    from arrayflow.cli.values import parse
    from arrayflow.plan.value_types import value_type

    point = parse("--at", at, value_type(int, list[int], dict[Any, int])) if at else None
    af.preview(*urls, path=output, at=point, size=size, storage_options=parsed(storage_options))
    show(output)


def view(
    urls: Urls,
    port: Annotated[int, typer.Option(help="On 127.0.0.1. By default, a free one.")] = 0,
    storage_options: StorageOptions = None,
) -> None:
    """Serve arrays to Neuroglancer on this machine, and print the link. Ctrl-C ends it.

    A folder of meshes goes after its labels.
    """
    viewer = af.view(*urls, port=port, storage_options=parsed(storage_options))
    with contextlib.suppress(KeyboardInterrupt):
        show(viewer.get_viewer_url())
        while True:
            time.sleep(0.2)
