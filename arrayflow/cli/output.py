"""What the commands print."""

from __future__ import annotations

import dataclasses
import json
import sys
from typing import Any

import typer

import arrayflow as af


def show(result: str | dict[str, Any] | list[Any]) -> None:
    text = result if isinstance(result, str) else json.dumps(result, indent=2, default=lambda value: value.tolist())
    typer.echo(text.encode(sys.stdout.encoding or "utf-8", "backslashreplace"))


def show_report(report: af.Report, as_json: bool) -> None:
    show({**dataclasses.asdict(report), "result": report.result} if as_json else str(report))


def show_plan(plan: af.Plan, as_json: bool) -> None:
    show({"task_count": plan.task_count, "explain": plan.explain()} if as_json else plan.explain())
