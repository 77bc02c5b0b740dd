"""Resumable, chunk-aligned processing of huge arrays on threads, Dask and Beam."""

import importlib
import sys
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
    UnsupportedFunctionError,
)

# The rest loads when it is first used, so that `arrayflow --help` does not wait for NumPy.
_HOMES = {
    "api.lazy": ("Lazy", "lazy", "otsu"),
    "array.cache": ("Cache",),
    "array.creating": ("create",),
    "array.handle": ("Array",),
    "array.joining": ("concatenate", "stack"),
    "array.opening": ("open",),
    "array.transactions": ("Transaction", "transaction"),
    "geometry": ("Box",),
    "runtime.cleaning": ("clean",),
    "runtime.history": ("runs",),
    "runtime.records": ("FailedTask", "RecordedStep", "RunRecord"),
    "runtime.plan": ("Plan",),
    "runtime.reports": ("Cleaning", "Report", "Status", "Verification"),
    "runtime.virtual": ("virtual",),
    "viewing.neuroglancer": ("view",),
    "viewing.slices": ("preview",),
}

if TYPE_CHECKING:
    from arrayflow import plan
    from arrayflow.api.lazy import Lazy, lazy, otsu
    from arrayflow.array.cache import Cache
    from arrayflow.array.creating import create
    from arrayflow.array.handle import Array
    from arrayflow.array.joining import concatenate, stack
    from arrayflow.array.opening import open
    from arrayflow.array.transactions import Transaction, transaction
    from arrayflow.geometry import Box
    from arrayflow.runtime.cleaning import clean
    from arrayflow.runtime.history import runs
    from arrayflow.runtime.plan import Plan
    from arrayflow.runtime.records import FailedTask, RecordedStep, RunRecord
    from arrayflow.runtime.reports import Cleaning, Report, Status, Verification
    from arrayflow.runtime.virtual import virtual
    from arrayflow.viewing.neuroglancer import view
    from arrayflow.viewing.slices import preview
else:

    def __getattr__(name: str) -> object:
        if name in ("plan", "beam", "checkpoint", "dask", "extend", "samples", "xarray"):
            return importlib.import_module(f"arrayflow.{name}")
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
    "Cache",
    "Cleaning",
    "ConfigError",
    "ConflictError",
    "CorruptDataError",
    "ExistsError",
    "FailedTask",
    "Lazy",
    "NotFoundError",
    "Plan",
    "PlanError",
    "RecordedStep",
    "Report",
    "RunRecord",
    "Status",
    "StoreError",
    "TaskError",
    "Transaction",
    "UnsupportedFunctionError",
    "Verification",
    "clean",
    "concatenate",
    "create",
    "lazy",
    "open",
    "otsu",
    "plan",
    "preview",
    "runs",
    "stack",
    "transaction",
    "view",
    "virtual",
]

if hasattr(sys.modules.get("xarray"), "Dataset"):  # It is loaded anyway, so `ds.arrayflow` comes for free.
    importlib.import_module("arrayflow.xarray")
