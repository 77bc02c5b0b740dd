"""Resumable, chunk-aligned processing of huge arrays on threads, Dask and Beam."""

from arrayflow import plan
from arrayflow.array.creating import create
from arrayflow.array.handle import Array
from arrayflow.array.opening import open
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
from arrayflow.geometry import Box
from arrayflow.runtime.cleaning import clean
from arrayflow.runtime.plan import Plan
from arrayflow.runtime.reports import Cleaning, Report, Status, Verification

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
