"""What `arrayflow info` says, both as JSON and as lines."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import arrayflow as af
from arrayflow import markup
from arrayflow.array.levels import MOST_LEVELS, label_names
from arrayflow.array.opening import without_prefix
from arrayflow.datasets.dataset import Dataset
from arrayflow.datasets.many import open_group
from arrayflow.errors import GroupError, NotFoundError
from arrayflow.formats.spec import WRITABLE_FORMATS, ZARR_FORMATS
from arrayflow.geometry.sizes import format_bytes
from arrayflow.runtime.completeness import why_partial
from arrayflow.stores import Store, open_store

_STORAGE = ("url", "format", "shape", "dtype", "nbytes", "chunks", "shards", "compression", "fill_value", "kind")
_COORDINATES = ("dims", "origin", "voxel_size", "units", "translation")

Description = tuple[dict[str, Any], list[str]]


def describe(url: str, level: int | None, series: int | None, concat_dim: str | None, options: Any) -> Description:
    store = open_store(without_prefix(url)[0], options=options)
    opened = functools.partial(af.open, url, series=series, storage_options=options)
    try:
        try:
            facts, lines = _of_array(opened(level=level), _levels(opened), store)
        except GroupError as group:
            if not (dataset := open_group(group, concat_dim)).variables:
                raise
            facts, lines = _of_dataset(dataset)
    except NotFoundError:
        # A dataset gets its metadata last, and an image the list of its levels.
        if reason := why_partial(store):
            raise NotFoundError(f"{store.url} is only partly written: {reason}") from None
        raise
    reason = why_partial(store) if facts["format"] in WRITABLE_FORMATS else None
    return facts | {"partly_written": reason}, lines + [f"only partly written: {reason}"] * bool(reason)


def _of_array(array: af.Array, levels: list[dict[str, Any]], store: Store) -> Description:
    facts = {name: getattr(array, name) for name in _STORAGE + _COORDINATES} | {"attrs": dict(array.attrs)}
    fill = array.fill_value
    plain = array.dtype.kind in "biu" or (array.dtype.kind == "f" and abs(fill) < float("inf"))
    facts |= {"dtype": str(array.dtype), "fill_value": fill.item() if plain else str(fill)}
    lines = [f"{name:<12} {format_bytes(array.nbytes) if name == 'nbytes' else value}" for name, value in facts.items()]
    for number, each in enumerate(levels if len(levels) > 1 else ()):
        lines.append(f"{f'level {number}':<12} {each['shape']}, voxel size {each['voxel_size']}")
    labels = label_names(store, array.format) if array.format in ZARR_FORMATS else []
    lines += [f"{'labels':<12} {markup.printable(', '.join(map(str, labels)))}"] * bool(labels)
    return facts | {"levels": levels, "labels": labels}, lines


def _levels(opened: Callable[..., af.Array]) -> list[dict[str, Any]]:
    found = []
    with suppress(NotFoundError), warnings.catch_warnings(action="ignore"):  # Each would repeat level 0's warnings.
        for number in range(MOST_LEVELS):
            found.append({"shape": (level := opened(level=number)).shape, "voxel_size": level.voxel_size})
    return found


def _of_dataset(dataset: Dataset) -> Description:
    variables: dict[str, Any] = {
        name: {"dtype": str(each.view.dtype), "sizes": each.sizes, "chunks": each.view.spec.chunks}
        for name, each in dataset.variables.items()
    }
    width = max(map(len, variables))
    lines = [
        f"{name:<{width}}  {each['dtype']} {each['sizes']}, chunks {each['chunks']}" for name, each in variables.items()
    ]
    facts = {"url": dataset.url, "format": dataset.format, "variables": variables, "attrs": dict(dataset.attrs)}
    return facts, [f"{dataset.url}: a {dataset.format} dataset", *lines]
