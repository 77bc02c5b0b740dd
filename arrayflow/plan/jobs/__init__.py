"""Job files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from arrayflow.api.plan import Plan
from arrayflow.plan import registry
from arrayflow.plan.jobs.schema import json_schema
from arrayflow.stores import Location


def load(path: Location, variables: Mapping[str, object] | None = None) -> Plan:
    """Build the plan of all steps in a YAML job file.

    Paths and modules in the file are relative to the working directory. The modules are imported, so treat a job file
    as code.

    Args:
        path: The job file, on a local disk.
        variables: The values of `${NAME}` in the file. Those that it lacks come from the environment.

    Returns:
        One plan for the whole job. Nothing is written until it runs.

    Raises:
        ConfigError: The file cannot be read, or a step in it is wrong. The message says where.
        NotFoundError: A source does not exist.

    Example:
        >>> from pathlib import Path
        >>> np.save("scan.npy", np.arange(6).reshape(2, 3))
        >>> _ = Path("job.yaml").write_text('''
        ... steps:
        ...   row:
        ...     op: copy
        ...     source: {path: scan.npy, select: {0: ${ROW}}}
        ...     target: row.zarr
        ... ''')
        >>> report = af.plan.load("job.yaml", {"ROW": 1}).run()
        >>> af.open("row.zarr").read().tolist()
        [3, 4, 5]
    """
    from arrayflow.plan.jobs.building import build_job  # pydantic and ruamel.yaml are slow to import

    return build_job(path, {**os.environ, **{name: str(value) for name, value in (variables or {}).items()}})


def job_schema() -> dict[str, Any]:
    """Make the JSON Schema of job files, with which an editor completes, explains and checks their keys.

    It covers the operations of other installed packages too. One that is broken is left out, with a warning.

    Returns:
        The schema, in draft 2020-12, ready for `json.dump`.

    Example:
        >>> step = af.plan.job_schema()["properties"]["steps"]["additionalProperties"]
        >>> "pyramid" in step["properties"]["op"]["enum"]
        True
    """
    return json_schema(registry.definitions())
