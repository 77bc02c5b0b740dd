"""Job files."""

from __future__ import annotations

from arrayflow.runtime.plan import Plan
from arrayflow.stores import Location


def load(path: Location) -> Plan:
    """The plan of all steps in a YAML job file. Paths and modules in it are relative to the working directory."""
    from arrayflow.plan.jobs.building import build_job  # pydantic and PyYAML are slow to import

    return build_job(path)
