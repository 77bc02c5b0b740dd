"""The commands that show an array."""

from __future__ import annotations

import contextlib
import time
from typing import Annotated, Any

import typer

import arrayflow as af
from arrayflow.cli.flags import Json, StorageOptions, each, parsed, text_option
from arrayflow.cli.output import show
from arrayflow.errors import GroupError

_STORAGE = ("url", "format", "shape", "dtype", "nbytes", "chunks", "shards", "compression", "fill_value", "kind")
_COORDINATES = ("dims", "origin", "voxel_size", "units", "translation")

Urls = Annotated[list[str], typer.Argument(metavar="URL...", help="Anything that af.open reads.")]


def info(
    url: Annotated[str, typer.Argument(metavar="URL", help="An array or dataset.")],
    level: Annotated[int | None, typer.Option(help="The level of a pyramid.")] = None,
    series: Annotated[int | None, typer.Option(help="One of the images in a TIFF file.")] = None,
    concat_dim: Annotated[str | None, text_option("NAME", "The dimension to join many NetCDF files along.")] = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Show an array's shape, type, storage and coordinates, or a dataset's variables."""
    from arrayflow.datasets.many import open_group
    from arrayflow.geometry.sizes import format_bytes

    try:
        array = af.open(url, level=level, series=series, storage_options=parsed(storage_options))
    except GroupError as group:
        dataset = open_group(group, concat_dim)
        if not dataset.variables:
            raise
        variables: dict[str, Any] = {
            name: {"dtype": str(each.view.dtype), "sizes": each.sizes, "chunks": each.view.spec.chunks}
            for name, each in dataset.variables.items()
        }
        width = max(map(len, variables))
        lines = [
            f"{name:<{width}}  {each['dtype']} {each['sizes']}, chunks {each['chunks']}"
            for name, each in variables.items()
        ]
        facts = {"url": dataset.url, "format": dataset.format, "variables": variables, "attrs": dict(dataset.attrs)}
        return show(facts if as_json else "\n".join([f"{dataset.url}: a {dataset.format} dataset", *lines]))
    facts = {name: getattr(array, name) for name in _STORAGE + _COORDINATES} | {"attrs": dict(array.attrs)}
    fill = array.fill_value
    plain = array.dtype.kind in "biu" or (array.dtype.kind == "f" and abs(fill) < float("inf"))
    facts |= {"dtype": str(array.dtype), "fill_value": fill.item() if plain else str(fill)}
    lines = [f"{name:<12} {format_bytes(array.nbytes) if name == 'nbytes' else value}" for name, value in facts.items()]
    return show(facts if as_json else "\n".join(lines))


def preview(
    urls: Urls,
    output: Annotated[str, typer.Option("--output", "-o", metavar="PATH", help="The picture.")] = "preview.png",
    at: Annotated[str | None, text_option("N[,N...]", "The point, such as z=30. By default, the middle.")] = None,
    size: Annotated[int, typer.Option(help="The longest side of a slice, in pixels.")] = 512,
    storage_options: StorageOptions = None,
) -> None:
    """Save a picture of the orthogonal slices through an image, labels, or both."""
    af.preview(*urls, path=output, at=each("--at", at, int), size=size, storage_options=parsed(storage_options))
    show(output)


def view(
    urls: Urls,
    port: Annotated[int, typer.Option(help="On 127.0.0.1. By default, a free one.")] = 0,
    storage_options: StorageOptions = None,
) -> None:
    """Serve arrays to Neuroglancer on this machine, and print the link. Ctrl-C ends it."""
    viewer = af.view(*urls, port=port, storage_options=parsed(storage_options))
    with contextlib.suppress(KeyboardInterrupt):
        show(viewer.get_viewer_url())
        while True:
            time.sleep(0.2)
