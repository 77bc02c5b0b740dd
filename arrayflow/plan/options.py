"""The descriptions of the keywords that all builders share, for `help()`, the command line and job files."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable
from typing import Any

DESCRIPTIONS = {
    "format": 'One of "zarr3", "zarr2", "n5" and "precomputed". By default, the target\'s name or the source decides.',
    "dtype": 'The target\'s data type, such as "float32".',
    "chunks": "The target's chunk shape, where -1 is a whole axis.",
    "shards": "The target's shard shape, in multiples of the chunks.",
    "sharding": "Precomputed's own sharding settings, in place of `shards`.",
    "compression": 'The target\'s compression, such as "zstd:3", "gzip", "jpeg:90" or "none".',
    "fill_value": "What the target holds where no chunk is stored.",
    "dims": "Names for the axes.",
    "origin": "The absolute index of the target's first element.",
    "voxel_size": "The size of an element, in place of the source's.",
    "units": 'The units of the voxel size, such as "nanometer".',
    "translation": "The target's offset in space, in those units.",
    "kind": 'Whether the target is an "image" or holds "labels".',
    "like": "An array whose storage and coordinates the target takes, in place of the source's.",
    "attrs": "More attributes for the target.",
    "overwrite": "Replace other data at the target. A target that matches the plan still resumes.",
    "durable": "Sync each write to disk. It is on by default.",
    "region": "The part of the target to write, as a start and a stop for each axis. By default, all of it.",
    "mask": "An array of the same or a coarser resolution. The output is fill wherever it is zero.",
    "per": "The axes whose indices are each treated alone.",
    "series": "Which of the images in a TIFF source to read.",
    "concat_dim": "The dimension along which to join many NetCDF files.",
    "memory": 'A task\'s budget, in bytes or as a size such as "2GiB". By default, 512 MiB.',
    "block": "A task's shape in the target, rounded up to whole chunks or shards. By default, it suits the budget.",
    "scratch": "A folder for intermediate data. By default, it lies inside the target.",
    "storage_options": "The options of remote URLs, such as credentials: those of one store, or a dict by scheme.",
}

HEADING = "Shared options:"
_SECTION = "\n".join(
    [HEADING]
    + [
        textwrap.fill(f"{name}: {text}", 112, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, text in DESCRIPTIONS.items()
    ]
)


def document_options(builder: Callable[..., Any]) -> None:
    """Add the shared options to the docstring of a builder that takes `**options`."""
    parameters = inspect.signature(builder).parameters.values()
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        builder.__doc__ = f"{own_docstring(builder)}\n\n{_SECTION}\n"


def own_docstring(member: object) -> str:
    """The docstring as its author wrote it."""
    return inspect.cleandoc((member.__doc__ or "").partition(f"\n\n{HEADING}\n")[0])
