"""Resumable, chunk-aligned processing of huge arrays on threads, Dask and Beam."""

import importlib
from typing import TYPE_CHECKING

from arrayflow.errors import (
    ArrayflowError,
    ConfigError,
    ConflictError,
    CorruptDataError,
    ExistsError,
    NotFoundError,
    PlanError,
    StoreError,
    TaskError,
)

# The rest loads when it is first used, so that `arrayflow --help` does not wait for NumPy.
_HOMES = {
    "array.creating": ("create",),
    "array.handle": ("Array",),
    "array.opening": ("open",),
    "geometry": ("Box",),
    "runtime.cleaning": ("clean",),
    "runtime.plan": ("Plan",),
    "runtime.reports": ("Cleaning", "Report", "Status", "Verification"),
}

if TYPE_CHECKING:
    from arrayflow import plan
    from arrayflow.array.creating import create
    from arrayflow.array.handle import Array
    from arrayflow.array.opening import open
    from arrayflow.geometry import Box
    from arrayflow.runtime.cleaning import clean
    from arrayflow.runtime.plan import Plan
    from arrayflow.runtime.reports import Cleaning, Report, Status, Verification
else:

    def __getattr__(name: str) -> object:
        if name == "plan":
            return importlib.import_module("arrayflow.plan")
        for home, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f"arrayflow.{home}"), name))
        raise AttributeError(f"module 'arrayflow' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__version__ = "0.1.0"

__all__ = [
    "Array",
    "ArrayflowError",
    "Box",
    "Cleaning",
    "ConfigError",
    "ConflictError",
    "CorruptDataError",
    "ExistsError",
    "NotFoundError",
    "Plan",
    "PlanError",
    "Report",
    "Status",
    "StoreError",
    "TaskError",
    "Verification",
    "clean",
    "create",
    "open",
    "plan",
]
