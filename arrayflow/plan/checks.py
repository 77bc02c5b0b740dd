"""The refusals and warnings that builders share about their targets."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

from arrayflow.array.view import View
from arrayflow.errors import ConfigError, warn
from arrayflow.geometry.sizes import format_bytes
from arrayflow.runtime import staging
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.ordering import overlap
from arrayflow.runtime.output import Output
from arrayflow.runtime.target import Target
from arrayflow.stores import Store

_MANY_OBJECTS, _TINY_BYTES = 100_000, 16 * 1024


def check_overlap(sources: Sequence[View], target: Output) -> None:
    """Refuse a target whose tasks would damage a source."""
    for source, box in (part for view in sources for part in view.reach(view.box)):
        # Creating a target may clear its folder, so then it must not share one with a source at all.
        is_created = not isinstance(target, Target) or target.documents is not None
        inside = is_created and source.volume.lies_in(target.folder)
        if inside or overlap((source, box), (target, target.box)):
            raise ConfigError(
                f"the target {target.folder.url} overlaps the source {source.volume.url}, so tasks would "
                "overwrite what others read; write to a different target"
            )


def warn_of_tiny_chunks(operation: Operation) -> None:
    view = operation.targets[0].view
    size = view.volume.spec.object_bytes
    if view.objects.count >= _MANY_OBJECTS and size < _TINY_BYTES:
        operation.notes.append(
            f"{view.volume.url} will have {view.objects.count:,} tiny chunks or shards of {format_bytes(size)}, "
            "each a file and a request; use larger chunks=, or shards="
        )
        warnings.warn(operation.notes[-1], stacklevel=4)


def warn_of_rereads(operation: Operation) -> None:
    # Working out the stages takes a moment, and only a source with large chunks can be too large for scratch.
    views = [*operation.sources, *operation.bases]
    if any(8 * math.prod(view.chunks.cell) * view.dtype.itemsize > operation.budget for view in views):
        for text in staging.warnings(operation, operation.stages(operation.region)):
            operation.notes.append(text)
            warn(text)


def warn_unless_ome(target: Store, reason: str) -> None:
    """For a plan that writes no OME-Zarr image."""
    if target.name.lower().endswith(".ome.zarr"):
        warn(f"{target.url} will be no OME-Zarr image, since {reason}; make one with af.plan.pyramid of an array")
