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
    "api.array": ("Array",),
    "api.creating": ("create",),
    "api.datasets": ("open_dataset",),
    "api.joining": ("concatenate", "stack"),
    "api.lazy": ("Lazy", "lazy", "otsu"),
    "api.opening": ("open",),
    "api.plan": ("Plan",),
    "api.virtual": ("virtual",),
    "array.cache": ("Cache",),
    "array.transactions": ("Transaction", "transaction"),
    "geometry": ("Box",),
    "runtime.cleaning": ("clean",),
    "runtime.history": ("runs",),
    "runtime.records": ("FailedTask", "RecordedStep", "RunRecord"),
    "runtime.reports": ("Cleaning", "Report", "Status", "Verification"),
    "viewing.neuroglancer": ("view",),
    "viewing.slices": ("preview",),
}

if TYPE_CHECKING:
    from arrayflow import plan
    from arrayflow.api.array import Array
    from arrayflow.api.creating import create
    from arrayflow.api.datasets import open_dataset
    from arrayflow.api.joining import concatenate, stack
    from arrayflow.api.lazy import Lazy, lazy, otsu
    from arrayflow.api.opening import open
    from arrayflow.api.plan import Plan
    from arrayflow.api.virtual import virtual
    from arrayflow.array.cache import Cache
    from arrayflow.array.transactions import Transaction, transaction
    from arrayflow.geometry import Box
    from arrayflow.runtime.cleaning import clean
    from arrayflow.runtime.history import runs
    from arrayflow.runtime.records import FailedTask, RecordedStep, RunRecord
    from arrayflow.runtime.reports import Cleaning, Report, Status, Verification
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
    "open_dataset",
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
