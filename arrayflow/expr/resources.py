"""Which keys of `resources=` go to which engine. A plan can carry both kinds, and so run on either."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_BEAM_HINTS = {"accelerator", "min_ram", "cpu_count", "max_active_bundles_per_worker"}


def beam_hints(resources: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in resources.items() if name in _BEAM_HINTS}


def dask_resources(resources: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in resources.items() if name not in _BEAM_HINTS}
