"""Job files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from arrayflow.runtime.plan import Plan
from arrayflow.stores import Location


def load(path: Location, variables: Mapping[str, object] | None = None) -> Plan:
    """The plan of all steps in a YAML job file. Paths and modules in it are relative to the working directory.

    Args:
        variables: the values of `${NAME}` in the file. Those that it lacks come from the environment.
    """
    from arrayflow.plan.jobs.building import build_job  # pydantic and PyYAML are slow to import

    return build_job(path, {**os.environ, **{name: str(value) for name, value in (variables or {}).items()}})


def job_schema() -> dict[str, Any]:
    """The JSON Schema of job files, for editors."""
    from arrayflow.plan.jobs.schema import json_schema

    return json_schema()
