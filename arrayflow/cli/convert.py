"""The command `convert`, which picks one of two operations."""

from __future__ import annotations

import os
from typing import Unpack

import arrayflow as af
from arrayflow.plan.request import Labelled, Options
from arrayflow.stores import Location


def convert(source: Labelled, target: Location, *, levels: int | None = None, **options: Unpack[Options]) -> af.Plan:
    """Like pyramid with --levels or a target in .ome.zarr, and otherwise like copy.

    Args:
        source: An array or a dataset.
        target: A path or URL.
        levels: How many levels, with level 0.
    """
    if levels is not None or os.fspath(target).rstrip("/").lower().endswith(".ome.zarr"):
        return af.plan.pyramid(source, target, levels=levels, **options)
    return af.plan.copy(source, target, **options)
