"""Hands a schedule to the engine that the user chose."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, TypeVar

from arrayflow import integrations
from arrayflow.errors import ConfigError, suggest
from arrayflow.geometry.axes import whole_numbers
from arrayflow.runtime.schedule import Schedule

R = TypeVar("R")


Engine = Literal["local", "dask", "beam"]


@dataclass(frozen=True, slots=True)
class Placement:
    """Where an engine is to run a schedule."""

    workers: int | None = None
    progress: bool | None = None
    client: Any = None
    options: Any = None


def execute(schedule: Schedule[R], engine: str, placement: Placement) -> R:
    _check_placement(engine, placement)
    result: R = load_engine(engine).execute(schedule, placement)
    return result


def load_engine(name: str) -> ModuleType:
    if name not in integrations.ENGINES:
        raise ConfigError(f"engine={name!r} is not known; {suggest(name, integrations.ENGINES)}")
    return integrations.load(name)


def _check_placement(engine: str, placement: Placement) -> None:
    for name, owner in (("client", "dask"), ("options", "beam")):
        if getattr(placement, name) is not None and engine != owner:
            raise ConfigError(f"{name}= is for engine={owner!r}, but the engine is {engine!r}; set the engine too")
    if placement.workers is not None and whole_numbers("workers", [placement.workers], 1)[0] > 1024:
        raise ConfigError(f"workers={placement.workers} is more than one machine runs; use at most 1024")
