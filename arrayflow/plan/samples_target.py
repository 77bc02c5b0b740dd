"""The target and the options of the builders that write a table of samples."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from arrayflow.errors import ConfigError
from arrayflow.geometry import Box
from arrayflow.ops.tables.samples import SamplesTarget
from arrayflow.plan.request import Request
from arrayflow.samples import Table
from arrayflow.samples.history import MAIN


def check_options(request: Request, allowed: Iterable[str]) -> None:
    usual = {"memory", "block", "scratch", "overwrite", "durable", "storage_options", *allowed}
    for name in (name for name, value in request.options.items() if value is not None and name not in usual):
        raise ConfigError(f"{name}= is not for a plan that writes a table of samples; leave it out")


def samples_target(request: Request, target: Any, domain: Box) -> SamplesTarget:
    if not isinstance(target, Table | str | os.PathLike):
        raise ConfigError(f"the target is a path, a URL or an empty Table, not {type(target).__name__}")
    if isinstance(target, Table) and (target._branch != MAIN or target._draft.is_changed):
        raise ConfigError(f"a plan writes to the branch {MAIN}, as it is committed; give a table that is at that")
    store = target._history.objects.store if isinstance(target, Table) else request.store(target)
    return SamplesTarget.of(store, domain, bool(request.options.get("overwrite")))
