"""When a plan may change the type, the shape or the coordinates of its own earlier output without `overwrite=True`.

That is when the first release made the output from the same source and read it wrongly, when one more file has
changed the type of a variable that lies in many, when a TIFF's metadata has been corrected, and when an expression
has been edited. A difference that the user's keywords ask for is always refused.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from arrayflow.array.levels import if_readable
from arrayflow.array.view import View
from arrayflow.errors import warn
from arrayflow.formats.documents import read_document
from arrayflow.formats.layout import MARK, PRIVATE
from arrayflow.formats.nodes import METADATA_KEYS
from arrayflow.runtime.target import COORDINATES, Target
from arrayflow.runtime.upgrading import is_from_first_release
from arrayflow.stores import Store

_STAGES = {
    "copy": ("copy", "split"),
    "downsample": ("reduce", "copy"),
    "pyramid": ("level", "reduce", "copy"),
    "reduce": ("reduce", "partial", "copy"),
    **dict.fromkeys(("gaussian", "median", "morphology", "distance"), ("map",)),
}
"""How the first release began the names of the stages that read the source, for the builders that may start afresh."""

_STORAGE = {"dtype", "fill_value", "chunks", "shards", "origin"}


def repaired(
    target: Target, builder: str, options: Mapping[str, Any], sources: Sequence[View], is_revised: Callable[[], bool]
) -> Target:
    """The target, with leave to mend or replace what is there if that is the plan's own.

    Args:
        is_revised: says whether the first release made something else of these sources.
    """
    if target.overwrite:
        return target
    with if_readable():
        homes = [home for home in _homes(target) if is_from_first_release(home)]
        if not homes and not target.lineage:
            return target
        differing = set(target.differences())
        if target.group and target.volume.layout.path and homes and not target.store.names():
            differing = {"voxel_size"}  # A precomputed scale is named by it.
        if not differing or any(options.get(name) is not None for name in {*differing, "like"}):
            return target
        if target.lineage and (read_document(target.store, MARK) or {}).get("lineage") == target.lineage:
            if not differing <= _STORAGE | COORDINATES or target.volume.layout.path:
                return target
            if differing <= COORDINATES:
                return replace(target, redescribes=True)
            if options.get("region") is not None:  # Starting afresh would lose what lies outside it.
                return target
            warn(
                f"the source now gives {target.store.url} another {min(differing & _STORAGE)}, so it is written again; "
                "the run first deletes it, with any edits that were made there"
            )
            return replace(target, overwrite=True, group=None)
        stages = [stage for home in homes for stage in _stages_that_read(home, sources)]
        if stages and differing <= COORDINATES and not target.volume.layout.path and not target.grows():
            return replace(target, redescribes=True)
        if is_revised() and any(stage.startswith(_STAGES.get(builder, ())) for stage in stages):
            # Whatever else lies in an image, such as labels or meshes, is not this plan's to delete.
            if not target.group or not target.volume.layout.path:
                return replace(target, overwrite=True, group=None)
            others = set(target.group.names()) - set(METADATA_KEYS)
            return replace(target, overwrite=all(target.group.head(f"{name}/{MARK}").version for name in others))
    return target


def _homes(target: Target) -> list[Store]:
    """Where the receipts may be. Those of all the levels of an image are in the first that the plan wrote."""
    image = target.group or target.image
    names = [name for name in image.names() if name not in METADATA_KEYS] if image else []
    return [image.child(name) for name in names[:64]] if image else [target.store]


def _stages_that_read(home: Store, sources: Sequence[View]) -> Iterable[str]:
    """Those with a receipt that names an object of the sources, at the version that it has now."""
    receipts = home.child(f"{PRIVATE}/receipts")
    # Where the target is seen with other axes, its stages lie in a folder that a hash names.
    views = [name for name in receipts.names() if re.fullmatch("[0-9a-f]{16}", name)]
    for folder, stage in [(each, name) for each in ("", *views) for name in receipts.names(each)]:
        key = next((key for key, _ in receipts.walk(f"{folder}/{stage}".lstrip("/"))), "")
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            tables = json.loads(receipts.get(key).data)["inputs"].values()
            volumes = (base.volume for view in sources for base in view.bases if base.volume.store)
            if any(any(table.values()) and each.versions(table) == table for each in volumes for table in tables):
                yield stage
