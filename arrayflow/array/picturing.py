"""An Array in a notebook."""

from __future__ import annotations

import itertools
from contextlib import suppress
from typing import TYPE_CHECKING

from arrayflow import markup
from arrayflow.errors import ArrayflowError
from arrayflow.geometry.sizes import format_bytes, format_shape

if TYPE_CHECKING:
    from arrayflow.array.handle import Array

_MOST_ATTRIBUTES = 20


def array_html(array: Array) -> str:
    facts = [
        ("values", f"{format_shape(array.shape)} {array.dtype}, {format_bytes(array.nbytes)}, {array.kind}"),
        ("storage", f"{array.format}, {array.compression or 'no compression'}, fill value {array.fill_value}"),
    ]
    columns = {
        "axis": [dim or axis for axis, dim in enumerate(array.dims or [None] * array.ndim)],
        "size": array.shape,
        "chunk": array.chunks,
        "shard": array.shards,
        "origin": any(array.origin) and array.origin,
        "voxel size": [f"{size:g} {unit or ''}" for size, unit in zip(array.voxel_size, array.units, strict=True)],
        "translation": any(array.translation) and [f"{shift:g}" for shift in array.translation],
    }
    shown = {name: values for name, values in columns.items() if values}
    parts = [markup.table(facts), markup.table(zip(*shown.values(), strict=True), list(shown))]
    with suppress(ArrayflowError):
        parts.append(markup.table(itertools.islice(array.attrs.items(), _MOST_ATTRIBUTES)))
    return markup.card(f"Array {array.url}", *parts)
