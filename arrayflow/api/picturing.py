"""An Array in a notebook."""

from __future__ import annotations

import itertools
from contextlib import suppress

from arrayflow import markup
from arrayflow.array.attributes import Attributes
from arrayflow.array.view import View
from arrayflow.errors import ArrayflowError
from arrayflow.geometry.sizes import format_bytes, format_shape

_MOST_ATTRIBUTES = 20


def array_html(view: View) -> str:
    spec, stored, frame = view.spec, view.volume.spec, view.frame
    size = format_bytes(view.box.size * view.dtype.itemsize)
    facts = [
        ("values", f"{format_shape(spec.shape)} {spec.dtype}, {size}, {stored.kind}"),
        ("storage", f"{stored.format}, {stored.compression or 'no compression'}, fill value {spec.fill_value}"),
    ]
    columns = {
        "axis": [dim or axis for axis, dim in enumerate(frame.dims)],
        "size": spec.shape,
        "chunk": spec.chunks,
        "shard": spec.shards,
        "origin": any(spec.origin) and spec.origin,
        "voxel size": [f"{size:g} {unit or ''}" for size, unit in zip(frame.voxel_size, frame.units, strict=True)],
        "translation": any(frame.translation) and [f"{shift:g}" for shift in frame.translation],
    }
    shown = {name: values for name, values in columns.items() if values}
    parts = [markup.table(facts), markup.table(zip(*shown.values(), strict=True), list(shown))]
    with suppress(ArrayflowError):
        parts.append(markup.table(itertools.islice(Attributes(view.volume).items(), _MOST_ATTRIBUTES)))
    return markup.card(f"Array {view.volume.url}", *parts)
